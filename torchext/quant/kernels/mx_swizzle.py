"""Swizzles plain scales."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.quant.args import SwizzleArgs
from torchext.quant.kernels.rows import RowsKernel
from torchext.runtime.kernel import Config, Example
from torchext.runtime.params import Struct
from torchext.runtime.tensor_meta import TensorMeta


@dataclass
class Swizzle(RowsKernel):
    name = "ext_mx_swizzle"
    summary = "Swizzles scales into tiles of 128 x 4"
    header, struct = "quant/mx_quantize.cuh", "mx::Swizzle"
    padded_rows_per_item = 1

    plain: TensorMeta

    def blocks_per_segment(self) -> int:
        return 32

    def config(self) -> Config:
        return {"kLayout": self.rows.layout}

    def params(self) -> Struct:
        return {"problem": self.rows_params(), "plain": self.plain, "scales": self.rows.scales}

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        scale = torch.randint(1, 255, (2, 130, 7), dtype=torch.uint8)
        offs = torch.tensor([1, 120], dtype=torch.int32)
        yield Example("stacked", "swizzle_scales", SwizzleArgs(scale))
        yield Example("grouped", "swizzle_scales", SwizzleArgs(scale[0], offs))
