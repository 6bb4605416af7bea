"""Dequantises MX data, for a user or for a GEMM that takes bf16 tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.quant import reference
from torchext.quant.args import DequantizeArgs, QuantizeArgs
from torchext.quant.formats import QuantFormat
from torchext.quant.groups import EVERY_GROUP, GroupFilter
from torchext.quant.kernels.rows import CTAS_PER_SM, RowsKernel, row_stride
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid
from torchext.runtime.params import I64, Struct
from torchext.runtime.sizes import minimum
from torchext.runtime.tensor_meta import TensorMeta


@dataclass
class Dequantize(RowsKernel):
    name = "ext_mx_dequantize"
    summary = "Dequantises MX data"
    header, struct = "quant/mx_dequantize.cuh", "mx::Dequantize"

    data: TensorMeta
    format: QuantFormat
    out: TensorMeta
    filter: GroupFilter = EVERY_GROUP
    # Writes K in the order of csrc/quant/mx_token_order.cuh, for weights of this format.
    reordered_for: QuantFormat | None = None

    def blocks_per_segment(self) -> int:
        return 64

    def config(self) -> Config:
        return {
            "Element": CPP_TYPES[self.out.dtype],
            "Format": self.format.element,
            "Weights": self.reordered_for.element if self.reordered_for else "void",
            "kReorders": self.reordered_for is not None,
            "kLayout": self.rows.layout,
        }

    def params(self) -> Struct:
        return {
            "problem": self.rows_params(),
            "data": self.data,
            "row_stride": I64(row_stride(self.data) or 0),
            "scales": self.rows.scales,
            "out": self.out,
            "filter": self.filter.params(),
        }

    def grid(self) -> Grid:
        grid = super().grid()
        if self.filter.flags:  # it will most likely have nothing to do
            return grid._replace(ctas=minimum(grid.ctas, CTAS_PER_SM * self.gpu.sms))
        return grid

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        for format, dtype, swizzled in (
            ("mxfp4", torch.bfloat16, True),
            ("mxfp8", torch.float32, False),
        ):
            x = torch.randn(2, 70, 160)
            data, scale = reference.quantize(QuantizeArgs(x, format, swizzle=swizzled))
            yield Example(format, "mx_dequantize", DequantizeArgs(data, scale, dtype, swizzled))
