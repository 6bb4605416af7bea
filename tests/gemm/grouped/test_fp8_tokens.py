"""Many tokens by FP8 weights on Hopper, where `quantize_x` rounds them to e4m3 in blocks of 128."""

import random

import pytest
import torch

import torchext
from tests import kernels
from tests.conftest import SEED
from tests.gemm.grouped.accuracy import assert_within, offsets, ops
from tests.gemm.grouped.test_quantized_linear import spread_weight
from tests.gemm.grouped.token_rounding import in_fp8_blocks, products, spread_tokens
from tests.planning import meta, plan_of
from torchext.gemm.grouped_args import RaggedMatmulArgs
from torchext.gemm.kernels.fp8_sm90 import Fp8GemmSm90
from torchext.gemm.kernels.mx import MANY_TOKENS
from torchext.quant.standard import QuantizedWeight, quantize_weight, rows_in_turn
from torchext.runtime import driver

pytestmark = [pytest.mark.usefixtures("guard_bands"), pytest.mark.only_on("sm90")]
BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
both_formats = pytest.mark.parametrize("format", ["fp8_block", "fp8_row"])


def multiply(device, x, weight, sizes, bias=None, **options):
    data, name, scale, row_scale = (
        each.to(device) if isinstance(each, torch.Tensor) else each for each in weight.for_gemms()
    )
    scales = {"w_scale": scale, "format": name, "row_scale": row_scale}
    options |= {"bias": None if bias is None else bias.to(device), "quantize_x": True}
    with driver.watching() as names:
        out = ops.ragged_matmul(x.to(device), data.mT, offsets(sizes, device), **scales, **options)
    assert names[:2] == ["ext_fp8_quantize_blocks", "ext_fp8_gemm_sm90"]
    return out.cpu()


def largest_of_each_32(values):
    return values.abs().unflatten(-1, (-1, 32)).amax(-1).repeat_interleave(32, -1)


def assert_accurate(found, x, weight, sizes, bias=None):
    """By the bound of FP8 tensor cores, on the operands as quantised."""
    x, weights = in_fp8_blocks(x), rows_in_turn(weight.dequantize())
    exact = products(x, weights, sizes)
    if bias is not None:
        exact[: sum(sizes)] += bias.double().repeat_interleave(torch.tensor(sizes), 0)
    assert_within(found, exact, products(*map(largest_of_each_32, (x, weights)), sizes), 2**-8)
    if found.dtype == F32:
        assert ((found - exact).norm(dim=1) <= 2e-3 * exact.norm(dim=1)).all()


@both_formats
@pytest.mark.parametrize("seed", range(4))
def test_random_problems(kernel_device, format, seed):
    """Two parts put scales of two blocks in one tile, and groups start at any row."""
    draw = random.Random(f"{SEED}{format}{seed}")
    sizes = [draw.randint(1, 40), draw.randint(700, 800), 0, draw.randint(70, 200)]
    n, k = draw.choice([128, draw.randint(1, 200)]), 32 * draw.randint(1, 22)
    weight = quantize_weight(spread_weight(len(sizes), 2, n, k), format)
    x, bias = spread_tokens(sum(sizes) + draw.randrange(150), k), torch.randn(len(sizes), 2 * n)
    x[sum(sizes) :] = torch.nan
    found = multiply(kernel_device, x, weight, sizes, bias, out_dtype=draw.choice([BF16, F32]))
    assert_accurate(found, x, weight, sizes, bias)


def test_more_parts_than_a_gate_and_up_are_refused():
    """The GEMM has one scale for a block's even rows, and one for its odd ones."""
    with pytest.raises(ValueError, match="one part or two, but there are 3"):
        quantize_weight(spread_weight(1, 3, 8, 128), "fp8_block").for_gemms()


@both_formats
def test_a_long_sum_of_saturated_codes_in_fp16(kernel_device, format):
    weight, sizes = quantize_weight(torch.full((1, 1, 16, 8192), 0.37), format), [MANY_TOKENS]
    x = torch.full((MANY_TOKENS, 8192), 1.1).half()
    x[1::2] = torch.rand(MANY_TOKENS // 2, 8192)
    assert_accurate(multiply(kernel_device, x, weight, sizes, out_dtype=F32), x, weight, sizes)


@both_formats
def test_extreme_tokens_keep_to_their_own_rows(kernel_device, format):
    weight = quantize_weight(spread_weight(1, 1, 40, 256), format)
    x = spread_tokens(MANY_TOKENS, 256)
    x[0, 200], x[1, 7], x[2], x[3, :128] = torch.nan, torch.inf, 0, 0
    x[4] *= 2.0**100
    x[5] *= 2.0**-90
    found = multiply(kernel_device, x, weight, [MANY_TOKENS])
    assert found[:2].isnan().all() and not found[2].any()
    assert_accurate(found[2:], x[2:], weight, [MANY_TOKENS - 2])


def test_block_scales_that_are_zero_or_far_apart(kernel_device):
    codes = torch.randn(1, 1, 128, 640).to(FP8)
    weight = QuantizedWeight("fp8_block", codes, torch.tensor([[[[1e-12, 0, 3e6, 0.7, 1e-3]]]]))
    x, sizes = spread_tokens(MANY_TOKENS, 640), [MANY_TOKENS]
    x[0, 128:], x[1, 256:384] = 0, 0
    assert_accurate(multiply(kernel_device, x, weight, sizes), x, weight, sizes)


def test_swiglu_follows_the_scales(kernel_device):
    weight, sizes = quantize_weight(spread_weight(2, 1, 266, 128), "fp8_block"), [300, 100]
    x = spread_tokens(400, 128)
    sums = multiply(kernel_device, x, weight, sizes, out_dtype=F32)
    found = multiply(kernel_device, x, weight, sizes, swiglu=[1.7, 2, 1], out_dtype=F32)
    gate, up = sums[:, ::2].clamp(max=2), sums[:, 1::2].clamp(-2, 2)
    expected = gate * torch.sigmoid(1.7 * gate) * (up + 1)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_tokens_that_are_not_aligned(kernel_device):
    weight, sizes = quantize_weight(spread_weight(1, 1, 40, 128), "fp8_block"), [MANY_TOKENS]
    x = spread_tokens(MANY_TOKENS, 144).to(kernel_device)
    for view in (x[:, 3:131], x[:, 8:136], x[:1, :128].expand(MANY_TOKENS, -1)):
        assert_accurate(multiply(kernel_device, view, weight, sizes), view.cpu(), weight, sizes)


@pytest.mark.parametrize(("rows", "is_allowed"), [(MANY_TOKENS - 1, True), (MANY_TOKENS, False)])
def test_few_tokens_and_layers_that_forbid_it_stay_in_16_bits(kernel_device, rows, is_allowed):
    layer = torchext.QuantizedLinear.from_float(spread_weight(40, 128, device=kernel_device))
    layer.quantize_activations = is_allowed
    x, weight = spread_tokens(rows, 128).to(kernel_device), layer.dequantize().double()
    assert_within(layer(x), x.double() @ weight.T, x.double().abs() @ weight.abs().T, 2**-13)


@pytest.mark.parametrize(
    ("experts", "n", "least_rows"), [(1, 4096, 192), (1, 8192, 48), (8, 512, 1536), (8, 1024, 128)]
)
def test_large_weights_take_fewer_tokens_in_fp8(experts, n, least_rows):
    w, w_scale = meta(FP8, experts, n, 4096).mT, meta(torch.uint8, experts, n * 128)
    for rows in (least_rows - 1, least_rows):
        args = RaggedMatmulArgs(meta(BF16, rows, 4096), w, meta(torch.int32, experts))
        args = args.replace(w_scale=w_scale, format="fp8_block", quantize_x=True)
        assert (Fp8GemmSm90 in plan_of("ragged_matmul", args).kernels) == (rows == least_rows)


def test_an_expert_layer_and_its_gradient(kernel_device):
    gate_up, down = (torch.randn(2, *shape).bfloat16() / 8 for shape in ((256, 128), (128, 128)))
    experts = torchext.QuantizedExperts.from_float(gate_up, down, "fp8_block").to(kernel_device)
    x = torch.randn(MANY_TOKENS, 128).to(kernel_device, BF16).requires_grad_()
    ids, weights = torch.randint(-1, 2, (len(x), 2)), torch.rand(len(x), 2)

    def step():
        out = experts(x, ids.to(kernel_device), weights.to(kernel_device))
        return out, *torch.autograd.grad(out, x, torch.ones_like(out))

    with driver.watching() as names:
        found = step()
    assert sum("fp8_gemm_sm90" in name for name in names) == 2
    experts.gate_up.quantize_activations = experts.down.quantize_activations = False
    for ours, exact in zip(found, step(), strict=True):
        # e4m3 rounds by 2.7% of a value on average, and does so to x and to the activation.
        assert (ours - exact).float().norm() < 0.06 * exact.float().norm()


@pytest.mark.parametrize("columns", [4096, 4094])
@pytest.mark.parametrize(
    "options",
    [{}, {"bias": meta(BF16, 2, 4096)}, {"swiglu": [1.0, 7.0, 0.0]}, {"out_dtype": F32}],
    ids=lambda options: "".join(options),
)
def test_the_gemm_keeps_its_sums_in_registers(columns, options):
    options = {n: v[:, :columns] if n == "bias" else v for n, v in options.items()}
    args = RaggedMatmulArgs(
        x=meta(BF16, 4096, 1024),
        w=meta(FP8, 2, columns, 1024).mT,
        offs=meta(torch.int32, 2),
        w_scale=meta(torch.uint8, 2, 4096 * 32),
        format="fp8_block",
        row_scale=meta(F32, 2, columns),
        quantize_x=True,
        **options,
    )
    launches = plan_of("ragged_matmul", args).launches
    most = 8 if args.bias is not None else 0  # one of its addresses, in the epilogue
    assert all(kernels.spilled_bytes(each.source) <= most for each in launches)
