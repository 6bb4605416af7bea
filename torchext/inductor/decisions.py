"""What every family of patterns does to decline a node, and to report its choice."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from torchext.attention.mods.tracing import source_line
from torchext.inductor import tuning
from torchext.inductor.settings import Settings
from torchext.runtime import device as devices

log = logging.getLogger("torchext")
_FORCE = 'options={"ext.force": True} swaps it anyway'
_TUNE = "`python -m torchext tune` times both, and what wins is then swapped"


class Declined(Exception):
    """Why a node is left as it is, and what would change that."""

    is_harmless = False  # if so, `ext.strict` does not raise

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy


class FasterAsItIs(Declined):
    is_harmless = True

    def __init__(self, reason: str, remedy: str = _FORCE) -> None:
        super().__init__(reason, remedy)


@contextlib.contextmanager
def declining_what_ops_refuse() -> Iterator[None]:
    """Turns an op's own checks, which name it, into Declined. Any other error passes on."""
    try:
        yield
    except (ValueError, TypeError, NotImplementedError) as error:
        if not str(error).startswith("ext::"):
            raise
        raise Declined(str(error)) from None


class Swap(NamedTuple):
    op: Any
    args: Sequence[Any]  # with fake tensors
    trains: bool = False


class Decision(NamedTuple):
    name: str
    source: str
    outcome: Swap | Declined


listeners: list[list[Decision]] = []


@contextlib.contextmanager
def listening() -> Iterator[list[Decision]]:
    listeners.append([])
    try:
        yield listeners[-1]
    finally:
        listeners.pop()


@contextlib.contextmanager
def unless_abandoned() -> Iterator[None]:
    """Forgets the decisions of a compile that raises, as when Dynamo starts a graph again."""
    counts = [(each, len(each)) for each in listeners]
    try:
        yield
    except BaseException:
        for each, count in counts:
            del each[count:]
        raise


def require_gpu(device: torch.device, settings: Settings) -> devices.Gpu | None:
    """Declines unless the device will do. Returns None for a CPU, where the reference will run."""
    gpu = devices.gpu_of(device)
    if gpu is None and (device.type != "cpu" or not settings.force):
        raise Declined(
            f"the tensors are on {device}, and the kernels need a GPU",
            f"move them to one; on a CPU, {_FORCE}",
        )
    if gpu and gpu.limitation:
        raise Declined(gpu.limitation)
    return gpu


def require_a_win(gpu: devices.Gpu | None, settings: Settings, workload: str | None) -> None:
    """Declines a node that PyTorch has a fused kernel for, unless ours is known to be faster.

    `workload` is None for a node that `tune` has no trial of.
    """
    if not gpu or settings.force:
        return
    speedup = tuning.read(gpu).get(workload or "")
    if speedup is None and not gpu.is_measured:
        reason = f"PyTorch has a kernel for it, and ours was never timed on {gpu.name}"
        raise FasterAsItIs(reason, _TUNE if workload else _FORCE)
    if speedup == tuning.NOT_COMPARED:
        raise FasterAsItIs(f"`tune` could not compare ours with PyTorch's kernel for {workload}")
    if speedup is not None and not tuning.wins(speedup):
        raise FasterAsItIs(
            f"`tune` found ours {speedup:.2f} times as fast as PyTorch's for {workload}"
        )


def _record(node: fx.Node, outcome: Swap | Declined) -> str:
    """Returns the node's description."""
    name = (
        node.target if isinstance(node.target, str) else getattr(node.target, "__name__", node.name)
    )
    decision = Decision(name, source_line(node), outcome)
    for each in listeners:
        each.append(decision)
    return f"{name} ({decision.source})"


def report_swap(node: fx.Node, swap: Swap) -> None:
    log.info("swapped %s for %s", _record(node, swap), swap.op.name())


def report_refusal(node: fx.Node, reason: Declined, settings: Settings) -> None:
    message = f"declined {_record(node, reason)}: {reason}"
    if settings.strict and not reason.is_harmless:
        raise RuntimeError(f"ext.strict: {message}") from None
    log.info("%s", message)


def report_fault(node: fx.Node, error: Exception, settings: Settings) -> None:
    """Reports an error of our own, after which the node is as it was."""
    if settings.strict:
        raise error
    description = _record(
        node, Declined(f"torchext failed on it ({error!r})", "please report this")
    )
    warnings.warn(
        f"torchext failed on {description}, and leaves it to PyTorch: {error!r}. Please report "
        'this, with the traceback that options={"ext.strict": True} gives.',
        stacklevel=1,
    )
