"""Runs the MX ops on a GPU, with copies of the tensors that the kernels cannot read in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.mx import (
    blackwell_plan,
    grouped_plan,
    problem,
    product_plan,
    rows_plan,
    training_plan,
)
from torchext.runtime import device as devices
from torchext.runtime import verdicts
from torchext.runtime.launch import Plan
from torchext.runtime.running import Tensors, run_op
from torchext.runtime.specs import has_aligned_rows, spec_with_alignment, specs_of


def _copied(tensor: Tensor, width: int = 0) -> Tensor:
    """With its rows `width` apart. PyTorch cannot copy every 8-bit type, but it can copy bytes."""
    source = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    copy = source.new_empty(*tensor.shape[:-1], width or tensor.shape[-1])
    return copy[..., : tensor.shape[-1]].copy_(source).view(tensor.dtype)


def _dense(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0):
        return tensor
    return _copied(tensor)


def _evenly_spaced(tensor: Tensor) -> Tensor:
    is_even = rows_plan.row_stride(spec_with_alignment(tensor)) is not None
    return tensor if is_even else _copied(tensor)


def _aligned(tensor: Tensor, is_transposed: bool = False, multiple: int = 16) -> Tensor:
    """With aligned rows, or those of its transpose."""
    rows = tensor.mT if is_transposed else tensor
    steps = [
        step for size, step in zip(rows.shape[:-1], rows.stride()[:-1], strict=True) if size > 1
    ]
    places = rows.data_ptr(), *(step * rows.element_size() for step in steps)
    if has_aligned_rows(spec_with_alignment(rows)) and not any(n % multiple for n in places):
        return tensor
    copy = _copied(rows, rows.shape[-1] + -rows.shape[-1] % multiple)
    return copy.mT if is_transposed else copy


def _aligned_either_way(w: Tensor) -> Tensor:
    return w if has_aligned_rows(spec_with_alignment(w)) else _aligned(w, w.stride(1) == 1)


def quantize(x: Tensor, offs: Tensor | None, *settings: Any) -> tuple[Tensor, ...]:
    def readable(x: Tensor, offs: Tensor | None) -> Tensors:
        problem.quantize_results(*specs_of([x, offs]), *settings)
        is_transposed = offs is None and rows_plan.has_columns(spec_with_alignment(x))
        return [x if is_transposed else _evenly_spaced(x), offs]

    return tuple(run_op("mx_quantize", [x, offs], settings, rows_plan.quantize, readable))


def dequantize(data: Tensor, scale: Tensor, *settings: Any) -> Tensor:
    def readable(data: Tensor, scale: Tensor) -> Tensors:
        problem.dequantize_result(*specs_of([data, scale]), *settings)
        return [_evenly_spaced(data), _dense(scale)]

    return run_op("mx_dequantize", [data, scale], settings, rows_plan.dequantize, readable)[0]


def swizzle(scale: Tensor, offs: Tensor | None) -> Tensor:
    def readable(scale: Tensor, offs: Tensor | None) -> Tensors:
        problem.swizzle_result(*specs_of([scale, offs]))
        return [_dense(scale), offs]

    return run_op("swizzle_scales", [scale, offs], (), rows_plan.swizzle, readable)[0]


def round_columns(x: Tensor, offs: Tensor) -> Tensor:
    def readable(x: Tensor, offs: Tensor) -> Tensors:
        problem.round_result(*specs_of([x, offs]))
        return [_aligned(x), offs]

    return run_op("mx_round_columns", [x, offs], (), rows_plan.round_columns, readable)[0]


def _plan_ragged(gpu: devices.Gpu, *call: Any) -> Plan:
    ragged = problem.Ragged(*call)
    return verdicts.safe_plan(
        "mx", gpu, ragged.x.device, lambda gpu: product_plan.plan(gpu, ragged)
    )


def ragged_matmul(
    tensors: Tensors, out_dtype: torch.dtype | None, fast: bool, swiglu: Sequence[float] | None
) -> Tensor:
    settings = out_dtype, fast, None if swiglu is None else tuple(swiglu)

    def checked() -> torch.dtype:
        return problem.ragged_result(problem.Ragged(*specs_of(tensors), *settings)).dtype  # type: ignore[call-arg]

    def readable(
        x: Tensor, w: Tensor, offs: Tensor, x_scale: Any, w_scale: Any, bias: Any
    ) -> Tensors:
        checked()
        gpu = devices.capable_gpu("ragged_matmul", x.device)
        multiple = blackwell_plan.weight_alignment(gpu, problem.Ragged(*specs_of(tensors)))
        w = _aligned_either_way(w) if w_scale is None else _aligned(w, True, multiple)
        return [_aligned(x), w, offs, _dense(x_scale), _dense(w_scale), bias]

    x, w, offs, *_, bias = tensors
    if x.shape[-1:] == (0,):  # TMA has no empty tensors
        dtype, zeros = checked(), x.new_zeros(8, dtype=torch.bfloat16)
        operands = zeros.expand(len(x), 8), zeros.expand(len(w), w.shape[2], 8).mT
        return ragged_matmul([*operands, offs, None, None, bias], dtype, False, swiglu)
    return run_op("ragged_matmul", tensors, settings, _plan_ragged, readable)[0]


def ragged_outer(a: Tensor, b: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
    """For a checked call with 16-bit operands."""

    def readable(a: Tensor, b: Tensor, offs: Tensor) -> Tensors:
        return [_aligned(a, is_transposed=True), _aligned(b), offs]

    if not len(b):
        return a.new_zeros(len(offs), len(a), b.shape[1], dtype=dtype)
    return run_op("ragged_outer", [a, b, offs], (dtype,), grouped_plan.outer, readable)[0]


def folded_product(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """For a call that `training_plan.pays` for."""

    def readable(a: Tensor, b: Tensor, offs: Tensor) -> Tensors:
        problem.quantized_result(*specs_of([a, b, offs]))
        if b.dim() == 2:
            return [_aligned(a, is_transposed=True), _aligned(b), offs]
        return [_aligned(a), _aligned_either_way(b), offs]

    return run_op("mx_quantized_product", [a, b, offs], (), training_plan.plan, readable)[0]
