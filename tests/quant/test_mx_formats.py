"""Quantising, dequantising and swizzling."""

import pytest
import torch

import torchext
from tests.gemm.grouped.accuracy import offsets, ops
from tests.quant import plain as mx_plain
from torchext.quant.formats import FORMATS
from torchext.runtime.device import BLACKWELL

pytestmark = pytest.mark.usefixtures("guard_bands")
every_format = pytest.mark.parametrize("format", FORMATS)
# The generations differ only in how they convert FP8.
one_generation = pytest.mark.only_on("reference", "sm90", "sm100")
U8 = torch.uint8


def as_bytes(tensor):
    return tensor.view(U8).cpu()


def assert_same_bytes(found, expected):
    for ours, right in zip(found, expected, strict=True):
        assert ours.dtype == right.dtype and ours.is_contiguous()
        assert torch.equal(as_bytes(ours), as_bytes(right))


def widely_spread(device, *shape):
    return (torch.randn(shape) * torch.randn(shape).mul(2).exp()).to(device)


@every_format
@pytest.mark.parametrize("rounding", ["rceil", "floor"])
def test_bytes_equal_torchaos(device, format, rounding, op_runs):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = widely_spread("cpu", 70, 1088).bfloat16()
    x[3] = 0
    element = torch.float4_e2m1fn_x2 if format == "mxfp4" else FORMATS[format].dtype
    scale, data = mx.to_mx(x, element, 32, mx.ScaleCalculationMode[rounding.upper()])
    assert_same_bytes(ops.mx_quantize(x.to(device), format, rounding), (data, scale))
    assert len(op_runs) == 1


@every_format
def test_every_tie_and_its_neighbours(kernel_device, format):
    x = torch.arange(2**15, dtype=torch.int16).view(torch.bfloat16).float()
    x = x[x <= FORMATS[format].largest][-31 * 150 :].view(-1, 31)
    x = torch.cat([x, -x, x.nextafter(2 * x), x.nextafter(0 * x)])
    x = torch.nn.functional.pad(x, (0, 1), value=FORMATS[format].largest)
    found = ops.mx_quantize(x.to(kernel_device), format, "floor")
    assert_same_bytes(found, mx_plain.quantize(x, FORMATS[format], "floor"))


@every_format
@pytest.mark.parametrize("rounding", ["rceil", "floor"])
@pytest.mark.only_on("sm90", *BLACKWELL)
def test_the_whole_range(device, format, rounding):
    x = torch.rand(279, 32).add(1) * torch.arange(-151, 128.0)[:, None].exp2()
    x[0, 0], x[1, 5], x[2, 7] = torch.nan, -torch.inf, -0.0
    expected = mx_plain.quantize(x, FORMATS[format], rounding)
    assert_same_bytes(ops.mx_quantize(x.to(device), format, rounding), expected)
    assert as_bytes(expected[1])[:3, 0].tolist() == [255, 255, 0]


def test_known_blocks(device):
    x = torch.full((4, 32), 2.0**-120, device=device)
    x[0, 0], x[1], x[2], x[3] = 0, 1.9, 448 * 2.0**20, 448 * 2.0**20 + 32
    data, scale = ops.mx_quantize(x, "mxfp8")
    assert as_bytes(scale)[[0, 2, 3], 0].tolist() == [0, 147, 148]
    assert data[0, :2].float().tolist() == [0, 128]
    assert ops.mx_dequantize(data, scale, torch.float32)[:2, 1].tolist() == [2.0**-120, 1.875]
    assert ops.mx_dequantize(*ops.mx_quantize(x, "mxfp8", "floor"), torch.float32)[1, 0] == 1.75


@every_format
def test_every_code_with_every_scale(device, format):
    data = torch.arange(256, dtype=U8).repeat(256, 1).view(FORMATS[format].dtype)
    scale = torch.arange(256, dtype=U8)[:, None].expand(256, 8 * FORMATS[format].per_byte)
    exact = mx_plain.exact_values(data, scale.contiguous())
    for dtype in (torch.float32, torch.bfloat16):
        found = ops.mx_dequantize(data.to(device), scale.to(device), dtype).cpu()
        torch.testing.assert_close(found, exact.to(dtype), rtol=0, atol=0, equal_nan=True)


@one_generation
def test_mxfp4_has_its_low_nibble_first(device):
    data = torch.tensor([0x21, 0xF7] * 8, dtype=U8, device=device).view(torch.float4_e2m1fn_x2)
    scale = torch.tensor([128], dtype=U8, device=device)
    assert ops.mx_dequantize(data, scale, torch.float16)[:4].tolist() == [1, 2, 12, -12]


@one_generation
@pytest.mark.parametrize("shape", [(1, 1), (129, 90), (3, 200, 5), (128, 4)])
def test_the_dense_swizzle_equals_torchaos(device, shape):
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    scale = torch.randint(1, 255, shape, dtype=U8)
    expected = [utils.to_blocked(matrix).flatten() for matrix in scale.view(-1, *shape[-2:])]
    assert torch.equal(ops.swizzle_scales(scale.to(device)).cpu().flatten(), torch.cat(expected))


@one_generation
def test_each_ragged_group_starts_a_tile(device):
    scale, sizes = torch.randint(1, 255, (140, 90), dtype=U8, device=device), [130, 0, 1]
    found = ops.swizzle_scales(scale, offsets(sizes, device))
    assert found.shape == (140 + 3 * 128, 92) and not found[384:].any()
    assert torch.equal(found[:256], ops.swizzle_scales(scale[:130]))
    assert torch.equal(found[256:384], ops.swizzle_scales(scale[130:131]))


@one_generation
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_quantising_can_swizzle_too(device, format):
    x = widely_spread(device, 2, 150, 160).half()
    data, scale = ops.mx_quantize(x, format)
    fused = ops.mx_quantize(x, format, swizzle=True)
    assert_same_bytes(fused, (data, ops.swizzle_scales(scale)))
    values = ops.mx_dequantize(data, scale, torch.float32)
    assert torch.equal(ops.mx_dequantize(*fused, torch.float32, swizzled=True), values)
    offs = offsets([0, 1, 130, *[0] * 40, 9], device)
    data[0].view(U8)[140:] = 0
    fused = ops.mx_quantize(x[0], format, swizzle=True, offs=offs)
    assert_same_bytes(fused, (data[0], ops.swizzle_scales(scale[0], offs)))


@pytest.mark.only_on("sm90", *BLACKWELL)
@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_views(device, format, swizzle):
    x = widely_spread(device, 3, 160, 200).bfloat16()
    views = (
        x.mT,
        x[0, :, :66].T,
        x[..., :64],
        x[:, :7, 1:33],
        x[0, :1, :32].expand(5, 32),
        x[:0, :, :32],
    )
    for view in (*views, x[0, :, :33].T, x[..., :0]):
        data, scale = mx_plain.quantize(view.cpu(), FORMATS[format], "rceil")
        expected = data, mx_plain.swizzle(scale, None) if swizzle else scale
        assert_same_bytes(ops.mx_quantize(view, format, swizzle=swizzle), expected)


@one_generation
def test_rounded_columns_have_blocks_that_start_with_their_group(device, dtype):
    x = widely_spread(device, 100, 96).clamp(-6e4, 6e4).to(dtype)
    found = ops.mx_round_columns(x, offsets([44, 0, 40], device))
    for start, end in ((0, 32), (32, 44), (44, 76), (76, 84), (84, 100)):
        block = torch.nn.functional.pad(x[start:end].T.cpu(), (0, 32 + start - end))
        exact = mx_plain.exact_values(*mx_plain.quantize(block, FORMATS["mxfp8"], "rceil"))
        assert torch.equal(found[start:end].double().cpu(), exact[:, : end - start].T)


@one_generation
def test_folding_gives_a_row_one_scale_unless_that_harms_it(device):
    x = torch.randn(2, 3, 256, device=device)
    x[:, 0, :32], x[:, 1, :32], x[:, 2, :32] = 0, 30 * x[:, 1, :32], 1e5 * x[:, 2, :32]
    before = ops.mx_quantize(x, "mxfp8")
    after = torchext.mx_fold(*before)
    assert (as_bytes(after[1])[:, :2] == as_bytes(before[1])[:, :2].amax(-1, keepdim=True)).all()
    old, new = (ops.mx_dequantize(*each, torch.float32) for each in (before, after))
    assert torch.equal(old[:, 2], new[:, 2])
    assert ((new - old).view(-1, 32).abs() <= 2**-10 * old.view(-1, 32).abs().amax(1, True)).all()


def test_every_bf16_value_rounds_to_mxfp4(device):
    """bf16 has its own arithmetic for this. Each block's first value fixes its scale at 1."""
    values = torch.arange(2**16, dtype=torch.int32).short().view(torch.bfloat16)
    values = values[values.abs() < 8]
    x = torch.nn.functional.pad(values[: len(values) // 16 * 16].view(-1, 16), (16, 0), value=4)
    data, scale = ops.mx_quantize(x.to(device), "mxfp4", "floor")
    assert (scale.view(torch.uint8) == 127).all()
    assert torch.equal(data.cpu(), mx_plain.quantize(x, FORMATS["mxfp4"], "floor")[0])
