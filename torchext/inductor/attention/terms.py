"""Expressions for one element of a tensor, in terms of a score's position."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torchext.attention.mods.program import COMPARISONS, INPUTS
from torchext.runtime import torch_private
from torchext.runtime.torch_private import unset_fake_temporarily

_FOLDS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg", *COMPARISONS)
}
_FOLDS |= {"cast": lambda a: a, "logical_not": torch.logical_not, "log": torch.log}
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
_Q, _KV = sympy.symbols("q kv", integer=True, nonnegative=True)
LONGEST = 2**30 - 1  # of the positions and the sizes


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """`name` is one of a mod's operations or inputs, or else one of these.

    constant: a number. size: a symbolic integer. cast: its operand as `dtype`.
    merged: the first index times a size, plus the second.
    load: a graph's node, how often it has been written, and an index for each dimension.

    A term has the value that eager PyTorch gives in `dtype`, except that one which reads the score
    is not rounded to 16 bits. Equal terms are one object: make them with `interned` or `make`.
    """

    name: str
    dtype: torch.dtype
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def operands(self) -> Iterator["Term"]:
        return (x for x in (*self.args, *dict(self.kwargs).values()) if isinstance(x, Term))

    @functools.cached_property
    def depth(self) -> int:
        return 1 + max((operand.depth for operand in self.operands()), default=0)

    @functools.cached_property
    def sources(self) -> frozenset["Term"]:
        """Returns the inputs and the loads that it depends on."""
        own = [self] if self.name in (*INPUTS, "load") else []
        return frozenset(own).union(*(operand.sources for operand in self.operands()))

    def loads(self) -> list["Term"]:
        return [each for each in self.sources if each.name == "load"]

    def parts(self) -> list["Term"]:
        """Returns itself and all that it is made of, once each."""
        found, seen = [self], {self}
        for part in found:
            new = [x for x in dict.fromkeys(part.operands()) if x not in seen]
            seen.update(new)
            found += new
        return found

    def reads(self, *inputs: "Term") -> bool:
        """Whether it depends on any of those inputs."""
        return not self.sources.isdisjoint(inputs)

    @property
    def varies_with_both(self) -> bool:
        return self.reads(Q) and self.reads(KV)

    @functools.cached_property
    def formula(self) -> Any:
        """Writes it as a sum of positions and sizes that cannot wrap around, or returns None."""
        if self.dtype not in (torch.int32, torch.int64) or self.kwargs:
            return None
        if self.name in ("q", "kv", "size"):
            return self.args[0] if self.args else _Q if self is Q else _KV
        if self.name not in ("add", "sub", "neg", "cast"):
            return None
        operands = [_formula(operand) for operand in self.args]
        if None in operands:
            return None
        total = _FOLDS[self.name](*operands)
        ends = [n * (1 if x == 1 else LONGEST) for x, n in total.as_coefficients_dict().items()]
        reach = max(sum(n for n in ends if n > 0), -sum(n for n in ends if n < 0))
        return total if reach <= torch.iinfo(self.dtype).max else None


_interned: weakref.WeakValueDictionary[Any, Term] = weakref.WeakValueDictionary()


def interned(name: str, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Term:
    """Returns the one term with these contents, so that two compare by identity."""
    # As keys, 1, 1.0 and True would be equal, and so would 0.0 and -0.0.
    values = (repr(x) if isinstance(x, int | float) else x for x in (*args, *kwargs.values()))
    key = name, dtype, *kwargs, *values
    return _interned.setdefault(key, Term(name, dtype, args, tuple(kwargs.items())))


SCORE = interned("score", torch.float32)
BATCH, HEAD, Q, KV = (interned(name, torch.int64) for name in list(INPUTS)[1:])


def is_short_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


def constant(value: Any, dtype: torch.dtype) -> Term:
    """Converts the value as PyTorch does: rounded, or wrapped around."""
    if dtype != torch.int64 or type(value) is not int:
        exact = torch.float64 if isinstance(value, float) else torch.int64
        with unset_fake_temporarily():
            value = torch.tensor(value, dtype=exact, device="cpu").to(dtype).item()
    return interned("constant", dtype, value)


def integer(value: Any) -> Term:
    """Makes a term of an int or a SymInt."""
    if isinstance(value, torch.SymInt) and not torch_private.expression_of(value).is_number:
        return interned("size", torch.int64, torch_private.expression_of(value))
    return constant(int(value), torch.int64)


ZERO, TRUE, FALSE = integer(0), constant(True, torch.bool), constant(False, torch.bool)


def number(x: Any) -> Any:
    """Returns the value of a constant or of a Python number, or None."""
    if isinstance(x, Term):
        return x.args[0] if x.name == "constant" else None
    return x if isinstance(x, int | float) else None


def is_choice(x: Any) -> bool:
    """Whether it chooses between two constants."""
    return isinstance(x, Term) and x.name == "where" and None not in map(number, x.args[1:])


def _formula(x: Any) -> Any:
    if type(value := number(x)) is int:
        return sympy.Integer(value)
    return x.formula if isinstance(x, Term) else None


def _margin(condition: Term) -> Any:
    """Turns an inequality of such sums into what is zero or more exactly where it holds."""
    if condition.name not in ("lt", "le", "gt", "ge"):
        return None
    larger, less = map(_formula, condition.args[:: 1 if condition.name[0] == "g" else -1])
    return None if None in (larger, less) else larger - less - int(condition.name[1] == "t")


def is_causal(condition: Term, shift: Any = 0) -> bool:
    """Whether it says `kv <= q + shift`."""
    margin, offset = _margin(condition), _formula(integer(shift))
    return margin is not None and (margin - (_Q - _KV + offset)).expand() == 0


def holds_on_the_diagonal(condition: Term) -> bool:
    margin = _margin(condition)
    return margin is not None and bool(margin.subs(_KV, _Q).is_nonnegative)


def is_never_negative(x: Term) -> bool:
    formula = _formula(x)
    return x in (BATCH, HEAD) or (formula is not None and bool(formula.is_nonnegative))


def _computed_by_pytorch(name: str, dtype: torch.dtype, args: tuple[Any, ...]) -> Term | None:
    """Evaluates constant arguments. PyTorch computes 16-bit floats in 32 bits too."""

    def widened(kind: torch.dtype) -> torch.dtype:
        return torch.float32 if is_short_float(kind) else kind

    work = widened(next((x.dtype for x in args if isinstance(x, Term)), dtype))
    if (
        name == "cast"
        and work.is_floating_point
        and dtype.is_signed
        and not dtype.is_floating_point
    ):
        limits = torch.iinfo(dtype)
        if not limits.min < number(args[0]) < limits.max:  # the result depends on the device
            return None
    with unset_fake_temporarily():
        types = [widened(x.dtype) if isinstance(x, Term) else work for x in args]
        pairs = zip(args, types, strict=True)
        operands = [torch.tensor(number(x), dtype=kind, device="cpu") for x, kind in pairs]
        return constant(_FOLDS[name](*operands).item(), dtype)


def _folded(name: str, dtype: torch.dtype, args: tuple[Any, ...]) -> Term | None:
    if name not in _FOLDS:
        return None
    numbers = [number(x) for x in args]
    if None not in numbers:
        return _computed_by_pytorch(name, dtype, args)
    if numbers.count(None) == 1 and is_choice(choice := args[at := numbers.index(None)]):
        sides = [_folded(name, dtype, (*args[:at], x, *args[at + 1 :])) for x in choice.args[1:]]
        return None if None in sides else make("where", dtype, choice.args[0], *sides)
    return None


def _without_identities(term: Term) -> Any:
    name, args, is_boolean = term.name, term.args, term.dtype == torch.bool
    neutral = {"add": 0, "sub": 0, "mul": 1, "truediv": 1}
    neutral |= {"and": True, "or": False} if is_boolean else {}
    if name in neutral and number(args[1]) == neutral[name]:
        return args[0]
    if name in neutral and name not in ("sub", "truediv") and number(args[0]) == neutral[name]:
        return args[1]
    if name == "where" and number(args[0]) is not None:
        return args[1 if number(args[0]) else 2]
    if name == "where" and is_boolean and is_choice(term):
        yes, no = map(number, args[1:])
        return args[1] if yes == no else args[0] if yes else negation(args[0])
    if name == "where" and is_boolean and number(args[2]) is False:
        return make("and", term.dtype, *args[:2])
    return None


def cast(x: Term, dtype: torch.dtype) -> Term:
    """Converts a term. A 16-bit float stands for itself in 32 bits, and the score in 16."""
    if x.dtype == dtype:
        return x
    if x.dtype == torch.bool:
        return make("where", dtype, x, constant(1, dtype), constant(0, dtype))
    if folded := _folded("cast", dtype, (x,)):
        return folded
    is_real = all(each.is_floating_point and each.itemsize <= 4 for each in (x.dtype, dtype))
    return x if is_real and (dtype.itemsize == 4 or x.reads(SCORE)) else interned("cast", dtype, x)


def make(name: str, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Term:
    """Makes a simplified operation of terms and Python values that are promoted already."""
    if name == "cast":
        return cast(args[0], dtype)
    term = interned(name, dtype, *args, **kwargs)
    if kwargs:
        return term
    if (margin := _margin(term)) is not None and (margin.is_nonnegative or margin.is_negative):
        return TRUE if margin.is_nonnegative else FALSE
    if folded := _folded(name, dtype, args):
        return folded
    same = _without_identities(term)
    return cast(same, dtype) if isinstance(same, Term) else term


def _joined(condition: Term, name: str) -> list[Term]:
    """Flattens a nest of `and`, or of `or`, into its operands, once each and in order."""
    found, seen, waiting = [], set(), [condition]
    while waiting:
        if (part := waiting.pop()) in seen:
            continue
        seen.add(part)
        if part.name == name and all(isinstance(x, Term) for x in part.args):
            waiting += reversed(part.args)
        else:
            found.append(part)
    return found


def negation(x: Term) -> Term:
    if x.name == "logical_not":
        return x.args[0]
    if x.name in _OPPOSITES and not any(each.dtype.is_floating_point for each in x.operands()):
        return make(_OPPOSITES[x.name], torch.bool, *x.args)
    if len(alternatives := _joined(x, "or")) > 1:
        return all_of(list(map(negation, alternatives)))
    return make("logical_not", torch.bool, x)


def conditions_of(mask: Term) -> list[Term]:
    """Splits a mask into the conditions that must all hold."""
    return [each for each in _joined(mask, "and") if each is not TRUE]


def all_of(conditions: list[Term]) -> Term:
    return functools.reduce(lambda a, b: make("and", torch.bool, a, b), conditions, TRUE)


def substituted(term: Term, replacements: Mapping[Term, Term]) -> Term:
    """Replaces those parts, and the parts of what replaces them."""

    @functools.cache
    def visit(x: Term) -> Term:
        if x in replacements:
            return visit(replacements[x])
        if all(visit(operand) is operand for operand in x.operands()):
            return x
        args = (visit(y) if isinstance(y, Term) else y for y in x.args)
        kwargs = {key: visit(y) if isinstance(y, Term) else y for key, y in x.kwargs}
        return make(x.name, x.dtype, *args, **kwargs)

    return visit(term)
