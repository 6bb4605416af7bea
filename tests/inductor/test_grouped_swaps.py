"""The pass that swaps grouped and MX products, through real Inductor."""

import pytest
import torch
import torch.nn.functional as F

from tests.gemm.grouped.accuracy import Layer, Operand, assert_accurate, offsets, ops, random_layer
from tests.inductor.test_integer_swaps import compiled, ops_of, rewritten
from tests.sim import simulate

# The backend does the same whatever runs the op.
pytestmark = [pytest.mark.only_on("sm90", "sm100"), pytest.mark.one_in(simulated=10)]
BF16 = torch.bfloat16
second_version = pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo cannot trace it")


def version_two(function):
    mx, swizzled = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    return lambda a, b, a_scale, b_scale, **more: function(
        a, b, a_scale, mx, b_scale, mx, swizzled, swizzled, output_dtype=BF16, **more
    )


def version_one(function):
    return lambda *args, **more: function(*args, out_dtype=BF16, **more)


@pytest.mark.parametrize(
    "product",
    [
        version_one(torch._scaled_grouped_mm),
        pytest.param(version_two(F.scaled_grouped_mm), marks=second_version),
    ],
    ids=["v1", "v2"],
)
def test_a_scaled_grouped_product(device, product, op_runs):
    layer = random_layer(device, [3, 0, 19, 1], 128, 128, "mxfp8", "mxfp8")
    x, w, offs, x_scale, w_scale, _ = layer.arguments()
    op_runs.clear()
    assert_accurate(compiled(product)(x, w, x_scale, w_scale, offs=offs), layer)
    assert len(op_runs) == 1


def test_a_scaled_weight_gradient(device):
    a, b = (Operand.of(torch.randn(128, 256, device=device), "mxfp8") for _ in range(2))
    scales = [
        F.pad(each.scale.view(torch.uint8), (0, 0, 0, 128)).view(128, -1).view(each.scale.dtype)
        for each in (a, b)
    ]
    inputs, offs = (a.data, b.data.T, *scales), offsets([128, 128], device)
    found = compiled(version_one(torch._scaled_grouped_mm))(*inputs, offs=offs)
    assert (
        torch.equal(found, ops.ragged_outer(*inputs[:2], offs, *scales)) and found.isfinite().all()
    )


@pytest.mark.parametrize(
    ("product", "format"),
    [
        (version_one(torch._scaled_mm), "mxfp8"),
        pytest.param(version_two(F.scaled_mm), "mxfp4", marks=second_version),
    ],
    ids=["v1", "v2"],
)
def test_a_dense_scaled_product(device, product, format):
    x, w = (
        Operand.of(torch.randn(*shape, device=device), format) for shape in ((7, 128), (1, 32, 128))
    )
    layer = Layer(x, w, offsets([7], device), torch.randn(1, 32, device=device).bfloat16())
    a, b = (
        each.view(torch.float4_e2m1fn_x2) if format == "mxfp4" else each
        for each in (x.data, w.data[0])
    )
    assert_accurate(
        compiled(product)(a, b.T, x.scale.flatten(), w.scale.flatten(), bias=layer.bias[0]), layer
    )


def test_a_dense_scaled_product_with_dynamic_rows():
    product, w = (
        compiled(version_one(torch._scaled_mm)),
        Operand.of(torch.randn(1, 32, 128), "mxfp8"),
    )
    for rows in (7, 200, 300):
        x = Operand.of(torch.randn(rows, 128), "mxfp8")
        out = product(x.data, w.data[0].T, x.scale.flatten(), w.scale.flatten())
        assert_accurate(out, Layer(x, w, offsets([rows])))


def test_bf16_is_swapped_both_ways_and_stays_bf16(device, op_runs):
    x, w, offs, *_ = random_layer(device, [16, 0, 24], 32, 64, BF16, BF16).arguments()
    inputs, d_out = (
        (x.requires_grad_(), w.requires_grad_()),
        torch.randn(40, 32, device=device).bfloat16(),
    )
    functions = compiled(lambda *args: torch._grouped_mm(*args), dynamic=True), ops.ragged_matmul
    swapped, direct = (
        (out := f(x, w, offs), *torch.autograd.grad(out, inputs, d_out)) for f in functions
    )
    assert all(map(torch.equal, swapped, direct)) and len(op_runs) == 6


@pytest.mark.parametrize(
    ("architecture", "op"),
    [("sm90", "ragged_matmul"), ("sm80", "ragged_matmul"), ("sm100", "_grouped_mm")],
)
def test_bf16_is_left_to_pytorch_on_blackwell(architecture, op):
    inputs = random_layer("cpu", [64, 0], 32, 64, BF16, BF16).arguments()[:3]
    with simulate(architecture):
        assert ops_of(
            rewritten(lambda *args: torch._grouped_mm(*args), *inputs, options={"ext.strict": True})
        ) == [op]


def test_a_stack_by_a_stack_is_declined():
    x = torch.ones(2, 16, 16, dtype=BF16)
    with pytest.raises(Exception, match="no kernel for operands of 3 and 3 dimensions"):
        compiled(lambda x: torch._grouped_mm(x, x))(x)


@pytest.mark.parametrize(("rows", "is_last"), [(16, True), (512, False)])
def test_a_weight_gradient_larger_than_its_operands_comes_last(rows, is_last):
    def gradients(x, w, offs):
        return torch._grouped_mm(x.T, x, offs).mT, torch._grouped_mm(x, w, offs)

    x, w = torch.randn(rows, 64).bfloat16(), torch.randn(2, 64, 64).bfloat16()
    order = ops_of(rewritten(gradients, x, w, offsets([8, rows - 8], "cpu")))
    assert order == ["ragged_outer", "ragged_matmul"][:: -1 if is_last else 1]
