"""The gradients of the ragged products, each of which is another ragged product."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext.mx.problem import HALVES
from torchext.runtime.dispatch import below_autograd

_ops = torch.ops.ext


def _is_mx(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype not in HALVES


@functools.singledispatch
def offsets_like(w: Tensor, offs: Tensor) -> Tensor:
    """For a sharded w they are sharded alike, so that a rank sums only its experts' gradients."""
    return offs


def gradient_like(
    w: Tensor, x: Tensor, d_out: Tensor, offs: Tensor, outer: Callable[..., Tensor]
) -> Tensor:
    """Of w, in w's own layout, so that nothing has to copy it."""
    offs = offsets_like(w, offs)
    return outer(x.T, d_out, offs) if w.stride(2) == 1 else outer(d_out.T, x, offs).mT


class RaggedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keyset: Any, *args: Any) -> Tensor:
        x, w, offs, x_scale, w_scale = args[:5]
        is_learned = any(t.requires_grad for t in (x, w, x_scale, w_scale) if _is_mx(t))
        if is_learned or (x_scale is not None and w.requires_grad):
            raise NotImplementedError(
                "ext::ragged_matmul has no gradient for MX data, nor for w beside an MX x; "
                "torchext.mx_grouped_mm trains with 16-bit tensors and quantises them itself"
            )
        ctx.save_for_backward(x, w, offs, w_scale)
        return below_autograd(_ops.ragged_matmul.default, keyset, args)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        x, w, offs, w_scale = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        gradients: list[Tensor | None] = [None] * len(wanted)
        d_out = d_out.to(x.dtype if x.dtype in HALVES else torch.bfloat16)
        if wanted[0]:
            weights = w.mT if w_scale is None else _ops.mx_dequantize(w.mT, w_scale, x.dtype, True)
            gradients[0] = _ops.ragged_matmul(d_out, weights, offs)
        if wanted[1]:
            gradients[1] = gradient_like(w, x, d_out, offs, _ops.ragged_outer)
        if wanted[5]:
            ones = d_out.new_ones(len(d_out), 8)[:, :1].T
            gradients[5] = _ops.ragged_outer(ones, d_out, offs, None, None, torch.float32)[:, 0]
        return None, *gradients


class RaggedOuter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keyset: Any, *args: Any) -> Tensor:
        if any(scale is not None for scale in args[3:5]):
            raise NotImplementedError("ext::ragged_outer has no gradients beside MX data")
        ctx.save_for_backward(*args[:3])
        return below_autograd(_ops.ragged_outer.default, keyset, args)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        (a, b, offs), wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        d_a = _ops.ragged_matmul(b, d_out.to(b.dtype).mT, offs).T if wanted[0] else None
        d_b = _ops.ragged_matmul(a.T, d_out.to(a.dtype), offs) if wanted[1] else None
        return None, d_a, d_b, *[None] * (len(wanted) - 2)
