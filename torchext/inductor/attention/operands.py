"""Reads matmuls as einsums, and finds attention's operands behind their copies."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torchext.inductor.attention import views
from torchext.inductor.decisions import Declined
from torchext.inductor.dynamo_graph import argument, example, is_same, name_of, source_of
from torchext.inductor.rewrite import Rewrite

MATMULS = {"matmul", "mm", "bmm", "baddbmm", "einsum"}
Label = str | int  # a number counts the broadcast dimensions from their end


class Operand(NamedTuple):
    node: fx.Node
    labels: tuple[Label, ...]
    reader: fx.Node

    def size(self, label: Label) -> Any:
        return example(self.node).shape[self.labels.index(label)] if label in self.labels else 1


class Matmul(NamedTuple):
    operands: tuple[Operand, Operand]
    labels: tuple[Label, ...]  # of the result

    def summed(self) -> Label:
        left, right = (set(operand.labels) - set(self.labels) for operand in self.operands)
        if left != right or len(left) != 1:
            raise Declined("a matmul does not sum over one dimension", "write it with matmul")
        return left.pop()


def _labels(text: str, rank: int) -> tuple[Label, ...]:
    before, ellipsis, after = text.partition("...")
    broadcast = range(rank - len(before) - len(after), 0, -1) if ellipsis else ()
    return (*before, *broadcast, *after)


def matmul_of(node: fx.Node) -> Matmul:
    name, equation = name_of(node), "...mk,...kn->...mn"
    first = int(name == "baddbmm")
    tensors: Any = [
        argument(node, first, "batch1" if first else "input"),
        argument(node, first + 1, "other", "mat2", "batch2"),
    ]
    if name == "einsum":
        equation, *tensors = node.args  # type: ignore[assignment]
        tensors = tensors[0] if isinstance(tensors[0], Sequence) else tensors
    given, arrow, result = str(equation).replace(" ", "").partition("->")
    if arrow and len(tensors) == 2 and all(example(t).ndim >= 2 for t in tensors):
        left, right = (
            Operand(tensor, _labels(text, example(tensor).ndim), node)
            for tensor, text in zip(tensors, given.split(","), strict=True)
        )
        is_plain = all(len(set(x.labels)) == len(x.labels) for x in (left, right))
        if is_plain and "out" not in node.kwargs:
            return Matmul((left, right), _labels(result, example(node).ndim))
    raise Declined("a matmul is not one of two stacks of matrices", "write it with matmul")


def _before_repeating(operand: Operand, head: Label) -> Operand | None:
    """Returns the source if the node repeats each head, as `repeat_kv` does."""
    node, labels, _ = operand
    if head not in labels:
        return None
    name, source, dim = name_of(node), source_of(node), labels.index(head)
    shape = example(node).shape

    def differs_only_in(other: Any, count: int) -> bool:
        sizes = example(other).shape
        rest = (*sizes[:dim], *sizes[dim + count :]), (*shape[:dim], *shape[dim + 1 :])
        return len(sizes) == len(shape) + count - 1 and is_same(*rest)

    if name == "repeat_interleave" and type(argument(node, 1, "repeats")) is int:
        return Operand(source, labels, node) if differs_only_in(source, 1) else None
    if name in views.EXPANSIONS and differs_only_in(source, 1):
        return Operand(source, labels, node)
    if name in views.RESHAPES and name_of(source) in (*views.EXPANSIONS, "repeat"):
        single = source_of(source)
        if differs_only_in(source, 2) and differs_only_in(single, 2):
            heads, repeats = example(single).shape[dim : dim + 2]
            if is_same(repeats, 1) and is_same(heads, example(source).shape[dim]):
                return Operand(single, (*labels[: dim + 1], "", *labels[dim + 1 :]), source)
    return None


def _earlier(operand: Operand, dtype: torch.dtype, head: Label | None) -> Operand | None:
    node, labels, _ = operand
    name, source = name_of(node), source_of(node)
    if not isinstance(example(source), Tensor) or example(source).device != example(node).device:
        return None
    if (order := views.permutation(node)) is not None:
        return Operand(source, tuple(labels[order.index(d)] for d in range(len(order))), node)
    is_widened = example(source).dtype == dtype and example(node).dtype == torch.float32
    is_unchanged = example(source).dtype == example(node).dtype
    if name in views.COPIES or (name in views.CASTS and (is_widened or is_unchanged)):
        return Operand(source, labels, node)
    return None if head is None or not is_unchanged else _before_repeating(operand, head)


def without_copies(rewrite: Rewrite, operand: Operand, dim: Label, head: Label | None) -> Operand:
    """Finds the earliest tensor with the same rows. Its heads repeat only if `head` is None."""
    best, writes = operand, rewrite.edits.writes
    while earlier := _earlier(operand, rewrite.result.dtype, head):
        value, made, read = example(earlier.node), operand.node, operand.reader
        if (
            made not in writes.order
            or writes.count(made, writes.order[made], writes.order[read])
            or value.requires_grad != example(made).requires_grad
            or not rewrite.keeps_its_value(earlier.node, earlier.reader)
        ):
            break
        operand = earlier
        if is_same(value.stride(earlier.labels.index(dim)), 1):
            best = earlier
    return best


def as_heads(
    rewrite: Rewrite, operand: Operand, labels: Sequence[Label], sizes: Sequence[Any], batch: Any
) -> Tensor:
    """Views it as [batch, heads, length, dim]. `sizes` are for `labels` but the last two."""
    tensor, present = rewrite.value(operand.node), [x for x in labels if x in operand.labels]
    order = [operand.labels.index(x) for x in (*(set(operand.labels) - set(labels)), *present)]
    if order != sorted(order):
        tensor = rewrite.method("permute", tensor, order)
    own = [operand.size(label) for label in labels]
    if not is_same(tuple(tensor.shape), tuple(own)):
        tensor = rewrite.method("reshape", tensor, [rewrite.size(n) for n in own])
    if not is_same(tuple(own[:-2]), tuple(sizes)):
        tensor = rewrite.method("expand", tensor, [*map(rewrite.size, sizes), -1, -1])
    if tensor.ndim != 4 or not is_same(tensor.shape[0], batch):
        heads = math.prod(sizes) // batch
        shape = [batch, heads if isinstance(heads, int) else -1, *own[-2:]]
        tensor = rewrite.method("reshape", tensor, [rewrite.size(n) for n in shape])
    return tensor
