"""Dropout, sinks, kv_lengths, the causal alignment and max_scores, forward and backward."""

import contextlib
import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask
from torch.utils.checkpoint import checkpoint

import torchext
from tests.attention.accuracy import (
    Formula,
    Rule,
    assert_accurate,
    causal,
    deterministic,
    random_qkv,
    trainable,
)
from tests.attention.test_flex_attention import BACKENDS, compiled
from torchext.attention import fallback
from torchext.runtime.device import BLACKWELL


def kept_weights(device, batch, heads, q_len, kv_len, probability):
    """The mask of the next call with these sizes, read through a V that is the identity."""
    q, k, _ = random_qkv(device, q_len, kv_len, 128, batch=batch, heads=heads)
    parts = []
    for identity in torch.eye(-(-kv_len // 128) * 128)[:kv_len].split(128, 1):
        v = identity.to(k).expand(1, heads, -1, -1)
        with torch.random.fork_rng([0] * (device == "cuda")):
            parts.append(torchext.flex_attention(q * 0, k, v, dropout_p=probability))
    return torch.cat(parts, -1)[..., :kv_len] != 0


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_statistics(device, probability):
    kept = kept_weights(device, 2, 2, 256, 256, probability).double()
    noise = (kept - (1 - probability)) / math.sqrt(probability * (1 - probability))
    torch.rand(1, device=device)  # a step later
    later = kept_weights(device, 2, 2, 256, 256, probability).double() - kept.mean()
    neighbours = [noise.roll(shift, dim) for dim in (2, 3) for shift in (1, 2, 8, 64)]
    others = [1, later, noise.flip(0), noise.flip(1), noise.mT.triu(1), *neighbours]
    assert all((noise * other).mean().abs() < 6 / math.sqrt(noise.numel()) for other in others)
    for dim in (2, 3):
        assert (noise.sum(dim) / 16).std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("q_len", "mode"),
    [(200, contextlib.nullcontext), (200, deterministic), (3, contextlib.nullcontext)],
)
def test_dropout_has_one_mask_forward_and_backward(device, q_len, mode):
    tensors = trainable(random_qkv(device, q_len, 400, 128, kv_heads=1))
    torch.manual_seed(5)
    kept = kept_weights(device, 2, 2, q_len, 400, 0.3) / 0.7
    torch.manual_seed(5)
    random_qkv(device, q_len, 400, 128)  # as kept_weights draws
    with mode():
        out = torchext.flex_attention(*tensors, enable_gqa=True, dropout_p=0.3)
        assert_accurate(out, *tensors, kept=kept, gradients=True)


def test_the_kernels_drop_what_the_reference_drops(kernel_device):
    q, k, _ = random_qkv(kernel_device, 150, 128, 128)
    v = torch.eye(128).to(k).expand(2, 2, -1, -1)
    seed = torch.tensor([-(2**60) - 7], device=kernel_device)
    given = {"q": q * 0, "k": k, "v": v, "dropout_p": 0.4, "seed": seed}
    out, _ = torch.ops.ext.flex_attn(**given)
    assert torch.equal(out != 0, fallback.attend(given)[0] != 0)


def test_dropping_everything(device):
    tensors = trainable(random_qkv(device, 40, dim=128))
    out = torchext.flex_attention(*tensors, dropout_p=1.0)
    assert not any(t.any() for t in (out, *torch.autograd.grad(out.sum(), tensors)))


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.only_on("sm90", *BLACKWELL)
def test_recomputation_repeats_the_mask_and_a_new_step_does_not(device, backend):
    q, k, _ = random_qkv(device, 128, dim=128, batch=1, heads=1)
    v = torch.eye(128).to(k)[None, None].requires_grad_()

    def attend(v):
        return torchext.flex_attention(q * 0, k, v, dropout_p=0.5)

    step = compiled(lambda v: checkpoint(attend, v, use_reentrant=False), backend)
    out = step(v)
    assert torch.equal(torch.autograd.grad(out, v, v.detach())[0], out.mT)
    assert not torch.equal(step(v), out)


@pytest.mark.only_on("gpu")
def test_each_replay_of_a_graph_drops_anew():
    tensors, graph = random_qkv("cuda", 128, dim=128), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = torchext.flex_attention(*tensors, dropout_p=0.5)
    first, second = ((graph.replay(), out.clone())[1] for _ in range(2))
    assert (first != second).float().mean() > 0.9


@pytest.mark.parametrize(("q_len", "sink_type"), [(200, torch.bfloat16), (2, torch.float32)])
def test_sinks(device, q_len, sink_type):
    tensors = trainable(random_qkv(device, q_len, 300, heads=4, kv_heads=2))
    sinks = torch.tensor([0.5, 9, -math.inf, 200], dtype=sink_type, device=device).requires_grad_()

    def late(b, h, q, kv):
        return kv < 3 * q

    options = {"mask_mod": late, "sinks": sinks}
    results = torchext.flex_attention(*tensors, enable_gqa=True, return_lse=True, **options)
    assert_accurate(results, *tensors, **options, gradients=True)


@pytest.mark.parametrize("alignment", [None, "top_left", "bottom_right"])
@pytest.mark.parametrize(
    ("q_len", "dim", "mode"),
    [
        (150, 128, contextlib.nullcontext),
        (150, 128, deterministic),
        (4, 128, contextlib.nullcontext),
    ],
)
def test_nothing_beyond_the_valid_keys_has_an_effect(device, q_len, dim, mode, alignment):
    given = torch.tensor([-3, 1, 128, 201, 2**40], device=device)
    lengths = given.clamp(0, 290)
    tensors = trainable(random_qkv(device, q_len, 290, dim, batch=5, heads=1))
    beyond = (torch.arange(290, device=device) >= lengths[:, None])[:, None, :, None]
    q, k, v = tensors[0], *(t + torch.where(beyond, math.nan, 0).to(t) for t in tensors[1:])

    def visible(b, h, q, kv):
        last = {None: kv, "top_left": q, "bottom_right": q + lengths[b] - q_len}[alignment]
        return (kv < lengths[b]) & (kv <= last)

    with mode():
        out = torchext.flex_attention(q, k, v, kv_lengths=given, causal=alignment)
        assert_accurate(out, *tensors, mask_mod=visible, gradients=True)


@pytest.mark.parametrize(("q_len", "kv_len"), [(130, 400), (400, 130), (1, 300)])
def test_causal_aligned_to_the_last_key(device, q_len, kv_len):
    def visible(b, h, q, kv):
        return kv - kv_len <= q - q_len

    tensors = trainable(random_qkv(device, q_len, kv_len, 128, batch=1))
    out = torchext.flex_attention(*tensors, causal="bottom_right")
    assert_accurate(out, *tensors, mask_mod=visible, gradients=True)


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize("q_len", [1, 300])
@pytest.mark.only_on("sm90", *BLACKWELL)
def test_return_aux_as_in_pytorch(device, backend, q_len, op_runs):
    def mod(s, b, h, q, kv):
        return s - kv / 100

    tensors, wanted = random_qkv(device, q_len, 400), AuxRequest(lse=True, max_scores=True)
    mask = create_block_mask(
        lambda b, h, q, kv: causal(b, h, kv, q) & (q != 7), None, None, q_len, 400, device
    )
    attend = compiled(lambda *t: torchext.flex_attention(*t, mod, mask, return_aux=wanted), backend)
    out, aux = attend(*tensors)
    assert len(op_runs) == 1
    assert_accurate((out, aux.lse), *tensors, mod, mask.mask_mod)
    rule = Rule(mod, mask.mask_mod)
    expected = Formula(*tensors, rule, torch.float32, torch.float32).scores.amax(-1)
    torch.testing.assert_close(aux.max_scores, expected, atol=1e-4, rtol=1e-4)
