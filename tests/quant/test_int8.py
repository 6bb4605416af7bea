import pytest
import torch

from tests.gemm.integer.accuracy import assert_equal, ops
from torchext.quant import reference
from torchext.quant.args import Int8QuantizeArgs
from torchext.runtime.device import BLACKWELL

# Every generation has the same kernel.
pytestmark = [
    pytest.mark.usefixtures("guard_bands"),
    pytest.mark.only_on("reference", "sm90", "sm100"),
]


def assert_as_defined(x, scale=None):
    q, scales = ops.i8_quantize(x, scale)
    expected = reference.int8_quantize(Int8QuantizeArgs(x, scale).map_tensors(torch.Tensor.cpu))
    assert_equal(q, expected[0])
    torch.testing.assert_close(scales.cpu(), expected[1], rtol=0, atol=0, equal_nan=True)


def test_known_rows(device, op_runs):
    x = torch.tensor([[254, 1, 3, 5, -1, -3, -254, 100], [0] * 8], device=device).bfloat16()
    q, scale = ops.i8_quantize(x)
    assert q.tolist() == [[127, 0, 2, 2, 0, -2, -127, 50], [0] * 8]
    assert scale.tolist() == [[2], [0]] and scale.dtype == torch.float32 and len(op_runs) == 1


def test_a_given_scale_saturates(device):
    x = torch.tensor([1e38, -torch.inf, 63.75, -64.5, 1.25, torch.nan], device=device)
    q, scale = ops.i8_quantize(x, torch.tensor(0.5, device=device))
    assert q.tolist() == [127, -128, 127, -128, 2, 0] and scale.tolist() == [0.5]


def test_a_row_that_is_not_finite_shows_in_its_scale(device):
    x = torch.ones(3, 8, device=device).bfloat16()
    x[0, 3], x[1, 5] = torch.nan, -torch.inf
    q, scale = ops.i8_quantize(x)
    assert (q * scale).isnan().all(1).tolist() == [True, True, False]


@pytest.mark.only_on("sm90", *BLACKWELL)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("length", [1, 1024, 1032, 4099, 20000])
def test_row_lengths(device, dtype, length):
    x = torch.randn(7, length, device=device).to(dtype)
    x[0, -1], x[1, 0] = 9, -9
    assert_as_defined(x)


@pytest.mark.only_on("sm90", *BLACKWELL)
def test_it_rounds_as_a_division_does_at_any_magnitude(device):
    scale = torch.rand(276, 1).add(1) * torch.arange(-149, 127.0)[:, None].exp2()
    ties = (torch.arange(-128, 128) + 0.5) * scale
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)], 1).to(device)
    assert_as_defined(x, scale.to(device))
    assert_as_defined(x)


@pytest.mark.only_on("sm90", *BLACKWELL)
def test_views_and_empty_tensors(device):
    x = torch.randn(4, 6, 40, device=device).bfloat16()
    for view in (x[:, :5], x.mT, x[..., 1:9], x[:1].expand(3, 6, 40), x[0, 0], x[:0], x[..., :0]):
        assert_as_defined(view)
    assert_as_defined(x, x[0, :, :1].abs())


def test_the_results_are_constants(device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    assert not any(result.requires_grad for result in ops.i8_quantize(x, x[:, :1]))
