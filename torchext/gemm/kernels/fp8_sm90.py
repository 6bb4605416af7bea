"""Many tokens by FP8 weights on Hopper's FP8 tensor cores, with the kernel that quantises them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torchext.gemm.examples import fp8_tokens_example
from torchext.gemm.kernels import split_k
from torchext.gemm.kernels.grouped import GroupedProblem
from torchext.gemm.kernels.grouped_sm90 import GroupedGemmSm90
from torchext.gemm.kernels.mx import MANY_TOKENS, MxProblem
from torchext.quant.scaled import CHUNK, ScaledWeightArgs
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div, round_up
from torchext.runtime.tensor_meta import TensorMeta

# Upcasting so many weights takes longer than a pass over the tokens, even if they are not many.
_LARGE_WEIGHTS, _LEAST_ROWS, _LEAST_ROWS_OF_A_GROUP = 2**25, 48, 16
_COPIED_TOKENS = 132  # kCopiedTokens in csrc/sm90/block_scales.cuh
_TOKENS_OF_A_CTA, _CHUNKS_OF_A_CTA = 16, 4


class Fp8Tokens(NamedTuple):
    data: TensorMeta
    scales: TensorMeta  # [each 128 of K, tokens]

    @classmethod
    def add_to(cls, plan: Plan, tokens: int, k_size: int) -> "Fp8Tokens":
        scales = ceil_div(k_size, CHUNK), round_up(tokens, 4) + _COPIED_TOKENS
        return cls(
            data=plan.workspace((tokens, k_size), torch.float8_e4m3fn),
            scales=plan.workspace(scales, torch.float32),
        )


@dataclass
class QuantizeFp8Blocks(Kernel):
    name = "ext_fp8_quantize_blocks"
    summary = "Quantises tokens to e4m3, with a scale for each 128 of K"
    header, struct = "quant/fp8_quantize.cuh", "mx::QuantizeFp8Blocks"
    gpus = HOPPER

    x: TensorMeta
    data: TensorMeta
    scales: TensorMeta

    @classmethod
    def add_to(cls, plan: Plan, x: TensorMeta) -> Fp8Tokens:
        tokens = Fp8Tokens.add_to(plan, *x.shape)
        plan.launch(cls(x, data=tokens.data, scales=tokens.scales))
        return tokens

    def config(self) -> Config:
        return {"Element": CPP_TYPES[self.x.dtype]}

    def params(self) -> Struct:
        return {
            "x": self.x,
            "row_stride": I64(self.x.broadcast_strides[0]),
            "data": self.data,
            "scales": self.scales,
            "tokens": self.x.shape[0],
            "k_size": self.x.shape[1],
            "scale_stride": self.scales.shape[1],
        }

    def grid(self) -> Grid:
        strips = ceil_div(self.scales.shape[0], _CHUNKS_OF_A_CTA)
        return Grid(ctas=ceil_div(self.x.shape[0], _TOKENS_OF_A_CTA) * strips, threads=256)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield fp8_tokens_example("fp8_block")


@dataclass
class Fp8GemmSm90(GroupedGemmSm90):
    name = "ext_fp8_gemm_sm90"
    summary = "M-grouped FP8 GEMM with scales for each 128 of K"

    token_scales: TensorMeta
    weights: ScaledWeightArgs[TensorMeta]
    tile_columns: int = field(default=256, kw_only=True)

    @classmethod
    def takes(cls, problem: MxProblem) -> bool:
        is_allowed = problem.args.quantize_x and problem.args.format in ("fp8_block", "fp8_row")
        if math.prod(problem.args.w.shape) >= _LARGE_WEIGHTS:
            least_rows = max(_LEAST_ROWS, _LEAST_ROWS_OF_A_GROUP * problem.experts)
        else:
            least_rows = MANY_TOKENS * problem.experts
        return problem.gpu.generation in cls.gpus and is_allowed and problem.rows >= least_rows

    @classmethod
    def add_to(cls, plan: Plan, problem: MxProblem, tokens: Fp8Tokens) -> None:
        """Follows the launch that made the tokens."""
        args = problem.args
        is_narrow = problem.fills_half_at_most(tile_tokens=cls.tile_rows, tile_columns=256)
        columns = 128 if is_narrow else 256
        splits = split_k.choose_splits(
            problem, tile_tokens=cls.tile_rows, tile_columns=columns, ctas_per_sm=1
        )
        with split_k.summing(plan, problem, splits) as epilogue:
            gemm = GroupedProblem(
                "ragged_matmul",
                tokens.data,
                args.w,
                args.offs,
                epilogue,
                splits=splits,
                has_settled_offsets=True,
            )
            plan.launch(
                cls(plan.gpu, gemm, tokens.scales, args.scaled_weights(), tile_columns=columns)
            )

    def config(self) -> Config:
        flags = self.weights.format == "fp8_block", self.weights.row_scale, self.problem.gathered
        arguments = ", ".join(str(bool(each)).lower() for each in flags)
        return super().config() | {"BlockScales": f"sm90::Fp8BlockScales<{arguments}>"}

    def scales_params(self) -> Struct:
        k_blocks, token_stride = self.token_scales.shape
        return {
            "of_tokens": self.token_scales,
            "of_weights": self.weights.scale,
            "of_weight_rows": self.weights.row_scale,
            "token_stride": token_stride,
            "k_blocks": k_blocks,
        }

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield fp8_tokens_example("fp8_block", sms)
        yield fp8_tokens_example("fp8_row", sms)
