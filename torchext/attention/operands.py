"""Copies of attention's operands that the kernels cannot read, and the results made on them."""

import math
from collections.abc import Sequence

from torch import Tensor

from torchext.attention.args import AttentionArgs, is_bshd
from torchext.runtime.copies import Copies
from torchext.runtime.sizes import round_up
from torchext.runtime.tensor_meta import TensorMeta, allocate, meta_of


def has_whole_vectors(tensor: TensorMeta) -> bool:
    return tensor.shape[3] * tensor.dtype.itemsize % 16 == 0


def zero_padded(tensor: Tensor) -> Tensor:
    """Copies a tensor, and widens its rows with zeros to a multiple of 16 bytes."""
    if is_bshd(meta_of(tensor)):
        return zero_padded(tensor.transpose(1, 2)).transpose(1, 2)
    *outer, dim = tensor.shape
    copy = tensor.new_zeros((*outer, round_up(dim, 16 // tensor.element_size())))
    copy[..., :dim] = tensor
    return copy


def _aligned_copy(tensor: Tensor) -> Tensor:
    return zero_padded(tensor)[..., : tensor.shape[3]]


def qkv_copies(args: AttentionArgs[TensorMeta]) -> Copies:
    operands = {"q": args.q, "k": args.k, "v": args.v}
    return Copies(
        **{name: _aligned_copy for name, t in operands.items() if not t.has_aligned_rows()}
    )


def zero_values(like: Tensor) -> Tensor:
    """Stands in for a V or an O without columns, for which only lse has a meaning."""
    return like.new_zeros(*like.shape[:3], 16)


def _differs_only_in_unused_strides(found: TensorMeta, wanted: TensorMeta) -> bool:
    is_alike = (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    return is_alike and found != wanted and found.broadcast_strides == wanted.broadcast_strides


def conformed(found: Sequence[Tensor], promised: Sequence[TensorMeta]) -> list[Tensor]:
    """Sums over a broadcast batch, drops stand-in values, and sets the type and the strides."""
    results = []
    for tensor, wanted in zip(found, promised, strict=True):
        if not math.prod(wanted.shape):
            tensor = allocate(wanted)
        elif _differs_only_in_unused_strides(meta_of(tensor), wanted):
            tensor = tensor.as_strided(wanted.shape, wanted.strides)
        elif meta_of(tensor) != wanted:
            tensor = allocate(wanted).copy_(tensor.sum_to_size(wanted.shape))
        results.append(tensor)
    return results
