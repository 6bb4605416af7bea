"""Launch plans without a GPU."""

import torch

from torchext.attention import outputs
from torchext.attention.mods.recorder import Arguments
from torchext.attention.plans import backward, forward, limits
from torchext.attention.request import Request
from torchext.runtime.device import Gpu

H100 = Gpu("NVIDIA H100", (9, 0), 132)
A100 = Gpu("NVIDIA A100", (8, 0), 108, 163 * 1024)
B200 = Gpu("NVIDIA B200", (10, 0), 148)
B300 = Gpu("NVIDIA B300", (10, 3), 148)
L4 = Gpu("NVIDIA L4", (8, 9), 58, 99 * 1024)


def empty_call(
    shape=(2, 4, 1024, 1024), dim=128, v_dim=None, dtype=torch.bfloat16, block=None, **mods
):
    batch, heads, q_len, kv_len = shape
    sizes = [(q_len, dim), (kv_len, dim), (kv_len, v_dim or dim)]
    q, k, v = (torch.empty(batch, heads, *size, dtype=dtype, device="meta") for size in sizes)
    blocks = ()
    if block:
        indices = q.new_empty(1, 1, -(-q_len // block), -(-kv_len // block), dtype=torch.int32)
        blocks = (*[indices[..., 0], indices] * 2, block, block)
    return Request(q, k, v, None, blocks=blocks, **mods).traced(Arguments(torch.device("cpu")))


def planned(call, gpu=H100):
    return forward.plan(gpu, call.problem(), limits.has_wide_ints(call.ints or ()))


def planned_backward(call, gpu=H100, learned=(), deterministic=False):
    out, lse, _ = outputs.of_forward(call.problem())
    wide = limits.has_wide_ints(call.ints or ())
    return backward.plan(gpu, call.problem(), wide, [out, None, out, lse], learned, deterministic)
