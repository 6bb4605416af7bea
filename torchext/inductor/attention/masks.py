"""Parts the term of a score into a mask, whose hidden blocks are skipped, and the rest.

A model hides a score by filling it with minus infinity or with a huge negative number. Either
gives it no weight, unless the whole row is hidden or a later term cancels the fill. Where that
cannot be ruled out from the graph, the device finds such rows, and they keep all their keys. A
hidden row's fill is subtracted again, which leaves the softmax as it is: NaN for minus infinity,
and otherwise weights whose lse is small enough for the backward's quick route.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext.attention import mask_ops
from torchext.attention.args import LIST_NAMES
from torchext.attention.block_sources import FEW_KEYS
from torchext.attention.kernels.decode import MAX_QUERIES
from torchext.attention.mods.tracing import trace
from torchext.inductor.attention import fills as filling
from torchext.inductor.attention import terms
from torchext.inductor.attention.fills import Chain, Fill
from torchext.inductor.attention.programs import GraphArguments, as_mod
from torchext.inductor.attention.terms import BATCH, HEAD, KV, TRUE, Q, Term, make, number
from torchext.inductor.dynamo_graph import hint, is_same
from torchext.inductor.rewrite import Rewrite

_REAL = torch.float32
_NOTHING, _HIDDEN = terms.constant(0, _REAL), terms.constant(-math.inf, _REAL)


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
    blocks: dict[str, Any]
    needs_nan: bool  # in the rows for which the op finds no key

    @property
    def skips_blocks(self) -> bool:
        return self.causal or bool(self.blocks)


class _Parted(NamedTuple):
    score: Term
    conditions: list[Term]  # for it to be visible
    needs_nan: bool = False


def _sizes(rewrite: Rewrite, term: Term, shape: tuple[Any, ...]) -> list[Any]:
    """Returns the scores' sizes, with 1 for the batch and the heads if the term ignores them."""
    used = term.reads(BATCH), term.reads(HEAD), True, True
    return [rewrite.size(n) if is_used else 1 for n, is_used in zip(shape, used, strict=True)]


def _once(rewrite: Rewrite, op: Any, term: Term, shape: tuple[Any, ...]) -> list[Tensor]:
    """Calls one of `mask_ops`, once for all the layers with that term."""
    is_mask, sizes = term.dtype == torch.bool, _sizes(rewrite, term, shape)

    def run() -> list[Tensor]:
        arguments = GraphArguments(rewrite)
        program = trace(as_mod(rewrite, term), "mask" if is_mask else "score", arguments)
        results = rewrite.call(op, sizes, arguments.device, program, *arguments.lists())
        return (
            [rewrite.call(operator.getitem, results, i) for i in range(4)] if is_mask else [results]
        )

    return rewrite.shared((op, term, rewrite.result.device, *map(terms.integer, sizes)), run)


def _row_fills(rewrite: Rewrite, bias: Term, among: Term, shape: tuple[Any, ...]) -> Term:
    """Finds each row's largest bias where `among` holds, if that is huge and negative; or zero."""
    bias = make("where", _REAL, among, terms.cast(bias, _REAL), _HIDDEN)
    (table,) = _once(rewrite, mask_ops.hidden_row_fills, bias, shape)
    index = [x if bias.reads(x) else terms.ZERO for x in (BATCH, HEAD, Q)]
    return terms.interned("load", _REAL, rewrite.node_of(table), 0, *index)


def _hides_no_row(conditions: list[Term], q_len: Any, kv_len: Any) -> bool:
    if all(map(terms.is_causal, conditions)):
        return True
    return is_same(q_len, kv_len) and all(map(terms.holds_on_the_diagonal, conditions))


def _may_be_infinite(chain: Chain, bias: Term) -> bool:
    reads_floats = any(load.dtype.is_floating_point for load in bias.loads())
    return reads_floats or chain.bounds.of(bias).low <= torch.finfo(_REAL).min


def _is_worth_listing(shape: tuple[Any, ...]) -> bool:
    return hint(shape[2]) > MAX_QUERIES and hint(shape[3]) > FEW_KEYS


def _may_hold_fills(bias: Term, shape: tuple[Any, ...]) -> bool:
    """Whether it is an additive mask from outside the graph, which is worth reading for those.

    One that differs by head is more likely a bias, and would cost as much to read as to use.
    """
    reads_floats = any(load.dtype.is_floating_point and load.reads(KV) for load in bias.loads())
    return reads_floats and not bias.reads(HEAD) and _is_worth_listing(shape)


def _by_row(term: Term, fill: Fill, shift: Term) -> Term:
    """Handles a lone fill that follows from the row, without a mask for each score."""
    chosen = make("where", _REAL, make("ne", torch.bool, shift, 0.0), shift, fill.otherwise)
    return terms.substituted(term, {fill.term: shift if number(fill.otherwise) == 0 else chosen})


def _with_irregular_rows(
    rewrite: Rewrite, chain: Chain, visible: Term, is_proved: bool, shape: tuple[Any, ...]
) -> tuple[Term, Term, Term]:
    """Returns the score, each row's shift, and the condition that keeps irregular rows whole."""
    fills, term = chain.fills(), chain.term
    shift = _row_fills(rewrite, chain.bias, visible, shape)
    is_irregular = make("ne", torch.bool, shift, 0.0)
    if not fills and _may_hold_fills(chain.bias, shape):
        is_filled = make("le", torch.bool, terms.cast(chain.bias, _REAL), 2 * mask_ops.HUGE)
        return term, shift, make("or", torch.bool, terms.negation(is_filled), is_irregular)
    if not fills:
        return term, shift, TRUE
    is_unfilled = terms.all_of(filling.conditions_of(fills))
    if not is_proved:
        among = terms.all_of([visible, terms.negation(is_unfilled)])
        ceiling = _row_fills(rewrite, chain.bias, among, shape)
        is_cancelled = make("gt", torch.bool, ceiling, 1.5 * mask_ops.HUGE)
        is_irregular = make("or", torch.bool, is_irregular, is_cancelled)
    is_unscaled = len(fills) == 1 and fills[0].ceiling in map(number, fills[0].term.args)
    if is_unscaled and terms.is_choice(chain.bias) and 0 in map(number, chain.bias.args[1:]):
        term = _by_row(term, fills[0], shift)
    return term, shift, make("or", torch.bool, is_unfilled, is_irregular)


def _part(rewrite: Rewrite, scores: Scores, shape: tuple[Any, ...]) -> _Parted:
    """Moves fills out of the score and into the mask, as far as that keeps eager's result.

    Take `where(keep, s, -1e9)`. In a row with a kept key, the fill leaves no probability, so `keep`
    is a mask. In a row with none, eager attends to all keys alike. Such a row is irregular: it
    keeps all its keys, and is shifted by -1e9 so that its scores stay in range.
    """
    chain, conditions = Chain(scores.term, shape), terms.conditions_of(scores.visible)
    wants_nan = scores.empty_rows_are_nan and not scores.has_sinks
    # These leave no weight even if they hide a whole row, just as the op's own mask does.
    limit = 2 * mask_ops.HUGE if scores.has_sinks and chain.is_modest else -math.inf
    outright = [fill for fill in chain.fills() if fill.ceiling <= limit]
    narrowed = [*conditions, *filling.conditions_of(outright)]
    if scores.has_sinks or not chain.is_modest:
        return _Parted(filling.without(outright, chain.term), narrowed, wants_nan)
    if not wants_nan or _hides_no_row(narrowed, *shape[2:]):
        chain, conditions = Chain(filling.without(outright, chain.term), shape), narrowed

    fills = chain.fills()
    rest = filling.without(fills, chain.term)
    narrowed = [*conditions, *filling.conditions_of(fills)]
    other_bias = chain.bias_of(rest)
    negligible = min(chain.bounds.of(other_bias).low, 0) + mask_ops.HUGE
    is_proved = all(fill.ceiling < negligible or fill.ceiling == -math.inf for fill in fills)
    may_give_nan = wants_nan and _may_be_infinite(chain, other_bias)
    if fills:
        is_regular = is_proved and _hides_no_row(narrowed, *shape[2:])
    else:
        is_regular = not _may_hold_fills(chain.bias, shape)
    if is_regular and not may_give_nan:
        return _Parted(rest, narrowed)
    # A growing cache hides few keys from a decoding step, which would not repay another launch.
    is_growing = is_same(shape[2], 1) and isinstance(shape[3], torch.SymInt)
    is_finite = not may_give_nan and chain.bounds.of(chain.bias).low >= torch.finfo(_REAL).min
    if is_growing and is_finite and not rewrite.result.requires_grad:
        return _Parted(chain.term, conditions)

    visible = terms.all_of(conditions)
    term, shift, is_kept = _with_irregular_rows(rewrite, chain, visible, is_proved, shape)
    if not wants_nan:
        shift = make("where", _REAL, make("eq", torch.bool, shift, -math.inf), _NOTHING, shift)
    score = make("sub", _REAL, terms.cast(term, _REAL), shift)
    return _Parted(score, [*conditions, *terms.conditions_of(is_kept)])


def masked(rewrite: Rewrite, scores: Scores, shape: tuple[Any, ...]) -> Masked:
    """Splits scores of [batch, heads, queries, keys] into mods, causal flags and block lists."""
    score, conditions, needs_nan = _part(rewrite, scores, shape)
    q_len, kv_len = shape[2:]
    causal = [each for each in conditions if terms.is_causal(each)]
    bottom_right = [
        each for each in conditions if not causal and terms.is_causal(each, kv_len - q_len)
    ]
    mask = terms.all_of([c for c in dict.fromkeys(conditions) if c not in causal + bottom_right])
    blocks: dict[str, Any] = {}
    if mask != TRUE and _is_worth_listing(shape):
        lists = _once(rewrite, mask_ops.MASK_BLOCKS.overload, mask, shape)
        blocks = dict(zip(LIST_NAMES, lists, strict=True))
        blocks |= {"q_block": mask_ops.BLOCK, "kv_block": mask_ops.BLOCK}
    return Masked(score, mask, bool(causal + bottom_right), bool(bottom_right), blocks, needs_nan)
