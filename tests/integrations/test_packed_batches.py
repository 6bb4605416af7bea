"""`attn_implementation="ext"` keeps a packed batch's documents apart, and needs no mask for it."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.attention.packing import offsets_of
from tests.inductor.families import build, errors, inputs_for
from torchext.attention import op
from torchext.integrations import hugging_face
from torchext.integrations.hugging_face import attention_layers

LENGTHS = [30, 1, 140, 17]
_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 100}
_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
_CONFIGS = {
    "Qwen3": {"num_key_value_heads": 1, "head_dim": 32},
    "ModernBert": {"local_attention": 16, "cls_token_id": 0, "sep_token_id": 0},
    "Gemma2": {"num_key_value_heads": 1, "head_dim": 32, "sliding_window": 11},
}


def small_model(name, attention):
    sizes = _SIZES | _TOKENS | _CONFIGS[name]
    config = getattr(transformers, f"{name}Config")(num_hidden_layers=2, **sizes)
    config.initializer_range = 0.15
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


def documents():
    draw = torch.Generator().manual_seed(2)
    return [torch.randint(1, 100, (length,), generator=draw) for length in LENGTHS]


def flattened(with_offsets, device="cpu"):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)
    batch = collate([{"input_ids": each.tolist()} for each in documents()])
    del batch["labels"]
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}


def with_gradients(model, out):
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    gradients = torch.autograd.grad(out, list(model.parameters()), weights)
    return out.float().cpu(), torch.cat([each.flatten().float().cpu() for each in gradients])


def each_alone(name, dtype=torch.float32):
    model = small_model(name, "eager").to(dtype)
    return with_gradients(model, torch.cat([model(each[None])[0] for each in documents()], 1))


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of the op, which stands in for SDPA on a CPU too."""
    monkeypatch.setattr(attention_layers, "has_kernel", lambda *call: True)
    with mock.patch.object(op, "attend", wraps=op.attend) as attend:
        yield lambda: [call.args[0] for call in attend.call_args_list]


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize("name", _CONFIGS)
def test_each_document_is_as_if_alone(name, with_offsets, use_cache, calls):
    model = small_model(name, "ext")
    out = model(**flattened(with_offsets), use_cache=use_cache)[0]
    assert max(errors(with_gradients(model, out), each_alone(name))) < 1e-4
    assert len(calls()) == 2 and all(c.is_packed and not c.mask_program for c in calls())


@pytest.mark.parametrize("route", ["sdpa", "mask of ones", "compiled", "compiled sdpa"])
@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize("name", ["Qwen3", "ModernBert"])
def test_the_other_routes(name, with_offsets, route, monkeypatch):
    monkeypatch.setattr(attention_layers, "has_kernel", lambda *call: "sdpa" not in route)
    model, inputs = small_model(name, "ext"), flattened(with_offsets)
    if route == "mask of ones":
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if "comp" in route else model
    assert max(errors(with_gradients(model, run(**inputs)[0]), each_alone(name))) < 1e-4


@pytest.mark.parametrize("name", ["Qwen3", "ModernBert"])
def test_on_the_kernels(name, kernel_device):
    model = small_model(name, "ext").to(kernel_device, torch.bfloat16)
    found = with_gradients(model, model(**flattened(False, kernel_device))[0])
    exact = each_alone(name)
    usual = errors(each_alone(name, torch.bfloat16), exact)
    assert all(a < 1.5 * b for a, b in zip(errors(found, exact), usual, strict=True))


def test_several_packed_rows(calls):
    ids = torch.randint(1, 100, (2, 50))
    positions = torch.tensor([[*range(20), *range(30)], [*range(7, 50), *range(7)]])
    found = small_model("Qwen3", "ext")(ids, position_ids=positions)[0]
    expected = small_model("Qwen3", "eager")(ids, position_ids=positions, use_cache=False)[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert calls()[0].cu_seqlens_q.tolist() == [0, 20, 50, 93, 100]


def test_offsets_without_a_mask_follow_flash_attention():
    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 9, 8)
    offsets = {"cu_seq_lens_q": offsets_of([2, 1]), "cu_seq_lens_k": offsets_of([5, 4])}
    out, _ = hugging_face.attention(torch.nn.Identity(), q, k, k, None, sliding_window=3, **offsets)
    visible = torch.zeros(3, 9, dtype=torch.bool)
    visible[0, 1:4] = visible[1, 2:5] = visible[2, 6:9] = True
    expected = F.scaled_dot_product_attention(q, k, k, visible)
    torch.testing.assert_close(out.transpose(1, 2), expected)
    with pytest.raises(ValueError, match="needs both cu_seq_lens_q and cu_seq_lens_k"):
        hugging_face.attention(torch.nn.Identity(), q, k, k, None, cu_seq_lens_q=offsets_of([3]))


@pytest.mark.parametrize("side", ["left", "right", "none"])
@pytest.mark.parametrize("name", ["llama", "mistral", "bert"])
def test_only_padding_is_left_to_a_mod(name, side, calls):
    build(name, "ext")(**inputs_for(name, side))
    for call in calls():
        assert not call.is_packed and not (call.mask and call.mask.reads("q"))
        assert call.window_left == (10 if name == "mistral" else -1)
    assert len(calls()) == 2
