"""Swaps linear layers whose int8 or e4m3 weights are widened on each call, as torchao's are."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torchext.gemm.op import RAGGED_MATMUL
from torchext.inductor.aten_graph import (
    CONVERT,
    Replacement,
    aten,
    only_user,
    optional_replacement,
    swap_to,
    value,
)
from torchext.inductor.decisions import (
    FasterAsItIs,
    declining_what_ops_refuse,
    report_swap,
    require_gpu,
)
from torchext.inductor.dynamo_graph import hint, is_same
from torchext.inductor.settings import Settings
from torchext.inductor.workloads import FEW_ROWS
from torchext.runtime import torch_private
from torchext.runtime.checks import FLOATS, HALVES

_FORMATS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8_row"}
# Ours spares a wide copy of the weights, but multiplies more slowly. On Hopper the copy costs more
# up to about twice these rows. Elsewhere we rely only on the rows for which memory is the limit.
_MOST_ROWS_ON_HOPPER = 512


class _Linear(NamedTuple):
    x: Any  # [..., K]
    codes: Any
    is_transposed: bool  # the codes are [K, N], and not [N, K]
    scale: Any = None  # one value, or one for each of N
    bias: Any = None


def _scales_outputs(scale: Any, weight: Tensor, n_dim: int) -> bool:
    found = value(scale)
    if not isinstance(found, Tensor) or found.dtype not in FLOATS or found.device != weight.device:
        return False
    return found.dim() <= 2 and is_same((1, 1, *found.shape)[-1 - n_dim], 1)


def _of_product(node: fx.Node) -> _Linear | None:
    """Follows an `mm`'s second operand back through transposes, casts and one scaling."""
    *addend, x, weight = node.args
    source: Any = weight
    dtype, n_dim, scale = value(node).dtype, 1, None
    while value(source).dtype not in _FORMATS:
        # Another user would keep the wide copy, and a cast to a third type would round.
        if not only_user(source) or value(source).dtype not in (dtype, torch.float32):
            return None
        first = source.args[0] if source.args else None
        if source.target is aten.permute.default and list(source.args[1]) == [1, 0]:
            n_dim = 1 - n_dim
        elif source.target is aten.mul.Tensor and scale is None:
            is_first = is_same(getattr(value(first), "shape", ()), value(source).shape)
            first, scale = source.args if is_first else source.args[::-1]
            if not _scales_outputs(scale, value(source), n_dim):
                return None
        elif source.target is not CONVERT:
            return None
        if not isinstance(value(first), Tensor) or value(first).dim() != 2:
            return None
        if source.target is aten.mul.Tensor and not is_same(
            value(first).shape, value(source).shape
        ):
            return None
        source = first
    if node.kwargs or any(not is_same(value(each).shape, value(node).shape[1:]) for each in addend):
        return None
    return _Linear(x, source, n_dim == 1, scale, *addend)


def _recognise(node: fx.Node) -> _Linear | None:
    linear = None
    if node.target in (aten.mm.default, aten.addmm.default) and value(node).dtype in HALVES:
        linear = _of_product(node)
    elif operands := torch_private.int8_weight_only_operands(node):
        x, codes, scale = operands
        is_plain = value(codes).dim() == 2 and is_same(value(scale).shape, value(codes).shape[:1])
        if is_plain and value(x).dtype in HALVES:
            linear = _Linear(x, codes, is_transposed=False, scale=scale)
    return linear


def _require_a_gain(linear: _Linear, settings: Settings) -> None:
    x, codes = value(linear.x), value(linear.codes)
    gpu = require_gpu(x.device, settings)
    if not gpu or settings.force:
        return
    if not is_same(codes.stride(0 if linear.is_transposed else 1), 1):
        raise FasterAsItIs("its weights are not contiguous along K, and ours would copy them")
    most = _MOST_ROWS_ON_HOPPER if gpu.is_measured else FEW_ROWS
    if hint(x.numel()) > most * hint(x.shape[-1]):
        raise FasterAsItIs(f"with over {most} rows, widening the weights first may be as fast")


def _swap(node: fx.Node, linear: _Linear, replacement: Replacement) -> None:
    call, result = replacement.call, value(node)
    columns = replacement.size(linear.codes, int(linear.is_transposed))
    x = linear.x
    if value(x).dim() != 2:
        x = call(aten.reshape.default, x, [-1, replacement.size(x, -1)])
    w = linear.codes if linear.is_transposed else call(aten.permute.default, linear.codes, [1, 0])

    def as_row(vector: Any) -> fx.Node:
        return call(aten.expand.default, call(aten.reshape.default, vector, [1, -1]), [1, columns])

    scale = linear.scale and as_row(call(CONVERT, linear.scale, torch.float32))
    bias, offs = linear.bias and as_row(linear.bias), replacement.one_group()
    operands = x, call(aten.unsqueeze.default, w, 0), offs, None, None, bias, None
    with declining_what_ops_refuse():
        format = _FORMATS[value(w).dtype]
        out = call(RAGGED_MATMUL.overload, *operands, False, None, format, scale)
    report_swap(node, swap_to(out))
    if result.dim() != 2:
        leading = [replacement.size(linear.x, dim) for dim in range(result.dim() - 1)]
        out = call(aten.reshape.default, out, [*leading, columns])
    replacement.finish(out)


def swap_weight_only_linears(graph: fx.Graph, settings: Settings) -> None:
    for node in list(graph.nodes):
        if node.op == "call_function" and (linear := _recognise(node)):
            with optional_replacement(node, settings) as replacement:
                _require_a_gain(linear, settings)
                _swap(node, linear, replacement)
