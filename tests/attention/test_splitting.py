"""Calls whose tiles are cut into splits, because they are too few to fill the GPU."""

import contextlib
import math

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from tests import kernels
from tests.attention import catalogue, test_options
from tests.attention.accuracy import assert_accurate, causal, deterministic, random_qkv, trainable
from tests.attention.packing import Packed
from tests.attention.planning import planned, planned_backward, traced_call
from tests.planning import B200, H100, meta
from torchext.attention import splitting
from torchext.runtime.sizes import minimum

flex_attn = torch.ops.ext.flex_attn


@pytest.fixture
def device(kernel_device, monkeypatch):
    """Splits every call, unevenly, and some into more splits than they have blocks."""
    monkeypatch.setattr(
        splitting, "choose", lambda work, *_: splitting.Splits(minimum(2, work.heads), blocks=3)
    )
    return kernel_device


@pytest.mark.parametrize(
    ("dim", "v_dim", "mode"),
    [
        (128, 128, contextlib.nullcontext),
        (128, 128, deterministic),
        (256, 256, contextlib.nullcontext),
        (33, 7, contextlib.nullcontext),
    ],
)
def test_grouped_heads(device, dim, v_dim, mode):
    for q_len, kv_len, is_causal in ((400, 520, True), (20, 130, False)):
        tensors = trainable(random_qkv(device, q_len, kv_len, dim, v_dim, 1, heads=3, kv_heads=1))
        with mode():
            results = flex_attn(*tensors, causal=is_causal)
            mask_mod = causal if is_causal else None
            assert_accurate(results, *tensors, mask_mod=mask_mod, gradients=True)


def test_values_with_a_mean_over_several_batch_entries_and_kv_heads(device):
    q, k, v = random_qkv(device, 140, 390, 128, heads=4, kv_heads=2)
    tensors = trainable([q, k + 1, v + 5])
    assert_accurate(flex_attn(*tensors), *tensors, gradients=True)


def test_a_window(device):
    tensors = trainable(random_qkv(device, 530, batch=1, heads=2, kv_heads=1))
    out = torchext.flex_attention(*tensors, enable_gqa=True, window=(200, 30))
    visible = {"mask_mod": lambda b, h, q, kv: (q - kv <= 200) & (kv - q <= 30)}
    assert_accurate(out, *tensors, **visible, gradients=True)


def test_block_lists_and_a_learned_table(device):
    def stripes(b, h, q, kv):
        return (kv // 128 + h) % 3 > 0

    def biased(table):
        return lambda score, b, h, q, kv: score + table[h, kv]

    tensors = trainable(random_qkv(device, 150, 600, batch=1, heads=2, kv_heads=1))
    table = torch.randn(2, 600, device=device, requires_grad=True)
    mask = create_block_mask(stripes, None, 2, 150, 600, device=device)
    out = torchext.flex_attention(*tensors, biased(table), mask, enable_gqa=True)
    assert_accurate(out, *tensors, biased, stripes, tables=[table], gradients=True)


def test_rows_whose_every_score_is_the_least_float_weigh_each_key_alike(device):
    def padded(score, b, h, q, kv):
        return score + torch.where(q % 2 == 0, torch.finfo(torch.float32).min, 0.0)

    q, k, v = random_qkv(device, 40, 450, batch=1, heads=1)
    v = v + torch.arange(450, device=device)[:, None].to(v) / 50
    out = torchext.flex_attention(q, k, v, padded)
    torch.testing.assert_close(out[0, 0, ::2], v[0, 0].float().mean(0).to(v).expand(20, -1))


def test_the_largest_scores_and_nan(device):
    q, k, v = random_qkv(device, 40, 450, batch=1)
    k[0, 1, 300] = math.nan
    out, _, largest = torch.ops.ext.flex_attn_with_max(q, k, v, scale=1.0)
    torch.testing.assert_close(largest[0, 0], (q[0, 0].float() @ k[0, 0].float().T).amax(1))
    assert out[0, 1].isnan().all() and out[0, 0].isfinite().all()


def test_packed_batches(device):
    packed = Packed(device, [300, 0, 40, 129], [200, 9, 0, 260], heads=3, kv_heads=1, spare=(3, 5))
    out = torchext.varlen_attention(*packed, causal=True)
    packed.assert_accurate(out, causal=True, gradients=True)


def test_a_packed_pass_with_the_largest_steps_has_room_for_them(device):
    mods = catalogue.make("score", "row_and_column_scales", device)
    packed = Packed(device, [70, 150], [catalogue.LENGTH, 150], heads=catalogue.HEADS, kv_heads=1)
    packed.assert_accurate(torchext.varlen_attention(*packed, **mods), gradients=True, **mods)


@pytest.mark.parametrize("dim", [64, 256])
def test_keys_that_a_batch_shares(device, dim):
    q, k, v = random_qkv(device, 150, 200, dim, batch=3, heads=2, kv_heads=1)
    tensors = trainable([q, k[:1], v[:1]])
    assert_accurate(flex_attn(*tensors), *tensors, gradients=True)


def test_sinks_count_once(device):
    test_options.test_sinks(device, 200, torch.bfloat16)


def test_dropout(device):
    test_options.test_dropout_has_one_mask_forward_and_backward(device, 200, contextlib.nullcontext)


def test_lengths(device):
    test_options.test_nothing_beyond_the_valid_keys_has_an_effect(
        device, 150, 128, contextlib.nullcontext, "bottom_right"
    )


def call(batch, heads, kv_heads, q_len, kv_len, dim=128, **options):
    q, k = (
        meta(torch.bfloat16, batch, heads, q_len, dim),
        meta(torch.bfloat16, batch, kv_heads, kv_len, dim),
    )
    return traced_call(q, k, k, **options)


def main_launch(plan):
    return next(each for each in plan.launches if "flex_attn" in each.source.name)


@pytest.mark.parametrize(
    ("shape", "is_causal", "plan"),
    [
        ((1, 8, 1, 8192, 8192), True, planned_backward),
        ((1, 71, 1, 2048, 2048, 64), True, planned_backward),
        ((2, 24, 24, 16384, 77, 64), False, planned_backward),
        ((1, 32, 8, 17, 32768), False, planned),
        ((1, 32, 8, 256, 32768), False, planned),
    ],
)
def test_lopsided_shapes_fill_the_gpu_without_spilling(shape, is_causal, plan):
    for gpu in (H100, B200):
        launch = main_launch(plan(call(*shape, causal=is_causal), gpu))
        assert launch.grid.ctas > 0.85 * gpu.sms
    assert kernels.spilled_bytes(launch.source) == 0


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "shape", [(4, 16, 16, 4096, 4096), (1, 32, 8, 4096, 4096), (1, 4, 4, 128, 128)]
)
def test_full_and_short_calls_are_not_split(shape, is_causal):
    for plan in (planned, planned_backward):
        launches = plan(call(*shape, causal=is_causal)).launches
        assert not any("split" in each.source.name for each in launches)


@pytest.mark.parametrize("heads", [2, 16])
def test_a_packed_backward_has_one_kernel_for_all_lengths(heads):
    def kernel(tokens, sequences):
        offsets = meta(torch.int32, sequences + 1)
        packed = call(1, heads, 2, tokens, tokens, causal=True, cu_seqlens_q=offsets)
        return main_launch(planned_backward(packed)).source

    assert len({kernel(*sizes) for sizes in ((9, 2), (2000, 1), (2**17, 3), (2**17, 999))}) == 1


def test_a_huge_group_has_no_more_splits_than_a_kernel_can_count():
    work = splitting.Work(tiles=2000, heads=1024, longest=2**18, mean=2**18, is_even=True)
    assert 1 < splitting.choose(work, splitting.backward_with_dq(128), H100.sms).total < 256


def test_long_tiles_that_add_to_dq_are_split_by_heads():
    for heads, is_split in ((8, False), (64, True)):
        launches = planned_backward(call(1, heads, 8, 16384, 16384, causal=True)).launches
        assert any("sum_splits" in each.source.name for each in launches) == is_split


@pytest.mark.parametrize("dim", [128, 256])
def test_shared_keys_take_no_more_memory_in_a_larger_batch(dim):
    def bytes_for_keys(batch):
        q, k = meta(torch.bfloat16, batch, 4, 128, dim), meta(torch.bfloat16, 1, 4, 65536, dim)
        buffers = [each.meta for each in planned_backward(traced_call(q, k, k)).buffers]
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in buffers) / k.nbytes

    assert bytes_for_keys(batch=64) < 1.1 * bytes_for_keys(batch=2) < 7
