"""Checks of arguments that several ops share."""

from collections.abc import Collection, Mapping

import torch

from torchext.runtime.tensor_meta import TensorMeta

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
# Of any one dimension. The kernels count it in 32 bits, and may run a tile past its end.
MAX_SIZE = 2**31 - 2**16


def check_choice(op: str, name: str, value: object, accepted: Collection[object]) -> None:
    if value not in accepted:
        listed = " or ".join(", ".join(map(repr, accepted)).rsplit(", ", 1))
        kind = TypeError if isinstance(value, torch.dtype) else ValueError
        raise kind(f"ext::{op}: {name} must be {listed}, but is {value!r}")


def check_devices(op: str, tensors: Mapping[str, TensorMeta | None]) -> None:
    (first_name, first), *others = ((n, t) for n, t in tensors.items() if t is not None)
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(
                f"ext::{op}: {name} is on {tensor.device}, but must be with {first_name} on "
                f"{first.device}"
            )


def check_rank(op: str, name: str, tensor: TensorMeta, form: str) -> None:
    """Checks the number of dimensions that `form` names, as in "E, K, N" or "..., K"."""
    names = form.split(", ")
    fits = tensor.ndim >= len(names) - 1 if "..." in names else tensor.ndim == len(names)
    if not fits:
        raise ValueError(f"ext::{op}: {name} has shape {list(tensor.shape)}, but must be [{form}]")


def _broadcasts(size: int, wanted: int) -> bool:
    # In this order, a symbolic size gets no guard where none is needed.
    return (isinstance(size, int) and size == 1) or size == wanted or size == 1


def check_broadcast(op: str, name: str, tensor: TensorMeta, to: tuple[int, ...], why: str) -> None:
    if tensor.ndim > len(to) or not all(map(_broadcasts, tensor.shape[::-1], to[::-1])):
        raise ValueError(
            f"ext::{op}: {name} has shape {list(tensor.shape)}, but must broadcast to "
            f"{list(to)}: {why}"
        )


def broadcast_size(a: int, b: int) -> int | None:
    """Returns the size that both broadcast to, or None."""
    if isinstance(a, int) and a == 1:
        return b
    if _broadcasts(b, a):
        return a
    return b if a == 1 else None


def check_sizes(op: str, sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        if size > MAX_SIZE:
            raise ValueError(f"ext::{op}: {name} is {size}, but must be at most {MAX_SIZE}")
