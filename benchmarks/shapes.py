"""Attention on shapes beyond the plain ten: `python benchmarks/shapes.py [section ...]`.

Many are short, so every call is replayed as a CUDA graph.
"""

import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from attention_training import BACKWARD_WORK, backward_calls
from harness import (
    Calls,
    check,
    cudnn,
    flash,
    log_uniform,
    main,
    replayed,
    report,
    side_stream,
    summarise,
)
from torch import Tensor

import torchext

LEAST_TRAINED_RATIO = 128  # keys for each query, from which only the forward is timed


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    causal: bool

    def __str__(self) -> str:
        sizes = (
            f"{self.batch}, {self.heads}/{self.kv_heads}, {self.queries}x{self.keys}, {self.dim}"
        )
        return f"{sizes}, {'causal' if self.causal else 'full'}"

    @property
    def gigaflops(self) -> float:
        scores = self.queries * ((self.keys + 1) / 2 if self.causal else self.keys)
        return 4 * self.batch * self.heads * self.dim * scores / 1e9

    def operands(self) -> list[Tensor]:
        of_keys = self.batch, self.keys, self.kv_heads, self.dim
        shapes = (self.batch, self.queries, self.heads, self.dim), of_keys, of_keys
        return [torch.randn(s, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for s in shapes]

    def forward_calls(self, qkv: list[Tensor], **peers: Callable[..., Tensor]) -> Calls:
        options = {"enable_gqa": self.heads != self.kv_heads}
        calls: Calls = {
            name: functools.partial(peer, *qkv, is_causal=self.causal, **options)
            for name, peer in peers.items()
        }
        ours = functools.partial(torchext.flex_attention, *qkv, causal=self.causal, **options)
        return calls | {"ours": ours}


EVERYDAY = [
    Shape(1, 32, 8, 4096, 4096, 128, causal=True),
    Shape(1, 8, 1, 8192, 8192, 128, causal=True),
    Shape(2, 12, 2, 3000, 3000, 128, causal=True),
    Shape(2, 64, 8, 2048, 2048, 64, causal=True),
    Shape(2, 8, 4, 4096, 4096, 256, causal=True),
    Shape(4, 32, 32, 2048, 2048, 96, causal=True),
    Shape(1, 32, 8, 256, 32768, 128, causal=False),
    Shape(1, 32, 8, 32, 32768, 128, causal=False),
    Shape(128, 12, 12, 197, 197, 64, causal=False),
    Shape(16, 16, 16, 1024, 1024, 72, causal=False),
    Shape(2, 24, 24, 16384, 77, 64, causal=False),
]


def speed_over_best(label: str, gigaflops: float, calls: Calls, is_brief: bool = False) -> float:
    """Checks and times the calls, of which ours is the last."""
    graphs = {name: replayed(call) for name, call in calls.items()}
    check(label, graphs["ours"](), next(iter(graphs.values()))(), tolerance=0.02)
    *peers, ours = 1.0, *report(label, gigaflops, graphs, is_brief)
    return ours / max(peers)


def everyday() -> None:
    """Over the better of cuDNN and FlashAttention-2."""
    forward, backward = [], []
    for shape in EVERYDAY:
        with side_stream():
            qkv = shape.operands()
            calls = shape.forward_calls(qkv, cuDNN=cudnn, FA2=flash)
            forward.append(speed_over_best(str(shape), shape.gigaflops, calls))
            if shape.keys < LEAST_TRAINED_RATIO * shape.queries:
                work = BACKWARD_WORK * shape.gigaflops
                backward.append(speed_over_best("  backward", work, backward_calls(qkv, **calls)))
    summarise("forward", forward)
    summarise("backward", backward)
    summarise("both", forward + backward)


def draw_shapes(count: int, seed: int = 0) -> list[Shape]:
    """Sizes are log-uniform. A third of the shapes are cross-attention."""
    draw, shapes = random.Random(seed), list[Shape]()
    between = functools.partial(log_uniform, draw)
    while len(shapes) < count:
        kv_heads, queries, is_cross = between(1, 32), between(64, 32768), draw.random() < 1 / 3
        shape = Shape(
            batch=between(1, 64),
            heads=kv_heads * draw.choice([1, 1, 1, 2, 4, 6, 7, 8, 16, 71]),
            kv_heads=kv_heads,
            queries=queries,
            keys=between(64, 32768) if is_cross else queries,
            dim=draw.choice([32, 64, 64, 80, 96, 128, 128, 128, 192, 256]),
            causal=not is_cross and draw.random() < 2 / 3,
        )
        elements = shape.batch * shape.heads * max(queries, shape.keys) * shape.dim
        if shape.heads <= 128 and shape.gigaflops < 2000 and elements < 2**28:
            shapes.append(shape)
    return shapes


def training_step(forward: Callable[[], Tensor], qkv: list[Tensor], d_out: Tensor) -> list[Tensor]:
    out = forward()
    return [out, *torch.autograd.grad(out, qkv, d_out)]


def training_calls(shape: Shape) -> Calls:
    qkv = [each.requires_grad_() for each in shape.operands()]
    forward = shape.forward_calls(qkv, SDPA=F.scaled_dot_product_attention)
    d_out = torch.randn_like(qkv[0])
    return {n: functools.partial(training_step, call, qkv, d_out) for n, call in forward.items()}


def sweep() -> None:
    """Forward and backward together, over the kernel that SDPA chooses."""
    ratios = []
    for shape in draw_shapes(100):
        with side_stream():
            work = (1 + BACKWARD_WORK) * shape.gigaflops
            ratios.append(speed_over_best(str(shape), work, training_calls(shape), is_brief=True))
    summarise("random shapes", ratios)


def wide_heads() -> None:
    """Dim 512, over the kernel that SDPA chooses. Its fused one takes no grouped heads there."""
    for shape in (
        Shape(1, 16, 16, 8192, 8192, 512, causal=True),
        Shape(8, 8, 8, 1000, 1000, 512, causal=False),
        Shape(1, 4, 4, 100, 30000, 320, causal=False),
    ):
        with side_stream():
            calls = shape.forward_calls(shape.operands(), SDPA=F.scaled_dot_product_attention)
            speed_over_best(str(shape), shape.gigaflops, calls)
            work = (1 + BACKWARD_WORK) * shape.gigaflops
            speed_over_best("  with its backward", work, training_calls(shape))


if __name__ == "__main__":
    main([everyday, sweep, wide_heads])
