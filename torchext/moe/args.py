"""The records of an expert layer's ops. Each `*_results` checks a call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch

from torchext.gemm.grouped_args import (
    QuantizedGemmArgs,
    RaggedMatmulArgs,
    check_swiglu,
    quantized_gemm_results,
    ragged_matmul_results,
    transposed,
)
from torchext.runtime.args import OpArgs, SymInt, T, TensorArg
from torchext.runtime.checks import HALVES, check_choice, check_devices, check_rank, check_sizes
from torchext.runtime.tensor_meta import TensorMeta, contiguous

# alpha, limit and up_offset, in min(gate, limit) * sigmoid(alpha * that) * (clamp(up) + up_offset).
SILU = (1.0, math.inf, 0.0)
GPT_OSS = (1.702, 7.0, 1.0)
FUNCTIONS = {"silu": "Silu", "gelu": "Gelu", "gelu_tanh": "GeluTanh", "relu2": "Relu2"}
LAYOUTS = ("split", "interleaved", "ungated")
ID_TYPES = (torch.int32, torch.int64)
WEIGHT_TYPES = (*HALVES, torch.float32, torch.float64)


@dataclass(eq=False)
class DispatchArgs(OpArgs[T]):
    """Sorts the choices by expert, and gathers a token for each."""

    x: Annotated[T, TensorArg("..")]
    expert_ids: Annotated[T, TensorArg("..")]
    experts: SymInt
    gathers: bool = True  # or else there are no rows


@dataclass(eq=False)
class GatherArgs(OpArgs[T]):
    """Gathers the tokens for choices that are sorted already."""

    x: Annotated[T, TensorArg("..")]
    choice_of: Annotated[T, TensorArg(".")]
    top_k: SymInt


@dataclass(eq=False)
class CombineArgs(OpArgs[T]):
    """Sums each token's rows."""

    rows: Annotated[T, TensorArg("..")]
    row_of: Annotated[T, TensorArg("..")]
    weights: Annotated[T | None, TensorArg("..")] = None


@dataclass(eq=False)
class ActivateArgs(OpArgs[T]):
    inputs: Annotated[T, TensorArg("..")]
    function: str
    layout: str
    constants: Sequence[float]  # as in SILU

    @property
    def width(self) -> int:
        return self.inputs.shape[1] // (1 if self.layout == "ungated" else 2)


@dataclass(eq=False)
class ActivateBackwardArgs(ActivateArgs[T]):
    d_results: Annotated[T, TensorArg("..")]  # as it would be with weights of 1
    weights: Annotated[T, TensorArg("..")]
    choice_of: Annotated[T, TensorArg(".")]


@dataclass(eq=False)
class ForwardArgs(OpArgs[T]):
    """A whole layer. Each projection is a `ragged_matmul`, whose w is the transpose of this one."""

    x: Annotated[T, TensorArg("..")]
    expert_ids: Annotated[T, TensorArg("..")]
    expert_weights: Annotated[T, TensorArg("..")]
    gate_up: Annotated[T, TensorArg("...")]
    down: Annotated[T, TensorArg("...")]
    function: str
    layout: str
    constants: Sequence[float]
    gate_up_bias: Annotated[T | None, TensorArg("..")] = None
    down_bias: Annotated[T | None, TensorArg("..")] = None
    keeps_inputs: bool = False  # of the activation, for a backward
    fast: bool = False  # beside MX weights, quantises each GEMM's rows for its fast route
    gate_up_format: str = ""
    gate_up_scale: Annotated[T | None, TensorArg("")] = None
    gate_up_row_scale: Annotated[T | None, TensorArg("..")] = None
    gate_up_quantizes_x: bool = False
    down_format: str = ""
    down_scale: Annotated[T | None, TensorArg("")] = None
    down_row_scale: Annotated[T | None, TensorArg("..")] = None
    down_quantizes_x: bool = False

    @property
    def has_swiglu_epilogue(self) -> bool:
        """Whether that of `ragged_matmul` will do."""
        return (self.function, self.layout) == ("silu", "interleaved") and not self.keeps_inputs

    def dispatch(self) -> DispatchArgs[T]:
        return DispatchArgs(self.x, self.expert_ids, experts=self.down.shape[0])

    def first_gemm(self, rows: T, offs: T, applies_swiglu: bool = False) -> RaggedMatmulArgs[T]:
        return RaggedMatmulArgs(
            x=rows,
            w=transposed(self.gate_up),
            offs=offs,
            w_scale=self.gate_up_scale,
            bias=self.gate_up_bias,
            swiglu=self.constants if applies_swiglu else None,
            format=self.gate_up_format,
            row_scale=self.gate_up_row_scale,
            quantize_x=self.gate_up_quantizes_x,
        )

    def activation(self, inputs: T) -> ActivateArgs[T]:
        return ActivateArgs(inputs, self.function, self.layout, self.constants)

    def second_gemm(self, inner: T, offs: T) -> RaggedMatmulArgs[T]:
        return RaggedMatmulArgs(
            x=inner,
            w=transposed(self.down),
            offs=offs,
            w_scale=self.down_scale,
            bias=self.down_bias,
            format=self.down_format,
            row_scale=self.down_row_scale,
            quantize_x=self.down_quantizes_x,
        )


@dataclass(eq=False)
class ActivatedMatmulBackwardArgs(OpArgs[T]):
    """`moe_activate_backward`, whose d_results are a `ragged_matmul` of 16-bit operands."""

    x: Annotated[T, TensorArg("..")]
    w: Annotated[T, TensorArg("...")]
    offs: Annotated[T, TensorArg(".")]
    inputs: Annotated[T, TensorArg("..")]
    function: str
    layout: str
    constants: Sequence[float]
    weights: Annotated[T, TensorArg("..")]
    choice_of: Annotated[T, TensorArg(".")]

    def gemm(self) -> RaggedMatmulArgs[T]:
        return RaggedMatmulArgs(self.x, self.w, self.offs)

    def activation(self, d_results: T) -> ActivateBackwardArgs[T]:
        return ActivateBackwardArgs(
            inputs=self.inputs,
            function=self.function,
            layout=self.layout,
            constants=self.constants,
            d_results=d_results,
            weights=self.weights,
            choice_of=self.choice_of,
        )


@dataclass(eq=False)
class GatheredProductArgs(OpArgs[T]):
    """`mx_quantized_product(fast=True)`, with tokens in place of one operand's rows of a layer."""

    a: Annotated[T, TensorArg("..")]
    b: Annotated[T, TensorArg("")]
    offs: Annotated[T, TensorArg(".")]
    choice_of: Annotated[T, TensorArg(".")]
    gathers: str  # "a" or "b"

    @property
    def _is_transposed(self) -> bool:
        return self.gathers == "a" and self.b.ndim == 2

    def gather(self) -> GatherArgs[T]:
        tokens = transposed(self.a) if self._is_transposed else getattr(self, self.gathers)
        top_k = self.choice_of.shape[0] // tokens.shape[0] if tokens.shape[0] else 0
        return GatherArgs(tokens, self.choice_of, top_k)

    def product(self, rows: T) -> QuantizedGemmArgs[T]:
        operand = {self.gathers: transposed(rows) if self._is_transposed else rows}
        return QuantizedGemmArgs(self.a, self.b, self.offs, fast=True).replace(**operand)


def _check_rows(op: str, args: OpArgs[TensorMeta], name: str) -> TensorMeta:
    rows = getattr(args, name)
    check_rank(op, name, rows, "rows, columns")
    check_choice(op, name, rows.dtype, HALVES)
    check_devices(op, args.tensors())
    return rows


def _check_shape(
    op: str, name: str, tensor: TensorMeta, shape: Sequence[int], dtypes: Sequence[torch.dtype]
) -> None:
    check_choice(op, name, tensor.dtype, dtypes)
    if tensor.ndim != len(shape) or tensor.shape != tuple(shape):
        raise ValueError(
            f"ext::{op}: {name} has shape {list(tensor.shape)}, but must be {[*shape]}"
        )


def dispatch_results(args: DispatchArgs[TensorMeta]) -> list[TensorMeta]:
    """Describes the rows, offs, row_of and choice_of."""
    op, ids = "moe_dispatch", args.expert_ids
    x = _check_rows(op, args, "x")
    check_rank(op, "expert_ids", ids, "T, top_k")
    _check_shape(op, "expert_ids", ids, (x.shape[0], ids.shape[1]), ID_TYPES)
    count = math.prod(ids.shape)
    check_sizes(op, {"T times top_k": count})
    if args.experts < 1:
        raise ValueError(f"ext::{op}: there must be an expert, but there are {args.experts}")
    routes = (contiguous(s, torch.int32, x.device) for s in ([args.experts], ids.shape, [count]))
    return [contiguous((count if args.gathers else 0, x.shape[1]), x.dtype, x.device), *routes]


def gather_results(args: GatherArgs[TensorMeta]) -> list[TensorMeta]:
    x = _check_rows("moe_gather", args, "x")
    count = x.shape[0] * args.top_k
    _check_shape("moe_gather", "choice_of", args.choice_of, [count], [torch.int32])
    return [contiguous((count, x.shape[1]), x.dtype, x.device)]


def combine_results(args: CombineArgs[TensorMeta]) -> list[TensorMeta]:
    op, row_of = "moe_combine", args.row_of
    rows = _check_rows(op, args, "rows")
    check_rank(op, "row_of", row_of, "T, top_k")
    check_choice(op, "row_of", row_of.dtype, [torch.int32])
    _check_shape(op, "rows", rows, (math.prod(row_of.shape), rows.shape[1]), HALVES)
    if args.weights:
        _check_shape(op, "weights", args.weights, row_of.shape, WEIGHT_TYPES)
    return [contiguous((row_of.shape[0], rows.shape[1]), rows.dtype, rows.device)]


def activate_results(args: ActivateArgs[TensorMeta]) -> list[TensorMeta]:
    op = "moe_activate"
    inputs = _check_rows(op, args, "inputs")
    check_choice(op, "function", args.function, FUNCTIONS)
    check_choice(op, "layout", args.layout, LAYOUTS)
    check_swiglu(op, args.constants)
    if args.layout != "ungated" and inputs.shape[1] % 2:
        raise ValueError(f"ext::{op}: a gate needs even columns, but there are {inputs.shape[1]}")
    return [contiguous((inputs.shape[0], args.width), inputs.dtype, inputs.device)]


def activate_backward_results(args: ActivateBackwardArgs[TensorMeta]) -> list[TensorMeta]:
    """Describes the inputs' gradient, the weighted results, and the weights' gradient."""
    op, inputs, weights = "moe_activate_backward", args.inputs, args.weights
    (results,) = activate_results(args)
    _check_shape(op, "d_results", args.d_results, results.shape, [results.dtype])
    check_rank(op, "weights", weights, "T, top_k")
    check_choice(op, "weights", weights.dtype, WEIGHT_TYPES)
    for count in (inputs.shape[0], math.prod(weights.shape)):
        _check_shape(op, "choice_of", args.choice_of, [count], [torch.int32])
    d_inputs = contiguous(inputs.shape, inputs.dtype, inputs.device)
    return [d_inputs, results, contiguous(weights.shape, torch.float32, inputs.device)]


def forward_results(args: ForwardArgs[TensorMeta]) -> list[TensorMeta]:
    """Describes the result, the activation's inputs (without rows unless kept), and the routes."""
    check_rank("moe_forward", "gate_up", args.gate_up, "E, N, H")
    check_rank("moe_forward", "down", args.down, "E, H, I")
    rows, offs, row_of, choice_of = dispatch_results(args.dispatch())
    (inputs,) = ragged_matmul_results(args.first_gemm(rows, offs))
    (inner,) = activate_results(args.activation(inputs))
    (results,) = ragged_matmul_results(args.second_gemm(inner, offs))
    _check_shape("moe_forward", "the second GEMM's result", results, rows.shape, HALVES)
    (out,) = combine_results(CombineArgs(results, row_of, args.expert_weights))
    kept = inputs.shape[0] if args.keeps_inputs else 0, inputs.shape[1]
    return [out, contiguous(kept, inputs.dtype, inputs.device), offs, row_of, choice_of]


def gathered_product_results(args: GatheredProductArgs[TensorMeta]) -> list[TensorMeta]:
    check_choice("moe_gathered_product", "gathers", args.gathers, ["a", "b"])
    return quantized_gemm_results(args.product(*gather_results(args.gather())))


def activated_matmul_backward_results(
    args: ActivatedMatmulBackwardArgs[TensorMeta],
) -> list[TensorMeta]:
    return activate_backward_results(args.activation(*ragged_matmul_results(args.gemm())))
