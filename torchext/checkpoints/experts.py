"""Stands in for the experts of a transformers model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torchext.moe.api import activation_of
from torchext.moe.quantized_experts import Projection, QuantizedExperts
from torchext.quant.standard import QuantizedWeight


def is_experts(module: nn.Module) -> bool:
    """Whether transformers lets it take an `experts_implementation`, and we can be that."""
    return hasattr(module, "is_concatenated") and not getattr(module, "has_post_expert_norm", False)


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def weights_of(experts: Any) -> list[Tensor]:
    """Returns both stacks as [E, N, K]."""
    weights = [getattr(experts, name) for name in weight_names(experts)]
    return [each.mT if experts.is_transposed else each for each in weights]


def biases_of(experts: Any) -> list[Tensor | None]:
    names = weight_names(experts)
    return [getattr(experts, f"{name}_bias") if experts.has_bias else None for name in names]


def has_split_gate(experts: Any) -> bool:
    return bool(experts.has_gate and experts.is_concatenated)


def drop_weights(module: nn.Module, names: Sequence[str]) -> None:
    """Leaves tensors that have only a shape, and are no parameters."""
    for name in names:
        weight = getattr(module, name)
        delattr(module, name)
        setattr(module, name, weight.detach().to("meta"))


class _OwnActivation:
    """Keeps a model's own function, without making the emptied module a child."""

    def __init__(self, experts: Any) -> None:
        self.experts = experts

    def __call__(self, inputs: Tensor) -> Tensor:
        experts = self.experts
        out: Tensor = (experts._apply_gate if experts.has_gate else experts.act_fn)(inputs)
        return out


class ModelExperts(QuantizedExperts):
    def __init__(self, experts: Any, first: QuantizedWeight, down: QuantizedWeight) -> None:
        """Takes the biases and the activation of `experts`, and weights of [E, parts, N, K]."""
        from torchext.integrations.hugging_face.expert_layers import activation_options

        names, options = weight_names(experts), activation_options(experts)
        biases = biases_of(experts)
        activation = activation_of(**options) if options else _OwnActivation(experts)
        super().__init__(Projection(first, biases[0]), Projection(down, biases[1]), activation)
        self.weight_names = names
        drop_weights(experts, names)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return super().forward(hidden_states, top_k_index, top_k_weights)


def can_replace(experts: nn.Module) -> bool:
    """Whether its only parameters are the weights and their biases."""
    if not is_experts(experts):
        return False
    names = weight_names(experts)
    known = {*names, *(f"{name}_bias" for name in names)}
    return set(names) <= set(experts.state_dict()) <= known
