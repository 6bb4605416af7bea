"""The records of the quantising ops. Each `*_results` checks a call and describes what it gives."""

from dataclasses import dataclass
from typing import Annotated

import torch

from torchext.quant import swizzle
from torchext.quant.formats import FORMATS, MXFP8, QuantFormat, format_of
from torchext.quant.groups import group_count
from torchext.runtime.args import OpArgs, T, TensorArg
from torchext.runtime.checks import (
    FLOATS,
    HALVES,
    check_broadcast,
    check_choice,
    check_devices,
    check_rank,
)
from torchext.runtime.tensor_meta import TensorMeta, contiguous


@dataclass(eq=False)
class Int8QuantizeArgs(OpArgs[T]):
    x: Annotated[T, TensorArg("*.")]
    scale: Annotated[T | None, TensorArg("*.")] = None


def int8_quantize_results(args: Int8QuantizeArgs[TensorMeta]) -> list[TensorMeta]:
    op, x, rows = "i8_quantize", args.x, (*args.x.shape[:-1], 1)
    check_choice(op, "x", x.dtype, FLOATS)
    if not x.shape:
        raise ValueError(f"ext::{op}: x has shape [], but must have at least 1 dimension")
    check_devices(op, args.tensors())
    if args.scale:
        check_choice(op, "scale", args.scale.dtype, FLOATS)
        check_broadcast(op, "scale", args.scale, rows, "one value, or one for each row of x")
    return [contiguous(x.shape, torch.int8, x.device), contiguous(rows, torch.float32, x.device)]


def _swizzled(op: str, name: str, plain: TensorMeta, offs: TensorMeta | None) -> TensorMeta:
    check_rank(op, name, plain, "M, C" if offs else "..., R, C")
    shape = swizzle.swizzled_shape(plain.shape, groups=group_count(op, offs) if offs else None)
    return contiguous(shape, plain.dtype, plain.device)


@dataclass(eq=False)
class QuantizeArgs(OpArgs[T]):
    x: Annotated[T, TensorArg("*.")]
    format: str
    rounding: str = "rceil"
    swizzle: bool = False
    offs: Annotated[T | None, TensorArg(".")] = None


def quantize_results(args: QuantizeArgs[TensorMeta]) -> list[TensorMeta]:
    op, x = "mx_quantize", args.x
    check_choice(op, "x", x.dtype, FLOATS)
    check_choice(op, "format", args.format, FORMATS)
    check_choice(op, "rounding", args.rounding, ("rceil", "floor"))
    check_rank(op, "x", x, "..., K")
    check_devices(op, args.tensors())
    if args.offs and not args.swizzle:
        raise ValueError(f"ext::{op}: offs is given, but only swizzle=True has a use for it")
    format, (*outer, k_size) = FORMATS[args.format], x.shape
    scale = contiguous([*outer, format.blocks(op, "x", k_size)], format.scale_dtypes[0], x.device)
    data = contiguous([*outer, k_size // format.per_byte], format.dtype, x.device)
    return [data, _swizzled(op, "x", scale, args.offs) if args.swizzle else scale]


@dataclass(eq=False)
class DequantizeArgs(OpArgs[T]):
    data: Annotated[T, TensorArg("*.")]
    scale: Annotated[T, TensorArg("*.")]
    dtype: torch.dtype
    swizzled: bool = False

    @property
    def format(self) -> QuantFormat:
        return format_of("mx_dequantize", self.data, self.scale)

    @property
    def plain_scale_shape(self) -> tuple[int, ...]:
        k_size = self.data.shape[-1] * self.format.per_byte
        return *self.data.shape[:-1], self.format.blocks("mx_dequantize", "data", k_size)

    def scale_tiles(self) -> int:
        """Checks swizzled scales, and returns their tiles along K."""
        scale, plain = self.described().scale, self.plain_scale_shape
        return swizzle.tiles_per_row("mx_dequantize", "scale", scale, plain, is_ragged=False)


def dequantize_results(args: DequantizeArgs[TensorMeta]) -> list[TensorMeta]:
    op, format, data = "mx_dequantize", args.format, args.data
    check_choice(op, "dtype", args.dtype, FLOATS)
    check_rank(op, "data", data, "..., R, K" if args.swizzled else "..., K")
    check_devices(op, args.tensors())
    if args.swizzled:
        args.scale_tiles()
    elif args.scale.shape != args.plain_scale_shape:
        raise ValueError(
            f"ext::{op}: scale has shape {list(args.scale.shape)}, but must be "
            f"{list(args.plain_scale_shape)}: one for each {format.block_size} elements"
        )
    shape = *data.shape[:-1], data.shape[-1] * format.per_byte
    return [contiguous(shape, args.dtype, data.device)]


@dataclass(eq=False)
class SwizzleArgs(OpArgs[T]):
    scale: Annotated[T, TensorArg("*.")]
    offs: Annotated[T | None, TensorArg(".")] = None


def swizzle_results(args: SwizzleArgs[TensorMeta]) -> list[TensorMeta]:
    op = "swizzle_scales"
    check_choice(op, "scale", args.scale.dtype, MXFP8.scale_dtypes)
    check_devices(op, args.tensors())
    return [_swizzled(op, "scale", args.scale, args.offs)]


@dataclass(eq=False)
class RoundColumnsArgs(OpArgs[T]):
    x: Annotated[T, TensorArg("..")]
    offs: Annotated[T, TensorArg(".")]


def round_columns_results(args: RoundColumnsArgs[TensorMeta]) -> list[TensorMeta]:
    op, x = "mx_round_columns", args.x
    check_choice(op, "x", x.dtype, HALVES)
    check_rank(op, "x", x, "M, K")
    group_count(op, args.offs)
    MXFP8.blocks(op, "x", x.shape[1])
    check_devices(op, args.tensors())
    return [contiguous(x.shape, torch.bfloat16, x.device)]
