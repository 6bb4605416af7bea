"""How Hopper's grouped GEMMs share out their tiles: in pairs, as small ones, and by splitting K."""

import json
import random

import pytest
import torch

from tests.conftest import SEED
from tests.gemm.grouped import test_fp8_tokens
from tests.gemm.grouped.accuracy import assert_accurate, assert_within, offsets, ops, random_layer
from tests.gemm.grouped.test_quantized_linear import assert_linear, spread_weight
from tests.gemm.grouped.token_rounding import spread_tokens
from torchext import QuantizedLinear
from torchext.gemm.kernels import split_k
from torchext.quant.standard import quantize_weight

pytestmark = [pytest.mark.usefixtures("guard_bands"), pytest.mark.only_on("sm90")]
BF16, F16 = torch.bfloat16, torch.float16


def last_config(launches):
    return json.loads(launches[-1].source.config)


@pytest.mark.parametrize("seed", range(6))
def test_pairs_with_odd_tiles_both_ways(kernel_device, set_sms, planned_launches, seed):
    """A group has from none to five tiles down, and the last column's may be narrow."""
    draw = random.Random(f"{SEED}{seed}")
    sizes = [draw.randint(513, 640), 0, draw.randint(1, 128), draw.randint(530, 660)]
    n, k = draw.choice([8, 264, 328, 648, 259]), draw.choice([64, 200, 392])
    dtype, tail = draw.choice([BF16, F16]), draw.choice([0, 131])
    layer = random_layer(kernel_device, sizes, n, k, dtype, dtype, tail, bias=seed % 2)
    if seed % 3 == 0:
        layer = layer._replace(w=layer.w._replace(data=layer.w.data.mT.contiguous().mT))
    set_sms(draw.choice([2, 4]))
    assert_accurate(layer.run(), layer)
    assert last_config(planned_launches)["kMulticast"]


def test_pairs_beyond_one_swizzle_group(kernel_device, set_sms):
    layer = random_layer(kernel_device, [19 * 128 - 5], 264, 16, BF16, BF16)
    set_sms(4)
    assert_accurate(layer.run(), layer)


@pytest.mark.parametrize(("m", "n"), [(384, 320), (264, 520), (256, 64)])
def test_pairs_in_a_weight_gradient(kernel_device, set_sms, planned_launches, m, n):
    sizes = [0, 150, 3, 0, 70]
    a, b = (torch.randn(sum(sizes) + 9, width).add(0.5).to(kernel_device, BF16) for width in (m, n))
    a[sum(sizes) :] = b[sum(sizes) :] = torch.nan
    set_sms(4)
    found = ops.ragged_outer(a.T, b, offsets(sizes, kernel_device))
    groups = (each[: sum(sizes)].double().split(sizes) for each in (a, b))
    for ours, left, right in zip(found, *groups, strict=True):
        assert_within(ours, left.T @ right, left.abs().T @ right.abs(), 2**-13)
    assert last_config(planned_launches)["kMulticast"]


@pytest.mark.parametrize("format", ["fp8_block", "fp8_row"])
def test_pairs_in_fp8(kernel_device, set_sms, planned_launches, format):
    sizes = [300, 0, 530]
    weight, x = quantize_weight(spread_weight(3, 2, 164, 288), format), spread_tokens(837, 288)
    set_sms(2)
    found = test_fp8_tokens.multiply(kernel_device, x, weight, sizes)
    test_fp8_tokens.assert_accurate(found, x, weight, sizes)
    assert last_config(planned_launches)["kMulticast"]


@pytest.mark.parametrize(("sms", "splits"), [(4, 1), (12, 2), (24, 4)])
@pytest.mark.parametrize("kind", [BF16, "mxfp4", "mxfp8"], ids=str)
def test_a_cluster_splits_k_for_few_experts(
    kernel_device, set_sms, planned_launches, kind, sms, splits
):
    """K ends within a step, and the steps do not divide evenly."""
    layer = random_layer(kernel_device, [9, 0, 3], 100, 2080, BF16, kind, tail=2, bias=True)
    set_sms(sms // 2 if kind == BF16 else sms)  # its tiles are twice as wide
    found = layer.run()
    assert_accurate(found, layer)
    assert len(planned_launches) == 1 and planned_launches[0].grid.cluster == splits
    assert torch.equal(layer.run(), found)


@pytest.mark.parametrize(("n", "fragments"), [(100, 1), (700, 2)])
@pytest.mark.parametrize("format", ["fp8_block", "fp8_row", "int4", "nvfp4"])
def test_a_cluster_splits_k_for_a_dense_layer(
    kernel_device, set_sms, planned_launches, format, n, fragments
):
    """Each part has scales of its own, and one holds what is not finite."""
    weight = spread_weight(n, 2176, device=kernel_device)
    weight[n - 1, 2000] = torch.nan
    bias, x = torch.randn(n).to(weight), torch.randn(5, 2176).add(1).to(weight)
    layer = QuantizedLinear.from_float(weight.nan_to_num(), bias, format)
    set_sms(12)
    assert_linear(layer(x), x, layer.dequantize(), bias, format)
    config = last_config(planned_launches)
    assert (config["kFragments"], config["kSummingCtas"]) == (fragments, 4)
    assert QuantizedLinear.from_float(weight, bias, format)(x)[:, -1].isnan().all()


@pytest.mark.parametrize("rows", [9, 33, 65, 129, 300])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(("format", "group_size"), [("int4", 32), ("int4", 128), ("int8", None)])
def test_each_tile_of_a_dense_layer(kernel_device, set_sms, format, group_size, dtype, rows):
    """int4's scales have the weight's type, which decides how they are applied."""
    weight = spread_weight(300, 384, device=kernel_device).to(dtype)
    layer = QuantizedLinear.from_float(weight, None, format, group_size=group_size)
    x = torch.randn(rows, 384).add(1).to(weight)
    set_sms(3)
    assert_linear(layer(x), x, layer.dequantize(), format=format)


@pytest.mark.parametrize("k", [1568, 1728, 1792], ids="K = {}".format)
@pytest.mark.parametrize(("rows", "slices_of_4_bits"), [(9, 2), (32, 2), (50, 2), (100, 1)])
@pytest.mark.parametrize("format", ["nvfp4", "int4", "mxfp4", "int8"])
def test_a_large_layer_reorders_its_tokens_once(
    kernel_device, set_sms, planned_launches, format, rows, slices_of_4_bits, k
):
    """K ends in a stage's first slice, in its second, or with it. The last tile is narrow."""
    weight, bias = spread_weight(300, k, device=kernel_device), torch.randn(300)
    layer = QuantizedLinear.from_float(weight, bias.to(weight), format)
    x = torch.randn(rows, k + 8).add(1).to(weight)[:, 8:]
    set_sms(2)
    assert_linear(layer(x), x, layer.dequantize(), bias.to(weight), format)
    names = [each.source.name for each in planned_launches]
    config = json.loads(planned_launches[names.index("ext_mx_gemm_sm90")].source.config)
    is_ahead = format != "int8" or rows > 32
    assert ("ext_mx_reorder_tokens" in names, config["kReorders"]) == (is_ahead, not is_ahead)
    assert config["kSlices"] == (1 if format == "int8" else slices_of_4_bits)


@pytest.mark.parametrize(("size", "splits"), [(20, 1), (20, 3), (20, 9), (0, 1)])
def test_slices_with_split_k_and_rows_past_the_offset(
    kernel_device, set_sms, monkeypatch, size, splits
):
    monkeypatch.setattr(split_k, "choose_splits", lambda problem, **tile: splits)
    layer = random_layer(kernel_device, [size], 1100, 1632, BF16, "mxfp4", tail=11, bias=True)
    set_sms(9)
    assert_accurate(layer.run(), layer)


@pytest.mark.parametrize("size", [0, 3])
def test_the_clusters_of_a_dense_layer_also_clear_its_tail(
    kernel_device, set_sms, planned_launches, size
):
    layer = random_layer(kernel_device, [size], 130, 2048, BF16, "mxfp4", tail=4)
    set_sms(12)
    assert_accurate(layer.run(), layer)
    assert planned_launches[-1].grid.ctas == 3 * planned_launches[-1].grid.cluster == 12
