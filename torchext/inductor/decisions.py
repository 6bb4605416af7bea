"""What every family of patterns does to decline a node, and to report its choice."""

import logging
from collections.abc import Container

import torch
from torch import fx

from torchext.attention.mods.tracing import source_line
from torchext.inductor.settings import Settings
from torchext.runtime import device as devices

log = logging.getLogger("torchext")
EVERY_GPU = range(100)


class Declined(Exception):
    """Why a node is left as it is."""


class FasterAsItIs(Declined):
    """Nothing is lost, so `ext.strict` does not raise."""


def require_gpu(
    device: torch.device, settings: Settings, rivals: Container[int] = ()
) -> devices.Gpu | None:
    """None stands for a CPU, where the op's definition will run.

    `rivals` holds the major capabilities for which PyTorch has a fused kernel of its own.
    """
    gpu = devices.gpu_of(device)
    if gpu is None and (device.type != "cpu" or not settings.force):
        raise Declined(f"the tensors are on {device}, and the kernels need a GPU")
    if gpu and gpu.limitation:
        raise Declined(gpu.limitation)
    if gpu and gpu.capability[0] in rivals and not (gpu.is_measured or settings.force):
        raise FasterAsItIs(f"PyTorch has a kernel for it, and ours was never timed on {gpu.name}")
    return gpu


def _describe(node: fx.Node) -> str:
    return f"{getattr(node.target, '__name__', node.name)} ({source_line(node)})"


def report_swap(node: fx.Node, op: str) -> None:
    log.info("swapped %s for %s", _describe(node), op)


def report_refusal(node: fx.Node, reason: Declined, settings: Settings) -> None:
    if settings.strict and not isinstance(reason, FasterAsItIs):
        raise RuntimeError(f"ext.strict: declined {_describe(node)}: {reason}") from None
    log.info("declined %s: %s", _describe(node), reason)
