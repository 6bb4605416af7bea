"""Nine families of transformers models at small sizes, with inputs."""

import contextlib
import re

import pytest
import torch

from torchext.runtime import driver

transformers = pytest.importorskip("transformers")

VOCABULARY, NEW_TOKENS = 100, 5
UNGROUPED = ("gpt2", "bert", "t5", "vit")
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_ENCODER = _SIZES | {"intermediate_size": 64}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
_WINDOW = _DECODER | {"sliding_window": 11}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}  # rounding cannot change the routing
_CONFIGS = {
    "llama": ("Llama", _DECODER),
    "mistral": ("Mistral", _WINDOW),
    "gemma2": ("Gemma2", _WINDOW | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}),
    "gpt2": ("GPT2", _SIZES),
    "bert": ("Bert", _ENCODER),
    "t5": (
        "T5",
        {
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 64,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 0,
        },
    ),
    # 65 tokens. The backend may leave fewer to PyTorch.
    "vit": ("ViT", _ENCODER | {"image_size": 32, "patch_size": 4}),
    "qwen3_moe": ("Qwen3Moe", _DECODER | _EXPERTS | {"moe_intermediate_size": 32}),
    "gpt_oss": ("GptOss", _WINDOW | _EXPERTS),
}
FAMILIES = list(_CONFIGS)
GENERATORS = [name for name in FAMILIES if name not in ("bert", "vit")]
# transformers' SDPA has neither a cap on the scores nor sinks.
CASES = [
    (n, a)
    for n in FAMILIES
    for a in ("eager", "sdpa")
    if a == "eager" or n not in ("gemma2", "gpt_oss")
]


def layers_of(name):
    return 6 if name == "t5" else 2


def build(name, attention, generates=False, dropout=False, **options):
    """The weights are large enough for attention to be far from uniform."""
    kind, sizes = _CONFIGS[name]
    config = getattr(transformers, f"{kind}Config")(**_TOKENS, **sizes)
    config.initializer_range = 0.15
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float) and not dropout:
            setattr(config, key, 0.0)
    head = "" if not generates else "ForSeq2SeqLM" if name == "t5" else "ForCausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(
        config, attn_implementation=attention, **options
    )
    return model.train(not generates)


def padded(side, length=40, device="cpu"):
    real = torch.arange(length) < torch.tensor([length, length * 2 // 3, length // 3])[:, None]
    mask = {"left": real.flip(1), "right": real}
    inputs = {"input_ids": torch.randint(3, VOCABULARY, real.shape)}
    inputs |= {} if side == "none" else {"attention_mask": mask[side].long()}
    return {key: value.to(device) for key, value in inputs.items()}


def inputs_for(name, side, length=40, device="cpu"):
    if name == "vit":
        return {"pixel_values": torch.randn(3, 3, 32, 32).to(device)}
    inputs = padded(side, length, device) | {"use_cache": False}
    if name == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, : length // 2 + 1].clone()
        if side != "none":
            inputs["decoder_attention_mask"] = inputs["attention_mask"][
                :, : length // 2 + 1
            ].clone()
    return inputs


def step(model, run, inputs):
    """The output, and all gradients as one vector. Padded positions count in the loss too."""
    out = run(**inputs).last_hidden_state
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    gradients = torch.autograd.grad(out, list(model.parameters()), weights, materialize_grads=True)
    return out.detach().float().clone(), torch.cat([each.flatten().float() for each in gradients])


def errors(found, exact):
    return [((a - b).norm() / b.norm()).item() for a, b in zip(found, exact, strict=True)]


def generated(model, inputs, cache, **options):
    """The logits of each step of a greedy search."""
    options |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    options |= {"cache_implementation": cache} if cache == "static" else {}
    found = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return torch.stack(found.logits)


@contextlib.contextmanager
def attention_launches():
    """Gives a function that counts those of forward kernels."""
    with driver.watching() as names:
        yield lambda: sum(bool(re.fullmatch(r"ext_flex_attn_(sm\d+|decode)", n)) for n in names)
