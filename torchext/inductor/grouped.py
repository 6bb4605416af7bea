"""Swaps grouped and MX-scaled products for `ext::ragged_matmul` and `ragged_outer`."""

from typing import Any

import torch
from torch import fx

from torchext.inductor.aten_graph import RESHAPES, Replacement, aten, only_user, swap_to, value
from torchext.inductor.decisions import (
    Declined,
    declining_what_ops_refuse,
    report_refusal,
    report_swap,
    require_gpu,
)
from torchext.inductor.dynamo_graph import hint
from torchext.inductor.settings import Settings
from torchext.mx import op
from torchext.mx.formats import SCALE

_SCALED = ("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
# PyTorch's ScalingType.BlockWise1x32 and SwizzleType.SWIZZLE_32_4_4.
_BLOCKS_OF_32, _SWIZZLED = 3, 1
# sm_12x has dense MX products too.
_RIVALS = dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), (10, 11, 12))


def _arguments(node: fx.Node) -> dict[str, Any]:
    """By name. Some of the scaled ops take their scales in lists, which MX fills with one."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    found = dict(zip((argument.name for argument in schema), node.args, strict=False)) | node.kwargs
    return {n: v[0] if isinstance(v, list | tuple) and len(v) == 1 else v for n, v in found.items()}


def _has_mx_scales(arguments: dict[str, Any]) -> bool:
    scales = (value(arguments[name]) for name in ("scale_a", "scale_b"))
    return all(getattr(scale, "dtype", None) == SCALE for scale in scales)


def _check_options(arguments: dict[str, Any]) -> None:
    for side in "ab":
        recipe = arguments.get(f"recipe_{side}", _BLOCKS_OF_32)
        if (recipe, arguments.get(f"swizzle_{side}", _SWIZZLED)) != (_BLOCKS_OF_32, _SWIZZLED):
            raise Declined("its scales are not for blocks of 32 in the 128 x 4 swizzle")
    for name in ("scale_result", "contraction_dim"):
        if arguments.get(name):
            raise Declined(f"it has a {name}")


def _swap(node: fx.Node, arguments: dict[str, Any]) -> None:
    a, b, offs, bias = map(arguments.get, ("self", "mat2", "offs", "bias"))
    scales = arguments.get("scale_a"), arguments.get("scale_b")
    ranks, result, replacement = (value(a).dim(), value(b).dim()), value(node), Replacement(node)
    call, fast = replacement.call, arguments.get("use_fast_accum", False)
    with declining_what_ops_refuse():
        if offs is None and ranks == (2, 2):
            rows = result.shape[0]
            rows = rows if isinstance(rows, int) else call(aten.sym_size.int, a, 0)
            offs = call(aten.full.default, [1], rows, dtype=torch.int32, device=result.device)
            b, bias = (
                call(aten.unsqueeze.default, b, 0),
                bias and call(aten.reshape.default, bias, [1, -1]),
            )
            ranks = (2, 3)
        if ranks == (2, 3):
            swapped = call(op.ragged_matmul, a, b, offs, *scales, bias, result.dtype, fast)
        elif ranks == (2, 2) and bias is None:
            swapped = call(op.ragged_outer, a, b, offs, *scales, result.dtype)
        else:
            raise Declined(
                f"there is no kernel for operands of {ranks[0]} and {ranks[1]} dimensions"
            )
    report_swap(node, swap_to(swapped))
    replacement.finish(swapped)


def _bytes(node: Any) -> int:
    return hint(value(node).numel()) * value(node).element_size()


def _way_out(node: fx.Node) -> list[fx.Node]:
    """The node and its views, if nothing but the graph's output reads them."""
    way = [node]
    while (user := only_user(way[-1])) and user.target in (aten.permute.default, *RESHAPES):
        way.append(user)
    return way if [user.op for user in way[-1].users] == ["output"] else []


def _defer_weight_gradients(graph: fx.Graph) -> None:
    """One that is larger than its operands is best made last, as Inductor does with its own op."""
    products = graph.find_nodes(op="call_function", target=op.ragged_outer)
    held = {node: sum(map(_bytes, node.args[:2])) for node in products}
    if not graph.find_nodes(op="call_function", target=aten.copy_.default):
        for node in sorted(held, key=held.__getitem__, reverse=True):
            for each in _way_out(node) if held[node] < _bytes(node) else ():
                graph.output_node().prepend(each)


def swap_grouped_products(graph: fx.Graph, settings: Settings) -> None:
    for node in list(graph.nodes):
        name = str(node.target).removeprefix("aten.").removesuffix(".default")
        if node.op != "call_function" or name not in (*_SCALED, "_grouped_mm"):
            continue
        arguments = _arguments(node)
        try:
            if name not in _SCALED or _has_mx_scales(arguments):
                _check_options(arguments)
                require_gpu(value(node).device, settings, _RIVALS.get(name, (10, 11)))
                _swap(node, arguments)
        except Declined as reason:
            report_refusal(node, reason, settings)
    _defer_weight_gradients(graph)
