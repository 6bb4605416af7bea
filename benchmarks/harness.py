"""The problems, the peers and the timing that the benchmarks share."""

import contextlib
import dataclasses
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._pytree import tree_leaves
from triton.testing import do_bench

import torchext
from torchext.runtime import device as devices
from torchext.runtime import driver

Calls = dict[str, Callable[[], Any]]
PLAIN = [(64, 4096), (128, 1024), (128, 4096), (128, 16384), (256, 4096)]
ROUNDS = 5
RESULTS = Path(__file__).parent.parent / "build" / "benchmarks.json"  # which chart.py draws
_summaries: dict[str, float] = {}

compiled_flex = torch.compile(flex_attention, dynamic=False)
torch._dynamo.config.recompile_limit = 64


def random_qkv(batch: int, heads: int, kv_heads: int, length: int, dim: int) -> list[Tensor]:
    shapes = [(batch, length, count, dim) for count in (heads, kv_heads, kv_heads)]
    return [torch.randn(s, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for s in shapes]


def log_uniform(draw: random.Random, low: int, high: int, multiple: int = 1) -> int:
    return round(low * (high / low) ** draw.random() / multiple) * multiple


def causal(b: Any, h: Any, q: Any, kv: Any) -> Any:
    return q >= kv


def cudnn(*args: Any, **kwargs: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(*args, **kwargs)


def flash(*args: Any, **kwargs: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(*args, **kwargs)


@contextlib.contextmanager
def sm80_kernels() -> Iterator[None]:
    """As TORCHEXT_ARCH=sm80 does for a whole process."""
    gpu = dataclasses.replace(devices.describe(0), forces_sm80=True)
    with (
        mock.patch.object(devices, "describe", lambda _: gpu),
        mock.patch.object(driver, "selections", driver.new_selection_cache()),
    ):
        yield


def check(label: str, result: Any, peer: Any, tolerance: float = 0.01) -> None:
    """Each is a tensor or several."""
    for ours, theirs in zip(tree_leaves(result), tree_leaves(peer), strict=True):
        error = ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()
        if not error < tolerance:
            raise RuntimeError(f"{label} differs from its peer by {error}")


def report(label: str, work: float, calls: Calls, is_brief: bool = False) -> list[float]:
    """Prints the work of a millisecond. Returns the speeds over the first call's."""
    rounds, lead_ms, warmup_ms, timed_ms = (3, 30, 4, 16) if is_brief else (ROUNDS, 200, 20, 50)
    do_bench(next(iter(calls.values())), rep=lead_ms)  # until the card is at its power limit
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name in random.sample(list(calls), len(calls)):
            time_ms = do_bench(calls[name], warmup=warmup_ms, rep=timed_ms, return_mode="median")
            times[name].append(time_ms)
    speeds = {name: work / statistics.median(ms) for name, ms in times.items()}
    first, *rest = speeds.values()
    figures = "  ".join(f"{name} {speed:3.0f}" for name, speed in speeds.items())
    print(f"{label:28} {figures}  " + "  ".join(f"{s / first:.2f}x" for s in rest), flush=True)
    return [speed / first for speed in rest]


def compare(label: str, q: Tensor, scores: float, calls: Calls) -> list[float]:
    """Checks the results and reports TFLOP/s, given the visible scores of a head."""
    peer, *others = (call() for call in calls.values())
    for name, result in zip(list(calls)[1:], others, strict=True):
        check(f"{label}: {name}", result, peer)
    return report(label, 4 * q.shape[0] * q.shape[1] * q.shape[3] * scores / 1e9, calls)


def record(label: str, ratio: float) -> None:
    _summaries[label] = ratio


def summarise(label: str, ratios: list[float]) -> None:
    record(label, mean := statistics.geometric_mean(ratios))
    print(f"{label}: geometric mean {mean:.3f}x, least {min(ratios):.2f}x")


def plain_problems() -> Iterator[tuple[str, list[Tensor], bool, int]]:
    for dim, length in PLAIN:
        qkv = random_qkv(16384 // length, 2048 // dim, 2048 // dim, length, dim)
        yield f"dim {dim}, {length}, full", qkv, False, length**2
        yield f"dim {dim}, {length}, causal", qkv, True, length * (length + 1) // 2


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


@contextlib.contextmanager
def side_stream() -> Iterator[None]:
    """A backward runs on its forward's stream, and the default one cannot be captured."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def replayed(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    call()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    with torch.cuda.graph(graph, stream=None if stream == torch.cuda.default_stream() else stream):
        out = call()
    return lambda: (graph.replay(), out)[1]


def host_microseconds(calls: Calls) -> dict[str, float]:
    """What the host spends on each call. The problems must be too small to hold it up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(60):
        for name, call in calls.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(100):
                call()
            times[name].append((time.perf_counter() - start) / 100 * 1e6)
    return {name: statistics.median(each) for name, each in times.items()}


@triton.jit
def _read(source, sink, count, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(source + places, places < count, 0, eviction_policy="evict_first")
    tl.store(sink + tl.program_id(0), tl.sum(words))


def only_reading(tensor: Tensor) -> Callable[[], Tensor]:
    """The floor for a kernel that has to read a contiguous tensor."""
    words = tensor.view(-1).view(torch.int32)
    sink = words.new_empty(triton.cdiv(len(words), 4096))
    return lambda: (_read[(len(sink),)](words, sink, len(words), 4096, num_warps=8), sink)[1]


def progress(cases: Iterable[Any]) -> Iterator[Any]:
    cases, start = list(cases), time.perf_counter()
    for done, case in enumerate(cases):
        elapsed = time.perf_counter() - start
        print(f"[{done + 1}/{len(cases)}, {elapsed:.0f} s] {case}", file=sys.stderr, flush=True)
        yield case


def _save(section: str) -> None:
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    saved[section] = {"gpu": torch.cuda.get_device_name(), "ratios": dict(_summaries)}
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(saved, indent=1))
    _summaries.clear()


def main(sections: list[Callable[[], None]], *hidden: Callable[[], None]) -> None:
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need a GPU")
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    known = {section.__name__: section for section in (*sections, *hidden)}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"unknown sections {sorted(unknown)}; choose from {list(known)[: len(sections)]}")
    for name in progress(sys.argv[1:] or list(known)[: len(sections)]):
        print(f"\n{name}", flush=True)
        known[name]()
        if _summaries:
            _save(f"{Path(sys.argv[0]).stem}.{name}")
