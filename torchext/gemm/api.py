"""`mx_grouped_mm`: a grouped GEMM whose forward and backward both run on MXFP8 operands."""

import functools
from typing import Any

import torch
from torch import Tensor

from torchext.gemm.gradients import weight_gradient
from torchext.gemm.op import MX_QUANTIZED_PRODUCT
from torchext.quant.formats import MXFP8
from torchext.runtime.checks import HALVES

_quantized_gemm = MX_QUANTIZED_PRODUCT.overload


class _GroupedGemm(torch.autograd.Function):
    """Each of the three GEMMs quantises its operands along the dimension that it sums over."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, offs: Tensor, fast: bool) -> Tensor:
        ctx.save_for_backward(x, w, offs)
        ctx.fast = fast
        return _quantized_gemm(x, w, offs, fast)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Any:
        x, w, offs = ctx.saved_tensors
        wants_x, wants_w, *_ = ctx.needs_input_grad
        gemm = functools.partial(_quantized_gemm, fast=ctx.fast)
        d_x = gemm(d_out, w.mT, offs) if wants_x else None
        d_w = weight_gradient(w, x, d_out, offs, gemm) if wants_w else None
        return d_x, d_w, None, None


def mx_grouped_mm(x: Tensor, w: Tensor, offs: Tensor, fast: bool = False) -> Tensor:
    """Computes `torch._grouped_mm(x, w, offs)` and its gradients with MXFP8 inside.

    Args:
        x: [M, K], bfloat16 or float16.
        w: [E, K, N], of x's type. K and N must be multiples of 32.
        offs: [E], int32: the end of each group's rows. Groups may have any size.
        fast: On Hopper, allows one scale for each row and FP8 tensor cores.

    Returns:
        [M, N], of x's type, with zeros past the last offset.
    """
    if x.dtype not in HALVES or w.dtype != x.dtype:
        raise TypeError(
            f"mx_grouped_mm: x is {x.dtype} and w is {w.dtype}, but both must be torch.bfloat16, "
            "or both torch.float16"
        )
    if w.dim() != 3 or w.shape[1] % MXFP8.block_size or w.shape[2] % MXFP8.block_size:
        raise ValueError(
            f"mx_grouped_mm: w has shape {list(w.shape)}, but must be [E, K, N], where K and N are "
            f"multiples of {MXFP8.block_size}"
        )
    return _GroupedGemm.apply(x, w, offs, fast)
