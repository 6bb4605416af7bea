"""Keeps Blackwell's own kernels from a GPU until they have passed a check there.

The check runs in a child process, so that a crash or a hang costs the user nothing but time.
"""

import dataclasses
import hashlib
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable

import torch

from torchext.runtime import cache, compiler
from torchext.runtime.device import Gpu
from torchext.runtime.launch import Plan

COMMAND = [sys.executable, "-m", "torchext.self_check"]
TIME_LIMIT = 180  # seconds, most of which go to importing PyTorch and to compiling
STARTED, WRONG = "the GPU is ready", 3  # what the child prints first, and one of its exit codes

_lock = threading.Lock()
failures: dict[tuple[str, Gpu], str] = {}  # by family; empty for a pass


def _run_check(family: str, index: int) -> tuple[str, bool]:
    """The failure, and whether the kernels are known to be its cause."""
    # The child has to import what this process did.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
    try:
        child = subprocess.run(
            [*COMMAND, family, str(index)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIME_LIMIT,
            env=environment,
        )
    except subprocess.TimeoutExpired as error:
        return f"it did not end within {TIME_LIMIT} s", STARTED.encode() in (error.stdout or b"")
    except OSError as error:
        return f"it could not start: {error}", False
    if not child.returncode:
        return "", True
    last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    what = (
        "a result was wrong"
        if child.returncode == WRONG
        else f"it crashed with status {child.returncode}"
    )
    return f"{what} ({last_words})" if last_words else what, STARTED.encode() in child.stdout


def _failure(family: str, gpu: Gpu, index: int) -> str:
    facts = family, gpu, compiler.headers(), compiler.compiler_version()
    key = f"verdict-{hashlib.sha256(repr(facts).encode()).hexdigest()}"
    if (stored := cache.read(key)) is not None:
        return stored.decode()
    failure, is_certain = _run_check(family, index)
    if is_certain:
        cache.write(key, failure.encode())
    return failure


def has_passed(family: str, gpu: Gpu, device: torch.device) -> bool:
    with _lock:
        if (family, gpu) not in failures:
            index = device.index or 0
            if failure := failures.setdefault((family, gpu), _failure(family, gpu, index)):
                warnings.warn(
                    f"torchext uses its slower sm80 kernels for {family} on {gpu.name}, because "
                    f"the check of its Blackwell kernels failed: {failure}. Please report this to "
                    f"torchext's maintainers, with the output of `python -m torchext.self_check "
                    f"{family} {index}`. Deleting {cache.folder()} repeats the check.",
                    stacklevel=1,
                )
        return not failures[family, gpu]


def safe_plan(family: str, gpu: Gpu, device: torch.device, plan: Callable[[Gpu], Plan]) -> Plan:
    planned = plan(gpu)
    is_unproven = any(launch.kernel.name.endswith("_sm100") for launch in planned.launches)
    if is_unproven and not has_passed(family, gpu, device):
        return plan(dataclasses.replace(gpu, portable=True))
    return planned
