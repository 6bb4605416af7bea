"""Reads the graphs that Dynamo makes, whose nodes are PyTorch's Python API and may mutate."""

import collections
import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true, sym_eq

from torchext.attention.mods.operations import OPERATIONS
from torchext.runtime import torch_private
from torchext.runtime.tensor_meta import TensorMeta
from torchext.runtime.torch_private import (
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    tree_leaves,
)

_MODULES = ("_operator", "builtins", "torch", "torch.functional", "torch.nn.functional")
_AUGMENTED = {f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")}
_AUGMENTED |= {"iand", "ior", "ixor", "ilshift", "irshift", "imatmul"}
_RESHAPING_IN_PLACE = {"t", "transpose", "squeeze", "unsqueeze", "resize", "as_strided", "set"}
# They update statistics or weights, which neither their names nor their schemas admit.
_QUIET_WRITERS = {"batch_norm", "native_batch_norm", "cudnn_batch_norm", "instance_norm"}
_RENORMALISING = (torch.nn.functional.embedding, torch.nn.functional.embedding_bag)
_SHAPE_QUERIES = {"size", "dim", "numel", "stride", "shape", "sym_size"}
_ENTER, _EXIT = torch_private.enter_autocast, torch_private.exit_autocast


def attribute(node: fx.Node) -> Any:
    return attrgetter(str(node.target))(node.graph.owning_module)


def example(node: Any) -> Any:
    """Returns a node's fake value, or None. Anything else stands for itself."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def is_same(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are equal for every input that the graph may get."""
    return statically_known_true(sym_eq(a, b))


def hint(size: Any) -> int:
    """Returns the size in the example, without a guard: this may only decide speed."""
    return size if isinstance(size, int) else torch_private.example_of(size) or 2**20


def check_replacement(new: Tensor, old: Tensor) -> None:
    """Raises if a swap would change a result's shape, type or device, which is a fault of ours."""
    found, wanted = ((list(map(hint, each.shape)), each.dtype, each.device) for each in (new, old))
    if found != wanted:
        raise AssertionError(f"torchext would replace a result of {wanted} by one of {found}")


def hinted(tensor: Tensor) -> TensorMeta:
    shape, strides = (tuple(map(hint, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return TensorMeta(shape, strides, tensor.dtype, tensor.device)


def fixed(node: Any) -> Any:
    """Returns a number's value. Dynamo compiles again if it changes."""
    return guard_scalar(example(node))


def fixed_float(node: Any) -> float | None:
    """As `fixed`, for an argument such as a scale, which may be None."""
    return None if node is None else float(fixed(node))


def _spelling(node: fx.Node) -> str:
    target = node.target
    if node.op == "call_method":
        return str(target)
    if target is getattr:
        return str(node.args[1])
    if isinstance(target, OpOverload | OpOverloadPacket):
        namespace, name, *_ = str(target).split(".")
        return name if namespace == "aten" else ""
    module = getattr(target, "__module__", None) or ""
    is_pytorchs = module in _MODULES or module.startswith(torch_private.BINDING_MODULES)
    return target.__name__ if node.op == "call_function" and is_pytorchs else ""  # type: ignore[union-attr]


def name_of(node: Any) -> str:
    """Gives one name to an operator, a function, a method and their in-place forms; or ""."""
    name = _spelling(node).strip("_") if isinstance(node, fx.Node) else ""
    return name[1:] if name in _AUGMENTED else name


def argument(node: fx.Node, position: int, *names: str, default: Any = None) -> Any:
    if position < len(node.args):
        return node.args[position]
    return next((node.kwargs[name] for name in names if name in node.kwargs), default)


def source_of(node: fx.Node) -> Any:
    return argument(node, 0, "input", "self")


def asks_for_a_size(node: fx.Node) -> bool:
    return name_of(node) in _SHAPE_QUERIES


def is_in_place(node: fx.Node) -> bool:
    spelling = _spelling(node)
    is_suffixed = spelling.endswith("_") and not spelling.endswith("__")
    by_flag = node.kwargs.get("inplace") is True or (
        getattr(node.target, "__module__", "") == "torch.nn.functional"
        and "inplace" in (names := getattr(node.target, "__code__").co_varnames)  # noqa: B009
        and argument(node, names.index("inplace")) is True
    )
    return (
        (is_suffixed and spelling not in ("and_", "or_", "not_", "is_"))
        or spelling.strip("_") in (*_AUGMENTED, "setitem")
        or by_flag
    )


def changes_a_mode(node: fx.Node) -> bool:
    return node.target in (_ENTER, _EXIT, torch_private.set_grad_enabled) or str(
        getattr(node.target, "__name__", "")
    ).endswith("_inference_mode")


def _checkpointed(node: fx.Node) -> fx.GraphModule | None:
    """Returns the body, if the node only marks it for recomputation."""
    if isinstance(node.target, HigherOrderOperator) and "checkpoint" in node.target.name():
        holder: Any = node.args[0]
        body = attribute(holder)
        if len(body.graph.find_nodes(op="placeholder")) == len(node.args) - 1:
            return body
    return None


class Site(NamedTuple):
    node: fx.Node
    callers: tuple[fx.Node, ...]  # of the checkpointed regions around it, the outermost first
    autocast: dict[str, bool]  # by device type

    def passed_as(self, node: fx.Node) -> Any:
        """Returns what a region's input is outside it, or None."""
        if node.op != "placeholder":
            return None
        for caller in self.callers:
            if attribute(caller.args[0]).graph is node.graph:  # type: ignore[arg-type]
                return caller.args[1 + node.graph.find_nodes(op="placeholder").index(node)]
        return None


def walk(
    module: fx.GraphModule,
    autocast: dict[str, bool] | None = None,
    callers: tuple[fx.Node, ...] = (),
) -> Iterator[Site]:
    """Yields every node, in nested graphs too, in the order that they run.

    By default autocast starts as it is now.
    """
    if autocast is None:
        autocast = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")}
    outside = {}
    holders = collections.Counter(n.target for n in module.graph.nodes if n.op == "get_attr")

    def has_one_caller(holder: Any) -> bool:
        users = list(holder.users)
        return holders[holder.target] == len(users) == 1 and bool(_checkpointed(users[0]))

    for node in list(module.graph.nodes):
        if node.target is _ENTER:
            outside[node] = autocast
            device_type, _, enabled, *_ = node.args
            autocast = autocast | {device_type: enabled}
        elif node.target is _EXIT:
            autocast = outside.get(node.args[0], autocast)
        elif node.op == "get_attr" and isinstance(nested := attribute(node), fx.GraphModule):
            yield from () if has_one_caller(node) else walk(nested, autocast)
        elif (body := _checkpointed(node)) and has_one_caller(node.args[0]):
            yield from walk(body, autocast, (*callers, node))
        yield Site(node, callers, autocast)


def _storage(node: Any) -> int | None:
    value = example(node)
    is_dense = isinstance(value, FakeTensor) and value.layout == torch.strided
    return torch_private.storage_identity(value) if is_dense else None


def _schemas(node: fx.Node) -> list[Any]:
    """Returns the schemas of the overloads that the node may call."""
    target: Any = node.target
    if not isinstance(target, OpOverload) and (spelling := _spelling(node)):
        target = getattr(torch.ops.aten, spelling, None)
    if isinstance(target, OpOverloadPacket):
        return [torch_private.schema_of(getattr(target, name)) for name in target.overloads()]
    return [torch_private.schema_of(target)] if isinstance(target, OpOverload) else []


def writes_elsewhere(node: fx.Node) -> list[Any]:
    """Returns the arguments that a PyTorch function changes, other than an in-place first."""
    name = name_of(node)
    renormalises = node.target in _RENORMALISING and argument(node, 3, "max_norm") is not None
    if name in _QUIET_WRITERS or renormalises:
        return node.all_input_nodes
    written = [node.kwargs.get("out")]
    schemas = _schemas(node) if name else []
    for schema in schemas:
        for position, parameter in enumerate(schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write and position:
                by_position = len(node.args) if parameter.kwarg_only else position
                written.append(argument(node, by_position, parameter.name))
    return [each for each in tree_leaves(written) if isinstance(each, fx.Node)]


def written_by(node: fx.Node) -> list[Any]:
    """Returns the arguments that the node may change."""
    if not node.op.startswith("call") or _checkpointed(node):
        return []
    if _spelling(node):
        return [*tree_leaves(source_of(node) if is_in_place(node) else []), *writes_elsewhere(node)]
    schemas = _schemas(node)
    is_pure = schemas and not any(schema.is_mutable for schema in schemas)
    return (
        []
        if is_pure or node.target is torch.ops.higher_order.flex_attention
        else node.all_input_nodes
    )


def shares_memory(a: Any, b: Any) -> bool:
    return _storage(a) is not None and _storage(a) == _storage(b)


class Writes:
    """When each tensor's memory is written, for nodes that were there from the start."""

    def __init__(self, nodes: list[fx.Node]) -> None:
        self.order: dict[fx.Node, float] = {node: time for time, node in enumerate(nodes)}
        self._writers: dict[int | None, list[fx.Node]] = collections.defaultdict(list)
        self._reshaped: set[int | None] = set()
        for node in nodes:
            for storage in filter(None, map(_storage, written_by(node))):
                self._writers[storage].append(node)
                if name_of(node) in _RESHAPING_IN_PLACE:
                    self._reshaped.add(storage)

    def count(self, node: fx.Node, start: float = -1, end: float = math.inf) -> int:
        """Counts the writes from `start` on and before `end`."""
        return sum(
            start <= self.order[each] < end for each in self._writers.get(_storage(node), ())
        )

    def last_between(self, node: fx.Node, reader: fx.Node) -> fx.Node | None:
        """Returns the last node that wrote to its memory after it and before `reader`."""
        start, end = self.order[node], self.order[reader]
        writers = reversed(self._writers.get(_storage(node), ()))
        return next((each for each in writers if start < self.order[each] < end), None)

    def has_true_shape(self, node: fx.Node) -> bool:
        """Whether its example's shape is its own. That shows only the tensor's last shape."""
        return _storage(node) not in self._reshaped

    def follow_in_place_results(self) -> None:
        """Makes whatever comes after `x.add_(y)` use that node, which gives x, and not x's."""
        for node in self.order:
            changed = source_of(node)
            is_pointwise = name_of(node) in (*OPERATIONS, "tril", "triu", "dropout")
            if not (is_pointwise and is_in_place(node) and isinstance(example(node), Tensor)):
                continue
            if example(changed) is example(node) and changed.op.startswith("call"):
                for user in list(changed.users):
                    if self.order[user] > self.order[node]:
                        user.replace_input_with(changed, node)
