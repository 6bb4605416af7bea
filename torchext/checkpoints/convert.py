"""`torchext.quantize`."""

import collections
import fnmatch
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from tqdm.auto import tqdm

from torchext.checkpoints import experts
from torchext.gemm.quantized_linear import QuantizedLinear, set_activation_quantization
from torchext.moe.quantized_experts import quantize_stack
from torchext.quant.standard import k_multiple

# A router's choice and the logits gain little from it, and suffer most.
_KEPT = ("lm_head", "gate", "router", "shared_expert_gate")
Model = TypeVar("Model", bound=nn.Module)


def _weights(module: nn.Module) -> list[Tensor]:
    if type(module) is nn.Linear:
        return [module.weight]
    return experts.weights_of(module) if experts.can_replace(module) else []


def _matches(name: str, pattern: str) -> bool:
    """Whether the pattern is some of the name's parts, in a row."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _chosen(model: nn.Module, ignore: Sequence[str]) -> list[list[str]]:
    """Returns all the names of each layer to convert."""
    names = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    for pattern in ignore:
        if not any(_matches(name, pattern) for each in names.values() for name in each):
            raise ValueError(f"quantize: ignore has {pattern!r}, which matches no module")
    owners = collections.Counter(id(p) for module in names for p in module.parameters(False))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]

    def is_kept(module: nn.Module) -> bool:
        is_tied = any(owners[id(each)] > 1 for each in module.parameters(False))
        is_ignored = any(_matches(name, pattern) for name in names[module] for pattern in ignore)
        is_sensitive = any(_matches(name, part) for name in names[module] for part in _KEPT)
        return is_tied or is_ignored or is_sensitive or module is head

    return [each for module, each in names.items() if _weights(module) and not is_kept(module)]


def _converted(module: Any, format: str, group_size: int | None) -> nn.Module:
    if isinstance(module, nn.Linear):
        return QuantizedLinear.from_float(module.weight, module.bias, format, group_size=group_size)
    first, down = experts.weights_of(module)
    parts = 2 if experts.has_split_gate(module) else 1
    return experts.ModelExperts(
        module,
        quantize_stack(first, format, parts, group_size),
        quantize_stack(down, format, 1, group_size),
    )


def quantize(
    model: Model,
    format: str,
    *,
    ignore: Sequence[str] = (),
    group_size: int | None = None,
    quantize_activations: bool | None = None,
    progress: bool = True,
) -> Model:
    """Replaces a model's linear layers and transformers' experts in place, and returns the model.

    The output layer, routers and tied weights stay as they are. So do layers whose K the format
    cannot take, with a warning.

    Args:
        model: Any module that contains such layers.
        format, group_size: As in `QuantizedLinear.from_float`.
        ignore: More modules to leave, with what they contain: "down_proj", "layers.0" or
            "layers.*.self_attn".
        quantize_activations: Whether many rows of activations may be quantised too, which
            Hopper and Blackwell do. By default only "fp8_block" and "fp8_row" allow it.
        progress: Whether to show a progress bar.
    """
    multiple = k_multiple(format, group_size)
    if _weights(model):
        raise ValueError("quantize: a layer cannot replace itself; call QuantizedLinear.from_float")
    fitting: list[list[str]] = []
    misfits: list[list[str]] = []
    for names in _chosen(model, [ignore] if isinstance(ignore, str) else ignore):
        weights = _weights(model.get_submodule(names[0]))
        if any(each.is_meta or each.itemsize < 2 for each in weights):
            raise ValueError(f"quantize: {names[0]} is offloaded, not loaded or quantised already")
        fits = all(each.numel() and each.shape[-1] % multiple == 0 for each in weights)
        (fitting if fits else misfits).append(names)
    reason = f"{format} needs K to be a multiple of {multiple}"
    if not fitting:
        raise ValueError(f"quantize: no layer is left to convert{f': {reason}' if misfits else ''}")
    if misfits:
        warnings.warn(f"quantize leaves {[names[0] for names in misfits]}: {reason}", stacklevel=2)
    for names in tqdm(fitting, desc=f"Quantising to {format}", unit="layer", disable=not progress):
        module = model.get_submodule(names[0])
        layer = _converted(module, format, group_size).train(module.training)
        set_activation_quantization(layer, quantize_activations)
        for name in names:
            model.set_submodule(name, layer)
    if hasattr(model, "save_pretrained") and hasattr(model, "base_model_prefix"):
        from torchext.checkpoints.pretrained import mark_as_quantized

        mark_as_quantized(model)
    return model
