"""Keeps the kernels that have only been simulated from a GPU until they pass a check there.

The check, torchext/self_check.py, runs in a child process, so that a crash or a hang costs the
user nothing but time.
"""

import hashlib
import os
import signal
import subprocess
import sys
import threading
import warnings

import torch

from torchext.runtime import cache, compiler
from torchext.runtime.device import Gpu
from torchext.runtime.plan import Plan

COMMAND = [sys.executable, "-m", "torchext.self_check"]
TIME_LIMIT = 180  # seconds, most of which go to importing PyTorch and to compiling
STARTED = "a kernel has started"  # the child's last line for as long as it waits for the GPU
WRONG, OUT_OF_MEMORY = 3, 4  # its exit codes
_ENDED_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)

_lock = threading.Lock()
failures: dict[tuple[str, Gpu], str] = {}  # by family; empty for a pass


def _was_in_a_kernel(output: bytes | None) -> bool:
    return (output or b"").rstrip().endswith(STARTED.encode())


def _run_check(family: str, index: int) -> tuple[str, bool]:
    """Starts the child. Returns its failure, and whether the kernels are known to be the cause."""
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
        return f"it did not end within {TIME_LIMIT} s", _was_in_a_kernel(error.stdout)
    except OSError as error:
        return f"it could not start: {error}", False
    if not child.returncode:
        return "", True
    last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    details = f" ({last_words})" if last_words else ""
    if child.returncode == WRONG:
        return f"a result was wrong{details}", True
    if child.returncode == OUT_OF_MEMORY:
        return f"it ran out of memory{details}", False
    is_fault = _was_in_a_kernel(child.stdout) and child.returncode not in _ENDED_FROM_OUTSIDE
    return f"it crashed with status {child.returncode}{details}", is_fault


def _failure(family: str, gpu: Gpu, index: int) -> tuple[str, bool]:
    """As `_run_check`, but a result that the kernels are known to deserve is kept on disk."""
    facts = family, gpu, compiler.headers(), compiler.compiler_version()
    key = f"self-check-{hashlib.sha256(repr(facts).encode()).hexdigest()}"
    if (stored := cache.read(key)) is not None:
        return stored.decode(), True
    failure, is_certain = _run_check(family, index)
    if is_certain:
        cache.write(key, failure.encode())
    return failure, is_certain


def has_passed(family: str, gpu: Gpu, device: torch.device) -> bool:
    with _lock:
        if (family, gpu) not in failures:
            index = device.index or 0
            failure, is_certain = _failure(family, gpu, index)
            failures[family, gpu] = failure
            advice = (
                "Please report this to torchext's maintainers, with the output of `python -m "
                f"torchext.self_check {family} {index}`. Deleting {cache.folder()} repeats the "
                "check."
                if is_certain
                else "The next process will try again."
            )
            if failure:
                warnings.warn(
                    f"torchext uses its slower sm80 kernels for {family} on {gpu.name}, because "
                    f"the check of its own kernels failed: {failure}. {advice}",
                    stacklevel=1,
                )
        return not failures[family, gpu]


def allows(plan: Plan) -> bool:
    """Whether the GPU has passed the self-check of each kernel that has one."""
    families = {kernel.self_check for kernel in plan.kernels if kernel.self_check}
    return all(has_passed(family, plan.gpu, plan.device) for family in families)
