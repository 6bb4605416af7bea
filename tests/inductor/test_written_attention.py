"""Attention that is written out keeps its meaning when it is swapped, or else is declined."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.inductor.swapping import Swapped, assert_same_meaning
from tests.sim import simulate
from torchext.inductor import decisions
from torchext.inductor.attention import swap_attention
from torchext.inductor.settings import Settings

B, H, L, S, D = 2, 4, 20, 28, 8
LEAST = torch.finfo(torch.float32).min


def tensors(kv_heads=H, q_len=L, kv_len=S):
    shapes = [(B, H, q_len, D), (B, kv_heads, kv_len, D), (B, kv_heads, kv_len, D + 8)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def flat(x):
    return x.flatten(0, 1)


def by_position(x):
    return x.transpose(1, 2)


def repeat_kv(x):
    batch, heads, length, dim = x.shape
    return x[:, :, None].expand(batch, heads, 2, length, dim).reshape(batch, -1, length, dim)


def bloom(q, k, v):
    alibi = (torch.arange(1, H + 1)[:, None] * torch.arange(S) / 9).repeat(B, 1)[:, None]
    scores = alibi.baddbmm(batch1=flat(q), batch2=flat(k).mT, beta=0.5, alpha=0.3)
    scores = scores.view(B, H, L, S).masked_fill(torch.ones(L, S).triu(9).bool(), LEAST)
    return torch.bmm(F.softmax(scores, dim=-1, dtype=torch.float32).view(B * H, L, S), flat(v))


def in_place(q, k, v):
    scores = q @ k.mT
    scores *= 0.2
    scores.masked_fill_(torch.ones(L, S, dtype=torch.bool).tril_(3).logical_not_(), -math.inf)
    scores += torch.arange(S) / 7
    return F.dropout(scores.softmax(-1), 0.0, inplace=True) @ v


def stabilised(q, k, v):
    scores = q @ k.mT
    return (scores - scores.amax(dim=-1, keepdim=True).detach()).softmax(-1) @ v


def changes_its_result(q, k, v):
    out = (q @ k.mT).softmax(-1) @ v
    return out.mul_(2)


def by_windows(q, k, v):
    scores = (q @ k.mT).view(B, 2, 2, L, S) + torch.arange(2)[:, None, None] * torch.arange(S)
    return scores.view(B, H, L, S).softmax(-1) @ v


def asks_for_sizes(q, k, v):
    scores = q @ k.mT
    weights = F.dropout(scores.softmax(-1), 0.5, training=False)
    return (weights @ v).view(scores.size(0), -1) / weights.shape[-1]


FORMS = {
    "matmul": lambda q, k, v: torch.softmax(q @ k.transpose(-1, -2) / math.sqrt(D), -1) @ v,
    "scaled q": lambda q, k, v: torch.nn.Softmax(3)(torch.matmul(q * 0.3, k.mT)).matmul(v),
    "tensor scale": lambda q, k, v: (q @ k.mT / torch.full([], 3.0)).softmax(-1) @ v,
    "negative scale": lambda q, k, v: (-0.5 * (q @ k.permute(0, 1, 3, 2))).softmax(-1) @ v,
    "bmm": lambda q, k, v: torch.bmm(torch.bmm(flat(q), flat(k).mT).softmax(2), flat(v)),
    "mm": lambda q, k, v: q[0, 0].mm(k[0, 0].t()).softmax(1).mm(v[0, 0]),
    "baddbmm": bloom,
    "baddbmm of garbage": lambda q, k, v: (
        torch.baddbmm(torch.full((B * H, L, S), math.nan), flat(q), flat(k).mT, beta=0).softmax(-1)
        @ flat(v)
    ),
    "einsum": lambda q, k, v: torch.einsum(
        "bhqk,bkhd->bqhd",
        torch.einsum("bqhd,bkhd->bhqk", by_position(q), by_position(k)).softmax(-1),
        by_position(v),
    ),
    "einsum with heads last": lambda q, k, v: torch.einsum(
        "b h j d, b i j h -> b d i h",
        v,
        (
            torch.einsum("bhjd,bhid->bijh", [k, q]) + torch.arange(S)[:, None] * torch.arange(H)
        ).softmax(2),
    ),
    "einsum with an ellipsis": lambda q, k, v: torch.einsum(
        "...ij,...jd->...id", torch.einsum("...id,...jd->...ij", q, k).softmax(-1), v
    ),
    "transposed": lambda q, k, v: (v.mT @ (k @ q.mT).softmax(-2)).mT,
    "broadcast q": lambda q, k, v: (q[0, 0] @ k.mT).softmax(-1) @ v,
    "broadcast k": lambda q, k, v: (q @ k[0].mT).softmax(-1) @ v,
    "softcap": lambda q, k, v: (torch.tanh(q @ k.mT * 0.5 / 3) * 3).softmax(-1) @ v,
    "score used twice": lambda q, k, v: ((s := q @ k.mT) * s.sigmoid()).softmax(-1) @ v,
    "learned temperature": lambda q, k, v: (q @ k.mT * v[0, :, :1, :1].exp()).softmax(-1) @ v,
    "learned table": lambda q, k, v: (
        (q @ k.mT + k[0, :, :, 0][:, torch.arange(L)[:, None] - torch.arange(S)]).softmax(-1) @ v
    ),
    "second product as bias": lambda q, k, v: (q @ k.mT + q @ k.flip(2).mT).softmax(-1) @ v,
    "in place": in_place,
    "regrouped": by_windows,
    "stabilised": stabilised,
    "result changed in place": changes_its_result,
    "result viewed": lambda q, k, v: (
        (by_position(by_position(q).contiguous() * 1) @ k.mT).softmax(-1).matmul(v).view(-1)
    ),
    "sizes asked for": asks_for_sizes,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_is_swapped(form):
    swapped = Swapped(FORMS[form])
    assert_same_meaning(swapped, FORMS[form], *tensors())
    assert len(swapped.calls()) == 1


@pytest.mark.parametrize("form", ["matmul", "bmm", "einsum", "transposed", "sizes asked for"])
def test_dynamic_sizes_share_a_graph(form):
    swapped = Swapped(FORMS[form], dynamic=True, functional=True)
    for sizes in ({}, {"q_len": 37, "kv_len": 300}):
        assert_same_meaning(swapped, FORMS[form], *tensors(**sizes))
    assert len(swapped.calls()) == 1


def test_constant_factors_need_no_score_program():
    swapped = Swapped(lambda q, k, v: (0.5 * (q @ k.mT).float() / 4).softmax(-1) @ v)
    swapped(*tensors())
    (call,) = swapped.calls()
    assert (call.scale, call.score_program) == (0.125, "")


def grouped(q, k, v):
    scores = torch.einsum("bkgqd,bksd->bkgqs", q.unflatten(1, (2, 2)), k)
    bias = torch.arange(H).view(2, 2, 1, 1) * torch.arange(S) / 50
    return torch.einsum("bkgqs,bksd->bkgqd", (scores + bias).softmax(-1), v)


def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


SHARING = {
    "repeat_kv": lambda q, k, v: attend(q, repeat_kv(k).contiguous(), repeat_kv(v)),
    "repeat_interleave": lambda q, k, v: attend(q, *(x.repeat_interleave(2, 1) for x in (k, v))),
    "five dimensions": lambda q, k, v: attend(q.unflatten(1, (2, 2)), k[:, :, None], v[:, :, None]),
    "einsum": grouped,
    "sdpa": lambda q, k, v: F.scaled_dot_product_attention(q, repeat_kv(k), repeat_kv(v)),
}


@pytest.mark.parametrize("form", SHARING)
def test_shared_heads_are_not_copied(form):
    swapped = Swapped(SHARING[form])
    assert_same_meaning(swapped, SHARING[form], *tensors(kv_heads=2))
    (call,) = swapped.calls()
    assert call.k.shape[1] == call.v.shape[1] == 2


@pytest.mark.parametrize(
    "repeat_v", [lambda v: v.repeat(1, 2, 1, 1), lambda v: repeat_kv(v.mT).mT.flip(1)]
)
def test_heads_in_another_order_stay_copied(repeat_v):
    def function(q, k, v):
        return attend(q, repeat_kv(k), repeat_v(v))

    assert_same_meaning(Swapped(function), function, *tensors(kv_heads=2))


def test_no_copy_follows_the_op():
    def function(q, k, v):
        return by_position(attend(by_position(q), k, v)).contiguous().view(B, L, -1)

    (q, k, v), swapped = tensors(), Swapped(function)
    assert_same_meaning(swapped, function, by_position(q).contiguous(), k, v)
    assert not swapped.graphs[0].graph.find_nodes(op="call_function", target=torch.clone)


def with_sinks(q, k, v, sinks):
    scores = (q @ k.mT).masked_fill(torch.arange(S) > torch.arange(L)[:, None] - 3, LEAST)
    scores = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(B, -1, L, -1)], dim=-1)
    return (scores - scores.max(dim=-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def test_sinks():
    swapped = Swapped(with_sinks)
    assert_same_meaning(swapped, with_sinks, *tensors(), torch.randn(H, requires_grad=True))
    (call,) = swapped.calls()
    assert call.sinks is not None and not call.score_program


def test_dropout():
    q, k, _ = tensors(kv_len=64)
    v = torch.eye(64).expand(B, H, 64, 64)
    swapped = Swapped(lambda q, k, v: torch.nn.Dropout(0.25)((q @ k.mT).softmax(-1)) @ v)
    kept = swapped(q, k, v) / attend(q, k, v)
    torch.testing.assert_close(kept, (kept > 0) / 0.75)
    assert (kept > 0).float().mean().item() == pytest.approx(0.75, abs=0.02)


def test_widened_operands_are_read_as_they_were():
    q, k, v = (t.detach().bfloat16() for t in tensors())
    swapped = Swapped(lambda q, k, v: (q.float() @ k.float().mT).softmax(-1).to(v.dtype) @ v)
    exact = attend(q.float(), k.float(), v.float())
    torch.testing.assert_close(swapped(q, k, v), exact.bfloat16())


def returns_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def penalises_scores(q, k, v):
    scores = q @ k.mT
    return scores.softmax(-1) @ v + scores.square().mean()


def changes_q(q, k, v):
    q = q.sin()
    scores = q @ k.mT
    q.mul_(2)
    return scores.softmax(-1) @ v


def changes_a_slice(q, k, v):
    scores = q @ k.mT
    scores[..., 0] = 5.0
    return scores.softmax(-1) @ v


def changes_the_bias_afterwards(q, k, v):
    bias = v[0, 0, :, 0].sin()
    scores = q @ k.mT + bias
    bias.zero_()
    return scores.softmax(-1) @ v


def adds_into_the_bias(q, k, v):
    bias = q.new_ones(B, H, L, S)
    return bias.add_(q @ k.mT).softmax(-1) @ v


def stops_the_gradient(q, k, v):
    with torch.no_grad():
        scores = q @ k.mT
    return scores.softmax(-1) @ v


DECLINED = [
    ("also returned", returns_weights),
    ("also used by `square`", penalises_scores),
    ("is changed in place", changes_q),
    ("also used by `setitem`", changes_a_slice),
    ("go through `add`", changes_the_bias_afterwards),
    ("written into another tensor", adds_into_the_bias),
    ("grad mode changes", stops_the_gradient),
    ("not over the keys", lambda q, k, v: (q @ k.mT).softmax(-2) @ v),
    ("not over the keys", lambda q, k, v: (q @ k.mT).softmax(1) @ v),
    ("go through `cumsum`", lambda q, k, v: (q @ k.mT).cumsum(-1).softmax(-1) @ v),
    ("go through `mul` after", lambda q, k, v: (q @ k.mT).softmax(-1) * v[0, 0, :, 0] @ v),
    ("moved about", lambda q, k, v: (k @ k.flip(3).mT).mT.softmax(-1) @ v),
    ("moved about", lambda q, k, v: (q @ k.mT).view(H, B, L, S).transpose(0, 1).softmax(-1) @ v),
    ("no sink", lambda q, k, v: (q @ k.mT).softmax(-1)[..., :-1] @ v[:, :, 1:]),
    (
        "multiplied as torch.float64",
        lambda q, k, v: (q.double() @ k.double().mT * 1).softmax(-1).float() @ v,
    ),
]


@pytest.mark.parametrize(("reason", "function"), DECLINED)
def test_what_would_change_is_declined(reason, function):
    given = [t.detach() for t in tensors()]
    given[2].requires_grad_(function is stops_the_gradient)
    with pytest.raises(Exception, match=f"ext.strict: declined softmax.*{reason}"):
        Swapped(function)(*given)
    torch.compiler.reset()
    swapped = Swapped(function, strict=False)
    assert_same_meaning(swapped, function, *given)
    assert not swapped.calls()


def test_a_write_to_the_result_of_an_earlier_swap_is_seen():
    def function(q, k, v):
        q = attend(q, k, k)
        scores = q @ k.mT
        q.mul_(2)
        return scores.softmax(-1) @ v

    swapped = Swapped(function, strict=False)
    assert_same_meaning(swapped, function, *(each.detach() for each in tensors()))
    assert len(swapped.calls()) == 1


def test_an_error_of_our_own_warns_and_leaves_the_graph_alone(monkeypatch):
    monkeypatch.setattr("torchext.inductor.attention.masks.masked", lambda *args: {}["missing"])
    swapped = Swapped(FORMS["bmm"], strict=False)
    with pytest.warns(match="torchext failed on softmax.*KeyError"):
        assert_same_meaning(swapped, FORMS["bmm"], *tensors())
    assert not swapped.calls()


def test_other_softmaxes_are_no_candidates():
    def function(q, k, v):
        return (q @ k.mT).softmax(-1).sum(0), F.linear(q, k[0, 0]).softmax(-1) @ v

    swapped = Swapped(function)
    assert_same_meaning(swapped, function, *tensors())
    assert not swapped.calls()


@pytest.mark.parametrize(
    ("shape", "trains", "reason"),
    [
        ((2048, 8, 8, 8), False, "most of each tile empty"),
        ((512, 8, 32, 32), True, "most of each tile empty"),
        ((512, 8, 32, 32), False, None),
        ((2, 4, 16, 16), True, None),
        ((1, 8, 64, 4096), False, "most of the GPU idle"),
        ((1, 8, 1, 4096), False, None),
        ((2, 4, 4096, 8), True, "most of the GPU idle"),
        ((2, 4, 4096, 8), False, None),
    ],
)
def test_shapes_at_which_ours_is_slower_are_declined(shape, trains, reason):
    q, k = (
        torch.empty(*shape[:2], n, 64, dtype=torch.bfloat16, requires_grad=trains)
        for n in shape[2:]
    )

    def backend(module, example_inputs):
        swap_attention(module, Settings(strict=True))
        return lambda *inputs: (None,)

    with simulate("sm90", sms=132), decisions.listening() as made:
        torch.compile(attend, backend=backend, dynamic=False)(q, k, k)
    ((_, _, outcome),) = made
    assert reason in str(outcome) if reason else isinstance(outcome, decisions.Swap)
