"""`fp8_grouped_mm`, whose operands are e4m3 with scales in fp32."""

import pytest
import torch

from tests.gemm.grouped.accuracy import assert_within, offsets, ops
from tests.gemm.grouped.test_fp8_tokens import largest_of_each_32
from tests.gemm.grouped.token_rounding import products
from torchext.runtime import driver

FP8 = torch.float8_e4m3fn
# How many elements a scale covers: of a's rows and K, and of b's K and N. None is all of them.
SCALINGS = {
    "tensor": (None, None, None, None),
    "row": (1, None, None, 1),
    "block": (1, 128, 128, 128),
    "columns of blocks": (1, 128, 128, 1),
    "row by block": (1, None, 128, 128),
}


class Operands:
    def __init__(self, sizes, n, k, scaling, spare_rows=0):
        self.sizes, rows = sizes, sum(sizes) + spare_rows
        of_rows, of_a, of_b, of_columns = SCALINGS[scaling]
        self.a, self.a_scale, self.x = self.scaled((1, rows, k), (of_rows, of_a))
        b, b_scale, self.w = self.scaled((len(sizes), n, k), (of_columns, of_b))
        self.a, self.a_scale, self.x = self.a[0], self.a_scale[0], self.x[0]
        self.b, self.b_scale = b.mT, b_scale.mT

    @staticmethod
    def scaled(shape, spans):
        """Returns codes with a mean, their scales, and their values."""
        codes = (torch.randn(shape) * 60 + 40).clamp(-448, 448).to(FP8)
        rows, columns = (
            torch.arange(size) // (span or size)
            for size, span in zip(shape[1:], spans, strict=True)
        )
        scale = (torch.rand(shape[0], rows[-1] + 1, columns[-1] + 1) * 6 - 9).exp2()
        return codes, scale, codes.double() * scale[:, rows][:, :, columns]

    def arguments(self, device="cpu"):
        tensors = self.a, self.b, offsets(self.sizes), self.a_scale, self.b_scale
        return [each.to(device) for each in tensors]

    def assert_accurate(self, found, bias=0):
        exact = products(self.x, self.w, self.sizes) + bias
        magnitudes = products(*map(largest_of_each_32, (self.x, self.w)), self.sizes)
        assert_within(found.cpu(), exact, magnitudes, 2**-8)
        assert (found.cpu() - exact).norm() <= 4e-3 * exact.norm()


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("sizes", [[5, 0, 9], [401, 0, 190]], ids=["few", "many"])
def test_each_scaling(device, scaling, sizes, guard_bands):
    operands = Operands(sizes, n=136, k=288, scaling=scaling, spare_rows=3)
    operands.a_scale[sum(sizes) :] = torch.nan
    operands.assert_accurate(ops.fp8_grouped_mm(*operands.arguments(device)))


@pytest.mark.only_on("sm90")
@pytest.mark.parametrize("n", [1, 128, 260])
def test_many_rows_with_their_own_scales_stay_in_fp8(kernel_device, n, guard_bands):
    operands = Operands([300, 101], n=n, k=2048, scaling="row")
    with driver.watching() as names:
        found = ops.fp8_grouped_mm(*operands.arguments(kernel_device), out_dtype=torch.float32)
    assert names == ["ext_rowwise_gemm_sm90"]
    operands.assert_accurate(found)


@pytest.mark.parametrize("sizes", [[7], [200]])
def test_operands_that_are_transposed(device, sizes):
    operands = Operands(sizes, n=40, k=64, scaling="row")
    a, b, *others = operands.arguments(device)
    a, b = (
        a.view(torch.uint8).T.contiguous().T.view(FP8),
        b.view(torch.uint8).contiguous().view(FP8),
    )
    operands.assert_accurate(ops.fp8_grouped_mm(a, b, *others))


@pytest.mark.parametrize("shape", [(0, 32, 8), (4, 0, 8), (4, 32, 0)], ids=str)
def test_empty_tensors(device, shape):
    m, k, n = shape
    a, b = (torch.ones(each, device=device).to(FP8) for each in ((m, k), (1, k, n)))
    one = torch.ones(1, 1, 1, device=device)
    out = ops.fp8_grouped_mm(a, b, offsets([m], device), one[0], one)
    assert out.shape == (m, n) and not out.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": torch.ones(7, 256).bfloat16()}, TypeError, "a must be torch.float8_e4m3fn"),
        ({"a": torch.ones(7, 128).to(FP8)}, ValueError, "a has K = 128"),
        ({"offs": offsets([7])}, ValueError, "offs has 1 groups"),
        ({"a_scale": torch.ones(7)}, ValueError, r"a_scale has shape \[7\], but must be"),
        ({"a_scale": torch.ones(7, 8)}, ValueError, r"must be \[7 or 1, 1 or 2\]"),
        ({"b_scale": torch.ones(2, 40, 1)}, ValueError, r"b_scale has shape \[2, 40, 1\]"),
        ({"b_scale": torch.ones(2, 1, 40).half()}, TypeError, "b_scale must be torch.float32"),
        ({"out_dtype": FP8}, TypeError, "out_dtype must be"),
    ],
)
def test_bad_arguments(change, error, message):
    names = "a", "b", "offs", "a_scale", "b_scale"
    arguments = dict(zip(names, Operands([3, 4], 40, 256, "row").arguments(), strict=True))
    with pytest.raises(error, match=message):
        ops.fp8_grouped_mm(**arguments | change)


def test_opcheck():
    checks = "test_faketensor", "test_aot_dispatch_dynamic"  # the others cannot compare e4m3
    arguments = tuple(Operands([3, 4], 40, 256, "block").arguments())
    torch.library.opcheck(ops.fp8_grouped_mm, arguments, test_utils=checks)
