"""Runs the integer ops on a GPU. A repeated call only allocates its results and launches."""

import torch
from torch import Tensor

from torchext.integer import product_plan, quantize_plan
from torchext.integer.problem import Product
from torchext.runtime import device as devices
from torchext.runtime import driver, verdicts
from torchext.runtime.specs import specs_of


def multiply(op: str, out_dtype: torch.dtype | None, tensors: list[Tensor | None]) -> Tensor:
    """The tensors are in the order of Product."""
    signature, addresses = driver.signature(tensors)
    key = signature, op, out_dtype
    ready = driver.prepared.get(key)
    if ready is None:
        product = Product(op, out_dtype, *specs_of(tensors, with_alignment=True))
        device = product.a.device
        gpu = devices.capable_gpu(op, device)
        plan = verdicts.safe_plan(
            "integer", gpu, device, lambda gpu: product_plan.plan(gpu, product)
        )
        ready = driver.remember(key, plan, device.index)
    return driver.run(ready, addresses, (), ())[0]


def quantize(x: Tensor, scale: Tensor | None) -> tuple[Tensor, ...]:
    signature, addresses = driver.signature([x, scale])
    key = signature, "i8_quantize"
    ready = driver.prepared.get(key)
    if ready is None:
        gpu = devices.capable_gpu("i8_quantize", x.device)
        plan = quantize_plan.plan(gpu, *specs_of([x, scale], with_alignment=True))
        ready = driver.remember(key, plan, x.device.index)
    return tuple(driver.run(ready, addresses, (), ()))
