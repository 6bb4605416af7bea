"""The facts about a GPU that choosing a kernel depends on."""

import functools
import os
from dataclasses import dataclass, replace

import torch

from torchext.runtime import _launcher, compiler

_OWN_KERNELS = {(9, 0): "sm90", (10, 0): "sm100", (10, 3): "sm103"}
GENERATIONS = ("sm80", *_OWN_KERNELS.values())
HOPPER, BLACKWELL = ("sm90",), ("sm100", "sm103")
NOT_HOPPER = ("sm80", *BLACKWELL)
OLDEST_DRIVER, OLDEST_NVRTC = (12, 4), (12, 6)
_FIRST_NVRTC = {
    (10, 0): (12, 8),
    (12, 0): (12, 8),
    (10, 3): (12, 9),
    (12, 1): (12, 9),
    (11, 0): (13, 0),
}


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    sms: int
    shared_bytes: int = 227 * 1024  # that one CTA may have
    forces_sm80: bool = False  # it takes the sm80 kernels even if it has its own
    obstacle: str | None = None  # why this installation cannot run kernels on it
    driver: tuple[int, int] | None = None  # the newest CUDA that it serves

    @functools.cached_property
    def generation(self) -> str | None:
        """Which of GENERATIONS' kernels it runs. "sm80" serves any GPU without its own."""
        if self.obstacle or self.capability < (8, 0):
            return None
        return "sm80" if self.forces_sm80 else _OWN_KERNELS.get(self.capability, "sm80")

    @property
    def is_measured(self) -> bool:
        """Whether the kernels' speed is known on its generation."""
        return self.capability == (9, 0) and not self.obstacle

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= (9, 0)

    def shared_bytes_for_each(self, ctas_per_sm: int) -> int:
        """Returns what each of so many CTAs may have. The system takes 1 KB of each one's share."""
        return (self.shared_bytes + 1024) // ctas_per_sm - 1024

    @functools.cached_property
    def limitation(self) -> str | None:
        """Why it can run none of the kernels, or None."""
        major, minor = self.capability
        reason = f"the kernels need sm_80 or later, and {self.name} is sm_{major}{minor}"
        return None if self.generation else self.obstacle or reason

    @property
    def target(self) -> str:
        major, minor = self.capability
        return f"sm_{major}{minor}" if self.generation in (None, "sm80") else f"sm_{major}{minor}a"


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def oldest_nvrtc(capability: tuple[int, int]) -> tuple[int, int]:
    return _FIRST_NVRTC.get(capability, OLDEST_NVRTC)


def driver_version() -> tuple[int, int]:
    """Returns the newest CUDA that the driver serves."""
    version = _launcher.driver_version()
    return version // 1000, version % 1000 // 10


def _obstacle(name: str, capability: tuple[int, int], driver: tuple[int, int]) -> str | None:
    try:
        nvrtc, known = compiler.compiler_version(), compiler.known_architectures()
    except (ImportError, RuntimeError) as error:
        return f"NVRTC cannot be loaded ({error})"
    needed = oldest_nvrtc(capability)
    if nvrtc < needed or 10 * capability[0] + capability[1] not in known:
        wanted = f"NVRTC {_dotted(needed)} or later" if nvrtc < needed else "another NVRTC"
        return (
            f"{name} needs {wanted}, and this is {_dotted(nvrtc)}; install a PyTorch that is built "
            "for a newer CUDA"
        )
    # The driver also has to load what this NVRTC makes.
    if driver < (needed := max(OLDEST_DRIVER, (nvrtc[0], 0))):
        return (
            f"the kernels need a driver for CUDA {_dotted(needed)} or later, and this one is for "
            f"{_dotted(driver)}; update it"
        )
    return None


@functools.cache
def describe(index: int) -> Gpu:
    found = torch.cuda.get_device_properties(index)
    capability = found.major, found.minor
    gpu = Gpu(found.name, capability, found.multi_processor_count)
    if torch.version.hip:
        return replace(gpu, obstacle=f"the kernels need CUDA, and {found.name} runs on ROCm")
    driver = driver_version()
    if gpu.generation and (obstacle := _obstacle(found.name, capability, driver)):
        return replace(gpu, obstacle=obstacle)
    chosen = os.environ.get("TORCHEXT_ARCH", "")
    shared_bytes = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    gpu = replace(gpu, shared_bytes=shared_bytes, forces_sm80=chosen == "sm80", driver=driver)
    if chosen not in ("", "sm100" if gpu.generation in BLACKWELL else gpu.generation):
        raise ValueError(
            f"TORCHEXT_ARCH is {chosen!r}; it must be unset, or name kernels that {gpu.name} "
            f"can run: sm80, sm90 on Hopper, or sm100 on sm_100 and sm_103"
        )
    return gpu


def with_index(device: torch.device) -> torch.device:
    is_current = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_current else device


def gpu_of(device: torch.device) -> Gpu | None:
    """Returns the GPU behind `device`, or None. The simulator makes the CPU one."""
    return describe(device.index) if device.type == "cuda" else None


def capable_gpu(op: str, device: torch.device) -> Gpu:
    gpu = gpu_of(device)
    assert gpu
    if gpu.limitation:
        raise NotImplementedError(f"ext::{op}: {gpu.limitation}")
    return gpu
