"""Plans `mx_quantized_product` on FP8 tensor cores: fold each operand, and multiply."""

import torch

from torchext.mx import grouped_plan
from torchext.mx.formats import padded_rows
from torchext.mx.problem import quantized_result
from torchext.mx.routes import Folded
from torchext.mx.rows_plan import groups_field
from torchext.runtime import strided
from torchext.runtime.device import Gpu
from torchext.runtime.launch import Plan, i32, i64
from torchext.runtime.planning import TYPE_NAMES, Placed, PlanBuilder, pointer
from torchext.runtime.specs import Spec, ceil_div, has_aligned_rows

# Mean rows of a group. With fewer, most of a tile would be padding.
_LEAST_ROWS = 96


def pays(gpu: Gpu | None, a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor) -> bool:
    if gpu is None or gpu.architecture != "sm90" or 0 in (a.numel(), b.numel()):
        return False
    return b.dim() > 1 and a.dim() == 2 and a.shape[b.dim() == 2] >= _LEAST_ROWS * offs.numel()


def plan(gpu: Gpu, a: Spec, b: Spec, offs: Spec) -> Plan:
    builder = PlanBuilder(gpu, {"a": a, "b": b, "offs": offs})
    out = builder.buffer(quantized_result(a, b, offs))
    left, right = builder.inputs["a"], builder.inputs["b"]
    groups, rows, columns = offs.shape[0], a.shape[0], padded_rows(b.shape[-1])
    is_outer = len(b.shape) == 2
    lines = groups * rows if is_outer else rows
    sizes = {
        "E times N": groups * columns,
        "the result's rows": lines,
        "K": a.shape[1] + 128 * groups,
    }
    strided.check_sizes("mx_quantized_product", sizes)
    folded = Folded.of(builder, lines, columns)
    left_data = _fold(builder, left, is_outer, folded.row_factors, rows, folded.marks)
    right_data = _fold(
        builder, strided.transposed(right), is_outer, folded.column_factors, columns, folded.marks
    )
    operands = left_data, strided.transposed(right_data), out
    grouped_plan.launch(builder, *operands, route=folded.unharmed(), folded=folded)
    grouped_plan.launch(builder, left, right, out, route=folded.damaged())
    return builder.plan


def _fold(
    builder: PlanBuilder,
    x: Placed,
    has_ragged_depth: bool,
    factors: Placed,
    factors_stride: int,
    marks: Placed,
) -> Placed:
    """x is [..., rows, K], and so is the result, with K padded."""
    offs, (*outer, depth) = builder.inputs["offs"], x.spec.shape
    groups = offs.spec.shape[0]
    width = padded_rows(depth) + 128 * groups * has_ragged_depth
    data = builder.workspace([*outer, width], torch.uint8)
    has_rows = not has_ragged_depth and has_aligned_rows(x.spec)
    source = strided.as_stack(x if has_rows else strided.transposed(x))
    matrices, rows, columns = source.spec.shape
    if has_rows:
        warps = next((n for n in (1, 2, 4, 8) if 1024 * n >= columns), 16)
        name, blocks, resident = "rows", matrices * rows, min(48 // warps, 32)
        shared_bytes = 0
    else:
        warps, resident = 32, 1
        name, blocks = "columns", groups * ceil_div(columns, 64)
        shared_bytes = (4096 + 512) * warps
    builder.launch(
        f"ext_mx_fold_{name}",
        "common/mx_quantize_folded.cuh",
        f"mx::Fold{name.title()}",
        "",
        {"Element": TYPE_NAMES[x.spec.dtype], "kRagged": len(outer) == 1, "kWarps": warps},
        (
            groups_field(offs, rows),
            pointer(source),
            *i64(*source.strides[:2]),
            *i32(rows, columns),
            pointer(data),
            *i64(width),
            pointer(factors),
            *i32(factors_stride),
            pointer(marks),
        ),
        blocks,
        32 * warps,
        shared_bytes,
        resident=resident,
    )
    return data
