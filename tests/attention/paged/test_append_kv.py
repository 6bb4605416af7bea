"""`torchext.append_kv`."""

import math

import pytest
import torch

import torchext

FP8 = torch.float8_e4m3fn
SLOTS = [13, -1, 0, 14, 15, 2**40, 7]  # of a pool with 15


def expected_cache(cache, tokens):
    expected = cache.clone(memory_format=torch.contiguous_format)
    for slot, token in zip(SLOTS, tokens, strict=True):
        if 0 <= slot < 15:
            expected[slot // 5, slot % 5] = token
    return expected


@pytest.mark.parametrize("dims", [(64, 128), (7, 9)], ids=str)
@pytest.mark.parametrize("is_head_major", [False, True])
def test_copying(device, dtype, dims, is_head_major):
    caches = [torch.randn(3, 2, 5, dim).to(device, dtype).transpose(1, 2) for dim in dims]
    caches = caches if is_head_major else [each.contiguous() for each in caches]
    k, v = torch.randn(7, 2, sum(dims)).to(device, dtype).split(dims, 2)
    expected = list(map(expected_cache, caches, (k, v)))
    torchext.append_kv(*caches, k, v, torch.tensor(SLOTS, device=device))
    assert all(map(torch.equal, caches, expected))


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("dim", [64, 9])
def test_quantising_saturates_and_keeps_nan(device, source, dim):
    k, v = (torch.randn(2, 7, 2, dim) * torch.randint(-12, 12, (dim,)).exp2()).to(device, source)
    k[0, 0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    caches = torch.zeros(2, 3, 5, 2, dim, device=device)
    k_scale, v_scale = torch.tensor([0.3, 7.0], device=device), 0.011
    scaled = k.float() / k_scale[:, None], v.float() / torch.tensor(v_scale, device=device)
    expected = [expected_cache(caches[0], t.clamp(-448, 448).to(FP8).float()) for t in scaled]
    caches = caches.to(FP8)
    torchext.append_kv(*caches, k, v, torch.tensor(SLOTS, device=device), k_scale, v_scale)
    torch.testing.assert_close(
        caches.float(), torch.stack(expected), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("gives_values", [False, True])
def test_mla_has_one_cache(device, gives_values):
    cache, k = (torch.randn(*shape, 1, 576).to(device, torch.bfloat16) for shape in ((3, 5), (7,)))
    expected = expected_cache(cache, k)
    v_cache, v = (cache[..., :512], k[..., :512]) if gives_values else (None, None)
    torchext.append_kv(cache, v_cache, k, v, torch.tensor(SLOTS, device=device))
    assert torch.equal(cache, expected)


def test_no_tokens(device):
    cache = torch.ones(3, 5, 2, 8, device=device)
    torchext.append_kv(cache, cache, cache[0, :0], cache[0, :0], cache.new_zeros(0).int())
    assert cache.eq(1).all()


def test_autograd_notices_the_write():
    cache, weight = torch.ones(1, 2, 1, 8), torch.ones((), requires_grad=True)
    product = (cache * weight).sum()
    torchext.append_kv(cache, None, torch.zeros(1, 1, 8), None, torch.tensor([0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": torch.zeros(4, 2, 8)}, ValueError, "tokens = 3"),
        ({"v": torch.zeros(3, 2, 9)}, ValueError, "v_dim = 8"),
        ({"v": None}, ValueError, "both v and v_cache, or neither"),
        ({"k": torch.zeros(3, 2, 8).half()}, TypeError, "k must be torch.float32"),
        ({"slots": torch.zeros(3)}, TypeError, "slots must be torch.int32 or"),
        ({"v_scale": 2.0}, ValueError, "v_scale is for a cache of"),
        ({"k_cache": torch.zeros(1, 4, 2, 8).expand(5, -1, -1, -1)}, ValueError, "expanded"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict.fromkeys(("k_cache", "v_cache"), torch.zeros(5, 4, 2, 8))
    arguments |= dict.fromkeys("kv", torch.zeros(3, 2, 8)) | {"slots": torch.arange(3)}
    with pytest.raises(error, match=message):
        torchext.append_kv(**arguments | change)
