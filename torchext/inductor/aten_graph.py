"""Reads and edits the graphs of ATen nodes that Inductor has after autograd."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from torchext.gemm.grouped_args import ALL_ROWS
from torchext.inductor.decisions import Declined, FasterAsItIs, Swap, report_refusal
from torchext.inductor.dynamo_graph import check_replacement
from torchext.inductor.rewrite import inherited_meta
from torchext.inductor.settings import Settings
from torchext.runtime import torch_private
from torchext.runtime.torch_private import enable_python_dispatcher

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
_SCALED_GEMMS = ("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")


def value(node: Any) -> Any:
    """Returns a node's fake value. Anything else stands for itself."""
    return node.meta["val"] if isinstance(node, fx.Node) else node


def only_user(node: fx.Node) -> fx.Node | None:
    user, *others = node.users or [None]
    return None if others or user is None or user.op != "call_function" else user


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Returns them by name. Some scaled ops take their scales in lists, which mostly have one."""
    schema = torch_private.schema_of(node.target).arguments
    found = dict(zip((argument.name for argument in schema), node.args, strict=False)) | node.kwargs
    return {n: v[0] if isinstance(v, list | tuple) and len(v) == 1 else v for n, v in found.items()}


def op_name(node: fx.Node) -> str:
    is_call = node.op == "call_function"
    return str(node.target).removeprefix("aten.").removesuffix(".default") if is_call else ""


def is_scaled_gemm(node: fx.Node, scale_type: torch.dtype) -> bool:
    if op_name(node) not in _SCALED_GEMMS:
        return False
    scales = (value(named_arguments(node)[name]) for name in ("scale_a", "scale_b"))
    return all(getattr(scale, "dtype", None) == scale_type for scale in scales)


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

    def size(self, node: Any, dim: int) -> Any:
        size = value(node).shape[dim]
        return size if isinstance(size, int) else self.call(aten.sym_size.int, node, dim)

    def one_group(self) -> fx.Node:
        """Returns offsets that make a dense GEMM a grouped one. A graph fills them only once."""
        device = value(self.node).device
        for node in self.graph.find_nodes(op="call_function", target=aten.full.default):
            if node.meta.get("ext_one_group") == device:
                return node
        offs = self.call(aten.full.default, [1], ALL_ROWS, dtype=torch.int32, device=device)
        offs.meta["ext_one_group"] = device
        first = next(node for node in self.graph.nodes if node.op != "placeholder")
        if first is not offs:
            first.prepend(offs)
        return offs

    def abandon(self) -> None:
        for node in reversed(self.added):
            self.graph.erase_node(node)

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


@contextlib.contextmanager
def optional_replacement(node: fx.Node, settings: Settings) -> Iterator[Replacement]:
    """Is for a node that PyTorch runs well enough, so that `ext.strict` accepts a decline."""
    replacement = Replacement(node)
    try:
        yield replacement
    except Declined as reason:
        replacement.abandon()
        report_refusal(node, FasterAsItIs(str(reason), reason.remedy), settings)
