"""Dequantises weights whose scales are not MX's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.quant.formats import SCALED_FORMATS
from torchext.quant.scaled import ScaledWeightArgs
from torchext.quant.standard import quantize_weight
from torchext.runtime.kernel import CPP_TYPES, ROUNDED, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.sizes import ceil_div
from torchext.runtime.tensor_meta import TensorMeta

_THREADS = 128


@dataclass
class DequantizeWeights(Kernel):
    name = "ext_dequantize_weights"
    summary = "Dequantises FP8, int8, int4 or NVFP4 weights"
    header, struct = "quant/dequantize_weights.cuh", "mx::DequantizeWeights"

    args: ScaledWeightArgs[TensorMeta]
    out: TensorMeta  # [parts * E, N, K]
    parts: int = 1

    def __post_init__(self) -> None:
        self.format = SCALED_FORMATS[self.args.format]
        self.blocks = math.prod(self.out.shape) // (self.parts * self.format.block_size)

    def config(self) -> Config:
        return {
            "Format": self.format.element,
            "Element": CPP_TYPES[self.out.dtype],
            "kParts": self.parts,
        }

    def params(self) -> Struct:
        args = self.args
        return {
            "data": args.data,
            "expert_stride": I64(args.data.strides[0]),
            "row_stride": I64(args.data.strides[1]),
            "scales": args.scale,
            "row_scale": args.row_scale,
            "out": self.out,
            "blocks": I64(self.blocks),
            "rows": args.data.shape[1],
            "blocks_per_row": args.k_size // self.format.block_size,
            "scale_tiles": args.scale_tiles,
        }

    def grid(self) -> Grid:
        return Grid(ctas=ceil_div(self.blocks, _THREADS), threads=_THREADS)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        for name in ("int4", "nvfp4", "fp8_block", "fp8_row", "int8"):
            operands = quantize_weight(torch.randn(2, 1, 150, 160), name).for_gemms()
            args = ScaledWeightArgs(*operands, dtype=torch.bfloat16)
            yield Example(name, "dequantize_weights", args, tolerance=ROUNDED)
