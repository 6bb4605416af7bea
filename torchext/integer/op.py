"""Registers `torch.ops.ext.i8_dot`, `i8_scaled_dot`, `i8_quantize` and `int_dot`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.integer import cuda, reference
from torchext.integer.problem import Product, product_result, quantize_results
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
    "i8_dot(Tensor a, Tensor b, Tensor? acc=None) -> Tensor",
    "i8_scaled_dot(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor? bias=None, "
    "Tensor? a_zero_point=None, ScalarType? out_dtype=None, Tensor? b_sums=None) -> Tensor",
    "i8_quantize(Tensor x, Tensor? scale=None) -> (Tensor q, Tensor scale)",
    "int_dot(Tensor a, Tensor b, Tensor? acc=None, ScalarType? out_dtype=None) -> Tensor",
)
i8_dot = torch.ops.ext.i8_dot.default
i8_scaled_dot = torch.ops.ext.i8_scaled_dot.default
int_dot = torch.ops.ext.int_dot.default
_SCALED_DEFAULTS = defaults_of(i8_scaled_dot)


def _checked(op: str, out_dtype: torch.dtype | None, tensors: Sequence[Tensor | None]) -> Spec:
    return product_result(Product(op, out_dtype, *specs_of(tensors)))


def _dot(
    op: str, a: Tensor, b: Tensor, acc: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    if has_kernels(a):
        return cuda.multiply(op, out_dtype, [a, b, acc])
    return reference.dot(a, b, acc, _checked(op, out_dtype, [a, b, acc]).dtype)


def _fake_dot(
    op: str, a: Tensor, b: Tensor, acc: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    return empty_like(_checked(op, out_dtype, [a, b, acc]))


def _column_sums(b: Tensor) -> Tensor:
    return i8_dot(b.new_ones(1, b.shape[-2]), b)


def _scaled_dot(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    a_zero_point: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    b_sums: Tensor | None = None,
) -> Tensor:
    tensors = [a, b, None, a_scale, b_scale, bias, a_zero_point, b_sums]
    if not has_kernels(a):
        dtype = _checked("i8_scaled_dot", out_dtype, tensors).dtype
        return reference.scaled_dot(a, b, a_scale, b_scale, bias, a_zero_point, b_sums, dtype)
    if a_zero_point is not None and b_sums is None:
        _checked("i8_scaled_dot", out_dtype, tensors)
        tensors[-1] = _column_sums(b)
    return cuda.multiply("i8_scaled_dot", out_dtype, tensors)


def _fake_scaled_dot(*args: Any) -> Tensor:
    a, b, *vectors, out_dtype, b_sums = args + _SCALED_DEFAULTS[len(args) :]
    return empty_like(_checked("i8_scaled_dot", out_dtype, [a, b, None, *vectors, b_sums]))


class _ScaledDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keyset: Any, *args: Any) -> Tensor:
        ctx.save_for_backward(*args[:6], args[7])
        return below_autograd(i8_scaled_dot, keyset, args)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        a, b, a_scale, b_scale, _, a_zero_point, b_sums = saved = ctx.saved_tensors
        wanted, d_out = ctx.needs_input_grad[1:], d_out.float()
        terms = {4: d_out}
        if wanted[2] or wanted[3]:
            one = d_out.new_ones(())
            sums = i8_scaled_dot(a, b, one, one, None, a_zero_point, torch.float32, b_sums)
            terms |= {2: d_out * sums * b_scale, 3: d_out * sums * a_scale}
        return None, *(
            terms[i].sum_to_size(saved[i].shape).to(saved[i].dtype) if is_wanted else None
            for i, is_wanted in enumerate(wanted)
        )


def _scaled_dot_autograd(keyset: torch.DispatchKeySet, *args: Any) -> Tensor:
    if is_differentiated(args):
        return _ScaledDot.apply(keyset, *args, *_SCALED_DEFAULTS[len(args) :])
    if keyset.raw_repr() in PLAIN_CUDA_KEYSETS:
        return _scaled_dot(*args)
    return below_autograd(i8_scaled_dot, keyset, args)


def _fake_quantize(x: Tensor, scale: Tensor | None = None) -> tuple[Tensor, ...]:
    return tuple(map(empty_like, quantize_results(*specs_of([x, scale]))))


def _quantize(x: Tensor, scale: Tensor | None = None) -> tuple[Tensor, ...]:
    if has_kernels(x):
        return cuda.quantize(x, scale)
    quantize_results(*specs_of([x, scale]))
    return reference.quantize(x, scale)


for _name in ("i8_dot", "int_dot"):
    register(_name, functools.partial(_dot, _name), functools.partial(_fake_dot, _name))
register("i8_scaled_dot", _scaled_dot, _fake_scaled_dot, _scaled_dot_autograd)
register("i8_quantize", _quantize, _fake_quantize)
