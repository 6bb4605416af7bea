"""The keywords that reach an attention function, beyond those that ours implements."""

import functools
import inspect
import sys
import warnings
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from torchext.runtime.dynamo_marks import assume_constant_result

_REMEDY = 'use attn_implementation="eager" or "sdpa", with torch.compile(backend="ext")'
_ABOUT_WEIGHTS = ("output_attentions", "head_mask")
_MEANINGFUL = ("block_indices", "cache", "page_cache")
# A model hands its own arguments down to every layer.
_FOR_OTHER_LAYERS = (
    "cache_position",
    "deterministic",
    "grid_thw",
    "labels",
    "logits_to_keep",
    "max_length_k",
    "max_length_q",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "seq_idx",
    "shift_labels",
    "use_cache",
)


@assume_constant_result
def _refusal(python_module: str, name: str) -> str | None:
    """Returns why a keyword is refused. It warns of an unknown one, whose meaning nothing tells."""
    if name in _ABOUT_WEIGHTS:
        return (
            'attn_implementation="ext" never holds the weights, so it can neither return nor mask '
            'them; use attn_implementation="eager"'
        )
    eager = getattr(sys.modules.get(python_module), "eager_attention_forward", None)
    if name in _MEANINGFUL or (eager and name in inspect.signature(eager).parameters):
        return f'attn_implementation="ext" does not implement the keyword {name}; {_REMEDY}'
    warnings.warn(
        f'attn_implementation="ext" does not know the keyword {name}, and leaves it out. If it '
        f"should change attention, {_REMEDY}.",
        stacklevel=1,
    )
    return None


@assume_constant_result
def is_causal_reliable(python_module: str) -> bool:
    """Whether a layer's `is_causal` means anything. Eager attention never reads it."""
    return _supports_fused_attention(python_module)


@functools.cache
def _supports_fused_attention(python_module: str) -> bool:
    names = vars(sys.modules[python_module]) if python_module in sys.modules else {}
    models: list[Any] = [
        each
        for each in names.values()
        if isinstance(each, type) and each.__module__ == python_module
        if issubclass(each, PreTrainedModel)
    ]
    return not models or any(each._supports_sdpa or each._supports_flash_attn for each in models)


@assume_constant_result
def applies_window(python_module: str) -> bool:
    """Whether `sliding_window` counts without a mask. It warns where that is in doubt."""
    eager = getattr(sys.modules.get(python_module), "eager_attention_forward", None)
    if eager is None or "sliding_window" in inspect.signature(eager).parameters:
        return True
    warnings.warn(
        'attn_implementation="ext" got a sliding_window without a mask, and leaves it out as this '
        f"model's eager attention does. If it should apply, {_REMEDY}.",
        stacklevel=1,
    )
    return False


def check_unused(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        is_given = value is not None and value is not False
        is_redundant = name in _FOR_OTHER_LAYERS
        if is_given and not is_redundant and (refusal := _refusal(type(module).__module__, name)):
            raise ValueError(refusal)
