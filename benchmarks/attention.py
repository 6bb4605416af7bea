"""Attention beside PyTorch's own kernels: `python benchmarks/attention.py [section ...]`.

docs/performance.md gives the method and the results.
"""

import dataclasses
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from triton.testing import do_bench

import torchext
from torchext.runtime import driver

Calls = dict[str, Callable[[], Tensor]]
PLAIN = [(64, 4096), (128, 1024), (128, 4096), (128, 16384), (256, 4096)]
ROUNDS = 5

compiled_flex = torch.compile(flex_attention, dynamic=False)
torch._dynamo.config.recompile_limit = 64


def random_qkv(batch: int, heads: int, kv_heads: int, length: int, dim: int) -> list[Tensor]:
    shapes = [(batch, length, count, dim) for count in (heads, kv_heads, kv_heads)]
    return [torch.randn(s, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for s in shapes]


def causal(b: Any, h: Any, q: Any, kv: Any) -> Any:
    return q >= kv


def cudnn(*args: Any, **kwargs: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(*args, **kwargs)


def compare(label: str, q: Tensor, scores: int, calls: Calls) -> list[float]:
    """Prints TFLOP/s, given the visible scores of a head. Returns speeds over the first call's."""
    peer, *others = (call().float() for call in calls.values())
    for name, result in zip(list(calls)[1:], others, strict=True):
        error = ((result - peer).norm() / peer.norm()).item()
        if not error < 0.01:
            raise RuntimeError(f"{label}: {name} differs from its peer by {error}")
    do_bench(next(iter(calls.values())), rep=200)  # until the card is at its power limit
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name in random.sample(list(calls), len(calls)):
            times[name].append(do_bench(calls[name], warmup=20, rep=50, return_mode="median"))
    work = 4 * q.shape[0] * q.shape[1] * q.shape[3] * scores
    speeds = {name: work / statistics.median(ms) / 1e9 for name, ms in times.items()}
    first, *rest = speeds.values()
    figures = "  ".join(f"{name} {speed:3.0f}" for name, speed in speeds.items())
    print(f"{label:28} {figures}  " + "  ".join(f"{s / first:.2f}x" for s in rest), flush=True)
    return [speed / first for speed in rest]


def summarise(label: str, ratios: list[float]) -> None:
    mean = statistics.geometric_mean(ratios)
    print(f"{label}: geometric mean {mean:.3f}x, least {min(ratios):.2f}x")


def plain_problems() -> Iterator[tuple[str, list[Tensor], bool, int]]:
    for dim, length in PLAIN:
        qkv = random_qkv(16384 // length, 2048 // dim, 2048 // dim, length, dim)
        yield f"dim {dim}, {length}, full", qkv, False, length**2
        yield f"dim {dim}, {length}, causal", qkv, True, length * (length + 1) // 2


def plain_calls(qkv: list[Tensor], is_causal: bool) -> Calls:
    length = qkv[0].shape[2]
    mask = create_block_mask(causal, None, None, length, length) if is_causal else None
    return {
        "cuDNN": lambda: cudnn(*qkv, is_causal=is_causal),
        "op": lambda: torch.ops.ext.flex_attn(*qkv, causal=is_causal)[0],
        "flex_attention": lambda: torchext.flex_attention(*qkv, block_mask=mask),
    }


def plain() -> None:
    ratios = [
        compare(label, qkv[0], scores, plain_calls(qkv, is_causal))
        for label, qkv, is_causal, scores in plain_problems()
    ]
    summarise("the op", [ratio[0] for ratio in ratios])
    summarise("flex_attention, with a BlockMask", [ratio[1] for ratio in ratios])


def variant_mods(length: int, heads: int) -> dict[str, tuple[Any, Any]]:
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    ends = torch.randint(1, length, (6,), generator=torch.Generator().manual_seed(0)).sort().values
    document = torch.bucketize(torch.arange(length), ends).cuda()
    return {
        "window": (None, lambda b, h, q, kv: (q >= kv) & (q - kv <= 1024)),
        "softcap": (lambda s, b, h, q, kv: 50 * torch.tanh(s / 50), causal),
        "alibi": (lambda s, b, h, q, kv: s + slopes[h] * (kv - q), causal),
        "prefix": (None, lambda b, h, q, kv: (q >= kv) | (kv < 1000)),
        "document": (None, lambda b, h, q, kv: (q >= kv) & (document[q] == document[kv])),
    }


def dense(mask_mod: Any, length: int) -> Tensor:
    positions = torch.arange(length, device="cuda")
    return mask_mod(0, 0, positions[:, None], positions)


def flex_calls(qkv: list[Tensor], score_mod: Any, mask_mod: Any) -> Calls:
    length = qkv[0].shape[2]
    mask = create_block_mask(mask_mod, None, None, length, length)
    return {
        "FlexAttention": lambda: compiled_flex(*qkv, score_mod, mask, enable_gqa=True),
        "ours": lambda: torchext.flex_attention(*qkv, score_mod, mask, enable_gqa=True),
    }


def variants() -> None:
    qkv, ratios = random_qkv(2, 32, 8, 8192, 128), []
    for name, (score_mod, mask_mod) in variant_mods(8192, 32).items():
        scores = int(dense(mask_mod, 8192).sum())
        ratios += compare(name, qkv[0], scores, flex_calls(qkv, score_mod, mask_mod))
    summarise("variants", ratios)


def other_inputs() -> None:
    """Causal attention, given in other ways or on other data."""
    q, k, v = qkv = random_qkv(4, 16, 16, 4096, 128)
    scores = 4096 * 4097 // 2
    small_blocks = create_block_mask(causal, None, None, 4096, 4096, BLOCK_SIZE=64)
    compare(
        "other masks",
        q,
        scores,
        {
            "cuDNN": lambda: cudnn(*qkv, is_causal=True),
            "bare mask_mod": lambda: torchext.flex_attention(*qkv, mask_mod=causal),
            "blocks of 64": lambda: torchext.flex_attention(*qkv, block_mask=small_blocks),
        },
    )
    for deviation in (3, 8):
        calls = plain_calls([q * deviation, k, v], is_causal=True)
        compare(f"scores of deviation {deviation}", q, scores, calls)
    sdpa = F.scaled_dot_product_attention
    swapped = torch.compile(lambda *args: sdpa(*args), backend="ext", options={"ext.strict": True})
    boolean = dense(causal, 4096).expand(4, 1, -1, -1).contiguous()
    additive = torch.where(boolean, 0, -math.inf).to(q.dtype)
    for name, mask in (("boolean", boolean), ("additive", additive)):
        calls = {"SDPA": lambda m=mask: sdpa(*qkv, m), "ours": lambda m=mask: swapped(*qkv, m)}
        compare(f"dense {name} mask", q, scores, calls)


def replayed(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return lambda: (graph.replay(), out)[1]


def with_serial_reductions(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The same call, on a kernel whose row maxima and sums are chains."""
    prepare = driver.prepare

    def serial(launch: Any, device: int) -> Any:
        code = "#define EXT_SERIAL_REDUCTIONS\n" + launch.kernel.code
        kernel = dataclasses.replace(launch.kernel, code=code)
        return prepare(dataclasses.replace(launch, kernel=kernel), device)

    driver.prepared.clear()
    with mock.patch.object(driver, "prepare", serial):
        replay = replayed(call)
    driver.prepared.clear()
    return replay


def reductions() -> None:
    ratios = []
    for label, qkv, is_causal, scores in plain_problems():
        call = plain_calls(qkv, is_causal)["op"]
        calls = {"chains": with_serial_reductions(call), "trees": replayed(call)}
        ratios += compare(label, qkv[0], scores, calls)
    summarise("trees over chains", ratios)


def host() -> None:
    """Microseconds that the host spends on a call, with a problem too small to hold it up."""
    qkv = random_qkv(1, 4, 4, 128, 64)
    mods = variant_mods(128, 4)
    calls = {
        "SDPA": lambda: F.scaled_dot_product_attention(*qkv, is_causal=True),
        "op": lambda: torch.ops.ext.flex_attn(*qkv, causal=True),
        **flex_calls(qkv, mods["alibi"][0], mods["document"][1]),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(60):
        for name, call in calls.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(100):
                call()
            times[name].append((time.perf_counter() - start) / 100 * 1e6)
    sdpa, op, flex, ours = map(statistics.median, times.values())
    print(f"SDPA {sdpa:.1f}  op {op:.1f}  {op / sdpa:.2f}x")
    print(f"ALiBi and documents: FlexAttention {flex:.1f}  ours {ours:.1f}  {ours / flex:.2f}x")


def time_first_call() -> None:
    qkv = random_qkv(2, 32, 8, 8192, 128)
    mods = variant_mods(8192, 32)
    call = flex_calls(qkv, mods["alibi"][0], mods["document"][1])["ours"]
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    print(time.perf_counter() - start)


def first_call() -> None:
    """Seconds for the first call in a new process."""
    with tempfile.TemporaryDirectory() as cache:
        # The driver keeps a cache of NVRTC's results too.
        environment = os.environ | {"TORCHEXT_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        for state in ("empty", "warm"):
            command = [sys.executable, __file__, "time_first_call"]
            seconds = subprocess.check_output(command, env=environment, text=True).split()[-1]
            print(f"{state} cache: {float(seconds):.2f}")


def memory() -> None:
    """Bytes beyond the inputs and the results, at length 131,072."""
    qkv = random_qkv(1, 8, 8, 131072, 128)
    calls = {
        "causal=True": lambda: torch.ops.ext.flex_attn(*qkv, causal=True),
        "bare mask_mod": lambda: torchext.flex_attention(*qkv, mask_mod=causal, return_lse=True),
    }
    for name, call in calls.items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = sum(tensor.nbytes for tensor in call())
        print(f"{name}: {torch.cuda.max_memory_allocated() - before - results}")


SECTIONS = [plain, variants, other_inputs, reductions, host, first_call, memory]

if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    known = {section.__name__: section for section in (*SECTIONS, time_first_call)}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"unknown sections {sorted(unknown)}; choose from {list(known)[:-1]}")
    for section in [known[name] for name in sys.argv[1:]] or SECTIONS:
        print(f"\n{section.__name__}", flush=True)
        section()
