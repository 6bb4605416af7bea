"""A pass of attention's backward on Hopper for head dims above 256."""

from collections.abc import Iterator

from torchext.attention.backward_passes import ALL_SEPARATE, Pass
from torchext.attention.examples import packed_backward_example, persistent_backward_example
from torchext.attention.kernels import wide_heads
from torchext.attention.kernels.backward import (
    BackwardKernel,
    BackwardProblem,
    Tiling,
    accumulator_budget,
)
from torchext.attention.kernels.wide_heads import ROWS
from torchext.attention.problem import row_bytes
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import Config, Example
from torchext.runtime.params import Struct
from torchext.runtime.tensor_meta import TensorMeta

_FEWER_REGISTERS = 32  # than other kernels leave for accumulators


class WideBackward(BackwardKernel):
    name = "ext_flex_attn_backward_wide"
    summary = "Attention's backward for head dims above 256, in three passes"
    header, struct = "sm90/attention_wide_backward.cuh", "sm90::AttentionWideBackward"
    gpus = HOPPER
    is_persistent = True
    divisions = (ALL_SEPARATE,)

    @classmethod
    def limitation(cls, problem: BackwardProblem) -> str | None:
        return wide_heads.limitation(problem)

    @staticmethod
    def fit(problem: BackwardProblem, gradients: Pass, least_columns: int) -> Tiling | None:
        qk_row, v_row = row_bytes(problem.qk_dim), row_bytes(problem.v_dim)
        resident_row = problem.resident_row_bytes(gradients)
        score, mask = problem.mods(gradients)
        budget = accumulator_budget(score) - _FEWER_REGISTERS
        for columns in (64, 32):
            size = ROWS * resident_row + columns * (qk_row + v_row)
            size += wide_heads.bytes_beside_tiles(columns, (score, mask))
            fits = problem.accumulator_registers(gradients, columns) <= budget or columns == 32
            if fits and size <= problem.gpu.shared_bytes:
                config: Config = {"kReadsAhead": False}
                return Tiling(ROWS, columns, wide_heads.THREADS, shared_bytes=size, config=config)
        return None

    def operand(self, tensor: TensorMeta, box_rows: int) -> Struct:
        return self.problem.rows(tensor)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield persistent_backward_example("causal", sms // 2 + 1, dim=512, causal=True)
        yield packed_backward_example(sms // 4 + 1, dim=264)
