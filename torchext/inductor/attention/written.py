"""Swaps attention that is written out: a matmul, work on each score, a softmax and a matmul."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from torchext.inductor.attention import emit, fills, masks, speed, views
from torchext.inductor.attention.elements import Elements
from torchext.inductor.attention.operands import (
    Label,
    Operand,
    as_heads,
    matmul_of,
    without_copies,
)
from torchext.inductor.attention.span import (
    Span,
    after_softmax,
    before_stabilising,
    beside_sinks,
    erase,
    nodes_inside,
)
from torchext.inductor.attention.terms import BATCH, HEAD, KV, SCORE, ZERO, Q, Term, make
from torchext.inductor.decisions import Declined, Swap, require_gpu
from torchext.inductor.dynamo_graph import (
    argument,
    example,
    fixed,
    is_same,
    name_of,
    source_of,
)
from torchext.inductor.rewrite import Rewrite
from torchext.inductor.settings import Settings


class _Frame(NamedTuple):
    """How the scores' dimensions make the op's."""

    batch: Any
    heads: Any
    rank: int  # of the softmax
    dims: tuple[int, int]  # of its queries and its keys

    def places(self, rank: int) -> tuple[int, int]:
        return self.dims if rank == self.rank else (rank - 2, rank - 1)

    def others(self, entries: Sequence[Any]) -> list[Any]:
        return [x for dim, x in enumerate(entries) if dim not in self.places(len(entries))]

    def position(self, shape: Sequence[Any]) -> views.Index:
        found = views.reshaped((BATCH, HEAD), (self.batch, self.heads), self.others(shape))
        if found is None:
            raise Declined("the scores change their shape between the matmuls")
        others, (q, kv) = iter(found), self.places(len(shape))
        index = [Q if dim == q else KV if dim == kv else next(others) for dim in range(len(shape))]
        return views.broadcast(tuple(index), shape)


def _frame(
    span: Span, inside: list[fx.Node], dim: int, probabilities: Operand, v: Operand
) -> _Frame:
    shape = example(span.softmax).shape
    own = [at for at, label in enumerate(probabilities.labels) if label not in v.labels]
    if not own or len(shape) < 2:
        raise Declined("the second matmul leaves no dimension for the queries")
    is_reshaped = len(probabilities.labels) != len(shape)
    frame = _Frame(0, 0, len(shape), (len(shape) - 2 if is_reshaped else own[-1], dim))
    outer = frame.others(shape)
    count = math.prod(outer)
    values = [value for value in map(example, reversed(inside)) if isinstance(value, Tensor)]
    for sizes in (outer, *(value.shape[:-2] for value in values)):
        if len(sizes) >= 2 and is_same(math.prod(sizes), count):
            return frame._replace(batch=sizes[0], heads=math.prod(sizes[1:]))
    return frame._replace(batch=count, heads=1)


def _score(elements: Elements, first: fx.Node, frame: _Frame, index: views.Index) -> Term:
    if index != frame.position(example(first).shape):
        raise Declined("the scores are moved about before the softmax", "transpose q and k instead")
    if name_of(first) != "baddbmm":
        return SCORE
    beta, alpha = (fixed(first.kwargs.get(name, 1)) for name in ("beta", "alpha"))
    term = make("mul", SCORE.dtype, SCORE, float(alpha))
    if beta == 0:
        return term
    addend = elements.at(source_of(first), index, first)
    return make("add", SCORE.dtype, term, make("mul", SCORE.dtype, addend, float(beta)))


def _sinks(rewrite: Rewrite, term: Term, heads: Any) -> Tensor:
    if term.name == "load" and [i for i in term.args[2:] if i != ZERO] in ([HEAD], []):
        table = rewrite.value(term.args[0])
        if is_same(table.numel(), heads) and (term.reads(HEAD) or is_same(heads, 1)):
            return rewrite.method("reshape", table, [-1])
    raise Declined("its sinks are not one tensor with a value for each head")


class _Side(NamedTuple):
    """k or v, with the labels and the sizes of its matmul."""

    operand: Operand
    labels: list[Label]
    sizes: list[Any]

    def shared(self, rewrite: Rewrite, batch: Any) -> "_Side":
        """Drops the heads that only repeat others, as in GQA."""
        outer = self.labels[:-2]
        if len(outer) < 2 or not is_same(self.sizes[0], batch):
            return self.unshared(rewrite)
        operand = without_copies(rewrite, self.operand, self.labels[-1], outer[-1])
        sizes = list(self.sizes)
        for dim in range(len(outer) - 1, 0, -1):
            sizes[dim] = operand.size(outer[dim])
            if not is_same(sizes[dim], 1):
                break
        return _Side(operand, self.labels, sizes)

    def unshared(self, rewrite: Rewrite) -> "_Side":
        return self._replace(operand=without_copies(rewrite, self.operand, self.labels[-1], None))


def _require_working_type(rewrite: Rewrite, first: fx.Node, operands: Iterable[Operand]) -> None:
    dtype, own = rewrite.result.dtype, example(first).dtype
    if own != dtype and any(example(operand.node).dtype != dtype for operand in operands):
        raise Declined(f"q and k are multiplied as {own}, and v as {dtype}", "give them one type")


def swap(rewrite: Rewrite, span: Span, settings: Settings) -> Swap:
    """Swaps decomposed attention. `rewrite` is that of the second matmul."""
    first, softmax, second = span
    gpu, order = require_gpu(rewrite.result.device, settings), rewrite.edits.writes.order
    inside = nodes_inside(span)
    if any(order[first] < time < rewrite.time for time in rewrite.edits.mode_changes):
        raise Declined("autocast or grad mode changes between the matmuls", "change it outside")

    # Read both matmuls as einsums, and tell q, k and v by the dimension of the softmax.
    qk, pv = matmul_of(first), matmul_of(second)
    probabilities, v = pv.operands if pv.operands[0].node in inside else reversed(pv.operands)
    if (dim := argument(softmax, 1, "dim", "axis")) is None:
        raise Declined("the softmax has no dim", "give it one")
    dim %= example(softmax).ndim
    if v.node in inside or probabilities.node not in inside or name_of(second) == "baddbmm":
        raise Declined("the second matmul is not just P times v")
    dropout_p, has_sinks = after_softmax(span, probabilities.node, dim)
    frame = _frame(span, inside, dim, probabilities, v)
    q_label, kv_label = (qk.labels[at] for at in frame.places(len(qk.labels)))
    row, column = (probabilities.labels[at] for at in frame.places(len(probabilities.labels)))
    q, k = qk.operands if kv_label in qk.operands[1].labels else reversed(qk.operands)
    v_dims = [label for label in v.labels if label not in probabilities.labels]
    if (
        column != pv.summed()
        or kv_label in q.labels
        or q_label in k.labels
        or row in v.labels
        or len(v_dims) != 1
        or not is_same(k.size(kv_label), v.size(column))
    ):
        raise Declined("the softmax is not over the keys")

    # Evaluate the softmax's input at one symbolic position, which gives the mods.
    scores, reader = before_stabilising(source_of(softmax), dim), softmax
    if scores is not source_of(softmax):
        reader = source_of(softmax)
    sinks = None
    elements = Elements(rewrite, inside)
    elements.special[first] = lambda index: _score(elements, first, frame, index)
    if has_sinks:
        (scores, column_of_sinks), reader = beside_sinks(scores, dim), scores
        index = frame.position(example(column_of_sinks).shape)
        sinks = _sinks(rewrite, elements.at(column_of_sinks, index, reader), frame.heads)
    scale, term = fills.split_scale(
        elements.at(scores, frame.position(example(scores).shape), reader)
    )

    # View the operands as [batch, heads, length, dim], without the copies that GQA makes.
    outer, later = frame.others(qk.labels), frame.others(probabilities.labels)
    sizes, later_sizes = (frame.others(example(x).shape) for x in (first, probabilities.node))
    shape = [example(second).shape[pv.labels.index(label)] for label in later]
    if not is_same(tuple(shape), tuple(later_sizes)):
        raise Declined("P is broadcast over v")
    qk_dim = qk.summed()
    sides = _Side(k, [*outer, kv_label, qk_dim], sizes), _Side(v, [*later, column, *v_dims], shape)
    keys, values = (side.shared(rewrite, frame.batch) for side in sides)
    if not is_same(math.prod(keys.sizes), math.prod(values.sizes)):
        keys, values = (side.unshared(rewrite) for side in sides)
    queries = _Side(q, [*outer, q_label, qk_dim], sizes).unshared(rewrite)
    _require_working_type(rewrite, first, (queries.operand, keys.operand))
    emit.require_kernel(gpu, rewrite.result.dtype, q.size(qk_dim), v.size(v_dims[0]))
    for operand in (queries.operand, keys.operand, values.operand):
        if not rewrite.keeps_its_value(operand.node, operand.reader):
            raise Declined(f"`{operand.node.name}` is changed in place", "change a copy")
    tensors = [as_heads(rewrite, *side, frame.batch) for side in (queries, keys, values)]
    if gpu and not settings.force:
        speed.require_a_gain(gpu, tensors, rewrite.result.requires_grad, baseline="eager")
    given = masks.Scores(term, empty_rows_are_nan=True, has_sinks=has_sinks)
    masked = emit.split_scores(rewrite, tensors, given)
    out, swapped = emit.attend_to_scores(rewrite, tensors, scale, masked, dropout_p, sinks)

    # Give the result the shape and the order of the second matmul's.
    if not is_same(tuple(out.shape[:2]), tuple(shape)):
        out = rewrite.method("reshape", out, [rewrite.size(n) for n in (*shape, *out.shape[2:])])
    moves = [[*later, row, *v_dims].index(label) for label in pv.labels]
    emit.replace(
        rewrite, second, out if moves == sorted(moves) else rewrite.method("permute", out, moves)
    )
    erase(inside)
    return swapped
