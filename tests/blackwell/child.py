"""The self-check on a simulated GPU: `child.py FAULT FAMILY GPU`."""

import os
import sys
import time

from tests.sim import simulate
from torchext import self_check


def edit(fault, name, ptx):
    if fault == "crash":
        os.abort()
    if fault == "hang":
        time.sleep(3600)
    return ptx.replace("add.rn.f32x2", "mul.rn.f32x2") if fault == "wrong" else ptx


if __name__ == "__main__":
    fault, family, _ = sys.argv[1:]
    with simulate("sm100", edit=lambda *launch: edit(fault, *launch)):
        sys.exit(self_check.check(family, "cpu"))
