"""The GEMMs in plain PyTorch: their references, and their implementations on a CPU."""

import torch
from torch import Tensor

from torchext.gemm.fp8_args import Fp8GemmArgs
from torchext.gemm.grouped_args import RaggedMatmulArgs, RaggedOuterArgs
from torchext.gemm.integer_args import I8DotArgs, ScaledDotArgs
from torchext.quant import swizzle
from torchext.quant.args import DequantizeArgs
from torchext.quant.groups import group_slices
from torchext.quant.reference import exact_values, plain_scales
from torchext.quant.scaled import CHUNK, exact_weights


def dot(args: I8DotArgs[Tensor]) -> list[Tensor]:
    """Wrapping commutes with sums and products, so any type that is wide enough will do."""
    dtype = args.result_dtype()
    wide = torch.int64 if dtype.itemsize == 8 else torch.int32
    out = args.a.to(wide) @ args.b.to(wide)
    return [(out if args.acc is None else out + args.acc.to(wide)).to(dtype).contiguous()]


def scaled_dot(args: ScaledDotArgs[Tensor]) -> list[Tensor]:
    (acc,), b_sums = dot(I8DotArgs(args.a, args.b)), args.b_sums
    if args.a_zero_point is not None:
        b_sums = args.b.sum(-2, keepdim=True, dtype=torch.int32) if b_sums is None else b_sums
        acc -= args.a_zero_point.int() * b_sums
    out = acc.float() * args.a_scale.float() * args.b_scale.float()
    out = out if args.bias is None else out + args.bias.float()
    return [out.to(args.result_dtype()).contiguous()]


def swiglu(y: Tensor, alpha: float, limit: float, up_offset: float) -> Tensor:
    """Gates neighbouring columns: gate, up, gate, up."""
    gate, up = y[:, ::2].clamp(max=limit), y[:, 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + up_offset)


def ragged_matmul(args: RaggedMatmulArgs[Tensor]) -> list[Tensor]:
    x, w, w_scale, w_format = args.x, args.w, args.w_scale, args.w_format
    out = torch.zeros(len(x), w.shape[2], dtype=torch.float64, device=x.device)
    if args.x_format and args.x_scale is not None:
        blocks = args.k_size // args.x_format.block_size
        positions = swizzle.m_grouped_positions(args.offs, len(x), blocks, args.x_scale_tiles())
        x_scale = swizzle.gather(args.x_scale, positions)
        x = exact_values(x[: len(positions)], x_scale, args.x_format)
    if args.format:
        w, w_scale = exact_weights(args.scaled_weights()).mT, None
    elif w_scale is not None:
        w_scale = plain_scales(DequantizeArgs(w.mT, w_scale, torch.float32, swizzled=True))
    for expert, rows in enumerate(group_slices(args.offs, len(out))):
        weights = w[expert]
        if w_format and w_scale is not None:
            weights = exact_values(weights.T, w_scale[expert], w_format).T
        bias = 0 if args.bias is None else args.bias[expert]
        out[rows] = x[rows].double() @ weights.double() + bias
    out = swiglu(out, *args.swiglu) if args.swiglu else out
    return [out.to(args.out_dtype or args.compute_dtype)]


def for_each_element(scale: Tensor, dim: int, size: int) -> Tensor:
    """Repeats the scales of blocks of 128. One that covers everything is left to broadcast."""
    if scale.shape[dim] in (1, size):
        return scale
    return scale.repeat_interleave(CHUNK, dim).narrow(dim, 0, size)


def column_scales(args: Fp8GemmArgs[Tensor]) -> Tensor:
    """Returns b's, as [E, 1 or K / 128, N]."""
    experts, _, columns = args.b.shape
    return for_each_element(args.b_scale, 2, columns).expand(experts, -1, columns)


def fp8_grouped_mm(args: Fp8GemmArgs[Tensor]) -> list[Tensor]:
    k_size = args.a.shape[1]
    x = args.a.double() * for_each_element(args.a_scale, 1, k_size)
    w = args.b.double() * for_each_element(column_scales(args), 1, k_size)
    dtype = args.out_dtype or torch.bfloat16
    out = x.new_zeros(len(x), w.shape[2], dtype=dtype)
    for expert, rows in enumerate(group_slices(args.offs, len(x))):
        out[rows] = x[rows] @ w[expert]
    return [out]


def ragged_outer(args: RaggedOuterArgs[Tensor]) -> list[Tensor]:
    """Takes 16-bit operands."""
    a, b = args.a, args.b
    products = [a[:, k].double() @ b[k].double() for k in group_slices(args.offs, len(b))]
    return [torch.stack(products).to(args.out_dtype or a.dtype)]
