"""`torchext.from_pretrained`."""

import json
from unittest import mock

import pytest
import torch

import torchext
from tests.checkpoints import writers
from tests.checkpoints.comparing import TOKENS, assert_matches, assert_survives_saving, load, logits
from tests.checkpoints.writers import BF16, WRITERS, CausalLM, small_model, write
from torchext import QuantizedLinear
from torchext.checkpoints.files import Files

QUERY = "model.layers.0.self_attn.q_proj"


class Checkpoint:
    def __init__(self, folder, kind, writer):
        self.folder, self.model, writer = folder, small_model(kind), WRITERS[writer]()
        plain = writers.stored_tensors(folder / "plain", self.model)
        self.tensors, self.twin_tensors = writers.encode(plain, writer)
        self.config = writer.config()

    def load(self, **options):
        return load(write(self.folder / "in", self.model, self.tensors, self.config), **options)

    def twin(self, device="cpu"):
        folder = write(self.folder / "twin", self.model, self.twin_tensors)
        return CausalLM.from_pretrained(folder, dtype=BF16, experts_implementation="eager").to(
            device
        )


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("writer", WRITERS)
def test_each_kind_of_checkpoint(tmp_path, kind, writer):
    checkpoint = Checkpoint(tmp_path, kind, writer)
    model = checkpoint.load()
    assert_matches(model, checkpoint.twin())
    assert model.generate(TOKENS, max_new_tokens=2).shape == (1, 14)
    assert_survives_saving(model, tmp_path / "saved")


@pytest.mark.only_on("sm80", "sm90")
@pytest.mark.parametrize("writer", ["fp8", "FP8_DYNAMIC", "W8A8", "awq", "modelopt", "MXFP4A16"])
def test_on_the_kernels(tmp_path, device, writer):
    checkpoint = Checkpoint(tmp_path, "mixtral", writer)
    model = checkpoint.load(device_map=device)
    assert_matches(model, checkpoint.twin(device))
    assert model.generate(TOKENS.to(device), max_new_tokens=2).shape == (1, 14)
    assert_survives_saving(model, tmp_path / "saved")


def test_gpt_oss(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    checkpoint = Checkpoint(tmp_path, "gpt_oss", "gptq")
    checkpoint.tensors, checkpoint.config = dict(checkpoint.twin_tensors), {"quant_method": "mxfp4"}
    for name, n, k in (("gate_up_proj", 256, 256), ("down_proj", 256, 128)):
        key = f"model.layers.0.mlp.experts.{name}"
        blocks = torch.randint(256, (4, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, (4, n, k // 32), dtype=torch.uint8)
        del checkpoint.tensors[key]
        checkpoint.tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        checkpoint.twin_tensors[key] = convert_moe_packed_tensors(blocks, scales)
    model = checkpoint.load()
    assert_matches(model, checkpoint.twin())
    assert_survives_saving(model, tmp_path / "saved")
    assert writers.stored_tensors(tmp_path / "again", model).keys() == checkpoint.tensors.keys()


def test_an_ignored_layer_and_options_reach_the_model(tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen2", "fp8")
    del checkpoint.tensors[f"{QUERY}.weight_scale_inv"]
    checkpoint.tensors[f"{QUERY}.weight"] = checkpoint.twin_tensors[f"{QUERY}.weight"]
    model = checkpoint.load(attn_implementation="ext", use_cache=False, device_map="auto")
    assert type(model.get_submodule(QUERY)) is torch.nn.Linear
    assert model.config._attn_implementation == "ext" and not model.config.use_cache
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_matches(model, checkpoint.twin(model.device))


def test_a_model_without_its_head(tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen2", "W4A16")
    whole = checkpoint.load()
    base = torchext.from_pretrained(writers.transformers.AutoModel, tmp_path / "in", dtype=BF16)
    assert torch.equal(base(TOKENS).last_hidden_state, whole.model(TOKENS).last_hidden_state)


def test_modelopts_own_config_file(tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen2", "modelopt")
    folder = write(tmp_path / "old", checkpoint.model, checkpoint.tensors)
    config = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}
    (folder / "hf_quant_config.json").write_text(json.dumps(config))
    assert_matches(load(folder), checkpoint.twin())


def test_a_checkpoint_that_is_not_quantised(tmp_path):
    (model := small_model("qwen2")).save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_saving_over_the_folder_that_it_came_from(tmp_path):
    model = Checkpoint(tmp_path, "qwen3_moe", "awq").load()
    before = logits(model)
    assert_survives_saving(model, tmp_path / "in")
    assert torch.equal(logits(model), before)


@pytest.fixture
def reads_no_weight():
    def read(self, key, device, real=Files.read):
        assert device.type == "meta"
        return real(self, key, device)

    with mock.patch.object(Files, "read", read):
        yield


def _weights(**changes):
    return lambda config: config["config_groups"]["group_0"]["weights"].update(changes)


@pytest.mark.usefixtures("reads_no_weight")
@pytest.mark.parametrize(
    ("writer", "change", "message"),
    [
        ("gptq", {"desc_act": True}, "gptq with desc_act"),
        ("gptq", {"bits": 3}, "gptq with 3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ("gptq", {"group_size": 16}, "group_size 16"),
        ("awq", {"version": "gemv"}, "awq version gemv"),
        ("fp8", {"weight_block_size": [64, 64]}, r"weight_block_size \[64, 64\]"),
        ("fp8", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("fp8", {"torchext_version": 2}, "torchext_version 2"),
        ("modelopt", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("W4A16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("W4A16", _weights(actorder="group"), "actorder"),
        ("W4A16", _weights(num_bits=3), "int3"),
        ("W8A8", _weights(symmetric=False), "not symmetric"),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, writer, change, message):
    checkpoint = Checkpoint(tmp_path, "qwen2", writer)
    change(checkpoint.config) if callable(change) else checkpoint.config.update(change)
    with pytest.raises(NotImplementedError, match=message):
        checkpoint.load()


@pytest.mark.usefixtures("reads_no_weight")
@pytest.mark.parametrize("damage", ["missing", "misshapen"])
@pytest.mark.parametrize("layer", [QUERY, "model.layers.0.mlp.experts.2.up_proj"])
@pytest.mark.parametrize(
    ("writer", "part"),
    [
        ("fp8", "weight_scale_inv"),
        ("FP8_DYNAMIC", "weight_scale"),
        ("W4A16_ASYM", "weight_zero_point"),
        ("W4A16", "weight_scale"),
        ("NVFP4", "weight_global_scale"),
        ("modelopt", "weight_scale_2"),
        ("awq", "qzeros"),
    ],
)
@pytest.mark.one_in(2)
def test_a_damaged_scale_is_an_error(tmp_path, writer, part, layer, damage):
    checkpoint = Checkpoint(tmp_path, "qwen3_moe", writer)
    tensor = torch.atleast_1d(checkpoint.tensors.pop(f"{layer}.{part}"))
    if damage == "misshapen":
        checkpoint.tensors[f"{layer}.{part}"] = torch.cat([tensor, tensor], -1)
    with pytest.raises(ValueError, match=layer):
        checkpoint.load()


@pytest.mark.parametrize(
    ("writer", "key", "tensor", "message"),
    [
        ("gptq", f"{QUERY}.g_idx", torch.arange(256) % 4, "scatters the groups"),
        ("W8A8", f"{QUERY}.weight_zero_point", torch.ones(256, 1), "is not zero"),
        ("modelopt", f"{QUERY}.pre_quant_scale", torch.ones(256), "no use for.*pre_quant_scale"),
        ("W8A8", "model.embed_tokens.weight", torch.ones(96, 256).char(), "quantised Embedding"),
        ("W8A8", "model.layers.0.mlp.gate.weight", torch.ones(4, 256).char(), "a quantised"),
    ],
)
def test_what_would_change_the_meaning_is_an_error(tmp_path, writer, key, tensor, message):
    checkpoint = Checkpoint(tmp_path, "qwen3_moe", writer)
    checkpoint.tensors[key] = tensor
    with pytest.raises((ValueError, NotImplementedError), match=message):
        checkpoint.load()


def test_a_missing_expert_is_an_error(tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen3_moe", "fp8")
    checkpoint.tensors = {k: t for k, t in checkpoint.tensors.items() if ".3.down" not in k}
    with pytest.raises(ValueError, match=r"experts\.3\.down_proj is missing"):
        checkpoint.load()


def test_lora_trains_over_a_quantised_model(tmp_path):
    peft = pytest.importorskip("peft")
    checkpoint, gradients = Checkpoint(tmp_path, "qwen3_moe", "W4A16"), []
    for base in (checkpoint.twin(), checkpoint.load()):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        model = peft.get_peft_model(base, config)
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
    assert isinstance(base.get_submodule(QUERY).base_layer, QuantizedLinear)
    assert (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(checkpoint.load(), tmp_path / "adapter")
    assert torch.equal(logits(again), logits(model))
    with pytest.raises(RuntimeError, match="holds no floating-point weight"):
        model.merge_and_unload()
