"""`window` in `flex_attention`, which needs no block lists."""

import contextlib
import math

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from tests.attention.accuracy import assert_accurate, deterministic, random_qkv, trainable
from tests.attention.planning import empty_call, planned, planned_backward


def within(left, right, shift=lambda b: 0):
    left, right = (math.inf if side is None else side for side in (left, right))
    return lambda b, h, q, kv: (kv - q - shift(b) >= -left) & (kv - q - shift(b) <= right)


@pytest.mark.parametrize("window", [(0, 0), (127, 0), (129, 70), (40, None), (None, 3), (2**40, 9)])
@pytest.mark.parametrize("lengths", [(520, 520), (400, 90), (3, 700)], ids=str)
def test_windows(device, window, lengths):
    tensors = trainable(random_qkv(device, *lengths, dim=128, batch=1, kv_heads=1))
    results = torchext.flex_attention(*tensors, enable_gqa=True, return_lse=True, window=window)
    assert_accurate(results, *tensors, mask_mod=within(*window), gradients=True)


@pytest.mark.parametrize("q_len", [1, 16, 200])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
def test_a_window_follows_the_last_valid_key(device, q_len, mode):
    tensors = trainable(random_qkv(device, q_len, 600, dim=64, heads=1))
    lengths = torch.tensor([590, 130], device=device)
    mask = within(150, 0, shift=lambda b: lengths[b] - q_len)
    with mode():
        options = {"causal": "bottom_right", "window": (150, 9), "kv_lengths": lengths}
        out = torchext.flex_attention(*tensors, **options)
        assert_accurate(out, *tensors, mask_mod=mask, gradients=True)


@pytest.mark.parametrize("q_len", [5, 400])
@pytest.mark.parametrize("block", [None, 128, 48])
def test_a_window_and_a_mask(device, q_len, block):
    def mask(b, h, q, kv):
        return (kv // 128 != 1) & (kv % 50 > 0)

    tensors = trainable(random_qkv(device, q_len, 500, dim=64, batch=1, heads=1))
    options = {"mask_mod": mask}
    if block:
        options = {"block_mask": create_block_mask(mask, 1, 1, q_len, 500, device, block)}
    out = torchext.flex_attention(*tensors, causal="bottom_right", window=(200, 0), **options)
    window = within(200, 0, shift=lambda b: 500 - q_len)
    assert_accurate(out, *tensors, mask_mod=lambda *at: mask(*at) & window(*at), gradients=True)


@pytest.mark.parametrize("q_len", [1, 100])
def test_blocks_before_the_window_are_not_read(kernel_device, q_len):
    q, k, v = random_qkv(kernel_device, q_len, 1000, dim=64, batch=1, heads=1)
    options = {"causal": "bottom_right", "window": (100, 0)}
    clean = torchext.flex_attention(q, k, v, **options)
    v[:, :, :768] = math.nan
    assert torch.equal(torchext.flex_attention(q, k, v, **options), clean)


def test_a_window_adds_no_launch():
    shape = (8, 32, 1024, 1024)  # it fills the GPU, so neither call is split
    for plan in (planned, planned_backward):
        plain, windowed = (plan(empty_call(shape, causal=True, window_left=n)) for n in (-1, 100))
        assert windowed.kernels == plain.kernels
