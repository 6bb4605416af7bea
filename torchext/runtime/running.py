"""Runs an op on a GPU. A repeated call only allocates its results and launches."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchext.runtime import device as devices
from torchext.runtime import driver
from torchext.runtime.launch import Plan
from torchext.runtime.specs import specs_of

Tensors = list[Any]  # some may be None


def run_op(
    op: str,
    tensors: Tensors,
    settings: tuple[Any, ...],
    plan: Callable[..., Plan],
    readable: Callable[..., Tensors] | None = None,
) -> list[Tensor]:
    """`plan` takes a GPU, the tensors' specs and the settings.

    `readable` takes the tensors, and copies those that the kernels cannot read in place.
    """
    signature, addresses = driver.signature(tensors)
    key = signature, op, settings
    ready = driver.prepared.get(key)
    if ready is None:
        copies = readable(*tensors) if readable else tensors
        if any(copy is not given for copy, given in zip(copies, tensors, strict=True)):
            return run_op(op, copies, settings, plan)
        gpu = devices.capable_gpu(op, tensors[0].device)
        planned = plan(gpu, *specs_of(tensors, with_alignment=True), *settings)
        ready = driver.remember(key, planned, tensors[0].device.index)
    return driver.run(ready, addresses, (), ())
