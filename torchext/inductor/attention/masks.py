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


def _part(rewrite: Rewrite, scores: Scores, shape: tuple[Any, ...]) -> tuple[Term, list[Term]]:
    """The score, and the conditions for it to be visible."""
    fills: list[_Fill] = []
    term, conditions = scores.term, terms.conditions_of(scores.visible)
    _bias(term, fills)
    # Beside a sink, a hidden row has no weight at all.
    plain = [
        fill
        for fill in fills
        if scores.has_sinks or (fill.value == -math.inf and not scores.empty_rows_are_nan)
    ]
    conditions += [each for fill in plain for each in terms.conditions_of(fill.visible)]
    term, fills = _without(plain, term), []
    bias = terms.cast(_bias(term, fills), _REAL)
    filled = [each for fill in fills for each in terms.conditions_of(fill.visible)]
    rest = _without(fills, term)
    tables = [x for x in _bias(rest, []).parts if x.name == "load" and x.dtype.is_floating_point]
    has_tables = any(table.reads(Q, KV) for table in tables)
    if scores.has_sinks or (not has_tables and _hides_no_row([*conditions, *filled], *shape[2:])):
        return rest, [*conditions, *filled]
    if not fills and not (
        has_tables and (scores.empty_rows_are_nan or rewrite.result.requires_grad)
    ):
        return term, conditions

    hidden = terms.constant(-math.inf, _REAL)
    shift = _shift(rewrite, make("where", _REAL, terms.all_of(conditions), bias, hidden), shape)
    is_hidden = make("ne", torch.bool, shift, 0.0)
    if (
        len(fills) == 1
        and number(_bias(rest, [])) == 0
        and fills[0].value in map(number, fills[0].term.args)
    ):
        # The fill follows from the row alone, so the mask need not be evaluated for each score.
        (fill,) = fills
        by_row = make("where", _REAL, is_hidden, shift, fill.otherwise)
        term = terms.substituted(
            term, {fill.term: shift if number(fill.otherwise) == 0 else by_row}
        )
    if not scores.empty_rows_are_nan:
        shift = make("where", _REAL, make("eq", torch.bool, shift, -math.inf), _NOTHING, shift)
    either = [make("or", torch.bool, terms.all_of(filled), is_hidden)] if fills else []
    return make("sub", _REAL, term, shift), [*conditions, *either]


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
