"""Rounds dQ's accumulator after a pass that fused dQ."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchext.attention.examples import backward_example
from torchext.attention.kernels.backward import BackwardProblem
from torchext.attention.problem import row_tensor
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import Struct


@dataclass
class BackwardPostprocess(Kernel):
    name = "ext_backward_postprocess"
    summary = "Scales and rounds dQ's accumulator"
    header, struct = "attention/backward_postprocess.cuh", "BackwardPostprocess"

    problem: BackwardProblem

    def config(self) -> Config:
        return {
            "Element": CPP_TYPES[self.problem.args.q.dtype],
            "QueryBlocks": self.problem.query_blocks_type(),
            "kQkDim": self.problem.qk_dim,
            "kDqAccDim": self.problem.dq_acc_dim,
        }

    def params(self) -> Struct:
        problem = self.problem
        return {
            "dq_acc": problem.dq_acc,
            "d_q": row_tensor(problem.d_q),
            "blocks": problem.query_blocks(),
            "scale": problem.scale,
        }

    def grid(self) -> Grid:
        return Grid(ctas=self.problem.query_block_count(rows=64), threads=128)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield backward_example("one pass")
