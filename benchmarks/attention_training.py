"""The backward pass beside PyTorch's: `python benchmarks/attention_training.py [section ...]`.

docs/performance.md gives the method and the results.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from harness import (
    check,
    compare,
    compiled_flex,
    cudnn,
    dense,
    flash,
    flex_calls,
    main,
    plain_problems,
    random_qkv,
    sm80_kernels,
    summarise,
    variant_mods,
)
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

import torchext

BACKWARD_WORK = 2.5  # times the forward's
torch._functorch.config.donated_buffer = False  # a graph is differentiated many times
torch.utils.deterministic.fill_uninitialized_memory = False


def backward_calls(inputs: list[Tensor], **forward: Callable[[], Tensor]) -> dict[str, Any]:
    inputs = [tensor.requires_grad_() for tensor in inputs]
    outs = {name: call() for name, call in forward.items()}
    d_out = torch.randn_like(outs["ours"])
    return {
        name: functools.partial(torch.autograd.grad, out, inputs, d_out, retain_graph=True)
        for name, out in outs.items()
    }


def in_order(call: Callable[[], Any]) -> Any:
    torch.use_deterministic_algorithms(True)
    try:
        return call()
    finally:
        torch.use_deterministic_algorithms(False)


def plain_calls(qkv: list[Tensor], is_causal: bool, **peers: Any) -> dict[str, Any]:
    forward = {
        name: functools.partial(peer, *qkv, is_causal=is_causal) for name, peer in peers.items()
    }
    return backward_calls(
        qkv, **forward, ours=lambda: torch.ops.ext.flex_attn(*qkv, causal=is_causal)[0]
    )


def plain() -> None:
    ratios, kept = [], []
    for label, qkv, is_causal, scores in plain_problems():
        calls = plain_calls(qkv, is_causal, cuDNN=cudnn)
        calls["deterministic"] = functools.partial(in_order, calls["ours"])
        default, deterministic = compare(label, qkv[0], BACKWARD_WORK * scores, calls)
        ratios.append(default)
        kept += [deterministic / default] * (qkv[0].shape[2] >= 4096)
    summarise("backward", ratios)
    summarise("deterministic over the default, from length 4,096", kept)


def portable() -> None:
    """The sm80 kernels, beside FlashAttention-2."""
    ratios = []
    with sm80_kernels():
        for label, qkv, is_causal, scores in plain_problems():
            ratios += compare(
                label, qkv[0], BACKWARD_WORK * scores, plain_calls(qkv, is_causal, FA2=flash)
            )
    summarise("sm80", ratios)


def variants() -> None:
    qkv, ratios = random_qkv(2, 32, 8, 8192, 128), []
    for name, (score_mod, mask_mod) in variant_mods(8192, 32).items():
        calls = backward_calls(qkv, **flex_calls(qkv, score_mod, mask_mod))
        ratios += compare(name, qkv[0], BACKWARD_WORK * int(dense(mask_mod, 8192).sum()), calls)
    summarise("variants", ratios)


def learned_table() -> None:
    """Forward and backward."""
    table = torch.randn(16, 8192, device="cuda")
    inputs = [tensor.requires_grad_() for tensor in (*random_qkv(4, 16, 16, 4096, 128), table)]
    d_out = torch.randn_like(inputs[0])

    def step(attend: Any, **options: Any) -> Any:
        out = attend(*inputs[:3], lambda s, b, h, q, kv: s + table[h, q - kv + 4096], **options)
        return torch.autograd.grad(out, inputs, d_out)

    # Its own forward tiles need more shared memory than there is.
    smaller = {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 64, "fwd_num_stages": 2, "bwd_num_stages": 2}
    calls = {
        "FlexAttention": lambda: step(compiled_flex, kernel_options=smaller),
        "ours": lambda: step(torchext.flex_attention),
    }
    compare("t[h, q - kv + n]", inputs[0], (1 + BACKWARD_WORK) * 4096**2, calls)


def block_mask() -> None:
    """Microseconds from the call until the mask is ready, for documents at length 16,384.

    Compiling PyTorch's function takes minutes.
    """
    arguments = variant_mods(16384, 1)["document"][1], None, None, 16384, 16384
    builders = {
        "eager": create_block_mask,
        "compiled": torch.compile(create_block_mask),
        "ours": torchext.create_block_mask,
    }
    check("the mask", *(builders[name](*arguments).to_dense() for name in ("ours", "eager")), 1e-9)
    times: dict[str, list[float]] = {name: [] for name in builders}
    for _ in range(10):
        for name, build in builders.items():
            for _ in range(5):
                torch.cuda.synchronize()
                start = time.perf_counter()
                build(*arguments)
                torch.cuda.synchronize()
                times[name].append((time.perf_counter() - start) * 1e6)
    eager, compiled, ours = map(statistics.median, times.values())
    print(f"eager {eager:.0f}  compiled {compiled:.0f}  ours {ours:.0f}", end="  ")
    print(f"{eager / ours:.1f}x  {compiled / ours:.2f}x")


def memory() -> None:
    """The peak of a causal training step beyond q, k, v and dO, in units of q's size."""
    for length in (16384, 131072):
        qkv = [tensor.requires_grad_() for tensor in random_qkv(1, 8, 8, length, 128)]
        d_out = torch.randn_like(qkv[0])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(torch.ops.ext.flex_attn(*qkv, causal=True)[0], qkv, d_out)
        print(f"{length}: {(torch.cuda.max_memory_allocated() - before) / d_out.nbytes:.2f}")


if __name__ == "__main__":
    main([plain, variants, learned_table, portable, block_mask, memory])
