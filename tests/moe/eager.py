"""An expert layer in plain PyTorch, and random operands for one."""

import torch
import torch.nn.functional as F

FUNCTIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def activated(inputs, activation="silu", gated=True, interleaved=False, swiglu=None):
    function = FUNCTIONS.get(activation, activation)
    if not gated:
        return function(inputs)
    gate, up = (inputs[:, ::2], inputs[:, 1::2]) if interleaved else inputs.chunk(2, 1)
    if swiglu is None:
        return function(gate) * up
    alpha, limit, offset = swiglu
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + offset)


def layer(
    x, gate_up, down, expert_ids, expert_weights, gate_up_bias=None, down_bias=None, **options
):
    out = torch.zeros_like(x)
    for expert in range(len(down)):
        tokens, ranks = torch.where(expert_ids == expert)
        biases = [None if each is None else each[expert] for each in (gate_up_bias, down_bias)]
        inner = activated(F.linear(x[tokens], gate_up[expert], biases[0]), **options)
        results = F.linear(inner, down[expert], biases[1]) * expert_weights[tokens, ranks, None]
        out = out.index_add(0, tokens, results.to(x.dtype))
    return out


def random_operands(
    device, tokens=50, top_k=2, experts=4, hidden=96, inner=64, dtype=None, gated=True, biases=False
):
    """By name. Some ids repeat within a token, and some name no expert."""
    width = inner * (1 + gated)
    values = {
        "x": torch.randn(tokens, hidden) + 0.3,
        "gate_up": torch.randn(experts, width, hidden) * 2 * hidden**-0.5,
        "down": torch.randn(experts, hidden, inner) * inner**-0.5,
    }
    if biases:
        values |= {
            "gate_up_bias": torch.randn(experts, width),
            "down_bias": torch.randn(experts, hidden),
        }
    operands = {name: t.to(device, dtype or torch.bfloat16) for name, t in values.items()}
    operands["expert_weights"] = torch.rand(tokens, top_k).to(device)
    operands = {name: each.requires_grad_() for name, each in operands.items()}
    return operands | {"expert_ids": torch.randint(-1, experts + 1, (tokens, top_k)).to(device)}


def outcome(function, operands, **options):
    """The result, and each gradient that is wanted."""
    out = function(**operands, **options)
    learned = [each for each in operands.values() if each.requires_grad and out.requires_grad]
    generator = torch.Generator().manual_seed(1)
    d_out = torch.randn(out.shape, generator=generator, device="cpu").bfloat16().to(out)
    return [out.detach(), *(torch.autograd.grad(out, learned, d_out) if learned else ())]


def assert_like_eager(function, operands, **options):
    """Its error from float64 is within 1.5 times eager's in norm, and 3 times in the largest."""
    wide = {
        name: each.detach().double().requires_grad_(each.requires_grad)
        if each.is_floating_point()
        else each
        for name, each in operands.items()
    }
    runs = (function, operands), (layer, operands), (layer, wide)
    for found, usual, exact in zip(*(outcome(*run, **options) for run in runs), strict=True):
        assert found.dtype == usual.dtype and found.shape == exact.shape
        error, usual_error = ((each - exact).abs() for each in (found, usual))
        floor = torch.finfo(operands["x"].dtype).eps / 2 * exact.abs()
        assert error.norm() <= 1.5 * usual_error.norm() + floor.norm()
        assert not error.numel() or error.max() <= 3 * usual_error.max() + floor.max()
