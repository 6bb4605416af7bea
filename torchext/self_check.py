"""Runs the examples of a family of kernels: `python -m torchext.self_check FAMILY GPU`.

runtime/self_check.py starts this before the first use of those kernels.
"""

import argparse
import sys

import torch

import torchext
from torchext.runtime import device as devices
from torchext.runtime import driver, self_check
from torchext.runtime.examples import error_of
from torchext.runtime.kernel import KERNELS

FAMILIES = sorted({kernel.self_check for kernel in KERNELS if kernel.self_check})


def _compare(family: str, device: torch.device) -> int:
    torch.manual_seed(0)
    gpu = devices.capable_gpu("self_check", torch.zeros(1, device=device).device)
    self_check.failures[family, gpu] = ""
    print(f"{gpu}, PyTorch {torch.__version__}, {torchext.__file__}", flush=True)
    kernels = [kernel for kernel in KERNELS if kernel.self_check == family]
    for example in (each for kernel in kernels for each in kernel.examples(gpu.sms)):
        with driver.before_launches(lambda names: print(self_check.STARTED, flush=True)):
            error = error_of(example, device)
        report = f"{example.name}: error {error:.2g}"
        print(report, flush=True)
        if not error <= example.tolerance:
            print(f"{report}, above {example.tolerance:.2g}", file=sys.stderr)
            return self_check.WRONG
    return 0


def check(family: str, device: torch.device) -> int:
    """Checks one family, and returns the exit code."""
    try:
        return _compare(family, device)
    except (MemoryError, RuntimeError) as error:
        # Only the GPU's allocator has a type of its own for this; the driver and the CPU's do not.
        words = "out of memory", "out_of_memory", "can't allocate memory"
        is_typed = isinstance(error, (MemoryError, torch.OutOfMemoryError))
        if not (is_typed or any(each in str(error).lower() for each in words)):
            raise
        print(repr(error), file=sys.stderr)
        return self_check.OUT_OF_MEMORY


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("gpu", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    sys.exit(check(arguments.family, torch.device("cuda", arguments.gpu)))
