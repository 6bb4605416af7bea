"""Attention's forward on Hopper."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchext.attention import block_sources
from torchext.attention.args import FP8
from torchext.attention.examples import forward_example, mods_example, packed_example
from torchext.attention.kernels.forward import (
    BOOKKEEPING_BYTES,
    STEP_SLOTS,
    ForwardProblem,
    TiledForward,
    choose_tile_heads,
)
from torchext.attention.kernels.fp8_values import TransposeValues, UpcastValues
from torchext.attention.mods.functor import Functor
from torchext.attention.paged.examples import prefill_example
from torchext.attention.problem import consumer_registers, row_bytes
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid
from torchext.runtime.sizes import round_up
from torchext.runtime.tensor_meta import TensorMeta

_ROWS = 128
_FEW_KEYS = 96
_CONSTANT_ROWS = 8  # ahead of FP8 values


class _Pipeline(NamedTuple):
    keys: int
    stages: int  # of K, and of V
    q_stages: int


class _Tiling(NamedTuple):
    pipeline: _Pipeline
    shared_bytes: int
    double_buffers_p: bool
    producer_registers: int

    @property
    def tile(self) -> block_sources.Tile:
        return block_sources.Tile(_ROWS, self.pipeline.keys)


def _keeps_fp8_values(problem: ForwardProblem) -> bool:
    """Whether P and V are multiplied in FP8, rather than in bf16.

    The warps must add each FP8 MMA's result to an fp32 accumulator. Up to 192 columns, that costs
    them more time than the tensor cores save. And transposed values would need each packed
    sequence to start a block.
    """
    return problem.args.q.dtype == FP8 and problem.v_dim > 192 and not problem.is_packed


def _registers_of_options(problem: ForwardProblem) -> int:
    args = problem.args
    has_longer_epilogue = bool(args.sinks) or problem.wants_max_scores
    registers = 4 if args.dropout_p > 0 else 0
    registers += 2 if args.kv_lengths else 0
    return registers + (2 if has_longer_epilogue and not _keeps_fp8_values(problem) else 0)


def _has_few_keys(problem: ForwardProblem) -> bool:
    """Whether it is cross-attention in which one narrow block has all the keys."""
    if problem.is_packed or problem.lists or problem.args.q.dtype == FP8:
        return False
    return problem.q_len > _ROWS and problem.kv_len <= _FEW_KEYS


def _choose_tiling(problem: ForwardProblem) -> _Tiling:
    """Takes the deepest pipeline that fits. Every tile divides a BlockMask's usual 128 x 128."""
    score, mask = problem.forward_mods(streams=True)
    v_dim, fp8_values = problem.v_dim, _keeps_fp8_values(problem)
    qk_row = row_bytes(problem.qk_dim, problem.args.q.dtype.itemsize)
    column_bytes = score.column_bytes + mask.column_bytes

    def shared_bytes(pipeline: _Pipeline) -> int:
        keys, stages, q_stages = pipeline
        transposed = (_CONSTANT_ROWS + round_up(v_dim, 64)) * 128
        values = transposed if fp8_values else keys * row_bytes(v_dim)
        tiles = q_stages * _ROWS * qk_row + stages * (keys * qk_row + values)
        per_step = keys * column_bytes + problem.paged_block_bytes(keys)
        return tiles + round_up(STEP_SLOTS * per_step, 1024) + BOOKKEEPING_BYTES

    # Beside a wide output or a demanding mod, the scores of 128 keys do not fit in registers.
    cost = max(score.cost, mask.cost)
    kept = score.kept_registers + mask.kept_registers + _registers_of_options(problem)
    has_light_mods = not score.active and kept == 0 and cost <= 8 and not column_bytes
    has_room = (v_dim <= 128 and cost <= 12 and kept < 8) or (fp8_values and has_light_mods)
    pipelines = [
        _Pipeline(keys=keys, stages=stages, q_stages=q_stages)
        for keys in ((128, 64) if has_room else (64,))
        for stages, q_stages in ((4, 2), (2, 2), (2, 1))
        if keys == 128 or stages == 2
    ]
    if has_room and _has_few_keys(problem):
        pipelines = [each._replace(keys=min(each.keys, _FEW_KEYS)) for each in pipelines]
    pipeline = next(each for each in pipelines if shared_bytes(each) <= problem.gpu.shared_bytes)
    return _Tiling(
        pipeline=pipeline,
        shared_bytes=shared_bytes(pipeline),
        # A second P lets the softmax overlap the MMA with V. That gains 3% where the MMA is long,
        # but leaves few registers for the mods.
        double_buffers_p=64 < v_dim <= 128 and has_light_mods,
        producer_registers=40 if column_bytes else 24,
    )


def _has_misaligned_odd_heads(problem: ForwardProblem) -> bool:
    """Whether just their keys and values start in the middle of a sector of 16 elements."""
    args = problem.args
    if args.q.dtype == FP8 or args.kv_lengths or problem.page_alignment:
        return False
    return problem.qk_dim % 16 == problem.v_dim % 16 == 8 and all(
        [stride % 16 for stride in each.broadcast_strides[:3]] == [0, 8, 0]
        for each in (args.k, args.v)
    )


@dataclass
class ForwardSm90(TiledForward):
    name = "ext_flex_attn_sm90"
    summary = "Attention's forward, in bf16, fp16 or FP8"
    header, struct = "sm90/attention_forward.cuh", "sm90::AttentionForward"
    gpus = HOPPER

    tiling: _Tiling
    values: TensorMeta  # V, or what was made of it

    @classmethod
    def limitation(cls, problem: ForwardProblem) -> str | None:
        return problem.tma_limitation()

    @classmethod
    def add_to(cls, problem: ForwardProblem) -> None:
        tiling, blocks = block_sources.by_rows(problem, _choose_tiling)
        values = problem.args.v
        if _keeps_fp8_values(problem):
            values = TransposeValues.add_to(problem)
        elif problem.args.q.dtype == FP8:
            values = UpcastValues.add_to(problem)
        heads = choose_tile_heads(problem, _ROWS)
        cls(problem, blocks, _ROWS, tile_heads=heads, tiling=tiling, values=values).launch()

    def mods(self) -> tuple[Functor, ...]:
        return self.problem.forward_mods(streams=True)

    def config(self) -> Config:
        tiling = self.tiling
        return super().config() | {
            "Value": CPP_TYPES[self.values.dtype],
            **self.head_packing(),
            "kShiftsOddHeads": _has_misaligned_odd_heads(self.problem),
            "kKeys": tiling.pipeline.keys,
            "kBoxRows": self.problem.box_rows(tiling.pipeline.keys),
            "kStages": tiling.pipeline.stages,
            "kQStages": tiling.pipeline.q_stages,
            "kDoubleBufferedP": tiling.double_buffers_p,
            "kProducerRegisters": tiling.producer_registers,
            "kConsumerRegisters": consumer_registers(tiling.producer_registers),
        }

    def operands(self) -> dict[str, Any]:
        problem, keys = self.problem, self.tiling.pipeline.keys
        value_rows = round_up(problem.v_dim, 16) if _keeps_fp8_values(problem) else keys
        return {
            "q": problem.tensor_map(problem.args.q, self.tile.rows, self.tile_heads),
            "k": problem.key_map(problem.args.k, keys),
            "v": problem.key_map(self.values, value_rows),
        }

    def grid(self) -> Grid:
        return Grid(ctas=self.ctas(), threads=384, shared_bytes=self.tiling.shared_bytes)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield forward_example("plain", sms)
        yield forward_example("causal", sms, causal=True, dtype=torch.float16, dim=64)
        yield mods_example(sms)
        yield packed_example(sms)
        yield prefill_example()
