"""Split-KV attention over a paged cache, with the kernels that schedule and combine its splits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchext.attention.args import FP8, UNBOUNDED
from torchext.attention.kernels.decode import MAX_QUERIES
from torchext.attention.kernels.tile_table import SPARE_SEQUENCES, SortKernel, new_table
from torchext.attention.limits import MAX_DIM, MAX_LENGTH
from torchext.attention.paged.examples import paged_example
from torchext.attention.paged.problem import PagedProblem
from torchext.attention.problem import MOD_TYPES, row_bytes, row_tensor
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, WORK_COUNTER, Struct
from torchext.runtime.sizes import ceil_div, minimum, round_up

_TILE_ROWS = 16
_CHUNKS_PER_TEAM = 4  # fewer would not repay a split's start and its combining
_FURTHER_SPLITS_PER_SM = 4  # at most; see make_split_table.cuh
# With `batch_invariant`. The workspace has to hold every split of such sequences.
_INVARIANT_SPLITS, _INVARIANT_QUERIES, _INVARIANT_SPLIT_KEYS = 16, 4, 1024


class _Tiling(NamedTuple):
    teams: int
    team_warps: int
    keys: int
    stages: int
    values_in_keys: bool
    shared_bytes: int


def _choose_tiling(problem: PagedProblem) -> _Tiling:
    """Takes the most warps, and then the most stages, that fit. The batch has no say in it."""
    qk_dim, v_dim = problem.qk_dim, problem.v_dim
    values_in_keys = problem.values_in_keys and v_dim % 64 == 0 and v_dim <= qk_dim
    dims = [qk_dim] if values_in_keys else [qk_dim, v_dim]
    stage_bytes = sum(row_bytes(dim, problem.paged.k.dtype.itemsize) for dim in dims)
    team_warps = 1 if v_dim <= MAX_DIM else 2
    keys = 32 if stage_bytes <= 256 and v_dim <= 128 else 16
    results = round_up(_TILE_ROWS * 4 * (round_up(v_dim, 32) + 8), 128)  # in place of the stages
    for teams in (n for n in (8, 4, 2, 1) if n * team_warps <= 8):
        for stages in (3, 2):
            of_a_team = max(stages * keys * stage_bytes, results) + 128
            size = _TILE_ROWS * row_bytes(qk_dim) + teams * of_a_team + 128
            if size <= problem.gpu.shared_bytes:
                return _Tiling(teams, team_warps, keys, stages, values_in_keys, size)
    raise NotImplementedError(f"ext::paged_attn: {problem.gpu.name} has too little shared memory")


class _Splits:
    """The table and the workspace that the three kernels share. Their sizes are bounds."""

    def __init__(self, problem: PagedProblem, takes_prefills: bool) -> None:
        self.problem, self.takes_prefills = problem, takes_prefills
        tiles = self._most_tiles(problem.q_len if takes_prefills else MAX_QUERIES)
        if problem.paged.batch_invariant:
            further = (_INVARIANT_SPLITS - 1) * self._most_tiles(_INVARIANT_QUERIES)
            rows = _INVARIANT_SPLITS * self._most_tokens(_INVARIANT_QUERIES) * problem.heads
        else:
            on_all_heads = _FURTHER_SPLITS_PER_SM * problem.gpu.sms
            further, rows = on_all_heads // problem.kv_heads, 2 * on_all_heads * _TILE_ROWS
        self.count = (tiles + further) * problem.kv_heads
        if max(self.count, rows) >= 2**31:
            raise ValueError(
                f"ext::paged_attn: q of shape {problem.paged.q.shape} has too many rows"
            )
        self.table = new_table(problem.plan, tiles + further)
        self.stats, self.values = (
            problem.plan.workspace((rows, width), torch.float32) for width in (2, problem.v_dim)
        )

    def _most_tokens(self, most_queries: int) -> int:
        """Bounds the tokens in sequences of so many queries."""
        sequences = self.problem.args.sequences + SPARE_SEQUENCES
        return minimum(self.problem.q_len, most_queries * sequences)

    def _most_tiles(self, most_queries: int) -> int:
        problem, tokens = self.problem, self._most_tokens(most_queries)
        if problem.paged.indices or not problem.paged.cu_seqlens_q:
            return tokens * ceil_div(problem.gqa_group, _TILE_ROWS)
        partial = minimum(problem.args.sequences + SPARE_SEQUENCES, tokens)
        return tokens * problem.gqa_group // _TILE_ROWS + partial

    def config(self) -> Config:
        return self.problem.config() | {"kTopK": self.problem.paged.indices is not None}

    def results(self) -> Struct:
        """Fills a SplitResults. Each entry of the table has its own number of splits."""
        return {
            "output": self.problem.output(),
            **self.problem.sizes_and_extras(),
            "stats": self.stats,
            "values": self.values,
            "splits": 0,
        }


@dataclass
class MakeSplitTable(SortKernel):
    name = "ext_make_split_table"
    summary = "Splits each paged sequence's keys by their share of the work"
    header, struct = "attention/make_split_table.cuh", "MakeSplitTable"

    splits: _Splits
    least_split_keys: int

    def config(self) -> Config:
        return super().config() | {"kTopK": self.splits.config()["kTopK"]}

    def params(self) -> Struct:
        problem, paged = self.splits.problem, self.splits.problem.paged
        window, is_invariant = paged.window_left, paged.batch_invariant
        return super().params() | {
            "group": problem.gqa_group,
            "kv_heads": problem.kv_heads,
            "sms": problem.gpu.sms,
            "most_queries": problem.q_len if self.splits.takes_prefills else MAX_QUERIES,
            "window": MAX_LENGTH if window == UNBOUNDED else min(window, MAX_LENGTH),
            "top_k": paged.indices.shape[1] if paged.indices else 0,
            "least_split_keys": _INVARIANT_SPLIT_KEYS if is_invariant else self.least_split_keys,
            "invariant_splits": _INVARIANT_SPLITS if is_invariant else 0,
            "invariant_queries": _INVARIANT_QUERIES,
        }

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield paged_example("decoding")
        yield paged_example("batch-invariant", batch_invariant=True)


@dataclass
class PagedCombine(Kernel):
    name = "ext_paged_combine"
    summary = "Combines the splits of paged decoding"
    header, struct = "attention/paged_combine.cuh", "PagedCombine"

    splits: _Splits

    def config(self) -> Config:
        return self.splits.config()

    def params(self) -> Struct:
        return {"results": self.splits.results(), "table": self.splits.table}

    def grid(self) -> Grid:
        return Grid(ctas=minimum(self.splits.count, 4 * self.splits.problem.gpu.sms), threads=256)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield paged_example("decoding")


@dataclass
class PagedDecode(Kernel):
    name = "ext_paged_attn_decode"
    summary = "Paged split-KV decoding, also of FP8 caches, MLA and top-k keys"
    header, struct = "sm80/attention_paged_decode.cuh", "sm80::AttentionPagedDecode"

    problem: PagedProblem
    splits: _Splits
    tiling: _Tiling

    @classmethod
    def add_to(cls, problem: PagedProblem, takes_prefills: bool) -> None:
        tiling, splits = _choose_tiling(problem), _Splits(problem, takes_prefills)
        least_keys = tiling.teams * tiling.keys * _CHUNKS_PER_TEAM
        schedule = MakeSplitTable(problem.sequence_source(), splits.table, splits, least_keys)
        for kernel in (schedule, cls(problem, splits, tiling), PagedCombine(splits)):
            problem.plan.launch(kernel)

    def definitions(self) -> str:
        return self.problem.mod_definitions(*self.problem.forward_mods())

    def config(self) -> Config:
        tiling, indices = self.tiling, self.problem.paged.indices
        return {
            **self.splits.config(),
            **MOD_TYPES,
            "Index": CPP_TYPES[indices.dtype if indices else torch.int32],
            "kTeams": tiling.teams,
            "kTeamWarps": tiling.team_warps,
            "kKeys": tiling.keys,
            "kStages": tiling.stages,
            "kValuesInKeys": tiling.values_in_keys,
        }

    def params(self) -> Struct:
        problem, indices = self.problem, self.problem.paged.indices
        return {
            "q": row_tensor(problem.args.q),
            "k": problem.key_rows(problem.args.k),
            "v": problem.key_rows(problem.args.v),
            "results": self.splits.results(),
            "table": self.splits.table,
            "counter": WORK_COUNTER,
            "pages": problem.page_table(),
            "indices": indices,
            "index_strides": [I64(stride) for stride in (indices.strides if indices else (0, 0))],
            "top_k": indices.shape[1] if indices else 0,
            "log2_scale": problem.log2_scale,
            "mod_args": problem.mod_args(),
        }

    def grid(self) -> Grid:
        return Grid(
            ctas=minimum(self.splits.count, self.problem.gpu.sms),
            threads=32 * self.tiling.teams * self.tiling.team_warps,
            shared_bytes=self.tiling.shared_bytes,
        )

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield paged_example("decoding")
        yield paged_example("decoding", cache_type=FP8, k_scale=torch.tensor(0.5))
        yield paged_example("top-k", dims=(576, 512), indices=torch.randint(-1, 200, (5, 70)))
