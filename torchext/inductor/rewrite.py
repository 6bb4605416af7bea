"""Edits a Dynamo graph by computing with its example values."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._pytree import tree_map

_DYNAMIC = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_INHERITED_META = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


def inherited_meta(node: fx.Node) -> dict[str, Any]:
    """What a node passes on to those that replace it."""
    return {key: node.meta[key] for key in _INHERITED_META if key in node.meta}


def walk(
    module: fx.GraphModule, autocast: dict[str, bool]
) -> Iterator[tuple[fx.Node, dict[str, bool]]]:
    """Every node, in nested graphs too, with whether autocast is on there for each device type."""
    outside = {}
    for node in list(module.graph.nodes):
        if node.target is torch.amp.autocast_mode._enter_autocast:
            outside[node] = autocast
            device_type, _, enabled, *_ = node.args
            autocast = autocast | {device_type: enabled}
        elif node.target is torch.amp.autocast_mode._exit_autocast:
            autocast = outside.get(node.args[0], autocast)
        elif node.op == "get_attr" and isinstance(nested := attribute(node), fx.GraphModule):
            yield from walk(nested, autocast)
        yield node, autocast


def attribute(node: fx.Node) -> Any:
    return attrgetter(str(node.target))(node.graph.owning_module)


class Rewrite:
    """Adds nodes ahead of the one being replaced. It takes and gives example values, not nodes."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node
        self.graph = node.graph
        self._nodes: dict[int, tuple[Any, fx.Node]] = {}  # holds the values, to keep ids unique
        self._added: list[fx.Node] = []
        self.args: Any = fx.map_arg(node.args, self._value)
        self.kwargs: Any = fx.map_arg(node.kwargs, self._value)
        result = node.meta["example_value"]
        self.result: Tensor = result if isinstance(result, Tensor) else result[0]

    def _value(self, node: fx.Node) -> Any:
        value = node.meta["example_value"] if "example_value" in node.meta else attribute(node)
        self._nodes[id(value)] = value, node
        return value

    def node_of(self, value: Any) -> Any:
        return (
            self._nodes[id(value)][1]
            if isinstance(value, _DYNAMIC) or id(value) in self._nodes
            else value
        )

    def add(
        self, op: str, target: Any, args: Sequence[Any], kwargs: dict[str, Any], value: Any
    ) -> Any:
        """Adds a node whose example value is known."""
        args, kwargs = tree_map(self.node_of, (tuple(args), dict(kwargs)), is_leaf=self._is_known)
        with self.graph.inserting_before(self.node):
            node = self.graph.create_node(op, target, tuple(args), kwargs)
        node.meta = inherited_meta(self.node)
        node.meta["example_value"] = value
        self._added.append(node)
        # A Python number or a shape is used as it is, since equal ones can be one object.
        if isinstance(value, _DYNAMIC) or (type(value) is tuple and value):
            self._nodes[id(value)] = value, node
        return value

    def _is_known(self, value: Any) -> bool:
        return id(value) in self._nodes

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.result.fake_mode, enable_python_dispatcher():  # type: ignore[attr-defined]
            value = function(*args, **kwargs)
        return self.add("call_function", function, args, kwargs, value)

    def method(self, name: str, tensor: Tensor, *args: Any) -> Tensor:
        with self.result.fake_mode, enable_python_dispatcher():  # type: ignore[attr-defined]
            value = getattr(tensor, name)(*args)
        return self.add("call_method", name, (tensor, *args), {}, value)

    def replace(self, node: fx.Node, value: Tensor) -> None:
        node.replace_all_uses_with(self.node_of(value))
        self.graph.erase_node(node)

    def undo(self) -> None:
        for node in reversed(self._added):
            self.graph.erase_node(node)
