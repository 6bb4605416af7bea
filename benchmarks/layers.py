"""Whole expert layers and quantised linear layers: `python benchmarks/layers.py`.

The peer is bf16: a layer of PyTorch ops that Inductor compiles, or `F.linear`. Ours is not
compiled. Forwards are replayed as CUDA graphs. The figures are calls a second.
"""

import functools
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from harness import check, log_uniform, main, replayed, report, summarise
from torch import Tensor

import torchext

BF16 = torch.bfloat16
FORMATS = ["fp8_block", "int4", "nvfp4", "mxfp4"]
# Many tokens are rounded to e4m3 beside FP8 weights, by 2.7% of a value in each GEMM.
TOLERANCES = dict.fromkeys(FORMATS, 0.01) | {"fp8_block": 0.06}


class Layer(NamedTuple):
    experts: int
    hidden: int
    inner: int
    top_k: int

    def weights(self) -> list[Tensor]:
        shapes = (2 * self.inner, self.hidden), (self.hidden, self.inner)
        return [torch.randn(self.experts, *s, device="cuda", dtype=BF16) / 50 for s in shapes]

    def tokens(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        logits = torch.randn(count, self.experts) + 0.2 * torch.randn(self.experts)
        largest, ids = logits.cuda().topk(self.top_k)
        x = torch.randn(count, self.hidden, device="cuda", dtype=BF16)
        return x, ids, largest.softmax(1).to(BF16)


LAYERS = [Layer(32, 2880, 2880, 4), Layer(128, 2048, 768, 8)]  # gpt-oss's and Qwen3's


def eager_layer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    in_order, order = ids.flatten().sort()
    experts = torch.arange(len(down), device=x.device)
    offs = torch.searchsorted(in_order, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs).chunk(2, 1)
    rows = torch._grouped_mm(F.silu(gate) * up, down.mT, offs)[order.argsort()]
    return (rows.view(*ids.shape, -1).float() * shares[..., None]).sum(1).to(x.dtype)


inductor_layer = torch.compile(eager_layer, dynamic=False)


def experts() -> None:
    ratios = defaultdict(list)
    for layer in LAYERS:
        weights = layer.weights()
        modules = {f: torchext.QuantizedExperts.from_float(*weights, f) for f in FORMATS}
        modules["MXExperts"] = torchext.MXExperts.from_float(*weights)
        modules["fast"] = torchext.MXExperts.from_float(*weights, fast=True)
        for count in (1, 32, 512, 8192):
            x, *routing = layer.tokens(count)
            calls = {
                "Inductor": functools.partial(inductor_layer, x, *weights, *routing),
                "bf16": functools.partial(torchext.moe, x, *weights, *routing),
            } | {name: functools.partial(each, x, *routing) for name, each in modules.items()}
            check("moe", calls["bf16"](), calls["Inductor"]())
            check("fast", calls["fast"](), calls["MXExperts"](), TOLERANCES["fp8_block"])
            for name in FORMATS:
                held = modules[name].dequantize(BF16)
                check(name, calls[name](), inductor_layer(x, *held, *routing), TOLERANCES[name])
            graphs = {name: replayed(call) for name, call in calls.items()}
            speeds = report(f"{layer.experts} experts, {count}", 1000, graphs)
            for name, ratio in zip(list(calls)[1:], speeds, strict=True):
                ratios[f"{name}, {count} tokens"].append(ratio)
    for label, each in ratios.items():
        summarise(label, each)


def training() -> None:
    def step(run: Callable[..., Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
        learned = [each.requires_grad_() for each in operands if each.is_floating_point()]
        return torch.autograd.grad(run(*operands), learned, operands[0].detach())

    fast, ratios = functools.partial(torchext.moe, fast=True), defaultdict(list)
    for layer in LAYERS:
        x, *routing = layer.tokens(16384)
        operands = x, *layer.weights(), *routing
        runs = {"Inductor": inductor_layer, "ours": torchext.moe, "fast": fast}
        calls = {name: functools.partial(step, run, *operands) for name, run in runs.items()}
        check("moe", calls["ours"](), calls["Inductor"](), tolerance=0.02)
        speeds = report(f"{layer.experts} experts", 1000, calls)
        for name, ratio in zip(list(calls)[1:], speeds, strict=True):
            ratios[name].append(ratio)
        routing[0].zero_()
        report("  all on one expert", 1000, calls)
    for label, each in ratios.items():
        summarise(label, each)


def _time_linear(n: int, k: int, all_rows: Sequence[int], is_brief: bool = False) -> list[float]:
    """Returns each format's speed for the last of the rows."""
    weight = torch.randn(n, k, device="cuda", dtype=BF16) / 64
    layers = {f: torchext.QuantizedLinear.from_float(weight, None, f) for f in FORMATS}
    for rows in all_rows:
        x = torch.randn(rows, k, device="cuda", dtype=BF16)
        calls = {"bf16": functools.partial(F.linear, x, weight)}
        for name, layer in layers.items():
            check(name, layer(x), F.linear(x, layer.dequantize(BF16)), TOLERANCES[name])
            calls[name] = functools.partial(layer, x)
        graphs = {name: replayed(call) for name, call in calls.items()}
        speeds = report(f"{rows} x {n} x {k}", 1000, graphs, is_brief=is_brief)
    return speeds


def linear() -> None:
    _time_linear(14336, 4096, (1, 32, 256, 4096))


def linear_sweep() -> None:
    draw, speeds = random.Random(0), []
    for _ in range(16):
        n, k = log_uniform(draw, 1024, 32768, 8), log_uniform(draw, 1024, 16384, 128)
        speeds.append(_time_linear(n, k, [log_uniform(draw, 1, 4096)], is_brief=True))
    for name, each in zip(FORMATS, zip(*speeds, strict=True), strict=True):
        summarise(name, list(each))


def experts_sweep() -> None:
    """Over the layer that is not compiled. In every third, one expert gets most of the tokens."""
    draw, speeds = random.Random(0), []
    for case in range(12):
        sizes = log_uniform(draw, 1024, 5120, 128), log_uniform(draw, 384, 3072, 128)
        layer = Layer(log_uniform(draw, 8, 160), *sizes, top_k=draw.choice([1, 2, 4, 6, 8]))
        weights, (x, ids, shares) = layer.weights(), layer.tokens(log_uniform(draw, 1, 16384))
        if is_lopsided := case % 3 == 0:
            ids[torch.rand_like(shares) < 0.8] = 1
        calls = {
            "eager": functools.partial(eager_layer, x, *weights, ids, shares),
            "bf16": functools.partial(torchext.moe, x, *weights, ids, shares),
        }
        check("moe", calls["bf16"](), calls["eager"]())
        for name in FORMATS[:2]:
            module = torchext.QuantizedExperts.from_float(*weights, name)
            calls[name] = functools.partial(module, x, ids, shares)
            exact = eager_layer(x, *module.dequantize(BF16), ids, shares)
            check(name, calls[name](), exact, TOLERANCES[name])
        label = f"{tuple(layer)}, {len(x)}{', lopsided' * is_lopsided}"
        graphs = {name: replayed(call) for name, call in calls.items()}
        speeds.append(report(label, 1000, graphs, is_brief=True))
    for name, each in zip(list(calls)[1:], zip(*speeds, strict=True), strict=True):
        summarise(name, list(each))


if __name__ == "__main__":
    main([experts, training, linear, experts_sweep, linear_sweep])
