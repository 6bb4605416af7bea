"""A pass of attention's backward on Blackwell."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torchext.attention.backward_passes import ALL_SEPARATE, ONE_PASS, SEPARATE_DQ, Pass
from torchext.attention.examples import KV_LEN, packed_backward_example, persistent_backward_example
from torchext.attention.kernels.backward import BackwardKernel, BackwardProblem, Tiling
from torchext.attention.problem import row_bytes
from torchext.runtime.device import BLACKWELL
from torchext.runtime.kernel import Config, Example
from torchext.runtime.params import TensorMap
from torchext.runtime.sizes import round_up
from torchext.runtime.tensor_meta import TensorMeta

_ROWS = 128
_TMEM_COLUMNS = 512
_STEP_SLOTS = 4  # kSteps in the kernel
_BARRIER_BYTES = 1024
_MOST_COST_BESIDE_PROBS = 40  # a costlier mod spills while a thread keeps a whole step's P


class _Buffers(NamedTuple):
    rows: int
    qk_columns: int
    v_columns: int
    outgoing_dims: int = 64  # of dQ, in each of an epilogue warp's two buffers


_DEEPEST_FIRST = [
    _Buffers(rows=2, qk_columns=3, v_columns=2),
    _Buffers(rows=2, qk_columns=2, v_columns=2),
    _Buffers(rows=1, qk_columns=2, v_columns=2),
    _Buffers(rows=1, qk_columns=2, v_columns=1),
    _Buffers(rows=1, qk_columns=2, v_columns=1, outgoing_dims=32),
]
_SHALLOWEST = _Buffers(rows=1, qk_columns=1, v_columns=1)  # no load runs beside an MMA


def _tmem_columns(problem: BackwardProblem, gradients: Pass, columns: int) -> int:
    for_qk = columns + round_up(problem.qk_dim, 64) if gradients.has_qk_gradient else 0
    return columns + for_qk + (round_up(problem.v_dim, 64) if gradients.dv else 0)


def _shared_bytes(
    problem: BackwardProblem, gradients: Pass, columns: int, buffers: _Buffers
) -> int:
    qk_row, v_row = row_bytes(problem.qk_dim), row_bytes(problem.v_dim)
    resident_row = problem.resident_row_bytes(gradients)
    staged = _STEP_SLOTS * sum(mod.column_bytes for mod in problem.mods(gradients))
    per_column = buffers.qk_columns * (qk_row + 8) + buffers.v_columns * v_row + staged
    size = buffers.rows * _ROWS * resident_row + columns * per_column + _BARRIER_BYTES
    if gradients.fuses_dq:  # dS, and dQ on its way out
        size += 2 * _ROWS * columns + 4 * _ROWS * buffers.outgoing_dims
    return round_up(size, 1024)


class BackwardSm100(BackwardKernel):
    name = "ext_flex_attn_backward_sm100"
    summary = "Attention's backward, in one to three passes"
    header, struct = "sm100/attention_backward.cuh", "sm100::AttentionBackward"
    gpus = BLACKWELL
    self_check = "attention_backward"
    is_persistent = True
    divisions = (ONE_PASS, SEPARATE_DQ, ALL_SEPARATE)

    @staticmethod
    def fit(problem: BackwardProblem, gradients: Pass, least_columns: int) -> Tiling | None:
        shapes = list(itertools.product([128], _DEEPEST_FIRST))
        if not gradients.fuses_dq:
            shapes += itertools.product([64], [*_DEEPEST_FIRST, _SHALLOWEST])
        for columns, buffers in shapes:
            size = _shared_bytes(problem, gradients, columns, buffers)
            fits_tmem = _tmem_columns(problem, gradients, columns) <= _TMEM_COLUMNS
            if not fits_tmem or size > problem.gpu.shared_bytes:
                continue
            config: Config = {
                "kRowStages": buffers.rows,
                "kStages": buffers.qk_columns,
                "kVStages": buffers.v_columns,
                "kOutgoingDims": buffers.outgoing_dims,
                "kReadsAhead": False,
                "kCostlyScores": problem.mods(gradients)[0].cost > _MOST_COST_BESIDE_PROBS,
            }
            return Tiling(_ROWS, columns, threads=512, shared_bytes=size, config=config)
        return None

    def operand(self, tensor: TensorMeta, box_rows: int) -> TensorMap:
        return self.problem.tensor_map(tensor, box_rows)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        bias, lengths = torch.randn(KV_LEN), torch.tensor([KV_LEN, 150])
        yield persistent_backward_example("one pass", sms)
        yield persistent_backward_example(
            "mods, lengths and dropout",
            sms,
            dtype=torch.float16,
            dim=64,
            score_mod=lambda score, b, h, q, kv: score + bias[q],
            mask_mod=lambda b, h, q, kv: (q + kv) % 7 > 0,
            kv_lengths=lengths,
            dropout_p=0.2,
            seed=torch.tensor([1]),
        )
        yield persistent_backward_example("three passes", sms, dim=256)
        yield packed_backward_example(sms)
