"""Plans the kernels that convert MX data and scales."""

import math
from typing import NamedTuple

import torch

from torchext.mx import problem
from torchext.mx.formats import BLOCK, FORMATS, OF_DTYPE, Format, padded_rows
from torchext.mx.routes import EVERY_GROUP, Route
from torchext.runtime import strided
from torchext.runtime.device import Gpu
from torchext.runtime.launch import NULL, Field, Plan, i32, i64
from torchext.runtime.planning import TYPE_NAMES, Config, Placed, PlanBuilder, pointer
from torchext.runtime.specs import Spec, ceil_div, has_aligned_rows

PLAIN, STACKED, RAGGED = range(3)  # mx::Layout
_THREADS, _RESIDENT = 256, 4


def groups_field(offs: Placed | None, rows: int) -> Field:
    if offs is None:
        return (NULL, *i64(0), *i32(0, rows))
    return (pointer(offs), *i64(*offs.strides), *i32(*offs.spec.shape, rows))


def row_stride(tensor: Spec) -> int | None:
    """If the rows are aligned, and lie evenly."""
    *outer, _ = strided.merged({"rows": Placed(0, tensor)})["rows"].strides
    return sum(outer) if len(outer) <= 1 and has_aligned_rows(tensor) else None


def has_columns(x: Spec) -> bool:
    """Whether it is the transpose of 16-bit matrices that can be read in place."""
    if len(x.shape) not in (2, 3) or x.dtype not in problem.HALVES or x.shape[-2] % 2:
        return False
    return has_aligned_rows(strided.transposed(Placed(0, x)).spec)


class Walk(NamedTuple):
    """A RowsProblem."""

    shape: tuple[int, ...]  # of the plain scales
    layout: int
    scales: Placed | None = None
    tiles: int = 0
    offs: Placed | None = None

    def padded_rows(self) -> int:
        if self.layout == PLAIN:
            return padded_rows(math.prod(self.shape[:-1]))
        groups = self.offs.spec.shape[0] + 1 if self.offs else 0
        return math.prod(self.shape[:-2]) * padded_rows(self.shape[-2] + 128 * groups)

    def field(self, gpu: Gpu, segment_blocks: int, padded_at_once: int = 0) -> tuple[Field, int]:
        """With the number of thread blocks. A warp takes one row, or so many padded ones."""
        *_, matrix_rows, blocks = 1, *self.shape
        rows, segments = math.prod(self.shape[:-1]), ceil_div(blocks, segment_blocks)
        items = segments * (self.padded_rows() // padded_at_once if padded_at_once else rows)
        strided.check_sizes("mx", {"the number of rows": max(items, self.padded_rows())})
        field = (
            groups_field(self.offs, rows),
            *i32(matrix_rows, blocks, self.tiles, segments, items),
            *i64(math.prod(self.scales.spec.shape) if self.scales else 0),
        )
        # Each warp looks through the offsets once, so the more there are, the more items it takes.
        blocks = ceil_div(items, _THREADS // 32)
        repeats = ceil_div(self.offs.spec.shape[0], 16) if self.offs else 1
        return field, min(blocks, max(blocks // repeats, _RESIDENT * gpu.multiprocessors))


def launch_rows(
    builder: PlanBuilder,
    name: str,
    header: str,
    config: Config,
    parameter: Field,
    blocks: int,
    resident: int = _RESIDENT,
) -> None:
    kernel, path = f"mx::{name.title().replace('_', '')}", f"common/mx_{header}.cuh"
    builder.launch(
        f"ext_mx_{name}", path, kernel, "", config, parameter, blocks, _THREADS, resident=resident
    )


def _swizzled_walk(builder: PlanBuilder, plain: tuple[int, ...], scales: Placed) -> Walk:
    offs = builder.inputs.get("offs")
    return Walk(plain, RAGGED if offs else STACKED, scales, ceil_div(plain[-1], 4), offs)


def quantize(
    gpu: Gpu, x: Spec, offs: Spec | None, format: str, rounding: str, swizzle: bool
) -> Plan:
    builder = PlanBuilder(gpu, {"x": x, "offs": offs})
    data, scales = map(builder.buffer, problem.quantize_results(x, offs, format, rounding, swizzle))
    plain, source = (*x.shape[:-1], x.shape[-1] // BLOCK), builder.inputs["x"]
    walk = _swizzled_walk(builder, plain, scales) if swizzle else Walk(plain, PLAIN)
    config: Config = {
        "Element": TYPE_NAMES[x.dtype],
        "Format": FORMATS[format].cpp_name,
        "kLayout": walk.layout,
    }
    results, rounds_up = (pointer(data), pointer(scales)), rounding == "rceil"
    if (stride := row_stride(x)) is not None or 0 in x.shape:
        field, blocks = walk.field(gpu, 4, padded_at_once=8)
        parameter = (field, pointer(source), *i64(stride or 0), *results, *i32(rounds_up))
        resident = 6 if x.dtype.itemsize == 2 else _RESIDENT
        launch_rows(builder, "quantize", "quantize", config, parameter, blocks, resident)
        return builder.plan
    source = strided.as_stack(source)
    (matrices, columns, _), tiles = source.spec.shape, ceil_div(plain[-1], 4)
    across = padded_rows(columns) // 64
    builder.launch(
        "ext_mx_quantize_columns",
        "common/mx_quantize_columns.cuh",
        "mx::QuantizeColumns",
        "",
        config,
        (
            pointer(source),
            *i64(*source.strides[::2]),
            *results,
            *i32(plain[-1], columns, tiles, across, rounds_up),
        ),
        matrices * tiles * across,
        128,
        resident=6,
    )
    return builder.plan


def swizzle(gpu: Gpu, scale: Spec, offs: Spec | None) -> Plan:
    builder = PlanBuilder(gpu, {"scale": scale, "offs": offs})
    swizzled = builder.buffer(problem.swizzle_result(scale, offs))
    walk = _swizzled_walk(builder, scale.shape, swizzled)
    field, blocks = walk.field(gpu, 32, padded_at_once=1)
    parameter = (field, pointer(builder.inputs["scale"]), pointer(swizzled))
    launch_rows(builder, "swizzle", "quantize", {"kLayout": walk.layout}, parameter, blocks)
    return builder.plan


def launch_dequantize(
    builder: PlanBuilder,
    walk: Walk,
    data: Placed,
    out: Placed,
    route: Route = EVERY_GROUP,
    order_for: Format | None = None,
) -> None:
    field, blocks = walk.field(builder.gpu, 64)
    if route.marks:  # it will most likely have nothing to do
        blocks = min(blocks, _RESIDENT * builder.gpu.multiprocessors)
    config: Config = {
        "Element": TYPE_NAMES[out.spec.dtype],
        "Format": OF_DTYPE[data.spec.dtype].cpp_name,
        "Weights": order_for.cpp_name if order_for else "void",
        "kReorders": order_for is not None,
        "kLayout": walk.layout,
    }
    others = map(pointer, (walk.scales, out))
    parameter = (field, pointer(data), *i64(row_stride(data.spec) or 0), *others, route.field())
    launch_rows(builder, "dequantize", "widen", config, parameter, blocks)


def dequantize(gpu: Gpu, data: Spec, scale: Spec, dtype: torch.dtype, swizzled: bool) -> Plan:
    builder = PlanBuilder(gpu, {"data": data, "scale": scale})
    out = builder.buffer(problem.dequantize_result(data, scale, dtype, swizzled))
    plain = (*data.shape[:-1], out.spec.shape[-1] // BLOCK)
    tiles = swizzled and problem.scale_tiles("mx_dequantize", "scale", scale, plain, False)
    walk = Walk(plain, STACKED if swizzled else PLAIN, builder.inputs["scale"], tiles)
    launch_dequantize(builder, walk, builder.inputs["data"], out)
    return builder.plan


def round_columns(gpu: Gpu, x: Spec, offs: Spec) -> Plan:
    builder = PlanBuilder(gpu, {"x": x, "offs": offs})
    out, (rows, columns) = builder.buffer(problem.round_result(x, offs)), x.shape
    across = ceil_div(columns, 64)
    items = (rows // BLOCK + offs.shape[0] + 1) * across
    strided.check_sizes("mx_round_columns", {"the number of rows": max(items, rows)})
    builder.launch(
        "ext_mx_round_columns",
        "common/mx_quantize_columns.cuh",
        "mx::RoundColumns",
        "",
        {"Element": TYPE_NAMES[x.dtype]},
        (
            groups_field(builder.inputs["offs"], rows),
            pointer(builder.inputs["x"]),
            *i64(x.strides[0]),
            pointer(out),
            *i32(columns, across, items),
        ),
        min(ceil_div(items, 4), 5 * gpu.multiprocessors),
        128,
        resident=5,
    )
    return builder.plan
