"""Models that compute attention themselves, and so can never call ours."""

import functools
import sys
import warnings
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from torchext.integrations.hugging_face.packing import let_attention_see_positions


def _has_own_attention(model: type) -> bool:
    """Judges by the file that defines the model, as transformers does."""
    names = vars(sys.modules[model.__module__]) if model.__module__ in sys.modules else {}
    tables = [each for each in names.values() if isinstance(each, dict) and "eager" in each]
    if any(isinstance(table["eager"], type) and "ext" not in table for table in tables):
        return True
    layers = [
        each
        for name, each in names.items()
        if "Attention" in name and isinstance(each, type) and issubclass(each, torch.nn.Module)
    ]
    is_defined_here = any(layer.__module__ == model.__module__ for layer in layers)
    return is_defined_here and "ALL_ATTENTION_FUNCTIONS" not in names


def check_models_as_they_are_built() -> None:
    """Has such a model warn and take its default, where it would ignore "ext" or raise KeyError."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_or_warn(self: Any, requested_attention: str | None, *args: Any, **more: Any) -> str:
        if requested_attention == "ext":
            let_attention_see_positions(self)
        if requested_attention != "ext" or not _has_own_attention(type(self)):
            return choose(self, requested_attention, *args, **more)
        default = choose(self, None, *args, **more)
        warnings.warn(
            f"{type(self).__name__} computes attention itself, so it cannot take "
            f'attn_implementation="ext", and uses "{default}". To run it on torchext\'s kernels, '
            'use torch.compile(backend="ext").',
            stacklevel=1,
        )
        return default

    PreTrainedModel.get_correct_attn_implementation = choose_or_warn
