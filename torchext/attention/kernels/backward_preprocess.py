"""Computes each query's statistics for the backward passes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torchext.attention.examples import backward_example
from torchext.attention.kernels.backward import BackwardProblem
from torchext.attention.problem import column_slices, row_tensor
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import Struct


@dataclass
class BackwardPreprocess(Kernel):
    name = "ext_backward_preprocess"
    summary = "Computes rowsum(dO·O), and clears dQ's accumulator"
    header, struct = "attention/backward_preprocess.cuh", "BackwardPreprocess"

    problem: BackwardProblem

    def config(self) -> Config:
        return {
            "Element": CPP_TYPES[self.problem.args.q.dtype],
            "kAtoms": 4 * column_slices(self.problem.v_dim),
            "QueryBlocks": self.problem.query_blocks_type(),
        }

    def params(self) -> Struct:
        problem, args = self.problem, self.problem.args
        return {
            "out": row_tensor(args.out),
            "d_out": row_tensor(args.d_out),
            "lse": args.lse,
            "d_lse": args.d_lse,
            **problem.statistics(),
            **problem.accumulators(),
            "deltas": problem.deltas,
            "blocks": problem.query_blocks(),
            "dim": problem.v_dim,
            "lse_scale": 1.0 if problem.score else math.log2(math.e),
        }

    def grid(self) -> Grid:
        return Grid(ctas=self.problem.query_block_count(rows=32), threads=256)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield backward_example("one pass")
