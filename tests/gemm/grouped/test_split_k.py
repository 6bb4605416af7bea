"""Dense GEMMs of quantised weights whose K is split, because their tiles are few."""

import pytest
import torch

from tests.gemm.grouped import test_fp8_tokens
from tests.gemm.grouped.accuracy import assert_accurate, random_layer
from tests.gemm.grouped.test_compiled_kernels import assert_compiles_cleanly
from tests.gemm.grouped.test_quantized_linear import assert_linear, spread_weight
from tests.gemm.grouped.token_rounding import spread_tokens
from tests.planning import A100, H100, meta, plan_of
from torchext import QuantizedLinear
from torchext.gemm.grouped_args import RaggedMatmulArgs
from torchext.gemm.kernels import split_k
from torchext.quant.standard import quantize_weight
from torchext.runtime import driver

pytestmark = [pytest.mark.usefixtures("guard_bands"), pytest.mark.only_on("sm80", "sm90")]
BF16 = torch.bfloat16


@pytest.fixture
def device(kernel_device, monkeypatch):
    """Splits every call in three. Some K then end within a part, and some leave parts empty."""
    monkeypatch.setattr(split_k, "choose_splits", lambda problem, **tile: 3)
    return kernel_device


@pytest.mark.parametrize("rows", [3, 40, 200])
@pytest.mark.parametrize("format", ["fp8_block", "int8", "int4", "nvfp4", "mxfp4"])
def test_each_format(device, format, rows):
    for k in (1632, 96):
        weight, bias = spread_weight(300, k, device=device), torch.randn(300).to(device, BF16)
        layer = QuantizedLinear.from_float(weight, bias, format)
        layer.quantize_activations = False
        x = (torch.randn(rows, k) + 1).to(device, BF16)
        with driver.watching() as names:
            assert_linear(layer(x), x, layer.dequantize(), bias, format)
        is_summed_by_cluster = rows == 3 and "ext_mx_gemm_sm90" in names
        assert ("ext_sum_k_splits" in names) != is_summed_by_cluster


@pytest.mark.parametrize("x_kind", [torch.float16, "mxfp8"], ids=str)
@pytest.mark.parametrize("rows", [5, 150])
def test_other_tokens_and_rows_past_the_offset(device, x_kind, rows):
    layer = random_layer(device, [rows], 70, 1120, x_kind, "mxfp8", tail=2, bias=True)
    assert_accurate(layer.run(), layer)


def test_swiglu_follows_the_sum_and_the_bias(device):
    layer = random_layer(device, [20], 70, 640, BF16, "mxfp4", tail=3, bias=True)
    found, sums = layer.run(swiglu=[1.7, 2, 1], out_dtype=torch.float32), layer.exact()
    gate, up = sums[:, ::2].clamp(max=2), sums[:, 1::2].clamp(-2, 2)
    expected = gate * torch.sigmoid(1.7 * gate) * (up + 1)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.only_on("sm90")
@pytest.mark.parametrize("k", [928, 160])
@pytest.mark.parametrize("format", ["fp8_block", "fp8_row"])
def test_tokens_in_fp8(device, format, k):
    weight, bias = quantize_weight(spread_weight(1, 1, 300, k), format), torch.randn(1, 300)
    x = spread_tokens(203, k)
    found = test_fp8_tokens.multiply(device, x, weight, [197], bias)
    test_fp8_tokens.assert_accurate(found, x, weight, [197], bias)


def planned(gpu, rows, n, k, experts=1, quantize_x=False):
    w, w_scale = meta(torch.float8_e4m3fn, experts, n, k), meta(torch.uint8, experts, n * k // 32)
    offs, row_scale = meta(torch.int32, experts), meta(torch.float32, experts, n)
    args = RaggedMatmulArgs(meta(BF16, rows, k), w.mT, offs, w_scale=w_scale, format="fp8_block")
    return plan_of("ragged_matmul", args.replace(row_scale=row_scale, quantize_x=quantize_x), gpu)


@pytest.mark.parametrize(
    ("gpu", "problem", "splits"),
    [
        (H100, (32, 4096, 4096), 4),
        (H100, (256, 4096, 14336), 2),
        (H100, (256, 2048, 7168, 1, True), 4),
        (H100, (13, 17024, 12544), 4),
        (A100, (1, 4096, 14336), 6),
        (A100, (32, 4096, 4096), 3),
    ],
    ids=lambda each: getattr(each, "name", str(each)),
)
def test_a_narrow_layer_fills_the_gpu(gpu, problem, splits):
    plan = planned(gpu, *problem)
    assert plan.buffers[-1].meta.shape == (splits * problem[0], problem[1])
    assert_compiles_cleanly(plan, gpu)


@pytest.mark.parametrize(
    "problem",
    [(1, 14336, 4096), (32, 14336, 4096), (4096, 4096, 4096), (32, 1024, 768), (32, 1024, 4096, 2)],
    ids=str,
)
def test_many_tiles_a_short_k_and_several_groups_are_not_split(problem):
    assert len(planned(H100, *problem).launches) == 1


def test_few_rows_need_no_second_launch_on_hopper():
    plan = planned(H100, 1, 4096, 14336)
    assert [(each.grid.ctas, each.grid.cluster) for each in plan.launches] == [(128, 2)]
    assert_compiles_cleanly(plan, H100)


def test_the_number_of_splits_compiles_nothing():
    plans = [planned(H100, rows, 1024, 8192) for rows in (200, 500, 900)]
    assert len({plan.buffers[-1].meta.shape[0] // plan.results[0].shape[0] for plan in plans}) == 3
    assert len({tuple(each.source for each in plan.launches) for plan in plans}) == 1
