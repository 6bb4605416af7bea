"""Blackwell's GEMMs that have the activation, or its backward, as their epilogue."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.gemm.examples import ROUNDED, ragged_example, sizes_for_pairs
from torchext.gemm.grouped_args import RaggedMatmulArgs
from torchext.gemm.kernels.grouped_sm100 import GroupedGemmSm100
from torchext.moe.args import (
    GPT_OSS,
    SILU,
    ActivateArgs,
    ActivateBackwardArgs,
    ActivatedMatmulArgs,
    ActivatedMatmulBackwardArgs,
)
from torchext.moe.kernels.activation import function_config
from torchext.moe.kernels.rows import a_thread_a_vector, by_choice
from torchext.runtime.device import BLACKWELL
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import Struct
from torchext.runtime.tensor_meta import TensorMeta

_HEADER = "sm100/expert_gemms.cuh"
TERM_COLUMNS = 32  # that a warp sums into one term of a weight's gradient
_TWO_ROUNDINGS = 3 * ROUNDED  # the references round the sums, before the activation doubles that


def _gemm_example(sms: int) -> RaggedMatmulArgs[torch.Tensor]:
    gemm = ragged_example("", sizes_for_pairs(sms)).args
    assert isinstance(gemm, RaggedMatmulArgs)
    return gemm.replace(x=gemm.x / 8)


def _backward_example(sms: int) -> Example:
    gemm = _gemm_example(sms)
    rows, columns = len(gemm.x), gemm.w.shape[2]
    args = ActivatedMatmulBackwardArgs(
        x=gemm.x,
        w=gemm.w.contiguous(),
        offs=gemm.offs,
        inputs=torch.randn(rows, 2 * columns).bfloat16(),
        function="silu",
        layout="split",
        constants=SILU,
        weights=torch.rand(1, rows),
        choice_of=torch.randperm(rows).int(),
    )
    return Example("SwiGLU's backward", "moe_activated_matmul_backward", args, _TWO_ROUNDINGS)


@dataclass
class ActivatedGemmSm100(GroupedGemmSm100):
    name = "ext_moe_activated_gemm_sm100"
    summary = "An expert layer's first GEMM, with any named activation"
    header, struct = _HEADER, "sm100::ActivatedGemm"

    activation: ActivateArgs[TensorMeta]
    keeps_inputs: bool

    def config(self) -> Config:
        own: Config = {"kVector": 1, "kKeepsInputs": self.keeps_inputs}
        return super().config() | function_config(self.activation) | own

    def epilogue_params(self) -> Struct:
        return {"inputs": self.activation.inputs if self.keeps_inputs else None}

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        gemm = _gemm_example(sms)
        split = ActivatedMatmulArgs(
            gemm.x, gemm.w, gemm.offs, None, "silu", "split", SILU, keeps_inputs=False
        )
        bias = torch.randn(gemm.w.shape[0], gemm.w.shape[2])
        training = split.replace(keeps_inputs=True)
        gpt_oss = training.replace(
            w=gemm.w.contiguous(), bias=bias, layout="interleaved", constants=GPT_OSS
        )
        yield Example("SwiGLU", "moe_activated_matmul", split, _TWO_ROUNDINGS)
        yield Example("SwiGLU in training", "moe_activated_matmul", training, _TWO_ROUNDINGS)
        yield Example("gpt-oss", "moe_activated_matmul", gpt_oss, _TWO_ROUNDINGS)


@dataclass
class ActivatedGemmBackwardSm100(GroupedGemmSm100):
    name = "ext_moe_activated_gemm_backward_sm100"
    summary = "The first GEMM of an expert layer's backward, with the activation's"
    header, struct = _HEADER, "sm100::ActivatedGemmBackward"

    activation: ActivateBackwardArgs[TensorMeta]
    d_inputs: TensorMeta
    d_weight_terms: TensorMeta

    def config(self) -> Config:
        own: Config = {"kVector": 1, "Weight": CPP_TYPES[self.activation.weights.dtype]}
        return super().config() | function_config(self.activation) | own

    def epilogue_params(self) -> Struct:
        args = self.activation
        return {
            "inputs": args.inputs,
            "d_inputs": self.d_inputs,
            "weights": by_choice(args.weights, top_k=args.weights.shape[1]),
            "choice_of": args.choice_of,
            "d_weight_terms": self.d_weight_terms,
        }

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield _backward_example(sms)


@dataclass
class SumWeightGradient(Kernel):
    name = "ext_moe_sum_weight_gradient"
    summary = "Adds up the gradient of the router's weights"
    header, struct = _HEADER, "sm100::SumWeightGradient"
    gpus = BLACKWELL

    terms: TensorMeta
    choice_of: TensorMeta
    d_weights: TensorMeta

    def params(self) -> Struct:
        terms_per_row, count = self.terms.shape
        return {
            "terms": self.terms,
            "choice_of": self.choice_of,
            "d_weights": self.d_weights,
            "count": count,
            "terms_per_row": terms_per_row,
        }

    def grid(self) -> Grid:
        return a_thread_a_vector(rows=1, vectors=self.terms.shape[1])

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield _backward_example(sms=1)
