"""Runs the integer ops on a GPU."""

from typing import Any

import torch
from torch import Tensor

from torchext.integer import product_plan, quantize_plan
from torchext.integer.problem import Product
from torchext.runtime import verdicts
from torchext.runtime.device import Gpu
from torchext.runtime.launch import Plan
from torchext.runtime.running import run_op


def _product_plan(gpu: Gpu, *specs_and_settings: Any) -> Plan:
    *specs, op, out_dtype = specs_and_settings
    product = Product(op, out_dtype, *specs)
    return verdicts.safe_plan(
        "integer", gpu, product.a.device, lambda gpu: product_plan.plan(gpu, product)
    )


def multiply(op: str, out_dtype: torch.dtype | None, tensors: list[Tensor | None]) -> Tensor:
    """The tensors are in the order of Product."""
    return run_op(op, tensors, (op, out_dtype), _product_plan)[0]


def quantize(x: Tensor, scale: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(run_op("i8_quantize", [x, scale], (), quantize_plan.plan))
