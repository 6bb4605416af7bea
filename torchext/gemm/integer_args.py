"""The records of the integer GEMMs, and the checks that every device shares."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Annotated, ClassVar

import torch

from torchext.runtime.args import OpArgs, T, TensorArg
from torchext.runtime.checks import (
    FLOATS,
    broadcast_size,
    check_broadcast,
    check_choice,
    check_devices,
)
from torchext.runtime.tensor_meta import TensorMeta, contiguous

BYTES = (torch.int8, torch.uint8)
INTEGERS = (*BYTES, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64, torch.uint64)


@dataclass(eq=False)
class IntegerArgs(OpArgs[T]):
    op: ClassVar[str]
    operand_dtypes: ClassVar[tuple[torch.dtype, ...]] = BYTES
    min_rank: ClassVar[int] = 1

    a: Annotated[T, TensorArg("*mk")]
    b: Annotated[T, TensorArg("*kn")]

    def result_dtype(self) -> torch.dtype:
        """Checks `out_dtype`, if the op has one."""
        return torch.int32


@dataclass(eq=False)
class I8DotArgs(IntegerArgs[T]):
    op = "i8_dot"

    acc: Annotated[T | None, TensorArg("*mn")] = None


@dataclass(eq=False)
class IntDotArgs(I8DotArgs[T]):
    op = "int_dot"
    operand_dtypes = INTEGERS

    out_dtype: torch.dtype | None = None

    def result_dtype(self) -> torch.dtype:
        a, b = self.a.dtype, self.b.dtype
        if self.out_dtype is None and a != b:
            raise TypeError(
                f"ext::{self.op}: a is {a} and b is {b}; give them one type, or give out_dtype"
            )
        wide_enough = [each for each in INTEGERS if each.itemsize >= max(a.itemsize, b.itemsize)]
        check_choice(self.op, "out_dtype", self.out_dtype or a, wide_enough)
        return self.out_dtype or a


@dataclass(eq=False)
class ScaledDotArgs(IntegerArgs[T]):
    op = "i8_scaled_dot"
    min_rank = 2

    a_scale: Annotated[T, TensorArg("*mn", gradient=True)]
    b_scale: Annotated[T, TensorArg("*mn", gradient=True)]
    bias: Annotated[T | None, TensorArg("*mn", gradient=True)] = None
    a_zero_point: Annotated[T | None, TensorArg("*mn")] = None
    out_dtype: torch.dtype | None = None
    b_sums: Annotated[T | None, TensorArg("*mn")] = None

    def result_dtype(self) -> torch.dtype:
        check_choice(self.op, "out_dtype", self.out_dtype or torch.bfloat16, FLOATS)
        return self.out_dtype or torch.bfloat16


# The epilogue's vectors, with the types that each may have.
ROW_VECTORS = {"a_scale": FLOATS, "a_zero_point": INTEGERS}
COLUMN_VECTORS = {"b_scale": FLOATS, "bias": FLOATS, "b_sums": (torch.int32,)}


def _result_shape(args: IntegerArgs[TensorMeta]) -> tuple[int, ...]:
    op, a, b = args.op, args.a, args.b
    for name, operand in (("a", a), ("b", b)):
        if operand.ndim < args.min_rank:
            wanted = "1 dimension" if args.min_rank == 1 else f"{args.min_rank} dimensions"
            raise ValueError(
                f"ext::{op}: {name} has shape {list(operand.shape)}, but must have at least "
                f"{wanted}"
            )

    def mismatch(how: str) -> ValueError:
        return ValueError(f"ext::{op}: a has shape {list(a.shape)} and b {list(b.shape)}, {how}")

    k_size, *columns = b.shape[-2:]
    if a.shape[-1] != k_size:
        raise mismatch(f"but their K, {a.shape[-1]} and {k_size}, must match")
    batch: list[int] = []
    for of_a, of_b in zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1):
        if (size := broadcast_size(of_a, of_b)) is None:
            raise mismatch("whose batch dimensions do not broadcast")
        batch.insert(0, size)
    return *batch, *a.shape[-2:-1], *columns


def integer_results(args: IntegerArgs[TensorMeta]) -> list[TensorMeta]:
    """Checks a call, and describes its result."""
    op, tensors = args.op, args.tensors()
    for name in "ab":
        check_choice(op, name, tensors[name].dtype, args.operand_dtypes)
    dtype, shape = args.result_dtype(), _result_shape(args)
    check_devices(op, tensors)
    for dtypes_by_name, to, why in (
        ({"acc": (dtype,)}, shape, "the result's shape"),
        (ROW_VECTORS, (*shape[:-1], 1), "one value, or one for each row of a"),
        (COLUMN_VECTORS, (*shape[:-2], 1, *shape[-1:]), "one value, or one for each column of b"),
    ):
        for name, dtypes in dtypes_by_name.items():
            if tensor := tensors.get(name):
                check_choice(op, name, tensor.dtype, dtypes)
                check_broadcast(op, name, tensor, to, why)
    if "b_sums" in tensors and "a_zero_point" not in tensors:
        raise ValueError(f"ext::{op}: b_sums is given, but a_zero_point, which it serves, is not")
    return [contiguous(shape, dtype, args.a.device)]
