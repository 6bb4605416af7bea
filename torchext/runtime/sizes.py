"""Symbolic sizes, with which one plan serves every call of its size class.

A planner is ordinary integer code, but it runs on `Size`s, which record it on a `Tape`. Arithmetic
becomes a formula. A comparison becomes a guard: the plan holds only for sizes that compare alike.
Any other use, such as `int(size)`, an index or a format string, guards the exact value. So a plan
is never reused where the planner would have made another. For each call, the launcher checks the
guards and evaluates the formulas, which binds the sizes.

Fewer guards mean fewer plans. Use `minimum` and `maximum` where either side may win, and format a
message only to raise it. Like `torch.SymInt`, a `Size` is annotated as an `int`.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torchext.runtime._launcher import Formulas, Operation

_FUNCTIONS: dict[Operation, Callable[[int, int], int]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.FLOOR_DIVIDE: operator.floordiv,
    Operation.REMAINDER: operator.mod,
    Operation.MINIMUM: min,
    Operation.MAXIMUM: max,
    Operation.GCD: math.gcd,
}
# The second operand that leaves the first as it is.
_IDENTITIES = {Operation.ADD: 0, Operation.MULTIPLY: 1, Operation.FLOOR_DIVIDE: 1, Operation.GCD: 0}


class Tape:
    """The values of one plan: its inputs first, then its constants and results."""

    def __init__(self, inputs: Sequence[int] = ()) -> None:
        self._initial = [0] * len(inputs)
        self._constants: dict[int, int] = {}
        self._instructions: dict[tuple[Operation, int, int], int] = {}  # to the result's index
        self.inputs: list[Any] = [Size(self, index, value) for index, value in enumerate(inputs)]

    def _append(self, value: int) -> int:
        self._initial.append(value)
        return len(self._initial) - 1

    def index(self, value: Any) -> int:
        """Returns where the launcher finds a size or a constant."""
        if isinstance(value, Size):
            return value.index
        if value not in self._constants:
            self._constants[value] = self._append(operator.index(value))
        return self._constants[value]

    def record(self, operation: Operation, a: Any, b: Any) -> int:
        """Adds a formula or a guard unless it is there, and returns its result's index."""
        key = operation, self.index(a), self.index(b)
        if key not in self._instructions:
            self._instructions[key] = self._append(0) if operation in _FUNCTIONS else 0
        return self._instructions[key]

    def compile(self, tuples: Sequence[Sequence[int]] = ()) -> Formulas:
        """Hands the tape to the launcher, which also returns `tuples` of sizes for each call."""
        indices = [[self.index(size) for size in each] for each in tuples]
        return Formulas(
            inputs=len(self.inputs),
            initial=self._initial,
            instructions=[(*key, result) for key, result in self._instructions.items()],
            tuples=indices,
        )


def _example(value: Any) -> int:
    return value.example if isinstance(value, Size) else operator.index(value)


def _compute(operation: Operation, a: Any, b: Any) -> Any:
    example = _FUNCTIONS[operation](_example(a), _example(b))
    if not isinstance(b, Size) and (not isinstance(a, Size) or b == _IDENTITIES.get(operation)):
        return a if isinstance(a, Size) else example
    tape = (a if isinstance(a, Size) else b).tape
    return Size(tape, tape.record(operation, a, b), example)


class Size:
    """An integer that later calls may change. `example` is its value in the call being planned."""

    __slots__ = ("example", "index", "tape")

    def __init__(self, tape: Tape, index: int, example: int) -> None:
        self.tape, self.index, self.example = tape, index, example

    def __add__(self, other: int) -> int:
        return _compute(Operation.ADD, self, other)

    def __sub__(self, other: int) -> int:
        return _compute(Operation.SUBTRACT, self, other)

    def __rsub__(self, other: int) -> int:
        return _compute(Operation.SUBTRACT, other, self)

    def __neg__(self) -> int:
        return _compute(Operation.SUBTRACT, 0, self)

    def __mul__(self, other: int) -> int:
        return _compute(Operation.MULTIPLY, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: int) -> int:
        return _compute(Operation.FLOOR_DIVIDE, self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _compute(Operation.FLOOR_DIVIDE, other, self)

    def __mod__(self, other: int) -> int:
        return _compute(Operation.REMAINDER, self, other)

    def __rmod__(self, other: int) -> int:
        return _compute(Operation.REMAINDER, other, self)

    def _guard_less(self, a: Any, b: Any) -> bool:
        holds = _example(a) < _example(b)
        self.tape.record(Operation.LESS if holds else Operation.NOT_LESS, a, b)
        return holds

    def __lt__(self, other: int) -> bool:
        return self._guard_less(self, other)

    def __gt__(self, other: int) -> bool:
        return self._guard_less(other, self)

    def __le__(self, other: int) -> bool:
        return not self._guard_less(other, self)

    def __ge__(self, other: int) -> bool:
        return not self._guard_less(self, other)

    def __eq__(self, other: object) -> bool:
        holds = self.example == _example(other)
        self.tape.record(Operation.EQUAL if holds else Operation.NOT_EQUAL, self, other)
        return holds

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.tape.record(Operation.EQUAL, self, self.example)
        return self.example

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))


def minimum(first: int, *others: int) -> int:
    """`min` without a guard."""
    return functools.reduce(functools.partial(_compute, Operation.MINIMUM), others, first)


def maximum(first: int, *others: int) -> int:
    """`max` without a guard."""
    return functools.reduce(functools.partial(_compute, Operation.MAXIMUM), others, first)


def gcd(first: int, *others: int) -> int:
    """`math.gcd` without a guard, for sizes that are not negative."""
    return functools.reduce(functools.partial(_compute, Operation.GCD), others, first)


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
