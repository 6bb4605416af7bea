"""Reads the term of a score as a modest part plus a bias, and finds the fills in that bias."""

import functools
import math
from typing import Any, NamedTuple

import torch

from torchext.attention.mask_ops import HUGE
from torchext.inductor.attention import terms
from torchext.inductor.attention.bounds import Bounds
from torchext.inductor.attention.terms import BATCH, HEAD, KV, SCORE, Q, Term, make, number

_NOTHING = terms.constant(0, torch.float32)
_LEAST_FACTOR = 1e-15  # of those that can be multiplied together without leaving fp32's range


class Fill(NamedTuple):
    term: Term  # a `where` between a huge negative constant and `otherwise`
    visible: Term
    otherwise: Term
    ceiling: float  # where it hides, no score is above this after the whole chain


def _factor(term: Term, operand: Term) -> float | None:
    """Returns the factor by which `term` multiplies its operand, if it is a positive constant."""
    others = [number(x) for x in term.args if x is not operand]
    if len(others) != 1 or not others[0] or not 0 < others[0] < math.inf or term.kwargs:
        return None
    if term.name == "truediv" and term.args[0] is operand:
        return 1 / others[0]
    return others[0] if term.name == "mul" else None


def split_scale(term: Term) -> tuple[float, Term]:
    """Splits off the constant factors that come first, which the op applies for free."""
    scale = 1.0
    while True:
        uses = [part for part in term.parts() if SCORE in part.operands()]
        factor = _factor(uses[0], SCORE) if len(uses) == 1 else None
        if factor is None or not _LEAST_FACTOR < scale * factor < 1 / _LEAST_FACTOR:
            return scale, term
        scale, term = scale * factor, terms.substituted(term, {uses[0]: SCORE})


def _summands(term: Term) -> list[Term]:
    """Returns the operands by which a change in the score passes on at about its size."""
    name, args = term.name, term.args
    if not term.dtype.is_floating_point or term.kwargs:
        return []
    if name == "where":
        found = () if args[0].reads(SCORE) else args[1:]
    elif name in ("add", "cast", "maximum"):
        found = args
    elif name in ("sub", "clamp"):
        found = () if any(isinstance(x, Term) and x.reads(SCORE) for x in args[1:]) else args[:1]
    else:
        found = tuple(x for x in term.operands() if _factor(term, x))
    return [x for x in found if isinstance(x, Term) and x.dtype.is_floating_point]


def without(fills: list[Fill], term: Term) -> Term:
    """Returns the term where all of them are visible."""
    return terms.substituted(term, {fill.term: fill.otherwise for fill in fills})


def conditions_of(fills: list[Fill]) -> list[Term]:
    return [each for fill in fills for each in terms.conditions_of(fill.visible)]


class Chain:
    """`shape` has the batch, the heads, the queries and the keys."""

    def __init__(self, term: Term, shape: tuple[Any, ...]) -> None:
        sizes = dict(zip((BATCH, HEAD, Q, KV), shape, strict=True))
        self.term, self.bounds = term, Bounds(sizes)
        self._scored: list[Term] = []
        self.bias_of = functools.cache(self._bias_of)
        self.bias = self.bias_of(term)
        scaled = Bounds(sizes, scales_are_one=True)
        # Otherwise the bias does not tell which scores are negligible.
        self.is_modest = all(scaled.of(part).magnitude < -HUGE for part in self._scored)

    def _bias_of(self, term: Term) -> Term:
        """Returns the term with zero for each part that depends on the score in any other way."""
        if not term.reads(SCORE):
            return term
        summands = _summands(term)
        if not any(each.reads(SCORE) for each in summands):
            self._scored.append(term)
            return _NOTHING
        args = (self.bias_of(x) if x in summands else x for x in term.args)
        return make(term.name, torch.promote_types(term.dtype, torch.float32), *args)

    def _as_fill(self, term: Term) -> Fill | None:
        if term.name != "where" or not _summands(term):
            return None
        for hidden in (2, 1):
            value = number(term.args[hidden])
            if value is None or not value <= 2 * HUGE:
                continue
            filled = terms.substituted(self.term, {term: term.args[hidden]})
            low, high = self.bounds.of(self.bias_of(filled) if self.is_modest else filled)
            if low <= 2 * HUGE:
                visible = term.args[0] if hidden == 2 else terms.negation(term.args[0])
                return Fill(term, visible, term.args[3 - hidden], high)
        return None

    def fills(self) -> list[Fill]:
        """Finds the fills that lie on every score's way, the outer ones first."""
        found, parts = [], [self.term]
        seen = set(parts)
        for part in parts:
            if fill := self._as_fill(part):
                found.append(fill)
            inner = [fill.otherwise] if fill else [] if part.name == "where" else _summands(part)
            parts += [x for x in dict.fromkeys(inner) if x not in seen]
            seen.update(inner)
        return found
