"""`mx_grouped_mm`: a grouped product whose forward and backward both run on MXFP8 operands."""

from typing import Any

import torch
from torch import Tensor

from torchext.mx import op
from torchext.mx.formats import BLOCK
from torchext.mx.gradients import gradient_like
from torchext.mx.problem import HALVES


class _GroupedProduct(torch.autograd.Function):
    """Each of the three products quantises its operands along the dimension that it sums over."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, offs: Tensor, fast: bool) -> Tensor:
        ctx.save_for_backward(x, w, offs)
        ctx.fast = fast
        return op.mx_quantized_product(x, w, offs, fast)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Any:
        x, w, offs = ctx.saved_tensors
        d_x = d_w = None
        if ctx.needs_input_grad[0]:
            d_x = op.mx_quantized_product(d_out, w.mT, offs, ctx.fast)
        if ctx.needs_input_grad[1]:
            d_w = gradient_like(w, x, d_out, offs, lambda *t: op.mx_quantized_product(*t, ctx.fast))
        return d_x, d_w, None, None


def mx_grouped_mm(x: Tensor, w: Tensor, offs: Tensor, fast: bool = False) -> Tensor:
    """As `torch._grouped_mm(x, w, offs)` for x of [M, K] and w of [E, K, N], with MXFP8 inside.

    K and N must be multiples of 32. Groups may have any size.
    """
    if x.dtype not in HALVES or w.dtype != x.dtype:
        raise TypeError(
            f"mx_grouped_mm: x is {x.dtype} and w is {w.dtype}, but both must be torch.bfloat16, "
            "or both torch.float16"
        )
    if w.dim() != 3 or w.shape[1] % BLOCK or w.shape[2] % BLOCK:
        raise ValueError(
            f"mx_grouped_mm: w has shape {list(w.shape)}, but must be [E, K, N], where K and N are "
            f"multiples of {BLOCK}"
        )
    return _GroupedProduct.apply(x, w, offs, fast)
