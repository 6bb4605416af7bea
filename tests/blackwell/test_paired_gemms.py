"""What only the GEMMs of a pair of CTAs do."""

import itertools
import random

import pytest
import torch

from benchmarks import blackwell_model
from tests.blackwell.test_kernels import both, every_completion, last_launch
from tests.conftest import SEED
from tests.gemm.grouped import accuracy as mx
from tests.gemm.grouped import test_quantized_product as quantized
from tests.sim import simulate
from torchext.gemm.kernels.mx import MANY_TOKENS

pytestmark = pytest.mark.usefixtures("guard_bands")
ops = torch.ops.ext
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
KINDS = [(BF16, BF16), (F16, F16), *itertools.product(["mxfp8", "mxfp4"], repeat=2)]


def kernel_of(kind):
    return "ext_mx_gemm_sm100" if isinstance(kind, str) else "ext_grouped_gemm_sm100"


def random_sizes(draw):
    return [draw.choice([0, draw.randint(1, 40), draw.randint(1, 600)]) for _ in range(4)] + [1]


@every_completion
@pytest.mark.parametrize("kinds", KINDS, ids=str)
@pytest.mark.one_in(6)
def test_random_m_grouped_problems(kinds, completion):
    draw = random.Random(f"{SEED}{kinds}{completion}")
    for sms in (2, 4, 6):
        n, k = draw.randint(1, 600), 64 * draw.randint(2, 9)
        k -= draw.randrange(64) if kinds[0] in (BF16, F16) else 0 if "mxfp4" in kinds else 32
        layer = mx.random_layer(
            "cpu", random_sizes(draw), n, k, *kinds, tail=draw.randrange(300), bias=True
        )
        with simulate("sm100", draw.getrandbits(32), completion=completion, sms=sms) as simulation:
            mx.assert_accurate(layer.run(), layer)
        last_launch(simulation, kernel_of(kinds[0]), "mma.cta_group::2")
        assert len(simulation.launches) == 1


@every_completion
@pytest.mark.parametrize("in_mxfp8", [False, True])
@pytest.mark.one_in(3)
def test_random_k_grouped_problems(in_mxfp8, completion):
    draw = random.Random(f"{SEED}{in_mxfp8}{completion}")
    for sms in (2, 4):
        n, k = (
            32 * draw.randint(1, 14) - (0 if in_mxfp8 else draw.randrange(32)) for _ in range(2)
        )
        a, b, offs = quantized.operands("cpu", "weight gradient", random_sizes(draw), n, k)
        with simulate("sm103", draw.getrandbits(32), completion=completion, sms=sms) as simulation:
            found = (ops.mx_quantized_product if in_mxfp8 else ops.ragged_outer)(a, b, offs)
        last_launch(simulation, kernel_of("mxfp8" if in_mxfp8 else BF16), "mma.cta_group::2")
        a, b = quantized.in_mxfp8(a, b, offs) if in_mxfp8 else (a, b)
        magnitudes = quantized.product(a.abs(), b.abs(), offs)
        mx.assert_within(found, quantized.product(a, b, offs), magnitudes, 2**-13)


@both
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
@pytest.mark.one_in(4)
def test_gpt_osss_depth_with_positive_data(architecture, format):
    layer = mx.random_layer(
        "cpu", [130, 0, 1], 328, 2880, "mxfp8", format, tail=2, bias=True, draw=torch.rand
    )
    with simulate(architecture) as simulation:
        mx.assert_accurate(layer.run(), layer)
    last_launch(simulation, "ext_mx_gemm_sm100", "kind::mxf8f6f4", "tcgen05.cp")


@pytest.mark.parametrize(
    "kinds", [("mxfp8_e5m2", "mxfp4"), ("mxfp4", "mxfp8"), ("mxfp4", "mxfp4")], ids=str
)
@pytest.mark.one_in(3)
def test_mxfp4_rows_of_any_length_and_alignment(kinds):
    def moved(operand):
        padded = torch.cat([operand.data.new_zeros(16), operand.data.flatten()])
        return operand._replace(data=padded[16:].view_as(operand.data))

    is_packed = kinds[0] == kinds[1]
    for k in (64, 128, 160, 192, 320):
        layer = mx.random_layer("cpu", [9, 3], 40, k, *kinds, bias=True)
        with simulate("sm100") as simulation:
            for each in (layer, layer._replace(x=moved(layer.x), w=moved(layer.w))):
                mx.assert_accurate(each.run(), layer)
        if k == 160 or (k == 64 and not is_packed):
            last_launch(simulation, "ext_mx_gemm_sm80")
        else:
            last_launch(
                simulation, "ext_mx_gemm_sm100", "kind::mxf4." if is_packed else "kind::mxf8f6f4"
            )


@pytest.mark.parametrize("kinds", [("mxfp8", "mxfp4"), (BF16, BF16)], ids=str)
@pytest.mark.one_in(2)
def test_swiglu(kinds):
    for n in (2, 264, 266):
        layer = mx.random_layer("cpu", [141, 3], n, 128, *kinds, tail=1, bias=True)
        expected = layer.run(swiglu=[1.7, 2, 1], out_dtype=F32)
        with simulate("sm100"):
            found = layer.run(swiglu=[1.7, 2, 1])
        torch.testing.assert_close(found.float(), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("scale_rows", [256, 384])
def test_only_the_rows_whose_scales_are_missing_are_nan(scale_rows):
    layer = mx.random_layer("cpu", [3, 300], 8, 32, "mxfp8", "mxfp8", bias=True)
    with simulate("sm100"):
        whole, cut = (
            layer.run(),
            layer._replace(x=layer.x._replace(scale=layer.x.scale[: scale_rows + 50])).run(),
        )
    end = 3 + scale_rows - 128
    assert torch.equal(cut[:end], whole[:end]) and cut[end:].isnan().all()


def test_less_than_one_tile_of_scales_is_not_read_beyond():
    layer = mx.random_layer("cpu", [3], 8, 32, "mxfp8", "mxfp8", bias=True)
    with simulate("sm100"):
        assert (
            layer._replace(x=layer.x._replace(scale=layer.x.scale[:3].clone())).run().isnan().all()
        )


@pytest.mark.parametrize(
    ("x_kind", "rows", "name"),
    [
        (BF16, MANY_TOKENS, "ext_grouped_gemm_sm100"),
        (BF16, MANY_TOKENS - 1, "ext_mx_gemm_sm80"),
        (F16, MANY_TOKENS, "ext_grouped_gemm_sm100"),
    ],
)
@pytest.mark.one_in(3)
def test_many_bf16_tokens_take_mx_weights_to_tcgen05(x_kind, rows, name):
    layer = mx.random_layer("cpu", [rows - 50, rows + 50], 136, 160, x_kind, "mxfp4", bias=True)
    with simulate("sm100") as simulation:
        mx.assert_accurate(layer.run(), layer)
    last_launch(simulation, name)


@pytest.mark.parametrize("kinds", blackwell_model.GEMM_KINDS, ids=str)
@pytest.mark.one_in(4)
def test_an_m_grouped_tiles_traffic_and_padding(kinds):
    cost = blackwell_model.m_grouped_cost(*kinds)
    assert 50 < cost.l2_bytes_per_cycle <= 70 and cost.stages >= 5 and cost.most_padding == 15


@pytest.mark.parametrize(("format", "traffic"), [("fp8_row", 66), ("fp8_block", 66), ("nvfp4", 76)])
@pytest.mark.one_in(3)
def test_the_same_with_quantised_tokens(format, traffic):
    cost = blackwell_model.quantized_tokens_cost(format)
    assert cost.l2_bytes_per_cycle == traffic and cost.stages >= 5 and cost.most_padding == 15


@pytest.mark.parametrize(("in_mxfp8", "mma_k"), [(False, 16), (True, 32)])
@pytest.mark.one_in(2)
def test_a_k_grouped_tiles_traffic_and_padding(in_mxfp8, mma_k):
    cost = blackwell_model.k_grouped_cost(in_mxfp8)
    assert 50 < cost.l2_bytes_per_cycle <= 70 and cost.stages >= 5
    assert cost.most_padding == mma_k - 1
