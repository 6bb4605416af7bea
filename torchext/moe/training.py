"""A whole expert layer as one node of autograd, which saves only x, the routing and one result."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchext.gemm.gradients import bias_gradient, has_x_first, weight_gradient
from torchext.gemm.op import MX_QUANTIZED_PRODUCT, RAGGED_MATMUL, RAGGED_OUTER
from torchext.moe import op
from torchext.moe.routing import Activation, Routes

_m_grouped, _k_grouped = RAGGED_MATMUL.overload, RAGGED_OUTER.overload
_quantized_gemm, _gathered_gemm = MX_QUANTIZED_PRODUCT.overload, op.MOE_GATHERED_PRODUCT.overload
_dispatch, _combine = op.MOE_DISPATCH.overload, op.MOE_COMBINE.overload
_activate, _activate_backward = op.MOE_ACTIVATE.overload, op.MOE_ACTIVATE_BACKWARD.overload
_forward = op.MOE_FORWARD.overload
_activated_gemm_backward = op.MOE_ACTIVATED_MATMUL_BACKWARD.overload


class Gemms(NamedTuple):
    """The grouped GEMMs of one routing: in 16 bits or, with `fast`, in MXFP8.

    With `fast`, an operand that `takes_tokens` is gathered as it is quantised.
    """

    routes: Routes
    fast: bool

    def _quantized(self, a: Tensor, b: Tensor, offs: Tensor, gathers: str | None) -> Tensor:
        if gathers:
            return _gathered_gemm(a, b, offs, self.routes.choice_of, gathers)
        return _quantized_gemm(a, b, offs, True)

    def project(
        self, rows: Tensor, w: Tensor, bias: Tensor | None = None, takes_tokens: bool = False
    ) -> Tensor:
        offs = self.routes.offs
        if not self.fast:
            return _m_grouped(rows, w, offs, bias=bias)
        results = self._quantized(rows, w, offs, gathers="a" if takes_tokens else None)
        if bias is None:
            return results
        return (results + bias_of_rows(bias, offs, len(results))).to(rows.dtype)

    def project_and_differentiate(
        self, d_rows: Tensor, w: Tensor, inputs: Tensor, activation: Activation, weights: Tensor
    ) -> Sequence[Tensor]:
        """Returns what `moe_activate_backward` does. With `fast`, it takes tokens."""
        offs, routing = self.routes.offs, (weights, self.routes.choice_of)
        if not self.fast:
            return _activated_gemm_backward(d_rows, w, offs, inputs, *activation, *routing)
        d_results = self.project(d_rows, w, takes_tokens=True)
        return _activate_backward(inputs, *activation, d_results, *routing)

    def weight_gradient(self, w: Tensor, rows: Tensor, other: Tensor) -> Tensor:
        """Takes [E, H, N], and operands of H and N columns. With `fast`, the first is tokens."""
        gathers = "a" if has_x_first(w) else "b"
        gemm = functools.partial(self._quantized, gathers=gathers) if self.fast else _k_grouped
        return weight_gradient(w, rows, other, self.routes.offs, gemm)


def bias_of_rows(bias: Tensor, offs: Tensor, rows: int) -> Tensor:
    """The rows that have no expert get zeros."""
    experts = torch.bucketize(torch.arange(rows, device=offs.device), offs, right=True)
    return torch.nn.functional.pad(bias, (0, 0, 0, 1))[experts]


class ExpertLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        expert_weights: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        expert_ids: Tensor,
        activation: Activation,
        fast: bool,
    ) -> Tensor:
        if fast:
            _, *routes = _dispatch(x, expert_ids, len(down), gathers=False)
            gemms = Gemms(Routes(*routes), fast)
            pre_activation = gemms.project(x, gate_up.mT, gate_up_bias, takes_tokens=True)
            results = gemms.project(_activate(pre_activation, *activation), down.mT, down_bias)
            out = _combine(results, gemms.routes.row_of, expert_weights)
        else:
            out, pre_activation, *routes = _forward(
                x,
                expert_ids,
                expert_weights,
                gate_up,
                down,
                *activation,
                gate_up_bias=gate_up_bias,
                down_bias=down_bias,
                keeps_inputs=True,
            )
        ctx.save_for_backward(x, gate_up, down, expert_weights, down_bias, pre_activation, *routes)
        ctx.activation, ctx.fast = activation.for_backward(), fast
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Any:
        x, gate_up, down, weights, down_bias, pre_activation, *saved = ctx.saved_tensors
        routes = Routes(*saved)
        gemms = Gemms(routes, ctx.fast)
        wants_x, wants_gate_up, wants_down, wants_weights, *wants_biases = ctx.needs_input_grad[:6]
        d_x = d_gate_up = d_down = d_gate_up_bias = d_down_bias = None
        # The router's weight is applied after this GEMM, whose result also gives its gradient.
        d_rows = d_out if ctx.fast else routes.gather(d_out)
        d_pre_activation, weighted, d_weights = gemms.project_and_differentiate(
            d_rows, down, pre_activation, ctx.activation, weights
        )
        if wants_down:
            d_down = gemms.weight_gradient(down, d_rows, weighted)
        if ctx.fast and down_bias is not None:
            d_rows = routes.gather(d_out)
        if wants_biases[1]:
            d_down_bias = bias_gradient(d_rows, routes.offs, routes.for_each_row(weights))
        if wants_weights and down_bias is not None:
            column = down_bias.to(x.dtype)[..., None]
            dots = _m_grouped(d_rows, column, routes.offs, out_dtype=torch.float32)[:, 0]
            d_weights = d_weights + dots[routes.row_of].where(routes.row_of >= 0, 0)
        del d_rows, weighted
        if wants_x:
            d_x = _combine(gemms.project(d_pre_activation, gate_up), routes.row_of)
        if wants_gate_up:
            rows = x if ctx.fast else routes.gather(x)
            d_gate_up = gemms.weight_gradient(gate_up.mT, rows, d_pre_activation).mT
        if wants_biases[0]:
            d_gate_up_bias = bias_gradient(d_pre_activation, routes.offs)
        d_router = d_weights.to(weights.dtype) if wants_weights else None
        return d_x, d_gate_up, d_down, d_router, d_gate_up_bias, d_down_bias, None, None, None
