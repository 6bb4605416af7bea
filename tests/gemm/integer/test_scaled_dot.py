import pytest
import torch

from tests.gemm.integer.accuracy import (
    assert_scaled_is_accurate,
    ops,
    random_integers,
    random_layer,
)
from torchext.runtime.device import BLACKWELL

pytestmark = pytest.mark.usefixtures("guard_bands")
few_and_many_rows = pytest.mark.parametrize("m", [5, 150])


@few_and_many_rows
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float32])
def test_result_types(device, dtype, m, op_runs):
    layer = random_layer(device, m, 136, 144)
    out = ops.i8_scaled_dot(*layer, out_dtype=dtype)
    assert out.dtype == (dtype or torch.bfloat16) and len(op_runs) == 1
    assert_scaled_is_accurate(out, *layer)


@few_and_many_rows
def test_one_scale_for_all_and_no_bias(device, m):
    a, b, a_scale, b_scale, _ = random_layer(device, m, 77, 100)
    for scales in (
        (a_scale[0, 0], b_scale[:1]),
        (a_scale, b_scale[None, :1]),
        (a_scale[:1], b_scale),
    ):
        assert_scaled_is_accurate(ops.i8_scaled_dot(a, b, *scales), a, b, *scales)


def test_vectors_of_other_types_and_strides(device):
    a, b, a_scale, b_scale, bias = random_layer(device, 70, 80, 64)
    vectors = a_scale.half().repeat(1, 3)[:, 1:2], b_scale.bfloat16(), bias.float().repeat(2)[::2]
    assert_scaled_is_accurate(ops.i8_scaled_dot(a, b, *vectors), a, b, *vectors)


@few_and_many_rows
def test_a_zero_point(device, m):
    a, b, *vectors = random_layer(device, m, 264, 1000)
    a, zero_points = a.view(torch.uint8), random_integers(device, torch.uint8, m, 1)
    for zero_point in (zero_points, zero_points[0, 0]):
        out = ops.i8_scaled_dot(a, b, *vectors, zero_point)
        assert_scaled_is_accurate(out, a, b, *vectors, zero_point)
    b_sums = b.sum(0, dtype=torch.int32)
    assert torch.equal(ops.i8_scaled_dot(a, b, *vectors, zero_point, b_sums=b_sums), out)


def test_a_zero_point_is_subtracted_before_rounding(device):
    a = torch.full((1, 4096), 255, dtype=torch.uint8, device=device)
    b, one = (
        torch.full((4096, 1), 127, dtype=torch.int8, device=device),
        torch.ones((), device=device),
    )
    a[0, 0] = 254
    assert ops.i8_scaled_dot(a, b, one, one, None, a[0, 1], torch.float32).item() == -127


@pytest.mark.parametrize(("b_batch", "vector_batch"), [((), ()), ((), (3, 1)), ((3,), (3, 1))])
def test_batches(device, b_batch, vector_batch):
    a = random_integers(device, torch.int8, 2, 3, 70, 48)
    b = random_integers(device, torch.int8, *b_batch, 48, 72)
    a_scale = torch.rand(2, 3, 70, 1, device=device)
    vectors = a_scale, *torch.randn(2, *vector_batch, 72, device=device), a[..., :1]
    assert_scaled_is_accurate(ops.i8_scaled_dot(a, b, *vectors), a, b, *vectors)


def test_an_empty_k_leaves_the_bias(device):
    layer = random_layer(device, 5, 136, 0)
    assert torch.equal(ops.i8_scaled_dot(*layer), layer[4].expand(5, 136))


def test_a_nan_scale_spoils_only_its_own_results(device):
    layer = random_layer(device, 150, 136, 144)
    layer[2][149], layer[3][135] = torch.nan, torch.nan
    out = ops.i8_scaled_dot(*layer)
    assert out[149].isnan().all() and out[:, 135].isnan().all() and out[:149, :135].isfinite().all()


@pytest.mark.only_on("reference", "sm90", *BLACKWELL)
def test_gradients_of_the_scales_and_the_bias(device):
    a, b, a_scale, b_scale, bias = random_layer(device, 5, 136, 144)
    vectors = [each.float().requires_grad_() for each in (a_scale, b_scale, bias)]
    d_out, zero_point = torch.randn(5, 136, device=device), a[:, :1]
    out = ops.i8_scaled_dot(a, b, *vectors, zero_point, torch.float32)
    exact = (a.double() - zero_point) @ b.double() * vectors[0] * vectors[1] + vectors[2]
    found, expected = (torch.autograd.grad(y, vectors, d_out.to(y.dtype)) for y in (out, exact))
    for ours, right in zip(found, expected, strict=True):
        assert (ours - right).abs().max() <= 1e-5 * right.abs().max()


def test_the_rule_catches_one_wrong_unit():
    layer = random_layer("cpu", 20, 20, 64)
    out = ops.i8_scaled_dot(*layer)
    out.view(torch.int16)[7, 7] += 2
    with pytest.raises(AssertionError):
        assert_scaled_is_accurate(out, *layer)
