"""Parts the term of a score into a mask, whose hidden blocks are skipped, and the rest.

A model hides a score by filling it with minus infinity or with a huge negative number. Either
gives it no weight, unless the whole row is hidden. Such a row keeps all its keys. Its fill is
subtracted again, which leaves the softmax as it is: NaN for minus infinity, and otherwise weights
whose lse is small enough for the backward to use.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext.attention import mask_ops
from torchext.attention.mods.tracing import trace
from torchext.attention.plans import coverage, decode
from torchext.inductor.attention import terms
from torchext.inductor.attention.programs import GraphArguments, as_mod
from torchext.inductor.attention.terms import BATCH, HEAD, KV, SCORE, TRUE, Q, Term, make, number
from torchext.inductor.dynamo_graph import hint, is_same
from torchext.inductor.rewrite import Rewrite

_REAL = torch.float32
_NOTHING = terms.constant(0, _REAL)


class Scores(NamedTuple):
    """What goes into a softmax."""

    term: Term
    visible: Term = TRUE  # as a boolean mask of SDPA's says
    empty_rows_are_nan: bool = False
    has_sinks: bool = False


class Masked(NamedTuple):
    score: Term
    mask: Term
    causal: bool
    bottom_right: bool
    blocks: tuple[Any, ...]


class _Fill(NamedTuple):
    term: Term  # a `where`
    visible: Term
    otherwise: Term
    value: float


def split_scale(term: Term) -> tuple[float, Term]:
    """The constant factors that come first, which the op applies for free, and the rest."""
    scale = 1.0
    while True:
        uses = [part for part in term.parts if SCORE in part.operands()]
        if len(uses) != 1 or (factor := _factor(uses[0], SCORE)) is None:
            return scale, term
        scale, term = scale * factor, terms.substituted(term, {uses[0]: SCORE})


def _factor(term: Term, operand: Term) -> float | None:
    """By which `term` multiplies its operand, if that is a positive constant."""
    others = [number(x) for x in term.args if x is not operand]
    if len(others) != 1 or not others[0] or not 0 < others[0] < math.inf or term.kwargs:
        return None
    if term.name == "truediv" and term.args[0] is operand:
        return 1 / others[0]
    return others[0] if term.name == "mul" else None


def _bias(term: Any, fills: list[_Fill], factor: float = 1.0) -> Any:
    """What is added to the scores, or stands in their place. Collects the fills on the way."""
    if not isinstance(term, Term) or not term.dtype.is_floating_point:
        return term
    args = term.args
    if term.name == "where" and not args[0].reads(SCORE):
        for hidden, visible in ((2, args[0]), (1, terms.negation(args[0]))):
            value = number(args[hidden])
            if value is not None and value * factor <= 2 * mask_ops.HUGE:
                fills.append(_Fill(term, visible, args[3 - hidden], value * factor))
                kept = _bias(args[3 - hidden], fills, factor)
                return make("where", term.dtype, visible, kept, args[hidden])
        return make("where", term.dtype, args[0], *(_bias(x, []) for x in args[1:]))
    if term.name == "cast" or (term.name == "add" and not term.kwargs):
        return make(term.name, term.dtype, *(_bias(x, fills, factor) for x in args))
    if term.name == "sub" and not term.kwargs and not Term("", _REAL, args[1:]).reads(SCORE):
        return make("sub", term.dtype, _bias(args[0], fills, factor), args[1])
    if term.name in ("maximum", "clamp", "clamp_min") and None not in map(number, args[1:]):
        return make(term.name, term.dtype, _bias(args[0], []), *args[1:], **dict(term.kwargs))
    for operand in term.operands():
        if further := _factor(term, operand):
            return make("mul", term.dtype, _bias(operand, fills, factor * further), further)
    return _NOTHING if term.reads(SCORE) else term


def _without(fills: list[_Fill], term: Term) -> Term:
    for fill in fills:  # an outer one comes before those inside it
        term = terms.substituted(term, {fill.term: fill.otherwise})
    return term


def _sizes(rewrite: Rewrite, term: Term, shape: tuple[Any, ...]) -> list[Any]:
    """Of the scores, with 1 for the batch and the heads if the term ignores them."""
    used = term.reads(BATCH), term.reads(HEAD), True, True
    return [rewrite.size(n) if is_used else 1 for n, is_used in zip(shape, used, strict=True)]


def _once(rewrite: Rewrite, op: Any, term: Term, shape: tuple[Any, ...]) -> list[Tensor]:
    """The results of one of `mask_ops`, which all layers with that term share."""
    is_mask, sizes = term.dtype == torch.bool, _sizes(rewrite, term, shape)

    def run() -> list[Tensor]:
        arguments = GraphArguments(rewrite)
        program = trace(as_mod(rewrite, term), "mask" if is_mask else "score", arguments)
        results = rewrite.call(op, sizes, arguments.device, program, *arguments.lists())
        return (
            [rewrite.call(operator.getitem, results, i) for i in range(4)] if is_mask else [results]
        )

    return rewrite.shared((op, term, rewrite.result.device, *map(terms.integer, sizes)), run)


def _shift(rewrite: Rewrite, bias: Term, shape: tuple[Any, ...]) -> Term:
    (table,) = _once(rewrite, mask_ops.hidden_row_fills, bias, shape)
    index = [x if bias.reads(x) else terms.ZERO for x in (BATCH, HEAD, Q)]
    return Term("load", _REAL, (rewrite.node_of(table), 0, *index))


def _hides_no_row(conditions: list[Term], q_len: Any, kv_len: Any) -> bool:
    if all(map(terms.is_causal, conditions)):
        return True
    return is_same(q_len, kv_len) and all(map(terms.holds_on_the_diagonal, conditions))


def _may_be_huge(bias: Term) -> bool:
    def is_suspect(part: Term) -> bool:
        is_table = part.name == "load" and part.dtype.is_floating_point and part.reads(Q, KV)
        values = [number(x) for x in part.args] if part.dtype.is_floating_point else []
        is_large = any(type(x) is float and abs(x) >= -mask_ops.HUGE for x in values)
        return is_table or is_large or part.name.startswith("log")

    return any(is_suspect(part) for part in bias.parts if part.dtype.is_floating_point)


def _conditions(fills: list[_Fill]) -> list[Term]:
    return [each for fill in fills for each in terms.conditions_of(fill.visible)]


def _by_row(term: Term, fill: _Fill, shift: Term) -> Term:
    """The only fill follows from the row, so its mask need not be evaluated for each score."""
    chosen = make("where", _REAL, make("ne", torch.bool, shift, 0.0), shift, fill.otherwise)
    return terms.substituted(term, {fill.term: shift if number(fill.otherwise) == 0 else chosen})


def _part(rewrite: Rewrite, scores: Scores, shape: tuple[Any, ...]) -> tuple[Term, list[Term]]:
    """The score, and the conditions for it to be visible."""
    fills: list[_Fill] = []
    _bias(scores.term, fills)
    # A row that these hide gives zeros, as the op's own mask does.
    gives_zeros = () if scores.empty_rows_are_nan else (-math.inf,)
    plain = [fill for fill in fills if scores.has_sinks or fill.value in gives_zeros]
    conditions = [*terms.conditions_of(scores.visible), *_conditions(plain)]
    term, fills = _without(plain, scores.term), []
    bias, rest = terms.cast(_bias(term, fills), _REAL), _without(fills, term)
    other_bias, every_condition = _bias(rest, []), [*conditions, *_conditions(fills)]
    if scores.has_sinks or (
        not _may_be_huge(other_bias) and (not fills or _hides_no_row(every_condition, *shape[2:]))
    ):
        return rest, every_condition
    if not (fills or scores.empty_rows_are_nan or rewrite.result.requires_grad):
        return term, conditions
    # A growing cache hides few keys from a decoding step, which would not repay another launch.
    is_growing = is_same(shape[2], 1) and isinstance(shape[3], torch.SymInt)
    is_finite = all(fill.value > -math.inf for fill in fills) and not _may_be_huge(other_bias)
    if is_growing and is_finite and len(fills) == 1 and not rewrite.result.requires_grad:
        return term, conditions

    hidden = terms.constant(-math.inf, _REAL)
    shift = _shift(rewrite, make("where", _REAL, terms.all_of(conditions), bias, hidden), shape)
    if fills:
        is_hidden = make("ne", torch.bool, shift, 0.0)
        conditions.append(make("or", torch.bool, terms.all_of(_conditions(fills)), is_hidden))
    is_unscaled = len(fills) == 1 and fills[0].value in map(number, fills[0].term.args)
    if is_unscaled and number(other_bias) == 0:
        term = _by_row(term, fills[0], shift)
    if not scores.empty_rows_are_nan:
        shift = make("where", _REAL, make("eq", torch.bool, shift, -math.inf), _NOTHING, shift)
    return make("sub", _REAL, term, shift), conditions


def masked(rewrite: Rewrite, scores: Scores, shape: tuple[Any, ...]) -> Masked:
    """`shape` has the batch, the heads, the queries and the keys."""
    score, conditions = _part(rewrite, scores, shape)
    q_len, kv_len = shape[2:]
    causal = [each for each in conditions if terms.is_causal(each)]
    bottom_right = [
        each for each in conditions if not causal and terms.is_causal(each, kv_len - q_len)
    ]
    mask = terms.all_of([c for c in dict.fromkeys(conditions) if c not in causal + bottom_right])
    blocks: tuple[Any, ...] = ()
    if mask != TRUE and hint(q_len) > decode.MOST_QUERIES and hint(kv_len) > coverage.FEW_KEYS:
        blocks = (*_once(rewrite, mask_ops.mask_blocks, mask, shape), *[mask_ops.BLOCK] * 2)
    return Masked(score, mask, bool(causal + bottom_right), bool(bottom_right), blocks)
