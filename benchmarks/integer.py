"""The integer ops beside their peers: `python benchmarks/integer.py [section ...]`.

docs/performance.md gives the method and the results.
"""

import copy
import functools
from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
from harness import (
    check,
    host_microseconds,
    main,
    only_reading,
    replayed,
    report,
    sm80_kernels,
    summarise,
)
from torch import Tensor

from torchext.gemm.kernels import integer_sm80

ops = torch.ops.ext
LARGE = [(4096, 14336, 4096), (4096, 4096, 4096), (8192, 8192, 8192)]


def random_integers(dtype: torch.dtype, *shape: int) -> Tensor:
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(256, size, dtype=torch.uint8, device="cuda").view(dtype)


def layer(m: int, n: int, k: int) -> tuple[Tensor, Tensor, Callable[[], Tensor]]:
    """The operands of a W8A8 layer, and a checked call of the fused op."""
    a, b = random_integers(torch.int8, m, k), random_integers(torch.int8, n, k).T
    a_scale, b_scale = torch.rand(m, 1, device="cuda") / 64, torch.rand(n, device="cuda") / 64
    bias = torch.randn(n, device="cuda", dtype=torch.bfloat16)
    fused = functools.partial(ops.i8_scaled_dot, a, b, a_scale, b_scale, bias)
    sums = torch._int_mm(F.pad(a, (0, 0, 0, 32)), b)[:m]
    check(f"{m}, {n}, {k}", fused(), sums * a_scale * b_scale + bias, tolerance=0.003)
    return a, b, fused


def many_rows() -> None:
    """TOP/s."""
    ratios = []
    for m, n, k in LARGE:
        a, b, fused = layer(m, n, k)
        calls = {"_int_mm": functools.partial(torch._int_mm, a, b), "fused": fused}
        calls["i8_dot"] = functools.partial(ops.i8_dot, a, b)
        assert torch.equal(calls["_int_mm"](), calls["i8_dot"]())
        ratios.append(report(f"{m}, {n}, {k}", 2 * m * n * k / 1e9, calls)[0])
    summarise("fused", ratios)


def some_rows() -> None:
    """TOP/s."""
    for m, n, k in [(256, 14336, 4096)]:
        a, b, fused = layer(m, n, k)
        calls = {"_int_mm": functools.partial(torch._int_mm, a, b), "fused": fused}
        report(f"{m}, {n}, {k}", 2 * m * n * k / 1e9, {n: replayed(c) for n, c in calls.items()})


def few_rows() -> None:
    """GB/s of int8 weights."""
    ratios, n, k = [], 14336, 4096
    for m in (1, 32):
        a, b, fused = layer(m, n, k)
        linear = functools.partial(F.linear, a.bfloat16(), b.T.bfloat16())
        calls = {"bf16": linear, "fused": fused, "reading": only_reading(b.T)}
        graphs = {name: replayed(call) for name, call in calls.items()}
        ratios.append(report(f"{m}, {n}, {k}", n * k / 1e6, graphs)[0])
    summarise("fused", ratios)


def wide_integers() -> None:
    """TOP/s at 4096 cubed, on values of the whole range and on those of one byte."""
    import cupy

    for dtype in (torch.int16, torch.int32, torch.int64):
        a, b = random_integers(dtype, 2, 4096, 4096)
        calls = {
            "CuPy": functools.partial(cupy.matmul, cupy.from_dlpack(a), cupy.from_dlpack(b)),
            "ours": functools.partial(ops.int_dot, a, b),
            "small": functools.partial(ops.int_dot, *(x.to(torch.int8).to(dtype) for x in (a, b))),
        }
        assert torch.equal(torch.from_dlpack(calls["CuPy"]()), calls["ours"]())
        report(str(dtype), 2 * 4096**3 / 1e9, calls)


def portable() -> None:
    """TOP/s of the sm80 kernel, fused, by the registers that a thread's accumulator may take."""
    ratios = []
    for m, n, k in LARGE:
        a, b, _ = layer(m, n, k)
        calls = {"_int_mm": functools.partial(torch._int_mm, a, b)}
        for registers in (integer_sm80.ACCUMULATOR_REGISTERS, 64, 32):
            with (
                sm80_kernels(),
                mock.patch.object(integer_sm80, "ACCUMULATOR_REGISTERS", registers),
            ):
                calls[f"{registers}:"] = replayed(layer(m, n, k)[2])
        ratios.append(report(f"{m}, {n}, {k}", 2 * m * n * k / 1e9, calls)[0])
    summarise("sm80", ratios)


def quantizing() -> None:
    """GB/s read and written."""
    x = torch.randn(16384, 4096, device="cuda", dtype=torch.bfloat16)
    q, scale = ops.i8_quantize(x)
    check("i8_quantize", q * scale, x)
    source, target = random_integers(torch.uint8, 2, 3 * x.numel() // 2)
    calls = {"copy": lambda: target.copy_(source), "ours": lambda: ops.i8_quantize(x)}
    report("16384, 4096", 3 * x.numel() / 1e6, calls)


def host() -> None:
    """Microseconds that the host spends on a call."""
    a, b, fused = layer(128, 128, 128)
    x, wide = a.bfloat16(), a.int()
    calls = {
        "_int_mm": lambda: torch._int_mm(a, b),
        "i8_dot": lambda: ops.i8_dot(a, b),
        "i8_scaled_dot": fused,
        "i8_quantize": lambda: ops.i8_quantize(x),
        "int_dot, int32": lambda: ops.int_dot(wide, wide),
    }
    times = host_microseconds(calls)
    for name, time in times.items():
        print(f"{name:28} {time:.1f}  {time / times['_int_mm']:.2f}x")


def llama() -> None:
    """Tokens a second through two layers of Llama 3 8B's size, quantised by torchao."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        num_hidden_layers=2, intermediate_size=14336, num_key_value_heads=8, vocab_size=1000
    )
    with torch.device("cuda"):
        model = LlamaModel(config).bfloat16().eval()
    quantize_(model, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    tokens = torch.randint(1000, (8, 512), device="cuda")
    calls = {}
    for backend in ("inductor", "ext"):
        compiled = torch.compile(copy.copy(model), backend=backend, fullgraph=True)
        calls[backend] = functools.partial(torch.no_grad(compiled), tokens, use_cache=False)
    check("Llama", calls["ext"]()[0], calls["inductor"]()[0], tolerance=0.1)
    report("8 x 512 tokens", 1000 * tokens.numel(), calls)


if __name__ == "__main__":
    main([many_rows, some_rows, few_rows, wide_integers, portable, quantizing, host, llama])
