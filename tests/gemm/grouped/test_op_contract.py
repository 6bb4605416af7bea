"""What the MX ops promise beyond their values."""

import re

import pytest
import torch

import torchext
from tests.gemm.grouped.accuracy import offsets, ops, random_layer

both_ways = pytest.mark.only_on("reference", "sm90")
BF16, U8 = torch.bfloat16, torch.uint8


@both_ways
def test_opcheck(device):
    """It cannot compare 8-bit floats, so these calls have bytes."""
    x, w, offs, _, scale, bias = random_layer(
        device, [3, 0, 9], 32, 96, BF16, "mxfp4", bias=True
    ).arguments()
    scale, dense = scale.view(U8), torch.randn(3, 96, 32, device=device).bfloat16()
    learned = [each.clone().requires_grad_() for each in (x, dense, bias)]
    for op, args in (
        (ops.mx_dequantize, (w.mT, scale, BF16, True)),
        (ops.swizzle_scales, (scale[:, :9], offs)),
        (ops.mx_round_columns, (x, offs)),
        (ops.ragged_matmul, (learned[0], w, offs, None, scale)),
        (ops.ragged_matmul, (*learned[:2], offs, None, None, learned[2])),
        (ops.ragged_outer, (x.T, learned[0], offs)),
        (ops.mx_quantized_product, (x, dense, offs, True)),
        (ops.mx_quantized_product, (x.T, x, offs)),
    ):
        torch.library.opcheck(op, args)
    for options in ({}, {"swizzle": True}, {"swizzle": True, "offs": offs}):
        torch.library.opcheck(
            ops.mx_quantize,
            (x, "mxfp4"),
            options,
            test_utils=("test_autograd_registration", "test_faketensor"),
        )


def test_the_released_schemas_still_hold():
    for schema in (
        'ext::mx_quantize(Tensor x, str format, str rounding="rceil", bool swizzle=False, '
        "Tensor? offs=None) -> (Tensor data, Tensor scale)",
        "ext::mx_dequantize(Tensor data, Tensor scale, ScalarType dtype, bool swizzled=False) "
        "-> Tensor",
        "ext::swizzle_scales(Tensor scale, Tensor? offs=None) -> Tensor",
        "ext::mx_round_columns(Tensor x, Tensor offs) -> Tensor",
        "ext::mx_quantized_product(Tensor a, Tensor b, Tensor offs, bool fast=False) -> Tensor",
        "ext::ragged_matmul(Tensor x, Tensor w, Tensor offs, Tensor? x_scale=None, "
        "Tensor? w_scale=None, Tensor? bias=None, ScalarType? out_dtype=None, bool fast=False, "
        "float[]? swiglu=None) -> Tensor",
        "ext::ragged_outer(Tensor a, Tensor b, Tensor offs, Tensor? a_scale=None, "
        "Tensor? b_scale=None, ScalarType? out_dtype=None) -> Tensor",
    ):
        old = torch._C.parse_schema(schema)
        assert getattr(ops, old.name[5:]).default._schema.is_backward_compatible_with(old)


mm = ops.ragged_matmul
# Each takes x [12, 96] in bf16, w [3, 96, 8] in MXFP8, offs and w's scales.
BAD_CALLS = {
    "x has K = 40, which must be a multiple of 32": lambda x, w, o, s: ops.mx_quantize(
        x[:, :40], "mxfp8"
    ),
    "format must be 'mxfp8', 'mxfp8_e5m2' or 'mxfp4', but is 'fp4'": lambda x, w, o, s: (
        ops.mx_quantize(x, "fp4")
    ),
    "rounding must be 'rceil' or 'floor'": lambda x, w, o, s: ops.mx_quantize(x, "mxfp4", "up"),
    "only swizzle=True has a use for it": lambda x, w, o, s: ops.mx_quantize(x, "mxfp4", offs=o),
    "scale has shape [3, 512], but must be [3, 8, 3]": lambda x, w, o, s: ops.mx_dequantize(
        w.mT, s, BF16
    ),
    "scale must be torch.float8_e8m0fnu or torch.uint8": lambda x, w, o, s: ops.swizzle_scales(x),
    "w has K = 40, which must be a multiple of 32": lambda x, w, o, s: mm(
        x[:, :40], w[:, :40], o, None, s
    ),
    "their K, 64 and 96, must match": lambda x, w, o, s: mm(x[:, :64], w, o, None, s),
    "so it is MX data and needs w_scale": lambda x, w, o, s: mm(x, w, o),
    "so it takes no x_scale": lambda x, w, o, s: mm(x, w, o, s, s),
    "w_scale has shape [3, 24], but must be what swizzle_scales makes": lambda x, w, o, s: mm(
        x, w, o, None, s[:, :24]
    ),
    "x_scale has shape [12, 3]": lambda x, w, o, s: mm(x.to(w.dtype), w, o, s.view(-1, 3)[:12], s),
    "or torch.uint8, but is torch.float32": lambda x, w, o, s: mm(x, w, o, None, s.float()),
    "offs must be torch.int32, but is torch.int64": lambda x, w, o, s: mm(x, w, o.long(), None, s),
    "offs has 2 groups, but w has 3 experts": lambda x, w, o, s: mm(x, w, o[:2], None, s),
    "must be torch.bfloat16, but is torch.float16": lambda x, w, o, s: mm(x, w.half(), o),
    "x must be torch.bfloat16, torch.float16": lambda x, w, o, s: mm(x.float(), w, o, None, s),
    "bias has shape [8], but must be [3, 8]": lambda x, w, o, s: mm(x, w, o, None, s, x[0, :8]),
    "w has shape [96, 8], but must be [E, K, N]": lambda x, w, o, s: mm(x, w[0], o, None, s),
    "must be [alpha, limit, up_offset]": lambda x, w, o, s: mm(x, w, o, None, s, swiglu=[1.0]),
    "their K, 96 and 12, must match": lambda x, w, o, s: ops.ragged_outer(x, x, o),
    "K and N are multiples of 32": lambda x, w, o, s: torchext.mx_grouped_mm(x, w.bfloat16(), o),
}


@both_ways
@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_raises_before_any_work(device, message, op_runs):
    x, w, offs, _, scale, _ = random_layer(device, [3, 0, 9], 8, 96, BF16, "mxfp8").arguments()
    op_runs.clear()
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        BAD_CALLS[message](x, w, offs, scale)
    assert not op_runs


@both_ways
def test_export_with_dynamic_rows(device, tmp_path):
    x, w, offs, _, scale, _ = random_layer(device, [3, 0, 9], 8, 96, BF16, "mxfp4").arguments()
    scale = scale.view(U8)

    class Layer(torch.nn.Module):
        def forward(self, x, offs):
            data, x_scale = ops.mx_quantize(x, "mxfp8", swizzle=True, offs=offs)
            return ops.ragged_matmul(data, w, offs, x_scale, scale)

    shapes = [{0: torch.export.Dim("m")}, None]
    program = torch.export.export(Layer(), (x[:5].clone(), offs), dynamic_shapes=shapes)
    if torch.__version__ >= "2.14":  # 2.11 cannot store a graph that has e8m0 tensors
        torch.export.save(program, tmp_path / "layer.pt2")
        program = torch.export.load(tmp_path / "layer.pt2")
    assert torch.equal(program.module()(x, offs), Layer()(x, offs))


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("rows", [4, 1000])
def test_more_than_2_to_the_31_weights_and_no_wide_copy_of_them(kernel_device, rows):
    w = torch.full((64, 14336, 4096), 0x38, dtype=U8, device="cuda").view(torch.float8_e4m3fn)
    scale = torch.full((64, 14336 * 128), 127, dtype=U8, device="cuda")
    x, offs = torch.ones(rows, 4096, dtype=BF16, device="cuda"), offsets([0] * 63 + [rows], "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ops.ragged_matmul(x, w.mT, offs, None, scale)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + 2**21 and (out == 4096).all()


@pytest.mark.only_on("gpu")
def test_a_call_never_waits_for_the_device():
    x, w, offs, *_ = random_layer("cuda", [30, 0, 90], 32, 96, BF16, BF16).arguments()

    def step():
        torchext.mx_grouped_mm(
            x.requires_grad_(), w.requires_grad_(), offs, fast=True
        ).sum().backward()

    step(), step()
    torch.cuda._sleep(2 * 10**9)
    step()
    assert not torch.cuda.current_stream().query()
