"""Attention calls without data, and their plans."""

import torch

from tests.planning import H100, meta, plan_of, plan_with
from torchext.attention import backward
from torchext.attention.args import LIST_NAMES, BackwardArgs, forward_results
from torchext.attention.mods.recorder import Arguments
from torchext.attention.traced import with_mods
from torchext.runtime.sizes import ceil_div, round_up
from torchext.runtime.tensor_meta import allocate

# Batch, heads, queries and keys. Every GPU keeps the first's tiles whole, and splits the others'.
MANY_TILES = (2, 4, 4096, 4096)
FEW_QUERIES, FEW_KEYS = (1, 2, 256, 8192), (1, 2, 8192, 256)


def block_lists(*lists, q_block=128, kv_block=128):
    return dict(zip(LIST_NAMES, lists, strict=True)) | {"q_block": q_block, "kv_block": kv_block}


def traced_call(q, k, v, score_mod=None, mask_mod=None, **options):
    read = Arguments(torch.device("cpu") if q.is_meta else q.device)
    return with_mods({"q": q, "k": k, "v": v, **options}, score_mod, mask_mod, read)


def empty_call(shape=MANY_TILES, dim=128, v_dim=None, dtype=torch.bfloat16, block=None, **options):
    batch, heads, q_len, kv_len = shape
    q, k, v = (
        meta(dtype, batch, heads, length, round_up(width, 16))[..., :width]
        for length, width in ((q_len, dim), (kv_len, dim), (kv_len, v_dim or dim))
    )
    if block:
        indices = meta(torch.int32, 1, 1, ceil_div(q_len, block), ceil_div(kv_len, block))
        options |= block_lists(*[indices[..., 0], indices] * 2, q_block=block, kv_block=block)
    return traced_call(q, k, v, **options)


def planned(call, gpu=H100):
    return plan_of("flex_attn", call, gpu)


def planned_backward(call, gpu=H100, learned=(), deterministic=False):
    out, lse = map(allocate, forward_results(call.described(), "lse"))
    args = BackwardArgs(d_out=out, d_lse=None, out=out, lse=lse, learned=learned, **vars(call))
    return plan_with(backward.LAUNCH_RUNNERS[deterministic], args, gpu)


def is_split(plan):
    return any("kSplit = true" in launch.source.code for launch in plan.launches)
