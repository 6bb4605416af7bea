"""`torchext.flash_attn` against FlashAttention-2's definition, over a seeded grid of options."""

import itertools
import math
import random

import pytest
import torch

from tests.attention.packing import offsets_of
from tests.integrations.flash_definition import assert_close, attend, rotate
from torchext import flash_attn as fa
from torchext.runtime import driver

HEADS, DIM = 4, 64
seeds = pytest.mark.parametrize("seed", range(24))


def randn(device, *shape):
    return torch.randn(shape).to(device, torch.float16).requires_grad_()


def random_options(draw, device, batch):
    """Returns the options that the definition shares, and the slopes."""
    options = {
        "softmax_scale": draw.choice([None, 0.2]),
        "causal": draw.random() < 0.5,
        "window_size": draw.choice([(-1, -1), (-1, -1), (9, 0), (30, 5), (-1, 7), (4, -1)]),
        "softcap": draw.choice([0.0, 0.0, 3.0]),
    }
    shape = draw.choice([None, None, (HEADS,), (batch, HEADS)])
    return options, shape and torch.rand(shape).to(device) * 0.3


def by_definition(sequences, options, slopes):
    slopes = [None] * len(sequences) if slopes is None else slopes.expand(len(sequences), -1)
    pairs = (attend(*qkv, **options, slopes=s) for qkv, s in zip(sequences, slopes, strict=True))
    return zip(*pairs, strict=True)


def assert_same_with_gradients(found, exact, inputs):
    d_out = torch.randn_like(found[0])
    ours, theirs = (
        (*each[:2], *torch.autograd.grad(each[0], inputs, d_out)) for each in (found, exact)
    )
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b)


@seeds
def test_dense(device, seed):
    draw = random.Random(seed)
    options, slopes = random_options(draw, device, batch=2)
    q_len, kv_len = draw.choice([(70, 70), (3, 140), (50, 21), (40, 130)])
    q, kv = (
        randn(device, 2, q_len, HEADS, DIM),
        randn(device, 2, kv_len, 2, draw.choice([1, 4]), DIM),
    )
    by_position = 0.0, *options.values(), slopes, seed % 3 == 0, True
    if seed % 2:
        found = fa.flash_attn_kvpacked_func(q, kv, *by_position)
    else:
        found = fa.flash_attn_func(q, *kv.unbind(2), *by_position)
    exact = by_definition(list(zip(q, *kv.unbind(2), strict=True)), options, slopes)
    assert found[0].is_contiguous()
    assert_same_with_gradients(found, list(map(torch.stack, exact)), (q, kv))


@seeds
def test_varlen(device, seed):
    draw = random.Random(seed)
    options, slopes = random_options(draw, device, batch=3)
    lengths = [draw.choices([1, 17, 60, 140], k=3) for _ in "qk"]
    q, kv = randn(device, sum(lengths[0]), HEADS, DIM), randn(device, sum(lengths[1]), 2, 2, DIM)
    extents = *(offsets_of(each, device=device) for each in lengths), 140, 140
    keywords = options | {"alibi_slopes": slopes, "return_attn_probs": True}
    if seed % 2:
        found = fa.flash_attn_varlen_kvpacked_func(q, kv, *extents, **keywords)
    else:
        found = fa.flash_attn_varlen_func(q, *kv.unbind(1), *extents, **keywords)
    sequences = zip(q.split(lengths[0]), *(t.split(lengths[1]) for t in kv.unbind(1)), strict=True)
    outs, lses = by_definition(list(sequences), options, slopes)
    assert_same_with_gradients(found, (torch.cat(outs), torch.cat(lses, 1)), (q, kv))


def test_qkv_packed():
    qkv = randn("cpu", 2, 30, 3, HEADS, DIM)
    exact = torch.stack([attend(*each.unbind(1), causal=True)[0] for each in qkv])
    assert_close(fa.flash_attn_qkvpacked_func(qkv, causal=True), exact)
    found = fa.flash_attn_varlen_qkvpacked_func(
        qkv.flatten(0, 1), offsets_of([30, 30]), 30, 0.0, None, True
    )
    assert_close(found, exact.flatten(0, 1))


def test_varlen_over_pages(device):
    q, (k, v) = randn(device, 23, HEADS, DIM), randn(device, 2, 4, 32, 2, DIM)
    table = torch.tensor([[3, 1], [0, 2]], dtype=torch.int32, device=device)
    extents = offsets_of([3, 20], device=device), offsets_of([50, 33], device=device), 20, 50
    found = fa.flash_attn_varlen_func(q, k, v, *extents, causal=True, block_table=table)
    exact = [
        attend(own, *(each[pages].flatten(0, 1)[:length] for each in (k, v)), causal=True)[0]
        for own, pages, length in zip(q.split([3, 20]), table, (50, 33), strict=True)
    ]
    assert_close(found, torch.cat(exact))


def test_deterministic_takes_the_passes_without_atomics(kernel_device):
    qkv = randn(kernel_device, 1, 40, 3, 1, DIM)
    with driver.watching() as names:
        fa.flash_attn_qkvpacked_func(qkv, deterministic=True).sum().backward()
    assert any("_dq_" in name for name in names) and "ext_backward_postprocess" not in names


def test_dropout():
    q, v = torch.zeros(1, 64, 2, 64), torch.eye(64)[None, :, None].expand(1, -1, 2, -1)
    out = fa.flash_attn_func(q, q, v, dropout_p=0.25)
    assert out.unique().tolist() == pytest.approx([0, 1 / 48])
    assert out.eq(0).float().mean().item() == pytest.approx(0.25, abs=0.03)


@seeds
@torch.no_grad()
def test_with_a_cache(device, seed):
    draw, batch, capacity = random.Random(seed), 3, 96
    options, slopes = random_options(draw, device, batch)
    q_len, layout = draw.choice([1, 1, 4, 20]), ["plain", "indexed", "padded", "paged"][seed % 4]
    new = q_len if seed % 3 else 0
    before = [60] * batch if seed % 5 == 0 else draw.choices(range(12, 70), k=batch)
    starts = [0, 11, 5] if layout == "padded" else [0] * batch
    q, history = randn(device, batch, q_len, HEADS, DIM), randn(device, 2, batch, capacity, 2, DIM)
    stored = torch.full_like(history, math.nan)
    for b in range(batch):
        stored[:, b, starts[b] : before[b]] = history[:, b, starts[b] : before[b]]
    as_tensor = lambda values: torch.tensor(values, dtype=torch.int32, device=device)  # noqa: E731
    keywords = {"cache_seqlens": 60 if seed % 5 == 0 else as_tensor(before), "alibi_slopes": slopes}
    if layout == "paged":
        caches = stored.view(2, -1, 32, 2, DIM).flip(1)
        keywords["block_table"] = as_tensor(range(8, -1, -1)).view(batch, -1)
    elif layout == "indexed":
        caches, keywords["cache_batch_idx"] = stored.flip(1), as_tensor([2, 1, 0])
    else:
        caches, keywords["cache_leftpad"] = stored, as_tensor(starts) if any(starts) else None
    fresh = torch.stack([history[:, b, n : n + new] for b, n in enumerate(before)], 1)
    keywords |= {"k": fresh[0], "v": fresh[1]} if new else {}
    rotated_q = q.clone()
    if new and draw.random() < 0.7:
        angles, is_interleaved = torch.rand(capacity, 16).to(device) * 6, draw.random() < 0.5
        tables = angles.cos().half(), angles.sin().half()
        keywords |= {"rotary_cos": tables[0], "rotary_sin": tables[1]}
        keywords["rotary_interleaved"] = is_interleaved
        advances = options["causal"] or options["window_size"] != (-1, -1)
        for b, n in enumerate(before):
            steps = torch.arange(new, device=device)
            rotated_q[b] = rotate(q[b], *tables, n + steps * advances, is_interleaved)
            history[0, b, n : n + new] = rotate(fresh[0, b], *tables, n + steps, is_interleaved)
    found = fa.flash_attn_with_kvcache(q, *caches, **options, **keywords, return_softmax_lse=True)
    valid = [slice(start, n + new) for start, n in zip(starts, before, strict=True)]
    sequences = [(rotated_q[b], *history[:, b, valid[b]]) for b in range(batch)]
    for ours, exact in zip(found, by_definition(sequences, options, slopes), strict=True):
        assert_close(ours, torch.stack(exact))
    after = (caches.flip(1) if layout in ("paged", "indexed") else caches).view_as(history)
    for side, b in itertools.product(range(2), range(batch)):
        assert_close(after[side, b, valid[b]], history[side, b, valid[b]])
        assert after[side, b, valid[b].stop :].isnan().all()


@torch.no_grad()
def test_they_trace_whole():
    def attend_twice(q, k, v, slopes):
        options = {"causal": True, "softcap": 5.0, "alibi_slopes": slopes}
        return fa.flash_attn_func(q, k, v, **options), fa.flash_attn_with_kvcache(
            q, k, v, **options
        )

    inputs = *(randn("cpu", 2, n, HEADS, DIM).detach() for n in (5, 20, 20)), torch.rand(HEADS)
    dense, cached = torch.compile(attend_twice, backend="aot_eager", fullgraph=True)(*inputs)
    assert_close(dense, attend_twice(*inputs)[0])
    assert_close(cached, dense)


def test_bad_arguments():
    x = torch.zeros(2, 5, 2, 8)
    for call, message in [
        (lambda: fa.flash_attn_func(x[0], x, x), r"q must be \[batch, length, heads, dim\]"),
        (lambda: fa.flash_attn_qkvpacked_func(x[:, :, None]), r"end in \[3, heads, dim\]"),
        (lambda: fa.flash_attn_func(x, x, x, alibi_slopes=torch.ones(3)), r"\[2\] or \[2, 2\]"),
        (lambda: fa.flash_attn_with_kvcache(x, x, x, x, x), "got k, and so needs cache_seqlens"),
        (lambda: fa.flash_attn_with_kvcache(x, x[:1], x[:1]), "only one of 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
