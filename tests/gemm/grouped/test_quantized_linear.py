"""`QuantizedLinear`, and the GEMMs' formats that are not MX."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

from tests.gemm.grouped.accuracy import assert_within, offsets, ops
from torchext import QuantizedLinear
from torchext.quant.standard import FORMS, QuantizedWeight, quantize_weight

BF16 = torch.bfloat16
FORMATS = list(FORMS)
SCALED = [("fp8_block", None), ("fp8_row", None), ("int8", None), ("nvfp4", None)] + [
    ("int4", size) for size in (32, 64, 128, 96)
]
# Of a Gaussian matrix, relative to its norm.
ROUNDING = {"int8": 0.012, "int4": 0.12, "nvfp4": 0.11, "mxfp4": 0.13}


def spread_weight(*shape, device="cpu"):
    """Neighbouring rows and blocks differ in scale, so that a misplaced scale shows."""
    *stack, n, k = shape
    by_block = torch.rand(*stack, -(-n // 128), -(-k // 32)) * 6
    exponents = by_block.repeat_interleave(128, -2).repeat_interleave(32, -1)[..., :n, :k]
    weight = (torch.randn(shape) + 0.5) * (exponents + torch.rand(*stack, n, 1) * 3 - 10).exp2()
    return weight.to(device, BF16)


def assert_linear(found, x, weight, bias=None, format=""):
    exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    c = (
        2**-8 if format == "int4" else 2**-13
    )  # its weights are rounded to bf16 once they are scaled
    assert_within(found, exact, x.double().abs() @ weight.double().abs().T, c)


@pytest.mark.parametrize("rows", [3, 40, 200])
@pytest.mark.parametrize(("format", "group_size"), SCALED)
def test_each_format(device, format, group_size, rows):
    weight, bias = spread_weight(200, 384, device=device), torch.randn(200, device=device).to(BF16)
    layer = QuantizedLinear.from_float(weight, bias, format, group_size=group_size)
    layer.quantize_activations = False  # test_fp8_tokens.py and tests/blackwell have those that do
    x = (torch.randn(rows, 384, device=device) + 1).to(BF16)
    assert_linear(layer(x), x, layer.dequantize(), bias, format)


@pytest.mark.parametrize(
    ("format", "k"), [("fp8_block", 135), ("int8", 7), ("nvfp4", 48), ("int4", 160), ("mxfp4", 96)]
)
def test_sizes_that_fill_no_tile(device, format, k):
    layer = QuantizedLinear.from_float(spread_weight(37, k, device=device), None, format)
    x = torch.randn(5, k, device=device).to(BF16)
    assert_linear(layer(x), x, layer.dequantize(), format=format)


@pytest.mark.parametrize("format", ["fp8_block", "int4", "nvfp4"])
def test_fp16(device, format):
    layer = QuantizedLinear.from_float(spread_weight(70, 256, device=device).half(), None, format)
    x = torch.randn(5, 256, device=device).half()
    assert_linear(layer(x), x, layer.dequantize(), format=format)


@pytest.mark.parametrize("format", ["fp8_block", "fp8_row", "int8", "int4", "nvfp4"])
def test_ragged_groups_and_their_gradient(device, format):
    sizes, weight = [5, 0, 9], quantize_weight(spread_weight(3, 1, 130, 256, device=device), format)
    data, name, scale, row_scale = weight.for_gemms()
    x = torch.randn(14, 256, device=device).to(BF16).requires_grad_()
    offs = offsets(sizes, device)
    out = ops.ragged_matmul(x, data.mT, offs, w_scale=scale, format=name, row_scale=row_scale)
    d_out = torch.randn_like(out)
    (d_x,) = torch.autograd.grad(out, x, d_out)
    groups = (each.detach().split(sizes) for each in (x, out, d_out, d_x))
    for w, rows, found, d_found, d_rows in zip(weight.dequantize()[:, 0], *groups, strict=True):
        assert_linear(found, rows, w, format=format)
        magnitudes = d_found.double().abs() @ w.double().abs()
        assert_within(d_rows, d_found.double() @ w.double(), magnitudes, 2**-8)


def test_block_scales_that_are_zero_or_far_apart(device):
    codes = torch.randn(128, 640, device=device).to(torch.float8_e4m3fn)
    scale = torch.tensor([[1e-12, 0, 3e6, 0.7, 1e-3]], device=device)
    layer = QuantizedLinear(QuantizedWeight("fp8_block", codes, scale))
    x = torch.randn(5, 640, device=device).to(BF16)
    x[0, 128:], x[1, 256:384] = 0, 0
    assert_linear(layer(x), x, layer.dequantize())


@pytest.mark.parametrize("format", ["fp8_block", "fp8_row", "int8", "int4", "nvfp4"])
def test_a_long_sum_of_saturated_codes(device, format):
    layer = QuantizedLinear.from_float(torch.full((16, 4096), 0.37, device=device), None, format)
    x = torch.full((3, 4096), 1.1, device=device).to(BF16)
    assert_linear(layer(x), x, layer.dequantize(), format=format)


@pytest.mark.parametrize("format", ["fp8_block", "fp8_row", "int8", "int4", "nvfp4"])
def test_what_is_not_finite_reaches_the_result(device, format):
    weight = spread_weight(40, 256, device=device)
    weight[7, 200] = torch.nan
    layer = QuantizedLinear.from_float(weight, None, format)
    assert layer(torch.ones(3, 256, device=device, dtype=BF16))[:, 7].isnan().all()


@pytest.mark.parametrize("format", FORMATS)
def test_quantising_stays_near_the_weight(format):
    weight = torch.randn(200, 256)
    stored = QuantizedLinear.from_float(weight, None, format).dequantize()
    assert (stored - weight).norm() / weight.norm() < ROUNDING.get(format, 0.035)
    zeros = QuantizedLinear.from_float(torch.zeros(8, 128), None, format)
    assert not zeros.dequantize().any() and not zeros(torch.ones(1, 128, dtype=BF16)).any()


@pytest.mark.parametrize("format", FORMATS)
def test_no_wide_copy_is_held(format):
    layer = QuantizedLinear.from_float(spread_weight(512, 1024), None, format)
    bits = 8 * sum(each.nbytes for each in layer.buffers()) / (512 * 1024)
    assert bits < (5.1 if "4" in format else 8.6)
    with pytest.raises(RuntimeError, match="holds no floating-point weight"):
        layer.weight.data.add_(1)
    x = torch.randn(1024, 2).to(BF16)
    assert torch.equal(layer.weight @ x, layer.dequantize(BF16) @ x)
    assert layer.weight.shape == (512, 1024) and layer.weight.dtype == BF16


@pytest.mark.parametrize("format", FORMATS)
def test_a_state_dict_restores_the_bits_and_a_cast_leaves_them(format):
    first, second = (
        QuantizedLinear.from_float(spread_weight(40, 256), torch.randn(40).to(BF16), format)
        for _ in range(2)
    )
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    x = torch.randn(2, 3, 256).to(BF16)
    assert torch.equal(first(x), second(x))
    assert torch.equal(copy.deepcopy(first).float().to(BF16)(x), first(x))


def test_a_state_dict_can_be_assigned_to_a_layer_without_data():
    layer, x = QuantizedLinear.from_float(spread_weight(40, 256), None, "int4"), torch.randn(3, 256)
    empty = copy.deepcopy(layer).to("meta")
    empty.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(empty(x.to(BF16)), layer(x.to(BF16))) and not empty.weight.is_meta


def test_a_state_dict_of_another_format_or_version_is_refused():
    rows, mx = (
        QuantizedLinear.from_float(torch.randn(8, 32), None, f) for f in ("fp8_row", "mxfp8")
    )
    with pytest.raises(RuntimeError, match="is fp8_row of version 1, but the state dict has mxfp8"):
        rows.load_state_dict(mx.state_dict())
    state = rows.state_dict()
    state._metadata[""]["version"] = 2
    with pytest.raises(RuntimeError, match="of version 2"):
        rows.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"Missing.*weight_scale"):
        rows.load_state_dict({"weight": state["weight"]})


def test_other_types_autocast_and_no_rows():
    layer = QuantizedLinear.from_float(torch.randn(24, 64), torch.randn(24), "int4")
    x = torch.randn(3, 64)
    assert torch.equal(layer(x), F.linear(x, layer.dequantize(), layer.bias))
    with torch.autocast("cpu", BF16):
        assert torch.equal(layer(x), layer(x.to(BF16)))
    assert layer(x[:0].to(BF16)).shape == (0, 24)


@pytest.mark.parametrize("format", ["fp8_block", "int4", "mxfp4"])
def test_it_compiles_whole_with_its_gradients(format):
    bias = torch.randn(24).to(BF16).requires_grad_()
    layer = QuantizedLinear.from_float(spread_weight(24, 128), bias, format)
    x = torch.randn(2, 3, 128).to(BF16).requires_grad_()
    results = [f(x) for f in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True))]
    eager, compiled = ((y, *torch.autograd.grad(y.sum(), (x, layer.bias))) for y in results)
    assert all(map(torch.equal, eager, compiled))
    assert (eager[2] == 6).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: QuantizedLinear.from_float(w, None, "int3"), "format must be"),
        (lambda w: QuantizedLinear.from_float(w[:, :40], None, "int4"), "multiple of 32"),
        (lambda w: QuantizedLinear.from_float(w, None, "int4", group_size=48), "multiples of 32"),
        (lambda w: QuantizedLinear.from_float(w, None, "int8", group_size=32), "is for int4"),
        (lambda w: QuantizedLinear.from_float(w, w[0], "int8"), "weight and bias must be"),
        (lambda w: QuantizedLinear.from_float(w.int(), None, "int8"), "16 bits or more"),
        (lambda w: QuantizedLinear.from_float(w)(w[:, :32].to(BF16)), "x has 32 features"),
        (
            lambda w: QuantizedLinear(quantize_weight(w, "nvfp4")._replace(global_scale=None)),
            "needs weight_global_scale, which is missing",
        ),
        (
            lambda w: QuantizedLinear(quantize_weight(w, "fp8_row")._replace(scale=w[:1, :1])),
            r"weight_scale is .* of shape \[1, 1\]",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.randn(8, 64))
