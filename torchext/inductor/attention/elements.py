"""Finds the term for one element of a node, by following how the graph computes it.

What cannot be followed is read from memory instead.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torchext.attention.mods.program import TYPE_OF_DTYPE
from torchext.inductor.attention import promotion, terms, views
from torchext.inductor.attention.terms import KV, SCORE, Q, Term, cast, constant, make
from torchext.inductor.attention.views import Index
from torchext.inductor.decisions import Declined
from torchext.inductor.dynamo_graph import (
    argument,
    example,
    fixed,
    is_same,
    name_of,
    source_of,
    writes_elsewhere,
)
from torchext.inductor.rewrite import Rewrite
from torchext.runtime.torch_private import FakeTensor

# Beyond these, nodes are read. So a swap's time stays linear in the graph, even where views make
# the elements of one node many, and a program stays within its limits.
_DEEPEST, _MOST_ELEMENTS = 80, 400
# The position of the value among the arguments, for those that take one.
_FILLED = {"full": 1, "full_like": 1, "new_full": 2, "tensor": 0, "scalar_tensor": 0}
_FILLED_WITH = {f.format(n): v for n, v in (("zeros", 0), ("ones", 1)) for f in ("{}", "new_{}")}
_FILLED_WITH |= {"zeros_like": 0, "ones_like": 1}


class _Opaque(Exception):
    """The node's elements have to be read."""


class Elements:
    """`scores` are the nodes that follow from the product of q and k, which cannot be read."""

    def __init__(self, rewrite: Rewrite, scores: Collection[fx.Node] = ()) -> None:
        self._rewrite, self._writes, self._scores = rewrite, rewrite.edits.writes, scores
        self._known: dict[tuple[fx.Node, Index], Term | None] = {}
        self._depth = 0
        self.special: dict[fx.Node, Callable[[Index], Term]] = {}

    def at(self, node: fx.Node, index: Index, reader: fx.Node) -> Term:
        """Returns an element as `reader` finds it. The index may be that of a broadcast."""
        try:
            return self._element(node, index, reader)
        except _Opaque:
            raise Declined(
                f"`{node.name}` is changed in place, or is no plain tensor on q's device",
                "use an operation that is not in place",
            ) from None

    def _element(self, node: fx.Node, index: Index, reader: fx.Node) -> Term:
        value, order = example(node), self._writes.order
        if not isinstance(value, FakeTensor) or not self._writes.has_true_shape(node):
            raise _Opaque
        index = views.broadcast(index, value.shape)
        if node in order and not self._writes.count(node, order[node] + 1, order[reader]):
            if (node, index) not in self._known:
                self._known[node, index] = self._computed(node, index)
            if term := self._known[node, index]:
                return term
        return self._load(node, index, reader)

    def _load(self, node: fx.Node, index: Index, reader: fx.Node) -> Term:
        value = example(node)
        if node in self._scores:
            raise Declined(
                f"the scores go through `{name_of(node) or node.name}`, which no kernel follows",
                "keep to the operations in docs/mods.md, and change no operand in place",
            )
        is_readable = value.device == self._rewrite.result.device or value.ndim == 0
        if value.dtype not in TYPE_OF_DTYPE or not is_readable:
            raise _Opaque
        if not self._rewrite.keeps_its_value(node, reader):
            raise _Opaque
        if not value.requires_grad:  # a mask that ignores the head is examined once for all
            pairs = zip(index, value.stride(), strict=True)
            index = tuple(terms.ZERO if is_same(stride, 0) else i for i, stride in pairs)
        version = self._writes.count(node, end=self._writes.order[reader])
        return terms.interned("load", value.dtype, node, version, *index)

    def _computed(self, node: fx.Node, index: Index) -> Term | None:
        if node in self.special:
            return self.special[node](index)
        is_spent = len(self._known) > _MOST_ELEMENTS * (2 if node in self._scores else 1)
        if is_spent or self._depth == _DEEPEST or example(node).dtype not in TYPE_OF_DTYPE:
            return None
        self._depth += 1
        try:
            term = self._follow(node, index)
        except (_Opaque, GuardOnDataDependentSymNode):
            return None
        finally:
            self._depth -= 1
        if term.depth > _DEEPEST * (2 if node in self._scores else 1):
            return None
        loaded = [load.args[0] for load in term.loads()]
        learns = any(example(x).requires_grad and example(x).is_floating_point() for x in loaded)
        is_real = term.dtype.is_floating_point
        if is_real and learns and not example(node).requires_grad and node not in self._scores:
            return None
        is_narrowed = term.name == "cast" and terms.is_short_float(term.dtype)
        if is_narrowed and any(load.varies_with_both for load in term.loads()):
            return None  # fewer bytes to read, and in wide loads
        # A value for each query or for each key takes little memory, and keeps its rounding there.
        is_small = not all(any(i.reads(position) for i in index) for position in (Q, KV))
        is_selected = term.name in ("load", "constant", "where") or term.reads(SCORE)
        return None if is_real and is_small and not is_selected else term

    def _follow(self, node: fx.Node, index: Index) -> Term:
        if isinstance(outer := self._rewrite.site.passed_as(node), fx.Node):
            return self._element(outer, index, node)
        name, dtype = name_of(node), example(node).dtype
        if not name or writes_elsewhere(node):
            raise _Opaque
        if (inner := views.in_source(node, index)) is not None:
            return self._element(source_of(node), inner, node)
        if name in views.CASTS:
            return cast(self._operand(source_of(node), index, node), dtype)
        if name in _FILLED_WITH:
            return constant(_FILLED_WITH[name], dtype)
        if name in _FILLED:
            value = argument(node, _FILLED[name], "fill_value", "data")
            return self._as(self._operand(value, index, node), dtype)
        if name == "arange" and not dtype.is_floating_point:
            return self._position(node, index[0])
        if name in ("tril", "triu"):
            shift = self._operand(argument(node, 1, "diagonal", default=0), (), node)
            limit = make("add", torch.int64, index[-2], shift)
            kept = make("le" if name == "tril" else "ge", torch.bool, index[-1], limit)
            element = self._element(source_of(node), index, node)
            return make("where", dtype, kept, element, constant(0, dtype))
        if name == "getitem":
            return self._gathered(node, index)
        return self._pointwise(node, name, index)

    def _operand(self, given: Any, index: Index, reader: fx.Node) -> Any:
        value = example(given)
        if isinstance(value, Tensor):
            return self._element(given, index, reader)
        if isinstance(value, torch.SymInt):
            return terms.integer(value)
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return fixed(given)
        if not isinstance(value, int | float | str | None):
            raise _Opaque
        return value

    @staticmethod
    def _as(operand: Any, dtype: torch.dtype) -> Term:
        if not isinstance(operand, Term | int | float):
            raise _Opaque
        return cast(operand, dtype) if isinstance(operand, Term) else constant(operand, dtype)

    def _position(self, node: fx.Node, index: Term) -> Term:
        has_start = len(node.args) > 1 or (node.args and "end" in node.kwargs)
        start = node.args[0] if has_start else node.kwargs.get("start", 0)
        start, step = map(example, (start, argument(node, 2, "step", default=1)))
        if not all(isinstance(n, int | torch.SymInt) for n in (start, step)):
            raise _Opaque
        steps = make("mul", torch.int64, index, terms.integer(step))
        return cast(make("add", torch.int64, steps, terms.integer(start)), example(node).dtype)

    def _gathered(self, node: fx.Node, index: Index) -> Term:
        """Reads a subscript of neighbouring integer tensors and whole dimensions."""
        table: Any = node.args[0]
        if not isinstance(example(table), FakeTensor):
            raise _Opaque
        keys = views.spelled_out(node.args[1], example(table).ndim) or []
        places = [at for at, key in enumerate(keys) if key != slice(None)]
        if not places or places[-1] - places[0] >= len(places):
            raise _Opaque
        tensors = keys[places[0] : places[-1] + 1]
        if any(
            getattr(example(t), "dtype", None) not in (torch.int32, torch.int64) for t in tensors
        ):
            raise _Opaque
        end = len(index) - (len(keys) - places[-1] - 1)
        found = [self._element(tensor, index[:end], node) for tensor in tensors]
        if any(load.varies_with_both for each in found for load in each.loads()):
            raise _Opaque  # two reads for each score, where one will do
        inner = (*index[: places[0]], *found, *index[end:])
        read = self._element if all(map(terms.is_never_negative, found)) else self._load
        return read(table, inner, node)

    def _pointwise(self, node: fx.Node, name: str, index: Index) -> Term:
        if (operation := promotion.operation_of(node, name)) is None:
            raise _Opaque
        operands = {x: self._operand(x, index, node) for x in node.all_input_nodes}
        if (term := promotion.elementwise(node, operation, operands)) is None:
            raise _Opaque
        return term
