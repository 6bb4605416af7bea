"""Splits K where a GEMM has too few tiles to fill the GPU evenly, and sums the parts."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.gemm.examples import ragged_example
from torchext.gemm.kernels.grouped import Epilogue
from torchext.gemm.kernels.mx import MxProblem
from torchext.runtime.kernel import Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div, maximum, minimum
from torchext.runtime.tensor_meta import TensorMeta

_MOST_SPLITS = 16
# A shorter part would not repay the sum's launch, or the filling of its own pipeline.
_LEAST_K, _LEAST_WEIGHTS = 512, 2**16
_THREADS = 256
# With few rows, in the time that a CTA takes for one element of K.
_TILE_COST, _SUM_COST, _SUMS_FOR_ONE = 640, 600, 1200
_MOST_ROWS_IN_WAVES = 128  # with more, the sums cost what even waves save


def choose_splits(
    problem: MxProblem, *, tile_tokens: int, tile_columns: int, ctas_per_sm: int
) -> int:
    """Prefers the most that run at once. With several groups, the host knows no tiles."""
    if problem.experts > 1:
        return 1
    tiles = problem.dense_tiles(tile_tokens=tile_tokens, tile_columns=tile_columns)
    most_for_k = problem.args.k_size // max(_LEAST_K, _LEAST_WEIGHTS // tile_columns)
    most_for_gpu = ctas_per_sm * problem.gpu.sms // tiles
    if most_for_gpu <= 1 and ctas_per_sm == 1 and problem.rows <= _MOST_ROWS_IN_WAVES:
        return _splits_for_even_waves(problem, tiles)
    return maximum(minimum(_MOST_SPLITS, most_for_k, most_for_gpu), 1)


def _splits_for_even_waves(problem: MxProblem, tiles: int) -> int:
    """A last wave of few tiles takes as long as a full one, and splitting makes the waves short."""

    def cost(splits: int) -> int:
        waves = ceil_div(tiles, problem.gpu.sms // splits)
        summing = _SUM_COST + splits * problem.rows * problem.columns // _SUMS_FOR_ONE
        return waves * (problem.args.k_size // splits + _TILE_COST) + (splits > 1) * summing

    return min((n for n in (1, 2, 3, 4, 6) if n <= problem.gpu.sms), key=cost)


def choose_summing_ctas(tiles: int, *, room: int, k_size: int) -> int:
    """Returns the size of a Hopper's cluster that splits K, so as to have up to `room` CTAs."""
    return next((n for n in (4, 2) if n * tiles <= room and n * _LEAST_K <= k_size), 1)


@dataclass
class SumKSplits(Kernel):
    name = "ext_sum_k_splits"
    summary = "Sums the parts of a quantised linear layer that has few tiles"
    header, struct = "gemm/sum_k_splits.cuh", "SumKSplits"

    problem: MxProblem
    splits: int
    parts: TensorMeta

    def config(self) -> Config:
        return self.problem.epilogue.config()

    def params(self) -> Struct:
        problem, bias = self.problem, self.problem.epilogue.bias
        return {
            "parts": self.parts,
            "end": problem.args.offs,
            "bias": bias,
            "bias_stride": I64(bias.broadcast_strides[1] if bias else 0),
            "out": problem.epilogue.out,
            "swiglu": problem.epilogue.params()["swiglu"],
            "rows": problem.rows,
            "columns": problem.columns,
            "splits": self.splits,
        }

    def grid(self) -> Grid:
        rows, width = self.problem.epilogue.out.shape
        return Grid(ctas=ceil_div(rows * width, _THREADS), threads=_THREADS)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield ragged_example("one tile", sizes=[20], w="mxfp4", columns=60, k_size=2400)


@contextlib.contextmanager
def summing(plan: Plan, problem: MxProblem, splits: int) -> Iterator[Epilogue]:
    """Gives the epilogue for a GEMM of so many splits, and then adds their sum to the plan."""
    if splits == 1:
        yield problem.epilogue
        return
    parts = plan.workspace((splits * problem.rows, problem.columns), torch.float32)
    yield Epilogue(parts)
    plan.launch(SumKSplits(problem, splits, parts))
