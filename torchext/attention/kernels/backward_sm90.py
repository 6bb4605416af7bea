"""A pass of attention's backward on Hopper."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torchext.attention.backward_passes import ALL_SEPARATE, ONE_PASS, SEPARATE_DQ, Pass
from torchext.attention.examples import backward_example, packed_backward_example
from torchext.attention.kernels.backward import (
    BackwardKernel,
    BackwardProblem,
    Tiling,
    accumulator_budget,
    is_light,
)
from torchext.attention.problem import consumer_registers, row_bytes
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import Config, Example
from torchext.runtime.params import TensorMap
from torchext.runtime.sizes import round_up
from torchext.runtime.tensor_meta import TensorMeta

_ROWS = 128
# Steps that let dK and dV of dims such as 192 and 128 share a pass. They would cut a mask's blocks.
_ODD_COLUMNS, _ODD_BUDGET = 48, 208
_STEP_SLOTS = 4  # kSteps in the kernel
_BOOKKEEPING_BYTES = 768  # its steps and barriers


class _Stages(NamedTuple):
    rows: int
    qk_columns: int
    v_columns: int


_DEPTHS = [_Stages(rows, qk_columns=n, v_columns=n) for rows in (2, 1) for n in (3, 2)]
# Not for dV, which holds v to a step's end.
_SHALLOWEST = _Stages(rows=1, qk_columns=2, v_columns=1)


class BackwardSm90(BackwardKernel):
    name = "ext_flex_attn_backward_sm90"
    summary = "Attention's backward, in one to three passes"
    header, struct = "sm90/attention_backward.cuh", "sm90::AttentionBackward"
    gpus = HOPPER
    is_persistent = True
    divisions = (ONE_PASS, SEPARATE_DQ._replace(least_columns=_ODD_COLUMNS), ALL_SEPARATE)

    @staticmethod
    def fit(problem: BackwardProblem, gradients: Pass, least_columns: int) -> Tiling | None:
        score, mask = problem.mods(gradients)
        has_dropout = problem.args.dropout_p > 0
        qk_row, v_row = row_bytes(problem.qk_dim), row_bytes(problem.v_dim)
        resident_row = problem.resident_row_bytes(gradients)
        staged = _STEP_SLOTS * (score.column_bytes + mask.column_bytes)
        widths = (64, 32) if score.active or has_dropout else (128, 64, 32)
        if gradients.dk and gradients.dv and not gradients.dq and problem.is_plain:
            widths = (128, 64, _ODD_COLUMNS)
        depths = _DEPTHS if gradients.dv else [*_DEPTHS, _SHALLOWEST]
        for columns, stages in itertools.product(widths, depths):
            per_column = stages.qk_columns * (qk_row + 8) + stages.v_columns * v_row + staged
            if gradients.fuses_dq:  # two copies of dS, and dQ on its way out
                per_column += 4 * _ROWS + 2 * qk_row
            size = stages.rows * _ROWS * resident_row + columns * per_column + _BOOKKEEPING_BYTES
            size = round_up(size, 1024)
            registers = problem.accumulator_registers(gradients, columns)
            budget = _ODD_BUDGET if columns == _ODD_COLUMNS else accumulator_budget(score)
            fits = registers <= budget or columns == 32
            if columns < least_columns or not fits or size > problem.gpu.shared_bytes:
                continue
            producer_registers = 40 if staged or not gradients.has_qk_gradient else 24
            has_spare_registers = columns in (32, 64) and is_light(score) and not has_dropout
            config: Config = {
                "kRowStages": stages.rows,
                "kStages": stages.qk_columns,
                "kVStages": stages.v_columns,
                "kReadsAhead": gradients.kv_stationary and has_spare_registers and mask.cost <= 12,
                "kProducerRegisters": producer_registers,
                "kConsumerRegisters": consumer_registers(producer_registers),
            }
            return Tiling(_ROWS, columns, threads=384, shared_bytes=size, config=config)
        return None

    def operand(self, tensor: TensorMeta, box_rows: int) -> TensorMap:
        return self.problem.tensor_map(tensor, box_rows)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield backward_example("one pass")
        yield backward_example("three passes", dim=256)
        yield packed_backward_example(sms)
