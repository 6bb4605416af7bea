"""Small inputs that have broken other attention libraries, with their exact results."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from tests.attention.accuracy import assert_accurate, causal, random_qkv, trainable


@pytest.fixture
def attend(op_runs):
    def run(*args, **kwargs):
        before = len(op_runs)
        results = torchext.flex_attention(*args, return_lse=True, **kwargs)
        assert len(op_runs) == before + 1
        return results

    return run


@pytest.fixture
def zeros(device, dtype):
    return lambda *shape: torch.zeros(shape, dtype=dtype, device=device)


def ramp(v):
    return v.copy_(torch.arange(v.shape[2], device=v.device)[:, None].expand_as(v))


def assert_rows(out, values):
    """Within two units in the last place."""
    expected = torch.tensor(values, dtype=torch.float64, device=out.device).view(-1, 1)
    unit = torch.finfo(out.dtype).eps * torch.exp2(expected.abs().log2().floor())
    assert ((out.double() - expected).abs() <= 2 * unit).all(), out


def assert_lse(lse, values):
    torch.testing.assert_close(lse.cpu(), torch.tensor(values).expand_as(lse), rtol=1e-4, atol=0)


def test_rows_past_the_end_do_not_overflow(attend, zeros):
    q, k, v = trainable([zeros(1, 1, 129, 64), zeros(1, 1, 129, 64), ramp(zeros(1, 1, 129, 64))])
    out, lse = attend(q, k, v, lambda s, b, h, q, kv: s + (q - kv), mask_mod=causal)
    assert not out.isnan().any()
    assert_rows(out[:, :, -1:], 0.581977)
    assert_lse(lse[:, :, -1], 128.458675)
    out.sum().backward()
    assert not q.grad.any() and not k.grad.any() and not v.grad.isnan().any()
    assert_rows(v.grad[:, :, :1], 82.06205)


def test_fully_masked_rows(attend, zeros):
    q, k, v = zeros(1, 1, 4, 64), zeros(1, 1, 2, 64), ramp(zeros(1, 1, 2, 64)) + 1
    out, lse = attend(*trainable([q, k, v]), mask_mod=lambda b, h, q, kv: kv <= q - 2)
    assert_rows(out, [0, 0, 1, 1.5])
    assert_lse(lse, [-math.inf, -math.inf, 0, math.log(2)])
    out.sum().backward()
    assert all(t.grad.isfinite().all() for t in (q, k, v)) and not q.grad[:, :, :2].any()
    assert_rows(v.grad, [1.5, 0.5])


@pytest.mark.parametrize("keys", [40, 640])
def test_finfo_min_is_not_minus_infinity(attend, zeros, device, dtype, keys):
    q, k, _ = random_qkv(device, 2, keys, batch=1, heads=1, dtype=dtype)
    v = ramp(zeros(1, 1, keys, 64))
    visible = torch.arange(keys, device=device) >= torch.tensor([[keys], [keys - 1]], device=device)
    # fp16's smallest number does not absorb a score in fp32, so its scores are equal to begin with.
    q = q * (dtype == torch.bfloat16)
    additive = zeros(2, keys).masked_fill(~visible, torch.finfo(dtype).min)
    out, _ = attend(*trainable([q, k, v]), lambda s, b, h, q, kv: s + additive[q, kv])
    assert all(each.isfinite().all() for each in torch.autograd.grad(out.sum(), (q, k, v)))
    assert_rows(out, [(keys - 1) / 2, keys - 1])
    out, _ = attend(q, k, v, mask_mod=lambda b, h, q, kv: visible[q, kv])
    assert_rows(out, [0, keys - 1])


def test_garbage_beyond_the_valid_keys(attend, zeros):
    k, v = zeros(1, 1, 128, 64), ramp(zeros(1, 1, 128, 64))
    k[:, :, 32:] = v[:, :, 32:] = math.nan
    assert_rows(attend(zeros(1, 1, 1, 64), k[:, :, :32], v[:, :, :32])[0], 15.5)
    lengths = torch.tensor([32], device=k.device)
    assert_rows(attend(zeros(1, 1, 1, 64), k, v, kv_lengths=lengths)[0], 15.5)


def test_a_gqa_ratio_that_is_no_power_of_two(attend, zeros):
    v = ramp(zeros(1, 2, 256, 16))
    v[:, 1] += 1000
    out, _ = attend(zeros(1, 12, 1, 16), zeros(1, 2, 256, 16), v, enable_gqa=True)
    assert_rows(out[0, :, 0], [127.5] * 6 + [1127.5] * 6)


def test_lse_is_a_natural_logarithm(attend, zeros):
    k = zeros(1, 1, 128, 64)
    assert_lse(attend(zeros(1, 1, 3, 64), k, k)[1], 4.85203)


# Memory that is never touched costs nothing on the CPU.
def test_row_offsets_beyond_32_bits(attend, kernel_device, dtype):
    storage = torch.empty(130 * 2**24, dtype=dtype, device=kernel_device)
    k, v = (storage.as_strided((1, 1, 130, 128), (0, 0, 2**24, 1), start) for start in (0, 128))
    v = ramp(v).detach()
    out, _ = attend(k.new_zeros(1, 1, 256, 128), k.zero_(), v.requires_grad_())
    assert_rows(out, 64.5)
    assert_rows(torch.autograd.grad(out.sum(), v)[0], 256 / 130)


def test_table_offsets_beyond_32_bits(attend, kernel_device, dtype):
    compact = torch.rand(130, 128, device=kernel_device) < 0.5
    spread = compact.new_empty(130 * 2**24).as_strided((130, 128), (2**24, 1)).copy_(compact)
    wide, narrow = (lambda b, h, q, kv, table=table: table[q, kv] for table in (spread, compact))
    q, k, v = random_qkv(kernel_device, 130, 128, dtype=dtype)
    assert_accurate(attend(q, k, v, mask_mod=wide), q, k, v, visible=compact)
    # The two kernels add in different orders, which whole numbers do not show.
    exact = (q.zero_(), k, ramp(v))
    assert torch.equal(attend(*exact, mask_mod=wide)[0], attend(*exact, mask_mod=narrow)[0])


def test_a_relative_position_table(attend, device, dtype):
    table = torch.nn.Parameter(torch.randn(2, 512, device=device))
    tensors = trainable(random_qkv(device, 256, batch=1, dtype=dtype))

    def mod(table):
        return lambda s, b, h, q, kv: s + table[h, q - kv + 256]

    assert_accurate(attend(*tensors, mod(table)), *tensors, mod, tables=[table], gradients=True)


def test_a_mask_made_for_other_sizes(attend, zeros, device):
    q, mask = zeros(2, 1, 2, 16), create_block_mask(causal, None, None, 128, 256, device)
    with pytest.raises(ValueError, match="128 queries and 256 keys, but there are 2 queries and 2"):
        attend(q, q, q, block_mask=mask)
