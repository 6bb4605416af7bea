"""A pass of attention's backward on mma.sync."""

from collections.abc import Iterator
from typing import NamedTuple

from torchext.attention.backward_passes import (
    ALL_SEPARATE,
    ONE_PASS,
    SEPARATE_DQ,
    SEPARATE_DV,
    Pass,
)
from torchext.attention.examples import backward_example, packed_backward_example
from torchext.attention.kernels.backward import (
    BackwardKernel,
    BackwardProblem,
    Tiling,
    accumulator_budget,
)
from torchext.attention.problem import column_slices, row_bytes
from torchext.runtime.kernel import Config, Example
from torchext.runtime.params import Struct
from torchext.runtime.tensor_meta import TensorMeta

_BOOKKEEPING_BYTES = 384  # the steps and the block iterator


class _Shape(NamedTuple):
    rows: int
    columns: int
    stages: int = 1
    fragments: int = 1  # of 16 rows, in each warp
    warps_per_row: int = 1  # of two, one accumulates dV and one dK


def _shapes(problem: BackwardProblem, gradients: Pass, has_score_mod: bool) -> Iterator[_Shape]:
    """Yields the quickest first.

    With one fragment, two CTAs on an SM hide each other's waits, but wide rows leave room for one.
    """
    if problem.is_wide:
        yield from (_Shape(rows=rows, columns=32) for rows in (64, 32, 16))
        return
    if not has_score_mod and not problem.args.dropout_p > 0:
        yield _Shape(rows=128, columns=32, fragments=2)
        if gradients in ONE_PASS.passes and problem.qk_dim == problem.v_dim:
            yield _Shape(rows=128, columns=64, fragments=2, warps_per_row=2)
            yield _Shape(rows=64, columns=64, fragments=2, warps_per_row=2)
    if row_bytes(problem.qk_dim) + row_bytes(problem.v_dim) > 512:
        yield _Shape(rows=128, columns=64, stages=2)
        yield _Shape(rows=128, columns=64)
    yield _Shape(rows=64, columns=64)
    yield _Shape(rows=64, columns=32, stages=2)
    yield _Shape(rows=64, columns=32)
    yield _Shape(rows=32, columns=32)


class BackwardSm80(BackwardKernel):
    name = "ext_flex_attn_backward_sm80"
    summary = "Attention's backward, in one to three passes"
    header, struct = "sm80/attention_backward.cuh", "sm80::AttentionBackward"
    gpus = ("sm80",)
    is_persistent = False
    divisions = (ONE_PASS, SEPARATE_DV, SEPARATE_DQ, ALL_SEPARATE)

    @staticmethod
    def fit(problem: BackwardProblem, gradients: Pass, least_columns: int) -> Tiling | None:
        score, mask = problem.mods(gradients)
        qk_row, v_row = row_bytes(problem.qk_dim), row_bytes(problem.v_dim)
        per_column = qk_row + v_row + 8 + score.column_bytes + mask.column_bytes
        slices = column_slices(problem.qk_dim if gradients.has_qk_gradient else problem.v_dim)
        for shape in _shapes(problem, gradients, score.active):
            rows, columns, stages, fragments, warps_per_row = shape
            threads, width = 2 * rows * warps_per_row * slices // fragments, fragments * columns
            per_row = problem.resident_row_bytes(gradients)
            registers = fragments * problem.accumulator_registers(gradients, columns)
            fits = registers // warps_per_row <= accumulator_budget(score) or width == 32
            if gradients.fuses_dq:
                per_row += 128 * warps_per_row  # dS transposed, and P for a pair of warps
                fits = fits and qk_row // 2 * columns // threads in (16, 32, 64)  # a warp's dQ dims
            size = rows * per_row + stages * (columns * per_column + 128) + _BOOKKEEPING_BYTES
            if width >= least_columns and fits and size <= problem.gpu.shared_bytes:
                config: Config = {
                    "kFragments": fragments,
                    "kPaired": warps_per_row == 2,
                    "kSlices": slices,
                    "kStages": stages,
                    "kReadsAhead": False,
                }
                return Tiling(rows, columns, threads=threads, shared_bytes=size, config=config)
        return None

    def operand(self, tensor: TensorMeta, box_rows: int) -> Struct:
        return self.problem.rows(tensor)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield backward_example("one pass")
        yield backward_example("several passes", dim=256)
        yield packed_backward_example(sms)
        yield backward_example("wide heads", dim=512)
