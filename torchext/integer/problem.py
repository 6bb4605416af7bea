"""The integer ops' calls without their data, and the checks that every device shares."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch

from torchext.runtime.checks import FLOATS, check_choice, check_devices
from torchext.runtime.specs import Spec, contiguous

BYTES = (torch.int8, torch.uint8)
INTEGERS = (*BYTES, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64, torch.uint64)


class Product(NamedTuple):
    """A call of i8_dot, i8_scaled_dot or int_dot."""

    op: str
    out_dtype: torch.dtype | None
    a: Spec
    b: Spec
    acc: Spec | None = None
    a_scale: Spec | None = None
    b_scale: Spec | None = None
    bias: Spec | None = None
    a_zero_point: Spec | None = None
    b_sums: Spec | None = None

    def inputs(self) -> dict[str, Spec | None]:
        return {name: getattr(self, name) for name in self._fields[2:]}


def _fits(size: int, wanted: int) -> bool:
    """In an order that puts no guard on a symbolic size where none is needed."""
    return (isinstance(size, int) and size == 1) or size == wanted or size == 1


def _check_broadcast(op: str, name: str, tensor: Spec, shape: Sequence[int], what: str) -> None:
    if len(tensor.shape) > len(shape) or not all(map(_fits, tensor.shape[::-1], shape[::-1])):
        raise ValueError(
            f"ext::{op}: {name} has shape {list(tensor.shape)}, but must broadcast to "
            f"{list(shape)}: {what}"
        )


def _result_shape(op: str, a: Spec, b: Spec) -> tuple[int, ...]:
    least = 2 if op == "i8_scaled_dot" else 1
    for name, operand in (("a", a), ("b", b)):
        if len(operand.shape) < least:
            raise ValueError(
                f"ext::{op}: {name} has shape {list(operand.shape)}, but must have at least "
                f"{least} dimension{'s' * (least > 1)}"
            )
    shapes = f"a has shape {list(a.shape)} and b {list(b.shape)}"
    depth, *columns = b.shape[-2:]
    if a.shape[-1] != depth:
        raise ValueError(f"ext::{op}: {shapes}, but their K, {a.shape[-1]} and {depth}, must match")
    batch: list[int] = []
    for of_a, of_b in zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1):
        if isinstance(of_a, int) and of_a == 1:
            batch.insert(0, of_b)
        elif _fits(of_b, of_a) or of_a == 1:
            batch.insert(0, of_a if _fits(of_b, of_a) else of_b)
        else:
            raise ValueError(f"ext::{op}: {shapes}, whose batch dimensions do not broadcast")
    return (*batch, *a.shape[-2:-1], *columns)


def _result_type(product: Product) -> torch.dtype:
    op, wanted, a, b = product[:4]
    for name, operand in (("a", a), ("b", b)):
        check_choice(op, name, operand.dtype, INTEGERS if op == "int_dot" else BYTES)
    if op == "i8_dot":
        return torch.int32
    if op == "i8_scaled_dot":
        check_choice(op, "out_dtype", wanted or torch.bfloat16, FLOATS)
        return wanted or torch.bfloat16
    if wanted is None and a.dtype != b.dtype:
        raise TypeError(
            f"ext::{op}: a is {a.dtype} and b is {b.dtype}; give them one type, or give out_dtype"
        )
    width = max(a.dtype.itemsize, b.dtype.itemsize)
    check_choice(op, "out_dtype", wanted or a.dtype, [t for t in INTEGERS if t.itemsize >= width])
    return wanted or a.dtype


def product_result(product: Product) -> Spec:
    """Checks the call."""
    op, inputs = product.op, product.inputs()
    dtype, shape = _result_type(product), _result_shape(op, product.a, product.b)
    check_devices(op, inputs)
    rows = (*shape[:-1], 1), "one value, or one for each row of a"
    columns = (*shape[:-2], 1, *shape[-1:]), "one value, or one for each column of b"
    for name, types, extent in (
        ("acc", [dtype], (shape, "the result's shape")),
        ("a_scale", FLOATS, rows),
        ("b_scale", FLOATS, columns),
        ("bias", FLOATS, columns),
        ("a_zero_point", INTEGERS, rows),
        ("b_sums", [torch.int32], columns),
    ):
        if tensor := inputs[name]:
            check_choice(op, name, tensor.dtype, types)
            _check_broadcast(op, name, tensor, *extent)
    if product.b_sums and not product.a_zero_point:
        raise ValueError(f"ext::{op}: b_sums is given, but a_zero_point, which it serves, is not")
    return contiguous(shape, dtype, product.a.device)


def quantize_results(x: Spec, scale: Spec | None) -> tuple[Spec, Spec]:
    """Checks the call."""
    op, rows = "i8_quantize", (*x.shape[:-1], 1)
    check_choice(op, "x", x.dtype, FLOATS)
    if not x.shape:
        raise ValueError(f"ext::{op}: x has shape [], but must have at least 1 dimension")
    check_devices(op, {"x": x, "scale": scale})
    if scale:
        check_choice(op, "scale", scale.dtype, FLOATS)
        _check_broadcast(op, "scale", scale, rows, "one value, or one for each row of x")
    return contiguous(x.shape, torch.int8, x.device), contiguous(rows, torch.float32, x.device)
