"""The self-check on a simulated GPU: `child.py FAULT FAMILY GPU`."""

import os
import signal
import sys

import torch

from tests.sim import simulate
from torchext import self_check


def edit(fault, name, ptx):
    if fault == "crash":
        os.abort()
    if fault == "memory":
        raise torch.OutOfMemoryError("CUDA out of memory")
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    return ptx.replace("add.rn.f32x2", "mul.rn.f32x2") if fault == "wrong" else ptx


if __name__ == "__main__":
    fault, family, _ = sys.argv[1:]
    with simulate("sm100", edit=lambda *launch: edit(fault, *launch)):
        sys.exit(self_check.check(family, torch.device("cpu")))
