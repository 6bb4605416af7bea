"""Tensors without their data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool = True  # its address, to 16 bytes


def spec(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def spec_with_alignment(tensor: Tensor) -> Spec:
    return spec(tensor)._replace(aligned=tensor.data_ptr() % 16 == 0)


def contiguous(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Spec:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return Spec(tuple(shape), tuple(strides), dtype, device)


def has_aligned_rows(tensor: Spec) -> bool:
    """Whether the rows are contiguous and start at multiples of 16 bytes."""
    *outer, (dim, dim_stride) = zip(tensor.shape, tensor.strides, strict=True)
    per_piece = 16 // tensor.dtype.itemsize
    aligned = tensor.aligned and all(n == 1 or stride % per_piece == 0 for n, stride in outer)
    return aligned and (dim == 1 or dim_stride == 1)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def empty_like(wanted: Spec) -> Tensor:
    return torch.empty_strided(
        wanted.shape, wanted.strides, dtype=wanted.dtype, device=wanted.device
    )


def specs_of(tensors: Sequence[Tensor | None], with_alignment: bool = False) -> list[Any]:
    describe = spec_with_alignment if with_alignment else spec
    return [None if tensor is None else describe(tensor) for tensor in tensors]
