"""Computes the softmax's statistics again for the rows whose lse is too large to hold them."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchext.attention.backward_passes import DQ
from torchext.attention.examples import backward_example
from torchext.attention.kernels.backward import BackwardProblem
from torchext.attention.problem import row_bytes, row_tensor
from torchext.runtime.kernel import Config, Example, Grid, Kernel
from torchext.runtime.params import Struct
from torchext.runtime.sizes import minimum

_ROWS, _COLUMNS, _CTAS_PER_SM = 64, 32, 2


@dataclass
class RowStatistics(Kernel):
    name = "ext_row_statistics"
    summary = "Recomputes the maximum and the sum of rows with huge scores"
    header, struct = "sm80/row_statistics.cuh", "sm80::RowStatistics"

    problem: BackwardProblem

    def definitions(self) -> str:
        return self.problem.mod_definitions(*self.problem.mods(DQ))

    def config(self) -> Config:
        unused: Config = {"kVDim": 0, "kDropout": False, "kReadsAhead": False}
        return self.problem.pass_config(DQ, _ROWS, _COLUMNS) | unused

    def params(self) -> Struct:
        problem = self.problem
        return {
            "q": row_tensor(problem.args.q),
            "k": row_tensor(problem.args.k),
            "scheduler": {
                "counter": None,
                "tiles": problem.padded_queries // _ROWS,
                "q_tiles": problem.padded_q_len // _ROWS,
                "section_heads": 1,
                "last_section_heads": 1,
            },
            "blocks": problem.blocks.params,
            "in": problem.inputs(),
        }

    def grid(self) -> Grid:
        problem = self.problem
        staged = _COLUMNS * sum(mod.column_bytes for mod in problem.mods(DQ))
        return Grid(
            ctas=minimum(problem.padded_queries // _ROWS, _CTAS_PER_SM * problem.gpu.sms),
            threads=2 * _ROWS,
            shared_bytes=(_ROWS + _COLUMNS) * row_bytes(problem.qk_dim) + staged + 256,
            ctas_per_sm=_CTAS_PER_SM,
        )

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield backward_example("huge scores", dim=64, score_mod=lambda s, b, h, q, kv: s - 2e4)
