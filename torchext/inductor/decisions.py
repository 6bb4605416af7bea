"""What every family of patterns does to decline a node, and to report its choice."""

import logging
from typing import Any

import torch
from torch import fx

from torchext.attention.mods.tracing import source_line
from torchext.inductor.settings import Settings
from torchext.runtime import device as devices

log = logging.getLogger("torchext")


class Declined(Exception):
    """Why a node is left as it is."""


def require_gpu(device: torch.device, settings: Settings) -> devices.Gpu | None:
    """None stands for a CPU, where the op's definition will run."""
    gpu = devices.gpu_of(device)
    if gpu is None and (device.type != "cpu" or not settings.force):
        raise Declined(f"the tensors are on {device}, and the kernels need a GPU")
    if gpu and gpu.limitation:
        raise Declined(gpu.limitation)
    return gpu


def hint(size: Any) -> int:
    """The size in the example, without a guard: this only decides speed."""
    return size if isinstance(size, int) else size.node.hint or 2**20


def _describe(node: fx.Node) -> str:
    return f"{getattr(node.target, '__name__', node.name)} ({source_line(node)})"


def report_swap(node: fx.Node, op: str) -> None:
    log.info("swapped %s for %s", _describe(node), op)


def report_refusal(node: fx.Node, reason: Declined, settings: Settings) -> None:
    if settings.strict:
        raise RuntimeError(f"ext.strict: declined {_describe(node)}: {reason}") from None
    log.info("declined %s: %s", _describe(node), reason)
