"""The least and the largest value that a term can take, by interval arithmetic."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from torchext.inductor.attention import terms
from torchext.inductor.attention.terms import KV, SCORE, Q, Term, number


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


_ANYTHING = Interval(-math.inf, math.inf)  # NaN too
_USUAL_SCORES = Interval(-100, 100)
_AT_CORNERS: dict[str, Callable[..., float]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "truediv")
}
_AT_CORNERS |= {"minimum": min, "maximum": max, "cast": operator.pos, "detach": operator.pos}
_WITHIN_ONE = ("tanh", "sigmoid", "erf", "sin", "cos", "sign")
_WITHIN_THEIR_OPERAND = ("abs", "relu", "silu", "gelu")


def _of_type(dtype: torch.dtype) -> Interval:
    if dtype == torch.bool:
        return Interval(0, 1)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return Interval(limits.min, limits.max)


def _spanning(*values: float) -> Interval:
    return _ANYTHING if any(map(math.isnan, values)) else Interval(min(values), max(values))


def _is_scale(x: Any) -> bool:
    return isinstance(x, Term) and bool(x.loads()) and not x.reads(SCORE, Q, KV)


class Bounds:
    """Tensors that are read count as finite, and scores as far smaller than any fill.

    With `scales_are_one`, a factor that is read once for a whole head counts as part of the score.
    """

    def __init__(self, sizes: Mapping[Term, Any], scales_are_one: bool = False) -> None:
        self._scales_are_one = scales_are_one
        self._known = {SCORE: _USUAL_SCORES}
        for position, size in sizes.items():
            self._known[position] = Interval(0, size if isinstance(size, int) else terms.LONGEST)

    def of(self, x: Any) -> Interval:
        if (value := number(x)) is not None:
            return _spanning(value)
        if x not in self._known:
            found, limits = self._computed(x), _of_type(x.dtype)
            wraps = found.low < limits.low or found.high > limits.high
            self._known[x] = limits if wraps and not x.dtype.is_floating_point else found
        return self._known[x]

    def _computed(self, term: Term) -> Interval:
        name, args = term.name, term.args
        if name == "size":
            return Interval(-terms.LONGEST, terms.LONGEST)
        if name == "load":
            return _of_type(term.dtype)
        if self._scales_are_one and name in ("mul", "truediv"):
            for scored, factor in (args, args[::-1])[: 2 if name == "mul" else 1]:
                if _is_scale(factor) and isinstance(scored, Term) and scored.reads(SCORE):
                    return self.of(scored)
        if name == "where":
            return _spanning(*self.of(args[1]), *self.of(args[2]))
        if name == "clamp":
            low, high = self.of(args[0])
            for pick, limit in zip((max, min), args[1:], strict=True):
                if limit is not None:
                    low, high = pick(low, self.of(limit).low), pick(high, self.of(limit).high)
            return Interval(low, high)
        operands = [self.of(x) for x in args if isinstance(x, Term | int | float)]
        if name == "truediv" and operands[1].low <= 0 <= operands[1].high:
            return _ANYTHING
        if name in _AT_CORNERS and not term.kwargs:
            found = _spanning(*itertools.starmap(_AT_CORNERS[name], itertools.product(*operands)))
            return found if term.dtype.is_floating_point else _spanning(*found, 0)
        if name in _WITHIN_ONE:
            return Interval(-1, 1)
        if name in _WITHIN_THEIR_OPERAND:
            return Interval(-operands[0].magnitude, operands[0].magnitude)
        if any(each.magnitude == math.inf for each in operands):
            return _ANYTHING
        finite = _of_type(term.dtype)
        return finite._replace(low=-math.inf) if name.startswith("log") else finite
