"""Many tokens by FP8 weights on Hopper's FP8 tensor cores, with the kernel that quantises them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.gemm.examples import fp8_tokens_example
from torchext.gemm.kernels import split_k
from torchext.gemm.kernels.grouped import GroupedProblem
from torchext.gemm.kernels.grouped_sm90 import GroupedGemmSm90
from torchext.gemm.kernels.mx import MxProblem
from torchext.quant.scaled import CHUNK
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div, round_up
from torchext.runtime.tensor_meta import TensorMeta

_COPIED_TOKENS = 132  # kCopiedTokens in csrc/sm90/block_scales.cuh
_TOKENS_OF_A_CTA, _CHUNKS_OF_A_CTA = 16, 4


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
    def add_to(cls, plan: Plan, x: TensorMeta) -> "QuantizeFp8Blocks":
        tokens, k_size = x.shape
        data = plan.workspace(x.shape, torch.float8_e4m3fn)
        shape = ceil_div(k_size, CHUNK), round_up(tokens, 4) + _COPIED_TOKENS
        plan.launch(kernel := cls(x, data, scales=plan.workspace(shape, torch.float32)))
        return kernel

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
    shared_bytes = 199 * 1024

    token_scales: TensorMeta
    weight_scales: TensorMeta | None  # swizzled, for each row and 128 of K
    row_scales: TensorMeta | None

    @classmethod
    def takes(cls, problem: MxProblem) -> bool:
        is_allowed = problem.args.quantize_x and problem.args.format in ("fp8_block", "fp8_row")
        return problem.gpu.generation in cls.gpus and is_allowed and problem.has_many_tokens

    @classmethod
    def add_to(cls, plan: Plan, problem: MxProblem) -> None:
        args = problem.args
        tokens = QuantizeFp8Blocks.add_to(plan, args.x)
        weight_scales = args.w_scale if problem.weight_format.scale_words else None
        splits = split_k.choose_splits(
            problem, tile_tokens=cls.tile_rows, tile_columns=cls.tile_columns, ctas_per_sm=1
        )
        with split_k.summing(plan, problem, splits) as epilogue:
            gemm = GroupedProblem(
                "ragged_matmul", tokens.data, args.w, args.offs, epilogue, splits=splits
            )
            plan.launch(
                cls(plan.gpu, gemm, tokens.scales, weight_scales, row_scales=args.row_scale)
            )

    def config(self) -> Config:
        present = ", ".join(
            str(bool(each)).lower() for each in (self.weight_scales, self.row_scales)
        )
        return super().config() | {"BlockScales": f"sm90::Fp8BlockScales<{present}>"}

    def params(self) -> Struct:
        k_blocks, token_stride = self.token_scales.shape
        scales: Struct = {
            "of_tokens": self.token_scales,
            "of_weights": self.weight_scales,
            "of_weight_rows": self.row_scales,
            "token_stride": token_stride,
            "k_blocks": k_blocks,
        }
        return super().params() | {"scales": scales}

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield fp8_tokens_example("fp8_block", sms)
        yield fp8_tokens_example("fp8_row", sms)
