"""Quantises rows to int8, each with a scale of its own or a given one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.quant.args import Int8QuantizeArgs
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import Struct
from torchext.runtime.sizes import ceil_div
from torchext.runtime.strided import coalesced, strided_params
from torchext.runtime.tensor_meta import TensorMeta

_BYTES_PER_WARP = 2048  # of a row, which it holds in registers
_THREADS_PER_SM = 1024


@dataclass
class Int8Quantize(Kernel):
    name = "ext_quantize_rows"
    summary = "Quantises rows to int8"
    header, struct = "quant/int8_quantize.cuh", "QuantizeRows"

    args: Int8QuantizeArgs[TensorMeta]
    q: TensorMeta
    scales: TensorMeta

    def __post_init__(self) -> None:
        x = self.args.x
        inputs = coalesced({name: t.expanded(x.shape) for name, t in self.args.tensors().items()})
        # Each row counts as a batch.
        self.inputs = {name: t.unsqueezed(-2).batched() for name, t in inputs.items()}
        self.batch = self.inputs["x"].shape[:-2]
        self.rows, self.row_bytes = math.prod(x.shape[:-1]), x.shape[-1] * x.dtype.itemsize
        self.warps = next((n for n in (1, 2, 4, 8) if n * _BYTES_PER_WARP >= self.row_bytes), 16)

    def config(self) -> Config:
        x, scale = self.args.x, self.args.scale
        return {
            "Element": CPP_TYPES[x.dtype],
            "Scale": CPP_TYPES[scale.dtype if scale else torch.float32],
            "kBatchDims": len(self.batch),
            "kWarps": self.warps,
            "kAligned": x.has_aligned_rows() and self.row_bytes % 16 == 0,
            "kGivenScales": scale is not None,
        }

    def params(self) -> Struct:
        return {
            "shape": {"sizes": list(self.batch)},
            "x": strided_params(self.inputs["x"], len(self.batch)),
            "given_scales": strided_params(self.inputs.get("scale"), len(self.batch)),
            "q": self.q,
            "scales": self.scales,
            "rows": self.rows,
            "columns": self.args.x.shape[-1],
        }

    def grid(self) -> Grid:
        rows_per_cta = 4 if self.warps == 1 else 1
        threads = 32 * self.warps * rows_per_cta
        ctas = ceil_div(self.rows, rows_per_cta)
        return Grid(ctas=ctas, threads=threads, ctas_per_sm=_THREADS_PER_SM // threads)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        long, odd = torch.randn(5, 4096).bfloat16(), torch.randn(3, 5, 33)
        yield Example("long rows", "i8_quantize", Int8QuantizeArgs(long))
        yield Example("a given scale", "i8_quantize", Int8QuantizeArgs(odd, torch.tensor(0.02)))
