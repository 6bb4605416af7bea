"""What an expert layer's GEMMs take over: gathering the tokens, the activation, and quantising."""

import json
import random

import pytest
import torch

import torchext
from tests.conftest import SEED
from tests.gemm.grouped.token_rounding import in_fp8_blocks
from tests.moe import eager
from tests.moe.eager import assert_like_eager, outcome, random_operands
from tests.moe.test_layer import ACTIVATIONS
from torchext import MXExperts, QuantizedExperts
from torchext.moe import reference
from torchext.moe.args import GatheredProductArgs
from torchext.runtime import driver
from torchext.runtime.op import run_by_name

pytestmark = pytest.mark.usefixtures("guard_bands")
hopper = pytest.mark.only_on("sm90")
ops = torch.ops.ext
NAMED = list(ACTIVATIONS)[:6]


def frozen(operands):
    """Splits them into the weights, the options that are tensors, and a call's arguments."""
    named = {name: each.detach() for name, each in operands.items()}
    weights = named.pop("gate_up"), named.pop("down")
    inputs = [named.pop(name) for name in ("x", "expert_ids", "expert_weights")]
    return weights, named, inputs


def relative_errors(found, exact):
    """Of each token."""
    errors, norms = (each.norm(dim=1) for each in (found.double() - exact, exact))
    return errors / norms.clamp(min=norms.mean() / 100)


@hopper
@pytest.mark.parametrize("seed", range(6))
def test_the_loader_gathers_many_tokens(kernel_device, set_sms, planned_launches, seed):
    """Rows end within a step, and K is too short or long enough for an epilogue's parts."""
    draw, options = random.Random(f"{SEED}{seed}"), ACTIVATIONS[NAMED[seed]]
    operands = random_operands(
        kernel_device,
        tokens=draw.randint(420, 480),
        experts=draw.choice([2, 5]),
        hidden=draw.choice([72, 328, 1160]),
        inner=draw.choice([40, 264]),
        dtype=draw.choice([torch.bfloat16, torch.float16]),
        gated=options.get("gated", True),
        biases=seed % 2,
    )
    padded = torch.nn.functional.pad(operands["x"].detach(), (0, 8), value=torch.nan)
    operands["x"] = padded[:, :-8].requires_grad_()
    set_sms(2)
    with torch.no_grad():
        assert_like_eager(torchext.moe, operands, **options)
    names = [each.source.name.removeprefix("ext_") for each in planned_launches]
    assert names[2:] == ["moe_activated_gemm_sm90", "grouped_gemm_sm90", "moe_combine"]
    assert json.loads(planned_launches[2].source.config)["kGathers"]
    assert_like_eager(torchext.moe, operands, **options)


@pytest.mark.only_on("sm90", "sm100", "sm103")
@pytest.mark.parametrize("name", NAMED)
def test_training_has_no_pass_for_the_activation(kernel_device, name):
    options = ACTIVATIONS[name]
    operands = random_operands(kernel_device, gated=options.get("gated", True), biases=True)
    with driver.watching() as kernels:
        outcome(torchext.moe, operands, **options)
    passes = [each.rpartition("_")[0] for each in kernels if "activate" in each]
    assert passes == ["ext_moe_activated_gemm", "ext_moe_activated_gemm_backward"]


@hopper
def test_one_token_splits_k_within_its_four_launches(kernel_device, set_sms, planned_launches):
    operands = random_operands(kernel_device, 1, top_k=1, hidden=1024, inner=1024, biases=True)
    operands["expert_ids"].fill_(2)
    set_sms(64)
    with torch.no_grad():
        assert_like_eager(torchext.moe, operands)
    assert [each.grid.cluster for each in planned_launches] == [1, 2, 2, 1]


@pytest.mark.parametrize("format", ["int4", "fp8_block"])
@pytest.mark.parametrize("name", NAMED)
def test_quantised_experts_take_four_launches(kernel_device, name, format):
    options = ACTIVATIONS[name]
    operands = random_operands(kernel_device, 4, gated=options.get("gated", True), biases=True)
    weights, biases, (x, *routing) = frozen(operands)
    experts = QuantizedExperts.from_float(*weights, format, **biases, **options)
    with driver.watching() as kernels:
        found = experts(x, *routing)
    wide = {name: each.double() for name, each in biases.items()}
    exact = eager.layer(x.double(), *experts.dequantize(torch.float64), *routing, **wide, **options)
    assert relative_errors(found, exact).max() < 2**-7
    assert len([each for each in kernels if "copy" not in each]) == 4


@hopper
@pytest.mark.parametrize("format", ["fp8_block", "fp8_row"])
@pytest.mark.parametrize("name", ["silu", "gpt-oss", "relu2, no gate"])
def test_fp8_experts_quantise_each_token_once(kernel_device, set_sms, name, format):
    """I ends within a block of 128, and the gate's blocks lie otherwise than up's would in one."""
    options, gated = ACTIVATIONS[name], ACTIVATIONS[name].get("gated", True)
    operands = random_operands(
        kernel_device, 400, experts=3, hidden=288, inner=160, gated=gated, biases=True
    )
    weights, biases, (x, ids, shares) = frozen(operands)
    weights[0][:, 160:] *= 7
    x *= torch.rand(len(x), 1).mul(4).exp2().to(x) / 4
    experts = QuantizedExperts.from_float(*weights, format, **biases, **options)
    set_sms(2)
    with driver.watching() as kernels:
        found = experts(x, ids, shares)
    assert kernels[2:] == [
        "ext_fp8_quantize_blocks",
        "ext_moe_activated_fp8_gemm_sm90",
        "ext_fp8_gemm_sm90",
        "ext_moe_combine",
    ]
    exact = eager.layer(
        in_fp8_blocks(x),
        *experts.dequantize(torch.float64),
        ids,
        shares,
        **{name: each.double() for name, each in biases.items()},
        activation=lambda inputs: in_fp8_blocks(eager.activated(inputs, **options)),
        gated=False,
    )
    # Unrounded activations would be 2.7% off. Few of them lie so near a tie as to round otherwise.
    errors = relative_errors(found, exact)
    assert errors.mean() < 0.005 and errors.max() < 0.05


@hopper
def test_a_token_that_is_not_finite_keeps_to_its_row_in_fp8(kernel_device):
    weights, _, (x, ids, shares) = frozen(random_operands(kernel_device, 120, experts=2))
    experts = QuantizedExperts.from_float(*weights, "fp8_block")
    ids[7] = 1
    clean = experts(x, ids, shares)
    x[7, 5] = torch.inf
    found = experts(x, ids, shares)
    assert found[7].isnan().all()
    found[7] = clean[7]
    assert torch.equal(found, clean)


@hopper
@pytest.mark.parametrize("is_out_of_range", [False, True])
@pytest.mark.parametrize("form", ["M-grouped", "K-grouped a", "K-grouped b"])
def test_gathering_while_quantising_changes_no_bit(kernel_device, form, is_out_of_range):
    x = torch.randn(150, 96).to(kernel_device, torch.bfloat16)
    ids = torch.randint(-1, 2, (150, 3), device=kernel_device)
    if is_out_of_range:
        x[:100, :32] *= 2.0**-20
    _, offs, _, choice_of = ops.moe_dispatch(x, ids, 2, gathers=False)
    other = torch.randn(*((2, 96) if form == "M-grouped" else (450,)), 64).to(x)
    a, b = {"M-grouped": (x, other), "K-grouped a": (x.T, other), "K-grouped b": (other.mT, x)}[
        form
    ]
    args = GatheredProductArgs(a, b, offs, choice_of, gathers="b" if b is x else "a")
    (expected,) = reference.gathered_product(args, run=run_by_name)
    with driver.watching() as kernels:
        assert torch.equal(ops.moe_gathered_product(*args), expected)
    assert kernels.index("ext_moe_gather") > kernels.index("ext_rowwise_gemm_sm90")


@hopper
@pytest.mark.parametrize("tokens", [70, 400])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_fast_mx_experts_leave_a_wide_group_to_the_exact_gemm(kernel_device, format, tokens):
    """Only the second expert gets tokens whose blocks lie too far apart for one scale."""
    operands = random_operands(kernel_device, tokens, top_k=1, experts=2, hidden=160)
    weights, _, (x, ids, shares) = frozen(operands)
    ids.random_(2)
    is_wide = ids[:, 0] == 1
    x[is_wide, :32] *= 2.0**20
    weights[0][..., :32] = 0
    experts = MXExperts.from_float(*weights, format, fast=True)
    with driver.watching() as kernels:
        found = experts(x, ids, shares)
    assert "ext_mx_quantize" not in kernels
    experts.fast = False
    errors = relative_errors(found, experts(x, ids, shares).double())
    assert errors[is_wide].mean() < 0.035 < errors[~is_wide].mean() < 0.06


@pytest.mark.parametrize("format", ["fp8_block", "int4", "mxfp4"])
def test_a_state_dict_has_the_gate_and_up_apart(format):
    """The module holds their rows in turn."""
    first, second = (frozen(random_operands("cpu", biases=True)) for _ in range(2))
    saved, loaded, assigned = (
        QuantizedExperts.from_float(*weights, format, **biases)
        for weights, biases, _ in (first, second, second)
    )
    state = {name: each.contiguous() for name, each in saved.state_dict().items()}
    alone = torchext.QuantizedLinear.from_float(first[0][0][3, 64:], None, format).state_dict()
    for name, each in alone.items():
        assert torch.equal(state[f"gate_up.{name}"][3, 1].view(torch.uint8), each.view(torch.uint8))
    loaded.load_state_dict(state), assigned.load_state_dict(state, assign=True)
    assert all(torch.equal(each(*first[2]), saved(*first[2])) for each in (loaded, assigned))
    assert (
        assigned.gate_up.gemm_operands().data.data_ptr() == assigned.gate_up.data_bytes.data_ptr()
    )
