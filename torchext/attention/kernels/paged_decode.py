"""Split-KV attention over a paged cache, on mma.sync."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchext.attention.args import FP8
from torchext.attention.kernels.paged_splits import PagedSplitKernel, PagedSplits, SplitShape
from torchext.attention.paged.examples import paged_example, top_k_example
from torchext.attention.paged.problem import PagedProblem
from torchext.attention.problem import column_slices, row_bytes
from torchext.runtime.kernel import Config, Example, Grid
from torchext.runtime.sizes import round_up

_TILE_ROWS = 16
_CTAS_AND_WARPS = (2, 4), (1, 8), (1, 4), (1, 2), (1, 1)  # of an SM and of a CTA, best first


class _Tiling(NamedTuple):
    ctas_per_sm: int
    teams: int
    team_warps: int
    keys: int
    stages: int
    shared_bytes: int


def _choose_tiling(problem: PagedProblem) -> _Tiling:
    """Takes the most warps, and then the most stages, that fit. The batch has no say in it."""
    qk_dim, v_dim = problem.qk_dim, problem.v_dim
    dims = [qk_dim] if problem.values_in_keys else [qk_dim, v_dim]
    stage_bytes = sum(row_bytes(dim, problem.paged.k.dtype.itemsize) for dim in dims)
    team_warps = column_slices(v_dim)
    keys = 32 if stage_bytes <= 256 and v_dim <= 128 else 16
    results = round_up(_TILE_ROWS * 4 * (round_up(v_dim, 32) + 8), 128)  # in place of the stages
    for ctas, warps in _CTAS_AND_WARPS:
        teams = max(warps // team_warps, 1)
        for stages in (3, 2):
            of_a_team = max(stages * keys * stage_bytes, results) + 128
            size = _TILE_ROWS * row_bytes(qk_dim) + teams * of_a_team + 128
            if size <= problem.gpu.shared_bytes_for_each(ctas):
                return _Tiling(ctas, teams, team_warps, keys, stages, size)
    raise NotImplementedError(f"ext::paged_attn: {problem.gpu.name} has too little shared memory")


@dataclass
class PagedDecode(PagedSplitKernel):
    name = "ext_paged_attn_decode"
    summary = "Paged split-KV decoding, also of FP8 caches, MLA and top-k keys"
    header, struct = "sm80/attention_paged_decode.cuh", "sm80::AttentionPagedDecode"

    tiling: _Tiling

    @classmethod
    def add_to(cls, problem: PagedProblem, takes_prefills: bool) -> None:
        tiling = _choose_tiling(problem)
        shape = SplitShape(
            tile_rows=_TILE_ROWS,
            block_keys=tiling.teams * tiling.keys,
            ctas=tiling.ctas_per_sm * problem.gpu.sms,
        )
        cls(problem, PagedSplits(problem, takes_prefills, shape), tiling).launch()

    def config(self) -> Config:
        tiling = self.tiling
        return super().config() | {
            "kTeams": tiling.teams,
            "kTeamWarps": tiling.team_warps,
            "kKeys": tiling.keys,
            "kStages": tiling.stages,
        }

    def grid(self) -> Grid:
        return Grid(
            ctas=self.ctas(),
            threads=32 * self.tiling.teams * self.tiling.team_warps,
            shared_bytes=self.tiling.shared_bytes,
            ctas_per_sm=self.tiling.ctas_per_sm,
        )

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield paged_example("decoding")
        yield paged_example("decoding", cache_type=FP8, k_scale=torch.tensor(0.5))
        yield top_k_example(cache_type=FP8)
