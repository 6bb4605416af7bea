"""The grouped GEMM on Hopper: of 16-bit operands, and of e4m3 with row-wise scales."""

from collections.abc import Iterator
from typing import Literal

from torchext.gemm.examples import fp8_operands_example, grouped_examples, training_example
from torchext.gemm.kernels.grouped import GroupedGemm
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import Config, Example
from torchext.runtime.params import Struct, Value
from torchext.runtime.tensor_meta import TensorMeta


class GroupedGemmSm90(GroupedGemm):
    name = "ext_grouped_gemm_sm90"
    summary = "M-grouped and K-grouped GEMM in bf16 or fp16"
    header, struct = "sm90/grouped_gemm.cuh", "sm90::GroupedGemm"
    gpus = HOPPER
    tile_columns, threads, shared_bytes, is_dynamic = 256, 384, 193 * 1024, True

    def source(self, name: Literal["a", "b"], operand: TensorMeta) -> Value:
        return self.tensor_map(name, operand, box_rows=64)

    def config(self) -> Config:
        return super().config() | {
            "BlockScales": "sm90::NoBlockScales",
            "kSplitK": self.problem.splits > 1,
        }

    def params(self) -> Struct:
        return super().params() | {"scales": {}}

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        return grouped_examples()


class RowwiseGemmSm90(GroupedGemmSm90):
    name = "ext_rowwise_gemm_sm90"
    summary = "M-grouped and K-grouped FP8 GEMM with row-wise scales"

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield training_example(is_k_grouped=False)
        yield training_example(is_k_grouped=True)
        yield fp8_operands_example()
