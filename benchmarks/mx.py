"""The ragged products beside bf16 `torch._grouped_mm`: `python benchmarks/mx.py [section ...]`.

docs/performance.md gives the method and the results.
"""

import collections
import functools
from collections.abc import Callable, Iterator

import torch
from harness import Calls, check, main, only_reading, replayed, report, sm80_kernels, summarise
from torch import Tensor

import torchext

ops = torch.ops.ext
LAYERS = [(32, 5760, 2880), (128, 1536, 2048), (32, 4096, 7168)]  # experts, N, K
# What quantising costs, against the bf16 result.
TOLERANCES = {"mxfp8": 0.04, "mxfp4": 0.13}


def problems(mean: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """x, w as [E, N, K], and offs."""
    for experts, n, k in LAYERS:
        generator = torch.Generator().manual_seed(0)
        shares = torch.exp(0.5 * torch.randn(experts, generator=generator))
        ids = torch.multinomial(shares, experts * mean, replacement=True, generator=generator)
        offs = ids.bincount(minlength=experts).cumsum(0).int().cuda()
        x, w = (
            torch.randn(s, device="cuda", dtype=torch.bfloat16)
            for s in ((len(ids), k), (experts, n, k))
        )
        yield x, w / 50, offs


def product(
    x: Tensor,
    w: Tensor,
    offs: Tensor,
    x_format: str,
    w_format: str,
    fast: bool = False,
    folds: bool = False,
) -> Callable[[], Tensor]:
    """Checked, and captured in a graph."""
    data, scale = ops.mx_quantize(w, w_format)
    data, scale = torchext.mx_fold(data, scale) if folds else (data, scale)
    tokens, x_scale = (
        (x, None) if x_format == "bf16" else ops.mx_quantize(x, x_format, "rceil", True, offs)
    )
    arguments = tokens, data.mT, offs, x_scale, ops.swizzle_scales(scale)
    call = replayed(functools.partial(ops.ragged_matmul, *arguments, fast=fast))
    check(
        f"{x_format} x {w_format}", call(), torch._grouped_mm(x, w.mT, offs), TOLERANCES[w_format]
    )
    # A graph does not keep its inputs alive.
    return lambda: (arguments, call())[1]


def compare_layers(mean: int, calls_for: Callable[..., Calls], products: int = 1) -> None:
    """TFLOP/s."""
    ratios = collections.defaultdict(list)
    for x, w, offs in problems(mean):
        calls = calls_for(x, w, offs)
        found = report(f"{list(w.shape)}", 2 * products * len(x) * w[0].numel() / 1e9, calls)
        for name, ratio in zip(list(calls)[1:], found, strict=True):
            ratios[name].append(ratio)
    for name, each in ratios.items():
        summarise(name, each)


def exact_calls(x: Tensor, w: Tensor, offs: Tensor) -> Calls:
    return {
        "bf16": replayed(functools.partial(torch._grouped_mm, x, w.mT, offs)),
        "ours-bf16": replayed(functools.partial(ops.ragged_matmul, x, w.mT, offs)),
        "8x8": product(x, w, offs, "mxfp8", "mxfp8"),
        "16x4": product(x, w, offs, "bf16", "mxfp4"),
    }


def rows_4() -> None:
    def calls_for(x: Tensor, w: Tensor, offs: Tensor) -> Calls:
        calls = exact_calls(x, w, offs)
        with sm80_kernels():
            calls["sm80-8x8"] = product(x, w, offs, "mxfp8", "mxfp8")
            calls["sm80-16x4"] = product(x, w, offs, "bf16", "mxfp4")
        live = int(offs.diff(prepend=offs.new_zeros(1)).count_nonzero()) * w[0].numel() // 32
        for bits in (8, 4):
            weights = w.view(torch.uint8).flatten()[: live * (4 * bits + 1)]
            calls[f"reading-{bits}"] = replayed(only_reading(weights))
        return calls

    compare_layers(4, calls_for)


def with_fast_calls(x: Tensor, w: Tensor, offs: Tensor) -> Calls:
    return exact_calls(x, w, offs) | {
        "fast-8x8": product(x, w, offs, "mxfp8", "mxfp8", fast=True),
        "folded-8x8": product(x, w, offs, "mxfp8", "mxfp8", fast=True, folds=True),
        "fast-8x4": product(x, w, offs, "mxfp8", "mxfp4", fast=True),
    }


def rows_64() -> None:
    compare_layers(64, with_fast_calls)


def rows_512() -> None:
    compare_layers(512, with_fast_calls)


def training() -> None:
    """The forward and the backward, with 2,048 rows an expert."""

    def calls_for(x: Tensor, w: Tensor, offs: Tensor) -> Calls:
        learned, d_out = (
            (x.requires_grad_(), w.requires_grad_()),
            x.new_empty(len(x), w.shape[1]).normal_(),
        )

        def step(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
            return torch.autograd.grad(function(x, w.mT, offs), learned, d_out)

        fast = functools.partial(torchext.mx_grouped_mm, fast=True)
        functions = {"bf16": torch._grouped_mm, "ours-bf16": ops.ragged_matmul, "fast": fast}
        calls = {name: functools.partial(step, function) for name, function in functions.items()}
        for name, call in calls.items():
            check(name, call(), calls["bf16"](), TOLERANCES["mxfp8"])
        return calls

    compare_layers(2048, calls_for, products=3)


def quantizing() -> None:
    """GB/s read and written, with swizzled scales."""
    x = torch.randn(16384, 4096, device="cuda", dtype=torch.bfloat16)
    offs = torch.randint(len(x), (32,), device="cuda").sort().values.int()
    offs[-1] = len(x)
    for format, bits in (("mxfp8", 8), ("mxfp4", 4)):
        moved = x.numel() * (64 + 4 * bits + 1) // 32
        source, target = x.new_empty(2, moved // 4).normal_()
        dense = functools.partial(ops.mx_quantize, x, format, swizzle=True)
        check(format, ops.mx_dequantize(*dense(), x.dtype, True), x, TOLERANCES[format])
        calls = {"copy": functools.partial(target.copy_, source), "dense": dense}
        report(format, moved / 1e6, calls | {"ragged": functools.partial(dense, offs=offs)})


if __name__ == "__main__":
    main([rows_4, rows_64, rows_512, training, quantizing])
