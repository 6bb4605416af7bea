"""Computes the softmax's statistics again for the rows whose lse is too large to hold them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from torchext.attention.backward_passes import DQ
from torchext.attention.examples import backward_example
from torchext.attention.kernels.backward import BackwardProblem
from torchext.attention.problem import TileShape, row_bytes
from torchext.runtime.device import BLACKWELL, HOPPER
from torchext.runtime.kernel import Config, Example, Grid, Kernel
from torchext.runtime.params import Struct
from torchext.runtime.sizes import minimum

_COLUMNS = 32


@dataclass
class RowStatistics(Kernel):
    name = "ext_row_statistics"
    summary = "Recomputes the maximum and the sum of rows with huge scores"
    header, struct = "sm80/row_statistics.cuh", "sm80::RowStatistics"
    gpus: ClassVar[tuple[str, ...]] = ("sm80", *HOPPER)
    tile_rows: ClassVar[int] = 64
    ctas_per_sm: ClassVar[int] = 2

    problem: BackwardProblem

    def definitions(self) -> str:
        return self.problem.mod_definitions(*self.problem.mods(DQ))

    def config(self) -> Config:
        unused: Config = {"kVDim": 0, "kDropout": False, "kReadsAhead": False}
        return self.problem.pass_config(DQ, self.tile_rows, _COLUMNS) | unused

    def _tiles(self) -> int:
        if self.problem.is_packed:
            return self.problem.tile_count(TileShape(self.tile_rows))
        return self.problem.padded_queries // self.tile_rows

    def _scheduler(self) -> Struct:
        if self.problem.is_packed:
            return self.problem.tile_scheduler(TileShape(self.tile_rows), counter=None)
        return {
            "counter": None,
            "heads": self.problem.heads,
            "section_heads": 1,
            "tiles": self._tiles(),
            "tiles_per_head": self.problem.padded_q_len // self.tile_rows,
            "last_section_heads": 1,
        }

    def params(self) -> Struct:
        problem = self.problem
        return {
            "q": problem.rows(problem.args.q),
            "k": problem.rows(problem.args.k),
            "scheduler": self._scheduler(),
            "blocks": problem.blocks.params,
            "in": problem.inputs(),
        }

    def grid(self) -> Grid:
        problem = self.problem
        staged = _COLUMNS * sum(mod.column_bytes for mod in problem.mods(DQ))
        return Grid(
            ctas=minimum(self._tiles(), self.ctas_per_sm * problem.gpu.sms),
            threads=2 * self.tile_rows,
            shared_bytes=(self.tile_rows + _COLUMNS) * row_bytes(problem.qk_dim) + staged + 512,
            ctas_per_sm=self.ctas_per_sm,
        )

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield backward_example("huge scores", dim=64, score_mod=lambda s, b, h, q, kv: s - 2e4)


class RowStatisticsSm100(RowStatistics):
    name = "ext_row_statistics_sm100"
    header, struct = "sm100/row_statistics.cuh", "sm100::RowStatistics"
    gpus = BLACKWELL
    self_check = "attention_backward"
    tile_rows, ctas_per_sm = 128, 1
