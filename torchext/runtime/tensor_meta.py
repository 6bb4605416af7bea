"""Tensors without their data."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_PROPERTIES = ["shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_meta"]
_PROPERTIES += ["requires_grad", "grad_fn"]
# What `__torch_function__` is asked that needs none of a tensor's values.
METADATA_QUERIES = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.is_floating_point,
)


class TensorMeta(NamedTuple):
    """A tensor's metadata and, in a plan, where a call's launches find its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    alignment: int = 32  # of its address: 32, 16 or 1
    slot: int | None = None  # among a call's addresses
    offset: int = 0  # from that address, in bytes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def broadcast_strides(self) -> list[int]:
        """The strides, with zero for each dimension of size 1."""
        return [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]

    def has_aligned_rows(self, multiple: int = 16) -> bool:
        """Whether the rows are contiguous, and start at multiples of so many bytes."""
        *outer, (width, step) = zip(self.shape, self.strides, strict=True)
        elements = multiple // self.dtype.itemsize
        rows_are_aligned = all(n == 1 or stride % elements == 0 for n, stride in outer)
        return self.alignment >= multiple and rows_are_aligned and (width == 1 or step == 1)

    def is_contiguous(self) -> bool:
        dense = contiguous(self.shape, self.dtype, self.device)
        return self.broadcast_strides == dense.broadcast_strides

    def view(self, shape: Sequence[int], strides: Sequence[int]) -> "TensorMeta":
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def transposed(self) -> "TensorMeta":
        """Exchanges the last two dimensions."""
        *batch, rows, columns = self.shape
        *batch_strides, row_stride, column_stride = self.broadcast_strides
        return self.view((*batch, columns, rows), (*batch_strides, column_stride, row_stride))

    def unsqueezed(self, dim: int) -> "TensorMeta":
        """Inserts a dimension of size 1. `dim` is negative."""
        shape, strides, at = self.shape, self.broadcast_strides, self.ndim + 1 + dim
        return self.view([*shape[:at], 1, *shape[at:]], [*strides[:at], 0, *strides[at:]])

    def expanded(self, shape: Sequence[int]) -> "TensorMeta":
        return self.view(shape, [0] * (len(shape) - self.ndim) + self.broadcast_strides)

    def batched(self) -> "TensorMeta":
        """Gives a matrix or a vector leading dimensions, up to three in all."""
        return self.expanded((1,) * (3 - self.ndim) + self.shape)


def meta_of(tensor: Tensor | TensorMeta) -> TensorMeta:
    """Describes a tensor, which may be fake. It is taken to be aligned."""
    if isinstance(tensor, TensorMeta):
        return tensor
    return TensorMeta(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def meta_with_alignment(tensor: Tensor) -> TensorMeta:
    """Describes a real tensor."""
    alignment = next(n for n in (32, 16, 1) if tensor.data_ptr() % n == 0)
    return meta_of(tensor)._replace(alignment=alignment)


def contiguous(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> TensorMeta:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return TensorMeta(tuple(shape), tuple(strides), dtype, device)


def allocate(meta: TensorMeta) -> Tensor:
    return torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=meta.device)
