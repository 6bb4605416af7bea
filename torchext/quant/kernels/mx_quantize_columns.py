"""Quantises the transpose of 16-bit matrices to an MX format, without a copy."""

from collections.abc import Iterator

import torch

from torchext.quant.args import QuantizeArgs
from torchext.quant.kernels.mx_quantize import QuantizeKernel
from torchext.quant.swizzle import TILE_BLOCKS, padded_rows
from torchext.runtime.checks import HALVES
from torchext.runtime.kernel import Example, Grid
from torchext.runtime.params import I64, Struct
from torchext.runtime.sizes import ceil_div
from torchext.runtime.tensor_meta import TensorMeta


class QuantizeColumns(QuantizeKernel):
    name = "ext_mx_quantize_columns"
    summary = "Quantises transposed 16-bit matrices to an MX format"
    header, struct = "quant/mx_quantize_columns.cuh", "mx::QuantizeColumns"

    @classmethod
    def limitation(cls, problem: QuantizeArgs[TensorMeta]) -> str | None:
        x = problem.x
        if problem.offs or x.ndim not in (2, 3) or x.dtype not in HALVES or x.shape[-2] % 2:
            return "takes 16-bit matrices with an even number of rows, and no groups"
        return None if x.transposed().has_aligned_rows() else "needs aligned columns"

    def _tiles(self) -> tuple[int, int]:
        """Returns a matrix's tiles along K, and across."""
        *_, rows, blocks = self.rows.plain_shape
        return ceil_div(blocks, TILE_BLOCKS), padded_rows(rows) // 64

    def params(self) -> Struct:
        x, (k_tiles, n_tiles) = self.args.x.batched(), self._tiles()
        return {
            "x": x,
            "matrix_stride": I64(x.strides[0]),
            "row_stride": I64(x.strides[2]),
            "data": self.data,
            "scales": self.scales,
            "blocks": self.rows.plain_shape[-1],
            "columns": x.shape[1],
            "tiles": k_tiles,
            "n_tiles": n_tiles,
            "rounds_up": self.args.rounding == "rceil",
        }

    def grid(self) -> Grid:
        matrices, (k_tiles, n_tiles) = self.args.x.batched().shape[0], self._tiles()
        return Grid(ctas=matrices * k_tiles * n_tiles, threads=128, ctas_per_sm=6)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        x = torch.randn(2, 160, 136).bfloat16().mT
        yield Example("swizzled mxfp8", "mx_quantize", QuantizeArgs(x, "mxfp8", swizzle=True))
        yield Example("mxfp4", "mx_quantize", QuantizeArgs(x[0].half(), "mxfp4"))
