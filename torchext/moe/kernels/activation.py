"""The experts' activation, and its backward."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from torchext.moe.args import FUNCTIONS, GPT_OSS, SILU, ActivateArgs, ActivateBackwardArgs
from torchext.moe.kernels.rows import (
    a_thread_a_vector,
    a_warp_a_row,
    by_choice,
    rows_config,
    vector_rows,
    vector_size,
)
from torchext.runtime.kernel import CPP_TYPES, ROUNDED, Config, Example, Grid, Kernel
from torchext.runtime.params import Struct
from torchext.runtime.tensor_meta import TensorMeta


def function_config(args: ActivateArgs[TensorMeta]) -> Config:
    return {
        "Function": FUNCTIONS[args.function],
        "kGated": args.layout != "ungated",
        "kInterleaved": args.layout == "interleaved",
        "kClamps": args.constants[1] < math.inf,
    }


def _constants(args: ActivateArgs[TensorMeta]) -> Struct:
    return dict(zip(("alpha", "limit", "up_offset"), map(float, args.constants), strict=True))


@dataclass
class Activate(Kernel):
    name = "ext_moe_activate"
    summary = "The experts' activation, where no GEMM's epilogue has it"
    header, struct = "moe/activation.cuh", "moe::Activate"

    args: ActivateArgs[TensorMeta]
    results: TensorMeta

    def __post_init__(self) -> None:
        self.vectors = self.args.width // vector_size([self.args.inputs, self.results])

    def config(self) -> Config:
        return rows_config(self.args.inputs, self.results) | function_config(self.args)

    def params(self) -> Struct:
        return {
            "inputs": vector_rows(self.args.inputs),
            "results": vector_rows(self.results),
            "constants": _constants(self.args),
            "vectors": self.vectors,
        }

    def grid(self) -> Grid:
        return a_thread_a_vector(self.results.shape[0], self.vectors)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        args = ActivateArgs(torch.randn(9, 144).bfloat16(), "silu", "split", SILU)
        yield Example("SwiGLU", "moe_activate", args, tolerance=ROUNDED)


@dataclass
class ActivateBackward(Kernel):
    name = "ext_moe_activate_backward"
    summary = "The activation's backward, with the gradient of the router's weights"
    header, struct = "moe/activation.cuh", "moe::ActivateBackward"

    args: ActivateBackwardArgs[TensorMeta]
    results: Sequence[TensorMeta]

    def config(self) -> Config:
        args = self.args
        config = rows_config(args.inputs, args.d_results) | function_config(args)
        return config | {"Weight": CPP_TYPES[args.weights.dtype]}

    def params(self) -> Struct:
        args, (d_inputs, weighted_results, d_weights) = self.args, self.results
        return {
            "inputs": vector_rows(args.inputs),
            "d_results": vector_rows(args.d_results),
            "d_inputs": vector_rows(d_inputs),
            "weighted_results": vector_rows(weighted_results),
            "weights": by_choice(args.weights, top_k=args.weights.shape[1]),
            "choice_of": args.choice_of,
            "d_weights": d_weights,
            "constants": _constants(args),
            "count": args.inputs.shape[0],
            "vectors": args.width // vector_size([args.inputs, args.d_results]),
        }

    def grid(self) -> Grid:
        return a_warp_a_row(self.args.inputs.shape[0])

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        args = ActivateBackwardArgs(
            inputs=torch.randn(27, 144).bfloat16() * 4,
            function="silu",
            layout="interleaved",
            constants=GPT_OSS,
            d_results=torch.randn(27, 72).bfloat16(),
            weights=torch.rand(9, 3),
            choice_of=torch.randperm(27).int(),
        )
        yield Example("gpt-oss", "moe_activate_backward", args, tolerance=ROUNDED)
