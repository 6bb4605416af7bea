"""The forward pass beside PyTorch's kernels: `python benchmarks/attention.py [section ...]`.

docs/performance.md gives the method and the results.
"""

import dataclasses
import functools
import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from harness import (
    Calls,
    causal,
    check,
    compare,
    cudnn,
    dense,
    flash,
    flex_calls,
    host_microseconds,
    main,
    plain_problems,
    random_qkv,
    replayed,
    report,
    sm80_kernels,
    summarise,
    variant_mods,
)
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from torchext.runtime import driver
from torchext.runtime.plan import Launch
from torchext.runtime.sizes import Tape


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


def with_serial_reductions(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The same call, on a kernel whose row maxima and sums are chains."""
    prepare = driver.prepare

    def serial(launch: Launch, tape: Tape, device: int) -> Any:
        code = "#define EXT_SERIAL_REDUCTIONS\n" + launch.source.code
        source = dataclasses.replace(launch.source, code=code)
        return prepare(launch._replace(source=source), tape, device)

    with mock.patch.multiple(driver, prepare=serial, selections=driver.new_selection_cache()):
        replay = replayed(call)
    return replay


def fp8() -> None:
    ratios = []
    for dim, is_causal in itertools.product((128, 256), (False, True)):
        narrow = [
            t.to(torch.float8_e4m3fn) for t in random_qkv(1, 2048 // dim, 2048 // dim, 16384, dim)
        ]
        inputs = {"bf16": random_qkv(1, 2048 // dim, 2048 // dim, 16384, dim), "FP8": narrow}
        calls = {name: plain_calls(qkv, is_causal)["op"] for name, qkv in inputs.items()}
        exact = plain_calls([t.bfloat16() for t in narrow], is_causal)["op"]()
        check("FP8", calls["FP8"](), exact, 0.04)
        scores = 16384 * (16385 // 2 if is_causal else 16384)
        label = f"dim {dim}, {'causal' if is_causal else 'full'}"
        ratios += report(label, 4 * 2048 * scores / 1e9, calls)
    summarise("FP8", ratios)


def portable() -> None:
    """The sm80 kernels, beside FlashAttention-2."""
    ratios = []
    with sm80_kernels():
        for label, qkv, is_causal, scores in plain_problems():
            calls = {"FA2": functools.partial(flash, *qkv, is_causal=is_causal)}
            ratios += compare(
                label, qkv[0], scores, calls | {"ours": plain_calls(qkv, is_causal)["op"]}
            )
    summarise("sm80", ratios)


def decoding() -> None:
    """GB/s of K and V."""
    ratios = []
    for batch, keys in ((1, 32768), (32, 8192)):
        q, k, v = random_qkv(batch, 32, 8, keys, 128)
        peers = {"cuDNN": cudnn, "ours": torchext.flex_attention}
        q = q[:, :, :1].clone()
        calls = {
            n: replayed(functools.partial(f, q, k, v, enable_gqa=True)) for n, f in peers.items()
        }
        check("decoding", calls["ours"](), calls["cuDNN"]())
        ratios += report(f"batch {batch}, {keys} keys", 2 * k.nbytes / 1e6, calls)
    summarise("decoding", ratios)


def reductions() -> None:
    ratios = []
    for label, qkv, is_causal, scores in plain_problems():
        call = plain_calls(qkv, is_causal)["op"]
        calls = {"chains": with_serial_reductions(call), "trees": replayed(call)}
        ratios += compare(label, qkv[0], scores, calls)
    summarise("trees over chains", ratios)


def host() -> None:
    """Microseconds that the host spends on a call."""
    qkv = random_qkv(1, 4, 4, 128, 64)
    mods = variant_mods(128, 4)
    calls = {
        "SDPA": lambda: F.scaled_dot_product_attention(*qkv, is_causal=True),
        "op": lambda: torch.ops.ext.flex_attn(*qkv, causal=True),
        **flex_calls(qkv, mods["alibi"][0], mods["document"][1]),
    }
    sdpa, op, flex, ours = host_microseconds(calls).values()
    print(f"SDPA {sdpa:.1f}  op {op:.1f}  {op / sdpa:.2f}x")
    print(f"ALiBi and documents: FlexAttention {flex:.1f}  ours {ours:.1f}  {ours / flex:.2f}x")

    # Far more lengths than the runner remembers, so that each is new.
    q, k, v = random_qkv(1, 4, 4, 1200, 64)
    steps = [(q[:, :, :1], k[:, :, :length], v[:, :, :length]) for length in range(200, 1200)]
    repeated, growing = itertools.repeat(steps[-1]), itertools.cycle(steps)
    same, new = host_microseconds(
        {
            "same": lambda: torch.ops.ext.flex_attn(*next(repeated)),
            "new": lambda: torch.ops.ext.flex_attn(*next(growing)),
        }
    ).values()
    print(f"Decoding: the same length {same:.1f}  a new length {new:.1f}  {new / same:.2f}x")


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


if __name__ == "__main__":
    main(
        [
            plain,
            variants,
            other_inputs,
            fp8,
            portable,
            decoding,
            reductions,
            host,
            first_call,
            memory,
        ],
        time_first_call,
    )
