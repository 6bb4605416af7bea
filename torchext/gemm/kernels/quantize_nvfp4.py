"""Quantises a grouped GEMM's tokens to NVFP4."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchext.gemm.examples import scaled_weights_example
from torchext.quant.kernels.rows import RowsKernel
from torchext.runtime.device import BLACKWELL
from torchext.runtime.kernel import CPP_TYPES, Config, Example
from torchext.runtime.params import I64, Struct
from torchext.runtime.tensor_meta import TensorMeta

BLOCK_SIZE = 16


@dataclass
class QuantizeNvfp4(RowsKernel):
    name = "ext_nvfp4_quantize"
    summary = "Quantises tokens to NVFP4, with a factor for each"
    header, struct = "quant/nvfp4_quantize.cuh", "mx::QuantizeNvfp4"
    gpus = BLACKWELL

    x: TensorMeta
    data: TensorMeta
    factors: TensorMeta

    def config(self) -> Config:
        return {"Element": CPP_TYPES[self.x.dtype]}

    def params(self) -> Struct:
        return {
            "problem": self.rows_params(),
            "x": self.x,
            "row_stride": I64(self.x.strides[0]),
            "data": self.data,
            "scales": self.rows.scales,
            "factors": self.factors,
        }

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield scaled_weights_example("nvfp4", quantize_x=True)
