"""e4m3 inputs, against float64 on the same quantised values."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from tests.attention import catalogue
from tests.attention.accuracy import Formula, Rule, causal, few_heads, random_qkv

FP8 = torch.float8_e4m3fn
pytestmark = pytest.mark.only_on("definition", "sm90")


def assert_close(results, q, k, v, **rule):
    out, lse = results
    exact = Formula(q.double(), k.double(), v.double(), Rule(**rule), torch.float64, torch.float64)
    assert out.dtype == torch.bfloat16
    errors = out - exact.out
    assert errors.norm() <= 4e-2 * exact.out.norm()
    # A weight is off by at most 2^-4, or by 2^-13 of the largest; the sums keep 14 bits.
    assert errors.abs().max() <= 2**-3 * v.double().abs().max()
    torch.testing.assert_close(lse.double(), exact.lse, atol=0.01, rtol=1e-3)


@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (128, 128), (256, 256), (192, 128), (23, 41)])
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


def test_a_weight_never_saturates(device):
    q, k, v = random_qkv(device, 64, 900, 128, batch=1, heads=8, dtype=torch.float32)
    q[..., 0], k[..., 0] = 8, 0
    k[0, :, 300, 0] = torch.arange(8) * 1.5 + 5
    tensors = [t.to(FP8) for t in (q, k, v)]
    assert_close(torch.ops.ext.flex_attn(*tensors), *tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
def test_length_16384(dim):
    tensors = random_qkv("cuda", 1024, 16384, dim, batch=1, dtype=FP8)
    assert_close(torch.ops.ext.flex_attn(*tensors), *tensors)


def test_there_are_no_gradients(device):
    q, k, v = random_qkv(device, 8, dtype=FP8)
    with pytest.raises(NotImplementedError, match="no gradients for FP8"):
        torchext.flex_attention(q.requires_grad_(), k, v).sum().backward()
