"""Attention's forward on Blackwell. A tile is always 256 queries by 128 keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchext.attention import block_sources
from torchext.attention.args import FP8
from torchext.attention.examples import KV_LEN, forward_example, mods_example
from torchext.attention.kernels.forward import (
    BOOKKEEPING_BYTES,
    STEP_SLOTS,
    ForwardProblem,
    TiledForward,
)
from torchext.attention.mods import monotony
from torchext.attention.mods.functor import Functor
from torchext.attention.mods.program import Program
from torchext.attention.problem import row_bytes
from torchext.runtime.device import BLACKWELL
from torchext.runtime.kernel import Config, Example, Grid


@dataclass
class ForwardSm100(TiledForward):
    name = "ext_flex_attn_sm100"
    summary = "Attention's forward, in bf16, fp16 or FP8, with dims of 64 or 128"
    header, struct = "sm100/attention_forward.cuh", "sm100::AttentionForward"
    gpus = BLACKWELL
    self_check = "attention"

    stages: int
    q_stages: int
    shared_bytes: int

    @classmethod
    def limitation(cls, problem: ForwardProblem) -> str | None:
        return None if {problem.qk_dim, problem.v_dim} <= {64, 128} else "takes dims of 64 and 128"

    @classmethod
    def add_to(cls, problem: ForwardProblem) -> None:
        source = block_sources.by_position(problem)
        blocks = source._replace(params={"source": source.params, "q_len": problem.q_len})
        element_bytes = problem.args.q.dtype.itemsize
        qk_row, v_row = (row_bytes(dim, element_bytes) for dim in (problem.qk_dim, problem.v_dim))
        column_bytes = sum(mod.column_bytes for mod in problem.forward_mods(streams=True))
        for stages, q_stages in ((4, 4), (3, 2), (2, 2)):  # the deepest pipeline that fits
            tiles = 128 * (q_stages * qk_row + stages * (qk_row + v_row))
            size = tiles + STEP_SLOTS * 128 * column_bytes + 3 * BOOKKEEPING_BYTES
            if size <= problem.gpu.shared_bytes:
                break
        problem.plan.launch(
            cls(problem, blocks, tile_rows=256, stages=stages, q_stages=q_stages, shared_bytes=size)
        )

    def _rises(self) -> Program | None:
        return self.problem.score and monotony.rises(self.problem.score, self.problem.scale)

    def mods(self) -> tuple[Functor, ...]:
        problem = self.problem
        return *problem.forward_mods(streams=True), problem.functor("Rises", self._rises())

    def config(self) -> Config:
        score = self.mods()[0]
        return super().config() | {
            "Rises": "::Rises",
            "kMonotone": self.problem.score is None or self._rises() is not None,
            "kStages": self.stages,
            "kQStages": self.q_stages,
            "kCostlyScores": score.cost > 7 or score.kept_registers > 8,
        }

    def operands(self) -> dict[str, Any]:
        problem = self.problem
        return {n: problem.tensor_map(getattr(problem.args, n), box_rows=128) for n in "qkv"}

    def grid(self) -> Grid:
        return Grid(ctas=self.ctas(), threads=512, shared_bytes=self.shared_bytes)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        lengths = torch.tensor([KV_LEN, 150])
        yield forward_example("plain", sms)
        yield forward_example("causal", sms, dtype=FP8, causal=True)
        yield forward_example(
            "lengths", sms, dtype=torch.float16, dim=64, scale=-0.1, kv_lengths=lengths
        )
        yield mods_example(sms)
