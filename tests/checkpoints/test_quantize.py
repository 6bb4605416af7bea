"""`torchext.quantize`, and `QuantizedExperts`."""

import copy
import json
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn

import torchext
from tests import pretrained
from tests.checkpoints import writers
from tests.checkpoints.comparing import (
    TOKENS,
    assert_matches,
    assert_survives_saving,
    dequantized_weights,
    logits,
)
from tests.checkpoints.writers import BF16, CausalLM, small_model
from tests.integrations import small_models
from tests.moe.test_experts import INNER, E, H, error, routed
from torchext import QuantizedExperts, QuantizedLinear
from torchext.quant.standard import FORMS


def quantized_with_twin(model, format, **options):
    twin = copy.deepcopy(model)
    assert torchext.quantize(model, format, progress=False, **options) is model
    for name, weight in dequantized_weights(model):
        twin.get_parameter(name).data.copy_(weight)
    return twin


@pytest.mark.parametrize("kind", ["qwen2", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("format", FORMS)
def test_a_model_matches_its_twin_and_survives_saving(tmp_path, kind, format):
    model = small_model(kind)
    assert_matches(model, quantized_with_twin(model, format))
    wide = [name for name, p in model.named_parameters() if p.ndim > 1 and "layers" in name]
    assert all(name.endswith(("gate.weight", "router.weight")) for name in wide)
    assert_survives_saving(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["torchext_version"] == 1


@pytest.mark.parametrize("format", FORMS)
def test_transformers_reads_what_is_saved(tmp_path, format):
    pytest.importorskip("accelerate" if format == "fp8_block" else "compressed_tensors")
    model = small_model("qwen2")
    quantized_with_twin(model, format)
    model.save_pretrained(tmp_path)
    theirs, expected = CausalLM.from_pretrained(tmp_path, dtype=BF16), logits(model)
    assert (logits(theirs) - expected).norm() < 0.02 * expected.norm()


def test_formats_can_be_mixed(tmp_path):
    model = small_model("qwen3_moe")
    torchext.quantize(model, "int4", ignore=["self_attn"], group_size=32, progress=False)
    torchext.quantize(model, "fp8_block", ignore=["layers.*.o_proj"], progress=False)
    layer = model.model.layers[0]
    assert (layer.mlp.experts.down.format, layer.self_attn.q_proj.format) == ("int4", "fp8_block")
    assert type(layer.self_attn.o_proj) is nn.Linear
    assert_survives_saving(model, tmp_path)


def test_experts_keep_an_activation_of_their_own():
    model = small_model("qwen3_moe")
    model.model.layers[0].mlp.experts.act_fn = nn.Tanh()
    assert_matches(model, quantized_with_twin(model, "int8"))


def test_a_quantised_model_compiles_whole():
    model = torchext.quantize(small_model("qwen3_moe"), "nvfp4", progress=False)
    with torch.no_grad():
        found = torch.compile(model, backend="aot_eager", fullgraph=True)(TOKENS, use_cache=False)
    assert torch.equal(found.logits.float(), logits(model))


def test_any_module(capsys):
    shared, embedding, tied = nn.Linear(64, 64), nn.Embedding(8, 64), nn.Linear(64, 8)
    tied.weight = embedding.weight
    model = nn.Sequential(embedding, shared, shared, tied, nn.Linear(8, 8))
    with pytest.warns(match=r"leaves \['4'\]: int4 needs K to be a multiple of 32"):
        torchext.quantize(model, "int4")
    assert isinstance(model[1], QuantizedLinear) and model[1] is model[2] and model[3] is tied
    assert "Quantising to int4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(64, 8), {}, "cannot replace itself"),
        (nn.Sequential(nn.ReLU()), {}, "no layer is left"),
        (nn.Sequential(nn.Linear(64, 8)), {"ignore": ["head"]}, "'head', which matches no module"),
        (nn.Sequential(nn.Linear(64, 8), nn.Linear(64, 8, device="meta")), {}, "1 is offloaded"),
    ],
)
def test_bad_input_changes_nothing(model, options, message):
    with pytest.raises(ValueError, match=message):
        torchext.quantize(model, "int8", **options)
    assert not any(isinstance(each, QuantizedLinear) for each in model.modules())


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("fp8_block", {}),
        ("int4", {"interleaved": True}),
        ("nvfp4", {"activation": "gelu"}),
        ("int8", {"activation": torch.tanh}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_experts_and_their_gradients(device, format, options):
    given = [torch.randn(E, *shape, device=device) / 8 for shape in ((2 * INNER, H), (H, INNER))]
    biases = {"gate_up_bias": given[0][..., 0].to(BF16), "down_bias": given[1][..., 0].to(BF16)}
    experts = QuantizedExperts.from_float(*given, format, **biases, **options)
    x, ids, weights = routed(device)
    learned, held = (x.requires_grad_(), weights.requires_grad_()), experts.dequantize(BF16)
    results = experts(x, ids, weights), torchext.moe(x, *held, ids, weights, **biases, **options)
    with_gradients = ((y, *torch.autograd.grad(y.sum(), learned)) for y in results)
    for ours, right in zip(*with_gradients, strict=True):
        assert error(ours, right.float()) < 2**-6


@pytest.mark.parametrize("format", FORMS)
@pytest.mark.one_in(7)
def test_smollm2_has_its_twins_perplexity(format):
    name = "HuggingFaceTB/SmolLM2-135M"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = pretrained.load(CausalLM, name, dtype=BF16).to(device)
    tokenizer = pretrained.load(writers.transformers.AutoTokenizer, name)
    text = " ".join(topics["execmodel"].split()[3:])
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :512].to(device)
    twin = quantized_with_twin(model, format)
    with torch.no_grad():
        ours, expected = (each(tokens, labels=tokens).loss.exp().item() for each in (model, twin))
    assert expected < 100 and abs(ours / expected - 1) < 0.01


@pytest.mark.parametrize("kind", ["mamba", "hrm_text", "inkling2_text", "longcat_flash"])
def test_models_that_read_or_rearrange_a_weight_or_nest_their_router(tmp_path, kind):
    if (kind, "generate") not in small_models.CASES:
        pytest.skip(f"this transformers has no {kind}")
    small_models.find(kind, "generate", padded=False)[0].build("eager").save_pretrained(
        tmp_path / "in"
    )
    model = torchext.quantize(CausalLM.from_pretrained(tmp_path / "in", dtype=BF16), "int8")
    assert_survives_saving(model, tmp_path / "out")
