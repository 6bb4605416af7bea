"""Nine families of `transformers` models with random weights, as the benchmark runs them."""

from typing import Any, NamedTuple

import torch
import transformers

VOCABULARY = 1000
_CAUSAL, _FLEX = "causal_sdpa", "flex_attention"
_LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}


class Family(NamedTuple):
    config: str
    sizes: dict[str, Any]
    attention: str
    batch: int
    length: int
    generator: str | None = "AutoModelForCausalLM"
    by_hand: str | None = None  # the attention that an expert would compile instead


FAMILIES = {
    "llama": Family(
        "LlamaConfig", _LARGE | {"max_position_embeddings": 8192}, "sdpa", 2, 8192, by_hand=_CAUSAL
    ),
    "mistral": Family("MistralConfig", _LARGE, "sdpa", 2, 8192, by_hand=_FLEX),
    "gemma2": Family("Gemma2Config", {}, "eager", 2, 4096, by_hand=_FLEX),
    "gpt2": Family("GPT2Config", {"num_hidden_layers": 4}, "sdpa", 32, 1024, by_hand=_CAUSAL),
    "bert": Family("BertConfig", {"num_hidden_layers": 4}, "sdpa", 128, 512, None),
    "t5": Family("T5Config", {"num_decoder_layers": 2}, "sdpa", 32, 512, "AutoModelForSeq2SeqLM"),
    "vit": Family("ViTConfig", {"num_hidden_layers": 4}, "sdpa", 256, 197, None),
    "qwen3_moe": Family("Qwen3MoeConfig", {}, "sdpa", 2, 4096, by_hand=_CAUSAL),
    "gpt_oss": Family("GptOssConfig", {"num_local_experts": 32}, "eager", 2, 4096, by_hand=_FLEX),
}


def build(family: Family, generates: bool = False) -> Any:
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    sizes = {"num_hidden_layers": 2, "decoder_start_token_id": 0} | tokens | family.sizes
    config = getattr(transformers, family.config)(**sizes)
    kind = getattr(transformers, family.generator if generates else "AutoModel")
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = kind.from_config(config, attn_implementation=family.attention, dtype=torch.bfloat16)
    return model.train(not generates)


def padded_tokens(batch: int, length: int, side: str) -> dict[str, torch.Tensor]:
    """Between 75% and 100% of each row is real."""
    torch.manual_seed(0)
    real = torch.arange(length) < torch.randint(length * 3 // 4, length + 1, (batch, 1))
    return {
        "input_ids": torch.randint(3, VOCABULARY, (batch, length)).cuda(),
        "attention_mask": (real if side == "right" else real.flip(1)).long().cuda(),
    }


def training_inputs(family: Family) -> dict[str, Any]:
    if family.config == "ViTConfig":
        return {"pixel_values": torch.randn(family.batch, 3, 224, 224).to("cuda", torch.bfloat16)}
    inputs = padded_tokens(family.batch, family.length, "right")
    if family.config == "T5Config":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, : family.length // 4].clone()
    return inputs | {"use_cache": False}
