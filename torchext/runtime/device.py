"""The facts about a GPU that choosing a kernel depends on."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int


@functools.cache
def describe(index: int) -> Gpu:
    found = torch.cuda.get_device_properties(index)
    return Gpu(found.name, (found.major, found.minor), found.multi_processor_count)


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU that runs kernels for tensors on `device`. The simulator makes the CPU one."""
    return describe(device.index) if device.type == "cuda" else None
