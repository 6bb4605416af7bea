"""e4m3 inputs, against float64 on the same quantised values."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from tests.attention import catalogue
from tests.attention.accuracy import Formula, Rule, causal, few_heads, random_qkv
from torchext.runtime.device import BLACKWELL

FP8 = torch.float8_e4m3fn
pytestmark = pytest.mark.only_on("reference", "sm90", *BLACKWELL)


def assert_close(results, q, k, v, **rule):
    out, lse = results
    exact = Formula(q.double(), k.double(), v.double(), Rule(**rule), torch.float64, torch.float64)
    assert out.dtype == torch.bfloat16
    errors = out - exact.out
    assert errors.norm() <= 4e-2 * exact.out.norm()
    # A weight is off by at most 2^-4, or by 2^-18 of the largest; a block's sums keep 14 bits.
    assert errors.abs().max() <= 2**-3 * v.double().abs().max()
    torch.testing.assert_close(lse.double(), exact.lse, atol=0.01, rtol=1e-3)


@pytest.mark.parametrize(
    ("dim", "v_dim"),
    [(64, 64), (128, 128), (256, 256), (192, 128), (192, 192), (23, 41), (64, 200)],
)
def test_plain(device, dim, v_dim):
    for sizes, is_causal in (((1, 130), False), ((129, 700), False), ((400, 400), True)):
        tensors = random_qkv(device, *sizes, dim, v_dim, dtype=FP8, **few_heads(device))
        results = torch.ops.ext.flex_attn(*tensors, causal=is_causal)
        assert_close(results, *tensors, mask_mod=causal if is_causal else None)


@pytest.mark.parametrize(("name", "dim"), [(None, 128), ("softcap", 128), ("alibi", 256)])
def test_scales_mods_and_lengths(device, name, dim):
    wide = random_qkv(device, 320, dim=dim, heads=4, kv_heads=2, dtype=torch.float32)
    scales = [
        t.abs().amax(dims) / 448 for t, dims in zip(wide, ((2, 3), (0, 2, 3), ()), strict=True)
    ]
    q, k, v = ((t / scale[..., None, None]).to(FP8) for t, scale in zip(wide, scales, strict=True))
    values = [
        t.double() * scale[..., None, None] for t, scale in zip((q, k, v), scales, strict=True)
    ]
    k[1, :, 200:] = v[1, :, 200:] = math.nan
    lengths = torch.tensor([320, 200], dtype=torch.int32, device=device)
    mod = catalogue.make("score", name, device) if name else {}
    results = torchext.flex_attention(
        *(q, k, v),
        **mod,
        **dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True)),
        block_mask=create_block_mask(causal, None, None, 320, 320, device),
        kv_lengths=lengths,
        enable_gqa=True,
        return_lse=True,
    )
    assert_close(
        results, *values, **mod, mask_mod=lambda b, h, q, kv: (kv <= q) & (kv < lengths[b])
    )


@pytest.mark.parametrize("dim", [128, 256])
def test_a_weight_never_saturates(device, dim):
    q, k, v = random_qkv(device, 64, 900, dim, batch=1, heads=8, dtype=torch.float32)
    q[..., 0], k[..., 0] = 8, 0
    k[0, :, 300, 0] = torch.arange(8) * 1.5 + 5
    tensors = [t.to(FP8) for t in (q, k, v)]
    assert_close(torch.ops.ext.flex_attn(*tensors), *tensors)


def relative_error(out, exact):
    return ((out.double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("mean", "bound"), [(0, 4e-2), (1, 2e-2)])
def test_long_sums(device, dim, mean, bound):
    for keys in (4096, 16384, 131072) if device == "cuda" else (8192,):
        q, k, v = random_qkv(device, 128, keys, dim, batch=1, heads=1, dtype=torch.float32)
        q, k, v = q.to(FP8), k.to(FP8), (v + mean).to(FP8)
        exact = (q.double() @ k.double().mT * dim**-0.5).softmax(3) @ v.double()
        assert relative_error(torch.ops.ext.flex_attn(q, k, v)[0], exact) <= bound


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("keys", [32768, 131072])
def test_the_mean_of_many_ones(device, keys, dim):
    q, k, v = (torch.zeros(1, 1, length, dim, device=device) for length in (128, keys, keys))
    out, _ = torch.ops.ext.flex_attn(q.to(FP8), k.to(FP8), (v + 1).to(FP8))
    assert (out - 1).abs().max() <= 0.01


def beside_one_key(device, keys, place, gaps, dim):
    """For each of 128 queries, that key scores its gap above the others, at a scale of 1."""
    q, k = (torch.zeros(1, 1, length, dim, device=device) for length in (128, keys))
    whole = gaps.to(FP8).float()
    q[..., 0], q[..., 1], k[:, :, place, :2] = whole, gaps - whole, 1
    return q.to(FP8), k.to(FP8)


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize(
    ("keys", "place"), [(4096, -1), (4096, 0), (128, 0), (1024, slice(None, None, 128))], ids=str
)
def test_a_constant_comes_back_whatever_the_scores(device, dim, keys, place):
    q, k = beside_one_key(device, keys, place, torch.arange(128, device=device) / 8, dim)
    constants = (torch.arange(dim, device=device) % 240 + 8).byte()  # every mantissa and sign
    constants = constants.masked_fill(constants % 128 > 126, 8).masked_fill(constants % 128 < 8, 9)
    v = constants.repeat(1, 1, keys, 1).view(FP8)
    out, _ = torch.ops.ext.flex_attn(q, k, v, 1.0)
    assert (out.float() / v[:, :, :1].float() - 1).abs().max() <= 0.01


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("place", [0, -1])
def test_weights_far_below_the_largest_still_count(device, place, dim):
    q, k = beside_one_key(device, 4096, place, torch.full((128,), 9.5, device=device), dim)
    v = torch.ones(1, 1, 4096, dim, device=device)
    v[:, :, place] = 0
    out, _ = torch.ops.ext.flex_attn(q, k, v.to(FP8), 1.0)
    assert (out.float() / (4095 / (4095 + math.exp(9.5))) - 1).abs().max() <= 0.04


@pytest.mark.parametrize("dim", [64, 256])
def test_a_nan_stays_in_its_own_head(device, dim):
    q, k, v = random_qkv(device, 130, dim=dim, batch=1, heads=4, dtype=FP8)
    v[0, 0, 7] = k[0, 1, 7] = math.nan
    out, _ = torch.ops.ext.flex_attn(q, k, v)
    assert out[:, :2].isnan().all() and out[:, 2:].isfinite().all()


def test_there_are_no_gradients(device):
    q, k, v = random_qkv(device, 8, dtype=FP8)
    with pytest.raises(NotImplementedError, match="no gradients for FP8"):
        torchext.flex_attention(q.requires_grad_(), k, v).sum().backward()
