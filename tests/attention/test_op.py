"""`torch.ops.ext.flex_attn` on every kind of shape, layout and value."""

import math

import pytest
import torch

import torchext  # noqa: F401
from tests.attention.accuracy import (
    assert_accurate,
    causal,
    few_heads,
    poison_free_memory,
    random_qkv,
)


def check(q, k, v, is_causal=False, scale=None):
    poison_free_memory(q.device)
    results = torch.ops.ext.flex_attn(q, k, v, scale, is_causal)
    assert_accurate(results, q, k, v, mask_mod=causal if is_causal else None, scale=scale)
    return results


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_lengths_around_the_tiles(device, dtype, dim, is_causal):
    lengths = [(1, 1), (1, 300), (63, 65), (127, 129), (128, 128), (129, 127), (300, 1)]
    for q_len, kv_len in lengths:
        check(*random_qkv(device, q_len, kv_len, dim, dtype=dtype), is_causal)
    for q_len, kv_len in [(257, 1300), (1100, 1100)]:
        check(*random_qkv(device, q_len, kv_len, dim, dtype=dtype, **few_heads(device)), is_causal)


# Every width of the product with V, and dims that end within each kind of piece.
HEAD_DIMS = [
    *((dim, dim) for dim in (1, 24, 40, 80, 96, 100, 136, 160, 176, 192, 200, 224, 232)),
    *((192, 128), (64, 256), (256, 64), (128, 255), (33, 3)),
]


@pytest.mark.parametrize(("dim", "v_dim"), HEAD_DIMS)
def test_head_dims(device, dim, v_dim):
    check(*random_qkv(device, 200, 700, dim, v_dim, **few_heads(device)))


@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 1), (12, 2), (7, 7), (15, 5)])
def test_grouped_heads(device, heads, kv_heads):
    check(*random_qkv(device, 300, heads=heads, kv_heads=kv_heads), is_causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("length", "batch"), [(100, 67), (250, 41), (900, 7)])
def test_many_tiles_for_each_thread_block(kernel_device, length, batch, dim):
    # The simulated GPU has three SMs.
    batch, heads, repeats = (batch, 12, 20) if kernel_device == "cuda" else (batch // 7, 3, 1)
    q, k, v = random_qkv(kernel_device, length, None, dim, None, batch, heads, heads // 3)
    for is_causal in (False, True):
        out, lse = check(q, k, v, is_causal)
        for _ in range(repeats):  # a race would move the result
            again = torch.ops.ext.flex_attn(q, k, v, causal=is_causal)
            assert torch.equal(again[0], out) and torch.equal(again[1], lse)


def _unaligned(t):
    return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t)


def _inside_nan(t):
    padded = t.new_full([size + 8 for size in t.shape], math.nan)
    return padded[tuple(slice(size) for size in t.shape)].copy_(t)


LAYOUTS = {
    "contiguous": lambda t: t.contiguous(),
    "length_first": lambda t: t.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "transposed": lambda t: t.mT.contiguous().mT,
    "every_other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "odd_row_stride": lambda t: torch.nn.functional.pad(t, (0, 3))[..., :-3],
    "unaligned": _unaligned,
    "inside_nan": _inside_nan,
    "expanded_batch": lambda t: t[:1].expand_as(t),
    "expanded_heads": lambda t: t[:, :1].expand_as(t),
    "expanded_rows": lambda t: t[:, :, :1].expand_as(t),
    "expanded_dim": lambda t: t[..., :1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("operand", [0, 1, 2], ids="qkv")
def test_strides(device, operand, layout):
    tensors = random_qkv(device, 150, 270, dim=40)
    tensors[operand] = LAYOUTS[layout](tensors[operand])
    check(*tensors)
    torch.library.opcheck(torch.ops.ext.flex_attn, tensors, test_utils="test_faketensor")


def test_keys_and_values_broadcast_over_the_batch(device):
    q, k, v = random_qkv(device, 200, batch=3)
    check(q, k[:1], v[:1])
    check(q, k, v[:1], is_causal=True)


def test_the_output_keeps_the_order_of_q(device):
    q, k, v = random_qkv(device, 20)
    assert torch.ops.ext.flex_attn(q, k, v)[0].transpose(1, 2).is_contiguous()
    assert torch.ops.ext.flex_attn(q.contiguous(), k, v)[0].is_contiguous()


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-35, 2.0, 30.0])
def test_scales(device, scale):
    check(*random_qkv(device, 400), is_causal=True, scale=scale)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("lead", [2, 5, 7, 9, 12, 40, 200, 3000])
@pytest.mark.parametrize("key", [0, 500, 999])
@pytest.mark.one_in(15)
def test_one_key_dominates(device, dtype, key, lead, dim):
    """Whichever block it is in, and whether or not it outgrows the softmax's reference."""
    q, k, v = random_qkv(device, 130, 1000, dim, dtype=dtype, **few_heads(device))
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, key, 0] = lead * dim**0.5 / 8
    check(q, k, v)


@pytest.mark.parametrize("slope", [-1, -0.05, 0.05, 1])
def test_scores_that_keep_rising_or_falling(device, dtype, slope):
    q, k, v = random_qkv(device, 130, 2000, 128, dtype=dtype, **few_heads(device))
    q[..., 0], k[..., 0] = 11, torch.arange(2000) * slope
    check(q, k, v)


@pytest.mark.parametrize("deviation", [3, 8, 30])
@pytest.mark.parametrize("dim", [64, 128])
def test_widely_spread_scores_do_not_depend_on_the_tile_before(device, dtype, deviation, dim):
    q, k, v = random_qkv(device, 130, 1300, dim, batch=1, heads=3, dtype=dtype)
    q = q * deviation
    out, _ = check(q, k, v)
    q[:, :2] /= deviation
    assert torch.equal(torch.ops.ext.flex_attn(q, k, v)[0][:, 2], out[:, 2])


def test_nan_and_infinity_stay_in_their_rows(device):
    q, k, v = random_qkv(device, 300, 600)
    q[0, 0, 5, 0] = math.nan
    k[0, 1, 300, 1] = math.nan
    v[1, 0, 7, 2] = math.nan
    k[1, 1, 200, 3] = math.inf
    out, _ = check(q, k, v)
    assert out[0, 0].isnan().any(-1).sum() == 1


@pytest.mark.parametrize(
    "sizes", [{"batch": 0}, {"heads": 0}, {"q_len": 0}, {"kv_len": 0}, {"v_dim": 0}], ids=str
)
def test_empty_tensors(device, sizes):
    q, k, v = random_qkv(device, **{"q_len": 5, "kv_len": 6} | sizes)
    poison_free_memory(device)
    out, lse = torch.ops.ext.flex_attn(q, k, v)
    assert torch.equal(out, q.new_zeros(*q.shape[:3], v.shape[3]))
    torch.testing.assert_close(lse, (q.float() @ k.float().mT / 8).logsumexp(-1))
