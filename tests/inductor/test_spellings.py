"""`nn.MultiheadAttention`, `nn.Transformer`, and rarer ways to write attention."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import torchext
from tests.attention.accuracy import assert_accurate, random_qkv, trainable
from tests.inductor.swapping import Swapped, assert_same_meaning, with_gradients

LENGTH, KEYS, BATCH, WIDTH, HEADS = 20, 27, 3, 32, 4


def padding(length, least=5):
    return torch.arange(length) >= torch.tensor([length, least, 11])[:, None]


def future(length, keys):
    return torch.ones(length, keys, dtype=torch.bool).triu(1)


def with_random_biases(module):
    for name, parameter in module.named_parameters():
        if "bias" in name or "norm" in name:
            nn.init.normal_(parameter)
    return module


MASKS = {
    "none": lambda keys: {},
    "padding": lambda keys: {"key_padding_mask": padding(keys)},
    "a row that sees nothing": lambda keys: {"key_padding_mask": padding(keys, least=0)},
    "causal": lambda keys: {"attn_mask": future(LENGTH, keys), "is_causal": True},
    "causal and padding": lambda keys: MASKS["causal"](keys) | MASKS["padding"](keys),
    "a bias by head": lambda keys: {"attn_mask": torch.randn(BATCH * HEADS, LENGTH, keys)},
}


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("masks", MASKS)
def test_self_attention(masks, need_weights):
    layer = with_random_biases(nn.MultiheadAttention(WIDTH, HEADS, batch_first=need_weights))
    options = MASKS[masks](LENGTH) | {"need_weights": need_weights}
    shape = (BATCH, LENGTH) if need_weights else (LENGTH, BATCH)
    x, leaves = torch.randn(*shape, WIDTH), [*layer.parameters()]

    def attend(x):
        return layer(x, x, x, **options)[0]

    swapped = Swapped(attend)
    # The gradients that follow a NaN are not defined.
    count = 1 if "nothing" in masks and need_weights else None
    found, expected = (with_gradients(f, x, leaves=leaves)[:count] for f in (swapped, attend))
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=2e-5, equal_nan=True)
    assert len(swapped.calls()) == 1
    assert masks != "padding" or not swapped.dense_captures()


@pytest.mark.parametrize("options", [{}, {"kdim": 24, "vdim": 8}, {"bias": False}], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_cross_attention(options, dynamic):
    layer = with_random_biases(nn.MultiheadAttention(WIDTH, HEADS, **options))
    sizes = (LENGTH, WIDTH), (KEYS, layer.kdim), (KEYS, layer.vdim)
    tensors = trainable([torch.randn(length, BATCH, width) for length, width in sizes])

    def attend(q, k, v, hidden):
        return checkpoint(lambda: layer(q, k, v, hidden, False)[0], use_reentrant=False)

    swapped = Swapped(attend, dynamic=dynamic)
    assert_same_meaning(swapped, attend, *tensors, padding(KEYS))
    assert len(swapped.calls()) == 1


def test_dropout_and_autocast():
    layer, x = nn.MultiheadAttention(WIDTH, HEADS, dropout=0.3), torch.randn(LENGTH, BATCH, WIDTH)

    def attend(x):
        with torch.autocast("cpu"):
            return layer(x, x, x, padding(LENGTH))[0]

    swapped = Swapped(attend)
    swapped(x), layer.eval()
    torch.testing.assert_close(swapped(x), attend(x), atol=0.02, rtol=0.02)
    assert [(c.dropout_p, c.q.dtype) for c in swapped.calls()] == [
        (p, torch.bfloat16) for p in (0.3, 0)
    ]


@pytest.mark.parametrize(
    ("options", "call", "reason"),
    [
        ({}, lambda layer, x: layer(x, x, x), "its weights are used"),
        ({"add_bias_kv": True}, lambda layer, x: layer(x, x, x)[0], "add_bias_kv"),
        ({}, lambda layer, x: layer(x[0], x[0], x[0])[0], "no batch dimension"),
    ],
)
def test_what_is_declined(options, call, reason):
    layer, x = nn.MultiheadAttention(WIDTH, HEADS, **options), torch.randn(LENGTH, BATCH, WIDTH)
    with pytest.raises(Exception, match=reason):
        Swapped(call)(layer, x)
    torch.compiler.reset()
    assert_same_meaning(Swapped(call, strict=False), call, layer, x)


@pytest.mark.parametrize("masks", [(), ("padding",), ("future",), ("padding", "future")], ids=str)
@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_an_encoder_layer_in_inference(masks, norm_first, activation):
    options = {"activation": activation, "norm_first": norm_first, "batch_first": True}
    layer = with_random_biases(nn.TransformerEncoderLayer(WIDTH, HEADS, 48, **options)).eval()
    given = [future(LENGTH, LENGTH) if "future" in masks else None]
    given += [padding(LENGTH) if "padding" in masks else None]
    swapped, x = Swapped(layer), torch.randn(BATCH, LENGTH, WIDTH)
    with torch.no_grad():
        torch.testing.assert_close(swapped(x, *given), layer(x, *given), atol=5e-5, rtol=2e-5)
    assert len(swapped.calls()) == 1


def test_a_whole_transformer_through_inductor(op_runs):
    model = nn.Transformer(WIDTH, HEADS, 1, 1, 48, dropout=0, batch_first=True)
    source, target = torch.randn(BATCH, KEYS, WIDTH), torch.randn(BATCH, LENGTH, WIDTH)
    masks = {"tgt_mask": future(LENGTH, LENGTH), "tgt_is_causal": True}
    masks |= dict.fromkeys(["src_key_padding_mask", "memory_key_padding_mask"], padding(KEYS))
    compiled = torch.compile(model, backend="ext", options={"ext.force": True, "ext.strict": True})
    with torch.no_grad():
        report = torchext.explain(compiled, source, target, **masks)
        found = compiled(source, target, **masks)
        torch.testing.assert_close(found, model(source, target, **masks), atol=2e-5, rtol=2e-5)
    assert len(report.swapped) == 3 and op_runs


def by_hand(scores, largest):
    powers = (scores - largest(scores)).exp()
    return powers / powers.sum(-1, keepdim=True)


SOFTMAXES = {
    "amax": lambda s: by_hand(s, lambda s: s.amax(-1, keepdim=True)),
    "max": lambda s: by_hand(s, lambda s: s.max(dim=3, keepdim=True).values.detach()),
    "functions": lambda s: torch.div(
        e := torch.exp(s - torch.amax(s, -1, True)), torch.sum(e, dim=[-1], keepdim=True)
    ),
}
NOT_SOFTMAXES = {
    "no maximum": lambda s: (e := (s * 50).exp()) / e.sum(-1, keepdim=True),
    "another dim": lambda s: (e := (s - s.amax(-1, True)).exp()) / e.sum(-2, keepdim=True),
    "an epsilon": lambda s: (e := (s - s.amax(-1, True)).exp()) / (e.sum(-1, keepdim=True) + 1),
    "changed powers": lambda s: (e := (s - s.amax(-1, True)).exp()) / e.detach().sum(-1, True),
}


@pytest.mark.parametrize("name", SOFTMAXES | NOT_SOFTMAXES)
def test_a_softmax_of_exp_and_sum(name):
    def attend(q, k, v):
        scores = (q @ k.mT / 4).masked_fill(future(LENGTH, KEYS), -math.inf)
        return (SOFTMAXES | NOT_SOFTMAXES)[name](scores) @ v

    swapped = Swapped(attend)
    tensors = trainable(random_qkv("cpu", LENGTH, KEYS, 16, dtype=torch.float32))
    assert_same_meaning(swapped, attend, *tensors)
    assert [call.causal for call in swapped.calls()] == [True] * (name in SOFTMAXES)


@pytest.mark.parametrize(
    ("kv_shape", "mask_shape"),
    [((2, 3, 4), None), ((2, 3, 2), (4, 1, KEYS)), ((2, 1, 4), (3, 1, LENGTH, KEYS))],
    ids=str,
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_sdpa_of_five_dimensions(kv_shape, mask_shape, dynamic):
    is_grouped = kv_shape[2] == 2

    def attend(q, k, v, mask):
        out = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=is_grouped)
        return out.view(2, -1)

    shapes = (2, 3, 4, LENGTH, 8), *[(*kv_shape, KEYS, 8)] * 2
    tensors = trainable([torch.randn(shape) for shape in shapes])
    swapped = Swapped(attend, dynamic=dynamic)
    assert_same_meaning(swapped, attend, *tensors, mask_shape and torch.randn(mask_shape))
    assert len(swapped.calls()) == 1


def lower_right(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, causal_lower_right(q.shape[2], k.shape[2]))


def as_on_a_gpu(q, k, v):
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal=True)[0]


@pytest.mark.parametrize("attend", [lower_right, as_on_a_gpu])
def test_causal_lower_right(attend):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensors, swapped = trainable(random_qkv(device, LENGTH, KEYS)), Swapped(attend, fullgraph=False)
    visible = {"mask_mod": lambda b, h, q, kv: kv - KEYS <= q - LENGTH}
    assert_accurate(swapped(*tensors), *tensors, **visible, gradients=True)
    assert [(call.bottom_right, call.mask_program) for call in swapped.calls()] == [(True, "")]
