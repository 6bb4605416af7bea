"""Whole expert layers and quantised linear layers: `python benchmarks/layers.py`.

The peer is bf16: a layer of PyTorch ops that Inductor compiles, or `F.linear`. Ours is not
compiled. Forwards are replayed as CUDA graphs. The figures are calls a second.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from harness import check, main, replayed, report, summarise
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


@torch.compile(dynamic=False)
def inductor_layer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    in_order, order = ids.flatten().sort()
    experts = torch.arange(len(down), device=x.device)
    offs = torch.searchsorted(in_order, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs).chunk(2, 1)
    rows = torch._grouped_mm(F.silu(gate) * up, down.mT, offs)[order.argsort()]
    return (rows.view(*ids.shape, -1).float() * shares[..., None]).sum(1).to(x.dtype)


def experts() -> None:
    ratios = defaultdict(list)
    for layer in LAYERS:
        weights = layer.weights()
        modules = {f: torchext.QuantizedExperts.from_float(*weights, f) for f in FORMATS}
        modules["MXExperts"] = torchext.MXExperts.from_float(*weights)
        for count in (1, 32, 512, 8192):
            x, *routing = layer.tokens(count)
            calls = {
                "Inductor": functools.partial(inductor_layer, x, *weights, *routing),
                "bf16": functools.partial(torchext.moe, x, *weights, *routing),
            } | {name: functools.partial(each, x, *routing) for name, each in modules.items()}
            check("moe", calls["bf16"](), calls["Inductor"]())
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

    fast = functools.partial(torchext.moe, fast=True)
    for layer in LAYERS:
        x, *routing = layer.tokens(16384)
        operands = x, *layer.weights(), *routing
        runs = {"Inductor": inductor_layer, "ours": torchext.moe, "fast": fast}
        calls = {name: functools.partial(step, run, *operands) for name, run in runs.items()}
        check("moe", calls["ours"](), calls["Inductor"](), tolerance=0.02)
        report(f"{layer.experts} experts", 1000, calls)


def linear() -> None:
    weight = torch.randn(14336, 4096, device="cuda", dtype=BF16) / 64
    layers = {f: torchext.QuantizedLinear.from_float(weight, None, f) for f in FORMATS}
    for rows in (1, 32, 256, 4096):
        x = torch.randn(rows, 4096, device="cuda", dtype=BF16)
        calls = {"bf16": functools.partial(F.linear, x, weight)}
        for name, layer in layers.items():
            check(name, layer(x), F.linear(x, layer.dequantize(BF16)), TOLERANCES[name])
            calls[name] = functools.partial(layer, x)
        report(f"{rows} rows", 1000, {name: replayed(call) for name, call in calls.items()})


if __name__ == "__main__":
    main([experts, training, linear])
