"""`ragged_matmul` with many 16-bit tokens by quantised weights, with `quantize_x` and without."""

import random

import pytest
import torch

import torchext
from tests.blackwell.test_kernels import both, every_completion, last_launch
from tests.conftest import SEED
from tests.gemm.grouped.accuracy import assert_within, offsets, ops
from tests.gemm.grouped.test_quantized_linear import spread_weight
from tests.gemm.grouped.token_rounding import products, rounded_tokens, spread_tokens
from tests.sim import simulate
from torchext.gemm.kernels.mx import MANY_TOKENS
from torchext.quant.standard import QuantizedWeight, quantize_weight, rows_in_turn

pytestmark = pytest.mark.usefixtures("guard_bands")
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
KINDS = {
    "fp8_block": "kind::mxf8f6f4",
    "fp8_row": "kind::mxf8f6f4",
    "mxfp8": "kind::mxf8f6f4",
    "mxfp4": "kind::mxf4.",
    "nvfp4": "kind::mxf4nvf4",
}
every_format = pytest.mark.parametrize("format", KINDS)


def multiplier(weight, sizes):
    data, name, scale, row_scale = weight.for_gemms()
    return lambda x, **options: ops.ragged_matmul(
        x, data.mT, offsets(sizes), w_scale=scale, format=name, row_scale=row_scale, **options
    )


def assert_accurate(found, x, weight, sizes, bias=None):
    weights = rows_in_turn(weight.dequantize())
    exact = products(x, weights, sizes)
    if bias is not None:
        exact[: sum(sizes)] += bias.double().repeat_interleave(torch.tensor(sizes), 0)
    assert_within(found, exact, products(x.abs(), weights.abs(), sizes), 2**-13)


@every_completion
@every_format
@pytest.mark.one_in(5)
def test_random_problems(format, completion):
    draw = random.Random(f"{SEED}{format}{completion}")
    for sms in (2, 4):
        sizes = [draw.randint(1, 40), draw.randint(700, 900), 0, draw.randint(100, 300)]
        n, k = draw.randint(1, 200), 64 * draw.randint(1, 9) - 32 * ("fp8" in format)
        weight = quantize_weight(spread_weight(len(sizes), 2, n, k), format)
        x, bias = spread_tokens(sum(sizes) + draw.randrange(300), k), torch.randn(len(sizes), 2 * n)
        x[sum(sizes) :] = torch.nan
        multiply = multiplier(weight, sizes)
        with simulate("sm100", draw.getrandbits(32), completion=completion, sms=sms) as simulation:
            found = multiply(x, bias=bias, quantize_x=True)
        last_launch(simulation, "ext_mx_gemm_sm100", KINDS[format])
        assert len(simulation.launches) == 2
        assert_accurate(found, rounded_tokens(x, format), weight, sizes, bias)


@both
@every_format
@pytest.mark.one_in(5)
def test_a_long_sum_of_saturated_codes_in_fp16(format, architecture):
    weight = quantize_weight(torch.full((1, 1, 16, 8192), 0.37), format)
    x, sizes = torch.full((MANY_TOKENS, 8192), 1.1).half(), [MANY_TOKENS]
    multiply = multiplier(weight, sizes)
    with simulate(architecture) as simulation:
        found = multiply(x, quantize_x=True, out_dtype=F32)
    last_launch(simulation, "ext_mx_gemm_sm100", KINDS[format])
    assert_accurate(found, rounded_tokens(x, format), weight, sizes)


@every_format
@pytest.mark.one_in(3)
def test_extreme_tokens_keep_to_their_own_rows(format):
    weight, sizes = quantize_weight(spread_weight(1, 1, 40, 256), format), [MANY_TOKENS]
    x = spread_tokens(MANY_TOKENS, 256)
    x[0, 200], x[1, 7], x[2], x[3, :64] = torch.nan, torch.inf, 0, 0
    x[4] *= 2.0**100
    x[5] *= 2.0**-90
    multiply = multiplier(weight, sizes)
    with simulate("sm100"):
        found = multiply(x, quantize_x=True)
    assert found[:2].isnan().all() and not found[2].any()
    assert_accurate(found[2:], rounded_tokens(x[2:], format), weight, [MANY_TOKENS - 2])


def test_block_scales_that_are_zero_or_far_apart():
    codes = torch.randn(1, 1, 128, 640).to(torch.float8_e4m3fn)
    weight = QuantizedWeight("fp8_block", codes, torch.tensor([[[[1e-12, 0, 3e6, 0.7, 1e-3]]]]))
    x, sizes = spread_tokens(MANY_TOKENS, 640), [MANY_TOKENS]
    x[0, 128:], x[1, 256:384] = 0, 0
    multiply = multiplier(weight, sizes)
    with simulate("sm100"):
        found = multiply(x, quantize_x=True)
    assert_accurate(found, rounded_tokens(x, "fp8_block"), weight, sizes)


@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
@pytest.mark.one_in(2)
def test_swiglu_follows_the_scales(format):
    weight, sizes = quantize_weight(spread_weight(2, 1, 266, 128), format), [300, 100]
    x, multiply = spread_tokens(400, 128), multiplier(weight, sizes)
    with simulate("sm100"):
        found = multiply(x, swiglu=[1.7, 2, 1], quantize_x=True, out_dtype=F32)
    sums = products(rounded_tokens(x, format), weight.dequantize()[:, 0], sizes)
    gate, up = sums[:, ::2].clamp(max=2), sums[:, 1::2].clamp(-2, 2)
    expected = gate * torch.sigmoid(1.7 * gate) * (up + 1)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("format", "rows", "k", "options", "name"),
    [
        ("fp8_block", MANY_TOKENS - 1, 128, {"quantize_x": True}, "ext_mx_gemm_sm80"),
        ("fp8_block", MANY_TOKENS, 128, {}, "ext_grouped_gemm_sm100"),
        ("fp8_block", MANY_TOKENS, 288, {}, "ext_grouped_gemm_sm100"),
        ("nvfp4", MANY_TOKENS, 96, {"quantize_x": True}, "ext_grouped_gemm_sm100"),
        ("int8", MANY_TOKENS, 128, {"quantize_x": True}, "ext_grouped_gemm_sm100"),
        ("fp8_row", MANY_TOKENS, 128, {}, "ext_grouped_gemm_sm100"),
        ("nvfp4", MANY_TOKENS, 128, {}, "ext_grouped_gemm_sm100"),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.one_in(4)
def test_other_calls_round_neither_operand(format, rows, k, options, name, dtype):
    weight, sizes = quantize_weight(spread_weight(2, 2, 70, k), format), [rows + 50, rows - 50]
    x, multiply = spread_tokens(2 * rows, k, dtype), multiplier(weight, sizes)
    with simulate("sm100") as simulation:
        found = multiply(x, out_dtype=F32, **options)
    last_launch(simulation, name)
    assert_accurate(found, x, weight, sizes)


def test_fp16_tokens_by_int4_weights_beyond_its_range():
    weight = quantize_weight(spread_weight(2, 1, 70, 192).float().mul(2.0**30).bfloat16(), "int4")
    x, sizes = spread_tokens(2 * MANY_TOKENS, 192, F16), [MANY_TOKENS + 9, MANY_TOKENS - 9]
    with simulate("sm100") as simulation:
        found = multiplier(weight, sizes)(x, out_dtype=F32)
    last_launch(simulation, "ext_grouped_gemm_sm100")
    rounded = weight.dequantize()[:, 0].bfloat16()
    assert_within(
        found, products(x, rounded, sizes), products(x.abs(), rounded.abs(), sizes), 2**-13
    )


def test_tokens_that_are_not_aligned():
    weight, sizes = quantize_weight(spread_weight(1, 1, 40, 128), "nvfp4"), [MANY_TOKENS]
    x, multiply = spread_tokens(MANY_TOKENS, 144), multiplier(weight, sizes)
    for view in (x[:, 3:131], x[:, 8:136], x[:1, :128].expand(MANY_TOKENS, -1)):
        with simulate("sm100"):
            found = multiply(view, quantize_x=True)
        assert_accurate(found, rounded_tokens(view, "nvfp4"), weight, sizes)


@every_format
@pytest.mark.one_in(3)
def test_only_fp8_layers_quantise_their_activations_unasked(format):
    model = torch.nn.Sequential(torch.nn.Linear(128, 40, bias=False, dtype=BF16))
    asked = torchext.quantize(model, format, quantize_activations=True, progress=False)[0]
    unasked = torchext.QuantizedLinear(asked.quantized_weight())
    x, weight = spread_tokens(MANY_TOKENS, 128), asked.quantized_weight().select(None, None)
    for layer in (asked, unasked):
        with simulate("sm103") as simulation:
            found = layer(x)
        assert "tcgen05.mma" in simulation.launches[-1].ptx
        quantizes = layer is asked or format.startswith("fp8")
        assert_accurate(found, rounded_tokens(x, format) if quantizes else x, weight, [len(x)])


def test_an_expert_layer_and_its_gradient():
    gate_up, down = (torch.randn(2, *shape).bfloat16() / 8 for shape in ((256, 128), (128, 128)))
    experts = torchext.QuantizedExperts.from_float(gate_up, down, "fp8_block")
    x = torch.randn(MANY_TOKENS, 128).bfloat16().requires_grad_()
    ids, weights = torch.randint(-1, 2, (len(x), 2)), torch.rand(len(x), 2)

    def step():
        out = experts(x, ids, weights)
        return out, *torch.autograd.grad(out, x, torch.ones_like(out))

    with simulate("sm100") as simulation:
        found = step()
    assert not any("mma.sync" in each.ptx for each in simulation.launches)
    for ours, exact in zip(found, step(), strict=True):
        # e4m3 rounds by 2.7% of a value on average, and does so to x and to the activation.
        assert (ours - exact).float().norm() < 0.06 * exact.float().norm()


def test_quantize_x_needs_something_to_match():
    x, w = torch.ones(4, 32, dtype=BF16), torch.ones(1, 32, 8, dtype=BF16)
    with pytest.raises(ValueError, match="quantize_x needs a 16-bit x and quantised weights"):
        ops.ragged_matmul(x, w, offsets([4]), quantize_x=True)
