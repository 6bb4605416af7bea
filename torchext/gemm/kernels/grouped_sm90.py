"""The grouped GEMM on Hopper: of 16-bit operands, and of e4m3 with row-wise scales."""

from collections.abc import Iterator

from torchext.gemm.examples import grouped_examples, training_example
from torchext.gemm.kernels.grouped import GroupedGemm
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import Example
from torchext.runtime.params import Pointer, TensorMap, Value
from torchext.runtime.tensor_meta import TensorMeta


class GroupedGemmSm90(GroupedGemm):
    name = "ext_grouped_gemm_sm90"
    summary = "M-grouped and K-grouped GEMM in bf16 or fp16"
    header, struct = "sm90/grouped_gemm.cuh", "sm90::GroupedGemm"
    gpus = HOPPER
    tile_columns, threads, shared_bytes, is_dynamic = 256, 384, 193 * 1024, True

    def source(self, operand: TensorMeta) -> Value:
        element_bytes, (matrices, rows, columns) = operand.dtype.itemsize, operand.shape
        matrix_stride, row_stride, _ = (element_bytes * stride for stride in operand.strides)
        base = Pointer.to(operand)
        if self.a_is_transposed:  # so that TMA cuts off a group's last rows, as the header explains
            matrices, matrix_stride = rows + 1, row_stride
            base = Pointer(base.slot, base.offset - rows * row_stride)
        return TensorMap(
            base=base,
            element_bytes=2,
            sizes=(columns * element_bytes // 2, rows, matrices, 1),
            byte_strides=(row_stride, matrix_stride, 0),
            box=(64, 64, 1, 1),
        )

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        return grouped_examples()


class RowwiseGemmSm90(GroupedGemmSm90):
    name = "ext_rowwise_gemm_sm90"
    summary = "M-grouped and K-grouped FP8 GEMM with row-wise scales, for `fast=True`"

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield training_example(is_k_grouped=False)
        yield training_example(is_k_grouped=True)
