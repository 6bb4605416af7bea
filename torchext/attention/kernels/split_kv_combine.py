"""Combines the results of split-KV attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from torchext.attention.args import AttentionArgs
from torchext.attention.examples import forward_example
from torchext.attention.problem import row_tensor
from torchext.runtime.kernel import Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.sizes import ceil_div, round_up

if TYPE_CHECKING:
    from torchext.attention.kernels.forward import ForwardProblem


@dataclass
class SplitKvCombine(Kernel):
    """With one split it has no CTAs, but is compiled for the step that will need it."""

    name = "ext_split_kv_combine"
    summary = "Combines the splits of decoding"
    header, struct = "attention/split_kv_combine.cuh", "SplitKvCombine"

    problem: "ForwardProblem"
    splits: int

    def __post_init__(self) -> None:
        problem = self.problem
        self.rows, self.stats, self.values = 0, None, None
        if self.splits > 1:  # each workspace costs the host some microseconds
            self.rows = problem.batch * problem.heads * problem.q_len
            parts = self.rows * self.splits
            stats_size = round_up(2 * parts, 8)
            self.stats = problem.plan.workspace([stats_size + parts * problem.v_dim], torch.float32)
            self.values = self.stats._replace(offset=4 * stats_size)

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


class TileSplitCombine(SplitKvCombine):
    name = "ext_tile_split_combine"
    summary = "Combines the splits of a forward that has few tiles and many keys"
    struct = "TileSplitCombine"

    def input(self) -> Struct:
        """Fills the AttentionOutput of the kernel that computes the splits."""
        assert self.values
        problem, row = self.problem, self.splits * self.problem.v_dim
        shape = problem.batch, problem.heads, problem.q_len, row
        strides = problem.heads * problem.q_len * row, problem.q_len * row, row, 1
        values = row_tensor(self.values.view(shape, strides)) | {"row_stride": I64(row)}
        return {"out": values, "lse": self.stats, "max_scores": None}

    def params(self) -> Struct:
        return {"results": super().params(), "elements": self.rows * self.problem.v_dim}

    def grid(self) -> Grid:
        return Grid(ctas=ceil_div(self.rows * self.problem.v_dim, 256), threads=256)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        q, (k, v) = torch.randn(1, 1, 40, 64).bfloat16(), torch.randn(2, 1, 1, 3500, 64).bfloat16()
        yield Example("one tile", "flex_attn", AttentionArgs(q, k, v), tolerance=0.01)
