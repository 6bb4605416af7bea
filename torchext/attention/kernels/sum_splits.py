"""Sums dK and dV after a backward whose tiles were split."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchext.attention.examples import split_backward_example
from torchext.attention.kernels.backward import BackwardProblem
from torchext.attention.problem import row_tensor
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import Struct
from torchext.runtime.sizes import ceil_div

_WARPS = 8


@dataclass
class SumSplits(Kernel):
    name = "ext_backward_sum_splits"
    summary = "Sums the splits of dK and dV"
    header, struct = "attention/sum_splits.cuh", "SumSplits"

    problem: BackwardProblem

    @property
    def rows(self) -> int:
        return self.problem.d_k.shape[0] * self.problem.kv_heads * self.problem.kv_len

    def is_independent(self) -> bool:
        return self.problem.dq_acc is not None  # it then follows the kernel that rounds dQ

    def config(self) -> Config:
        problem = self.problem
        element = CPP_TYPES[problem.args.q.dtype]
        return {"Element": element, "kQkDim": problem.qk_dim, "kVDim": problem.v_dim}

    def params(self) -> Struct:
        problem = self.problem
        assert problem.splits
        return {
            "k_splits": problem.k_results,
            "v_splits": problem.v_results,
            "d_k": row_tensor(problem.d_k),
            "d_v": row_tensor(problem.d_v),
            "rows": self.rows,
            "heads": problem.kv_heads,
            "keys": problem.kv_len,
            "splits": 1 if problem.dkv_acc else problem.splits.total,
        }

    def grid(self) -> Grid:
        return Grid(ctas=ceil_div(self.rows, _WARPS), threads=32 * _WARPS)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield split_backward_example()
