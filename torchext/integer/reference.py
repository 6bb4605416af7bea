"""The integer ops in plain PyTorch: their definitions, and their implementations on a CPU."""

import torch
from torch import Tensor


def dot(a: Tensor, b: Tensor, acc: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Wrapping commutes with sums and products, so any type that is wide enough will do."""
    wide = torch.int64 if dtype.itemsize == 8 else torch.int32
    sums = a.to(wide) @ b.to(wide)
    return (sums if acc is None else sums + acc.to(wide)).to(dtype).contiguous()


def scaled_dot(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    a_zero_point: Tensor | None,
    b_sums: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    sums = dot(a, b, None, torch.int32)
    if a_zero_point is not None:
        b_sums = b.sum(-2, keepdim=True, dtype=torch.int32) if b_sums is None else b_sums
        sums -= a_zero_point.int() * b_sums
    out = sums.float() * a_scale.float() * b_scale.float()
    return (out if bias is None else out + bias.float()).to(dtype).contiguous()


def quantize(x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    x = x.detach().float()
    scales = x.new_zeros(*x.shape[:-1], 1)
    if scale is not None:
        scales.copy_(scale.detach())
    elif x.shape[-1]:
        scales.copy_(x.abs().amax(-1, keepdim=True) / 127)
    q = (x / scales).nan_to_num(nan=0.0).round().clamp(-128, 127)
    return q.to(torch.int8).contiguous(), scales
