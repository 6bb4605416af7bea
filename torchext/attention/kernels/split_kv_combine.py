"""Combines the results of split-KV decoding."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.attention.examples import forward_example
from torchext.attention.kernels.forward import ForwardProblem
from torchext.runtime.kernel import Config, Example, Grid, Kernel
from torchext.runtime.params import Struct
from torchext.runtime.sizes import ceil_div


@dataclass
class SplitKvCombine(Kernel):
    """With one split it has no CTAs, but is compiled for the step that will need it."""

    name = "ext_split_kv_combine"
    summary = "Combines the splits of decoding"
    header, struct = "attention/split_kv_combine.cuh", "SplitKvCombine"

    problem: ForwardProblem
    splits: int

    def __post_init__(self) -> None:
        problem = self.problem
        self.rows, self.stats, self.values = 0, None, None
        if self.splits > 1:  # even an empty workspace would cost the host some microseconds
            self.rows = problem.batch * problem.heads * problem.q_len
            self.stats, self.values = (
                problem.plan.workspace((self.rows, self.splits, width), torch.float32)
                for width in (2, problem.v_dim)
            )

    def config(self) -> Config:
        return self.problem.config()

    def params(self) -> Struct:
        return {
            "output": self.problem.output(),
            **self.problem.sizes_and_extras(),
            "stats": self.stats,
            "values": self.values,
            "splits": self.splits,
        }

    def grid(self) -> Grid:
        return Grid(ctas=self.rows * ceil_div(self.problem.v_dim, 32), threads=256)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield forward_example("many keys", sms=1, q_len=1, kv_len=1700)
