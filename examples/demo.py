"""Compiles a small transformer with `backend="ext"`, and compares it with eager and Inductor."""

import copy
import logging
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        print("No GPU: the swapped ops run their CPU definitions, and nothing is timed.")
    device, width, length = ("cuda", 1024, 16384) if on_gpu else ("cpu", 128, 256)
    torch.manual_seed(0)
    model = nn.Sequential(Block(width, 8), Block(width, 8)).to(device, torch.bfloat16)
    x = torch.randn(2, length, width).to(device, torch.bfloat16)

    log = logging.getLogger("torchext")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler(sys.stdout))
    compiled = torch.compile(model, backend="ext", options={"ext.force": not on_gpu})

    ours, eager, exact = compiled(x), model(x), copy.deepcopy(model).float()(x.float())
    print(f"Largest difference from eager: {(ours - eager).abs().max():.3g}")
    errors = [(result - exact).abs().mean() for result in (ours, eager)]
    print(f"Mean error against fp32: ext {errors[0]:.3g}, eager {errors[1]:.3g}")
    if on_gpu:
        from triton.testing import do_bench

        for name, run in (("inductor", torch.compile(model)), ("ext", compiled)):
            print(
                f"{name}: {do_bench(lambda run=run: run(x), rep=500, return_mode='median'):.2f} ms"
            )


if __name__ == "__main__":
    main()
