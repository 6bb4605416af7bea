"""Puts 16-bit tokens in the order of K in which Hopper upcasts weights most cheaply."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchext.gemm.examples import ragged_example
from torchext.gemm.kernels.mx_sm90 import LARGE_WEIGHTS_OF_AN_SM
from torchext.quant.formats import QuantFormat
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div, round_up
from torchext.runtime.tensor_meta import TensorMeta

_THREADS = 256


@dataclass
class ReorderTokens(Kernel):
    name = "ext_mx_reorder_tokens"
    summary = "Reorders the tokens of a quantised linear layer, once for all its tiles"
    header, struct = "quant/reorder_tokens.cuh", "mx::ReorderTokens"
    gpus = HOPPER

    x: TensorMeta
    out: TensorMeta
    weight_format: QuantFormat

    @classmethod
    def add_to(cls, plan: Plan, x: TensorMeta, weight_format: QuantFormat) -> TensorMeta:
        out = plan.workspace([x.shape[0], round_up(x.shape[1], 128)], x.dtype)
        plan.launch(cls(x, out, weight_format))
        return out

    def config(self) -> Config:
        return {"Weights": self.weight_format.element}

    def params(self) -> Struct:
        return {
            "x": self.x,
            "row_stride": I64(self.x.broadcast_strides[0]),
            "out": self.out,
            "rows": self.x.shape[0],
            "vectors": self.x.shape[1] // 8,
        }

    def grid(self) -> Grid:
        rows, width = self.out.shape
        return Grid(ctas=ceil_div(rows * width // 8, _THREADS), threads=_THREADS)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        k_size = LARGE_WEIGHTS_OF_AN_SM // 128 + 32
        yield ragged_example("large layer", sizes=[20], w="mxfp4", columns=128 * sms, k_size=k_size)
