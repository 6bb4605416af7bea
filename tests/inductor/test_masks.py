"""Masks that a graph builds become programs, and hide what they hid."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.attention.accuracy import random_qkv, trainable
from tests.inductor.swapping import Swapped, assert_same_meaning, with_gradients
from torchext.attention import reference
from torchext.attention.mods.recorder import Arguments
from torchext.attention.mods.tracing import trace
from torchext.runtime.device import BLACKWELL

LEAST = torch.finfo(torch.float32).min
sdpa = F.scaled_dot_product_attention


def problem(length=300):
    """Left padding leaves the first queries of the second entry without a key."""
    real = torch.ones(2, length, dtype=torch.long)
    real[0, -length // 2 :] = real[1, : length // 2] = 0
    return *(torch.randn(2, 2, length, 8, requires_grad=True) for _ in range(3)), real


def positions(real):
    at = torch.arange(real.shape[1], device=real.device)
    return at[:, None], at


def padded_causal(real):
    q, kv = positions(real)
    return (kv <= q) & real.bool()[:, None, None, :]


def window(real):
    q, kv = positions(real)
    return (q - kv >= 0) & (q - kv < 50)


def packed(real):
    (q, kv), ids = positions(real), (real.diff(prepend=real[:, :1]) != 0).cumsum(1)
    batch = torch.arange(len(real))[:, None, None, None]
    return ((ids[batch, q] == ids[batch, kv]) & (q >= kv)).expand(-1, 1, -1, -1)


def built_in_place(real):
    q, kv = positions(real)
    mask = real.new_zeros(len(kv), len(kv), dtype=torch.bool)
    mask.masked_fill_(kv < (q + 1).view(-1, 1), True)
    mask &= kv != 7
    return mask[None, None]


MASKS = {
    "padded causal": padded_causal,
    "window": window,
    "packed": packed,
    "in place": built_in_place,
    "triangle": lambda real: torch.tril(torch.ones(len(real[0]), len(real[0])), -2) != 0,
    "both sides": lambda real: (real[:, None, :] * real[:, :, None]).unsqueeze(1) == 1,
}
STYLES = {
    "sdpa": lambda q, k, v, m: sdpa(q, k, v, m),
    "sdpa, least": lambda q, k, v, m: sdpa(q, k, v, torch.where(m, 0.0, LEAST)),
    "sdpa, infinite": lambda q, k, v, m: sdpa(q, k, v, torch.where(m, 0.0, -math.inf)),
    "added": lambda q, k, v, m: (q @ k.mT + torch.where(m, 0.0, LEAST)).softmax(-1).to(v.dtype) @ v,
    "multiplied": lambda q, k, v, m: (q @ k.mT + (1.0 - m.float()) * LEAST).softmax(-1) @ v,
    "filled": lambda q, k, v, m: (q @ k.mT).masked_fill(~m, -1e9).softmax(-1) @ v,
    "filled, then scaled": lambda q, k, v, m: ((q @ k.mT).where(m, -1e20) / 3).softmax(-1) @ v,
    "infinite": lambda q, k, v, m: (q @ k.mT).masked_fill(m == 0, -math.inf).softmax(-1) @ v,
    "logarithm": lambda q, k, v, m: (q @ k.mT + m.float().log()).softmax(-1) @ v,
    "capped": lambda q, k, v, m: ((q @ k.mT).tanh() + torch.where(m, 0.0, LEAST)).softmax(-1) @ v,
    "beside a bias": lambda q, k, v, m: (
        (q @ k.mT + torch.where(m, k[:1, :, None, :, 0], LEAST)).softmax(-1) @ v
    ),
    "twice": lambda q, k, v, m: (
        ((q @ k.mT).masked_fill(~m, LEAST) + (torch.arange(300) % 3 == 0) * LEAST).softmax(-1) @ v
    ),
}


def written_sdpa(q, k, v, mask):
    """SDPA's own backward has the wrong weights in rows that a finite number hides."""
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0) @ v


def check(function, monkeypatch, *args, **options):
    swapped = Swapped(function, **options)
    found = with_gradients(swapped, *args)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "sdpa", written_sdpa)
        expected = with_gradients(function, *args)
    count = 1 if expected[0].isnan().any() else None  # the gradients are NaN, but not all alike
    torch.testing.assert_close(
        found[:count], expected[:count], atol=5e-5, rtol=5e-5, equal_nan=True
    )
    return swapped


@pytest.mark.parametrize(
    ("mask", "style"),
    [("padded causal", style) for style in STYLES]
    + [(mask, style) for mask in list(MASKS)[1:] for style in ("sdpa", "added")],
)
def test_a_built_mask_is_never_read(mask, style, monkeypatch):
    swapped = check(
        lambda q, k, v, r: STYLES[style](q, k, v, MASKS[mask](r)), monkeypatch, *problem()
    )
    assert len(swapped.calls()) == 1 and not swapped.dense_captures()
    assert len(swapped.nodes(torch.ops.ext.mask_blocks)) == 1


@pytest.mark.parametrize("style", ["sdpa", "added", "infinite"])
def test_any_other_mask_is_read(style, monkeypatch):
    *tensors, real = problem()
    swapped = check(STYLES[style], monkeypatch, *tensors, padded_causal(real))
    assert len(swapped.dense_captures()) == 1


@pytest.mark.parametrize(
    "attend", [lambda *t: sdpa(*t), lambda q, k, v, m: (q @ k.mT + m).softmax(-1) @ v]
)
@pytest.mark.parametrize("fill", [LEAST, -math.inf])
def test_hidden_rows_of_an_additive_tensor(attend, fill, monkeypatch):
    *tensors, real = problem(40)
    check(attend, monkeypatch, *tensors, torch.where(padded_causal(real), 0.0, fill))


@pytest.mark.parametrize("shift", [0, 12])
def test_a_causal_mask_needs_no_program(shift, monkeypatch):
    def function(q, k, v):
        return sdpa(q, k, v, ~torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(shift + 1))

    q, k, v, _ = problem(40)
    (call,) = check(function, monkeypatch, q[:, :, :28], k, v).calls()
    assert (call.causal, call.bottom_right, call.mask_program) == (True, shift == 12, "")


def test_written_causal_attention_is_the_plain_kernel(monkeypatch):
    def function(q, k, v, real):
        at, kv = positions(real)
        return STYLES["infinite"](q, k, v, kv <= at)

    (call,) = check(function, monkeypatch, *problem(40), dynamic=True).calls()
    assert call.causal and not call.mask_program and not call.score_program


@pytest.mark.parametrize("checkpointed", [False, True])
def test_layers_share_their_lists(checkpointed, monkeypatch):
    def function(q, k, v, real):
        masks = [torch.where(each(real), 0.0, LEAST) for each in (padded_causal, window)]

        def layer(q, mask):
            return (q @ k.mT / 4 + mask).softmax(-1) @ v

        for mask in masks * 2:
            q = checkpoint(layer, q, mask, use_reentrant=False) if checkpointed else layer(q, mask)
        return q

    swapped = check(function, monkeypatch, *problem(), dynamic=True, functional=True)
    assert len(swapped.calls()) == 4 and not swapped.dense_captures()
    assert len(swapped.nodes(torch.ops.ext.mask_blocks)) == 2
    assert len(swapped.nodes(torch.ops.ext.hidden_row_fills)) == 1
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (50, 400):
            assert_same_meaning(swapped, function, *problem(length))


def test_a_source_that_changes_between_layers(monkeypatch):
    def function(q, k, v, real):
        real = real.bool()
        first = padded_causal(real)
        real[:, ::2] = True
        second = padded_causal(real)
        out = sdpa(sdpa(q, k, v, first), k, v, second)
        real.zero_()
        return out

    assert len(check(function, monkeypatch, *problem(), functional=True).calls()) == 2


def test_a_mask_that_is_edited_through_a_view(monkeypatch):
    def function(q, k, v, real):
        mask = window(real)
        mask[:, 3].fill_(True)
        return sdpa(q, k, v, mask)

    assert check(function, monkeypatch, *problem(80)).dense_captures()


def test_a_bias_made_without_gradients_gets_none(monkeypatch):
    def function(q, k, v, _):
        with torch.no_grad():
            bias = q[:, :, :, :1] * k[:, :, None, :, 0]
        return sdpa(q, k, v, bias)

    check(function, monkeypatch, *problem(20))


def test_roundings_that_decide_are_kept(monkeypatch):
    def function(q, k, v, real):
        at, kv = positions(real)
        return sdpa(q, k, v, (kv - at).bfloat16() / 3 == 87), sdpa(
            q, k, v, kv.bfloat16().float()[None]
        )

    check(function, monkeypatch, *problem())


@pytest.mark.only_on("sm90", *BLACKWELL, "sm80")
@pytest.mark.parametrize("style", ["sdpa", "added", "infinite"])
def test_the_kernels_with_left_padding(kernel_device, style, monkeypatch):
    def function(q, k, v, real):
        return STYLES[style](q / 4, k, v, padded_causal(real))

    tensors, real = (
        trainable(random_qkv(kernel_device, 300, heads=1)),
        problem()[3].to(kernel_device),
    )
    found = with_gradients(Swapped(function), *tensors, real)
    monkeypatch.setitem(globals(), "sdpa", written_sdpa)
    expected = with_gradients(function, *trainable([t.detach().float() for t in tensors]), real)
    for ours, exact in list(zip(found, expected, strict=True))[: 1 if style == "infinite" else 4]:
        assert torch.equal(ours.isnan(), exact.isnan())
        assert (ours - exact).nan_to_num().norm() < 0.01 * exact.nan_to_num().norm()


@pytest.mark.only_on("reference", "sm90", *BLACKWELL)
def test_the_lists_op(device):
    lengths, arguments = torch.tensor([128, 300], device=device), Arguments(torch.device(device))
    program = trace(lambda b, h, q, kv: (kv < lengths[b]) & (kv <= q + 127), "mask", arguments)
    given = [2, 1, 200, 300], lengths.device, program, arguments.captures, arguments.ints
    partial, partial_at, full, full_at = (
        x[:, 0].tolist() for x in torch.ops.ext.mask_blocks(*given)
    )
    assert (partial, full) == ([[0, 0, 0], [1, 1, 0]], [[1, 1, 0], [1, 2, 0]])
    assert [row[0] for row in partial_at[1][:2]] == [1, 2] and full_at[1][1][:2] == [0, 1]
    torch.library.opcheck(torch.ops.ext.mask_blocks, given)
    with pytest.raises(ValueError, match="reads captures"):
        torch.ops.ext.mask_blocks(*given[:3])


def test_a_decoding_step_with_a_growing_cache_is_one_op(monkeypatch):
    def function(q, k, v, real):
        return STYLES["added"](q, k, v, real.bool()[:, None, None])

    q, k, v, real = (each.detach() for each in problem(40))
    real[0] = 0
    swapped = check(function, monkeypatch, q[:, :, :1], k, v, real, dynamic=True)
    assert swapped.calls() and not swapped.nodes(torch.ops.ext.hidden_row_fills)


GIVEN_MASK_STYLES = {
    "sdpa": sdpa,
    "added": lambda q, k, v, mask: (q @ k.mT + mask).softmax(-1) @ v,
    "scaled afterwards": lambda q, k, v, mask: ((q @ k.mT + mask) / 4).softmax(-1) @ v,
}


@pytest.mark.parametrize("fill", [LEAST, -math.inf, -1e9, -50.0])
@pytest.mark.parametrize("style", GIVEN_MASK_STYLES)
def test_an_additive_mask_that_is_an_input_skips_its_hidden_blocks(style, fill):
    """As after a graph break. Some rows are hidden entirely, and the others have a bias too."""
    q, k, v, real = problem()
    mask = torch.where(padded_causal(real), torch.randn(2, 1, 300, 300), fill)
    swapped = Swapped(GIVEN_MASK_STYLES[style])
    with (
        sdpa_kernel(SDPBackend.MATH),  # the fused kernel's gradients of hidden rows are wrong
        mock.patch.object(reference, "attend", wraps=reference.attend) as attend,
    ):
        assert_same_meaning(swapped, GIVEN_MASK_STYLES[style], q, k, v, mask)
    call = attend.call_args.args[0]
    listed = (call.kv_num_blocks + call.full_kv_num_blocks)[0, 0, :3]
    assert listed.tolist() == ([3, 3, 3] if fill == -50 else [1, 2, 2])


def test_a_bias_for_each_head_is_not_read_for_fills():
    q, k, v, _ = problem()
    swapped = Swapped(sdpa)
    assert_same_meaning(swapped, sdpa, q, k, v, torch.randn(2, 2, 300, 300))
    assert not swapped.nodes(torch.ops.ext.mask_blocks)
