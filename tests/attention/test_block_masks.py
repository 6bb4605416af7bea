import math

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import torchext
from tests.attention.accuracy import (
    assert_accurate,
    causal,
    poison_free_memory,
    random_qkv,
    trainable,
)
from tests.attention.planning import empty_call, planned, traced_call


def attend(*args, **kwargs):
    poison_free_memory(args[0].device)
    return torchext.flex_attention(*args, return_lse=True, **kwargs)


def uneven(b, h, q, kv):
    return (q - kv < 300 + 100 * h) & (kv < q + 170 * b) & (q > 140)


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("block", [128, 256, 1024, (128, 384), (256, 64), 64, 16, (100, 37), 1])
def test_any_block_size(device, block, dim):
    tensors = random_qkv(device, 700, 777, dim)
    mask = create_block_mask(uneven, 2, 2, 700, 777, device, block)
    assert_accurate(attend(*tensors, block_mask=mask), *tensors, mask_mod=uneven)


@pytest.mark.parametrize("block", [128, 48])
@pytest.mark.parametrize(("batch", "heads"), [(None, None), (3, None), (None, 4)])
def test_broadcast_over_batch_and_heads(device, batch, heads, block):
    def mod(b, h, q, kv):
        return uneven(b if batch else 1, h if heads else 0, q, kv)

    q, k, v = random_qkv(device, 600, batch=3, heads=4, kv_heads=2)
    mask = create_block_mask(mod, batch, heads, 600, 600, device, block)
    results = attend(q, k[:1], v[:1], block_mask=mask, enable_gqa=True)
    assert_accurate(results, q, k[:1], v[:1], mask_mod=mod)


def random_lists(device, rows, columns):
    """Unsorted partial and full lists, and which blocks each holds."""
    order = torch.rand(2, 2, rows, columns).argsort(-1).int()
    counts = torch.randint(columns // 2 + 1, (2, 2, 2, rows), dtype=torch.int32)
    lists, members = [], []
    for count, indices in zip(counts, (order, order.flip(-1)), strict=True):
        lists += [count.to(device), indices.to(device)]
        members.append((indices.argsort(-1) < count[..., None]).to(device))
    return lists, members


@pytest.mark.parametrize("with_mod", [False, True])
@pytest.mark.parametrize(("block", "columns"), [(128, 7), (128, 90), (32, 20)])
def test_the_lists_decide_what_is_visible(device, block, columns, with_mod):
    lists, members = random_lists(device, 5 if columns < 32 else 1, columns)
    mod = (lambda b, h, q, kv: (q + kv) % 3 == 0) if with_mod else None
    mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=block, mask_mod=mod)
    partial, full = (m.repeat_interleave(block, 2).repeat_interleave(block, 3) for m in members)
    if mod:
        q, kv = (torch.arange(size, device=device) for size in partial.shape[2:])
        partial = partial & mod(0, 0, q[:, None], kv)
    tensors = random_qkv(device, *partial.shape[2:])
    assert_accurate(attend(*tensors, block_mask=mask), *tensors, visible=partial | full)


@pytest.mark.parametrize("block", [128, 48])
def test_bad_counts_and_indices_are_bounded(device, block):
    tensors = random_qkv(device, 3 * block)
    counts = torch.tensor([[[2**31 - 1, -5, 3]]], dtype=torch.int32, device=device)
    rows = [[1, 2**31 - 1, -1], [0, 1, 2], [3, 0, -(2**31)]]
    indices = torch.tensor([[rows]], dtype=torch.int32, device=device)
    results = torch.ops.ext.flex_attn(
        *tensors, kv_num_blocks=counts, kv_indices=indices, q_block=block, kv_block=block
    )
    assert_accurate(
        results, *tensors, mask_mod=lambda b, h, q, kv: q // block + kv // block * 2 == 2
    )


def test_table_indices_are_bounded(device):
    table = torch.randn(5, device=device)
    tensors = random_qkv(device, 200)
    results = attend(*tensors, lambda s, b, h, q, kv: s + table[(kv - 100) * 10**15])
    assert_accurate(results, *tensors, lambda s, b, h, q, kv: s + table[(kv > 100) * 4])


@pytest.mark.parametrize("block", [None, 128, 64])
def test_hidden_blocks_are_not_read(kernel_device, block):
    def mod(b, h, q, kv):
        return (kv < 256) | (kv >= 768)

    q, k, v = random_qkv(kernel_device, 1000)
    mask = {"mask_mod": mod}
    if block:
        mask = {"block_mask": create_block_mask(mod, None, None, 1000, 1000, kernel_device, block)}
    poisoned = v.clone()
    poisoned[:, :, 256:768] = math.nan
    assert_accurate(attend(q, k, poisoned, **mask), q, k, v, mask_mod=mod)


def test_causal_joins_the_lists(device):
    tensors = random_qkv(device, 500)
    mask = create_block_mask(lambda b, h, q, kv: kv >= 128, None, None, 500, 500, device)
    lists = {"kv_num_blocks": mask.full_kv_num_blocks, "kv_indices": mask.full_kv_indices}
    visible = torch.zeros(500, 500, dtype=torch.bool, device=device)
    visible[:384, 128:384] = True  # PyTorch never calls a block at the edge full
    results = torch.ops.ext.flex_attn(*tensors, causal=True, **lists)
    assert_accurate(results, *tensors, visible=visible.tril())


def test_a_bare_mask_joins_a_block_mask(device):
    def odd(b, h, q, kv):
        return kv % 2 == 1

    tensors = random_qkv(device, 400)
    mask = create_block_mask(causal, None, None, 400, 400, device)
    results = attend(*tensors, block_mask=mask, mask_mod=odd)
    assert_accurate(results, *tensors, mask_mod=lambda *at: causal(*at) & odd(*at))


def test_only_other_block_sizes_and_bare_masks_need_a_workspace():
    shape = (4, 16, 131072, 131072)
    assert len(planned(empty_call(shape, block=128, mask_mod=causal)).buffers) == 2
    assert planned(empty_call(shape, mask_mod=causal)).buffers[2].meta.shape == (1, 1, 1024, 1024)


@pytest.mark.parametrize("q_len", [40, 600])
def test_a_mask_of_keys_alone_is_classified_for_one_query(kernel_device, q_len):
    real = (torch.arange(600) >= torch.tensor([[0], [300]])).to(kernel_device)
    tensors = trainable(random_qkv(kernel_device, q_len, 600, heads=1))
    options = {"mask_mod": lambda b, h, q, kv: real[b, kv]}
    out = torchext.flex_attention(*tensors, **options)
    assert_accurate(out, *tensors, gradients=True, **options)
    classify, _ = planned(traced_call(*tensors, **options)).launches
    assert classify.grid.ctas == 2 * 5
