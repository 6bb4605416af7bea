"""The GEMMs that have the activation, or its backward, as their epilogue."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchext.gemm.examples import sizes_for_pairs
from torchext.gemm.kernels.fp8_sm90 import Fp8GemmSm90, Fp8Tokens
from torchext.gemm.kernels.grouped import GroupedGemm, GroupedProblem
from torchext.gemm.kernels.grouped_sm90 import GroupedGemmSm90
from torchext.gemm.kernels.grouped_sm100 import GroupedGemmSm100
from torchext.moe.args import ActivateArgs, ActivateBackwardArgs
from torchext.moe.kernels.activation import function_config
from torchext.moe.kernels.expert_examples import (
    backward_example,
    forward_examples,
    fp8_forward_example,
)
from torchext.moe.kernels.rows import a_thread_a_vector, by_choice
from torchext.runtime.device import BLACKWELL, HOPPER
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import Struct
from torchext.runtime.tensor_meta import TensorMeta

_ON_BLACKWELL = "sm100/expert_gemms.cuh"
TERM_COLUMNS = 32  # that are summed into one term of a weight's gradient


@dataclass
class ActivatedGemm(GroupedGemm):
    summary = "An expert layer's first GEMM, with any named activation"

    activation: ActivateArgs[TensorMeta]
    keeps_inputs: bool

    def config(self) -> Config:
        own: Config = {"kVector": 1, "kKeepsInputs": self.keeps_inputs}
        return super().config() | function_config(self.activation) | own

    def epilogue_params(self) -> Struct:
        return {"inputs": self.activation.inputs if self.keeps_inputs else None}


@dataclass
class ActivatedGemmBackward(GroupedGemm):
    summary = "The first GEMM of an expert layer's backward, with the activation's"
    vector = 1  # so many of a row's results are a thread's at a time

    activation: ActivateBackwardArgs[TensorMeta]
    d_inputs: TensorMeta
    d_weight_terms: TensorMeta

    def config(self) -> Config:
        own: Config = {"kVector": self.vector, "Weight": CPP_TYPES[self.activation.weights.dtype]}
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
        yield backward_example(sms)


class ActivatedGemmSm100(ActivatedGemm, GroupedGemmSm100):
    name = "ext_moe_activated_gemm_sm100"
    header, struct = _ON_BLACKWELL, "sm100::ActivatedGemm"

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        return forward_examples(sizes_for_pairs(sms))


class ActivatedGemmBackwardSm100(ActivatedGemmBackward, GroupedGemmSm100):
    name = "ext_moe_activated_gemm_backward_sm100"
    header, struct = _ON_BLACKWELL, "sm100::ActivatedGemmBackward"


class _ExpertGemmSm90(GroupedGemmSm90):
    def definitions(self) -> str:
        return '#include "sm90/expert_epilogues.cuh"\n'


class ActivatedGemmSm90(ActivatedGemm, _ExpertGemmSm90):
    name = "ext_moe_activated_gemm_sm90"

    def epilogue_type(self) -> str:
        return "ActivationEpilogue"

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        return forward_examples(sizes=(600, 0, 330))


class ActivatedGemmBackwardSm90(ActivatedGemmBackward, _ExpertGemmSm90):
    name = "ext_moe_activated_gemm_backward_sm90"
    vector = 8

    @classmethod
    def limitation(cls, problem: GroupedProblem) -> str | None:
        return "needs rows of whole vectors" if problem.b.shape[-1] % cls.vector else None

    def epilogue_type(self) -> str:
        return "ActivationBackwardEpilogue"

    def shared_bytes(self) -> int:
        threads = 2 * self.tile_rows  # each stages two vectors of the gate, and two of up
        return super().shared_bytes() + threads * 64


@dataclass
class ActivatedFp8GemmSm90(Fp8GemmSm90, _ExpertGemmSm90):
    name = "ext_moe_activated_fp8_gemm_sm90"
    summary = "An expert layer's first GEMM in FP8, which quantises the activation's results"

    activation: ActivateArgs[TensorMeta]
    results: Fp8Tokens

    def config(self) -> Config:
        return super().config() | function_config(self.activation) | {"kVector": 1}

    def epilogue_type(self) -> str:
        return "QuantizingEpilogue"

    def epilogue_params(self) -> Struct:
        data, scales = self.results
        return {"data": data, "scales": scales, "scale_stride": scales.shape[1]}

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield fp8_forward_example()


@dataclass
class SumWeightGradient(Kernel):
    name = "ext_moe_sum_weight_gradient"
    summary = "Adds up the gradient of the router's weights"
    header, struct = "moe/activation.cuh", "moe::SumWeightGradient"
    gpus = (*HOPPER, *BLACKWELL)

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
        yield backward_example(sms=1)
