"""What the forward kernels have in common."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar

from torchext.attention.args import FP8, AttentionArgs, Wanted, forward_results
from torchext.attention.block_sources import BlockSource
from torchext.attention.mods.functor import Functor
from torchext.attention.problem import Problem
from torchext.runtime.kernel import Config, Kernel
from torchext.runtime.params import Struct
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import minimum
from torchext.runtime.tensor_meta import TensorMeta

STEP_SLOTS = 8  # kSteps in the persistent kernels
BOOKKEEPING_BYTES = 1024  # their steps and barriers


class ForwardProblem(Problem):
    def __init__(self, plan: Plan, args: AttentionArgs[TensorMeta], wanted: Wanted) -> None:
        super().__init__(plan, args)
        self.results = [plan.buffer(each) for each in forward_results(args, wanted)]
        self.wants_max_scores = wanted == "max_scores"

    def config(self) -> Config:
        config = super().config()
        output = "bf16" if self.args.q.dtype == FP8 else config["Element"]
        return config | {"kMaxScores": self.wants_max_scores, "Output": output}

    def output(self) -> Struct:
        """Fills an AttentionOutput."""
        out, lse, max_scores, *_ = *self.results, None, None
        assert out
        return {"out": self.rows(out), "lse": lse, "max_scores": max_scores}


@dataclass
class ForwardKernel(Kernel):
    problem: ForwardProblem

    @classmethod
    @abc.abstractmethod
    def add_to(cls, problem: ForwardProblem) -> None:
        """Chooses the tiles, and adds this launch to the plan with any that it needs."""


@dataclass
class TiledForward(ForwardKernel):
    """A kernel in which a CTA takes a tile of queries past the blocks of keys that it sees."""

    is_persistent: ClassVar[bool] = True
    blocks: BlockSource
    tile_rows: int

    @abc.abstractmethod
    def mods(self) -> tuple[Functor, ...]: ...

    @abc.abstractmethod
    def operands(self) -> dict[str, Any]:
        """Fills the members q, k and v."""

    def definitions(self) -> str:
        return self.problem.mod_definitions(*self.mods())

    def config(self) -> Config:
        return self.problem.tiled_config() | {"Blocks": self.blocks.cpp_type}

    def params(self) -> Struct:
        problem = self.problem
        scheduler = problem.tile_scheduler(
            rows=self.tile_rows,
            is_persistent=self.is_persistent,
            ctas_per_sm=1 if self.is_persistent else 2,
        )
        return {
            **self.operands(),
            "output": problem.output(),
            **problem.sizes_and_extras(),
            "scheduler": scheduler,
            "blocks": self.blocks.params,
            "log2_scale": problem.log2_scale,
            "mod_args": problem.mod_args(),
        }

    def ctas(self) -> int:
        problem = self.problem
        tiles = problem.tile_count(self.tile_rows)
        return minimum(tiles, problem.gpu.sms) if self.is_persistent else tiles
