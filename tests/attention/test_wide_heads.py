"""Head dims above 256, in dense and packed calls. paged/ has the tests of MLA."""

import contextlib
import math

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from tests.attention import catalogue
from tests.attention.accuracy import assert_accurate, causal, deterministic, random_qkv, trainable
from tests.attention.packing import Packed
from tests.attention.test_backward import LEARNED, assert_eagers_gradients, check
from tests.attention.test_block_masks import uneven
from tests.attention.test_op import LAYOUTS
from tests.attention.test_options import kept_weights
from tests.planning import A100
from tests.sim import simulate
from torchext.attention import splitting
from torchext.runtime.sizes import minimum

flex_attn = torch.ops.ext.flex_attn
ONE_HEAD = {"batch": 1, "heads": 1}
DIMS = [(512, 512), (320, 320), (257, 263), (512, 128), (72, 448), (384, 64), (40, 512)]

# Blackwell runs the sm80 kernels here, with more shared memory. One test has that.
pytestmark = pytest.mark.only_on("sm80", "sm90")


@pytest.fixture
def device(kernel_device):
    return kernel_device


@pytest.mark.parametrize("is_causal", [False, True])
def test_lengths_around_the_tiles(device, dtype, is_causal, guard_bands):
    for sizes in ((1, 1), (1, 200), (63, 65), (64, 64), (130, 1), (65, 330), (330, 129)):
        check(random_qkv(device, *sizes, 512, dtype=dtype, **ONE_HEAD), is_causal)


@pytest.mark.parametrize("dims", DIMS[1:], ids=str)
def test_head_dims(device, dims, guard_bands):
    check(random_qkv(device, 100, 150, *dims, **ONE_HEAD))


@pytest.mark.parametrize(
    ("architecture", "shared_bytes"), [("sm80", A100.shared_bytes), ("sm100", None)]
)
def test_the_larger_tiles_of_other_gpus(architecture, shared_bytes):
    with simulate(architecture, shared_bytes=shared_bytes):
        check(random_qkv("cpu", 100, 150, 512, batch=1, kv_heads=1), is_causal=True)


@pytest.mark.parametrize(("heads", "q_len"), [(2, 70), (4, 40), (3, 9), (7, 1)])
def test_grouped_heads_and_a_broadcast_batch(device, heads, q_len, guard_bands):
    q, k, v = random_qkv(device, q_len, 140, 512, heads=2 * heads, kv_heads=2)
    check((q, k[:1], v[:1]))


@pytest.mark.parametrize("layout", ["length_first", "unaligned", "inside_nan", "expanded_rows"])
def test_strides(device, layout):
    check([LAYOUTS[layout](each) for each in random_qkv(device, 40, 70, 264, batch=1)])


def test_long_sums_with_a_mean_and_rising_scores(device):
    q, k, v = random_qkv(device, 20, 6000, 512, **ONE_HEAD)
    q[..., 0], k[..., 0] = 8, torch.arange(6000, device=device) // 1500 * -24
    check((q, k, v + 5))


@pytest.mark.parametrize("block", [None, 128, 32, (100, 37)], ids=str)
def test_block_sparsity(device, block):
    tensors = trainable(random_qkv(device, 270, 400, 320, batch=1, kv_heads=1))
    mask = {"mask_mod": uneven}
    if block:
        mask = {"block_mask": create_block_mask(uneven, 1, 2, 270, 400, device, block)}
    out = torchext.flex_attention(*tensors, enable_gqa=True, **mask)
    assert_accurate(out, *tensors, mask_mod=uneven, gradients=True)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("score", name) for name in ("softcap", "alibi", "dense_bias", "row_and_column_scales")),
        *(("mask", name) for name in ("documents", "dense", "nothing")),
    ],
)
def test_mods(device, kind, name):
    mods = catalogue.make(kind, name, device)
    tensors = trainable(random_qkv(device, 70, 136, 512, batch=1, kv_heads=1))
    out = torchext.flex_attention(*tensors, enable_gqa=True, **mods)
    assert_accurate(out, *tensors, **mods, tanh=name in catalogue.USES_TANH, gradients=True)


@pytest.mark.parametrize("name", ["by_head", "by_query", "by_key", "by_distance", "dense"])
def test_a_learned_table_counts_each_score_once(device, name):
    shapes, mod = LEARNED[name]
    tables = trainable([torch.randn(shape).to(device) for shape in shapes])
    tensors = trainable(random_qkv(device, 70, 100, 320, batch=1))
    out = torchext.flex_attention(*tensors, mod(*tables))
    assert_accurate(out, *tensors, mod, tables=tables, gradients=True)


def test_dropout(device):
    tensors = trainable(random_qkv(device, 70, 128, 512, batch=1, kv_heads=1))
    torch.manual_seed(5)
    kept = kept_weights(device, 1, 2, 70, 128, 0.3) / 0.7
    torch.manual_seed(5)
    random_qkv(device, 70, 128, 128, batch=1)  # as kept_weights draws
    out = torchext.flex_attention(*tensors, enable_gqa=True, dropout_p=0.3)
    assert_accurate(out, *tensors, kept=kept, gradients=True)


def test_sinks_a_window_and_nan_beyond_the_lengths(device):
    lengths = torch.tensor([0, 1, 64, 201], device=device)
    tensors = trainable(random_qkv(device, 70, 230, 512, batch=4, heads=1))
    beyond = (torch.arange(230, device=device) >= lengths[:, None])[:, None, :, None]
    k, v = (each + torch.where(beyond, math.nan, 0).to(each) for each in tensors[1:])
    sinks = torch.tensor([2.0], device=device, requires_grad=True)

    def visible(b, h, q, kv):
        distance = q + lengths[b] - 70 - kv
        return (distance >= 0) & (distance <= 90)

    options = {"kv_lengths": lengths, "causal": "bottom_right", "window": (90, 0), "sinks": sinks}
    results = torchext.flex_attention(tensors[0], k, v, return_lse=True, **options)
    assert_accurate(results, *tensors, mask_mod=visible, sinks=sinks, gradients=True)


def test_the_largest_scores_and_nan(device):
    q, k, v = random_qkv(device, 40, 200, 512, batch=1)
    k[0, 1, 100] = math.nan
    out, _, largest = torch.ops.ext.flex_attn_with_max(q, k, v, scale=0.1)
    torch.testing.assert_close(largest[0, 0], (q[0, 0].float() @ k[0, 0].float().T).amax(1) / 10)
    assert out[0, 1].isnan().all() and out[0, 0].isfinite().all()


def test_huge_scores(device):
    q, k, v = random_qkv(device, 70, 100, 512, batch=1)
    q[:, 0] *= 1000
    k[:, 0] *= 1000
    assert_eagers_gradients(trainable([q, k, v]))


@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_batches(device, is_causal, guard_bands):
    lengths = [40, 70, 0, 20, 1, 65], [130, 35, 50, 0, 65, 64]
    packed = Packed(device, *lengths, dim=512, kv_heads=1, spare=(3, 70))
    results = torchext.varlen_attention(*packed, causal=is_causal, return_lse=True)
    packed.assert_accurate(results, causal=is_causal, gradients=True)


@pytest.mark.parametrize("dims", [(512, 512), (257, 263)], ids=str)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
def test_split_tiles(device, dims, mode, monkeypatch, guard_bands):
    monkeypatch.setattr(
        splitting, "choose", lambda work, *_: splitting.Splits(minimum(2, work.heads), blocks=3)
    )
    q, k, v = random_qkv(device, 150, 270, *dims, heads=3, kv_heads=1)
    tensors = trainable([q, k[:1], v[:1]])
    with mode():
        assert_accurate(flex_attn(*tensors, causal=True), *tensors, None, causal, gradients=True)


def test_the_gradients_repeat_their_bits(device):
    tensors = trainable(random_qkv(device, 140, dim=512, batch=1, kv_heads=1))
    out, _ = flex_attn(*tensors)
    first, second = (torch.autograd.grad(out, tensors, out, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
