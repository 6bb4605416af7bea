"""The quantising ops in plain PyTorch: their references, and their implementations on a CPU."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchext.quant import swizzle
from torchext.quant.args import (
    DequantizeArgs,
    Int8QuantizeArgs,
    QuantizeArgs,
    RoundColumnsArgs,
    SwizzleArgs,
)
from torchext.quant.formats import E8M0, FORMATS, MXFP8, QuantFormat
from torchext.quant.groups import group_slices
from torchext.runtime.sizes import ceil_div

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def int8_quantize(args: Int8QuantizeArgs[Tensor]) -> list[Tensor]:
    x = args.x.detach().float()
    scales = x.new_zeros(*x.shape[:-1], 1)
    if args.scale is not None:
        scales.copy_(args.scale.detach())
    elif x.shape[-1]:
        scales.copy_(x.abs().amax(-1, keepdim=True) / 127)
    q = (x / scales).nan_to_num(nan=0.0).round().clamp(-128, 127)
    return [q.to(torch.int8).contiguous(), scales]


def _scale_of_each_element(scale: Tensor, format: QuantFormat) -> Tensor:
    return scale.view(E8M0).double().repeat_interleave(format.block_size, -1)


def encode(values: Tensor, format: QuantFormat) -> Tensor:
    """Rounds to the nearest even code, saturating, and returns bytes."""
    if format.per_byte == 1:
        codes = values.clamp(-format.largest, format.largest).to(format.dtype).view(torch.uint8)
        return codes.where(~values.isnan(), 0x7F)
    sizes, codes = values.abs().nan_to_num(nan=6), 8 * (values.signbit() & ~values.isnan())
    for code in range(1, 8):
        middle = (_E2M1[code - 1] + _E2M1[code]) / 2
        codes += sizes > middle if code % 2 else sizes >= middle
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def quantize_blocks(x: Tensor, format: QuantFormat, rounding: str) -> tuple[Tensor, Tensor]:
    """Returns the data and its plain scales."""
    x, block_size = x.detach().float(), format.block_size
    largest = x.unflatten(-1, (x.shape[-1] // block_size, block_size)).abs().amax(-1)
    fraction, exponent = largest.frexp()
    top_fraction, top_exponent = math.frexp(format.largest)
    exponent -= top_exponent
    if rounding == "rceil":
        exponent += fraction > top_fraction
    scale = (exponent + 127).clamp(min=0).where(largest > 0, 0)
    scale = scale.where(largest.isfinite(), swizzle.NAN_SCALE).to(torch.uint8).contiguous()
    data = encode((x / _scale_of_each_element(scale, format)).float(), format)
    return data.contiguous().view(format.dtype), scale.view(E8M0)


def e2m1_values(data: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    codes = data.view(torch.uint8).int()
    sizes = torch.tensor(_E2M1, dtype=dtype, device=data.device)
    return torch.cat([sizes, -sizes])[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]


def exact_values(data: Tensor, scale: Tensor, format: QuantFormat) -> Tensor:
    """Dequantises to float64, with plain scales."""
    if format.per_byte == 1:
        return data.double() * _scale_of_each_element(scale, format)
    return e2m1_values(data) * _scale_of_each_element(scale, format)


def quantize(args: QuantizeArgs[Tensor]) -> list[Tensor]:
    x = args.x
    if args.offs is not None:  # the rows past the last offset become zeros
        end = group_slices(args.offs, len(x))[-1].stop
        x = pad(x[:end], (0, 0, 0, len(x) - end))
    data, scale = quantize_blocks(x, FORMATS[args.format], args.rounding)
    return [data, *swizzle_scales(SwizzleArgs(scale, args.offs))] if args.swizzle else [data, scale]


def plain_scales(args: DequantizeArgs[Tensor]) -> Tensor:
    if not args.swizzled:
        return args.scale
    shape, device = args.plain_scale_shape, args.scale.device
    return swizzle.gather(args.scale, swizzle.stacked_positions(shape, args.scale_tiles(), device))


def dequantize(args: DequantizeArgs[Tensor]) -> list[Tensor]:
    values = exact_values(args.data.detach(), plain_scales(args).detach(), args.format)
    return [values.new_empty(values.shape, dtype=args.dtype).copy_(values)]


def swizzle_scales(args: SwizzleArgs[Tensor]) -> list[Tensor]:
    plain, offs = args.scale.view(torch.uint8), args.offs
    tiles = ceil_div(plain.shape[-1], swizzle.TILE_BLOCKS)
    groups = None if offs is None else len(offs)
    swizzled = plain.new_zeros(swizzle.swizzled_shape(plain.shape, groups))
    if offs is None:
        positions = swizzle.stacked_positions(plain.shape, tiles, plain.device)
    else:
        positions = swizzle.m_grouped_positions(offs, len(plain), plain.shape[1], tiles)
    swizzled.view(-1)[positions] = plain[: len(positions)]
    return [swizzled.view(args.scale.dtype)]


def round_columns(args: RoundColumnsArgs[Tensor]) -> list[Tensor]:
    x = args.x
    out = x.new_empty(x.shape, dtype=torch.bfloat16)
    groups = group_slices(args.offs, len(x))
    for rows in (*groups, slice(groups[-1].stop, None)):
        count = len(x[rows])
        columns = pad(x[rows].T, (0, -count % MXFP8.block_size))
        out[rows] = exact_values(*quantize_blocks(columns, MXFP8, "rceil"), MXFP8)[:, :count].T
    return [out]
