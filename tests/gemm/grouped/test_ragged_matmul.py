import math
import random

import pytest
import torch

import torchext
from tests.conftest import SEED
from tests.gemm.grouped.accuracy import Layer, Operand, assert_accurate, offsets, ops, random_layer
from tests.quant import plain as mx_plain
from torchext.gemm import reference
from torchext.gemm.kernels.mx import MANY_TOKENS
from torchext.quant.formats import FORMATS
from torchext.runtime import device as devices

pytestmark = pytest.mark.usefixtures("guard_bands")
BF16, F16, F32, U8 = torch.bfloat16, torch.float16, torch.float32, torch.uint8
# Their means choose the kernels' tiles.
FEW, SOME, MANY = [3, 0, 19, 1], [150, 0, 17, 1], [401, 0, 177]
few_and_some = pytest.mark.parametrize("sizes", [FEW, SOME], ids=["few", "some"])
hopper = pytest.mark.only_on("sm90")


@pytest.fixture(autouse=True)
def several_tiles_for_each_block(set_sms):
    set_sms(2)


@few_and_some
@pytest.mark.parametrize(
    "kinds",
    [
        (BF16, "mxfp4"),
        (BF16, "mxfp8"),
        ("mxfp8", "mxfp8"),
        ("mxfp4", "mxfp4"),
        (F16, "mxfp8_e5m2"),
        (BF16, BF16),
        (F16, F16),
        ("mxfp8_e5m2", BF16),
    ],
    ids=str,
)
def test_types(device, sizes, kinds, op_runs):
    layer = random_layer(device, sizes, 392, 1312, *kinds, tail=2, bias=True)
    op_runs.clear()
    out = layer.run()
    assert out.dtype == (F16 if kinds[0] == F16 else BF16) and len(op_runs) == 1
    assert_accurate(out, layer)


@hopper
@pytest.mark.parametrize("kinds", [(BF16, "mxfp4"), ("mxfp8", "mxfp8")], ids=str)
def test_many_rows(device, kinds):
    layer = random_layer(device, MANY, 264, 736, *kinds, tail=2)
    assert_accurate(layer.run(), layer)


@pytest.mark.parametrize("kinds", [(BF16, "mxfp4"), (BF16, BF16)], ids=str)
def test_every_group_size_of_a_tile(kernel_device, kinds):
    sizes = [size + more for size in range(0, 145, 16) for more in (0, 1)]
    layer = random_layer(kernel_device, sizes, 8, 96, *kinds, bias=True)
    assert_accurate(layer.run(), layer)


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("w_kind", ["mxfp4", BF16], ids=str)
def test_odd_widths(device, w_kind, dtype):
    for n in (1, 127, 257):
        layer = random_layer(device, FEW, n, 96 if w_kind == "mxfp4" else 77, BF16, w_kind, 1, True)
        assert_accurate(layer.run(out_dtype=dtype), layer)


@pytest.mark.parametrize("w_kind", ["mxfp4", BF16], ids=str)
def test_empty_tensors(device, w_kind):
    for sizes, n, k, tail in (
        ([0, 0], 8, 32, 0),
        ([0, 0], 8, 32, 5),
        ([2, 1], 0, 32, 0),
        ([2, 1], 8, 0, 1),
    ):
        layer = random_layer(device, sizes, n, k, BF16, w_kind, tail, bias=True)
        assert_accurate(layer.run(), layer)


def test_1024_experts(device):
    sizes = [random.Random(expert).choice([0, 0, 1, 3]) for expert in range(1024)]
    layer = random_layer(device, sizes, 8, 32, "mxfp8", "mxfp8", tail=3, bias=True)
    assert_accurate(layer.run(), layer)


@pytest.mark.parametrize("kinds", [(BF16, BF16), ("mxfp8", "mxfp8")], ids=str)
def test_bad_offsets_are_clamped(device, kinds):
    layer = random_layer(device, [0, 9, 0, 14], 8, 32, *kinds, bias=True)
    bad = torch.tensor([-5, 0, 9, 0, 3, 0, 2**31 - 1], dtype=torch.int32, device=device)[::2]
    assert torch.equal(layer._replace(offs=bad).run(), layer.run())


def test_scales_that_run_out_give_nan(device):
    layer = random_layer(device, [3, 4], 8, 32, "mxfp8", "mxfp8", bias=True)
    out = layer._replace(x=layer.x._replace(scale=layer.x.scale[:128])).run()
    assert out[:3].isfinite().all() and out[3:].isnan().all()


@pytest.mark.parametrize("w_kind", ["mxfp4", BF16], ids=str)
def test_views(device, w_kind):
    layer = random_layer(device, FEW, 40, 96, BF16, w_kind, bias=True)
    x, w, offs, _, scale, bias = layer.arguments()

    def shifted(tensor):
        return torch.cat([tensor[..., :1], tensor], -1)[..., 1:]

    scales = None if scale is None else shifted(scale.view(U8))
    for views in ((shifted(x), w.contiguous()), (x.T.contiguous().T, shifted(w.mT).mT)):
        assert_accurate(ops.ragged_matmul(*views, offs, None, scales, bias.T.contiguous().T), layer)


@few_and_some
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_small_integers_with_any_scales_are_exact(device, sizes, format):
    codes = Operand.of(torch.randint(-4, 5, (4, 40, 256), device=device).float(), format)
    scale = torch.randint(122, 132, (4, 40, 8), dtype=U8, device=device)
    x = Operand.of(torch.randint(-2, 3, (sum(sizes), 256), device=device), BF16)
    layer = Layer(x, Operand.of_bytes(codes.data, scale), offsets(sizes, device))
    assert torch.equal(layer.run(out_dtype=F32).double(), layer.exact())


@pytest.mark.parametrize("format", FORMATS)
def test_extreme_scale_bytes(device, format):
    one = {"mxfp8": 0x38, "mxfp8_e5m2": 0x3C, "mxfp4": 2}[format]
    data = torch.zeros(1, 4, 32 // FORMATS[format].per_byte, dtype=U8, device=device)
    data[..., 0] = one
    scale = torch.tensor([0, 134, 254, 255], dtype=U8, device=device).view(1, 4, 1)
    w = Operand.of_bytes(data.view(FORMATS[format].dtype), scale)
    x = Operand.of(torch.ones(1, 32, device=device), BF16)
    *finite, last = Layer(x, w, offsets([1], device)).run(out_dtype=F32)[0].tolist()
    assert finite == [2.0**-127, 128, 2.0**127] and math.isnan(last)


@few_and_some
def test_a_nan_element_spoils_only_its_own_results(device, sizes):
    layer = random_layer(device, sizes, 392, 1312, "mxfp8", "mxfp8", tail=2, bias=True)
    layer.w.data.view(U8)[0, 77, 1311], layer.x.data.view(U8)[sizes[0], 5] = 0xFF, 0x7F
    spoiled = torch.zeros(sum(sizes) + 2, 392, dtype=torch.bool)
    spoiled[: sizes[0], 77] = spoiled[sizes[0]] = True
    assert torch.equal(layer.run().isnan().cpu(), spoiled)


def test_scales_with_an_even_number_of_tiles(device):
    """As triton_kernels lays out K = 2,880."""
    layer = random_layer(device, FEW, 8, 96, "mxfp8", "mxfp8", bias=True)
    pad = torch.nn.functional.pad
    w_scale = pad(layer.w.scale.view(U8).view(4, 512), (0, 512))
    x_scale = pad(layer.x.scale.view(U8)[:512].view(4, 512), (0, 512)).view(1, 4, 2, 2, 256)
    x, w, offs, *_ = layer.arguments()
    assert_accurate(ops.ragged_matmul(x, w, offs, x_scale, w_scale, layer.bias), layer)


@pytest.mark.parametrize(
    ("sizes", "w_kind", "n"),
    [(FEW, "mxfp4", 264), (MANY, "mxfp4", 264), (FEW, BF16, 266), (FEW, BF16, 272)],
    ids=str,
)
def test_swiglu(device, sizes, w_kind, n):
    layer = random_layer(device, sizes, n, 256, BF16, w_kind, tail=1, bias=True)
    y = layer.exact()
    gate, up = y[:, ::2].clamp(max=2), y[:, 1::2].clamp(-2, 2)
    expected = gate * torch.sigmoid(1.7 * gate) * (up + 1)
    torch.testing.assert_close(
        layer.run(swiglu=[1.7, 2, 1]).double(), expected, rtol=2**-8, atol=1e-4
    )


@pytest.mark.one_in(24)
@pytest.mark.parametrize("seed", range(32))
def test_random_groups(device, seed):
    choices = random.Random(seed + 1000 * SEED)
    mean = choices.choice([3, 50])
    sizes = [
        int(choices.expovariate(1 / mean)) * choices.randrange(3)
        for _ in range(choices.randint(1, 40))
    ]
    kinds = choices.choice([(BF16, "mxfp4"), ("mxfp8", "mxfp8"), (BF16, BF16)])
    n, k = 8 * choices.randint(1, 40), 32 * choices.randint(1, 12)
    layer = random_layer(device, sizes, n, k, *kinds, tail=choices.randrange(3), bias=True)
    assert_accurate(layer.run(), layer)


def half_normal(*shape, device):
    return torch.randn(shape, device=device).abs()


def route_of_each_group(layer, range_flags):
    """Returns the result and, for each group, 1 if it took the exact route."""
    out = layer.run(fast=True, out_dtype=F32)
    return out, [flags & 1 for flags in range_flags()[-1]]


@hopper
@pytest.mark.parametrize("sizes", [SOME, MANY], ids=["some", "many"])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize(
    ("draw", "k"),
    [(torch.randn, 1312), (torch.rand, 4096), (half_normal, 4096)],
    ids=["normal", "uniform", "half-normal"],
)
def test_the_fast_route(device, sizes, format, draw, k, range_flags):
    layer = random_layer(
        device, sizes, 264 if k < 4096 else 24, k, "mxfp8", format, tail=2, draw=draw
    )
    out, routes = route_of_each_group(layer, range_flags)
    assert not any(routes) and (out - layer.exact()).norm() < 2e-3 * layer.exact().norm()
    assert_accurate(out, layer, fast=True)


@hopper
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_the_guard_sends_outliers_to_the_exact_route(device, format, range_flags):
    offs, x, w = offsets([50] * 6, device), torch.randn(300, 416), torch.randn(6, 136, 416)
    x[:50, :4], w[0, :, :4] = x[:50, :4] * 1e5, w[0, :, :4] / 1e5
    w[1, 135, -32:] *= 1e-5
    x[100, 32:64] = w[2, 0, :32] = x[101] = w[2, 1] = 0  # these do no harm
    x[150, :32], w[4, 7, :32] = 2.0**-121, 2.0**-126
    layer = Layer(Operand.of(x.to(device), "mxfp8", offs), Operand.of(w.to(device), format), offs)
    out, routes = route_of_each_group(layer, range_flags)
    assert routes == [1, 1, 0, 1, 1, 0]
    assert_accurate(out, layer, fast=True)
    exact_rows = torch.tensor(routes, device=device).repeat_interleave(50).bool()
    assert_accurate(out.where(exact_rows[:, None], layer.exact().float()), layer)


def with_folded_weights(layer, experts):
    plain = mx_plain.unswizzled(layer.w.scale, layer.w.data)
    data = layer.w.data.clone()
    data[experts], plain[experts] = torchext.mx_fold(data[experts], plain[experts])
    return layer._replace(w=Operand.of_bytes(data, plain))


@hopper
@pytest.mark.parametrize("sizes", [SOME, MANY], ids=["some", "many"])
def test_folded_weights_give_the_fast_routes_own_result(device, sizes):
    layer = random_layer(device, sizes, 136, 416, "mxfp8", "mxfp8", tail=2)
    folded = with_folded_weights(layer, slice(2))
    assert torch.equal(*(each.run(fast=True, out_dtype=F32) for each in (layer, folded)))


@hopper
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_the_fast_route_with_a_bias_and_16_bit_results(device, format):
    layer = random_layer(device, MANY, 392, 416, "mxfp8", format, tail=2, bias=True)
    layer = with_folded_weights(layer, slice(2)) if format == "mxfp8" else layer
    plain = layer.run(fast=True)
    assert_accurate(plain, layer, fast=True)
    if format == "mxfp8":
        gated = reference.swiglu(layer.run(fast=True, out_dtype=F32), 1.7, 2, 1).bfloat16()
        torch.testing.assert_close(layer.run(fast=True, swiglu=[1.7, 2, 1]), gated)


def test_the_rule_catches_a_lost_block():
    layer = random_layer("cpu", FEW, 40, 1024, BF16, "mxfp4")
    layer.x.data[5, :32] = 0
    with pytest.raises(AssertionError):
        assert_accurate(layer.run(), layer)


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("mean", [4, 64, MANY_TOKENS])
def test_a_gpt_oss_layer_on_the_whole_gpu(kernel_device, mean, monkeypatch):
    monkeypatch.setattr(devices, "capable_gpu", lambda op, device: devices.gpu_of(device))
    sizes = torch.randint(2 * mean + 9, (16,)).tolist()
    for kinds, fast in (
        ((BF16, "mxfp4"), False),
        (("mxfp8", "mxfp8"), False),
        (("mxfp8", "mxfp4"), True),
    ):
        layer = random_layer("cuda", sizes, 1920, 2880, *kinds, tail=2, bias=True)
        assert_accurate(layer.run(fast=fast), layer, fast)
