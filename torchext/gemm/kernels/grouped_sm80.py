"""The grouped GEMM of 16-bit operands on `mma.sync`."""

from collections.abc import Iterator
from typing import Literal

from torchext.gemm.examples import grouped_examples
from torchext.gemm.kernels.grouped import GroupedGemm
from torchext.runtime.kernel import Example, Grid
from torchext.runtime.params import I64, Value
from torchext.runtime.tensor_meta import TensorMeta

_SHARED_BYTES = 96 * 1024


class GroupedGemmSm80(GroupedGemm):
    name = "ext_grouped_gemm_sm80"
    summary = "M-grouped and K-grouped GEMM in bf16 or fp16"
    has_tma = False
    header, struct = "sm80/grouped_gemm.cuh", "sm80::GroupedGemm"
    gpus = ("sm80",)
    is_dynamic = False

    def source(self, name: Literal["a", "b"], operand: TensorMeta) -> Value:
        group_stride, row_stride, _ = map(I64, operand.strides)
        return {"data": operand, "group_stride": group_stride, "row_stride": row_stride}

    def resident_ctas(self) -> int:
        return self.gpu.sms * (self.gpu.shared_bytes // _SHARED_BYTES)

    def grid(self) -> Grid:
        return Grid(self.schedule.ctas(), threads=128, shared_bytes=_SHARED_BYTES)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        return grouped_examples()
