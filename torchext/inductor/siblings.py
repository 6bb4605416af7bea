"""Joins quantised linear layers that take the same few rows, so that they run side by side."""

import collections
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from torchext.gemm.grouped_args import RaggedMatmulArgs, SiblingMatmulsArgs
from torchext.gemm.kernels.mx import FEW_TOKENS
from torchext.gemm.op import RAGGED_MATMUL, SIBLING_MATMULS
from torchext.inductor.aten_graph import RESHAPES, Replacement, value
from torchext.inductor.dynamo_graph import hint
from torchext.runtime import device as devices
from torchext.runtime.device import HOPPER


def _arguments(node: fx.Node) -> Any:
    return RaggedMatmulArgs(*node.args, **node.kwargs)  # type: ignore[arg-type, type-var]


def _views_of_input(node: fx.Node) -> list[fx.Node] | None:
    """Returns the views that make it from an input of the graph, in order, or None."""
    if node.op in ("placeholder", "get_attr") or "ext_one_group" in node.meta:
        return [node] * (node.op == "get_attr")
    if not getattr(node.target, "is_view", False) or len(node.all_input_nodes) != 1:
        return None
    earlier = _views_of_input(node.all_input_nodes[0])
    return None if earlier is None else [*earlier, node]


def _own_operands(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if each is not _arguments(node).x]


def _family(node: fx.Node) -> Hashable | None:
    """Returns what siblings have in common, or None for a GEMM that is better left alone."""
    args = _arguments(node)
    x, w = value(args.x), value(args.w)
    gpu = devices.gpu_of(x.device)
    if not (gpu and gpu.generation in HOPPER) or args.out_dtype or args.swiglu:
        return None
    is_dense = hint(w.shape[0]) == 1 and w.dtype.itemsize == 1
    if x.dtype != torch.bfloat16 or not is_dense or hint(x.shape[0]) > FEW_TOKENS:
        return None
    if any(_views_of_input(each) is None for each in _own_operands(node)):
        return None
    source = args.x.args[0] if args.x.target in RESHAPES else args.x
    absent = tuple(each is None for each in (args.w_scale, args.bias, args.row_scale))
    return source, str(x.shape), args.format, args.quantize_x, absent


def _join(nodes: list[fx.Node]) -> None:
    first, calls = Replacement(nodes[0]), [_arguments(node) for node in nodes]
    for operand in (each for node in nodes[1:] for each in _own_operands(node)):
        for view in _views_of_input(operand) or ():
            if view > first.node:
                first.node.prepend(view)
    joined = first.call(SIBLING_MATMULS.overload, *SiblingMatmulsArgs.of(calls))
    results = [first.call(operator.getitem, joined, index) for index in range(len(nodes))]
    for node, result in zip(nodes, results, strict=True):
        Replacement(node).finish(result)


def join_sibling_linears(graph: fx.Graph) -> None:
    families = collections.defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=RAGGED_MATMUL.overload):
        if family := _family(node):
            families[family].append(node)
    for nodes in families.values():
        if len(nodes) > 1:
            _join(nodes)
