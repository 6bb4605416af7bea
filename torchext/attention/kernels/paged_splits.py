"""What the split-KV kernels of a paged cache share, with those that schedule and combine them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchext.attention.args import UNBOUNDED
from torchext.attention.kernels.decode import MAX_QUERIES
from torchext.attention.kernels.tile_table import SPARE_SEQUENCES, SortKernel, table_words
from torchext.attention.limits import MAX_LENGTH
from torchext.attention.paged.examples import paged_example
from torchext.attention.paged.problem import PagedProblem
from torchext.attention.problem import MOD_TYPES, row_tensor
from torchext.runtime.kernel import CPP_TYPES, MAX_EVICT_FIRST_BYTES, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, WORK_COUNTER, Struct
from torchext.runtime.sizes import ceil_div, minimum, round_up

_SPLIT_ENTRY_WORDS = 12
_FURTHER_SPLITS_PER_CTA = 4  # at most; see make_split_table.cuh
# With `batch_invariant`. The workspace has to hold every split of such sequences.
_INVARIANT_SPLITS, _INVARIANT_QUERIES, _INVARIANT_SPLIT_KEYS = 16, 4, 1024


class SplitShape(NamedTuple):
    """How a kernel takes its work."""

    tile_rows: int
    block_keys: int  # a split has whole blocks
    ctas: int  # that run at once


class PagedSplits:
    """The table and the workspace that the three kernels share. Their sizes are bounds."""

    def __init__(self, problem: PagedProblem, takes_prefills: bool, shape: SplitShape) -> None:
        self.problem, self.takes_prefills, self.shape = problem, takes_prefills, shape
        tiles = self._most_tiles(problem.q_len if takes_prefills else MAX_QUERIES)
        if problem.paged.batch_invariant:
            further = (_INVARIANT_SPLITS - 1) * self._most_tiles(_INVARIANT_QUERIES)
            rows = _INVARIANT_SPLITS * self._most_tokens(_INVARIANT_QUERIES) * problem.heads
        else:
            on_all_heads = _FURTHER_SPLITS_PER_CTA * shape.ctas
            further = on_all_heads // problem.kv_heads
            rows = 2 * on_all_heads * self._most_rows_in_a_tile()
        self.count = (tiles + further) * problem.kv_heads
        if max(self.count, rows) >= 2**31:
            raise ValueError(
                f"ext::paged_attn: q of shape {problem.paged.q.shape} has too many rows"
            )
        # One allocation holds all three, since each costs the host a microsecond or two.
        columns, stats_words = round_up(problem.v_dim, 4), round_up(2 * rows, 4)
        table = table_words(tiles + further, _SPLIT_ENTRY_WORDS, problem.plan.device)
        size = rows * columns + stats_words + math.prod(table.shape)
        self.values = problem.plan.workspace((size,), torch.float32)
        self.stats = self.values._replace(offset=4 * rows * columns)
        self.table = problem.schedule(
            words=table._replace(slot=self.values.slot, offset=self.stats.offset + 4 * stats_words),
            maker=lambda table: MakeSplitTable(problem.sequence_source(), table, self),
        )

    def _most_rows_in_a_tile(self) -> int:
        problem = self.problem
        has_one_token = problem.paged.indices or not problem.paged.cu_seqlens_q
        rows = self.shape.tile_rows
        return minimum(problem.gqa_group, rows) if has_one_token else rows

    def _most_tokens(self, most_queries: int) -> int:
        """Bounds the tokens in sequences of so many queries."""
        sequences = self.problem.args.sequences + SPARE_SEQUENCES
        return minimum(self.problem.q_len, most_queries * sequences)

    def _most_tiles(self, most_queries: int) -> int:
        problem, tokens = self.problem, self._most_tokens(most_queries)
        if problem.paged.indices or not problem.paged.cu_seqlens_q:
            return tokens * ceil_div(problem.gqa_group, self.shape.tile_rows)
        partial = minimum(problem.args.sequences + SPARE_SEQUENCES, tokens)
        return tokens * problem.gqa_group // self.shape.tile_rows + partial

    def tiling(self) -> Config:
        sizes: Config = {"kTileRows": self.shape.tile_rows, "kBlockKeys": self.shape.block_keys}
        return sizes | {"kTopK": self.problem.paged.indices is not None}

    def config(self) -> Config:
        return self.problem.config() | self.tiling()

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

    splits: PagedSplits

    def config(self) -> Config:
        return super().config() | self.splits.tiling()

    def params(self) -> Struct:
        problem, paged = self.splits.problem, self.splits.problem.paged
        window, is_invariant = paged.window_left, paged.batch_invariant
        block_bytes = self.splits.shape.block_keys * problem.key_bytes
        return super().params() | {
            "group": problem.gqa_group,
            "kv_heads": problem.kv_heads,
            "ctas": self.splits.shape.ctas,
            "most_queries": problem.q_len if self.splits.takes_prefills else MAX_QUERIES,
            "window": MAX_LENGTH if window == UNBOUNDED else min(window, MAX_LENGTH),
            "top_k": paged.indices.shape[1] if paged.indices else 0,
            "evict_first_blocks": MAX_EVICT_FIRST_BYTES // block_bytes,
            "invariant_splits": _INVARIANT_SPLITS if is_invariant else 0,
            "invariant_queries": _INVARIANT_QUERIES,
            "invariant_least_keys": _INVARIANT_SPLIT_KEYS,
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

    splits: PagedSplits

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
class PagedSplitKernel(Kernel):
    """A persistent kernel that takes SplitTiles from the table."""

    problem: PagedProblem
    splits: PagedSplits

    def launch(self) -> None:
        self.problem.plan.launch(self)
        self.problem.plan.launch(PagedCombine(self.splits))

    def definitions(self) -> str:
        return self.problem.mod_definitions(*self.problem.forward_mods())

    def config(self) -> Config:
        indices = self.problem.paged.indices
        return {
            **self.splits.config(),
            **MOD_TYPES,
            "Index": CPP_TYPES[indices.dtype if indices else torch.int32],
            "kValuesInKeys": self.problem.values_in_keys,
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

    def ctas(self) -> int:
        return minimum(self.splits.count, self.splits.shape.ctas)
