"""`torchext.moe`, and the ops around its GEMMs."""

import math
import random

import pytest
import torch

import torchext
from tests.moe import eager
from tests.moe.eager import assert_like_eager, outcome, random_operands
from torchext.runtime import driver
from torchext.runtime.op import OPS

ops = torch.ops.ext
ACTIVATIONS = {
    "silu": {},
    "gelu": {"activation": "gelu"},
    "gelu_tanh, interleaved": {"activation": "gelu_tanh", "interleaved": True},
    "relu2, no gate": {"activation": "relu2", "gated": False},
    "gpt-oss": {"interleaved": True, "swiglu": (1.702, 3.0, 1.0)},
    "clamped, split": {"swiglu": (1.0, 3.0, 0.0)},
    "a function": {"activation": torch.tanh},
    "a function, no gate": {"activation": torch.tanh, "gated": False},
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name, trains):
    options = ACTIVATIONS[name]
    operands = random_operands(device, gated=options.get("gated", True), biases=True)
    with torch.set_grad_enabled(trains):
        assert_like_eager(torchext.moe, operands, **options)


@pytest.mark.parametrize("seed", range(10))
def test_random_layers(device, seed, guard_bands):
    draw = random.Random(seed)
    operands = random_operands(
        device,
        tokens=draw.choice([1, 7, 130, 300]),
        top_k=draw.choice([1, 2, 5]),
        experts=draw.choice([1, 3, 9]),
        hidden=draw.choice([40, 128, 35]),
        inner=draw.choice([24, 136, 19]),
        dtype=draw.choice([torch.bfloat16, torch.float16]),
        biases=seed % 2,
    )
    operands["expert_ids"][0] = 0
    if seed % 3 == 0:  # as gpt-oss stores them
        operands |= {
            n: operands[n].detach().mT.contiguous().mT.requires_grad_() for n in ("gate_up", "down")
        }
    assert_like_eager(torchext.moe, operands)


def test_values_at_the_limit_have_eagers_gradient(device):
    """PyTorch's releases differ in that."""
    operands = random_operands(device, tokens=9, hidden=8, inner=8)
    operands["x"].data.fill_(1)
    operands["gate_up"].data[:, [0, 1, 2, 5]] = 3 / 8
    operands["gate_up"].data[:, 7] = -3 / 8
    assert_like_eager(torchext.moe, operands, **ACTIVATIONS["gpt-oss"])


def test_one_expert_takes_every_token_and_the_others_get_zeros(device):
    operands = random_operands(device, tokens=300, biases=True)
    operands["expert_ids"].fill_(2)
    assert_like_eager(torchext.moe, operands)
    _, _, *of_experts, _ = outcome(torchext.moe, operands)
    assert not any(each[[0, 1, 3]].any() for each in of_experts)


@pytest.mark.parametrize("name", ["silu", "a function"])
def test_a_choice_without_an_expert_has_no_effect_whatever_its_weight(device, name):
    operands, options = random_operands(device, biases=True), ACTIVATIONS[name]
    clean = outcome(torchext.moe, operands, **options)
    has_none = (operands["expert_ids"] < 0) | (operands["expert_ids"] >= 4)
    operands["expert_weights"].data[has_none] = math.nan
    operands["expert_ids"][has_none] = 2**40 + 1
    assert all(map(torch.equal, outcome(torchext.moe, operands, **options), clean))


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (5, 0)])
def test_no_choices(device, tokens, top_k):
    out, *gradients = outcome(torchext.moe, random_operands(device, tokens, top_k, biases=True))
    assert out.shape == (tokens, 96) and not any(each.any() for each in (out, *gradients))


@pytest.mark.parametrize("experts", [1, 256, 700, 1100])
@pytest.mark.parametrize("tokens", [1, 170, 171, 2100])
def test_the_sort_is_stable(kernel_device, tokens, experts, guard_bands):
    x = torch.randn(tokens, 16).to(kernel_device, torch.bfloat16)[:, 8:]
    ids = torch.randint(-2, experts + 2, (3, tokens), dtype=torch.int32).to(kernel_device).T
    args = OPS["moe_dispatch"].args(x, ids, experts)
    assert all(map(torch.equal, ops.moe_dispatch(*args), OPS["moe_dispatch"].reference(args)))


def test_the_sum_is_in_fp32(device):
    rows = torch.tensor([256.0, *[0.5] * 8]).to(device, torch.bfloat16)[:, None].expand(9, 8)
    row_of = torch.arange(9, dtype=torch.int32, device=device)[None]
    assert ops.moe_combine(rows, row_of).eq(260).all()


@pytest.mark.only_on("reference", "sm90", "sm100")
@pytest.mark.parametrize("name", ["gpt-oss", "a function"])
def test_fast(device, name):
    operands = random_operands(device, tokens=400, experts=3, biases=True)
    options = ACTIVATIONS[name] | ({"swiglu": (1.702, 70.0, 1.0)} if name == "gpt-oss" else {})
    found, exact = (
        outcome(torchext.moe, operands, fast=True, **options),
        outcome(eager.layer, operands, **options),
    )
    errors = [(a.float() - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]
    assert errors[0] > 0.02 and max(errors) < 0.12


@torch.no_grad()
@pytest.mark.parametrize("interleaved", [False, True])
def test_few_tokens_take_four_launches(kernel_device, interleaved, request):
    with driver.watching() as kernels:
        operands = random_operands(kernel_device, tokens=4, biases=True)
        torchext.moe(**operands, interleaved=interleaved)
    lacks_tma = request.node.callspec.params["kernel_device"] == "sm80"
    assert len(kernels) == (5 if lacks_tma and not interleaved else 4)


@pytest.mark.parametrize("seed", range(8))
def test_the_activation_in_a_gemms_epilogue(kernel_device, seed, guard_bands):
    """Over several tiles each way, with gates that end within a box of TMA."""
    draw = random.Random(seed)
    options = list(ACTIVATIONS.values())[seed % 6]
    operands = random_operands(
        kernel_device,
        tokens=draw.choice([3, 150, 330]),
        experts=draw.choice([1, 3]),
        hidden=draw.choice([72, 136]),
        inner=draw.choice([5, 139, 272]),
        dtype=draw.choice([torch.bfloat16, torch.float16]),
        gated=options.get("gated", True),
        biases=seed % 2,
    )
    for trains in (False, True):
        with torch.set_grad_enabled(trains):
            assert_like_eager(torchext.moe, operands, **options)


def test_only_x_the_pre_activation_and_the_routing_are_saved():
    operands, sizes = random_operands("cpu", tokens=200), []
    kept = {operands[name].data_ptr() for name in ("gate_up", "down")}

    def pack(tensor):
        sizes.append(0 if tensor.data_ptr() in kept else tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        torchext.moe(**operands)
    routing = 3 * 4 * 200 * 2 + 4 * 4
    assert sum(sizes) == 2 * 200 * (96 + 2 * 2 * 64) + routing


def test_fp32_weights_under_autocast():
    operands = random_operands("cpu", dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found = outcome(torchext.moe, operands)
    assert found[0].dtype == torch.bfloat16 and found[2].dtype == torch.float32
    for ours, exact in zip(found, outcome(eager.layer, operands), strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("name", ["gelu_tanh, interleaved", "a function"])
def test_compiling(name, backend):
    compiled = torch.compile(torchext.moe, backend=backend, fullgraph=True)
    for tokens in (20, 33):
        operands = random_operands("cpu", tokens, biases=True)
        assert_like_eager(compiled, operands, **ACTIVATIONS[name])
    with torch.no_grad():
        assert_like_eager(compiled, operands, **ACTIVATIONS[name])


def test_training_follows_eagers_loss():
    def losses(function):
        torch.manual_seed(0)
        operands = random_operands("cpu", 64, hidden=32, inner=16, dtype=torch.float32)
        x, router = operands["x"].detach(), torch.randn(4, 32).div(8).requires_grad_()
        learned, target = [router, operands["gate_up"], operands["down"]], x.roll(1, 1).sin()
        optimizer, found = torch.optim.Adam(learned, lr=3e-3), []
        for _ in range(200):
            weights, ids = (x @ router.T).softmax(1).topk(2)
            with torch.autocast("cpu", torch.bfloat16):
                loss = (function(x, *learned[1:], ids, weights) - target).square().mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            found.append(loss.item())
        return torch.tensor(found)

    ours, theirs = losses(torchext.moe), losses(eager.layer)
    assert ours[-1] < 0.1 * ours[0] and (ours - theirs).abs().max() < 0.02 * ours[0]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"down": torch.zeros(4, 96, 32)}, ValueError, r"\[E, 2 \* I, H\] and \[E, H, I\]"),
        ({"x": torch.zeros(50, 90)}, ValueError, "with the H of x, 90"),
        ({"expert_weights": torch.zeros(50, 3)}, ValueError, r"must be \[T, H\], \[T, top_k\]"),
        ({"expert_ids": torch.zeros(50, 2)}, TypeError, "expert_ids must be torch.int32 or"),
        ({"down_bias": torch.zeros(96)}, ValueError, r"down_bias is \[96\], but must be \[4, 96\]"),
        ({"x": torch.zeros(50, 96)}, TypeError, "x must be torch.bfloat16 or torch.float16"),
        ({"down": torch.zeros(4, 96, 64).half()}, TypeError, "down, to go with x,"),
        ({"activation": "swish"}, ValueError, "activation must be 'silu'"),
        ({"activation": "gelu", "swiglu": (1, 7, 1)}, ValueError, 'swiglu is for a gated "silu"'),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        torchext.moe(**random_operands("cpu") | change)
