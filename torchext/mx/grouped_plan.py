"""Plans the grouped products of plain operands: 16-bit, or folded to e4m3."""

import torch

from torchext.mx.problem import outer_result
from torchext.mx.routes import EVERY_GROUP, Folded, Route, factor_fields
from torchext.mx.rows_plan import groups_field
from torchext.runtime import strided
from torchext.runtime.device import Gpu
from torchext.runtime.launch import (
    COUNTER_SLOT,
    NULL,
    Field,
    Plan,
    Pointer,
    TensorMap,
    f32,
    i32,
    i64,
)
from torchext.runtime.planning import TYPE_NAMES, Config, Placed, PlanBuilder, pointer
from torchext.runtime.specs import Spec, ceil_div, has_aligned_rows


def tile_order(
    builder: PlanBuilder,
    rows: int,
    column_tiles: int,
    tile_rows: int,
    is_claimed: bool,
    route: Route,
    rows_of_each: int = 0,
    keeps_order: bool = False,
) -> tuple[Field, int]:
    """A RaggedOrder, and the most tiles that it can have."""
    offs = builder.inputs["offs"]
    groups = offs.spec.shape[0]
    down = groups * ceil_div(rows_of_each, tile_rows) or rows // tile_rows + min(groups + 1, rows)
    sizes = {"the number of rows": rows, "the number of tiles": down * column_tiles}
    strided.check_sizes("ragged_matmul", sizes)
    builder.plan.counts |= is_claimed
    counter = Pointer(COUNTER_SLOT) if is_claimed else NULL
    most_in_small = rows // groups if is_claimed and not keeps_order else 0
    order = (groups_field(offs, rows), *i32(column_tiles, rows_of_each, most_in_small), counter)
    return (*order, route.field()), down * column_tiles


def bias_fields(bias: Placed | None) -> tuple[Config, tuple[Field, ...]]:
    config: Config = {
        "Bias": TYPE_NAMES[bias.spec.dtype if bias else torch.float32],
        "kBias": bias is not None,
    }
    return config, (pointer(bias), i64(*(bias.strides if bias else (0, 0))))


def swiglu_field(swiglu: tuple[float, ...] | None) -> Field:
    return tuple(map(f32, swiglu or (0, 0, 0)))


def _tensor_map(operand: Placed, is_cut: bool) -> TensorMap:
    """`operand` is a stack with contiguous rows. sm90/grouped_product.cuh explains the cut."""
    size, (count, rows, columns) = operand.spec.dtype.itemsize, operand.spec.shape
    (outer, row, _), offset = (size * stride for stride in operand.strides), 0
    if is_cut:
        count, outer, offset = rows + 1, row, -rows * row
    sizes = columns * size // 2, rows, count, 1
    return TensorMap(operand.slot, 2, sizes, (row, outer, 0), (64, 64, 1, 1), offset)


def launch(
    builder: PlanBuilder,
    left: Placed,
    right: Placed,
    out: Placed,
    swiglu: tuple[float, ...] | None = None,
    route: Route = EVERY_GROUP,
    folded: Folded | None = None,
) -> None:
    """left x right, where left is a matrix. With ragged rows, right is a stack."""
    gpu, is_ragged_depth = builder.gpu, len(right.strides) == 2
    (rows, depth), columns = left.spec.shape, right.spec.shape[-1]
    is_cut = is_ragged_depth and not folded
    right_is_transposed = is_cut or (not folded and has_aligned_rows(right.spec))
    operands = (
        strided.as_stack(strided.transposed(left) if is_cut else left),
        strided.as_stack(right if right_is_transposed else strided.transposed(right)),
    )
    sources: list[Field]
    if is_hopper := gpu.architecture == "sm90":
        width, threads, size = 256, 384, 193 * 1024
        sources = [_tensor_map(operand, is_cut) for operand in operands]
    else:
        width, threads, size = 128, 128, 96 * 1024
        sources = [(pointer(operand), *i64(*operand.strides[:2])) for operand in operands]
    grouped, rows_of_each = rows, 0
    if is_ragged_depth:  # folded operands are padded
        grouped, rows_of_each = builder.inputs["b"].spec.shape[0], rows
    order, most = tile_order(
        builder, grouped, ceil_div(columns, width), 128, is_hopper, route, rows_of_each
    )
    config, bias = bias_fields(builder.inputs.get("bias"))
    results = (*bias, pointer(out), swiglu_field(swiglu), *factor_fields(folded))
    builder.launch(
        f"ext_{'folded' if folded else 'grouped'}_product_{gpu.architecture}",
        f"{gpu.architecture}/grouped_product.cuh",
        f"{gpu.architecture}::GroupedProduct",
        "",
        config
        | {
            "Element": "e4m3" if folded else TYPE_NAMES[left.spec.dtype],
            "Out": TYPE_NAMES[out.spec.dtype],
            "kFolded": folded is not None,
            "kRaggedDepth": is_ragged_depth,
            "kRightIsTransposed": right_is_transposed,
            "kAligned": out.spec.shape[-1] % 8 == 0,
            "kGated": swiglu is not None,
            "kSharedBytes": size,
        },
        (*sources, (order, *i32(columns, depth), *results)),
        min(most, gpu.multiprocessors * (gpu.shared_bytes // size)),
        threads,
        size,
    )


def outer(gpu: Gpu, a: Spec, b: Spec, offs: Spec, dtype: torch.dtype) -> Plan:
    builder = PlanBuilder(gpu, {"a": a, "b": b, "offs": offs})
    out = builder.buffer(outer_result(a, b, offs, None, None, dtype))
    if 0 not in out.spec.shape:
        launch(builder, builder.inputs["a"], builder.inputs["b"], out)
    return builder.plan
