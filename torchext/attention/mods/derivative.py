"""Reverse-mode differentiation of a score program."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from torchext.attention.mods.program import FLOATS, Op, Program, parse


class Gather(NamedTuple):
    load: int  # the position of a `load` from a learned table
    partial: int  # and of the result's derivative by it


class Derivative(NamedTuple):
    original: Program
    ops: tuple[Op, ...]  # the original's, and more
    partial: int  # the position of the result's derivative by the score
    gathers: tuple[Gather, ...]

    @property
    def results(self) -> list[int]:
        return [self.original.result, self.partial, *(each.partial for each in self.gathers)]


class _Value:
    """An op of the growing program. Arithmetic on it appends more."""

    def __init__(self, ops: list[Op], position: int) -> None:
        self.ops, self.position, self.type = ops, position, ops[position].type

    def emit(self, op: Op) -> "_Value":
        self.ops.append(op)
        return _Value(self.ops, len(self.ops) - 1)

    def like(self, other: "_Value | float") -> "_Value":
        if isinstance(other, _Value):
            return other
        return self.emit(Op("const", self.type, constant=float(other)))

    def apply(self, code: str, *others: "_Value | float", result_type: str = "") -> "_Value":
        operands = (self.position, *(self.like(other).position for other in others))
        return self.emit(Op(code, result_type or self.type, operands))

    def holds(self, comparison: str, other: "_Value | float") -> "_Value":
        return self.apply(comparison, other, result_type="bool")

    def where(self, condition: "_Value", other: "_Value | float" = 0) -> "_Value":
        return condition.apply("where", self, self.like(other), result_type=self.type)

    def __add__(self, other: "_Value | float") -> "_Value":
        return self.apply("add", other)

    def __rsub__(self, other: float) -> "_Value":
        return self.like(other).apply("sub", self)

    def __mul__(self, other: "_Value | float") -> "_Value":
        op = self.ops[self.position]
        is_one = op.code == "const" and op.constant == 1
        return self.like(other) if is_one else self.apply("mul", other)

    def __truediv__(self, other: "_Value") -> "_Value":
        return self.apply("div", other)

    def __neg__(self) -> "_Value":
        return self.apply("neg")


def _share(g: _Value, mine: _Value, other: _Value, beaten: str) -> _Value:
    """Differentiates a minimum or a maximum. A tie gives each side half, as in PyTorch."""
    return g.like(0).where(mine.holds(beaten, other), (g * 0.5).where(mine.holds("eq", other), g))


def _clamping(beaten: str) -> tuple[Callable[..., _Value], ...]:
    """Makes the rules of a minimum or a maximum whose first operand takes all of a tie."""
    return (
        lambda g, y, a, b: g.like(0).where(a.holds(beaten, b), g),
        lambda g, y, a, b: g.where(a.holds(beaten, b)),
    )


def _by_exponent(g: _Value, y: _Value, a: _Value, b: _Value) -> _Value:
    is_regular = a.holds("ne", 0).apply("or", b.holds("lt", 0))
    return (g * y * a.apply("log")).where(is_regular)


# For each operand, its term given g (the derivative by the op's result), y (that result) and the
# operands. An opcode that is absent has none.
_RULES: dict[str, tuple[Callable[..., _Value] | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y / b)),
    "pow": (
        lambda g, y, a, b: (g * b * a.apply("pow", b + -1)).where(b.holds("ne", 0)),
        _by_exponent,
    ),
    "mod": (lambda g, y, a, b: g, lambda g, y, a, b: -(g * a.apply("floordiv", b))),
    "fmod": (lambda g, y, a, b: g, lambda g, y, a, b: -(g * (a / b).apply("trunc"))),
    "min": (lambda g, y, a, b: _share(g, a, b, "gt"), lambda g, y, a, b: _share(g, b, a, "gt")),
    "max": (lambda g, y, a, b: _share(g, a, b, "lt"), lambda g, y, a, b: _share(g, b, a, "lt")),
    "clamp_min": _clamping("lt"),
    "clamp_max": _clamping("gt"),
    "round_bf16": (lambda g, y, a: g,),
    "round_f16": (lambda g, y, a: g,),
    "where": (None, lambda g, y, c, a, b: g.where(c), lambda g, y, c, a, b: g.like(0).where(c, g)),
    "cast": (lambda g, y, a: g.apply("cast", result_type=a.type),),
    "neg": (lambda g, y, a: -g,),
    "abs": (lambda g, y, a: g.where(a.holds("gt", 0), (-g).where(a.holds("lt", 0))),),
    "exp": (lambda g, y, a: g * y,),
    "exp2": (lambda g, y, a: g * y * math.log(2),),
    "expm1": (lambda g, y, a: g * (y + 1),),
    "log": (lambda g, y, a: g / a,),
    "log2": (lambda g, y, a: g / (a * math.log(2)),),
    "log1p": (lambda g, y, a: g / (a + 1),),
    "sqrt": (lambda g, y, a: g / (y * 2),),
    "rsqrt": (lambda g, y, a: g * (y * y * y) * -0.5,),
    "tanh": (lambda g, y, a: g * (1 - y * y),),
    "sigmoid": (lambda g, y, a: g * (y * (1 - y)),),
    "erf": (lambda g, y, a: g * (-(a * a)).apply("exp") * (2 / math.sqrt(math.pi)),),
    "sin": (lambda g, y, a: g * a.apply("cos"),),
    "cos": (lambda g, y, a: -(g * a.apply("sin")),),
    "tan": (lambda g, y, a: g * (y * y + 1),),
    "atan": (lambda g, y, a: g / (a * a + 1),),
}


@functools.lru_cache(maxsize=256)
def differentiate(program: Program, learned: tuple[int, ...] = ()) -> Derivative:
    """Differentiates a score program by the score, and by the captures in the `learned` slots."""
    ops, live = list(program.ops), program.live()
    varying: set[int] = set()
    for position in live:
        op = ops[position]
        is_source = op.code == "score" or (op.code == "load" and op.slot in learned)
        follows = op.code in _RULES and varying.intersection(op.operands)
        if op.type in FLOATS and (is_source or follows):
            varying.add(position)
    result = _Value(ops, program.result)
    partials = {program.result: result.like(1)}
    by_score, gathers = None, []
    for position in reversed(live):
        op, partial = ops[position], partials.get(position)
        if partial is None or position not in varying:
            continue
        if op.code == "score":
            by_score = partial + by_score if by_score else partial
        elif op.code == "load":
            gathers.append(Gather(position, partial.position))
        values = [_Value(ops, each) for each in (position, *op.operands)]
        for rule, operand in zip(_RULES.get(op.code, ()), op.operands, strict=False):
            if rule and operand in varying:
                term = rule(partial, *values)
                partials[operand] = partials[operand] + term if operand in partials else term
    by_score = by_score or result.like(0)
    return Derivative(program, tuple(ops), by_score.position, tuple(gathers))


@functools.lru_cache(maxsize=256)
def learnable_slots(score_program: str) -> frozenset[int]:
    """Returns the captures that have a gradient. One that is only compared, or masks, has none."""
    program = parse(score_program, "score")
    if program is None:
        return frozenset()
    derivative = differentiate(program, tuple(op.slot for op in program.ops if op.code == "load"))
    return frozenset(derivative.ops[each.load].slot for each in derivative.gathers)
