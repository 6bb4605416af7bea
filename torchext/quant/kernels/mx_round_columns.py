"""Rounds each group's columns to MXFP8 values, which it stores as bf16."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.quant.args import RoundColumnsArgs
from torchext.quant.formats import MXFP8
from torchext.quant.groups import groups_params
from torchext.runtime.checks import check_sizes
from torchext.runtime.device import Gpu
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.sizes import ceil_div, maximum, minimum
from torchext.runtime.tensor_meta import TensorMeta

_WARPS, _CTAS_PER_SM = 4, 5


@dataclass
class RoundColumns(Kernel):
    name = "ext_mx_round_columns"
    summary = "Rounds each group's columns to MXFP8 values, for a weight gradient"
    header, struct = "quant/mx_quantize_columns.cuh", "mx::RoundColumns"

    gpu: Gpu
    args: RoundColumnsArgs[TensorMeta]
    out: TensorMeta

    def __post_init__(self) -> None:
        (rows, columns), groups = self.args.x.shape, self.args.offs.shape[0]
        self.n_tiles = ceil_div(columns, 64)
        self.items = (rows // MXFP8.block_size + groups + 1) * self.n_tiles  # a warp takes each
        check_sizes("mx_round_columns", {"the number of rows": maximum(self.items, rows)})

    def config(self) -> Config:
        return {"Element": CPP_TYPES[self.args.x.dtype]}

    def params(self) -> Struct:
        x = self.args.x
        return {
            "groups": groups_params(self.args.offs, x.shape[0]),
            "x": x,
            "row_stride": I64(x.strides[0]),
            "out": self.out,
            "columns": x.shape[1],
            "n_tiles": self.n_tiles,
            "items": self.items,
        }

    def grid(self) -> Grid:
        ctas = minimum(ceil_div(self.items, _WARPS), _CTAS_PER_SM * self.gpu.sms)
        return Grid(ctas=ctas, threads=32 * _WARPS, ctas_per_sm=_CTAS_PER_SM)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        x, offs = torch.randn(100, 96).bfloat16(), torch.tensor([7, 7, 90], dtype=torch.int32)
        yield Example("three groups", "mx_round_columns", RoundColumnsArgs(x, offs))
