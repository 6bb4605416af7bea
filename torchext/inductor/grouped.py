"""Swaps grouped and MX-scaled GEMMs for `ext::ragged_matmul` and `ragged_outer`."""

from typing import Any, cast

import torch
from torch import fx

from torchext.gemm.op import RAGGED_MATMUL, RAGGED_OUTER
from torchext.inductor import workloads
from torchext.inductor.aten_graph import (
    RESHAPES,
    Replacement,
    aten,
    is_scaled_gemm,
    named_arguments,
    only_user,
    op_name,
    swap_to,
    value,
)
from torchext.inductor.decisions import (
    Declined,
    declining_what_ops_refuse,
    report_refusal,
    report_swap,
    require_a_win,
    require_gpu,
)
from torchext.inductor.dynamo_graph import hint
from torchext.inductor.settings import Settings
from torchext.quant.formats import E8M0, MXFP8

# PyTorch's ScalingType.BlockWise1x32 and SwizzleType.SWIZZLE_32_4_4.
_BLOCKS_OF_32, _SWIZZLED = 3, 1


def _check_options(arguments: dict[str, Any]) -> None:
    for side in "ab":
        recipe = arguments.get(f"recipe_{side}", _BLOCKS_OF_32)
        if (recipe, arguments.get(f"swizzle_{side}", _SWIZZLED)) != (_BLOCKS_OF_32, _SWIZZLED):
            raise Declined("its scales are not for blocks of 32 in the 128 x 4 swizzle")
    for name in ("scale_result", "contraction_dim"):
        if arguments.get(name):
            raise Declined(f"it has a {name}")


def _workload(kind: workloads.GemmNode, arguments: dict[str, Any]) -> str | None:
    a, b = value(arguments["self"]), value(arguments["mat2"])
    if a.dim() != 2 or not {a.dtype, b.dtype} <= {torch.bfloat16, torch.float16, MXFP8.dtype}:
        return None
    if b.dim() == 2 and arguments.get("offs") is not None:
        return workloads.weight_gradient(kind)
    return workloads.gemm(kind, rows=a.shape[0], groups=b.shape[0] if b.dim() == 3 else 1)


def _swap(node: fx.Node, arguments: dict[str, Any]) -> None:
    a, b, offs, bias = map(arguments.get, ("self", "mat2", "offs", "bias"))
    scales = arguments.get("scale_a"), arguments.get("scale_b")
    ranks, result, replacement = (value(a).dim(), value(b).dim()), value(node), Replacement(node)
    call, fast = replacement.call, arguments.get("use_fast_accum", False)
    with declining_what_ops_refuse():
        if offs is None and ranks == (2, 2):
            offs = replacement.one_group()
            b = call(aten.unsqueeze.default, b, 0)
            bias = bias and call(aten.reshape.default, bias, [1, -1])
            ranks = (2, 3)
        if ranks == (2, 3):
            swapped = call(RAGGED_MATMUL.overload, a, b, offs, *scales, bias, result.dtype, fast)
        elif ranks == (2, 2) and bias is None:
            swapped = call(RAGGED_OUTER.overload, a, b, offs, *scales, result.dtype)
        else:
            raise Declined(
                f"there is no kernel for operands of {ranks[0]} and {ranks[1]} dimensions"
            )
    report_swap(node, swap_to(swapped))
    replacement.finish(swapped)


def _bytes(node: Any) -> int:
    return hint(value(node).numel()) * value(node).element_size()


def _way_out(node: fx.Node) -> list[fx.Node]:
    """Returns the node and its views, if nothing but the graph's output reads them."""
    way = [node]
    while (user := only_user(way[-1])) and user.target in (aten.permute.default, *RESHAPES):
        way.append(user)
    return way if [user.op for user in way[-1].users] == ["output"] else []


def _defer_weight_gradients(graph: fx.Graph) -> None:
    """Moves a wgrad that is larger than its operands to the end, as Inductor does with its own."""
    wgrads = graph.find_nodes(op="call_function", target=RAGGED_OUTER.overload)
    held = {node: sum(map(_bytes, node.args[:2])) for node in wgrads}
    if not graph.find_nodes(op="call_function", target=aten.copy_.default):
        for node in sorted(held, key=held.__getitem__, reverse=True):
            if held[node] < _bytes(node):
                for each in _way_out(node):
                    graph.output_node().prepend(each)


def swap_grouped_gemms(graph: fx.Graph, settings: Settings) -> None:
    for node in list(graph.nodes):
        if op_name(node) != "_grouped_mm" and not is_scaled_gemm(node, E8M0):
            continue
        arguments = named_arguments(node)
        try:
            _check_options(arguments)
            gpu = require_gpu(value(node).device, settings)
            kind = cast(workloads.GemmNode, op_name(node).removesuffix("_v2"))
            if gpu and workloads.has_baseline(kind, gpu.capability):
                require_a_win(gpu, settings, _workload(kind, arguments))
            _swap(node, arguments)
        except Declined as reason:
            report_refusal(node, reason, settings)
    _defer_weight_gradients(graph)
