"""Edits a Dynamo graph by computing with its example values."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torchext.inductor.decisions import Declined, report_fault, report_refusal
from torchext.inductor.dynamo_graph import (
    Site,
    Writes,
    attribute,
    changes_a_mode,
    check_replacement,
    example,
)
from torchext.inductor.settings import Settings
from torchext.runtime import torch_private
from torchext.runtime.torch_private import (
    FakeTensor,
    enable_python_dispatcher,
    tree_leaves,
    tree_map,
)

_DYNAMIC = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_INHERITED_META = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")

# PyTorch's API has more spellings than anyone can list, and none may break a compile.
_UNFORESEEN = (
    TypeError,
    ValueError,
    AttributeError,
    LookupError,
    AssertionError,
    ArithmeticError,
    RecursionError,
)


def has_plain_inputs(node: fx.Node) -> bool:
    """Whether none is a tensor subclass, or is inside a torch.func transform."""
    inputs = map(example, node.all_input_nodes)
    return not any(isinstance(x, Tensor) and not isinstance(x, FakeTensor) for x in inputs)


@contextlib.contextmanager
def reporting_failure(node: fx.Node, settings: Settings) -> Iterator[None]:
    """For a swap that leaves the graph as it was if it fails."""
    try:
        yield
    except Declined as reason:
        report_refusal(node, reason, settings)
    except GuardOnDataDependentSymNode:
        report_refusal(node, Declined("it depends on a size that the data decides"), settings)
    except _UNFORESEEN as error:
        report_fault(node, error, settings)


def inherited_meta(node: fx.Node) -> dict[str, Any]:
    """Returns the metadata that a node passes on to those that replace it."""
    return {key: node.meta[key] for key in _INHERITED_META if key in node.meta}


def _has_expression(value: Any, expression: Any) -> bool:
    return isinstance(value, torch.SymInt) and torch_private.expression_of(value) == expression


class Edits:
    """What the rewrites of one module have in common."""

    def __init__(self, nodes: list[fx.Node]) -> None:
        self.writes = Writes(nodes)
        self.mode_changes = [self.writes.order[node] for node in nodes if changes_a_mode(node)]
        self.shared: dict[Hashable, list[tuple[Any, fx.Node]]] = {}
        self._modules: set[Any] = {node.graph.owning_module for node in nodes}

    def recompile(self) -> None:
        for module in self._modules:
            module.recompile()


class Rewrite:
    """Adds nodes ahead of the one being replaced. It takes and gives example values, not nodes.

    Values from outside a checkpointed region become inputs of it.
    """

    def __init__(self, site: Site, edits: Edits) -> None:
        self.site, self.edits, self.node, self.graph = site, edits, site.node, site.node.graph
        self._places = [*site.callers, site.node]  # where nodes are added, in each graph
        self._depths = {place.graph: depth for depth, place in enumerate(self._places)}
        self._nodes: dict[int, tuple[Any, fx.Node]] = {}  # holds the values, to keep ids unique
        self._values: dict[fx.Node, Any] = {}
        self._undoing: list[Callable[[], Any]] = []
        self._is_sharing, self.can_be_undone = False, True
        result = example(self.node)
        self.result: Tensor = result if isinstance(result, Tensor) else result[0]
        self.time = edits.writes.order[self.node]
        # A backward pass reads the op's inputs again.
        self._last_read = math.inf if self.result.requires_grad else self.time

    @contextlib.contextmanager
    def modes_of_the_node(self) -> Iterator[None]:
        """For nodes that follow autocast and grad mode, so that their examples are true."""
        kind, dtype = self.result.device.type, self.result.dtype
        casts = self.site.autocast.get(kind, False)
        dtype = dtype if dtype.itemsize == 2 else torch.get_autocast_dtype(kind)
        with (
            torch.autocast(kind, dtype, casts, cache_enabled=False),
            torch.set_grad_enabled(self.result.requires_grad),
        ):
            yield

    def value(self, node: fx.Node) -> Any:
        if node in self._values:
            return self._values[node]
        value = node.meta["example_value"] if "example_value" in node.meta else attribute(node)
        if isinstance(value, Tensor) and self._is_known(value) and self.node_of(value) is not node:
            value = self._evaluate(value.view_as, value)  # nodes can share an example
        self._values[node] = value
        self._nodes[id(value)] = value, node
        return value

    def node_of(self, value: Any) -> fx.Node:
        return self._nodes[id(value)][1]

    def size(self, size: Any) -> Any:
        """Turns a size, or its expression, into a value that nodes can take."""
        if isinstance(size, int):
            return size
        wanted = torch_private.expression_of(size) if isinstance(size, torch.SymInt) else size
        if wanted.is_number:
            return int(wanted)
        for node in self._earlier_nodes():
            value = example(node)
            if _has_expression(value, wanted):
                return self.value(node)
            for dim, each in enumerate(value.shape if isinstance(value, Tensor) else ()):
                if _has_expression(each, wanted) and self.edits.writes.has_true_shape(node):
                    return self._size_of(node, dim)
        raise Declined(
            f"no tensor in the graph has the size {wanted}", "compile with dynamic=False"
        )

    def _earlier_nodes(self) -> Iterator[fx.Node]:
        for place in self._places:
            yield from itertools.takewhile(
                functools.partial(operator.is_not, place), place.graph.nodes
            )

    def _size_of(self, node: fx.Node, dim: int) -> Any:
        return self.shared((node, dim), lambda: [self.method("size", self.value(node), dim)])[0]

    def keeps_its_value(self, node: fx.Node, reader: fx.Node) -> bool:
        """Whether the new op would find in a tensor what `reader` did."""
        writes = self.edits.writes
        since = writes.order.get(reader, -1)
        return writes.has_true_shape(node) and not writes.count(node, since, self._last_read)

    def shared(self, key: Hashable, make: Callable[..., Sequence[Any]]) -> list[Any]:
        """Values that are made once for all that ask, outside every region that they can be."""
        epoch = sum(time < self.time for time in self.edits.mode_changes)
        key, known = (key, epoch, self.result.requires_grad), self.edits.shared
        if key not in known or any(node.graph not in self._depths for _, node in known[key]):
            was_sharing, self._is_sharing = self._is_sharing, True
            try:
                known[key] = [(value, self.node_of(value)) for value in make()]
            finally:
                self._is_sharing = was_sharing
            self._undoing.append(lambda: known.pop(key, None))
        self._nodes |= {id(entry[0]): entry for entry in known[key]}
        return [value for value, _ in known[key]]

    def _passed_in(self, node: fx.Node, depth: int) -> fx.Node:
        for level in range(self._depths[node.graph], depth):
            caller, body = self._places[level], self._places[level + 1].graph
            inputs = body.find_nodes(op="placeholder")
            if node in caller.args[1:]:
                node = inputs[caller.args[1:].index(node)]
                continue
            with body.inserting_after(inputs[-1]):
                inner = body.placeholder(f"ext_input_{len(inputs)}")
            inner.meta["example_value"] = example(node)
            caller.args = (*caller.args, node)
            self._undoing.append(lambda c=caller: setattr(c, "args", c.args[:-1]))  # type: ignore[misc]
            self._undoing.append(lambda n=inner: n.graph.erase_node(n))  # type: ignore[misc]
            node = inner
        return node

    def _is_known(self, value: Any) -> bool:
        return id(value) in self._nodes

    def add(
        self, op: str, target: Any, args: Sequence[Any], kwargs: dict[str, Any], value: Any
    ) -> Any:
        """Adds a node whose example value is known."""
        arguments = tuple(args), dict(kwargs)
        depth = len(self._places) - 1
        if self._is_sharing:
            known = filter(self._is_known, tree_leaves(arguments, is_leaf=self._is_known))
            depth = max((self._depths[self.node_of(x).graph] for x in known), default=0)

        def as_argument(x: Any) -> Any:
            is_node = isinstance(x, _DYNAMIC) or self._is_known(x)
            return self._passed_in(self.node_of(x), depth) if is_node else x

        args, kwargs = tree_map(as_argument, arguments, is_leaf=self._is_known)
        place = self._places[depth]
        with place.graph.inserting_before(place):
            node = place.graph.create_node(op, target, tuple(args), kwargs)
        node.meta = inherited_meta(self.node)
        node.meta["example_value"] = value
        self._undoing.append(lambda: node.graph.erase_node(node))
        # A Python number or a shape is used as it is, since equal ones can be one object.
        if isinstance(value, _DYNAMIC) or (type(value) is tuple and value):
            self._nodes[id(value)] = value, node
        return value

    def _evaluate(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch_private.fake_mode_of(self.result), enable_python_dispatcher():
            value = function(*args, **kwargs)
            # Each value stands for one node, so an operand that comes back gets a twin.
            is_taken = isinstance(value, Tensor) and self._is_known(value)
            return value.view_as(value) if is_taken else value

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        value = self._evaluate(function, *args, **kwargs)
        return self.add("call_function", function, args, kwargs, value)

    def method(self, name: str, tensor: Tensor, *args: Any) -> Any:
        value = self._evaluate(getattr(tensor, name), *args)
        return self.add("call_method", name, (tensor, *args), {}, value)

    def rerun(self, node: fx.Node, source: Tensor) -> Any:
        """Returns what a node would give for another first argument. Nothing is added."""
        args: Any = (source, *fx.map_arg(node.args[1:], example))
        function = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
        return self._evaluate(function, *args, **fx.map_arg(node.kwargs, example))  # type: ignore[arg-type]

    def replace(self, node: fx.Node, value: Tensor) -> None:
        check_replacement(value, example(node))
        self.can_be_undone = False
        node.replace_all_uses_with(self.node_of(value))
        self.graph.erase_node(node)

    @contextlib.contextmanager
    def undone_unless_it_works(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.can_be_undone:
                raise RuntimeError("torchext failed after it had changed the graph") from error
            for step in reversed(self._undoing):
                step()
            raise
