"""Batches of strided matrices, as csrc/common/strided.cuh has them."""

from torchext.runtime.checks import MAX_SIZE
from torchext.runtime.params import I64, Struct
from torchext.runtime.tensor_meta import TensorMeta


def coalesced(tensors: dict[str, TensorMeta]) -> dict[str, TensorMeta]:
    """Merges the dimensions before the last as far as all the tensors allow. None may be left."""
    sizes: list[int] = []
    strides: list[list[int]] = []
    for dim, size in enumerate(next(iter(tensors.values())).shape[:-1]):
        if size == 1:
            continue
        steps = [tensor.broadcast_strides[dim] for tensor in tensors.values()]
        if sizes and strides[-1] == [size * s for s in steps] and sizes[-1] * size <= MAX_SIZE:
            size *= sizes.pop()
            strides.pop()
        sizes.append(size)
        strides.append(steps)
    return {
        name: tensor.view(
            shape=[*sizes, tensor.shape[-1]],
            strides=[*(each[i] for each in strides), tensor.broadcast_strides[-1]],
        )
        for i, (name, tensor) in enumerate(tensors.items())
    }


def strided_params(tensor: TensorMeta | None, batch_dims: int) -> Struct:
    """Fills a `Strided`, with a null pointer if there is no tensor."""
    strides = tensor.broadcast_strides if tensor else [0] * (batch_dims + 2)
    *batch_strides, row_stride, column_stride = map(I64, strides)
    return {
        "data": tensor,
        "batch_strides": {"of": batch_strides},
        "row_stride": row_stride,
        "column_stride": column_stride,
    }
