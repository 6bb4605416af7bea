"""Keeps what `python -m torchext tune` found on a GPU, in the kernel cache."""

import hashlib
import json

import torch

from torchext.runtime import cache, compiler
from torchext.runtime.device import Gpu

_FORMAT_VERSION = 1
NOT_COMPARED = 0.0  # a side failed, or their results differed

# By workload: the least of PyTorch's time over ours, among the shapes that were tried.
Speedups = dict[str, float]


def _key(gpu: Gpu) -> str:
    """A change to either side makes the outcome unknown again."""
    facts = _FORMAT_VERSION, gpu, torch.__version__, compiler.headers(), compiler.compiler_version()
    return f"tuning-{hashlib.sha256(repr(facts).encode()).hexdigest()}"


def read(gpu: Gpu) -> Speedups:
    return {} if gpu.limitation else json.loads(cache.read(_key(gpu)) or b"{}")


def write(gpu: Gpu, speedups: Speedups) -> None:
    cache.write(_key(gpu), json.dumps(speedups).encode())


def wins(speedup: float) -> bool:
    return speedup > 1
