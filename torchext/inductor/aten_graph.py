"""Reads and edits the graphs of ATen nodes that Inductor has after autograd."""

from typing import Any

import torch
from torch import fx

from torchext.inductor.decisions import Swap
from torchext.inductor.dynamo_graph import check_replacement
from torchext.inductor.rewrite import inherited_meta
from torchext.runtime import torch_private
from torchext.runtime.torch_private import enable_python_dispatcher

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)


def value(node: Any) -> Any:
    """Returns a node's fake value. Anything else stands for itself."""
    return node.meta["val"] if isinstance(node, fx.Node) else node


def only_user(node: fx.Node) -> fx.Node | None:
    user, *others = node.users or [None]
    return None if others or user is None or user.op != "call_function" else user


def swap_to(node: fx.Node) -> Swap:
    return Swap(node.target, fx.map_arg(node.args, value))


class Replacement:
    """Adds nodes ahead of one, and then takes its place."""

    def __init__(self, node: fx.Node) -> None:
        self.node, self.graph = node, node.graph
        self.added: list[fx.Node] = []

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds a call. If the op refuses its arguments, nothing is added."""
        fake_args: Any = fx.map_arg(args, value)
        fake_kwargs: Any = fx.map_arg(kwargs, value)
        with torch_private.fake_mode_of(value(self.node)), enable_python_dispatcher():
            result = op(*fake_args, **fake_kwargs)
        with self.graph.inserting_before(self.node):
            added = self.graph.call_function(op, args, kwargs)
        added.meta = inherited_meta(self.node)
        # The second has the strides that Inductor keeps.
        added.meta |= {"val": result, "eager_input_vals": (fake_args, fake_kwargs)}
        self.added.append(added)
        return added

    def finish(self, result: fx.Node) -> None:
        """Replaces the node, and erases what only it needed."""
        check_replacement(value(result), value(self.node))
        self.node.replace_all_uses_with(result)
        unused = [self.node]
        while unused:
            node = unused.pop()
            if not (
                torch_private.is_erased(node)
                or node.users
                or node.op != "call_function"
                or node.is_impure()
            ):
                unused += node.all_input_nodes
                self.graph.erase_node(node)
