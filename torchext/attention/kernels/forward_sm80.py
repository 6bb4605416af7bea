"""Attention's forward on mma.sync, for what a GPU has no kernel of its own for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torchext.attention import block_sources
from torchext.attention.args import FP8
from torchext.attention.block_sources import Tile
from torchext.attention.examples import forward_example, mods_example, packed_example
from torchext.attention.kernels.forward import ForwardProblem, TiledForward
from torchext.attention.mods.functor import Functor
from torchext.attention.paged.examples import prefill_example
from torchext.attention.problem import column_slices, row_bytes, slice_width
from torchext.runtime.device import GENERATIONS
from torchext.runtime.kernel import Config, Example, Grid
from torchext.runtime.sizes import round_up


class _Tiling(NamedTuple):
    tile: Tile
    shared_bytes: int


def _fragments(rows: int) -> int:
    """Counts a warp's fragments of 16 rows."""
    return 2 if rows == 128 else 1


def _choose_tiling(problem: ForwardProblem) -> _Tiling:
    """Takes the largest tile whose accumulator and scores leave registers for the mods."""
    score, mask = problem.forward_mods()
    has_light_mods = max(score.cost, mask.cost) <= 12 and score.kept_registers <= 4
    budget = 192 if has_light_mods and not problem.has_fp8_cache else 160
    qk_row, v_row = row_bytes(problem.qk_dim), row_bytes(problem.v_dim)
    for rows, keys in ((128, 128), (128, 64), (64, 64), (64, 32), (32, 32)):
        columns = round_up(keys * (score.column_bytes + mask.column_bytes) + 32, 128)
        size = rows * qk_row + keys * (qk_row + v_row) + columns
        if problem.has_fp8_cache:  # its rows arrive in buffers of their own
            size += keys * (row_bytes(problem.qk_dim, 1) + row_bytes(problem.v_dim, 1))
        registers = _fragments(rows) * (slice_width(problem.v_dim) + keys) // 2
        if size <= problem.gpu.shared_bytes and registers <= budget:
            break
    return _Tiling(Tile(rows, keys), size)


@dataclass
class ForwardSm80(TiledForward):
    name = "ext_flex_attn_sm80"
    summary = "Attention's forward in bf16 or fp16"
    header, struct = "sm80/attention_forward.cuh", "sm80::AttentionForward"
    gpus: ClassVar[tuple[str, ...]] = ("sm80",)
    is_persistent = False

    tiling: _Tiling

    @classmethod
    def limitation(cls, problem: ForwardProblem) -> str | None:
        return "takes no FP8" if problem.args.q.dtype == FP8 else None

    @classmethod
    def add_to(cls, problem: ForwardProblem) -> None:
        tiling, blocks = block_sources.by_rows(problem, _choose_tiling)
        cls(problem, blocks, tile_rows=tiling.tile.rows, tiling=tiling).launch()

    def mods(self) -> tuple[Functor, ...]:
        return self.problem.forward_mods()

    def config(self) -> Config:
        tile = self.tiling.tile
        return super().config() | {
            "kRows": tile.rows,
            "kKeys": tile.keys,
            "kFragments": _fragments(tile.rows),
            "kSlices": column_slices(self.problem.v_dim),
        }

    def operands(self) -> dict[str, Any]:
        problem, args = self.problem, self.problem.args
        return {
            "q": problem.rows(args.q),
            "k": problem.key_rows(args.k),
            "v": problem.key_rows(args.v),
        }

    def grid(self) -> Grid:
        rows = self.tiling.tile.rows
        threads = 2 * rows // _fragments(rows) * column_slices(self.problem.v_dim)
        return Grid(ctas=self.ctas(), threads=threads, shared_bytes=self.tiling.shared_bytes)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield forward_example("causal", sms, dim=96, causal=True)
        yield mods_example(sms, dim=32)
        yield packed_example(sms)
        yield forward_example("wide heads", sms=1, dim=512, q_len=100, causal=True)


class PagedForwardSm80(ForwardSm80):
    name = "ext_paged_attn_sm80"
    summary = "Paged prefill that TMA cannot load: small pages, and FP8 caches"
    gpus = GENERATIONS

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield prefill_example(cache_type=FP8)
