"""Swaps `_scaled_mm` and `_scaled_grouped_mm` with scales in fp32 for `ext::fp8_grouped_mm`."""

from typing import Any

import torch
from torch import fx

from torchext.gemm.fp8 import has_fp8_kernel
from torchext.gemm.fp8_args import Fp8GemmArgs
from torchext.gemm.op import FP8_GROUPED_MM
from torchext.inductor.aten_graph import (
    CONVERT,
    Replacement,
    aten,
    is_scaled_gemm,
    named_arguments,
    optional_replacement,
    swap_to,
    value,
)
from torchext.inductor.decisions import (
    Declined,
    FasterAsItIs,
    declining_what_ops_refuse,
    report_swap,
    require_gpu,
)
from torchext.inductor.dynamo_graph import hinted
from torchext.inductor.settings import Settings
from torchext.quant.scaled import CHUNK
from torchext.runtime.device import Gpu
from torchext.runtime.sizes import ceil_div

# PyTorch's ScalingTypes for a and b: by tensor, by row, and 1 x 128 with 128 x 128.
_BY_TENSOR, _BY_ROW, _BY_BLOCK = (0, 0), (1, 1), (4, 5)
_FIRST_WITH_FP8 = (8, 9)


def _check_options(arguments: dict[str, Any]) -> None:
    recipes = arguments.get("recipe_a", 0), arguments.get("recipe_b", 0)
    if recipes not in (_BY_TENSOR, _BY_ROW, _BY_BLOCK):
        raise Declined("its scales are not by tensor, by row, or by 1 x 128 and 128 x 128")
    for name in ("scale_result", "contraction_dim", "swizzle_a", "swizzle_b"):
        if arguments.get(name):
            raise Declined(f"it has a {name}")
    ranks = value(arguments["self"]).dim(), value(arguments["mat2"]).dim()
    is_grouped = arguments.get("offs") is not None
    if ranks != (2, 3 if is_grouped else 2) or (is_grouped and arguments.get("bias")):
        raise Declined("with scales in fp32, only a matrix by a matrix or by a stack has a kernel")


def _as_grouped(arguments: dict[str, Any], replacement: Replacement) -> list[Any]:
    """Returns the op's operands, offsets and scales."""
    a, b, offs, *scales = map(arguments.get, ("self", "mat2", "offs", "scale_a", "scale_b"))
    call = replacement.call
    a_scale, b_scale = (
        each if value(each).dim() == 2 else call(aten.reshape.default, each, shape)
        for each, shape in zip(scales, ([-1, 1], [1, -1]), strict=True)
    )
    if offs is not None:
        return [a, b, offs, a_scale, call(aten.unsqueeze.default, b_scale, 1)]
    if arguments.get("recipe_b") == _BY_BLOCK[1]:  # which pads its blocks along K
        b_scale = call(aten.slice.Tensor, b_scale, 0, 0, ceil_div(int(value(a).shape[1]), CHUNK))
    b, b_scale = (call(aten.unsqueeze.default, each, 0) for each in (b, b_scale))
    return [a, b, replacement.one_group(), a_scale, b_scale]


def _require_a_gain(gpu: Gpu, swapped: fx.Node, is_grouped: bool) -> None:
    args = Fp8GemmArgs(*map(value, swapped.args)).map_tensors(hinted)
    is_faster = is_grouped and gpu.is_measured and has_fp8_kernel(gpu, args)
    if not is_faster and gpu.capability >= _FIRST_WITH_FP8:
        raise FasterAsItIs("PyTorch has an FP8 kernel for it, and ours is not known to be faster")


def _swap(node: fx.Node, replacement: Replacement, settings: Settings) -> None:
    arguments, call, dtype = named_arguments(node), replacement.call, value(node).dtype
    _check_options(arguments)
    gpu, bias = require_gpu(value(node).device, settings), arguments.get("bias")
    operands = _as_grouped(arguments, replacement)
    with declining_what_ops_refuse():
        widens = bias is not None and dtype.itemsize == 2
        out = call(FP8_GROUPED_MM.overload, *operands, torch.float32 if widens else dtype)
    if gpu and not settings.force:
        _require_a_gain(gpu, out, is_grouped=arguments.get("offs") is not None)
    report_swap(node, swap_to(out))
    if bias is not None:
        row = call(aten.reshape.default, bias, [-1])
        out = call(CONVERT, call(aten.add.Tensor, out, row), dtype)
    replacement.finish(out)


def swap_fp8_gemms(graph: fx.Graph, settings: Settings) -> None:
    for node in [each for each in graph.nodes if is_scaled_gemm(each, torch.float32)]:
        with optional_replacement(node, settings) as replacement:
            _swap(node, replacement, settings)
