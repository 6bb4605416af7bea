"""Plans calls for a GPU that need not be there."""

import torch

from torchext.runtime.device import Gpu
from torchext.runtime.op import OPS
from torchext.runtime.plan import Plan
from torchext.runtime.tensor_meta import meta_of

H100 = Gpu("NVIDIA H100", (9, 0), 132)
A100 = Gpu("NVIDIA A100", (8, 0), 108, 163 * 1024)
B200 = Gpu("NVIDIA B200", (10, 0), 148)
B300 = Gpu("NVIDIA B300", (10, 3), 148)
L4 = Gpu("NVIDIA L4", (8, 9), 58, 99 * 1024)
RTX_5090 = Gpu("RTX 5090", (12, 0), 170, 99 * 1024)


def meta(dtype, *shape):
    """A contiguous tensor to plan for."""
    return torch.empty(shape, dtype=dtype, device="meta")


def on_one_device(tensor):
    return meta_of(tensor)._replace(device=torch.device("meta"))


def plan_with(runner, args, gpu):
    plan = runner.plan(gpu, args, describe=on_one_device)
    assert isinstance(plan, Plan), "the call needs a copy or a detour first"
    return plan


def plan_of(op, args, gpu=H100):
    return plan_with(OPS[op].on_gpu, args, gpu)
