"""Builds the calls that attention's kernels give as their examples."""

from typing import Any

import torch
from torch import Tensor

from torchext.attention import reference
from torchext.attention.args import FP8, AttentionArgs, BackwardArgs
from torchext.attention.traced import Mod, with_mods
from torchext.runtime.kernel import TILES_PER_CTA, Example
from torchext.runtime.sizes import ceil_div

BATCH, Q_LEN, KV_LEN = 2, 400, 560


def forward_example(
    name: str,
    sms: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    dim: int = 128,
    q_len: int = Q_LEN,
    kv_len: int = KV_LEN,
    scale: float = 0.1,
    op: str = "flex_attn",
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    **options: Any,
) -> Example:
    """Kernels take the last keys first. Here earlier keys score higher, which forces rescaling."""
    heads = ceil_div(TILES_PER_CTA * sms, BATCH * ceil_div(Q_LEN, 256))
    q = torch.randn(BATCH, heads, q_len, dim)
    k, v = (torch.randn(BATCH, 1, kv_len, dim) for _ in "kv")
    q[..., 0], k[..., 0] = 8, torch.arange(kv_len) * 4 // kv_len * -scale * 80
    given = {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype), "scale": scale, **options}
    args = with_mods(given, score_mod, mask_mod)
    return Example(f"{name}, {dtype}, dim {dim}", op, args, 0.1 if dtype == FP8 else 0.01)


def mods_example(sms: int, **options: Any) -> Example:
    bias, documents = torch.randn(KV_LEN), torch.arange(KV_LEN) // 300
    return forward_example(
        "mods and dropout",
        sms,
        score_mod=lambda score, b, h, q, kv: score + bias[kv],
        mask_mod=lambda b, h, q, kv: (documents[q] == documents[kv]) & (kv % 7 > 0),
        dropout_p=0.2,
        seed=torch.tensor([1]),
        **options,
    )


def _packed_arguments(heads: int, dtype: torch.dtype, dim: int) -> dict[str, Any]:
    """Has an empty sequence, one without keys, and spare tokens."""
    q = torch.randn(1, 2 * heads, 500, dim).to(dtype)
    k, v = torch.randn(2, 1, heads, 600, dim).to(dtype)
    return {
        "q": q,
        "k": k,
        "v": v,
        "causal": True,
        "window_left": 200,
        "cu_seqlens_q": torch.tensor([0, 30, 30, 330, 340, 490]),
        "cu_seqlens_k": torch.tensor([0, 50, 60, 440, 440, 590]),
    }


def packed_example(sms: int, dim: int = 128) -> Example:
    args = AttentionArgs(**_packed_arguments(ceil_div(sms, 4), torch.bfloat16, dim))
    return Example("packed, with a window", "flex_attn", args, tolerance=0.01)


def packed_backward_example(sms: int, dim: int = 128) -> Example:
    forward = AttentionArgs(**_packed_arguments(ceil_div(sms, 2), torch.float16, dim))
    return _backward_of("packed, with a window", forward)


def backward_example(name: str, *, dim: int = 128, score_mod: Mod | None = None) -> Example:
    q = torch.randn(1, 2, 300, dim).bfloat16()
    k, v = torch.randn(2, 1, 1, 400, dim).bfloat16()
    return _backward_of(f"{name}, dim {dim}", with_mods({"q": q, "k": k, "v": v}, score_mod))


def split_backward_example() -> Example:
    q, (k, v) = torch.randn(1, 5, 600, 64).bfloat16(), torch.randn(2, 1, 1, 50, 64).bfloat16()
    return _backward_of("one tile of keys", AttentionArgs(q, k, v))


def persistent_backward_example(
    name: str,
    sms: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    dim: int = 128,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    **options: Any,
) -> Example:
    """Has enough tiles of keys for each CTA to run several."""
    kv_heads = ceil_div(TILES_PER_CTA * sms, BATCH * ceil_div(KV_LEN, 128))
    q = torch.randn(BATCH, 2 * kv_heads, Q_LEN, dim).to(dtype)
    k, v = torch.randn(2, BATCH, kv_heads, KV_LEN, dim).to(dtype)
    forward = with_mods({"q": q, "k": k, "v": v, **options}, score_mod, mask_mod)
    return _backward_of(f"{name}, {dtype}, dim {dim}", forward)


def _backward_of(name: str, forward: AttentionArgs[Tensor]) -> Example:
    out, lse = reference.attend(forward, "lse")
    d_out = torch.randn_like(out)
    args = BackwardArgs(d_out=d_out, d_lse=None, out=out, lse=lse, learned=[], **vars(forward))
    return Example(name, "flex_attn_backward", args, tolerance=0.02)
