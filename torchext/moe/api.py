"""`torchext.moe`."""

from collections.abc import Callable, Sequence

from torch import Tensor

from torchext.gemm.api import mx_grouped_mm
from torchext.gemm.op import RAGGED_MATMUL
from torchext.moe import parallel
from torchext.moe.args import FUNCTIONS, SILU
from torchext.moe.op import MOE_FORWARD
from torchext.moe.routing import (
    Activation,
    Routes,
    activate,
    check_routing,
    needs_gradient,
    through_experts,
)
from torchext.moe.training import ExpertLayer, bias_of_rows
from torchext.quant.formats import MXFP8
from torchext.runtime.autocast import in_working_dtype
from torchext.runtime.checks import HALVES, check_choice

_gemm, _forward = RAGGED_MATMUL.overload, MOE_FORWARD.overload
Function = Callable[[Tensor], Tensor]


def activation_of(
    activation: str | Function = "silu",
    gated: bool = True,
    interleaved: bool = False,
    swiglu: Sequence[float] | None = None,
) -> Activation | Function:
    """Reads those arguments of `moe`."""
    if swiglu is not None and (activation != "silu" or not gated):
        raise ValueError(f'moe: swiglu is for a gated "silu", but the activation is {activation!r}')
    layout = "ungated" if not gated else "interleaved" if interleaved else "split"
    if isinstance(activation, str):
        check_choice("moe", "activation", activation, FUNCTIONS)
        return Activation(activation, layout, SILU if swiglu is None else tuple(swiglu))

    def with_gate(inputs: Tensor) -> Tensor:
        gate, up = (inputs[:, ::2], inputs[:, 1::2]) if interleaved else inputs.chunk(2, 1)
        return activation(gate) * up

    return with_gate if gated else activation


def check_expert_shapes(
    name: str, gate_up: Sequence[int], down: Sequence[int], gated: bool, hidden: int | None = None
) -> None:
    parts, inner = (2, "2 * I") if gated else (1, "I")
    fits = len(down) == 3 and tuple(gate_up) == (down[0], parts * down[2], down[1])
    if not fits or (hidden is not None and hidden != down[1]):
        of_x = "" if hidden is None else f", with the H of x, {hidden}"
        raise ValueError(
            f"{name}: gate_up is {list(gate_up)} and down is {list(down)}, but they must be "
            f"[E, {inner}, H] and [E, H, I]{of_x}"
        )


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | Function = "silu",
    gated: bool = True,
    interleaved: bool = False,
    swiglu: Sequence[float] | None = None,
    fast: bool = False,
) -> Tensor:
    """Runs a mixture-of-experts layer: each token gets the weighted sum of its experts' results.

    Nothing is read on the host, and results and gradients repeat bit for bit (docs/experts.md).

    Args:
        x: [T, H], in bf16 or fp16. Autocast applies to it and to the weights.
        gate_up: [E, 2 * I, H], of x's type, with the gate's rows first. Or a transposed view.
        down: [E, H, I], likewise.
        expert_ids: [T, top_k], int32 or int64. Ids may repeat, and one that names no expert adds
            nothing.
        expert_weights: [T, top_k], of a floating-point type.
        gate_up_bias, down_bias: [E, 2 * I] and [E, H].
        activation: "silu", "gelu", "gelu_tanh" or "relu2"; or any function, which is not fused.
        gated: If false, gate_up is [E, I, H], and the activation is all that follows it.
        interleaved: Whether gate_up's rows run gate, up, gate, up.
        swiglu: alpha, limit and up_offset, for g * sigmoid(alpha * g) * (u + up_offset), where g is
            min(gate, limit) and u is up clamped to the limit. gpt-oss has (1.702, 7, 1).
        fast: Whether every GEMM runs as in `mx_grouped_mm(..., fast=True)`.

    Returns:
        [T, H], of x's type.
    """
    check_routing("moe", x, expert_ids, expert_weights)
    check_expert_shapes("moe", gate_up.shape, down.shape, gated, hidden=x.shape[1])
    for name, bias, weights in (("gate_up", gate_up_bias, gate_up), ("down", down_bias, down)):
        if bias is not None and bias.shape != weights.shape[:2]:
            shapes = f"{list(bias.shape)}, but must be {list(weights.shape[:2])}"
            raise ValueError(f"moe: {name}_bias is {shapes}")
    x, gate_up, down = (in_working_dtype(each) for each in (x, gate_up, down))
    check_choice("moe", "x", x.dtype, HALVES)
    check_choice("moe", "gate_up, to go with x,", gate_up.dtype, [x.dtype])
    check_choice("moe", "down, to go with x,", down.dtype, [x.dtype])
    if fast and (down.shape[1] % MXFP8.block_size or down.shape[2] % MXFP8.block_size):
        sizes = list(down.shape[1:])
        raise ValueError(
            f"moe: fast=True needs H and I, {sizes}, to be multiples of {MXFP8.block_size}"
        )
    function = activation_of(activation, gated, interleaved, swiglu)
    operands = parallel.Operands(
        x, expert_ids, expert_weights, gate_up, down, gate_up_bias, down_bias
    )
    return parallel.on_local_experts(operands, lambda local: run_layer(local, function, fast))


def run_layer(operands: parallel.Operands, function: Activation | Function, fast: bool) -> Tensor:
    x, expert_ids, expert_weights, gate_up, down, gate_up_bias, down_bias = operands
    if isinstance(function, Activation) and needs_gradient(*operands):
        learned = x, gate_up, down, expert_weights, gate_up_bias, down_bias
        return ExpertLayer.apply(*learned, expert_ids, function, fast)
    if isinstance(function, Activation) and not fast:
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return _forward(x, expert_ids, expert_weights, gate_up, down, *function, **biases)[0]

    def project(rows: Tensor, w: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
        if not fast:
            return _gemm(rows, w.mT, offs, bias=bias)
        results = mx_grouped_mm(rows, w.mT, offs, fast=True)
        return (
            results if bias is None else (results + bias_of_rows(bias, offs, len(rows))).to(x.dtype)
        )

    def compute(rows: Tensor, routes: Routes) -> Tensor:
        inputs = project(rows, gate_up, routes.offs, gate_up_bias)
        if isinstance(function, Activation):
            inner = activate(inputs, function)
        else:
            inner = function(inputs).to(x.dtype)
        return project(inner, down, routes.offs, down_bias)

    return through_experts(x, expert_ids, expert_weights, len(down), compute)
