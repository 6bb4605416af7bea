"""The steps around an expert layer's GEMMs, each with a gradient of its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchext.moe import op
from torchext.moe.args import ID_TYPES, SILU
from torchext.runtime.checks import check_choice
from torchext.runtime.dynamo_marks import assume_constant_result
from torchext.runtime.ties import share_of_a_tie

_dispatch, _gather = op.MOE_DISPATCH.overload, op.MOE_GATHER.overload
_combine, _activate = op.MOE_COMBINE.overload, op.MOE_ACTIVATE.overload
_activate_backward = op.MOE_ACTIVATE_BACKWARD.overload


class Routes(NamedTuple):
    """A choice is token * top_k + rank, and a row is a choice's place once they are sorted."""

    offs: Tensor  # [E]: the end of each expert's rows
    row_of: Tensor  # [T, top_k]; -1 where an id names no expert
    choice_of: Tensor  # [T * top_k]

    def gather(self, x: Tensor) -> Tensor:
        return _gather(x, self.choice_of, self.row_of.shape[1])

    def for_each_row(self, by_choice: Tensor) -> Tensor:
        return by_choice.flatten()[self.choice_of]


@assume_constant_result
def _clamp_passes_ties() -> bool:
    return share_of_a_tie("clamp", "max", by_number=True) > 0


class Activation(NamedTuple):
    """The arguments of `ext::moe_activate`."""

    function: str = "silu"
    layout: str = "split"
    constants: Sequence[float] = SILU

    @property
    def swiglu(self) -> Sequence[float] | None:
        """The constants for a GEMM's epilogue, if that can apply it."""
        return self.constants if (self.function, self.layout) == ("silu", "interleaved") else None

    def for_backward(self) -> "Activation":
        """The kernels give a value at the limit its gradient. A limit just below denies it that."""
        alpha, limit, up_offset = self.constants
        if limit == math.inf or _clamp_passes_ties():
            return self
        return Activation(self.function, self.layout, (alpha, limit * (1 - 2**-23), up_offset))


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def check_routing(name: str, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
    if (
        x.ndim != 2
        or expert_ids.shape[:-1] != x.shape[:1]
        or expert_weights.shape != expert_ids.shape
    ):
        shapes = [list(each.shape) for each in (x, expert_ids, expert_weights)]
        raise ValueError(
            f"{name}: x, expert_ids and expert_weights are {shapes}, but must be [T, H], "
            "[T, top_k] and [T, top_k]"
        )
    check_choice(name, "expert_ids", expert_ids.dtype, ID_TYPES)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, expert_ids: Tensor, experts: int) -> Any:
        results = _dispatch(x, expert_ids, experts)
        ctx.save_for_backward(results[2])
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor, *unused: Tensor) -> Any:
        return _combine(d_rows, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, *routes: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, *routes)
        return _combine(rows, Routes(*routes).row_of, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Any:
        rows, weights, *saved = ctx.saved_tensors
        routes = Routes(*saved)
        d_rows, has_expert = routes.gather(d_out), routes.row_of >= 0
        d_weights = (d_rows.float() * rows).sum(1)[routes.row_of].where(has_expert, 0)
        d_rows = d_rows * routes.for_each_row(weights.where(has_expert, 0))[:, None].float()
        return d_rows.to(rows.dtype), d_weights.to(weights.dtype), None, None, None


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.activation = activation.for_backward()
        return _activate(inputs, *activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_results: Tensor) -> Any:
        (inputs,) = ctx.saved_tensors
        ones = inputs.new_ones(len(inputs), 1)
        in_order = torch.arange(len(inputs), dtype=torch.int32, device=inputs.device)
        return _activate_backward(inputs, *ctx.activation, d_results, ones, in_order)[0], None


def activate(inputs: Tensor, activation: Activation) -> Tensor:
    if needs_gradient(inputs):
        return _Activate.apply(inputs, activation)
    return _activate(inputs, *activation)


def through_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    experts: int,
    compute: Callable[[Tensor, Routes], Tensor],
) -> Tensor:
    """Runs `compute` on the tokens in the experts' order, and gives each token its weighted sum."""
    dispatch = _Dispatch.apply if needs_gradient(x) else _dispatch
    rows, *sorted_choices = dispatch(x, expert_ids, experts)
    results = compute(rows, routes := Routes(*sorted_choices))
    if needs_gradient(results, expert_weights):
        return _Combine.apply(results, expert_weights, *routes)
    return _combine(results, routes.row_of, expert_weights)
