"""Registers the MX ops, and the ragged products."""

from typing import Any

import torch
from torch import Tensor

from torchext.mx import cuda, gradients, layout, problem, reference, training_plan
from torchext.mx.formats import BLOCK, FORMATS
from torchext.runtime import device as devices
from torchext.runtime.dispatch import (
    PLAIN_CUDA_KEYSETS,
    below_autograd,
    defaults_of,
    define,
    has_kernels,
    is_differentiated,
    register,
)
from torchext.runtime.specs import Spec, empty_like, specs_of

define(
    'mx_quantize(Tensor x, str format, str rounding="rceil", bool swizzle=False, '
    "Tensor? offs=None) -> (Tensor data, Tensor scale)",
    "mx_dequantize(Tensor data, Tensor scale, ScalarType dtype, bool swizzled=False) -> Tensor",
    "swizzle_scales(Tensor scale, Tensor? offs=None) -> Tensor",
    "mx_round_columns(Tensor x, Tensor offs) -> Tensor",
    "ragged_matmul(Tensor x, Tensor w, Tensor offs, Tensor? x_scale=None, Tensor? w_scale=None, "
    "Tensor? bias=None, ScalarType? out_dtype=None, bool fast=False, float[]? swiglu=None) "
    "-> Tensor",
    "ragged_outer(Tensor a, Tensor b, Tensor offs, Tensor? a_scale=None, Tensor? b_scale=None, "
    "ScalarType? out_dtype=None) -> Tensor",
    "mx_quantized_product(Tensor a, Tensor b, Tensor offs, bool fast=False) -> Tensor",
)
mx_quantize = torch.ops.ext.mx_quantize.default
mx_dequantize = torch.ops.ext.mx_dequantize.default
swizzle_scales = torch.ops.ext.swizzle_scales.default
mx_round_columns = torch.ops.ext.mx_round_columns.default
ragged_matmul = torch.ops.ext.ragged_matmul.default
ragged_outer = torch.ops.ext.ragged_outer.default
mx_quantized_product = torch.ops.ext.mx_quantized_product.default
_RAGGED_DEFAULTS, _OUTER_DEFAULTS = map(defaults_of, (ragged_matmul, ragged_outer))


def _fake_quantize(
    x: Tensor,
    format: str,
    rounding: str = "rceil",
    swizzle: bool = False,
    offs: Tensor | None = None,
) -> tuple[Tensor, ...]:
    x_spec, offs_spec = specs_of([x, offs])
    results = problem.quantize_results(x_spec, offs_spec, format, rounding, swizzle)
    return tuple(map(empty_like, results))


def _quantize(
    x: Tensor,
    format: str,
    rounding: str = "rceil",
    swizzle: bool = False,
    offs: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if has_kernels(x):
        return cuda.quantize(x, offs, format, rounding, swizzle)
    _fake_quantize(x, format, rounding, swizzle, offs)
    x = x if offs is None else reference.without_tail(x, offs)
    data, scale = reference.quantize(x, FORMATS[format], rounding)
    return data, reference.swizzle(scale, offs) if swizzle else scale


def _fake_dequantize(
    data: Tensor, scale: Tensor, dtype: torch.dtype, swizzled: bool = False
) -> Tensor:
    data_spec, scale_spec = specs_of([data, scale])
    return empty_like(problem.dequantize_result(data_spec, scale_spec, dtype, swizzled))


def _dequantize(data: Tensor, scale: Tensor, dtype: torch.dtype, swizzled: bool = False) -> Tensor:
    if has_kernels(data):
        return cuda.dequantize(data, scale, dtype, swizzled)
    out = _fake_dequantize(data, scale, dtype, swizzled)
    plain = reference.unswizzled(scale, data) if swizzled else scale
    return out.copy_(reference.exact_values(data.detach(), plain.detach()))


def _fake_swizzle(scale: Tensor, offs: Tensor | None = None) -> Tensor:
    return empty_like(problem.swizzle_result(*specs_of([scale, offs])))


def _swizzle(scale: Tensor, offs: Tensor | None = None) -> Tensor:
    if has_kernels(scale):
        return cuda.swizzle(scale, offs)
    _fake_swizzle(scale, offs)
    return reference.swizzle(scale, offs)


def _fake_round(x: Tensor, offs: Tensor) -> Tensor:
    return empty_like(problem.round_result(*specs_of([x, offs])))


def _round(x: Tensor, offs: Tensor) -> Tensor:
    if has_kernels(x):
        return cuda.round_columns(x, offs)
    _fake_round(x, offs)
    return reference.round_columns(x, offs)


def _fake_ragged(*args: Any) -> Tensor:
    args += _RAGGED_DEFAULTS[len(args) :]
    return empty_like(problem.ragged_result(problem.Ragged(*specs_of(args[:6]), *args[6:])))


def _ragged(*args: Any) -> Tensor:
    *tensors, out_dtype, fast, swiglu = args + _RAGGED_DEFAULTS[len(args) :]
    if has_kernels(args[0]):
        return cuda.ragged_matmul(tensors, out_dtype, fast, swiglu)
    return reference.ragged_matmul(tensors, _fake_ragged(*args).dtype, swiglu)


def _ragged_autograd(keyset: torch.DispatchKeySet, *args: Any) -> Tensor:
    if is_differentiated(args):
        *tensors, _, fast, swiglu = args = args + _RAGGED_DEFAULTS[len(args) :]
        if swiglu is None:
            return gradients.RaggedMatmul.apply(keyset, *args)
        dtype = problem.ragged_result(problem.Ragged(*specs_of(tensors), *args[6:])).dtype
        return reference.swiglu(ragged_matmul(*tensors, torch.float32, fast), *swiglu).to(dtype)
    if keyset.raw_repr() in PLAIN_CUDA_KEYSETS:
        return _ragged(*args)
    return below_autograd(ragged_matmul, keyset, args)


def _checked_outer(args: tuple[Any, ...]) -> Spec:
    *tensors, out_dtype = args + _OUTER_DEFAULTS[len(args) :]
    return problem.outer_result(*specs_of(tensors), out_dtype)  # type: ignore[call-arg]


def _fake_outer(*args: Any) -> Tensor:
    return empty_like(_checked_outer(args))


def _widened_by_groups(data: Tensor, scale: Tensor, offs: Tensor) -> Tensor:
    blocks = problem.elements(data.shape[1], data.dtype) // BLOCK
    plain = layout.gathered(scale, layout.ragged_depth_places(offs, len(data), blocks))
    return mx_dequantize(data, plain, torch.bfloat16)


def _outer(*args: Any) -> Tensor:
    dtype = _checked_outer(args).dtype
    a, b, offs, a_scale, b_scale, _ = args + _OUTER_DEFAULTS[len(args) :]
    a = a if a_scale is None else _widened_by_groups(a, a_scale, offs)
    b = b if b_scale is None else _widened_by_groups(b.T, b_scale, offs).T
    return (cuda if has_kernels(a) else reference).ragged_outer(a, b, offs, dtype)


def _outer_autograd(keyset: torch.DispatchKeySet, *args: Any) -> Tensor:
    if is_differentiated(args):
        return gradients.RaggedOuter.apply(keyset, *args)
    return below_autograd(ragged_outer, keyset, args)


def _fake_quantized(a: Tensor, b: Tensor, offs: Tensor, fast: bool = False) -> Tensor:
    return empty_like(problem.quantized_result(*specs_of([a, b, offs])))


def _quantized(a: Tensor, b: Tensor, offs: Tensor, fast: bool = False) -> Tensor:
    if fast and training_plan.pays(devices.gpu_of(a.device), a, b, offs):
        return cuda.folded_product(a, b, offs)
    dtype = problem.quantized_result(*specs_of([a, b, offs])).dtype
    a, b = a.detach(), b.detach()
    if b.dim() == 2:
        return _outer(_round(a.T, offs).T, _round(b, offs), offs, None, None, dtype)
    x, x_scale = _quantize(a, "mxfp8", "rceil", True, offs)
    w, w_scale = _quantize(b.mT, "mxfp8", "rceil", True)
    return _ragged(x, w.mT, offs, x_scale, w_scale, None, dtype, fast)


register("mx_quantize", _quantize, _fake_quantize)
register("mx_dequantize", _dequantize, _fake_dequantize)
register("swizzle_scales", _swizzle, _fake_swizzle)
register("mx_round_columns", _round, _fake_round)
register("ragged_matmul", _ragged, _fake_ragged, _ragged_autograd)
register("ragged_outer", _outer, _fake_outer, _outer_autograd)
register("mx_quantized_product", _quantized, _fake_quantized)
