"""An int8 linear layer and an MXFP4 mixture of experts, each beside its bf16 original."""

import torch
import torch.nn.functional as F

import torchext

device = "cuda" if torch.cuda.is_available() else "cpu"


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16) / shape[-1] ** 0.5


def report(name: str, found: torch.Tensor, expected: torch.Tensor, limit: float) -> None:
    error = (found - expected).norm() / expected.norm()
    print(f"{name}: relative error {error:.2g}")
    assert error < limit


x, weights = random(64, 256), random(512, 256)
(a, a_scale), (b, b_scale) = map(torch.ops.ext.i8_quantize, (x, weights))
report("int8", torch.ops.ext.i8_scaled_dot(a, b.T, a_scale, b_scale.T), x @ weights.T, 0.02)

gate_up, down = random(8, 2 * 128, 256), random(8, 256, 128)
shares, chosen = random(64, 8).softmax(1).topk(2)
gate, up = torch.einsum("th,tkih->tki", x, gate_up[chosen]).chunk(2, -1)
expected = torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, down[chosen], shares)
experts = torchext.MXExperts.from_float(gate_up, down, format="mxfp4")
report("MXFP4 experts", experts(x, chosen, shares), expected, 0.25)
