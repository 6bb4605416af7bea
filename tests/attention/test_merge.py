"""`torchext.merge_attention`."""

import math

import pytest
import torch

import torchext
from tests.attention.accuracy import random_qkv, trainable


def with_gradients(results, tensors):
    weights = torch.Generator().manual_seed(1)
    d_results = [torch.randn(t.shape, generator=weights, dtype=t.dtype) for t in results]
    return *results, *torch.autograd.grad(results, tensors, d_results)


@pytest.mark.parametrize("compiles", [False, True])
def test_merged_parts_equal_the_whole(compiles):
    """Some queries see nothing of a part, and the first sees nothing at all."""
    q, k, v = tensors = trainable(random_qkv("cpu", 30, dim=8, dtype=torch.float64))

    def attend(first, end):
        keys = slice(first, end)
        options = {"mask_mod": lambda b, h, i, j: j + first < i, "return_lse": True}
        return torchext.flex_attention(q, k[:, :, keys], v[:, :, keys], **options)

    merge = torchext.merge_attention
    merge = torch.compile(merge, backend="aot_eager", fullgraph=True) if compiles else merge
    merged = merge(*zip(attend(0, 7), attend(7, 8), attend(8, 30), strict=True))
    found, expected = (with_gradients(each, tensors) for each in (merged, attend(0, 30)))
    torch.testing.assert_close(found, expected)


def test_an_empty_part_may_hold_anything():
    out, lse = torch.randn(5, 8).bfloat16(), torch.randn(5) * 1e4
    found = torchext.merge_attention([out * math.nan, out], [lse - math.inf, lse])
    assert torch.equal(found[0], out) and torch.equal(found[1], lse)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "at least one"),
        ([torch.ones(2, 3)], [torch.ones(3)], ValueError, r"part 0 has \[2, 3\] and \[3\]"),
        ([torch.ones(3), torch.ones(3).half()], [torch.ones(())] * 2, TypeError, "part 1 has"),
    ],
)
def test_bad_arguments(outs, lses, error, message):
    with pytest.raises(error, match=message):
        torchext.merge_attention(outs, lses)
