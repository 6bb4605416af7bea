"""Small models, and their checkpoints as other libraries write or decode them."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

transformers = pytest.importorskip("transformers")
BF16 = torch.bfloat16
CausalLM = transformers.AutoModelForCausalLM

_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 96,
    "num_experts_per_tok": 4,  # all, so that rounding cannot change the choice
    "pad_token_id": 0,
    "eos_token_id": None,
    "initializer_range": 0.05,
}
_OWN_SIZES = {
    "qwen2": {"tie_word_embeddings": True},  # which has biases
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
}
MATRIX = re.compile(r"(.*(_proj|\.w[123]))\.weight")


def small_model(kind):
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **_OWN_SIZES[kind])
    model = CausalLM.from_config(config, dtype=BF16, experts_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if "bias" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def write(folder, model, tensors, quantization_config=None):
    """Writes two shards, which cut through the tensors of a layer."""
    model.config.save_pretrained(folder)
    if quantization_config:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = quantization_config
        (folder / "config.json").write_text(json.dumps(config))
    files = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        shard = {key: tensors[key].contiguous() for key in files if files[key] == file}
        save_file(shard, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def stored_tensors(folder, model):
    model.save_pretrained(folder)
    return {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}


def encode(tensors, writer):
    """Returns the quantised tensors, and those of the dequantised twin."""
    quantized, twin = {}, dict(tensors)
    for key, tensor in tensors.items():
        if matrix := MATRIX.fullmatch(key):
            parts, decoded = writer(matrix[1], tensor)
            twin[key] = decoded.to(BF16)
            quantized |= {f"{matrix[1]}.{part}": each for part, each in parts.items()}
        else:
            quantized[key] = tensor
    return quantized, twin


def _observe(layer, options):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, overall = layer.weight.data, None
    if options.strategy == "block":
        groups = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
    elif options.strategy == "tensor":
        groups = weight.reshape(1, -1)
    else:
        groups = weight.unflatten(1, (-1, options.group_size or weight.shape[1]))
    if options.strategy == "tensor_group":
        overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), options, overall)
    layer.weight_scale.data.copy_(scale)
    layer.weight_zero_point.data.copy_(zero)


class CompressedTensors:
    """With several presets, attention takes the first and the rest the last."""

    def __init__(self, *presets):
        library = pytest.importorskip("compressed_tensors.quantization")
        self.schemes = [library.preset_name_to_scheme(name, ["Linear"]) for name in presets]

    def __call__(self, name, weight):
        from compressed_tensors.compressors import compress_module, decompress_module
        from compressed_tensors.quantization import initialize_module_for_quantization

        layer = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=BF16)
        layer.weight.data.copy_(weight)
        scheme = self.schemes[0 if "attn" in name else -1]
        initialize_module_for_quantization(layer, scheme)
        _observe(layer, scheme.weights)
        compress_module(layer)
        parts = {part: each.clone() for part, each in layer.state_dict().items()}
        decompress_module(layer)
        return parts, layer.weight.data

    def config(self):
        groups = [json.loads(scheme.model_dump_json()) for scheme in self.schemes]
        return {
            "quant_method": "compressed-tensors",
            "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": ["lm_head"],
        }


class BlockFp8(CompressedTensors):
    def __init__(self):
        super().__init__("FP8_BLOCK")

    def __call__(self, name, weight):
        parts, decoded = super().__call__(name, weight)
        return {
            "weight": parts["weight"],
            "weight_scale_inv": parts["weight_scale"].float(),
        }, decoded

    def config(self):
        return {"quant_method": "fp8", "weight_block_size": [128, 128], "fmt": "e4m3"}


class ModelOpt:
    """torchao's NVFP4 has ModelOpt's tensors."""

    def __call__(self, name, weight):
        nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
        overall = nvfp4.per_tensor_amax_to_scale(weight.abs().max())
        stored = nvfp4.NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=overall)
        parts = {"weight": stored.qdata.view(torch.uint8), "weight_scale": stored.scale}
        scalars = {"weight_scale_2": overall.float(), "input_scale": torch.tensor(0.3)}
        return parts | scalars, stored.dequantize(torch.float32)

    def config(self):
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}


def _random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _int4_values(codes, zeros, scales):
    """Takes [K, N], [K / 64, N] and the same, and returns [N, K]."""
    return ((codes - zeros.repeat_interleave(64, 0)) * scales.float().repeat_interleave(64, 0)).T


class Awq:
    def __call__(self, name, weight):
        library = pytest.importorskip("compressed_tensors.entrypoints.convert.converters.autoawq")
        (n, k), converter = weight.shape, library.AutoAWQConverter
        words = {"qweight": _random_words(k, n // 8), "qzeros": _random_words(k // 64, n // 8)}
        scales = (torch.rand(k // 64, n) / 80).half()
        codes, zeros = converter.reverse_awq_order(*converter.unpack_awq(*words.values(), 4), 4)
        return words | {"scales": scales}, _int4_values(codes & 15, zeros & 15, scales)

    def config(self):
        return {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}


class Gptq:
    """No library decodes it on a CPU without its kernels, so this follows the definition."""

    def __init__(self, layout):
        self.layout = layout

    def __call__(self, name, weight):
        (n, k), shifts = weight.shape, torch.arange(0, 32, 4)
        codes, zeros = torch.randint(16, (k, n)), torch.randint(1, 16, (k // 64, n))
        stored_zeros = zeros - int(self.layout == "gptq")
        parts = {
            "qweight": (codes.view(-1, 8, n) << shifts[:, None]).sum(1).int(),
            "qzeros": (stored_zeros.view(k // 64, -1, 8) << shifts).sum(2).int(),
            "scales": (torch.rand(k // 64, n) / 80).half(),
            "g_idx": torch.arange(k, dtype=torch.int32) // 64,
        }
        return parts, _int4_values(codes, zeros, parts["scales"])

    def config(self):
        return {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": 64,
            "checkpoint_format": self.layout,
        }


_PRESETS = "FP8 FP8_DYNAMIC FP8_BLOCK W8A8 W4A16 W4A16_ASYM NVFP4 MXFP4A16 MXFP8A16"
WRITERS = {
    **{name: lambda name=name: CompressedTensors(name) for name in _PRESETS.split()},
    "mixed": lambda: CompressedTensors("FP8_DYNAMIC", "W4A16"),
    "fp8": BlockFp8,
    "modelopt": ModelOpt,
    "awq": Awq,
    "gptq": lambda: Gptq("gptq"),
    "gptq_v2": lambda: Gptq("gptq_v2"),
}
