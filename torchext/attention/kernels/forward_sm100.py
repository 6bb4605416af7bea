"""Attention's forward on Blackwell. A tile is one or two halves of 128 queries, by 128 keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchext.attention import block_sources
from torchext.attention.args import FP8
from torchext.attention.examples import KV_LEN, forward_example, mods_example, packed_example
from torchext.attention.kernels.forward import (
    BOOKKEEPING_BYTES,
    STEP_SLOTS,
    ForwardProblem,
    TiledForward,
)
from torchext.attention.mods import monotony
from torchext.attention.mods.functor import Functor
from torchext.attention.mods.program import Program
from torchext.attention.paged.examples import prefill_example
from torchext.attention.problem import row_bytes
from torchext.runtime.device import BLACKWELL
from torchext.runtime.kernel import Config, Example, Grid
from torchext.runtime.sizes import round_up


class _Buffers(NamedTuple):
    halves: int
    q: int
    k: int
    v: int


_BEST_FIRST = [
    _Buffers(halves=2, q=4, k=4, v=4),
    _Buffers(halves=2, q=2, k=3, v=3),
    _Buffers(halves=2, q=2, k=2, v=2),
    _Buffers(halves=2, q=2, k=2, v=1),
    _Buffers(halves=1, q=2, k=2, v=2),
    _Buffers(halves=1, q=1, k=2, v=2),
    _Buffers(halves=1, q=1, k=2, v=1),
    _Buffers(halves=1, q=1, k=1, v=2),
    _Buffers(halves=1, q=1, k=1, v=1),
]


def _shared_bytes(problem: ForwardProblem, buffers: _Buffers) -> int:
    element_bytes = problem.args.q.dtype.itemsize
    qk_row, v_row = (row_bytes(dim, element_bytes) for dim in (problem.qk_dim, problem.v_dim))
    column_bytes = sum(mod.column_bytes for mod in problem.forward_mods(streams=True))
    per_key = (buffers.q + buffers.k) * qk_row + buffers.v * v_row + STEP_SLOTS * column_bytes
    pages = round_up(2 * STEP_SLOTS * problem.paged_block_bytes(128), 1024)
    return 128 * per_key + pages + 3 * BOOKKEEPING_BYTES


def _choose_buffers(problem: ForwardProblem) -> _Buffers:
    for buffers in _BEST_FIRST:
        fits_tmem = buffers.halves * problem.v_dim <= 256
        if fits_tmem and _shared_bytes(problem, buffers) <= problem.gpu.shared_bytes:
            return buffers
    raise NotImplementedError(f"ext::flex_attn: {problem.gpu.name} has too little shared memory")


@dataclass
class ForwardSm100(TiledForward):
    name = "ext_flex_attn_sm100"
    summary = "Attention's forward in bf16, fp16 or FP8"
    header, struct = "sm100/attention_forward.cuh", "sm100::AttentionForward"
    gpus = BLACKWELL
    self_check = "attention"

    buffers: _Buffers

    @classmethod
    def limitation(cls, problem: ForwardProblem) -> str | None:
        return problem.tma_limitation()

    @classmethod
    def add_to(cls, problem: ForwardProblem) -> None:
        source = block_sources.by_position(problem)
        blocks = source._replace(params={"source": source.params, "q_len": problem.q_len})
        buffers = _choose_buffers(problem)
        cls(problem, blocks, tile_rows=128 * buffers.halves, buffers=buffers).launch()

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
            "kBoxRows": self.problem.box_rows(128),
            "kHalves": self.buffers.halves,
            "kQStages": self.buffers.q,
            "kKStages": self.buffers.k,
            "kVStages": self.buffers.v,
            "kCostlyScores": score.cost > 7 or score.kept_registers > 8,
        }

    def operands(self) -> dict[str, Any]:
        problem, args = self.problem, self.problem.args
        k, v = (problem.key_map(each, keys=128) for each in (args.k, args.v))
        return {"q": problem.tensor_map(args.q, box_rows=128), "k": k, "v": v}

    def grid(self) -> Grid:
        return Grid(
            ctas=self.ctas(), threads=512, shared_bytes=_shared_bytes(self.problem, self.buffers)
        )

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        lengths = torch.tensor([KV_LEN, 150])
        yield forward_example("plain", sms)
        yield forward_example("causal", sms, dtype=FP8, causal=True)
        yield forward_example(
            "lengths", sms, dtype=torch.float16, dim=64, scale=-0.1, kv_lengths=lengths
        )
        yield mods_example(sms)
        yield forward_example("one half", sms, dim=200, causal=True)
        yield packed_example(sms)
        yield prefill_example()
