"""`torchext.merge_attention`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(
            f"merge_attention needs as many lses as outs, and at least one, but got {len(lses)} "
            f"and {len(outs)}"
        )
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if not (out.is_floating_point() and lse.is_floating_point()) or out.dtype != outs[0].dtype:
            raise TypeError(
                f"merge_attention takes outs of one floating-point type, and floating-point lses, "
                f"but part {index} has {out.dtype} and {lse.dtype}, and outs[0] is {outs[0].dtype}"
            )
        if out.shape != outs[0].shape or out.ndim == 0 or lse.shape != out.shape[:-1]:
            raise ValueError(
                f"merge_attention needs each out to be {list(outs[0].shape)}, and each lse that "
                f"without its last dimension, but part {index} has {list(out.shape)} and "
                f"{list(lse.shape)}"
            )


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Combines the attention of the same queries to disjoint sets of keys. It is differentiable.

    A part whose lse is minus infinity has no effect, whatever its out holds. Give a sink to one
    part only. This is made of PyTorch's ops, which a compiler fuses.

    Args:
        outs: Each [..., v_dim], of one floating-point type.
        lses: Each [...], in natural logarithms.

    Returns:
        out, in the parts' type, and lse, in fp32 or fp64.
    """
    _check(outs, lses)
    stacked = torch.stack(list(lses))
    stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    is_empty = stacked == -math.inf
    sees_nothing = is_empty.all(0)
    stacked = stacked.masked_fill(sees_nothing, 0)  # or else the gradients would be NaN
    terms = [
        out.masked_fill(empty[..., None], 0) * weight[..., None]
        for out, empty, weight in zip(outs, is_empty, stacked.softmax(0), strict=True)
    ]
    lse = stacked.logsumexp(0).masked_fill(sees_nothing, -math.inf)
    return sum(terms[1:], start=terms[0]).to(outs[0].dtype), lse
