"""A few queries against many keys."""

import math

import pytest
import torch
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import torchext
from tests.attention import catalogue
from tests.attention.accuracy import assert_accurate, poison_free_memory, random_qkv
from tests.attention.planning import empty_call, planned
from tests.planning import H100, plan_with
from torchext.attention import plain
from torchext.attention.paged import padded
from torchext.runtime import driver


def attend(q, k, v, *args, **kwargs):
    poison_free_memory(q.device)
    return torchext.flex_attention(q, k, v, *args, enable_gqa=True, return_lse=True, **kwargs)


@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (128, 128), (256, 256), (192, 128), (23, 41)])
def test_shapes(kernel_device, dim, v_dim):
    # (batch, heads, kv_heads, queries, keys)
    for batch, heads, kv_heads, *lengths in [
        (1, 4, 1, 1, 5000),
        (3, 2, 2, 1, 17),
        (1, 7, 1, 5, 1025),
        (2, 6, 2, 16, 333),
    ]:
        tensors = random_qkv(kernel_device, *lengths, dim, v_dim, batch, heads, kv_heads)
        assert_accurate(attend(*tensors), *tensors)


@pytest.mark.parametrize("block", [None, 128, 50])
@pytest.mark.parametrize("name", ["alibi", "row_and_column_scales", "waves"])
def test_mods_see_each_rows_own_head(kernel_device, name, block):
    mods = catalogue.make("score", name, kernel_device) | catalogue.make(
        "mask", "by_head", kernel_device
    )
    tensors = random_qkv(kernel_device, 3, 320, heads=4, kv_heads=1)
    mask = {"mask_mod": mods["mask_mod"]}
    if block:
        mask = {
            "block_mask": create_block_mask(mods["mask_mod"], 2, 4, 3, 320, kernel_device, block)
        }
    assert_accurate(attend(*tensors, mods["score_mod"], **mask), *tensors, **mods)


def test_keys_outside_a_window_are_not_read(kernel_device, dtype):
    def window(b, h, q, kv):
        return kv >= 2048

    q, k, v = random_qkv(kernel_device, 1, 3000, batch=1, kv_heads=1, dtype=dtype)
    poisoned = v.clone()
    poisoned[:, :, :2048] = math.nan
    assert_accurate(attend(q, k, poisoned, mask_mod=window), q, k, v, mask_mod=window)


def test_a_cache_that_is_read_without_an_l2_policy(kernel_device):
    q, k, v = random_qkv(kernel_device, 1, 1, batch=1, heads=1)
    k, v = (t.expand(-1, -1, 2**21, -1) for t in (k, v))
    out, lse = attend(q, k, v, kv_lengths=torch.tensor([500], device=kernel_device))
    assert_accurate((out, lse), q, k[:, :, :500], v[:, :, :500])


def test_parts_of_very_different_weight(kernel_device):
    q, k, v = random_qkv(kernel_device, 1, 4000, batch=1, heads=4, kv_heads=1)
    bias = torch.zeros(4, 4000, device=kernel_device)
    bias[0], bias[1, 77], bias[2, 5:], bias[3] = torch.finfo().min, 300, -math.inf, -math.inf

    def mod(s, b, h, q, kv):
        return s + bias[h, kv]

    assert_accurate(attend(q, k, v, mod), q, k, v, mod)


@pytest.mark.parametrize(
    ("batch", "keys", "splits", "splits_if_host_bound"),
    [(1, 500, 1, 1), (1, 1000, 8, 1), (1, 9000, 16, 16), (6, 1000, 2, 1), (16, 9000, 1, 1)],
)
def test_splits_fill_one_wave_unless_a_launch_costs_more(batch, keys, splits, splits_if_host_bound):
    call = empty_call((batch, 8, 1, keys))
    plain_call = plain._PlainArgs(call.q, call.k, call.v, scale=None, causal=False)
    plans = planned(call), plan_with(plain._RUNNER, plain_call, H100)
    found = [plan.launches[0].grid.ctas // (8 * batch) for plan in plans]
    assert found == [splits, splits_if_host_bound]


def test_a_growing_cache_compiles_nothing_new():
    calls = (
        empty_call((1, 8, 1, keys), mask_mod=lambda b, h, q, kv: kv > 3)
        for keys in range(1, 9000, 37)
    )
    assert len({tuple(each.source for each in planned(call).launches) for call in calls}) == 1


@pytest.mark.only_on("gpu")
def test_a_step_replays_as_a_graph():
    q, k, v = random_qkv("cuda", 1, 5000, 128, heads=8, kv_heads=2)
    lengths, graph = torch.tensor([1, 4000], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = torchext.flex_attention(q, k, v, enable_gqa=True, kv_lengths=lengths)
        lengths += 1
    for _ in range(3):
        before = lengths.clone()
        q.normal_()
        graph.replay()
        assert_accurate(out, q, k, v, mask_mod=lambda b, h, q, kv, end=before: kv < end[b])


@pytest.mark.parametrize(("q_len", "page"), [(1, 16), (1, 128), (150, 128)])
def test_a_paged_cache(kernel_device, q_len, page):
    """One pool of pages. Lists name physical pages, and the mods map keys back to positions."""
    device = kernel_device
    lengths, pages = torch.tensor([3 * 128 + 5, 170], device=device), 1024 // page
    q, k, v = random_qkv(device, q_len, 512, heads=4, kv_heads=2)
    table = torch.randperm(pages, device=device).int().view(2, -1)
    logical = table.flatten().argsort() % (pages // 2)
    pools = [t.new_full((1, 2, pages, page, 64), math.nan) for t in (k, v)]
    counts = (lengths + page - 1) // page
    for b, count in enumerate(counts):
        for pool, source in zip(pools, (k, v), strict=True):
            pool[0, :, table[b, :count]] = source[b].unflatten(1, (-1, page))[:, :count]

    def position(kv):
        return logical[kv // page] * page + kv % page

    def visible(b, h, q, kv):
        return kv <= q + lengths[b] - q_len

    def decay(s, b, h, q, kv):
        return s + kv * (h + 1) / 200

    rows = -(-q_len // 128)
    mask = BlockMask.from_kv_blocks(
        counts.int().view(2, 1, 1).expand(2, 1, rows),
        table.view(2, 1, 1, -1).expand(2, 1, rows, -1),
        BLOCK_SIZE=(128, page),
        mask_mod=lambda b, h, q, kv: visible(b, h, q, position(kv)),
        seq_lengths=(q_len, 1024),
        compute_q_blocks=False,
    )
    pools = (pool.flatten(2, 3) for pool in pools)
    results = attend(q, *pools, lambda s, b, h, q, kv: decay(s, b, h, q, position(kv)), mask)
    assert_accurate(results, q, k, v, decay, visible)


def test_pytorchs_paged_attention(device):
    q, k, v = random_qkv(device, 1, 384)
    paged = PagedAttention(8, 128, 2, device)
    for length in (128, 384):  # so that the two entries' pages alternate
        for b in (1, 0):
            paged.reserve(*(torch.tensor([x], device=device) for x in (b, length)))
    pools = k.new_zeros(2, 1, 2, 8 * 128, 64).unbind()
    paged.assign(
        torch.arange(2, device=device), torch.arange(384, device=device).expand(2, -1), k, v, *pools
    )

    def decay(s, b, h, q, kv):
        return s - kv / 100

    def recent(b, h, q, kv):
        return kv > 100 + 50 * b

    mask = paged.convert_logical_block_mask(create_block_mask(recent, 2, None, 1, 384, device))
    assert_accurate(attend(q, *pools, paged.get_score_mod(decay), mask), q, k, v, decay, recent)


STEPS_WITH_LENGTHS = {
    "plain": ({}, True),
    "a window": ({"causal": "bottom_right", "window": (100, 0)}, True),
    "a mod of keys": ({"score_mod": lambda s, b, h, q, kv: s + (kv + h) % 3 * b}, True),
    "a mod of queries": ({"score_mod": lambda s, b, h, q, kv: s + (kv > q + 5)}, False),
    "the first keys alone": ({"causal": "top_left"}, False),
}


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("name", STEPS_WITH_LENGTHS)
def test_a_large_padded_cache_takes_the_paged_schedule(kernel_device, name, queries, monkeypatch):
    monkeypatch.setattr(padded, "LEAST_CACHE_BYTES", 2**20)
    options, is_scheduled = STEPS_WITH_LENGTHS[name]
    given = torch.tensor([2**40, -3, 77, 1], device=kernel_device)
    lengths, sinks = given.clamp(0, 1500), torch.randn(4).to(kernel_device)
    q, k, v = random_qkv(kernel_device, queries, 1500, batch=4, heads=4, kv_heads=2)
    beyond = (torch.arange(1500, device=kernel_device) >= lengths[:, None])[:, None, :, None]

    def visible(b, h, q, kv):
        behind = q + lengths[b] - queries - kv
        is_in_window = (behind >= 0) & (behind <= 100) if "window" in options else True
        return is_in_window & (kv < lengths[b]) & ((kv <= q) | (name != "the first keys alone"))

    options = options | {"sinks": sinks}
    with driver.watching() as names:
        results = attend(q, k.masked_fill(beyond, math.nan), v[:1], kv_lengths=given, **options)
    assert ("ext_paged_attn_decode" in names) == is_scheduled
    assert_accurate(results, q, k, v[:1], options.get("score_mod"), visible, sinks=sinks)
