"""Views of placed tensors, and their form in csrc/common/strided.cuh."""

from collections.abc import Sequence

from torchext.runtime.launch import NULL, Field, i64
from torchext.runtime.planning import Placed, pointer

# Of any one dimension. The kernels count it in 32 bits, and may run a tile past its end.
MOST_ELEMENTS = 2**31 - 2**16


def check_sizes(op: str, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        if size > MOST_ELEMENTS:
            raise ValueError(f"ext::{op}: {name} is {size}, but must be at most {MOST_ELEMENTS}")


def view(tensor: Placed, shape: Sequence[int], strides: Sequence[int]) -> Placed:
    return tensor._replace(spec=tensor.spec._replace(shape=tuple(shape), strides=tuple(strides)))


def unsqueezed(tensor: Placed, dim: int) -> Placed:
    """`dim` is negative."""
    shape, strides = list(tensor.spec.shape), tensor.strides
    at = len(shape) + 1 + dim
    return view(tensor, [*shape[:at], 1, *shape[at:]], [*strides[:at], 0, *strides[at:]])


def transposed(tensor: Placed) -> Placed:
    return view(tensor, *((*s[:-2], s[-1], s[-2]) for s in (tensor.spec.shape, tensor.strides)))


def expanded(tensor: Placed, shape: Sequence[int]) -> Placed:
    return view(tensor, shape, [0] * (len(shape) - len(tensor.strides)) + tensor.strides)


def merged(tensors: dict[str, Placed]) -> dict[str, Placed]:
    """With as few dimensions before the last as they all allow, which may be none."""
    sizes: list[int] = []
    strides: list[list[int]] = []
    for dim, size in enumerate(next(iter(tensors.values())).spec.shape[:-1]):
        if size == 1:
            continue
        steps = [tensor.strides[dim] for tensor in tensors.values()]
        if sizes and strides[-1] == [size * s for s in steps] and sizes[-1] * size <= MOST_ELEMENTS:
            size *= sizes.pop()
            strides.pop()
        sizes.append(size)
        strides.append(steps)
    return {
        name: view(t, [*sizes, t.spec.shape[-1]], [*(each[i] for each in strides), t.strides[-1]])
        for i, (name, t) in enumerate(tensors.items())
    }


def as_stack(tensor: Placed) -> Placed:
    """With at least one batch dimension before its rows."""
    return expanded(tensor, (1,) * (3 - len(tensor.strides)) + tensor.spec.shape)


def strided(tensor: Placed | None, batch_dims: int) -> Field:
    if tensor is None:
        return (NULL, *i64(*[0] * (batch_dims + 2)))
    assert len(tensor.strides) == batch_dims + 2
    return (pointer(tensor), *i64(*tensor.strides))
