"""Expressions for one element of a tensor, in terms of a score's position."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torchext.attention.mods.program import INPUTS

_FOLDS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")
}
_FOLDS |= {"truediv": lambda a, b: a / b, "cast": lambda a: a, "logical_not": operator.not_}
_FOLDS["log"] = lambda a: math.log(a) if a > 0 else -math.inf if a == 0 else math.nan
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
_Q, _KV = sympy.symbols("q kv", integer=True, nonnegative=True)


@dataclass(frozen=True)
class Term:
    """`name` is one of a mod's operations or inputs, or else one of these.

    constant: a number. size: a symbolic integer. cast: its operand as `dtype`.
    merged: the first index times a size, plus the second.
    load: a graph's node, how often it has been written, and an index for each dimension.
    """

    name: str
    dtype: torch.dtype
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.name, self.dtype, self.args, self.kwargs))

    def __hash__(self) -> int:
        return self._hash

    def operands(self) -> Iterator["Term"]:
        return (x for x in (*self.args, *dict(self.kwargs).values()) if isinstance(x, Term))

    @functools.cached_property
    def parts(self) -> frozenset["Term"]:
        """Itself, and all that it is made of."""
        return frozenset([self]).union(*(operand.parts for operand in self.operands()))

    def reads(self, *inputs: "Term") -> bool:
        """Any of them."""
        return not self.parts.isdisjoint(inputs)

    @property
    def varies_with_both(self) -> bool:
        return self.reads(Q) and self.reads(KV)


SCORE = Term("score", torch.float32)
BATCH, HEAD, Q, KV = (Term(name, torch.int64) for name in list(INPUTS)[1:])


def constant(value: Any, dtype: torch.dtype) -> Term:
    if dtype.is_floating_point:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            value = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()
    kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
    return Term("constant", dtype, (kind(value),))


def integer(value: Any) -> Term:
    """Of an int or a SymInt."""
    if isinstance(value, torch.SymInt) and not value.node.expr.is_number:
        return Term("size", torch.int64, (value.node.expr,))
    return constant(int(value), torch.int64)


ZERO, TRUE, FALSE = integer(0), constant(True, torch.bool), constant(False, torch.bool)


def number(x: Any) -> Any:
    """The value of a constant or of a Python number, or None."""
    if isinstance(x, Term):
        return x.args[0] if x.name == "constant" else None
    return x if isinstance(x, int | float) else None


def is_choice(x: Any) -> bool:
    """Between two constants."""
    return isinstance(x, Term) and x.name == "where" and None not in map(number, x.args[1:])


def _formula(x: Any) -> Any:
    """Of a sum of positions and sizes, or None."""
    if type(value := number(x)) is int:
        return sympy.Integer(value)
    if not isinstance(x, Term) or x.dtype not in (torch.int32, torch.int64) or x.kwargs:
        return None
    if x.name in ("q", "kv", "size"):
        return x.args[0] if x.args else _Q if x == Q else _KV
    if x.name in ("add", "sub", "neg", "cast"):
        operands = [_formula(operand) for operand in x.args]
        return None if None in operands else _FOLDS[x.name](*operands)
    return None


def _margin(condition: Term) -> Any:
    """For an order between such sums, what is zero or more exactly where it holds."""
    if condition.name not in ("lt", "le", "gt", "ge"):
        return None
    larger, less = map(_formula, condition.args[:: 1 if condition.name[0] == "g" else -1])
    return None if None in (larger, less) else larger - less - int(condition.name[1] == "t")


def is_causal(condition: Term, shift: Any = 0) -> bool:
    """Whether it says `kv <= q + shift`."""
    margin = _margin(condition)
    return margin is not None and (margin - (_Q - _KV + _formula(integer(shift)))).expand() == 0


def holds_on_the_diagonal(condition: Term) -> bool:
    margin = _margin(condition)
    return margin is not None and bool(margin.subs(_KV, _Q).is_nonnegative)


def is_never_negative(x: Term) -> bool:
    formula = _formula(x)
    return x in (BATCH, HEAD) or (formula is not None and bool(formula.is_nonnegative))


def _folded(name: str, dtype: torch.dtype, args: tuple[Any, ...]) -> Term | None:
    numbers = [number(x) for x in args]
    wraps = not dtype.is_floating_point and dtype not in (torch.int64, torch.bool)
    if name not in _FOLDS or (name == "truediv" and not numbers[1]):
        return None
    if None not in numbers:
        value = _FOLDS[name](*numbers)
        is_defined = dtype.is_floating_point or abs(value) < (128 if wraps else 2**62)
        return constant(value, dtype) if is_defined and not (wraps and value < 0) else None
    if numbers.count(None) == 1 and is_choice(choice := args[at := numbers.index(None)]):
        sides = [_folded(name, dtype, (*args[:at], x, *args[at + 1 :])) for x in choice.args[1:]]
        return None if None in sides else make("where", dtype, choice.args[0], *sides)
    return None


def _without_identities(name: str, dtype: torch.dtype, args: tuple[Any, ...]) -> Any:
    neutral = {"add": 0, "sub": 0, "mul": 1, "truediv": 1}
    neutral |= {"and": True, "or": False} if dtype == torch.bool else {}
    if name in neutral and number(args[1]) == neutral[name]:
        return args[0]
    if name in neutral and name not in ("sub", "truediv") and number(args[0]) == neutral[name]:
        return args[1]
    if name == "where" and number(args[0]) is not None:
        return args[1 if number(args[0]) else 2]
    if name == "where" and dtype == torch.bool and is_choice(Term(name, dtype, args)):
        yes, no = map(number, args[1:])
        return args[1] if yes == no else args[0] if yes else negation(args[0])
    if name == "where" and dtype == torch.bool and number(args[2]) is False:
        return make("and", dtype, *args[:2])
    return None


def cast(x: Term, dtype: torch.dtype) -> Term:
    """Floats are left as they are where that loses nothing, and so is the score."""
    if x.dtype == torch.bool != dtype:
        return make("where", dtype, x, constant(1, dtype), constant(0, dtype))
    if x.dtype == dtype or (folded := _folded("cast", dtype, (x,))):
        return x if x.dtype == dtype else folded  # type: ignore[return-value]
    is_real = x.dtype.is_floating_point and dtype.is_floating_point and dtype.itemsize <= 4
    return x if is_real and (dtype.itemsize == 4 or x.reads(SCORE)) else Term("cast", dtype, (x,))


def make(name: str, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Term:
    """An operation, simplified. Its arguments are terms and Python values."""
    term = Term(name, dtype, args, tuple(kwargs.items()))
    if kwargs:
        return term
    if (margin := _margin(term)) is not None and (margin.is_nonnegative or margin.is_negative):
        return TRUE if margin.is_nonnegative else FALSE
    if folded := _folded(name, dtype, args):
        return folded
    same = _without_identities(name, dtype, args)
    return cast(same, dtype) if isinstance(same, Term) else term


def negation(x: Term) -> Term:
    if x.name == "logical_not":
        return x.args[0]
    if x.name in _OPPOSITES and not any(each.dtype.is_floating_point for each in x.operands()):
        return make(_OPPOSITES[x.name], torch.bool, *x.args)
    if x.name == "or":
        return make("and", torch.bool, *map(negation, x.args))
    return make("logical_not", torch.bool, x)


def conditions_of(mask: Term) -> list[Term]:
    """What must all hold."""
    if mask.name != "and" or not all(isinstance(x, Term) for x in mask.args):
        return [] if mask == TRUE else [mask]
    return [each for x in mask.args for each in conditions_of(x)]


def all_of(conditions: list[Term]) -> Term:
    return functools.reduce(lambda a, b: make("and", torch.bool, a, b), conditions, TRUE)


def substituted(term: Term, replacements: Mapping[Term, Term]) -> Term:
    @functools.cache
    def visit(x: Any) -> Any:
        if x in replacements or not x.reads(*replacements):
            return replacements.get(x, x)
        args = (visit(y) if isinstance(y, Term) else y for y in x.args)
        kwargs = {key: visit(y) if isinstance(y, Term) else y for key, y in x.kwargs}
        return make(x.name, x.dtype, *args, **kwargs)

    return visit(term)
