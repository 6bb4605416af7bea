"""The function that a model's expert layers call."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import finegrained_fp8, moe

from torchext.gemm.op import RAGGED_MATMUL
from torchext.moe import routing
from torchext.runtime import device as devices
from torchext.runtime.checks import HALVES
from torchext.runtime.dynamo_marks import assume_constant_result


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


def experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    device, dtype = hidden_states.device.type, self.down_proj.dtype
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
    if reason := _limitation(hidden_states.device, dtype):
        _warn(reason)
        return moe.grouped_mm_experts_forward(self, hidden_states, top_k_index, top_k_weights)
    routes = routing.route(top_k_index, self.down_proj.shape[0])

    def project(x: Tensor, name: str) -> Tensor:
        weights = getattr(self, name).to(dtype)
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        weights = weights if self.is_transposed else weights.mT
        return RAGGED_MATMUL.overload(x.to(dtype), weights, routes.offs, bias=bias)

    x = routes.spread(hidden_states)
    if self.has_gate:
        x = project(self._apply_gate(project(x, "gate_up_proj")), "down_proj")
    else:
        x = project(self.act_fn(project(x, "up_proj")), "down_proj")
    if getattr(self, "has_post_expert_norm", False):
        x = self._apply_post_expert_norm(x, routes.ids.clamp(max=self.down_proj.shape[0] - 1))
    return routes.combine(x, top_k_weights).to(hidden_states.dtype)
