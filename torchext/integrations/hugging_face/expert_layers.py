"""The function that a model's expert layers call."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import activations
from transformers.integrations import finegrained_fp8, moe

from torchext.checkpoints.experts import biases_of, weights_of
from torchext.gemm.op import RAGGED_MATMUL
from torchext.moe.api import moe as run_layer
from torchext.moe.routing import Routes, through_experts
from torchext.runtime import device as devices
from torchext.runtime.autocast import working_dtype
from torchext.runtime.checks import HALVES
from torchext.runtime.dynamo_marks import assume_constant_result

_FUNCTIONS = {
    torch.nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.ReLUSquaredActivation: "relu2",
}
_DEFAULT_GATE = moe._default_apply_gate


@assume_constant_result
def _warn(reason: str) -> None:
    warnings.warn(f'experts_implementation="ext" {reason}. Using "grouped_mm".', stacklevel=3)


@assume_constant_result
def _limitation(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in HALVES:
        return f"takes bf16 and fp16, not {dtype}"
    gpu = devices.gpu_of(device)
    return f"cannot run, since {gpu.limitation}" if gpu and gpu.limitation else None


def fp8_experts(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Warns, and runs the experts of an FP8 checkpoint with their own "grouped_mm"."""
    _warn("has no kernel for block-scaled FP8 weights")
    return finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS["grouped_mm"](self, *args, **kwargs)


def activation_options(experts: Any) -> dict[str, Any] | None:
    """Returns the keywords of `torchext.moe` for a module's activation, or None for any other."""
    kind = type(experts)
    if kind.__name__ == "GptOssExperts":
        return {"interleaved": True, "swiglu": (experts.alpha, experts.limit, 1.0)}
    function = _FUNCTIONS.get(type(getattr(experts, "act_fn", None)))
    if function is None or (experts.has_gate and kind._apply_gate is not _DEFAULT_GATE):
        return None
    return {"activation": function, "gated": experts.has_gate}


def experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    dtype = working_dtype(hidden_states.device, self.down_proj.dtype)
    if reason := _limitation(hidden_states.device, dtype):
        _warn(reason)
        return moe.grouped_mm_experts_forward(self, hidden_states, top_k_index, top_k_weights)
    x, first, down = (each.to(dtype) for each in (hidden_states, *weights_of(self)))
    first_bias, down_bias = biases_of(self)
    has_norm, options = getattr(self, "has_post_expert_norm", False), activation_options(self)
    if options is not None and not has_norm:
        options |= {"gate_up_bias": first_bias, "down_bias": down_bias}
        out = run_layer(x, first, down, top_k_index, top_k_weights, **options)
        return out.to(hidden_states.dtype)

    def compute(rows: Tensor, routes: Routes) -> Tensor:
        rows = RAGGED_MATMUL.overload(rows, first.mT, routes.offs, bias=first_bias)
        rows = (self._apply_gate if self.has_gate else self.act_fn)(rows).to(dtype)
        rows = RAGGED_MATMUL.overload(rows, down.mT, routes.offs, bias=down_bias)
        if has_norm:
            ids = routes.for_each_row(top_k_index).clamp(0, len(down) - 1)
            rows = self._apply_post_expert_norm(rows, ids).to(dtype)
        return rows

    out = through_experts(x, top_k_index, top_k_weights, len(down), compute)
    return out.to(hidden_states.dtype)
