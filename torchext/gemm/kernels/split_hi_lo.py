"""Splits fp16 tokens into two bf16 parts whose sum is exact, to go with upcast MX weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.gemm.examples import ragged_example
from torchext.quant.formats import MXFP8
from torchext.quant.kernels.rows import RowsKernel, ScaleRows
from torchext.runtime.kernel import Example
from torchext.runtime.params import I64, Struct
from torchext.runtime.plan import Plan
from torchext.runtime.tensor_meta import TensorMeta


@dataclass
class SplitHiLo(RowsKernel):
    name = "ext_mx_split_hi_lo"
    summary = "Splits fp16 tokens into two bf16 parts"
    header, struct = "quant/mx_dequantize.cuh", "mx::SplitHiLo"

    x: TensorMeta
    parts: TensorMeta

    @classmethod
    def add_to(cls, plan: Plan, x: TensorMeta) -> TensorMeta:
        """Takes [M, K], and returns [2, M, K]."""
        parts = plan.workspace([2, *x.shape], torch.bfloat16)
        rows = ScaleRows("ragged_matmul", plain_shape=(x.shape[0], x.shape[1] // MXFP8.block_size))
        plan.launch(cls(plan.gpu, rows, x=x, parts=parts))
        return parts

    def blocks_per_segment(self) -> int:
        return 8

    def params(self) -> Struct:
        return {
            "problem": self.rows_params(),
            "x": self.x,
            "row_stride": I64(self.x.broadcast_strides[0]),
            "parts": self.parts,
        }

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield ragged_example("fp16 x mxfp4", x=torch.float16, w="mxfp4")
