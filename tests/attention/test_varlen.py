"""`torchext.varlen_attention`: accuracy, forward and backward, and what it promises of offsets."""

import contextlib
import math
import random
from unittest import mock

import pytest
import torch

import torchext
from tests.attention import catalogue
from tests.attention.accuracy import deterministic
from tests.attention.packing import Packed, offsets_of
from tests.attention.planning import empty_call, planned, planned_backward
from tests.attention.test_backward import LEARNED
from tests.attention.test_flex_attention import BACKENDS, compiled
from tests.planning import meta
from torchext.attention import dropout
from torchext.runtime import driver

FP8 = torch.float8_e4m3fn
LENGTHS = [129, 0, 1, 300, 17, 128, 0]
# Among them are more queries than keys, no queries, and no keys.
Q_LENGTHS, KV_LENGTHS = [40, 150, 0, 20, 1, 130], [260, 35, 50, 0, 129, 130]


def check(packed, **options):
    results = torchext.varlen_attention(*packed, return_lse=True, **options)
    packed.assert_accurate(results, gradients=True, **options)


@pytest.mark.parametrize("causal", [False, True])
def test_sequences_of_many_lengths(device, dtype, causal, guard_bands):
    check(Packed(device, LENGTHS, dtype=dtype), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
def test_keys_with_their_own_offsets_and_spare_tokens(device, causal, mode, guard_bands):
    with mode():
        packed = Packed(device, Q_LENGTHS, KV_LENGTHS, heads=4, kv_heads=2, spare=(3, 140))
        check(packed, causal=causal)


@pytest.mark.parametrize("dims", [(64, 64), (192, 128), (256, 256), (80, 48), (7, 33)], ids=str)
def test_head_dims(device, dims, guard_bands):
    packed = Packed(device, Q_LENGTHS, KV_LENGTHS, dim=dims[0], v_dim=dims[1], kv_heads=1)
    check(packed, causal=True)


@pytest.mark.parametrize("window", [(0, 0), (37, 0), (130, 5), (20, None), (None, 140)], ids=str)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
def test_windows(device, window, mode):
    with mode():
        check(Packed(device, [400, 150, 9], [420, 30, 300], heads=1), window=window)


@pytest.mark.parametrize("seed", range(6))
def test_random_batches(device, seed, guard_bands):
    draw = random.Random(seed)
    sizes = [0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 257]
    q_lengths, kv_lengths = (draw.choices(sizes, k=7) for _ in range(2))
    packed = Packed(device, q_lengths, kv_lengths, kv_heads=1, spare=draw.choices(sizes, k=2))
    check(packed, causal=draw.random() < 0.5, window=(draw.choice(sizes), draw.choice(sizes)))


def test_more_sequences_than_the_schedule_has_threads(device):
    lengths = [0] * 2100
    for index in (0, 31, 32, 1021, 1022, 1023, 1024, 2046, 2099):
        lengths[index] = 1 + index % 50
    check(Packed(device, lengths, heads=1), causal=True)


@catalogue.every_mod
def test_mods(device, kind, name):
    mods = catalogue.make(kind, name, device)
    packed = Packed(device, [70, 150], [catalogue.LENGTH, 150], heads=catalogue.HEADS, kv_heads=1)
    results = torchext.varlen_attention(*packed, return_lse=True, **mods)
    gradients = (kind, name) in catalogue.BACKWARD_NAMES
    packed.assert_accurate(results, gradients=gradients, tanh=name in catalogue.USES_TANH, **mods)


def test_mods_see_negative_positions(device):
    """They lie before the first key where a sequence has more queries than keys."""
    table = torch.randn(300).to(device)
    check(
        Packed(device, [200, 30], [60, 31]),
        score_mod=lambda s, b, h, q, kv: s + table[q] * (kv % 3) + (q // 7 + kv) % 5 * (b + 1),
        mask_mod=lambda b, h, q, kv: (q >= -100) | (kv > 9),
    )


@pytest.mark.parametrize("name", LEARNED)
def test_learned_tensors(device, name):
    shapes, make_mod = LEARNED[name]
    tables = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
    packed = Packed(device, [190, 33], [200, 140], spare=(0, 5))
    out = torchext.varlen_attention(*packed, score_mod=make_mod(*tables))
    packed.assert_accurate(out, score_mod=make_mod, tables=tables, gradients=True)


def test_sinks(device):
    sinks = torch.randn(2).to(device).requires_grad_()
    check(Packed(device, Q_LENGTHS, KV_LENGTHS, spare=(0, 9)), causal=True, sinks=sinks)


def test_huge_scores(device):
    """Their rows' statistics are computed again in the backward."""
    check(Packed(device, [40, 150, 3], dim=64), score_mod=lambda s, b, h, q, kv: s - 2e4 * (b == 1))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
def test_dropout(device, mode):
    packed = Packed(device, Q_LENGTHS, KV_LENGTHS)
    seed = torch.tensor([12345], device=device)
    at = {
        "batch": packed.q_sequence[:, None],
        "head": torch.arange(2, device=device).view(-1, 1, 1),
        "q": packed.q_position[:, None],
        "kv": packed.kv_position,
    }
    with mode(), mock.patch.object(dropout, "new_seed", lambda device: seed):
        out = torchext.varlen_attention(*packed, dropout_p=0.3)
        packed.assert_accurate(out, kept=dropout.factors(seed, 0.3, 2, at), gradients=True)


@pytest.mark.only_on("reference", "sm90", "sm100", "sm103")
@pytest.mark.parametrize("dim", [128, 256])
def test_fp8_with_scales_for_each_sequence(device, dim):
    packed = Packed(device, [130, 40], [300, 200], dim=dim, kv_heads=1, dtype=FP8, spare=(0, 3))
    scales = {
        f"{name}_scale": torch.rand(2, heads).to(device) + 0.5
        for name, heads in zip("qkv", (2, 1, 1), strict=True)
    }
    out = torchext.varlen_attention(*packed, causal=True, **scales)
    labels = packed.q_sequence, packed.kv_sequence, packed.kv_sequence
    q, k, v = (
        (tensor.double() * scale[label.clamp(min=0), :, None]).transpose(0, 1)
        for tensor, scale, label in zip(packed.tensors, scales.values(), labels, strict=True)
    )
    scores = (q @ k.mT * dim**-0.5).masked_fill(~packed.visible(causal=True), -math.inf)
    exact = (scores.softmax(-1).nan_to_num() @ v).transpose(0, 1)
    assert out.dtype == torch.bfloat16 and (out - exact).norm() < 4e-2 * exact.norm()
    assert not out[-3:].any()


def results_and_gradients(tensors, *offsets, d_out=None, **options):
    tensors = [each.detach().requires_grad_() for each in tensors]
    out, lse = torchext.varlen_attention(*tensors, *offsets, return_lse=True, **options)
    d_out = torch.ones_like(out) if d_out is None else d_out
    return out, lse, *torch.autograd.grad(out, tensors, d_out)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_neighbours_have_no_effect(device, mode, poison):
    packed = Packed(device, [50, 70, 5, 45, 130], spare=(7, 20))
    is_clean = (packed.q_sequence == 1) | (packed.q_sequence == 3)
    d_out = torch.randn_like(packed.tensors[0])
    *poisoned, poisoned_d_out = (
        each.masked_fill(~is_clean[:, None, None], poison) for each in (*packed.tensors, d_out)
    )
    with mode():
        clean = results_and_gradients(packed.tensors, *packed.offsets, d_out=d_out)
        found = results_and_gradients(poisoned, *packed.offsets, d_out=poisoned_d_out)
    # These sequences have at most two tiles of keys, so the order of dQ's additions cannot show.
    assert all(torch.equal(a[is_clean], b[is_clean]) for a, b in zip(clean, found, strict=True))
    out, lse, *gradients = (each[packed.q_sequence < 0] for each in found)
    assert lse.isneginf().all() and not any(each.any() for each in (out, *gradients))


@pytest.mark.parametrize(
    ("offsets", "meaning"),
    [
        ([0, 100, 40, 150, 200], [0, 100, 100, 150, 200]),
        ([-5, 60, 2**40, 7, -(2**40)], [0, 60, 200, 200, 200]),
        ([200, 0, 200, 0, 200], [200] * 5),
    ],
)
def test_offsets_are_clamped_and_never_decrease(device, offsets, meaning, guard_bands):
    tensors = Packed(device, [200]).tensors
    with deterministic():
        found, wanted = (
            results_and_gradients(tensors, torch.tensor(each, device=device), causal=True)
            for each in (offsets, meaning)
        )
    assert all(map(torch.equal, found, wanted)) and found[0].any() == (meaning[0] < 200)


@pytest.mark.parametrize(
    ("q_lengths", "kv_lengths", "spare"),
    [([], [], 0), ([], [], 5), ([0, 0], [0, 0], 0), ([4], [0], 0), ([0], [4], 0), ([1], [1], 0)],
    ids=str,
)
def test_nothing_or_next_to_nothing(device, q_lengths, kv_lengths, spare):
    packed = Packed(device, q_lengths, kv_lengths, spare=(0, spare))
    out, lse, *gradients = results_and_gradients(packed.tensors, *packed.offsets)
    if packed.visible().any():
        assert torch.equal(out, packed.tensors[2]) and gradients[2].eq(1).all()
    else:
        assert lse.isneginf().all() and not any(each.any() for each in (out, *gradients))


def test_any_strides(device):
    packed = Packed(device, [100, 60])
    fused = torch.stack(packed.tensors, 1)
    head_major = packed.tensors[0].transpose(0, 1).contiguous().transpose(0, 1)
    unaligned = torch.nn.functional.pad(packed.tensors[2], (1, 0))[..., 1:]
    offsets = packed.offsets[0].long().repeat_interleave(2)[::2]
    for tensors in (fused.unbind(1), (head_major, fused[:, 1], unaligned)):
        out = torchext.varlen_attention(*tensors, offsets, packed.offsets[0])
        assert out.is_contiguous()
        packed.assert_accurate(out, gradients=True)


def test_new_lengths_plan_nothing(kernel_device):
    results_and_gradients(
        Packed(kernel_device, [90, 50]).tensors, offsets_of([90, 50]).to(kernel_device)
    )
    with mock.patch.object(driver, "make_ready", side_effect=AssertionError):
        for lengths in ([3, 200, 0, 41], [300, 2]):
            packed = Packed(kernel_device, lengths)
            packed.assert_accurate(
                results_and_gradients(packed.tensors, *packed.offsets)[0].detach()
            )


@pytest.mark.only_on("gpu")
def test_a_graph_replays_with_other_offsets():
    packed, graph = Packed("cuda", [100, 200, 300]), torch.cuda.CUDAGraph()
    other = Packed("cuda", [500, 0, 20], spare=(0, 80))
    with torch.no_grad(), torch.cuda.graph(graph):
        out = torchext.varlen_attention(*packed, causal=True)
    other.tensors = packed.tensors
    packed.offsets[0].copy_(other.offsets[0])
    graph.replay()
    other.assert_accurate(out, causal=True)


def test_memory_and_tiles_are_linear_in_the_tokens():
    def costs(tokens):
        offsets = meta(torch.int32, tokens // 128 + 1)
        call = empty_call((1, 8, tokens, tokens), mask_mod=lambda b, h, q, kv: q != kv)
        plans = [plan(call.replace(cu_seqlens_q=offsets)) for plan in (planned, planned_backward)]
        elements = sum(math.prod(each.meta.shape) for plan in plans for each in plan.buffers)
        return elements, sum(each.grid.ctas for plan in plans for each in plan.launches)

    assert all(a <= 8 * b for a, b in zip(costs(131072), costs(16384), strict=True))


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiling(backend, op_runs):
    slopes = torch.rand(2)
    options = {"causal": True, "window": (50, 0)}
    options["score_mod"] = lambda s, b, h, q, kv: s + slopes[h] * (kv - q)
    attend = compiled(lambda *args: torchext.varlen_attention(*args, **options), backend)
    for lengths in ([40, 70], [3, 100, 20]):
        packed = Packed("cpu", lengths, dim=16)
        packed.assert_accurate(attend(*packed), gradients=True, **options)
    assert len(op_runs) == 4


def test_opcheck():
    packed = Packed("cpu", [5, 9], [7, 3], dim=8, dtype=torch.float32)
    tensors = [each.detach().transpose(0, 1)[None].requires_grad_() for each in packed.tensors]
    options = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), packed.offsets, strict=True))
    torch.library.opcheck(torch.ops.ext.flex_attn, tensors, options | {"window_left": 3})


def test_what_no_kernel_covers_warns_and_is_right(kernel_device):
    packed = Packed(kernel_device, Q_LENGTHS, KV_LENGTHS, dim=520, spare=(2, 3))
    with pytest.warns(UserWarning, match="varlen_attention: the kernels take head dims up to"):
        check(packed, causal=True, score_mod=lambda s, b, h, q, kv: s + (q - kv) * b / 99)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(1, 9, 2, 8)}, ValueError, r"q must be \[tokens, heads, dim\]"),
        ({"k": torch.zeros(8, 2, 8), "v": torch.zeros(8, 2, 8)}, ValueError, "k is needed"),
        ({"cu_seqlens_q": [0, 9]}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_q": torch.tensor([0.0, 9])}, TypeError, "cu_seqlens_q must be torch.int32"),
        ({"cu_seqlens_q": torch.tensor([[0, 9]])}, ValueError, r"\[sequences \+ 1\]"),
        (
            {"cu_seqlens_k": torch.tensor([0, 4, 9])},
            ValueError,
            r"cu_seqlens_k must have shape \[2",
        ),
        ({"window": (-1, 0)}, ValueError, "None for no bound"),
        ({"window": 5}, TypeError, "window must be a pair"),
        ({"window": (1.5, 0)}, TypeError, "must be integers"),
        ({"causal": "top_left"}, ValueError, "causal must be a bool"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict.fromkeys("qkv", torch.zeros(9, 2, 8)) | {"cu_seqlens_q": torch.tensor([0, 9])}
    with pytest.raises(error, match=message):
        torchext.varlen_attention(**arguments | change)
