"""Builds any model type of transformers at a small size, by shrinking its default config."""

import contextlib
import copy
import inspect
import itertools
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves

transformers = pytest.importorskip("transformers")
_AUTO = transformers.models.auto.modeling_auto

_GENERATING = {
    **_AUTO.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **_AUTO.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **_AUTO.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    **_AUTO.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_CLASSES = {"forward": _AUTO.MODEL_MAPPING_NAMES, "generate": _GENERATING}
# These would fetch another library's model from the network.
CASES = [(kind, use) for use in _CLASSES for kind in _CLASSES[use] if "timm" not in kind]
LENGTH, VOCABULARY, LAYERS, MOST_PARAMETERS = 20, 200, 4, 60_000_000

_DEPTHS = "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers"
_SHALLOW = {f"{_DEPTHS} num_decoder_layers num_encoder_layers": LAYERS}
_SMALL = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": VOCABULARY,
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff n_inner "
    "encoder_ffn_dim decoder_ffn_dim ffn_hidden_size intermediate_size_mlp dense_intermediate_size "
    "shared_intermediate_size expert_ffn_hidden_size": 32,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_topk moe_k top_k_experts num_kv_shared_layers": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "sliding_window sliding_window_size attention_chunk_size index_topk local_attention": 8,
    "max_position_embeddings": 4096,
    "image_size": 224,
}
_NARROW = {
    "hidden_size d_model n_embd embed_dim dim hidden_dim out_hidden_size projection_dim "
    "text_hidden_size hidden_size_per_layer_input": 64,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads attention_heads": 4,
    "num_key_value_heads q_lora_rank kv_lora_rank": 4,
}
_SHORT_HEADS = {"head_dim d_kv rotary_dim": 16}
_GROUPED = {"num_key_value_heads": 2}
_FEW_HEADS = {"num_attention_heads num_key_value_heads": 2, "hidden_size": 256}
# Each is tried in turn, until the model runs with "eager".
_RECIPES = [
    _SMALL | depth | widths
    for depth in (_SHALLOW, {})
    for widths in (
        _NARROW | _SHORT_HEADS | _GROUPED,
        _NARROW | _SHORT_HEADS,
        _NARROW | _SHORT_HEADS | {"fills": True},  # also the sizes that have no default
        _NARROW,
        _FEW_HEADS,
        {},
    )
]
_DERIVED = ("out_features", "out_indices", "stage_names")


def _shrunk(config, limits):
    small, depth = {}, next((config[n] for n in _DEPTHS.split() if config.get(n)), None)
    for name, value in config.items():
        if name in _DERIVED:
            continue
        if isinstance(value, dict) and "model_type" in value:
            value = _shrunk(value, limits)
        elif type(value) is int and name in limits:
            value = min(value, limits[name])
        elif value is None and name in limits and "fills" in limits:
            value = limits[name]
        elif type(value) is int and "token_i" in name and value >= VOCABULARY:
            value = VOCABULARY - 1 - value % 50
        elif isinstance(value, list) and name in limits:
            value = [min(each, limits[name]) for each in value][: limits.get("depth")]
        elif isinstance(value, list) and len(value) == depth and "depth" in limits:
            kinds = [each for place, each in enumerate(value) if each not in value[:place]]
            value = (kinds * depth)[: min(depth, LAYERS)]
        elif name == "initializer_range":
            value = 0.15  # so that attention is far from uniform
        small[name] = value
    return small


def _inputs(model, use, padded):
    config, takes = model.config, inspect.signature(model.forward).parameters
    ids = torch.randint(5, 100, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    seen = getattr(config, "vision_config", config)
    size = getattr(seen, "image_size", 64)
    size = (size, size) if isinstance(size, int) else size
    image = torch.randn(2, getattr(seen, "num_channels", 3), *size)
    mask = torch.ones_like(ids)
    mask[1, slice(6) if use == "generate" else slice(-6, None)] = 0
    text = {"input_ids": ids} | ({"attention_mask": mask} if padded else {})
    patch, frames = getattr(seen, "patch_size", 1), getattr(seen, "temporal_patch_size", 1)
    patches = torch.randn(32, 3 * frames * patch**2) if type(patch) is int else None
    bins = getattr(config, "num_mel_bins", 80)
    for inputs in (
        text,
        {"pixel_values": image},
        text | {"pixel_values": image},
        {"input_values": torch.randn(2, 4000)},
        {"input_features": torch.randn(2, bins, 2 * getattr(config, "max_source_positions", 50))},
        {"input_features": torch.randn(2, 100, bins)},
        {"pixel_values": image[:, None].repeat(1, getattr(seen, "num_frames", 1), 1, 1, 1)},
        {"hidden_states": patches, "grid_thw": torch.tensor([[1, 4, 4]] * 2)},
        {"pixel_values": patches, "grid_thw": torch.tensor([[1, 4, 4]] * 2)},
    ):
        if set(inputs) <= set(takes):
            yield inputs
            if "decoder_input_ids" in takes:
                yield inputs | {"decoder_input_ids": ids[:, :9]}


@dataclass
class SmallModel:
    model_class: type
    config: dict
    use: str
    inputs: dict = None

    def build(self, attention):
        config = self.model_class.config_class.from_dict(copy.deepcopy(self.config))
        torch.manual_seed(0)
        return self.model_class._from_config(config, attn_implementation=attention).float().eval()

    @torch.no_grad()
    def run(self, model, cache=None):
        """The floating-point results, less those at padded positions."""
        torch.manual_seed(0)
        if self.use == "generate":
            options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "num_beams": 1}
            options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
            options |= {"decoder_start_token_id": 0} if model.config.is_encoder_decoder else {}
            options |= {"cache_implementation": cache} if cache else {}
            return [torch.stack(model.generate(**self.inputs, **options).logits)]
        real = self.inputs.get("attention_mask")
        out = model(**self.inputs)
        if isinstance(out, dict):  # some return the weights unasked, where they exist
            out = {name: value for name, value in out.items() if "attentions" not in name}
        found = [t for t in tree_leaves(out) if isinstance(t, torch.Tensor)]
        return [
            t[real.bool()] if real is not None and t.shape[:2] == real.shape else t
            for t in found
            if t.is_floating_point()
        ]


def find(kind, use, padded):
    """A small model and its results with "eager", or None."""
    name = _CLASSES[use][kind]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for recipe in _RECIPES:
            with contextlib.suppress(Exception):
                model_class = getattr(transformers, name if isinstance(name, str) else name[0])
                limits = {each: size for names, size in recipe.items() for each in names.split()}
                small = SmallModel(
                    model_class, _shrunk(model_class.config_class().to_dict(), limits), use
                )
                with torch.device("meta"):
                    sized = small.build("eager")
                tensors = itertools.chain(sized.parameters(), sized.buffers())
                if sum(each.numel() for each in tensors) > MOST_PARAMETERS:
                    continue
                eager = small.build("eager")
                for small.inputs in _inputs(eager, use, padded):
                    with contextlib.suppress(Exception):
                        results = small.run(eager)
                        if results and not any(each.isnan().any() for each in results):
                            return small, eager, results
    return None
