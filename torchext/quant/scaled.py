"""Weights in the formats of csrc/quant/scaled_formats.cuh, as the GEMMs take them."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from torchext.quant import reference, swizzle
from torchext.quant.formats import SCALED_FORMATS, QuantFormat
from torchext.runtime.args import OpArgs, T, TensorArg
from torchext.runtime.checks import HALVES, check_choice, check_devices, check_rank
from torchext.runtime.sizes import ceil_div
from torchext.runtime.tensor_meta import TensorMeta, contiguous

CHUNK = 128  # of K, which a format's scale words cover


@dataclass(eq=False)
class ScaledWeightArgs(OpArgs[T]):
    """The arguments of `ext::dequantize_weights`."""

    data: Annotated[T, TensorArg("e..")]  # [E, N, K], packed along K
    format: str
    scale: Annotated[T | None, TensorArg("e+")]  # swizzled words
    row_scale: Annotated[T | None, TensorArg("e.")]
    dtype: torch.dtype

    @property
    def k_size(self) -> int:
        return self.data.shape[2] * SCALED_FORMATS[self.format].per_byte

    @property
    def scale_tiles(self) -> int:
        """Of the swizzle, along K. Each has one word of each row."""
        return ceil_div(self.k_size, CHUNK) * SCALED_FORMATS[self.format].scale_words

    @property
    def plain_scale_shape(self) -> tuple[int, ...]:
        return *self.data.shape[:2], 4 * self.scale_tiles


def check_scaled_weights(op: str, args: ScaledWeightArgs[TensorMeta]) -> QuantFormat:
    check_choice(op, "format", args.format, SCALED_FORMATS)
    format = SCALED_FORMATS[args.format]
    check_choice(op, f"the data of {format.name}", args.data.dtype, format.dtypes)
    check_rank(op, "the data", args.data, "E, N, K")
    check_devices(op, args.tensors())
    format.blocks(op, "the data", args.k_size)
    size = math.prod(swizzle.swizzled_shape(args.plain_scale_shape))
    if (math.prod(args.scale.shape) if args.scale else 0) != size:
        found = args.scale and list(args.scale.shape)
        raise ValueError(
            f"ext::{op}: {format.name} needs {size} bytes of scales here, but got {found}"
        )
    if args.scale:
        check_choice(op, "the scales", args.scale.dtype, [torch.uint8])
    if args.row_scale:
        check_choice(op, "row_scale", args.row_scale.dtype, [torch.float32])
        if args.row_scale.ndim != 2 or args.row_scale.shape != args.data.shape[:2]:
            shapes = f"{list(args.row_scale.shape)}, but must be {list(args.data.shape[:2])}"
            raise ValueError(f"ext::{op}: row_scale has shape {shapes}")
    return format


def dequantize_weights_results(args: ScaledWeightArgs[TensorMeta]) -> list[TensorMeta]:
    check_scaled_weights("dequantize_weights", args)
    check_choice("dequantize_weights", "dtype", args.dtype, HALVES)
    return [contiguous((*args.data.shape[:2], args.k_size), args.dtype, args.data.device)]


def nibbles_of(data: Tensor) -> Tensor:
    """Unpacks bytes along the last dimension, the low nibble first."""
    return torch.stack([data % 16, data // 16], -1).flatten(-2)


def exact_weights(args: ScaledWeightArgs[Tensor]) -> Tensor:
    """Dequantises to float64."""
    format, data = SCALED_FORMATS[args.format], args.data

    def for_each_weight(scales: Tensor) -> Tensor:
        repeats = CHUNK * args.scale_tiles // format.scale_words // max(scales.shape[-1], 1)
        return scales.double().repeat_interleave(repeats, -1)[..., : args.k_size]

    if args.scale is None:
        values = data.double()
    else:
        positions = swizzle.stacked_positions(args.plain_scale_shape, args.scale_tiles, data.device)
        plain = swizzle.gather(args.scale, positions)
        words = plain.view(torch.int32)
        if format.name == "fp8_block":
            values = data.double() * for_each_weight(words.view(torch.float32))
        elif format.name == "nvfp4":
            values = reference.e2m1_values(data) * for_each_weight(plain.view(torch.float8_e4m3fn))
        else:
            steps = nibbles_of(data) - for_each_weight(words & 15)
            scale_bits = -(2**16) if format.name.endswith("bf16") else -(2**8)
            values = steps * for_each_weight((words & scale_bits).view(torch.float32))
    return values if args.row_scale is None else values * args.row_scale[..., None]


def dequantize_weights(args: ScaledWeightArgs[Tensor]) -> list[Tensor]:
    return [exact_weights(args).to(args.dtype).contiguous()]
