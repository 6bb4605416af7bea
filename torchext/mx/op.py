"""Registers the MX ops, and the ragged products."""

from typing import Any

import torch
from torch import Tensor

from torchext.mx import cuda, gradients, layout, problem, reference
from torchext.mx.formats import BLOCK, FORMATS
from torchext.runtime import device as devices
from torchext.runtime.dispatch import (
    PLAIN_CUDA_KEYSETS,
    below_autograd,
    is_differentiated,
    register,
)
from torchext.runtime.specs import empty_like, specs_of

_library = torch.library.Library("ext", "FRAGMENT")
for _schema in (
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
):
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
mx_quantize = torch.ops.ext.mx_quantize.default
mx_dequantize = torch.ops.ext.mx_dequantize.default
swizzle_scales = torch.ops.ext.swizzle_scales.default
mx_round_columns = torch.ops.ext.mx_round_columns.default
ragged_matmul = torch.ops.ext.ragged_matmul.default
ragged_outer = torch.ops.ext.ragged_outer.default


def _has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda or devices.gpu_of(tensor.device) is not None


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
    if _has_kernels(x):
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
    if _has_kernels(data):
        return cuda.dequantize(data, scale, dtype, swizzled)
    out = _fake_dequantize(data, scale, dtype, swizzled)
    plain = reference.unswizzled(scale, data) if swizzled else scale
    return out.copy_(reference.exact_values(data.detach(), plain.detach()))


def _fake_swizzle(scale: Tensor, offs: Tensor | None = None) -> Tensor:
    return empty_like(problem.swizzle_result(*specs_of([scale, offs])))


def _swizzle(scale: Tensor, offs: Tensor | None = None) -> Tensor:
    if _has_kernels(scale):
        return cuda.swizzle(scale, offs)
    _fake_swizzle(scale, offs)
    return reference.swizzle(scale, offs)


def _fake_round(x: Tensor, offs: Tensor) -> Tensor:
    return empty_like(problem.round_result(*specs_of([x, offs])))


def _round(x: Tensor, offs: Tensor) -> Tensor:
    if _has_kernels(x):
        return cuda.round_columns(x, offs)
    _fake_round(x, offs)
    return reference.round_columns(x, offs)


# The dispatcher leaves out defaults at the end.
_RAGGED_DEFAULTS = (*[None] * 7, False, None)


def _fake_ragged(*args: Any) -> Tensor:
    args += _RAGGED_DEFAULTS[len(args) :]
    return empty_like(problem.ragged_result(problem.Ragged(*specs_of(args[:6]), *args[6:])))


def _ragged(*args: Any) -> Tensor:
    *tensors, out_dtype, fast, swiglu = args + _RAGGED_DEFAULTS[len(args) :]
    if _has_kernels(args[0]):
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


def _fake_outer(*args: Any) -> Tensor:
    *tensors, out_dtype = args + (None,) * (6 - len(args))
    return empty_like(problem.outer_result(*specs_of(tensors), out_dtype))  # type: ignore[call-arg]


def _widened_by_groups(data: Tensor, scale: Tensor, offs: Tensor) -> Tensor:
    blocks = problem.elements(data.shape[1], data.dtype) // BLOCK
    plain = layout.gathered(scale, layout.ragged_depth_places(offs, len(data), blocks))
    return mx_dequantize(data, plain, torch.bfloat16)


def _outer(*args: Any) -> Tensor:
    *tensors, out_dtype = args + (None,) * (6 - len(args))
    dtype = problem.outer_result(*specs_of(tensors), out_dtype).dtype  # type: ignore[call-arg]
    a, b, offs, a_scale, b_scale = tensors
    a = a if a_scale is None else _widened_by_groups(a, a_scale, offs)
    b = b if b_scale is None else _widened_by_groups(b.T, b_scale, offs).T
    return (cuda if _has_kernels(a) else reference).ragged_outer(a, b, offs, dtype)


def _outer_autograd(keyset: torch.DispatchKeySet, *args: Any) -> Tensor:
    if is_differentiated(args):
        return gradients.RaggedOuter.apply(keyset, *args)
    return below_autograd(ragged_outer, keyset, args)


register(_library, "mx_quantize", _quantize, _fake_quantize)
register(_library, "mx_dequantize", _dequantize, _fake_dequantize)
register(_library, "swizzle_scales", _swizzle, _fake_swizzle)
register(_library, "mx_round_columns", _round, _fake_round)
register(_library, "ragged_matmul", _ragged, _fake_ragged, _ragged_autograd)
register(_library, "ragged_outer", _outer, _fake_outer, _outer_autograd)
