"""Paged attention beside a kernel that only reads its cache: `python benchmarks/paged.py`.

Calls are replayed as CUDA graphs, and our times include making the schedule.
"""

import functools
import random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from harness import (
    Calls,
    check,
    host_microseconds,
    log_uniform,
    main,
    only_reading,
    random_qkv,
    replayed,
    report,
    summarise,
)

import torchext
from torchext.attention.paged import reference
from torchext.attention.paged.args import PagedArgs

FP8 = torch.float8_e4m3fn
PREFILL = 1024


class Batch(NamedTuple):
    sequences: int
    mean_length: int
    queries: int = 1
    prefills: int = 0
    page_size: int = 16
    cache_type: torch.dtype = torch.bfloat16
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    is_mla: bool = False


def operands(batch: Batch) -> PagedArgs[Any]:
    torch.manual_seed(0)
    weights = (torch.randn(batch.sequences) * (0.5 if batch.is_mla else 0.7)).exp()
    q_lengths = torch.full((batch.sequences,), batch.queries)
    q_lengths[: batch.prefills] = PREFILL
    lengths = (weights / weights.mean() * batch.mean_length).long().maximum(q_lengths)
    counts = -(-lengths // batch.page_size)
    pages = torch.randperm(int(counts.sum())).split(counts.tolist())
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)
    kv_heads, dim = (1, 576) if batch.is_mla else (batch.kv_heads, batch.dim)
    shape = int(counts.sum()), batch.page_size, kv_heads, dim
    k, v = (torch.randn(shape, device="cuda").to(batch.cache_type) for _ in "kv")
    offsets = F.pad(q_lengths.cumsum(0), (1, 0)).int().cuda()
    return PagedArgs(
        q=torch.randn(int(q_lengths.sum()), batch.heads, dim, device="cuda").bfloat16(),
        k=k,
        v=k[..., :512] if batch.is_mla else v,
        page_table=table.int().cuda(),
        kv_lengths=lengths.int().cuda(),
        cu_seqlens_q=offsets if q_lengths.max() > 1 else None,
    )


def measure(label: str, batch: Batch, is_brief: bool = False) -> list[float]:
    """Prints calls a second. Returns our shares of the floor's speed."""
    args = operands(batch)
    ours = functools.partial(torchext.paged_attention, *list(args)[:6])
    calls = {"ours": ours, "invariant": functools.partial(ours, batch_invariant=True)}
    expected = reference.attend(args)[0]
    for name, call in calls.items():
        check(f"{label}: {name}", call(), expected)
    floor = only_reading(args.k if batch.is_mla else torch.cat([args.k, args.v]))
    graphs = {name: replayed(call) for name, call in {"floor": floor, **calls}.items()}
    return report(label, 1000, graphs, is_brief)


def decoding() -> None:
    rows = [
        measure("1 x 32768", Batch(1, 32768)),
        measure("64 x 4096", Batch(64, 4096)),
        measure("256 x 512", Batch(256, 512)),
        measure("64 x 4096, pages of 1", Batch(64, 4096, page_size=1)),
        measure("64 x 4096, 4 queries", Batch(64, 4096, queries=4)),
    ]
    summarise("bf16 decoding", [ours for ours, _ in rows])
    summarise("invariant over the default", [invariant / ours for ours, invariant in rows])
    measure("64 x 4096, FP8", Batch(64, 4096, cache_type=FP8))


def prefill() -> None:
    measure("64 x 4096, 2 prefills", Batch(64, 4096, prefills=2))
    measure("4 x 8192, 4 prefills", Batch(4, 8192, prefills=4))


def mla() -> None:
    for heads in (16, 128):
        measure(
            f"64 x 4096, {heads} heads", Batch(64, 4096, page_size=64, heads=heads, is_mla=True)
        )


def top_k() -> None:
    """Prints TFLOP/s, for a prefill of MLA in which each token sees 2,048 keys."""
    args = operands(Batch(1, 8192, prefills=1, page_size=64, heads=128, is_mla=True))
    indices = torch.rand(PREFILL, 8192, device="cuda").topk(2048).indices.int()
    options: dict[str, Any] = {"causal": False, "indices": indices}
    ours = functools.partial(torchext.paged_attention, *list(args)[:6], **options)
    check("top-k", ours(), reference.attend(args.replace(**options))[0])
    gigaflops = 2 * indices.numel() * 128 * (576 + 512) / 1e9
    report(f"{PREFILL} tokens, 128 heads", gigaflops, {"ours": replayed(ours)})


def sweep() -> None:
    """Seeded random batches of decoding steps, with 32 MiB to 2 GiB of keys and values."""
    draw, shares = random.Random(0), list[float]()
    while len(shares) < 24:
        kv_heads = draw.choice([1, 2, 4, 8, 8, 32])
        batch = Batch(
            sequences=log_uniform(draw, 1, 2000),
            mean_length=log_uniform(draw, 64, 100_000),
            queries=draw.choice([1, 1, 1, 2]),
            page_size=draw.choice([1, 16, 16, 64, 256]),
            heads=kv_heads * draw.choice([1, 4, 7, 8]),
            kv_heads=kv_heads,
            dim=draw.choice([64, 128, 128, 256]),
        )
        if 2**25 <= 4 * batch.sequences * batch.mean_length * kv_heads * batch.dim <= 2**31:
            sizes = (
                f"{batch.sequences} x {batch.mean_length}, {batch.heads}/{kv_heads}, {batch.dim}"
            )
            shares.append(measure(sizes, batch, is_brief=True)[0])
    summarise("random batches", shares)


def host_time() -> None:
    """Microseconds. Lengths lie on the device, so new ones cost the host nothing."""
    args, qkv = operands(Batch(2, 64)), random_qkv(2, 32, 8, length=16, dim=128)
    calls: Calls = {
        "SDPA": functools.partial(F.scaled_dot_product_attention, *qkv, enable_gqa=True),
        "ours": functools.partial(torchext.paged_attention, *list(args)[:6]),
    }
    print("  ".join(f"{name} {each:.1f}" for name, each in host_microseconds(calls).items()))


if __name__ == "__main__":
    main([decoding, prefill, mla, top_k, sweep, host_time])
