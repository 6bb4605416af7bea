"""The backend on single attention nodes. On a CPU, `ext.force` makes it swap."""

import logging
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from tests.attention import catalogue
from tests.attention.accuracy import (
    Formula,
    Rule,
    assert_accurate,
    causal,
    deterministic,
    random_qkv,
    trainable,
)
from tests.inductor.swapping import Swapped
from tests.sim import simulate
from torchext.inductor import decisions
from torchext.inductor.attention import swap_attention
from torchext.inductor.settings import Settings
from torchext.runtime.device import BLACKWELL

sdpa = F.scaled_dot_product_attention

# The backend does the same whatever runs the op.
pytestmark = [pytest.mark.only_on("sm90", "sm100"), pytest.mark.one_in(simulated=10)]


def compiled(function, device, strict=True, **arguments):
    options = {"ext.force": device == "cpu", "ext.strict": strict}
    return torch.compile(function, backend="ext", fullgraph=True, options=options, **arguments)


@pytest.mark.only_on("reference", "sm90", *BLACKWELL, "sm80")
def test_causal_sdpa_with_gqa(device, op_runs):
    tensors = random_qkv(device, 200, 260, heads=6, kv_heads=2)
    attend = compiled(lambda *t: sdpa(*t, is_causal=True, scale=0.2, enable_gqa=True), device)
    assert_accurate(attend(*tensors), *tensors, mask_mod=causal, scale=0.2)
    assert len(op_runs) == 1


@pytest.mark.parametrize("shape", [(200, 300), (2, 1, 1, 300), (1, 2, 200, 300), (2, 2, 200, 1)])
@pytest.mark.parametrize("mask_type", [torch.bool, torch.bfloat16])
def test_sdpa_masks(device, shape, mask_type, op_runs):
    tensors = random_qkv(device, 200, 300)
    mask = torch.randn(shape, device=device)
    mask = mask > 0 if mask_type == torch.bool else mask.to(mask_type)
    out = compiled(lambda q, k, v, m: sdpa(q, k, v, attn_mask=m), device)(*tensors, mask)
    whole = mask.expand(2, 2, 200, 300)
    if mask_type == torch.bool:
        assert_accurate(out, *tensors, visible=whole)
    else:
        assert_accurate(out, *tensors, lambda s, b, h, q, kv: s + whole[b, h, q, kv])
    is_bias = mask_type != torch.bool and len(shape) > 2 and shape[1] > 1
    assert len(op_runs) == 1 + (not is_bias)  # a mask's blocks are listed first


def test_three_dimensional_sdpa(device, op_runs):
    tensors = random_qkv(device, 100, batch=1, heads=3)
    mask = torch.rand(3, 100, 100, device=device) < 0.7
    out = compiled(lambda *t: sdpa(*t), device)(*(t[0] for t in tensors), mask)
    assert_accurate(out[None], *tensors, visible=mask)
    assert op_runs


def test_the_result_keeps_its_layout(device, op_runs):
    def attend(q, k, v):
        out = sdpa(q, k, v)
        in_memory_order = sorted(range(4), key=lambda dim: -out.stride(dim))
        return out.permute(in_memory_order).view(-1)

    tensors = [torch.randn(50, 2, 3, 16).to(device, torch.bfloat16).permute(1, 2, 0, 3)] * 3
    torch.testing.assert_close(
        compiled(attend, device)(*tensors), attend(*tensors), atol=0.02, rtol=0.02
    )
    assert op_runs


def test_dynamic_lengths_share_one_graph(device, op_runs):
    attend = compiled(lambda q, k, v, m, scale: sdpa(q, k, v, m, scale=scale), device, dynamic=True)
    for length, stance in ((100, "default"), (333, "fail_on_recompile")):
        tensors = random_qkv(device, length)
        mask = torch.rand(2, 1, length, length, device=device) < 0.7
        with torch.compiler.set_stance(stance):
            out = attend(*tensors, mask, 0.3)
        assert_accurate(out, *tensors, visible=mask, scale=0.3)
    assert_accurate(attend(*tensors, mask, 0.1), *tensors, visible=mask, scale=0.1)
    assert len(op_runs) == 4  # the last graph is made for many keys, and lists blocks


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(device, inside, op_runs):
    def attend(q, k, v, mask):
        with torch.autocast(
            device, torch.bfloat16, enabled=inside or torch.is_autocast_enabled(device)
        ):
            return sdpa(q, k, v, mask)

    tensors = random_qkv(device, 64, dtype=torch.float32)
    mask = torch.randn(64, 64, device=device) * 8
    with torch.autocast(device, torch.bfloat16, enabled=not inside):
        out = compiled(attend, device)(*tensors, mask)
    rounded = mask.bfloat16()
    assert_accurate(
        out, *(t.bfloat16() for t in tensors), lambda s, b, h, q, kv: s + rounded[q, kv]
    )
    assert op_runs


def test_nested_graphs(device, op_runs):
    def attend(q, k, v, flag):
        first = checkpoint(lambda x: sdpa(x, k, v, is_causal=True), q, use_reentrant=False)
        return torch.cond(flag, lambda x: sdpa(x, k, v), lambda x: sdpa(-x, k, v), (first,))

    q, k, v = (t.contiguous() for t in random_qkv(device, 64))
    with torch.no_grad():
        out = compiled(attend, device)(q, k, v, torch.tensor(False, device=device))
    assert len(op_runs) == 2
    assert_accurate(out, -torch.ops.ext.flex_attn(q, k, v, causal=True)[0], k, v)


@pytest.mark.parametrize("dynamic", [False, True])
def test_flex_with_mods_and_lse(device, dynamic, op_runs):
    slopes, ids = torch.rand(4, device=device) / 50, torch.arange(320, device=device) // 150

    def score_mod(s, b, h, q, kv):
        return torch.where(q > 2, s + (slopes * 2)[h] * (kv - q), torch.tensor(0.0))

    def mask_mod(b, h, q, kv):
        return (ids[q] == ids[kv]) & (q >= kv)

    def attend(q, k, v, mask):
        out, aux = flex_attention(
            q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return out, aux.lse

    tensors = random_qkv(device, 320, heads=4, kv_heads=2)
    mask = create_block_mask(mask_mod, None, None, 320, 320, device)
    results = compiled(attend, device, dynamic=dynamic)(*tensors, mask)
    assert_accurate(results, *tensors, score_mod, mask_mod)
    assert len(op_runs) == 1


@pytest.fixture(params=["int", "int and float"])
def float_change(request):
    if request.param == "int":
        return 0
    q, factor = torch.zeros(1, 1, 4, 16), 1.5
    attend = torch.compile(
        lambda: flex_attention(q, q, q, lambda s, b, h, i, j: s * factor),
        backend="eager",
        fullgraph=True,
    )
    attend()
    factor = 2.5
    try:
        attend()
    except torch._dynamo.exc.TorchRuntimeError as error:
        assert "SymFloat" in str(error)
        pytest.skip("with any backend, this PyTorch cannot trace a changing float in its own mod")
    torch.compiler.reset()
    return 1 / 8


def test_flex_follows_changing_numbers(device, float_change, op_runs):
    def score_mod(s, b, h, q, kv):
        return s * factor + (kv < limit)

    attend = compiled(lambda *t: flex_attention(*t, score_mod), device)
    tensors = random_qkv(device, 130)
    for step in range(10):  # more values than Dynamo would recompile for
        factor, limit = 1.5 + step * float_change, 10 + step
        assert_accurate(attend(*tensors), *tensors, score_mod)
    assert len(op_runs) == 10


@catalogue.every_mod
@pytest.mark.one_in(5)
def test_every_mod_through_pytorchs_flex(kind, name, op_runs):
    mods = catalogue.make(kind, name, "cpu")
    mask = create_block_mask(mods["mask_mod"], *catalogue.SHAPE, "cpu") if kind == "mask" else None
    tensors = random_qkv("cpu", catalogue.LENGTH, heads=catalogue.HEADS, dim=16)
    attend = Swapped(lambda *t: flex_attention(*t, mods.get("score_mod"), mask))
    assert_accurate(attend(*tensors), *tensors, **mods)
    assert len(op_runs) == 1


def test_sdpa_with_gradients_and_a_learned_mask(device, op_runs):
    tensors = trainable(random_qkv(device, 130, 200, heads=4, kv_heads=2))
    bias = torch.randn(4, 130, 200).to(tensors[0]).requires_grad_()
    out = compiled(lambda *t: sdpa(*t, enable_gqa=True), device)(*tensors, bias)

    def mod(table):
        return lambda s, b, h, q, kv: s + table[h, q, kv]

    assert_accurate(out, *tensors, mod, tables=[bias], gradients=True)
    assert len(op_runs) == 2


@pytest.mark.only_on("gpu")  # PyTorch's flex_attention refuses both on a CPU
def test_flex_with_gradients_and_max_scores(device, op_runs):
    slopes = torch.tensor([0.1, 0.02], device=device, requires_grad=True)
    tensors = trainable(random_qkv(device, 130))

    def mod(table):
        return lambda s, b, h, q, kv: s - table[h] * (q - kv).abs()

    def attend(*tensors):
        return flex_attention(*tensors, mod(slopes), return_aux=AuxRequest(True, True))

    out, aux = compiled(attend, device)(*tensors)
    assert_accurate((out, aux.lse), *tensors, mod, tables=[slopes], gradients=True)
    scores = Formula(*tensors, Rule(mod(slopes)), torch.float32, torch.float32).scores
    torch.testing.assert_close(aux.max_scores, scores.amax(-1), atol=1e-4, rtol=1e-4)
    assert len(op_runs) == 2


def test_sdpa_with_dropout(device, op_runs):
    q, k, _ = random_qkv(device, 128, dim=128, batch=1, heads=1)
    v = torch.eye(128).to(k)[None, None].requires_grad_()
    attend = compiled(lambda *t: sdpa(*t, dropout_p=0.5), device)
    out = attend(q * 0, k, v)
    assert out.float().mean().item() * 128 == pytest.approx(1, abs=0.04) and out.max() == 1 / 64
    assert torch.equal(torch.autograd.grad(out, v, v.detach())[0], out.mT)
    assert not torch.equal(attend(q * 0, k, v), out) and len(op_runs) == 3


def test_a_decoding_step(device, op_runs):
    tensors = random_qkv(device, 1, 1500, heads=4, kv_heads=1)
    mask = torch.arange(1500, device=device) < torch.tensor([700, 1500], device=device).view(
        2, 1, 1, 1
    )
    out = compiled(lambda *t: sdpa(*t, enable_gqa=True), device)(*tensors, mask)
    assert_accurate(out, *tensors, visible=mask)
    assert len(op_runs) == 1


DECLINED = {
    "torch.func transform": lambda *t: torch.vmap(lambda *rows: sdpa(*rows))(*t),
    "of one rank": lambda q, k, v: sdpa(q, k[0], v[0]),
    "`sinh` is not supported": lambda *t: flex_attention(*t, lambda s, *_: s.sinh() / 9),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_a_declined_node_runs_as_it_was(device, reason, op_runs, caplog):
    attend, tensors = DECLINED[reason], random_qkv(device, 128)
    with caplog.at_level(logging.INFO, "torchext"):
        out = compiled(attend, device, strict=False)(*tensors)
    torch.testing.assert_close(out, attend(*tensors), atol=0.03, rtol=0.03)
    assert not op_runs
    assert re.search(rf"declined .*test_attention_swaps.py.*{reason}", caplog.text)
    torch.compiler.reset()
    with pytest.raises(Exception, match=rf"ext.strict: declined .*{reason}"):
        compiled(attend, device)(*tensors)


def test_one_query_for_the_whole_batch(device, op_runs):
    def attend(q, k, v):
        return sdpa(q[:1], k, v)

    tensors = random_qkv(device, 128)
    out = compiled(attend, device)(*tensors)
    torch.testing.assert_close(out, attend(*tensors), atol=0.03, rtol=0.03)
    assert op_runs


def test_a_learned_mask_is_declined_in_deterministic_mode():
    tensors, bias = (
        random_qkv("cpu", 8),
        torch.zeros(8, 8, dtype=torch.bfloat16, requires_grad=True),
    )
    with deterministic(), pytest.raises(Exception, match="is not deterministic"):
        compiled(lambda *t: sdpa(*t), "cpu")(*tensors, bias)


@pytest.mark.parametrize(
    ("device", "sizes", "reason"),
    [
        ("cpu", {}, "the kernels need a GPU"),
        pytest.param(
            "cuda", {"dtype": torch.float32}, "not torch.float32", marks=pytest.mark.only_on("gpu")
        ),
    ],
)
def test_without_force(device, sizes, reason):
    attend = torch.compile(lambda *t: sdpa(*t), backend="ext", options={"ext.strict": True})
    with pytest.raises(Exception, match=reason):
        attend(*random_qkv(device, 1, **sizes))


@pytest.mark.parametrize(
    ("shape", "trains", "is_swapped"),
    [
        ((16, 2, 202, 256), True, False),
        ((16, 2, 202, 256), False, True),
        ((16, 2, 202, 192), True, True),
        ((61, 32, 116, 256), True, True),
        ((3, 6, 711, 256), True, True),
    ],
    ids=str,
)
@pytest.mark.one_in(2)
def test_a_brief_backward_of_three_passes_is_declined(shape, trains, is_swapped):
    def backend(module, example_inputs):
        swap_attention(module, Settings(strict=True))
        return lambda *inputs: (None,)

    q = torch.empty(shape, dtype=torch.bfloat16, requires_grad=trains)
    with simulate("sm90", sms=132), decisions.listening() as made:
        torch.compile(lambda q: sdpa(q, q, q, is_causal=True), backend=backend, dynamic=False)(q)
    assert [isinstance(each.outcome, decisions.Swap) for each in made] == [is_swapped]
