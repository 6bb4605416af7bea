"""Swaps attention that is written out: a product, work on each score, a softmax and a product."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from torchext.inductor.attention import emit, masks, speed, views
from torchext.inductor.attention.elements import Elements
from torchext.inductor.attention.operands import (
    PRODUCTS,
    Label,
    Operand,
    as_heads,
    product_of,
    without_copies,
)
from torchext.inductor.attention.terms import BATCH, HEAD, KV, SCORE, ZERO, Q, Term, make
from torchext.inductor.decisions import Declined, Swap, require_gpu
from torchext.inductor.dynamo_graph import (
    argument,
    asks_for_a_size,
    example,
    fixed,
    hint,
    is_in_place,
    is_same,
    name_of,
    source_of,
)
from torchext.inductor.rewrite import Rewrite
from torchext.inductor.settings import Settings

_FURTHEST = 24  # nodes between a product and the softmax
_ANOTHER_KIND = {"softmax", "linear", "scaled_dot_product_attention", "embedding"}


class Span(NamedTuple):
    first: fx.Node
    softmax: fx.Node
    second: fx.Node


def _nearest_product(start: fx.Node, step: Callable[[fx.Node], Iterable[fx.Node]]) -> list[fx.Node]:
    """The way to it, through tensors of about the scores' size. Empty if there is none."""
    count, ways, seen = hint(example(start).numel()), [[start]], {start}
    for way in ways:
        for node in step(way[-1]):
            value = example(node)
            if node in seen or not isinstance(value, Tensor) or name_of(node) in _ANOTHER_KIND:
                continue
            seen.add(node)
            is_as_large = count <= 2 * hint(value.numel()) <= 2 * count
            if name_of(node) in PRODUCTS and (is_as_large or way[-1] in node.all_input_nodes):
                return [*way, node]
            if is_as_large and len(way) < _FURTHEST:
                ways.append([*way, node])
    return []


def find_span(node: fx.Node) -> Span | None:
    """If the node is a softmax between two products."""
    if name_of(node) != "softmax" or not isinstance(example(node), Tensor):
        return None
    before = _nearest_product(node, lambda each: each.all_input_nodes)
    after = before and _nearest_product(node, lambda each: each.users)
    return Span(before[-1], node, after[-1]) if after else None


def _span_nodes(span: Span) -> list[fx.Node]:
    """Those that follow from the first product and lead to the second, in order."""
    following, node = {span.first: None}, span.first
    while (node := node.next) is not span.second:
        if not asks_for_a_size(node) and any(each in following for each in node.all_input_nodes):
            following[node] = None
    needed = {span.second}
    for node in reversed(following):
        if not needed.isdisjoint(node.users):
            needed.add(node)
    inside = [node for node in following if node in needed]
    for node in inside:
        for user in node.users:
            if (
                user not in needed
                and not asks_for_a_size(user)
                and (user.users or user.is_impure() or is_in_place(user) or not name_of(user))
            ):
                use = (
                    "returned" if user.op == "output" else f"used by `{name_of(user) or user.name}`"
                )
                raise Declined(
                    f"the scores or the weights are also {use}",
                    "leave that use out, as output_attentions=False does",
                )
        if is_in_place(node) and source_of(node) not in needed:
            raise Declined("the scores are written into another tensor", "do not work in place")
    return inside


class _Weights(NamedTuple):
    dropout_p: float
    drops_last_key: bool


def _after_softmax(span: Span, node: fx.Node, dim: int) -> _Weights:
    """Reads the nodes from the second product's operand back to the softmax."""
    dropout_p, drops_last_key = 0.0, False
    while node is not span.softmax:
        name, value, source = name_of(node), example(node), example(source_of(node))
        is_last = isinstance(source, Tensor) and dim == example(span.softmax).ndim - 1
        keys = views.spelled_out(node.args[1], value.ndim) if name == "getitem" else None
        if name == "dropout" and not dropout_p:
            if fixed(argument(node, 2, "training", "train", default=True)):
                dropout_p = float(fixed(argument(node, 1, "p", default=0.5)))
        elif (
            is_last
            and keys
            and keys == [*[slice(None)] * (value.ndim - 1), slice(None, -1)]
            and not drops_last_key
        ):
            drops_last_key = True
        elif not (
            name in views.COPIES
            or (
                name in views.CASTS
                and value.is_floating_point()
                and value.dtype.itemsize > 1
                and value.device == source.device
            )
            or (
                name in views.RESHAPES
                and is_last
                and value.dtype == source.dtype
                and is_same(tuple(value.shape[-2:]), tuple(source.shape[-2:]))
            )
        ):
            raise Declined(
                f"the weights go through `{name or node.name}` after the softmax",
                "only casts, reshapes and dropout may stand there",
            )
        node = source_of(node)
    return _Weights(dropout_p, drops_last_key)


def _before_stabilising(node: fx.Node, dim: int) -> fx.Node:
    """Subtracting each row's largest score changes nothing."""
    if name_of(node) != "sub" or node.kwargs or not isinstance(largest := node.args[1], fx.Node):
        return node
    while name_of(largest) in ("detach", "values") or (
        name_of(largest) == "getitem" and largest.args[1] == 0
    ):
        largest = source_of(largest)
    scores: Any = node.args[0]
    if name_of(largest) not in ("max", "amax") or not argument(largest, 2, "keepdim"):
        return node
    reduced = source_of(largest)
    reduced = source_of(reduced) if name_of(reduced) == "detach" else reduced
    last = dim - example(scores).ndim
    return (
        scores
        if reduced is scores and argument(largest, 1, "dim") in (dim, last, [dim], [last])
        else node
    )


def _beside_sinks(node: fx.Node, dim: int) -> tuple[fx.Node, fx.Node]:
    if name_of(node) in ("cat", "concat") and len(parts := argument(node, 0, "tensors")) == 2:
        is_appended = argument(node, 1, "dim", default=0) in (dim, -1)
        if is_appended and is_same(example(parts[1]).shape[-1], 1):
            return parts
    raise Declined("the last key's weight is dropped, but that is no sink")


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
            raise Declined("the scores change their shape between the products")
        others, (q, kv) = iter(found), self.places(len(shape))
        index = [Q if dim == q else KV if dim == kv else next(others) for dim in range(len(shape))]
        return views.broadcast(tuple(index), shape)


def _frame(span: Span, inside: list[fx.Node], dim: int, weights: Operand, v: Operand) -> _Frame:
    shape = example(span.softmax).shape
    own = [at for at, label in enumerate(weights.labels) if label not in v.labels]
    if not own or len(shape) < 2:
        raise Declined("the second product leaves no dimension for the queries")
    is_reshaped = len(weights.labels) != len(shape)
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
    term = make("mul", SCORE.dtype, SCORE, alpha)
    if beta == 0:
        return term
    addend = make("mul", SCORE.dtype, elements.at(source_of(first), index, first), beta)
    return make("add", SCORE.dtype, term, addend)


def _sinks(rewrite: Rewrite, term: Term, heads: Any) -> Tensor:
    if term.name == "load" and [i for i in term.args[2:] if i != ZERO] in ([HEAD], []):
        table = rewrite.value(term.args[0])
        if is_same(table.numel(), heads) and (term.reads(HEAD) or is_same(heads, 1)):
            return rewrite.method("reshape", table, [-1])
    raise Declined("its sinks are not one tensor with a value for each head")


class _Side(NamedTuple):
    """k or v, with the labels and the sizes of its product."""

    operand: Operand
    labels: list[Label]
    sizes: list[Any]

    def shared(self, rewrite: Rewrite, batch: Any) -> "_Side":
        """Without the heads that only repeat others."""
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
    """`rewrite` is that of the second product."""
    first, softmax, second = span
    gpu, order = require_gpu(rewrite.result.device, settings), rewrite.edits.writes.order
    inside = _span_nodes(span)
    if any(order[first] < time < rewrite.time for time in rewrite.edits.mode_changes):
        raise Declined("autocast or grad mode changes between the products", "change it outside")
    scoring, mixing = product_of(first), product_of(second)
    weights, v = mixing.operands[:: 1 if mixing.operands[0].node in inside else -1]
    if (dim := argument(softmax, 1, "dim", "axis")) is None:
        raise Declined("the softmax has no dim", "give it one")
    dim %= example(softmax).ndim
    if v.node in inside or weights.node not in inside or name_of(second) == "baddbmm":
        raise Declined("the second product is not just the weights times v")
    dropout_p, has_sinks = _after_softmax(span, weights.node, dim)
    frame = _frame(span, inside, dim, weights, v)
    q_label, kv_label = (scoring.labels[at] for at in frame.places(len(scoring.labels)))
    row, column = (weights.labels[at] for at in frame.places(len(weights.labels)))
    q, k = scoring.operands[:: 1 if kv_label in scoring.operands[1].labels else -1]
    v_dims = [label for label in v.labels if label not in weights.labels]
    if (
        column != mixing.summed()
        or kv_label in q.labels
        or q_label in k.labels
        or row in v.labels
        or len(v_dims) != 1
        or not is_same(k.size(kv_label), v.size(column))
    ):
        raise Declined("the softmax is not over the keys")

    scores, reader = _before_stabilising(source_of(softmax), dim), softmax
    if scores is not source_of(softmax):
        reader = source_of(softmax)
    sinks = None
    elements = Elements(rewrite, inside)
    elements.special[first] = lambda index: _score(elements, first, frame, index)
    if has_sinks:
        (scores, column_of_sinks), reader = _beside_sinks(scores, dim), scores
        index = frame.position(example(column_of_sinks).shape)
        sinks = _sinks(rewrite, elements.at(column_of_sinks, index, reader), frame.heads)
    scale, term = masks.split_scale(
        elements.at(scores, frame.position(example(scores).shape), reader)
    )

    outer, later = frame.others(scoring.labels), frame.others(weights.labels)
    sizes, later_sizes = (frame.others(example(x).shape) for x in (first, weights.node))
    shape = [example(second).shape[mixing.labels.index(label)] for label in later]
    if not is_same(tuple(shape), tuple(later_sizes)):
        raise Declined("the weights are broadcast over v")
    qk_dim = scoring.summed()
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
        speed.require_a_gain(gpu, tensors, rewrite.result.requires_grad, "written")
    given = masks.Scores(term, empty_rows_are_nan=True, has_sinks=has_sinks)
    out, swapped = emit.attend_to_scores(rewrite, tensors, scale, given, dropout_p, sinks)

    if not is_same(tuple(out.shape[:2]), tuple(shape)):
        out = rewrite.method("reshape", out, [rewrite.size(n) for n in (*shape, *out.shape[2:])])
    moves = [[*later, row, *v_dims].index(label) for label in mixing.labels]
    emit.replace(
        rewrite, second, out if moves == sorted(moves) else rewrite.method("permute", out, moves)
    )
    _erase(inside)
    return swapped


def _erase(inside: list[fx.Node]) -> None:
    """A node whose size is asked for stays. Inductor drops it, unless it draws random numbers."""
    for node in reversed(inside):
        if name_of(node) == "dropout":
            node.replace_all_uses_with(source_of(node))
        for unused in [user for user in node.users if not user.users and name_of(user)]:
            node.graph.erase_node(unused)
        if not node.users:
            node.graph.erase_node(node)
