"""Finds the quantised layers of a checkpoint in a model, and builds their modules.

transformers loads every other tensor, the biases included.
"""

import collections
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from torchext.checkpoints import experts as expert_modules
from torchext.checkpoints.files import Files
from torchext.checkpoints.layouts import read_weight
from torchext.checkpoints.schemes import Scheme
from torchext.gemm.quantized_linear import QuantizedLinear
from torchext.quant.standard import QuantizedWeight, check_weight, stack_weights

_META = torch.device("meta")
_QUANTIZED_ONLY = {"qweight", "weight_packed", "weight_scale", "weight_scale_inv", "blocks"}
_STACKED = re.compile(r"(.+_proj)_(blocks|scales)")  # gpt-oss
_ONE_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)")
_ALIASES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
Keys = dict[str, str]  # those of one matrix, by their last part


class Loader:
    """Construction checks all that the headers can show, and takes the weights out of the model."""

    def __init__(self, model: Any, files: Files, schemes: Sequence[Scheme]) -> None:
        self.model, self.files, self.schemes = model, files, schemes
        self.modules = dict(model.named_modules(remove_duplicate=False))
        transforms = get_model_conversion_mapping(model)
        self.renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self.converters = [each for each in transforms if isinstance(each, WeightConverter)]
        # By module, then by expert and projection, which a linear layer lacks.
        self.layers: dict[str, dict[tuple[int | None, str], Keys]] = collections.defaultdict(dict)
        self.state = model.state_dict()
        for prefix, keys in self._quantized_matrices().items():
            self._assign(prefix, keys)
        matrices = (keys for layer in self.layers.values() for keys in layer.values())
        claimed = {key for keys in matrices for key in keys.values()}
        for key in files.keys:
            if key not in claimed and files.holds_codes(key):
                self._refuse_cast(key)
        for name in self.layers:
            self._make_room(name)
        ignored = set(model._keys_to_ignore_on_load_unexpected or ())
        model._keys_to_ignore_on_load_unexpected = ignored | self._claimed_patterns()

    def _quantized_matrices(self) -> dict[str, Keys]:
        matrices: dict[str, Keys] = collections.defaultdict(dict)
        for key in self.files.keys:
            prefix, _, part = key.rpartition(".")
            if stacked := _STACKED.fullmatch(key):
                prefix, part = stacked.groups()
            if part != "bias":
                matrices[prefix][part] = key
        return {
            prefix: keys
            for prefix, keys in matrices.items()
            if keys.keys() & _QUANTIZED_ONLY
            or ("weight" in keys and self.files.holds_codes(keys["weight"]))
        }

    def _converted(self, key: str) -> tuple[str, str | None]:
        """Returns the model's name for a key, and a pattern if transformers would rearrange it."""
        prefix = self.model.base_model_prefix
        target, pattern = rename_source_key(
            key, self.renamings, self.converters, prefix, self.state
        )
        return (key, None) if target not in self.state and key in self.state else (target, pattern)

    def _refuse_cast(self, key: str) -> None:
        target = self.state.get(self._converted(key)[0])
        if target is not None and target.is_floating_point():
            raise NotImplementedError(f"torchext cannot run {key}, which is quantised")

    def _module_name(self, name: str) -> str | None:
        base = f"{self.model.base_model_prefix}."
        candidates = name, base + name, name.removeprefix(base)
        return next((each for each in candidates if each in self.modules), None)

    def _assign(self, prefix: str, keys: Keys) -> None:
        """What belongs to no module, such as a layer that predicts further tokens, is left."""
        key = f"{prefix}.weight"
        target, rearranged = self._converted(key)
        is_direct = target in self.state and not rearranged
        renamed = target if is_direct else rename_source_key(key, self.renamings, [])[0]
        path, place = renamed.removesuffix(".weight"), (None, "")
        if "blocks" in keys:
            path, _, projection = path.rpartition(".")
            place = None, projection
        elif not self._module_name(path) and (one := _ONE_EXPERT.fullmatch(path)):
            path, place = one[1], (int(one[2]), _ALIASES.get(one[3], one[3]))  # type: ignore[assignment]
        name = self._module_name(path)
        if name is None or isinstance(self.modules[name], nn.ModuleList):
            self._refuse_cast(key)
            return
        module, tied = self.modules[name], self.model.all_tied_weights_keys
        if place[1] and expert_modules.can_replace(module):
            self.layers[name][place] = keys
        elif type(module) is not nn.Linear:
            kind = type(module).__name__
            raise NotImplementedError(f"torchext cannot run {prefix}, a quantised {kind}")
        elif rearranged or target in (*tied, *tied.values()):
            reason = "rearranges" if rearranged else "ties to another"
            raise NotImplementedError(f"torchext cannot run {prefix}, which the model {reason}")
        else:
            self.layers[name][place] = keys

    def _claimed_patterns(self) -> set[str]:
        own = r"(?!.*bias$)"
        names = (name.removeprefix(f"{self.model.base_model_prefix}.") for name in self.layers)
        return {rf"(^|\.)({'|'.join(map(re.escape, names))})\.{own}", r"\.[kvq]_scale$"}

    def _matrix(self, keys: Keys, shape: Sequence[int], device: torch.device) -> QuantizedWeight:
        tensors = {part: self.files.read(key, device) for part, key in keys.items()}
        name = next(iter(keys.values())).rpartition(".")[0]
        return read_weight(name, tensors, self.schemes, shape)

    def _stacked(
        self, name: str, keys: Keys, shape: torch.Size, device: torch.device
    ) -> QuantizedWeight:
        if "scales" not in keys:
            raise ValueError(f"{name}_scales is missing")
        blocks, scales = (self.files.read(keys[part], device) for part in ("blocks", "scales"))
        weight = QuantizedWeight("mxfp4", blocks.flatten(2)[:, None], scales[:, None])
        check_weight(name, weight)
        if weight.shape != (shape[0], 1, *shape[1:]):
            shapes = f"{list(blocks.shape)}, but the model needs {list(shape)} weights"
            raise ValueError(f"{name}_blocks is {shapes}")
        return weight

    def _projection(
        self, name: str, projection: str, shape: torch.Size, device: torch.device
    ) -> QuantizedWeight:
        stored, parts = self.layers[name], [projection]
        if (None, projection) in stored:
            return self._stacked(f"{name}.{projection}", stored[None, projection], shape, device)
        is_split = projection == "gate_up_proj" and (0, projection) not in stored
        if is_split and expert_modules.has_split_gate(self.modules[name]):
            parts = ["gate_proj", "up_proj"]
        experts, part_shape = [], (shape[1] // len(parts), shape[2])
        for expert in range(shape[0]):
            if absent := [part for part in parts if (expert, part) not in stored]:
                raise ValueError(f"{name}.{expert}.{absent[0]} is missing, or is not quantised")
            matrices = [self._matrix(stored[expert, part], part_shape, device) for part in parts]
            experts.append(stack_weights(f"{name}.{expert}", matrices))
        return stack_weights(f"{name}.{projection}", experts)

    def _weights(self, name: str, device: torch.device) -> list[QuantizedWeight]:
        module = self.modules[name]
        if isinstance(module, nn.Linear):
            return [self._matrix(self.layers[name][None, ""], module.weight.shape, device)]
        stacks = zip(
            expert_modules.weight_names(module), expert_modules.weights_of(module), strict=True
        )
        return [self._projection(name, each, weight.shape, device) for each, weight in stacks]

    def _make_room(self, name: str) -> None:
        """The buffer counts in an automatic device map, and then shows the layer's device."""
        module, weights = self.modules[name], self._weights(name, _META)
        size = sum(tensor.nbytes for each in weights for tensor in each.tensors().values())
        is_linear = isinstance(module, nn.Linear)
        names = ["weight"] if is_linear else expert_modules.weight_names(module)
        expert_modules.drop_weights(module, names)
        room = torch.empty(size, dtype=torch.uint8, device=_META)
        module.register_buffer("room", room, persistent=False)

    def finish(self) -> None:
        """Reads the weights, once transformers has placed the model."""
        for name in self.layers:
            module = self.modules[name]
            device = module.room.device
            if device == _META:
                raise NotImplementedError(f"torchext cannot offload {name}, which is quantised")
            del module.room
            weights = self._weights(name, device)
            if isinstance(module, nn.Linear):
                layer: nn.Module = QuantizedLinear(weights[0], module.bias, module.weight.dtype)
            else:
                layer = expert_modules.ModelExperts(module, *weights)
            self.model.set_submodule(name, layer.train(module.training))
