"""Plans the product of MX operands on Blackwell's block-scaled tensor cores."""

import math

from torchext.mx import grouped_plan
from torchext.mx.formats import OF_DTYPE, TILE_BYTES
from torchext.mx.problem import Ragged
from torchext.mx.routes import EVERY_GROUP, factor_fields
from torchext.runtime import strided
from torchext.runtime.device import Gpu
from torchext.runtime.launch import PADDED_NIBBLES, Field, TensorMap, i32
from torchext.runtime.planning import TYPE_NAMES, Placed, PlanBuilder, pointer
from torchext.runtime.specs import ceil_div

_NIBBLE_ALIGNMENT = 32  # bytes, of the rows of MXFP4 weights
_SHARED_BYTES = 199 * 1024


def applies(gpu: Gpu, call: Ragged) -> bool:
    if not (gpu.has_tensor_memory and call.x_scale and call.w_scale):
        return False
    # The last 128 nibbles of a row have to be aligned too.
    suits_tma = call.depth >= 128 and call.depth % (2 * _NIBBLE_ALIGNMENT) == 0
    return OF_DTYPE[call.x.dtype].per_byte == 1 and (
        OF_DTYPE[call.w.dtype].per_byte == 1 or suits_tma
    )


def weight_alignment(gpu: Gpu, call: Ragged) -> int:
    has_nibbles = applies(gpu, call) and OF_DTYPE[call.w.dtype].per_byte == 2
    return _NIBBLE_ALIGNMENT if has_nibbles else 16


def _weight_maps(weights: Placed, depth: int) -> list[Field]:
    (experts, columns, _), (expert_stride, row_stride, _) = weights.spec.shape, weights.strides

    def tensor_map(element_bytes: int, size: int, offset: int = 0) -> Field:
        sizes, strides = (size, columns, experts, 1), (row_stride, expert_stride, 0)
        return TensorMap(weights.slot, element_bytes, sizes, strides, (128, 128, 1, 1), offset)

    if OF_DTYPE[weights.spec.dtype].per_byte == 1:
        return [tensor_map(1, depth)] * 2
    return [
        tensor_map(PADDED_NIBBLES, depth // 128 * 128),
        tensor_map(PADDED_NIBBLES, 128, (depth - 128) // 2),
    ]


def _scales(scales: Placed, tiles: int) -> Field:
    return (pointer(scales), *i32(tiles, math.prod(scales.spec.shape) // (tiles * TILE_BYTES)))


def launch(builder: PlanBuilder, call: Ragged, out: Placed) -> None:
    x, (rows, depth), columns = builder.inputs["x"], call.x.shape, call.w.shape[2]
    order, most = grouped_plan.tile_order(
        builder, rows, ceil_div(columns, 256), 128, True, EVERY_GROUP, keeps_order=True
    )
    config, bias = grouped_plan.bias_fields(builder.inputs.get("bias"))
    results = (*bias, pointer(out), grouped_plan.swiglu_field(call.swiglu), *factor_fields(None))
    builder.launch(
        "ext_mx_product_sm100",
        "sm100/mx_product.cuh",
        "sm100::MxProduct",
        "",
        config
        | {
            "Tokens": OF_DTYPE[call.x.dtype].cpp_name,
            "Weights": OF_DTYPE[call.w.dtype].cpp_name,
            "Out": TYPE_NAMES[out.spec.dtype],
            "kFolded": False,
            "kRaggedDepth": False,
            "kAligned": out.spec.shape[1] % 8 == 0,
            "kGated": call.swiglu is not None,
            "kSharedBytes": _SHARED_BYTES,
        },
        (
            TensorMap(x.slot, 1, (depth, rows, 1, 1), (x.strides[0], 0, 0), (128, 32, 1, 1)),
            *_weight_maps(strided.transposed(builder.inputs["w"]), depth),
            _scales(builder.inputs["x_scale"], call.tiles_of_x()),
            _scales(builder.inputs["w_scale"], call.tiles_of_w()),
            (order, *i32(columns, depth), *results),
        ),
        min(most, builder.gpu.multiprocessors),
        192,
        _SHARED_BYTES,
    )
