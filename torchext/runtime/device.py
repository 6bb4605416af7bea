"""The facts about a GPU that choosing a kernel depends on."""

import functools
import os
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int = 227 * 1024  # that one block may have
    portable: bool = False  # use the sm80 kernels even if it has its own

    @property
    def architecture(self) -> str | None:
        """The folder of csrc/ whose kernels it runs."""
        if self.capability == (9, 0) and not self.portable:
            return "sm90"
        return "sm80" if self.capability >= (8, 0) else None

    @property
    def limitation(self) -> str | None:
        """Why it can run none of the kernels, or None."""
        major, minor = self.capability
        reason = f"the kernels need sm_80 or later, and {self.name} is sm_{major}{minor}"
        return None if self.architecture else reason

    @property
    def target(self) -> str:
        major, minor = self.capability
        return f"sm_{major}{minor}{'a' * (self.architecture == 'sm90')}"


@functools.cache
def describe(index: int) -> Gpu:
    found = torch.cuda.get_device_properties(index)
    chosen = os.environ.get("TORCHEXT_ARCH", "")
    facts = (
        (found.major, found.minor),
        found.multi_processor_count,
        found.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )
    gpu = Gpu(found.name, *facts, portable=chosen == "sm80")
    if chosen not in ("", gpu.architecture):
        raise ValueError(
            f"TORCHEXT_ARCH is {chosen!r}; it must be unset, or name kernels that {gpu.name} "
            f"can run: sm80, or sm90 on Hopper"
        )
    return gpu


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU that runs kernels for tensors on `device`. The simulator makes the CPU one."""
    return describe(device.index) if device.type == "cuda" else None


def capable_gpu(op: str, device: torch.device) -> Gpu:
    gpu = gpu_of(device)
    assert gpu
    if gpu.limitation:
        raise NotImplementedError(f"ext::{op}: {gpu.limitation}")
    return gpu
