"""Records typed ops, which promote as `torch.result_type` says.

Mods are traced on every call, which is why a result is never stale. To make that quick, the
programs that a recorder has seen form a tree of prefixes, and tracing a known one walks down it.
"""

import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext.attention.mods import program
from torchext.attention.mods.program import ARITHMETIC, DTYPES, FLOATS, TYPE_OF_DTYPE


class UnsupportedModError(NotImplementedError):
    """A score_mod or a mask_mod does something that a program cannot express."""

    def __init__(self, problem: str, line: str = "") -> None:
        super().__init__(f"{problem}\n  {line}" if line else problem)
        self.problem = problem
        self.line = line  # of the user's source, where known

    @property
    def summary(self) -> str:
        """Puts the reason and the place on one line, for a warning."""
        return f"{self.problem} ({self.line})" if self.line else self.problem


class Ref(NamedTuple):
    """The result of a recorded op."""

    position: int
    type: str
    was_number: bool = False  # in the Python source


class Prefix:
    """The first ops of a program. `row` is the last of them."""

    __slots__ = ("children", "parent", "ref", "row", "shortcuts", "texts")

    def __init__(self, parent: "Prefix | None" = None, row: tuple[Any, ...] = ("", "")) -> None:
        self.parent = parent
        self.row = row
        self.ref: Ref = Ref(parent.ref.position + 1 if parent else -1, row[1])
        self.children: dict[tuple[Any, ...], Prefix] = {}
        self.shortcuts: dict[tuple[Any, ...], Any] = {}  # where whole operations lead from here
        self.texts: dict[int, str] = {}  # the programs that end here, by their result

    def rows(self) -> list[tuple[Any, ...]]:
        rows, prefix = [], self
        while prefix.parent:
            rows.append(prefix.row)
            prefix = prefix.parent
        return rows[::-1]


class Arguments:
    """The run-time values of the programs of one call."""

    __slots__ = ("captures", "device", "floats", "ints")

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.captures: list[Tensor] = []
        self.ints: list[int] = []
        self.floats: list[float] = []

    def capture(self, tensor: Tensor) -> int:
        slot = 0
        for known in self.captures:
            if known is tensor:
                return slot
            slot += 1
        self.captures.append(tensor)
        return slot

    def lists(self) -> tuple[Any, ...]:
        """Returns an op's captures, ints and floats."""
        return self.captures or None, self.ints or None, self.floats or None

    def compute(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Runs a tensor operation for the tracer. A graph rewrite records it instead."""
        return function(*args, **kwargs)

    def on_device(self, scalar: Any, dtype: torch.dtype) -> Tensor:
        """Makes a tensor of a host value that exists at run time. Multiplying needs no copy."""
        one = self.compute(torch.ones, (), dtype=dtype, device=self.device)
        return self.compute(torch.mul, one, scalar)


_KINDS: dict[type, str] = {
    bool: "bool",
    int: "int",
    float: "float",
    torch.SymInt: "int",
    torch.SymFloat: "float",
}


def _promotions() -> dict[tuple[str, str], str]:
    """Tabulates PyTorch's result type for each pair of kinds, for tensors with no dimensions."""
    examples: dict[str, Any] = {"int": 1, "float": 1.0}
    examples |= {name: torch.empty((), dtype=kind, device="meta") for name, kind in DTYPES.items()}
    return {
        (a, b): TYPE_OF_DTYPE[torch.result_type(examples[a], examples[b])]
        for a, b in itertools.product(examples, repeat=2)
    }


_PROMOTED = _promotions()
_INDEX_KINDS = {"int", "i64", "i32", "i16", "i8"}  # PyTorch takes bool and uint8 as masks
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def type_of_dtype(dtype: torch.dtype) -> str:
    if dtype not in TYPE_OF_DTYPE:
        raise UnsupportedModError(f"the type {dtype} is not supported")
    return TYPE_OF_DTYPE[dtype]


def _kind(operand: Any) -> str:
    if type(operand) is Ref:
        return operand.type
    if kind := _KINDS.get(type(operand)):
        return kind
    if isinstance(operand, numbers.Real):
        return "int" if isinstance(operand, numbers.Integral) else "float"
    raise UnsupportedModError(f"a value of type {type(operand).__name__} is not supported")


def is_number(operand: Any) -> bool:
    """Whether PyTorch would see a Python number, and not a tensor."""
    return type(operand) is not Ref or operand.was_number


class Recorder:
    """An operand is a Ref or a number. Numbers become run-time arguments."""

    __slots__ = ("aliases", "arguments", "keeps_doubles", "prefix", "undoing")
    arguments: Arguments  # of the call being traced

    def __init__(self, keeps_doubles: bool) -> None:
        """Without `keeps_doubles`, a lone captured double is read as fp32, which is far quicker."""
        self.prefix, self.keeps_doubles = Prefix(), keeps_doubles
        # For in-place operations: see mutation.py.
        self.aliases: list[list[Any]] = []
        self.undoing: list[Callable[[], None]] = []

    def emit(self, *row: Any) -> Ref:
        child = self.prefix.children.get(row)
        if child is None:
            if self.prefix.ref.position + 1 == program.MAX_OPS:
                raise UnsupportedModError(
                    f"more than {program.MAX_OPS} operations are not supported"
                )
            child = self.prefix.children[row] = Prefix(self.prefix, row)
        self.prefix = child
        return child.ref

    def constant(self, value: float, type_name: str) -> Ref:
        """Records a number that is part of the program, and so of the compiled kernel."""
        if type_name in FLOATS:
            return self.emit("const", type_name, float(value).hex())
        return self.emit("const", type_name, bool(value) if type_name == "bool" else int(value))

    def cast(self, operand: Any, type_name: str) -> Ref:
        if type(operand) is not Ref:
            operand = self._number(operand, type_name)
        if operand.type == type_name:
            return operand
        return self.emit("cast", type_name, operand.position)

    def _number(self, number: Any, wanted: str) -> Ref:
        kind = _kind(number)
        if kind == "bool":
            return self.constant(number, wanted)
        # 50 and 50.5 make the same program where a float is wanted.
        if kind == "float" or (wanted in FLOATS and type(number) is not torch.SymInt):
            float_type = wanted if wanted in FLOATS else "f64"
            if type(number) is torch.SymFloat:  # reading it would recompile for each value
                return self.load(self.arguments.on_device(number, DTYPES[float_type]), [])
            number = float(number)
            if not math.isfinite(number):  # these do not survive every serialisation of a graph
                return self.constant(number, float_type)
            self.arguments.floats.append(number)
            return self.emit("float", float_type, len(self.arguments.floats) - 1)
        if type(number) is not torch.SymInt:
            number = int(number)
            if not -(2**63) <= number < 2**63:
                raise UnsupportedModError(f"the number {number} does not fit in 64 bits")
        self.arguments.ints.append(number)
        return self.emit("int", "i64", len(self.arguments.ints) - 1)

    @staticmethod
    def common_type(a: Any, b: Any) -> str:
        return _PROMOTED[_kind(a), _kind(b)]

    def arithmetic(self, code: str, *operands: Any) -> Ref:
        type_name = self.common_type(operands[0], operands[-1])
        allowed = ARITHMETIC[code][1]
        if type_name not in allowed:
            if allowed is FLOATS:
                type_name = "f32"
            elif type_name == "bool" and code in _ON_BOOLS:
                code = _ON_BOOLS[code]
            else:
                raise UnsupportedModError(f"`{code}` is not supported on {DTYPES[type_name]}")
        return self.emit(code, type_name, *[self.cast(x, type_name).position for x in operands])

    def compare(self, code: str, a: Any, b: Any) -> Ref:
        type_name = self.common_type(a, b)
        return self.emit(
            code, "bool", self.cast(a, type_name).position, self.cast(b, type_name).position
        )

    def where(self, condition: Any, a: Any, b: Any) -> Ref:
        if _kind(condition) != "bool":
            raise UnsupportedModError("the condition of `where` must be boolean")
        type_name = self.common_type(a, b)
        chosen = [self.cast(x, type_name).position for x in (a, b)]
        return self.emit("where", type_name, self.cast(condition, "bool").position, *chosen)

    def load(self, tensor: Tensor, indices: list[Any]) -> Ref:
        positions = []
        for index in indices:
            kind = index.type if type(index) is Ref else _kind(index)
            if kind not in _INDEX_KINDS:
                raise UnsupportedModError(f"an index of type {kind} is not supported")
            positions.append((index if type(index) is Ref else self.cast(index, "i64")).position)
        slot = self.arguments.capture(tensor)
        return self.emit("load", type_of_dtype(tensor.dtype), slot, *positions)

    def scalar_tensor(self, tensor: Tensor) -> Ref:
        """Makes an operand of a captured tensor with no dimensions."""
        type_name = type_of_dtype(tensor.dtype)
        if type_name == "f64" and not self.keeps_doubles:
            type_name = "f32"
        if tensor.device.type == "cpu" != self.arguments.device.type:
            if type(tensor) is Tensor and not tensor.requires_grad:
                return self.cast(tensor.item(), type_name)
            tensor = self.arguments.on_device(tensor, tensor.dtype)
        return self.cast(self.load(tensor, []), type_name)
