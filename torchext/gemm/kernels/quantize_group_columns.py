"""Quantises each group's columns to MXFP8, for a weight gradient on block-scaled tensor cores."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.gemm.examples import training_example
from torchext.quant.formats import MXFP8
from torchext.quant.groups import groups_params
from torchext.quant.swizzle import TILE_BYTES, TILE_ROWS
from torchext.runtime.checks import check_sizes
from torchext.runtime.device import BLACKWELL, Gpu
from torchext.runtime.kernel import CPP_TYPES, ROUNDED, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div, maximum, minimum
from torchext.runtime.tensor_meta import TensorMeta

_CTAS_PER_SM = 5
_UNIT = 128  # rows, which have one tile of scales along K


@dataclass
class QuantizeGroupColumns(Kernel):
    name = "ext_mx_quantize_group_columns"
    summary = "Quantises each group's columns to MXFP8, for a weight gradient"
    header, struct = "quant/mx_quantize_columns.cuh", "mx::QuantizeGroupColumns"
    gpus = BLACKWELL

    gpu: Gpu
    x: TensorMeta
    offs: TensorMeta
    data: TensorMeta
    scales: TensorMeta

    def __post_init__(self) -> None:
        self.n_tiles = ceil_div(self.x.shape[1], 64)
        self.items = self.data.shape[1] // _UNIT * self.n_tiles  # a CTA takes each

    @classmethod
    def add_to(
        cls, plan: Plan, op: str, x: TensorMeta, offs: TensorMeta
    ) -> tuple[TensorMeta, TensorMeta]:
        """Returns the data, of [columns, padded rows], and its scales."""
        rows, columns = x.shape
        units = rows // _UNIT + offs.shape[0]
        data = plan.workspace([columns, units * _UNIT], MXFP8.dtype)
        scales = plan.workspace([units * ceil_div(columns, TILE_ROWS) * TILE_BYTES], torch.uint8)
        kernel = cls(plan.gpu, x, offs, data=data, scales=scales)
        check_sizes(op, {"the number of rows": maximum(kernel.items, data.shape[1])})
        plan.launch(kernel)
        return data, scales

    def config(self) -> Config:
        return {"Element": CPP_TYPES[self.x.dtype]}

    def params(self) -> Struct:
        return {
            "groups": groups_params(self.offs, self.x.shape[0]),
            "x": self.x,
            "row_stride": I64(self.x.strides[0]),
            "data": self.data,
            "scales": self.scales,
            "columns": self.x.shape[1],
            "padded_rows": self.data.shape[1],
            "n_tiles": self.n_tiles,
            "items": self.items,
        }

    def grid(self) -> Grid:
        ctas = minimum(self.items, _CTAS_PER_SM * self.gpu.sms)
        return Grid(ctas=ctas, threads=128, ctas_per_sm=_CTAS_PER_SM)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield training_example(is_k_grouped=True)._replace(tolerance=ROUNDED)
