"""Swaps integer GEMMs for `ext::i8_dot`, `i8_scaled_dot` and `int_dot`."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchext.gemm.integer_args import BYTES, INTEGERS
from torchext.gemm.op import I8_DOT, I8_SCALED_DOT, INT_DOT
from torchext.inductor import workloads
from torchext.inductor.aten_graph import (
    CONVERT,
    RESHAPES,
    Replacement,
    aten,
    only_user,
    swap_to,
    value,
)
from torchext.inductor.decisions import (
    Declined,
    FasterAsItIs,
    report_refusal,
    report_swap,
    require_a_win,
    require_gpu,
)
from torchext.inductor.scaling import Scaling
from torchext.inductor.settings import Settings

_GEMMS = (aten._int_mm.default, aten.mm.default, aten.bmm.default)
_WITH_ADDEND = (aten.addmm.default, aten.baddbmm.default)
_SUMS = (aten.sum.default, aten.sum.dim_IntList)
_WITH_A_VECTOR = ("aten.mv.default", "aten.addmv.default", "aten.dot.default")
_MOVES = (
    *RESHAPES,
    aten.clone.default,
    aten.expand.default,
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.squeeze.dim,
    aten.unsqueeze.default,
)


def _before_widening(operand: Any) -> tuple[fx.Node, list[fx.Node]]:
    """Returns the narrower integers that an operand was made from, and the views in between."""
    node, moves = operand, list[fx.Node]()
    while node.target in _MOVES:
        moves.insert(0, node)
        node = node.args[0]
    if node.target is CONVERT:
        narrow = value(node.args[0]).dtype
        if narrow in INTEGERS and narrow.itemsize < value(node).dtype.itemsize:
            return node.args[0], moves
    return operand, []


def _narrowed(replacement: Replacement, operand: Any) -> fx.Node:
    node, moves = _before_widening(operand)
    for move in moves:
        target = aten.reshape.default if move.target in RESHAPES else move.target
        node = replacement.call(target, node, *move.args[1:], **move.kwargs)
    return node


def _are_bytes(operands: Any) -> bool:
    return all(value(_before_widening(operand)[0]).dtype in BYTES for operand in operands)


def _swap(node: fx.Node, last: fx.Node, operands: Any, addend: Any = None) -> None:
    """Swaps an integer GEMM. `last` has the result, which is `node`'s unless a cast follows."""
    dtype = value(last).dtype
    is_int8 = dtype == torch.int32 and _are_bytes(operands)
    is_plain = addend is None and all(value(operand).dim() == 2 for operand in operands)
    scaling = Scaling.after(last) if is_int8 and is_plain else None
    replacement = Replacement(scaling.last if scaling else last)
    call, (a, b) = replacement.call, (_narrowed(replacement, operand) for operand in operands)
    if scaling:
        result = scaling.fuse(replacement, a, b)
        fused = next(each for each in replacement.added if each.target is I8_SCALED_DOT.overload)
        report_swap(node, swap_to(fused))
        return replacement.finish(result)
    beta, alpha = node.kwargs.get("beta", 1), node.kwargs.get("alpha", 1)
    addend = addend if beta == 1 else call(aten.mul.Tensor, addend, beta)
    acc = addend if alpha == 1 else None
    result = (
        call(I8_DOT.overload, a, b, acc) if is_int8 else call(INT_DOT.overload, a, b, acc, dtype)
    )
    report_swap(node, swap_to(result))
    if alpha != 1:
        result = call(aten.add.Tensor, addend, call(aten.mul.Tensor, result, alpha))
    replacement.finish(result)


def _has_baseline(node: fx.Node) -> bool:
    """Whether PyTorch has a kernel for it, which refuses some sizes."""
    if node.target is not aten._int_mm.default:
        return False
    (m, k), n = value(node.args[0]).shape, value(node).shape[1]
    return all(map(statically_known_true, (m > 16, k % 8 == 0, n % 8 == 0)))


def _swap_product(node: fx.Node, settings: Settings) -> None:
    gpu = require_gpu(value(node).device, settings)
    if _has_baseline(node):
        require_a_win(gpu, settings, workloads.gemm("_int_mm", rows=value(node).shape[0]))
    if not all(isinstance(value(f), int | torch.SymInt) for f in node.kwargs.values()):
        raise Declined(f"alpha and beta must be integers, but it has {node.kwargs}")
    _swap(node, node, node.args[-2:], *node.args[:-2])


def _swap_vector_product(node: fx.Node, settings: Settings) -> None:
    """Swaps `mv` and `dot`, which Inductor has made a multiplication, a sum and maybe a cast."""
    terms: Any = node.args[0]
    if terms.target is not aten.mul.Tensor or not all(isinstance(x, fx.Node) for x in terms.args):
        return
    dtype, (a, b) = value(terms).dtype, map(value, terms.args)
    last = node if dtype == torch.int64 else only_user(node)
    is_cast = last is node or (last and last.target is CONVERT and value(last).dtype == dtype)
    if last and is_cast and a.dim() in (1, 2) and b.dim() == 1:
        require_gpu(a.device, settings)
        if not settings.force and not (a.dim() == 2 and _are_bytes(terms.args)):
            raise FasterAsItIs("Inductor's reduction is exact, and reads each operand only once")
        _swap(node, last, terms.args)


def swap_integer_gemms(graph: fx.Graph, settings: Settings) -> None:
    for node in list(graph.nodes):
        if node.target in (*_GEMMS, *_WITH_ADDEND):
            swap = _swap_product
        elif node.target in _SUMS and str(node.meta.get("original_aten")) in _WITH_A_VECTOR:
            swap = _swap_vector_product
        else:
            continue
        try:
            if value(node).dtype in INTEGERS:
                swap(node, settings)
        except Declined as reason:
            report_refusal(node, reason, settings)
