"""Requantises MXFP8 tokens to row-wise scales, and finds those of MX weights."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchext.gemm.examples import ragged_example
from torchext.gemm.kernels.grouped import RowwiseScales
from torchext.gemm.kernels.mx import MxProblem
from torchext.quant.kernels.rows import THREADS, RowsKernel
from torchext.quant.swizzle import padded_rows
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import Config, Example, Grid
from torchext.runtime.params import I64, Struct
from torchext.runtime.sizes import ceil_div
from torchext.runtime.tensor_meta import TensorMeta


@dataclass
class Requantize(RowsKernel):
    name = "ext_mx_requantize"
    summary = "Requantises MX operands to row-wise scales, for `fast=True`"
    header, struct = "gemm/mx_requantize.cuh", "mx::Requantize"
    gpus = HOPPER

    problem: MxProblem
    tokens: TensorMeta | None  # the result, unless it is only to look at the weights
    scales: RowwiseScales
    flags_block_scales: bool  # of the experts whose rows have more than one scale

    @property
    def _weight_ctas(self) -> int:
        return ceil_div(self.problem.experts * padded_rows(self.problem.columns), THREADS)

    def config(self) -> Config:
        return {
            "Format": self.problem.weight_format.element,
            "kFlagsBlockScales": self.flags_block_scales,
        }

    def params(self) -> Struct:
        args, weights = self.problem.args, self.problem.weights
        return {
            "tokens": self.rows_params(),
            "data": self.tokens and args.x,
            "row_stride": I64(args.x.broadcast_strides[0]),
            "scales": self.tokens and args.x_scale,
            "requantized": self.tokens,
            "token_factors": self.scales.row_factors,
            "weights": weights,
            "expert_stride": I64(weights.strides[0]),
            "weight_stride": I64(weights.strides[1]),
            "weight_scales": args.w_scale,
            "weight_factors": self.scales.column_factors,
            "flags": self.scales.flags,
            "columns": self.problem.columns,
            "weight_tiles": args.w_scale_tiles(),
            "weight_ctas": self._weight_ctas,
        }

    def grid(self) -> Grid:
        for_tokens = super().grid()
        return for_tokens._replace(ctas=(for_tokens.ctas if self.tokens else 0) + self._weight_ctas)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield ragged_example("mxfp4", x="mxfp8", w="mxfp4", fast=True)
