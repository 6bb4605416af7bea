"""Quantises rows to an MX format."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.quant.args import QuantizeArgs
from torchext.quant.formats import FORMATS
from torchext.quant.kernels.rows import RowsKernel, row_stride
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid
from torchext.runtime.params import I64, Struct
from torchext.runtime.tensor_meta import TensorMeta


@dataclass
class QuantizeKernel(RowsKernel):
    args: QuantizeArgs[TensorMeta]
    data: TensorMeta
    scales: TensorMeta

    def config(self) -> Config:
        return {
            "Element": CPP_TYPES[self.args.x.dtype],
            "Format": FORMATS[self.args.format].element,
            "kLayout": self.rows.layout,
        }


class Quantize(QuantizeKernel):
    name = "ext_mx_quantize"
    summary = "Quantises to an MX format, with plain or swizzled scales"
    header, struct = "quant/mx_quantize.cuh", "mx::Quantize"
    padded_rows_per_item = 8

    @classmethod
    def limitation(cls, problem: QuantizeArgs[TensorMeta]) -> str | None:
        return "needs aligned, evenly spaced rows" if row_stride(problem.x) is None else None

    def blocks_per_segment(self) -> int:
        return 4

    def params(self) -> Struct:
        return {
            "problem": self.rows_params(),
            "x": self.args.x,
            "row_stride": I64(row_stride(self.args.x) or 0),
            "data": self.data,
            "scales": self.scales,
            "rounds_up": self.args.rounding == "rceil",
        }

    def grid(self) -> Grid:
        grid = super().grid()
        return grid._replace(ctas_per_sm=6) if self.args.x.dtype.itemsize == 2 else grid

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        x, offs = torch.randn(150, 160).bfloat16(), torch.tensor([20, 20, 140], dtype=torch.int32)
        for name, args in {
            "grouped mxfp8": QuantizeArgs(x, "mxfp8", swizzle=True, offs=offs),
            "mxfp4 from float32": QuantizeArgs(x.float(), "mxfp4", rounding="floor"),
            "stacked e5m2": QuantizeArgs(x.half().view(2, 75, 160), "mxfp8_e5m2", swizzle=True),
        }.items():
            yield Example(name, "mx_quantize", args)
