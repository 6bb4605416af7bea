"""mx_quantized_product with groups that are large enough for its own FP8 kernels."""

import pytest
import torch

from tests.gemm.grouped.accuracy import assert_within, offsets, ops
from tests.quant import plain as mx_plain
from torchext.gemm import reference
from torchext.gemm.grouped_args import RaggedOuterArgs
from torchext.quant.groups import group_slices

pytestmark = [
    pytest.mark.usefixtures("guard_bands"),
    pytest.mark.only_on("sm90"),
]
BF16 = torch.bfloat16
FORMS = pytest.mark.parametrize("form", ["forward", "input gradient", "weight gradient"])


def operands(device, form, sizes, n, k, dtype=BF16, tail=2, draw=torch.randn):
    """The rows past the last offset are NaN."""
    x, d_out = (draw(sum(sizes) + tail, width, device=device).to(dtype) for width in (k, n))
    x[sum(sizes) :] = d_out[sum(sizes) :] = torch.nan
    w = (draw(len(sizes), n, k, device=device) / 64).to(dtype)
    pairs = {"forward": (x, w.mT), "input gradient": (d_out, w), "weight gradient": (d_out.T, x)}
    return *pairs[form], offsets(sizes, device)


def product(a, b, offs):
    if b.dim() == 2:
        return reference.ragged_outer(RaggedOuterArgs(a, b, offs, out_dtype=torch.float64))[0]
    out = a.new_zeros(len(a), b.shape[2], dtype=torch.float64)
    for rows, weights in zip(group_slices(offs, len(a)), b, strict=True):
        out[rows] = a[rows].double() @ weights.double()
    return out


def in_mxfp8(a, b, offs):
    def rounded(x, offs):
        return mx_plain.round_columns(x, offs).double()

    if b.dim() == 2:
        return rounded(a.T, offs).T, rounded(b, offs)
    whole = offs.new_tensor([a.shape[1]])
    return rounded(a.T, whole).T, torch.stack([rounded(each, whole) for each in b])


def assert_is_mxfp8s_product(a, b, offs):
    """The plain magnitudes make this stricter than the fast route's bound."""
    found, (left, right) = ops.mx_quantized_product(a, b, offs, True), in_mxfp8(a, b, offs)
    exact = product(left, right, offs)
    assert found.dtype == a.dtype and (found - exact).norm() < 3e-3 * exact.norm()
    assert_within(found, exact, product(left.abs(), right.abs(), offs) + 2**-10, 2**-8)


@FORMS
def test_the_result(device, form, dtype, range_flags):
    assert_is_mxfp8s_product(*operands(device, form, [385, 0, 3, 63, 129], 416, 160, dtype))
    assert range_flags() == [[0] * 5]


@pytest.mark.parametrize(
    ("form", "sizes", "n", "k"),
    [
        ("forward", [96], 32, 16416),
        ("input gradient", [100], 2080, 32),
        ("weight gradient", [2081, 1024], 32, 96),
    ],
)
def test_long_positive_sums(device, form, sizes, n, k, range_flags):
    assert_is_mxfp8s_product(*operands(device, form, sizes, n, k, draw=torch.rand))
    assert not any(range_flags()[0])


@FORMS
def test_groups_that_folding_would_damage_are_multiplied_in_16_bits(device, form, range_flags):
    a, b, offs = operands(device, form, [128] * 6, 160, 160)
    if form == "weight gradient":
        left, right = a.T[:768].view(6, 128, -1).mT, b[:768].view(6, 128, -1)
    else:
        left, right = a[:768].view(6, 128, -1), b
    left[0, :, :4] *= 1e5
    right[0, :4] /= 1e5
    left[1, -1, -32:] *= 1e-5
    right[2, 32:64, -1] *= 1e-5
    left[3, 5, 32:64] = right[3, :32, 7] = left[3, 6] = right[3, :, 8] = 0  # these do no harm
    left[4, 9, 100] = torch.inf
    found, exact = ops.mx_quantized_product(a, b, offs, True), product(a, b, offs)
    assert range_flags() == [[1, 1, 1, 0, 1, 0]] and torch.equal(found.isfinite(), exact.isfinite())
    rows = slice(3 if b.dim() == 2 else 384)
    assert_within(found[rows], exact[rows], product(a.abs(), b.abs(), offs)[rows], 2**-13)


@FORMS
def test_bad_offsets_and_other_layouts(device, form):
    a, b, offs = operands(device, form, [0, 200, 0, 300], 32, 64, tail=0)
    bad = offs.new_tensor([-5, 200, 3, 2**31 - 1])
    views = (
        a.mT.contiguous().mT if a.is_contiguous() else a.contiguous(),
        torch.cat([b[..., :1], b], -1)[..., 1:],
    )
    results = (ops.mx_quantized_product(*each, True) for each in ((a, b, offs), (*views, bad)))
    assert torch.equal(*results)


@pytest.mark.only_on("gpu")
@FORMS
def test_on_the_whole_gpu(device, form):
    sizes = torch.randint(3000, (8,)).tolist()
    assert_is_mxfp8s_product(*operands(device, form, sizes, 1920, 2880))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((200, 32), (3, 32, 32), "offs has 2 groups, but b has 3"),
        ((200, 40), (2, 40, 32), "multiples of 32"),
        ((40, 200), (200, 32), "multiples of 32"),
        ((200, 32), (2, 64, 32), "their K, 32 and 64"),
        ((200,), (2, 32, 32), r"a has shape \[200\]"),
    ],
)
def test_bad_shapes(device, a, b, message):
    a, b = (torch.ones(shape, dtype=BF16, device=device) for shape in (a, b))
    for fast in (False, True):
        with pytest.raises(ValueError, match=message):
            ops.mx_quantized_product(a, b, offsets([100, 100], device), fast)
