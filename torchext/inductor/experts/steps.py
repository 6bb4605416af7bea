"""Reads a Dynamo graph backwards, from a node to what computed the values that it saw."""

from typing import Any

import torch
from torch import Tensor, fx

from torchext.inductor.decisions import Declined
from torchext.inductor.dynamo_graph import (
    Writes,
    argument,
    example,
    fixed,
    is_in_place,
    is_same,
    name_of,
    source_of,
)

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "int", "long"}
_COPIES = {"contiguous", "clone"}
_RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"}
_RESHAPES |= {"squeeze", "unsqueeze"}
_WIDE_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
_KEEPING_ORDER = (None, Ellipsis, slice(None))


class OnlyTheGemms(Declined):
    """The layer is not swapped whole. Its grouped GEMMs still can be."""

    is_harmless = True

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"at most its GEMMs are swapped, and not the whole expert layer, since {reason}",
            'call `torchext.moe`, or give transformers `experts_implementation="ext"`',
        )


def number(value: Any) -> Any:
    """Returns a Python number's value, or None for anything else."""
    kinds = int, float, torch.SymInt, torch.SymFloat
    return fixed(value) if isinstance(example(value), kinds) else None


def is_along(node: fx.Node, position: int, dim: int) -> bool:
    """Whether its `dim` argument names that dimension of its first."""
    given = argument(node, position, "dim", "axis")
    given = given[0] if isinstance(given, tuple | list) and len(given) == 1 else given
    return given in (dim, dim - example(source_of(node)).ndim)


class Steps:
    """Remembers the nodes that it has passed, and the inputs that a match has taken."""

    def __init__(self, writes: Writes, dtype: torch.dtype) -> None:
        self.writes, self.dtype = writes, dtype
        self.passed: set[fx.Node] = set()
        self.inputs: list[tuple[fx.Node, fx.Node]] = []  # each with its reader

    def latest(self, node: Any, reader: fx.Node) -> Any:
        """Returns the node, or else the last that changed it in place before `reader`."""
        if not isinstance(node, fx.Node):
            return node
        self.passed |= {node, reader}
        if not self.writes.has_true_shape(node):
            raise OnlyTheGemms(f"`{node.name}` is reshaped in place")
        writer = self.writes.last_between(node, reader)
        if writer is None:
            return node
        if not (is_in_place(writer) and example(source_of(writer)) is example(node)):
            raise OnlyTheGemms(f"a view of `{node.name}` is changed in place")
        self.passed.add(writer)
        return writer

    def _keeps_values(self, node: fx.Node) -> bool:
        """Whether it gives its first argument's values, in their order and wide enough."""
        name, source = name_of(node), source_of(node) if name_of(node) else None
        result, given = example(node), example(source)
        if not (isinstance(result, Tensor) and isinstance(given, Tensor)):
            return False
        if name in _CASTS:
            is_exact = result.is_floating_point() or not given.is_floating_point()
            is_wide = result.dtype in _WIDE_TYPES or (
                given.is_floating_point() and result.dtype == self.dtype
            )
            return is_exact and is_wide and result.device == given.device
        if name == "getitem":
            index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
            return all(each in _KEEPING_ORDER for each in index)
        return name in _COPIES | _RESHAPES and result.dtype == given.dtype

    def origin(self, node: Any, reader: fx.Node, last_dim: bool = False) -> Any:
        """Looks through casts, copies and reshapes. With `last_dim`, those must keep its size."""
        node = self.latest(node, reader)
        while isinstance(node, fx.Node) and self._keeps_values(node):
            source = source_of(node)
            if last_dim and not is_same(example(node).shape[-1:], example(source).shape[-1:]):
                break
            node = self.latest(source, node)
        return node

    def operand(self, node: fx.Node, position: int, *names: str) -> Any:
        return self.origin(argument(node, position, *names), node)

    def both_operands(self, node: fx.Node) -> list[Any]:
        """Of a sum or a product of rows."""
        given = source_of(node), argument(node, 1, "other")
        return [self.origin(each, node, last_dim=True) for each in given]

    def source(self, node: fx.Node, last_dim: bool = False) -> Any:
        return self.origin(source_of(node), node, last_dim)

    def take(self, node: Any, reader: fx.Node) -> fx.Node:
        """Notes an input of the layer, which has to keep its value."""
        if not isinstance(example(node), Tensor):
            raise OnlyTheGemms(f"`{reader.name}` takes a number where the layer has a tensor")
        self.inputs.append((node, reader))
        self.passed.add(reader)
        return node

    def gathered(self, node: Any) -> tuple[fx.Node, Any] | None:
        """Returns the table, as it is, and the index's origin, if it is `table[index]` of rows."""
        name, index = name_of(node), None
        if name == "getitem":
            index, *rest = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
            index = index if all(each in (Ellipsis, slice(None)) for each in rest) else None
        elif name == "index_select" and is_along(node, 1, 0):
            index = argument(node, 2, "index")
        given = example(index)
        if not (isinstance(given, Tensor) and given.ndim == 1 and given.dtype in _WIDE_TYPES):
            return None
        return source_of(node), self.origin(index, node)
