"""Quantises 16-bit operands to e4m3 with one scale for each row, from rows or from columns."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.gemm.examples import training_example
from torchext.quant.groups import groups_params
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div, round_up
from torchext.runtime.tensor_meta import TensorMeta


@dataclass(kw_only=True)
class _RowwiseKernel(Kernel):
    header = "gemm/quantize_rowwise.cuh"
    gpus = HOPPER

    source: TensorMeta  # a stack of matrices with contiguous rows
    offs: TensorMeta
    data: TensorMeta
    factors: TensorMeta
    factors_stride: int
    flags: TensorMeta

    def config(self) -> Config:
        return {
            "Element": CPP_TYPES[self.source.dtype],
            "kRagged": self.data.ndim == 2,
            "kWarps": self.grid().threads // 32,
        }

    def params(self) -> Struct:
        _, rows, columns = self.source.shape
        return {
            "groups": groups_params(self.offs, rows),
            "x": self.source,
            "matrix_stride": I64(self.source.strides[0]),
            "row_stride": I64(self.source.strides[1]),
            "matrix_rows": rows,
            "columns": columns,
            "data": self.data,
            "data_stride": I64(self.data.shape[-1]),
            "factors": self.factors,
            "factors_stride": self.factors_stride,
            "flags": self.flags,
        }


class QuantizeRowwise(_RowwiseKernel):
    name = "ext_mx_quantize_rowwise"
    summary = "Quantises rows to e4m3 with one scale each, for `fast=True`"
    struct = "mx::QuantizeRowwise"

    def grid(self) -> Grid:
        matrices, rows, columns = self.source.shape
        warps = next((n for n in (1, 2, 4, 8) if 1024 * n >= columns), 16)
        return Grid(ctas=matrices * rows, threads=32 * warps, ctas_per_sm=min(48 // warps, 32))

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield training_example(is_k_grouped=False)


class QuantizeColumnwise(_RowwiseKernel):
    name = "ext_mx_quantize_columnwise"
    summary = "Quantises columns to e4m3 with one scale each, and transposes them"
    struct = "mx::QuantizeColumnwise"

    def grid(self) -> Grid:
        ctas, warps = self.offs.shape[0] * ceil_div(self.source.shape[2], 64), 32
        return Grid(ctas=ctas, threads=32 * warps, shared_bytes=(4096 + 512) * warps)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield training_example(is_k_grouped=True)


def add_rowwise_quantize(
    plan: Plan,
    x: TensorMeta,
    offs: TensorMeta,
    is_k_grouped: bool,
    factors: TensorMeta,
    factors_stride: int,
    flags: TensorMeta,
) -> TensorMeta:
    """Takes [..., rows, K], and returns the same in e4m3, with each group of K padded."""
    *outer, k_size = x.shape
    padding = 128 * offs.shape[0] if is_k_grouped else 0
    data = plan.workspace([*outer, round_up(k_size, 128) + padding], torch.uint8)
    has_rows = not is_k_grouped and x.has_aligned_rows()
    kernel = QuantizeRowwise if has_rows else QuantizeColumnwise
    plan.launch(
        kernel(
            source=(x if has_rows else x.transposed()).batched(),
            offs=offs,
            data=data,
            factors=factors,
            factors_stride=factors_stride,
            flags=flags,
        )
    )
    return data
