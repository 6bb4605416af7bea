"""Hopper's forward with the heads that share keys in one tile, and its other choices of tile."""

import json

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from tests.attention.accuracy import assert_accurate, causal, random_qkv
from tests.attention.planning import planned, traced_call
from tests.attention.test_splitting import call, main_launch
from tests.planning import meta

flex_attn = torch.ops.ext.flex_attn
pytestmark = pytest.mark.only_on("sm90")


def config_of(call):
    return json.loads(main_launch(planned(call)).source.config)


@pytest.mark.parametrize(
    ("group", "q_len", "tile_heads"),
    [(1, 17, 1), (2, 17, 2), (4, 4096, 4), (6, 4096, 2), (7, 32, 4), (7, 64, 2), (7, 65, 1)],
)
def test_how_many_heads_a_tile_has(group, q_len, tile_heads):
    assert config_of(call(1, 2 * group, 2, q_len, 4096))["kTileHeads"] == tile_heads


@pytest.mark.parametrize(("group", "q_len"), [(2, 130), (8, 97), (3, 17), (7, 32), (5, 50)])
def test_each_head_has_its_own_mod_and_sink(kernel_device, group, q_len, guard_bands):
    def alibi(score, b, h, q, kv):
        return score + slopes[h] * (kv - q)

    def visible(b, h, q, kv):
        return kv <= q + 300 - q_len

    qkv = random_qkv(kernel_device, q_len, 300, heads=2 * group, kv_heads=2)
    slopes, sinks = torch.rand(2, 2 * group).to(kernel_device) / 8
    results = torchext.flex_attention(
        *qkv, alibi, enable_gqa=True, return_lse=True, sinks=sinks, causal="bottom_right"
    )
    assert_accurate(results, *qkv, alibi, visible, sinks=sinks)


def test_a_spare_warp_leaves_the_next_groups_head_alone(kernel_device):
    q, k, v = random_qkv(kernel_device, 20, 200, heads=6, kv_heads=2)
    v[:, 0] = torch.nan
    assert_accurate(flex_attn(q, k, v), q, k, v)


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize(
    "mask_mod", [causal, lambda b, h, q, kv: (kv // 128 + q // 128 + h) % 3 > 0], ids=["all", "own"]
)
def test_masks_of_all_heads_and_of_each(kernel_device, mask_mod, is_listed):
    qkv = random_qkv(kernel_device, 300, 400, batch=1, heads=4, kv_heads=1)
    given = {"mask_mod": mask_mod}
    if is_listed:
        heads = None if mask_mod is causal else 4
        given = {"block_mask": create_block_mask(mask_mod, None, heads, 300, 400, kernel_device)}
    out = torchext.flex_attention(*qkv, enable_gqa=True, **given)
    assert_accurate(out, *qkv, mask_mod=mask_mod)


def test_a_bias_for_each_head_and_key(kernel_device):
    def biased(score, b, h, q, kv):
        return score + table[h, kv]

    qkv = random_qkv(kernel_device, 70, 200, batch=1, heads=4, kv_heads=1)
    table = torch.randn(4, 200).to(kernel_device)
    assert_accurate(torchext.flex_attention(*qkv, biased, enable_gqa=True), *qkv, biased)


@pytest.mark.parametrize(("dim", "v_dim"), [(72, 72), (40, 104), (8, 248)])
@pytest.mark.parametrize("heads", [2, 4])
def test_odd_heads_that_start_within_a_sector(kernel_device, dim, v_dim, heads, guard_bands):
    q, k, v = qkv = random_qkv(kernel_device, 140, 300, dim, v_dim, heads=heads, kv_heads=2)
    described = (meta(t.dtype, *t.transpose(1, 2).shape).transpose(1, 2) for t in qkv)
    assert config_of(traced_call(*described))["kShiftsOddHeads"]
    assert_accurate(flex_attn(*qkv), *qkv)
    alone = flex_attn(*qkv)[0][:, heads // 2 :]
    q[:, : heads // 2] = k[:, 0] = v[:, 0] = torch.nan  # which lie just ahead of the odd head
    assert torch.equal(flex_attn(*qkv)[0][:, heads // 2 :], alone)


@pytest.mark.parametrize("kv_len", [1, 77, 96, 97])
@pytest.mark.parametrize("dim", [64, 128])
def test_few_keys_take_a_narrow_block(kernel_device, kv_len, dim):
    assert config_of(call(1, 2, 2, 300, kv_len, dim))["kKeys"] == (96 if kv_len <= 96 else 128)
    qkv = random_qkv(kernel_device, 300, kv_len, dim)
    assert_accurate(flex_attn(*qkv), *qkv)
    assert_accurate(flex_attn(*qkv, causal=True), *qkv, mask_mod=causal)
