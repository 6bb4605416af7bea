"""Quantises 16-bit operands to e4m3 with one scale for each row, from rows or from columns."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.gemm.examples import training_example
from torchext.gemm.kernels.grouped import Gathered, row_tokens_params
from torchext.quant.groups import groups_params
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div, round_up
from torchext.runtime.tensor_meta import TensorMeta

# Up to so many rows, two CTAs share an SM, and one loads while the other stores.
_SHORT_COLUMN = 2048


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
    gathered: Gathered | None  # for `source`

    def config(self) -> Config:
        return {
            "Element": CPP_TYPES[self.source.dtype],
            "kRagged": self.data.ndim == 2,
            "kGathers": self.gathered is not None,
        }

    def params(self) -> Struct:
        matrices, rows, columns = self.source.shape
        x = self.gathered.tokens.batched() if self.gathered else self.source
        return {
            "groups": groups_params(self.offs, rows),
            "x": x,
            "matrix_stride": I64(x.strides[0]),
            "row_stride": I64(x.strides[1]),
            "tokens": row_tokens_params(self.gathered),
            "matrices": matrices,
            "matrix_rows": rows,
            "columns": columns,
            "data": self.data,
            "data_stride": I64(self.data.shape[-1]),
            "factors": self.factors,
            "factors_stride": self.factors_stride,
            "flags": self.flags,
        }


@dataclass(kw_only=True)
class QuantizeRowwise(_RowwiseKernel):
    name = "ext_mx_quantize_rowwise"
    summary = "Quantises rows to e4m3 with one scale each, for `fast=True`"
    struct = "mx::QuantizeRowwise"

    reorders: bool = False

    def __post_init__(self) -> None:
        self.row_warps = next((n for n in (1, 2, 4, 8) if 1024 * n >= self.source.shape[2]), 16)
        self.cta_rows = max(4 // self.row_warps, 1)

    def config(self) -> Config:
        own: Config = {"kWarps": self.row_warps, "kRows": self.cta_rows, "kReorders": self.reorders}
        return super().config() | own

    def grid(self) -> Grid:
        (matrices, rows, _), warps = self.source.shape, self.cta_rows * self.row_warps
        ctas = ceil_div(matrices * rows, self.cta_rows)
        return Grid(ctas=ctas, threads=32 * warps, ctas_per_sm=48 // warps)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield training_example(is_k_grouped=False)


@dataclass(kw_only=True)
class QuantizeColumnwise(_RowwiseKernel):
    name = "ext_mx_quantize_columnwise"
    summary = "Quantises columns to e4m3 with one scale each, and transposes them"
    struct = "mx::QuantizeColumnwise"

    def __post_init__(self) -> None:
        groups = self.offs.shape[0] if self.data.ndim == 2 else 1
        self.warps = 16 if self.source.shape[1] <= _SHORT_COLUMN * groups else 32

    def config(self) -> Config:
        return super().config() | {"kWarps": self.warps}

    def grid(self) -> Grid:
        ctas, warps = self.offs.shape[0] * ceil_div(self.source.shape[2], 64), self.warps
        return Grid(
            ctas=ctas,
            threads=32 * warps,
            shared_bytes=(4096 + 512) * warps,
            ctas_per_sm=32 // warps,
        )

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
    gathered: Gathered | None = None,
    reorders: bool = False,
) -> TensorMeta:
    """Takes [..., rows, K], and returns the same in e4m3, with each group of K padded."""
    *outer, k_size = x.shape
    padding = 128 * offs.shape[0] if is_k_grouped else 0
    data = plan.workspace([*outer, round_up(k_size, 128) + padding], torch.uint8)
    has_rows = not is_k_grouped and x.has_aligned_rows()
    kernel = (
        functools.partial(QuantizeRowwise, reorders=reorders) if has_rows else QuantizeColumnwise
    )
    plan.launch(
        kernel(
            source=(x if has_rows else x.transposed()).batched(),
            offs=offs,
            data=data,
            factors=factors,
            factors_stride=factors_stride,
            flags=flags,
            gathered=gathered,
        )
    )
    return data
