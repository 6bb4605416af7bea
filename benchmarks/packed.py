"""Packed batches beside FlashAttention-2: `python benchmarks/packed.py [section ...]`.

Our times include making the schedule.
"""

import functools
from typing import Any

import torch
from attention_training import BACKWARD_WORK, backward_calls
from harness import check, main, report
from torch import Tensor

import torchext


def random_lengths(sequences: int, mean: int) -> Tensor:
    weights = torch.randn(sequences, generator=torch.Generator().manual_seed(0)).exp()
    return (weights / weights.mean() * mean).round().clamp(min=1).int()


def forward_calls(
    lengths: Tensor, heads: int, kv_heads: int, dims: tuple[int, int]
) -> tuple[list[Tensor], dict[str, Any]]:
    tokens, longest = int(lengths.sum()), int(lengths.max())
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().cuda()
    shapes = [(tokens, heads, dims[0]), (tokens, kv_heads, dims[0]), (tokens, kv_heads, dims[1])]
    q, k, v = tensors = [torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in shapes]

    def peer() -> Tensor:
        """FlashAttention-2 needs V as wide as Q."""
        wide = v if dims[0] == dims[1] else torch.nn.functional.pad(v, (0, dims[0] - dims[1]))
        out, *_ = torch.ops.aten._flash_attention_forward(
            q, k, wide, offsets, offsets, longest, longest, 0.0, True, False
        )
        return out[..., : dims[1]]

    ours = functools.partial(torchext.varlen_attention, q, k, v, offsets, causal=True)
    return tensors, {"FA2": peer, "ours": ours}


def causal() -> None:
    problems = [(128, 128, 32, 8, (128, 128)), (32, 1024, 32, 8, (128, 128))]
    for sequences, mean, heads, kv_heads, dims in [*problems, (8, 4096, 16, 16, (192, 128))]:
        lengths = random_lengths(sequences, mean)
        tensors, forward = forward_calls(lengths, heads, kv_heads, dims)
        work = heads * sum(dims) * float((lengths.double() * (lengths + 1)).sum()) / 1e9
        label = f"{sequences} x {mean}, {dims}"
        check(label, *(call() for call in reversed(forward.values())))
        report(label, work, forward)
        backward = backward_calls(tensors, **forward)
        check(f"{label}, backward", *(call() for call in reversed(backward.values())))
        report(f"{label}, backward", BACKWARD_WORK * work, backward)


def scaling() -> None:
    """Prints calls a second, and the longer pack's speed over the shorter one's."""
    calls = {
        f"{128 * n} tokens": forward_calls(random_lengths(n, 128), 32, 8, (128, 128))[1]["ours"]
        for n in (128, 1024)
    }
    report("sequences of about 128", 1000, calls)


if __name__ == "__main__":
    main([causal, scaling])
