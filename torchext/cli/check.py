"""Describes the installation, and runs an example of each kernel against its reference."""

import collections
import platform
from collections.abc import Iterator
from importlib import metadata

import torch

import torchext
from torchext.runtime import compiler, driver
from torchext.runtime import device as devices
from torchext.runtime.examples import error_of
from torchext.runtime.kernel import KERNELS, Example


def examples(gpu: devices.Gpu) -> Iterator[Example]:
    """Yields each kernel's most usual example, and another where that reaches one more op.

    An op with no kernel of its own on this GPU takes an example from another GPU's kernel.
    """
    torch.manual_seed(0)
    names_by_op: dict[str, set[str]] = collections.defaultdict(set)
    generation = gpu.generation or "sm80"
    for kernel in sorted(KERNELS, key=lambda each: generation not in each.gpus):
        for index, example in enumerate(kernel.examples(gpu.sms)):
            names = names_by_op[example.op]
            is_most_usual = index == 0 and generation in kernel.gpus
            if not names or (is_most_usual and example.name not in names):
                names.add(example.name)
                yield example


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _nvrtc() -> str:
    try:
        return ".".join(map(str, compiler.compiler_version()))
    except (ImportError, RuntimeError) as error:
        return f"cannot be loaded ({error})"


def _passes(example: Example, device: torch.device) -> bool:
    with driver.watching() as kernels:
        try:
            error = error_of(example, device)
            passed, result = error <= example.tolerance, f"error {error:<8.2g}"
        except (RuntimeError, OSError, ImportError) as failure:
            passed, result = False, str(failure)
    names = ", ".join(dict.fromkeys(kernels))
    status = "ok" if passed else "FAILED"
    print(f"{status:6} {example.op:20} {result} {example.name}: {names}".rstrip(": "), flush=True)
    return passed


def chosen_device(index: int | None) -> torch.device:
    """Returns that GPU, or the first, or the CPU if there is none."""
    count = torch.cuda.device_count()
    if index is not None and not 0 <= index < count:
        raise ValueError(f"--gpu is {index}, but PyTorch sees {count} GPUs")
    return torch.device("cuda", index or 0) if count else torch.device("cpu")


def run(index: int | None) -> int:
    """Checks that GPU, or the first, and returns the exit code."""
    device = chosen_device(index)
    gpu = devices.gpu_of(device)
    facts = {"torchext": torchext.__version__, "Python": platform.python_version()}
    facts |= {"PyTorch": torch.__version__, "NVRTC": _nvrtc()}
    facts |= {name: _version(name) for name in ("triton", "transformers")}
    facts |= {"GPU": "none", "Kernels": "none, so there is nothing to check"}
    if gpu:
        facts["GPU"] = f"{gpu.name}, {gpu.target}, {gpu.sms} SMs"
        facts["Kernels"] = gpu.limitation or f"those for {gpu.generation}"
    print(*(f"{name:13} {value}" for name, value in facts.items()), "", sep="\n", flush=True)
    if not gpu:
        return 0
    results = [_passes(example, device) for example in examples(gpu)]
    print(f"\n{sum(results)} of {len(results)} passed.")
    return int(not all(results))
