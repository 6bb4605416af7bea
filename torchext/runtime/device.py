"""The facts about a GPU that choosing a kernel depends on."""

import functools
import os
from dataclasses import dataclass

import torch

BLACKWELLS = ((10, 0), (10, 3))


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int = 227 * 1024  # that one block may have
    portable: bool = False  # use the sm80 kernels even if it has its own

    @property
    def architecture(self) -> str | None:
        """The folder of csrc/ that has a kernel for each of its calls."""
        if self.capability == (9, 0) and not self.portable:
            return "sm90"
        return "sm80" if self.capability >= (8, 0) else None

    @property
    def has_tensor_memory(self) -> bool:
        """Whether it takes the kernels of csrc/sm100/, where there is one for a call."""
        return self.capability in BLACKWELLS and not self.portable

    @property
    def is_measured(self) -> bool:
        """Whether the kernels' speed is known on its generation."""
        return self.capability == (9, 0)

    @property
    def limitation(self) -> str | None:
        """Why it can run none of the kernels, or None."""
        major, minor = self.capability
        reason = f"the kernels need sm_80 or later, and {self.name} is sm_{major}{minor}"
        return None if self.architecture else reason

    @property
    def target(self) -> str:
        major, minor = self.capability
        return f"sm_{major}{minor}{'a' * (self.architecture == 'sm90' or self.has_tensor_memory)}"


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
    if chosen not in ("", "sm100" if gpu.has_tensor_memory else gpu.architecture):
        raise ValueError(
            f"TORCHEXT_ARCH is {chosen!r}; it must be unset, or name kernels that {gpu.name} "
            f"can run: sm80, sm90 on Hopper, or sm100 on sm_100 and sm_103"
        )
    return gpu


def with_index(device: torch.device) -> torch.device:
    is_current = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_current else device


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU that runs kernels for tensors on `device`. The simulator makes the CPU one."""
    return describe(device.index) if device.type == "cuda" else None


def capable_gpu(op: str, device: torch.device) -> Gpu:
    gpu = gpu_of(device)
    assert gpu
    if gpu.limitation:
        raise NotImplementedError(f"ext::{op}: {gpu.limitation}")
    return gpu
