"""Finds the nodes of attention that is written out, and reads those around its softmax."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, fx

from torchext.inductor.attention import views
from torchext.inductor.attention.operands import (
    MATMULS,
)
from torchext.inductor.decisions import Declined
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
    writes_elsewhere,
    written_by,
)

_FURTHEST = 24  # nodes between a matmul and the softmax
_ANOTHER_KIND = {"softmax", "linear", "scaled_dot_matmul_attention", "embedding"}


class Span(NamedTuple):
    first: fx.Node
    softmax: fx.Node
    second: fx.Node


def _nearest_matmul(start: fx.Node, step: Callable[[fx.Node], Iterable[fx.Node]]) -> list[fx.Node]:
    """Returns the path to it through tensors of about the scores' size, or an empty one."""
    count, ways, seen = hint(example(start).numel()), [[start]], {start}
    for way in ways:
        for node in step(way[-1]):
            value = example(node)
            if node in seen or not isinstance(value, Tensor) or name_of(node) in _ANOTHER_KIND:
                continue
            seen.add(node)
            is_as_large = count <= 2 * hint(value.numel()) <= 2 * count
            if name_of(node) in MATMULS and (is_as_large or way[-1] in node.all_input_nodes):
                return [*way, node]
            if is_as_large and len(way) < _FURTHEST:
                ways.append([*way, node])
    return []


def find_span(node: fx.Node) -> Span | None:
    """Returns the span if the node is a softmax between two matmuls."""
    is_softmax = name_of(node) == "softmax" and isinstance(example(node), Tensor)
    return span_around(node) if is_softmax else None


def span_around(node: fx.Node) -> Span | None:
    before = _nearest_matmul(node, lambda each: each.all_input_nodes)
    after = before and _nearest_matmul(node, lambda each: each.users)
    return Span(before[-1], node, after[-1]) if after else None


def nodes_inside(span: Span) -> list[fx.Node]:
    """Returns the nodes that follow from the first matmul and lead to the second, in order."""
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
                and (user.users or user.is_impure() or written_by(user) or not name_of(user))
            ):
                use = (
                    "returned" if user.op == "output" else f"used by `{name_of(user) or user.name}`"
                )
                raise Declined(
                    f"the scores or the weights are also {use}",
                    "leave that use out, as output_attentions=False does",
                )
        if writes_elsewhere(node) or (is_in_place(node) and source_of(node) not in needed):
            raise Declined("the scores are written into another tensor", "do not work in place")
    return inside


class Weights(NamedTuple):
    dropout_p: float
    drops_last_key: bool


def after_softmax(span: Span, node: fx.Node, dim: int) -> Weights:
    """Reads the nodes from the second matmul's operand back to the softmax."""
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
    return Weights(dropout_p, drops_last_key)


def before_stabilising(node: fx.Node, dim: int) -> fx.Node:
    """Looks past a subtraction of each row's largest score, which changes nothing."""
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


def beside_sinks(node: fx.Node, dim: int) -> tuple[fx.Node, fx.Node]:
    if name_of(node) in ("cat", "concat") and len(parts := argument(node, 0, "tensors")) == 2:
        is_appended = argument(node, 1, "dim", default=0) in (dim, -1)
        if is_appended and is_same(example(parts[1]).shape[-1], 1):
            return parts
    raise Declined("the last key's weight is dropped, but that is no sink")


def erase(inside: list[fx.Node]) -> None:
    """Erases the span, but for nodes whose size is asked for. Inductor drops most of those."""
    for node in reversed(inside):
        if name_of(node) == "dropout":
            node.replace_all_uses_with(source_of(node))
        for unused in [user for user in node.users if not user.users and name_of(user)]:
            node.graph.erase_node(unused)
        if not node.users:
            node.graph.erase_node(node)
