"""Gives a quantised model's tensors and config the form that other libraries read."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from torchext.checkpoints.experts import ModelExperts
from torchext.checkpoints.schemes import VERSION, VERSION_KEY, Scheme, compressed_weights
from torchext.gemm.quantized_linear import QuantizedLinear
from torchext.quant.standard import QuantizedWeight

_STORAGE = {
    "fp8_block": "float-quantized",
    "fp8_row": "float-quantized",
    "int8": "int-quantized",
    "int4": "pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}  # in Mixtral's family


def _layers(model: nn.Module) -> dict[str, QuantizedLinear | ModelExperts]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: m for name, m in modules if isinstance(m, QuantizedLinear | ModelExperts)}


def _matrices(model: Any) -> Iterator[tuple[str, QuantizedWeight]]:
    """Yields each one under its name in a checkpoint, where experts are stored one by one."""
    patterns = (p for each in get_model_conversion_mapping(model) for p in each.source_patterns)
    aliases = _NUMBERED if any("w1" in pattern for pattern in patterns) else {}
    for name, layer in _layers(model).items():
        if isinstance(layer, QuantizedLinear):
            yield name, layer.quantized_weight()
            continue
        for projection, holder in zip(layer.weight_names, (layer.gate_up, layer.down), strict=True):
            stack = holder.quantized_weight()
            parts = ["gate_proj", "up_proj"] if stack.shape[1] == 2 else [projection]
            for expert in range(layer.num_experts):
                for index, part in enumerate(parts):
                    yield f"{name}.{expert}.{aliases.get(part, part)}", stack.select(expert, index)


def _scheme(weight: QuantizedWeight) -> Scheme:
    size = weight.shape[-1] // weight.scale.shape[-1] if weight.format == "int4" else None
    return Scheme(weight.format, group_size=size, has_zero_point=weight.zero_point is not None)


def _method(model: Any) -> str:
    layers = _layers(model).values()
    holders = [m for layer in layers for m in layer.modules() if hasattr(m, "quantized_weight")]
    formats = {each.format for each in holders}
    has_only_experts = all(isinstance(layer, ModelExperts) for layer in layers)
    if formats == {"mxfp4"} and has_only_experts and model.config.model_type == "gpt_oss":
        return "mxfp4"
    return "fp8" if formats == {"fp8_block"} else "compressed-tensors"


def quantization_config(model: Any) -> dict[str, Any]:
    method = _method(model)
    config: dict[str, Any] = {"quant_method": method, VERSION_KEY: VERSION}
    ignored = [
        name
        for name, module in model.named_modules()
        if type(module) is nn.Linear or hasattr(module, "is_concatenated")
    ]
    if method == "mxfp4":
        return config | {"modules_to_not_convert": ignored}
    if method == "fp8":
        blocks = {"weight_block_size": [128, 128], "activation_scheme": "dynamic"}
        return config | blocks | {"modules_to_not_convert": ignored}
    targets = collections.defaultdict(list)
    for name, weight in _matrices(model):
        targets[_scheme(weight)].append(name)
    groups = {
        f"group_{index}": {
            "targets": names if len(targets) > 1 else ["Linear"],
            "weights": compressed_weights(scheme),
            "format": _STORAGE[scheme.format],
        }
        for index, (scheme, names) in enumerate(targets.items())
    }
    storage, *others = {group["format"] for group in groups.values()}
    return config | {
        "config_groups": groups,
        "format": "mixed-precision" if others else storage,
        "ignore": ignored,
        "quantization_status": "compressed",
    }


def _tensors(weight: QuantizedWeight, method: str) -> dict[str, Tensor]:
    names = weight.form.names | ({} if method == "fp8" else {"scale": "weight_scale"})
    tensors = {names[field]: tensor for field, tensor in weight.tensors().items()}
    if weight.format == "int4":
        tensors["weight_shape"] = torch.tensor(weight.shape)
    return tensors


def keep_only_renamings(model: Any) -> None:
    """Saving would otherwise join and cut codes as it does weights, without their scales."""
    used = getattr(model, "_weight_conversions", None)
    if used is None:
        every = get_model_conversion_mapping(model, add_legacy=False)
        used = [each for each in every if type(each) is WeightRenaming]
    renamings = [each for each in used if isinstance(each, WeightRenaming)]
    undoing = [each.reverse_transform() for each in reversed(renamings)]

    def stays_with_its_scale(name: str) -> bool:
        weight, scale = (
            rename_source_key(f"{name}.weight{end}", undoing, [])[0] for end in ("", "_scale")
        )
        return weight.endswith(".weight") and scale == f"{weight}_scale"

    model._weight_conversions = renamings if all(map(stays_with_its_scale, _layers(model))) else []


def state_dict(model: Any) -> dict[str, Tensor]:
    method, layers = _method(model), _layers(model)
    prefixes = tuple(f"{name}." for name in layers)
    state = {key: t for key, t in model.state_dict().items() if not key.startswith(prefixes)}
    for name, layer in layers.items():
        if isinstance(layer, QuantizedLinear):
            state |= {} if layer.bias is None else {f"{name}.bias": layer.bias.detach()}
            continue
        for projection, holder in zip(layer.weight_names, (layer.gate_up, layer.down), strict=True):
            state |= {} if holder.bias is None else {f"{name}.{projection}_bias": holder.bias}
            if method == "mxfp4":
                stack = holder.quantized_weight()
                state[f"{name}.{projection}_blocks"] = stack.data[:, 0].unflatten(-1, (-1, 16))
                state[f"{name}.{projection}_scales"] = stack.scale[:, 0]
    if method != "mxfp4":
        for name, weight in _matrices(model):
            for part, tensor in _tensors(weight, method).items():
                state[f"{name}.{part}"] = tensor.to("cpu", copy=True)  # files share no storage
    return state
