"""Copies of the tensors that kernels cannot read in place."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from torchext.runtime.args import Args
from torchext.runtime.sizes import round_up
from torchext.runtime.tensor_meta import TensorMeta

Copy: TypeAlias = Callable[[Tensor], Tensor]


class Copies:
    """How to copy each argument, by name. It is false if all are None."""

    def __init__(self, **copies: Copy | None) -> None:
        self._copies = {name: copy for name, copy in copies.items() if copy}

    def __bool__(self) -> bool:
        return bool(self._copies)

    def apply(self, args: Args) -> Args:
        return args.replace(**{n: copy(getattr(args, n)) for n, copy in self._copies.items()})


def dense_copy(tensor: Tensor, row_multiple: int = 1) -> Tensor:
    """Copies a tensor so that its rows are contiguous, and multiples of so many elements apart."""
    # PyTorch cannot copy every 8-bit type, but it can copy bytes.
    source = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    copy = source.new_empty(*tensor.shape[:-1], round_up(tensor.shape[-1], row_multiple))
    return copy[..., : tensor.shape[-1]].copy_(source).view(tensor.dtype)


def unless_dense(tensor: TensorMeta | None) -> Copy | None:
    """Asks for a copy unless the tensor is contiguous and aligned."""
    if tensor is None or 0 in tensor.shape or (tensor.is_contiguous() and tensor.alignment >= 16):
        return None
    return dense_copy


def unless_aligned_rows(tensor: TensorMeta, multiple: int = 16) -> Copy | None:
    """Asks for a copy unless the rows are contiguous and start at multiples of so many bytes."""
    if 0 in tensor.shape or tensor.has_aligned_rows(multiple):
        return None
    return functools.partial(dense_copy, row_multiple=multiple)


def unless_aligned_columns(tensor: TensorMeta, multiple: int = 16) -> Copy | None:
    """Asks the same of the tensor's transpose."""
    copy = unless_aligned_rows(tensor.transposed(), multiple)
    return copy and (lambda given: copy(given.mT).mT)


def unless_aligned_either_way(tensor: TensorMeta) -> Copy | None:
    """Asks for a copy, in the tensor's own order, unless its rows or its columns are aligned."""
    if tensor.has_aligned_rows():
        return None
    is_column_major = tensor.strides[-2] == 1
    return unless_aligned_columns(tensor) if is_column_major else unless_aligned_rows(tensor)
