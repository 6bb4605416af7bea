"""`QuantizedExperts`: the experts of a mixture-of-experts layer, with weights of any format."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchext.gemm.quantized_linear import WeightHolder
from torchext.moe.api import Function, activation_of, check_expert_shapes
from torchext.moe.op import MOE_FORWARD
from torchext.moe.routing import (
    Activation,
    Routes,
    activate,
    check_routing,
    needs_gradient,
    through_experts,
)
from torchext.quant.formats import MXFP8
from torchext.quant.standard import QuantizedWeight, quantize_weight, rows_in_turn, stack_weights
from torchext.runtime.autocast import in_working_dtype
from torchext.runtime.checks import HALVES, check_choice

_forward = MOE_FORWARD.overload


class Projection(WeightHolder):
    bias: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        """Takes [E, parts, N, K] and [E, parts * N]. The gate and up may be two parts."""
        super().__init__()
        experts, parts, rows, columns = weight.shape
        self.parts, self.shape = parts, (experts, parts * rows, columns)
        if bias is not None and bias.shape != self.shape[:2]:
            shapes = f"{list(bias.shape)}, but must be {list(self.shape[:2])}"
            raise ValueError(f"QuantizedExperts: a bias is {shapes}")
        self.hold(weight)
        self.register_buffer("bias", None if bias is None else bias.detach())

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the [E, N, K] weights that it stores."""
        return self.quantized_weight().dequantize().flatten(1, 2).to(dtype)

    def bias_in_turn(self) -> Tensor | None:
        return None if self.bias is None else rows_in_turn(self.bias.unflatten(1, (self.parts, -1)))

    def forward(self, rows: Tensor, offs: Tensor, swiglu: Sequence[float] | None = None) -> Tensor:
        """Gives a column of each part in turn."""
        return self.multiply(rows, offs, self.bias_in_turn(), swiglu)


def quantize_stack(
    weights: Tensor, format: str, parts: int, group_size: int | None
) -> QuantizedWeight:
    """Turns [E, parts * N, K] into [E, parts, N, K], one expert at a time to bound the memory."""
    each_expert = [
        quantize_weight(w.unflatten(0, (parts, -1)), format, group_size) for w in weights
    ]
    return stack_weights("QuantizedExperts", each_expert)


class QuantizedExperts(nn.Module):
    """An MoE layer's experts, with frozen weights. x and the router's weights have gradients."""

    def __init__(
        self, gate_up: Projection, down: Projection, activation: Activation | Function
    ) -> None:
        """A function gets all of the first projection's columns."""
        super().__init__()
        self.gate_up, self.down, self.activation = gate_up, down, activation
        self.num_experts = down.shape[0]

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        format: str = "fp8_block",
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: str | Function = "silu",
        gated: bool = True,
        interleaved: bool = False,
        swiglu: Sequence[float] | None = None,
        group_size: int | None = None,
    ) -> "QuantizedExperts":
        """Quantises the weights that `torchext.moe` takes, with its options.

        Args:
            gate_up: [E, 2 * I, H]. Unless they are interleaved, the gate and up share no scale.
            down: [E, H, I].
            format, group_size: As in `QuantizedLinear.from_float`.
        """
        check_expert_shapes("QuantizedExperts", gate_up.shape, down.shape, gated)
        function = activation_of(activation, gated, interleaved, swiglu)
        parts = 2 if gated and not interleaved else 1
        return cls(
            Projection(quantize_stack(gate_up, format, parts, group_size), gate_up_bias),
            Projection(quantize_stack(down, format, 1, group_size), down_bias),
            function,
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """Returns the gate_up and down that it stores."""
        return self.gate_up.dequantize(dtype), self.down.dequantize(dtype)

    def _activation_in_turn(self) -> Activation | Function:
        """Returns the activation for the columns as the first GEMM gives them."""
        function = self.activation
        if self.gate_up.parts == 1:
            return function
        if isinstance(function, Activation):
            return Activation(function.function, "interleaved", function.constants)
        return lambda inputs: function(inputs.unflatten(1, (-1, 2)).mT.flatten(1))

    def _compute(self, rows: Tensor, routes: Routes) -> Tensor:
        function = self._activation_in_turn()
        if not isinstance(function, Activation):
            inner = function(self.gate_up(rows, routes.offs)).to(rows.dtype)
        elif function.swiglu:
            inner = self.gate_up(rows, routes.offs, function.swiglu)
        else:
            inner = activate(self.gate_up(rows, routes.offs), function)
        return self.down(inner, routes.offs)

    def _run(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        function, biases = self._activation_in_turn(), (self.gate_up.bias, self.down.bias)
        has_whole_blocks = all(size % MXFP8.block_size == 0 for size in self.down.shape[1:])
        is_one_op = has_whole_blocks and not needs_gradient(x, expert_weights, *biases)
        if not (is_one_op and isinstance(function, Activation)):
            return through_experts(x, expert_ids, expert_weights, self.num_experts, self._compute)
        gate_up, down = self.gate_up.gemm_operands(), self.down.gemm_operands()
        return _forward(
            x,
            expert_ids,
            expert_weights,
            gate_up.data,
            down.data,
            *function,
            gate_up_bias=self.gate_up.bias_in_turn(),
            gate_up_format=gate_up.format,
            gate_up_scale=gate_up.scale,
            gate_up_row_scale=gate_up.row_scale,
            gate_up_quantizes_x=self.gate_up.quantize_activations,
            down_bias=self.down.bias,
            down_format=down.format,
            down_scale=down.scale,
            down_row_scale=down.row_scale,
            down_quantizes_x=self.down.quantize_activations,
        )[0]

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """Returns [T, H], of x's type: for each token, the weighted sum of its experts' results.

        Args:
            x: [T, H], in bf16 or fp16, or in any type under autocast.
            expert_ids: [T, top_k], int32 or int64. An id that names no expert adds nothing.
            expert_weights: [T, top_k], of a floating-point type.
        """
        check_routing("QuantizedExperts", x, expert_ids, expert_weights)
        tokens = in_working_dtype(x)
        check_choice("QuantizedExperts", "x", tokens.dtype, HALVES)
        return self._run(tokens, expert_ids, expert_weights).to(x.dtype)

    def extra_repr(self) -> str:
        return f"format={self.down.format!r}, gate_up={list(self.gate_up.shape)}"
