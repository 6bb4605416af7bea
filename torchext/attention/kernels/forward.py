"""What the forward kernels have in common."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar

from torchext.attention import splitting
from torchext.attention.args import FP8, AttentionArgs, Wanted, forward_results
from torchext.attention.block_sources import BlockSource
from torchext.attention.kernels.split_kv_combine import TileSplitCombine
from torchext.attention.mods.functor import Functor
from torchext.attention.problem import Problem
from torchext.runtime.kernel import Config, Kernel
from torchext.runtime.params import Struct, TensorMap
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import minimum
from torchext.runtime.tensor_meta import TensorMeta

_LAUNCH_KEYS = 1024  # that a tile passes in the time of a further launch
STEP_SLOTS = 8  # kSteps in the persistent kernels
BOOKKEEPING_BYTES = 1024  # their steps and barriers


class ForwardProblem(Problem):
    """paged/problem.py overrides all that concerns the source of keys."""

    page_alignment = 0  # for a paged cache, a power of two that divides its pages
    has_fp8_cache = False

    def __init__(self, plan: Plan, args: AttentionArgs[TensorMeta], wanted: Wanted) -> None:
        super().__init__(plan, args)
        self.wanted, self.wants_max_scores = wanted, wanted == "max_scores"
        self.results = self.allocate_results()

    def allocate_results(self) -> list[TensorMeta]:
        return [self.plan.buffer(each) for each in forward_results(self.args, self.wanted)]

    def config(self) -> Config:
        config = super().config()
        output = "bf16" if self.args.q.dtype == FP8 else config["Element"]
        paging: Config = {"kPaged": False, "Pages": "NoPages", "kFp8Cache": False}
        return config | paging | {"kMaxScores": self.wants_max_scores, "Output": output}

    def page_table(self) -> Struct:
        return {}

    def key_rows(self, tensor: TensorMeta) -> Struct:
        """Fills the RowTensor of k or v."""
        return self.rows(tensor)

    def box_rows(self, keys: int) -> int:
        """Returns how many of a block's keys one TMA box has."""
        return keys

    def key_map(self, tensor: TensorMeta, keys: int) -> TensorMap:
        """Describes k or v, for blocks of so many keys."""
        return self.tensor_map(tensor, box_rows=keys)

    def paged_block_bytes(self, keys: int) -> int:
        """Returns the size of a PagedBlock."""
        return 8 * (keys // self.box_rows(keys) + 1) if self.page_alignment else 0

    def tma_limitation(self) -> str | None:
        if self.has_fp8_cache:
            return "does not widen an FP8 cache"
        return "needs pages of a multiple of 8 keys" if self.page_alignment == 1 else None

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

    def __post_init__(self) -> None:
        problem, self.splits, self.combine = self.problem, None, None
        if not (problem.is_packed or problem.has_scales or problem.args.q.dtype == FP8):
            work = problem.work(self.tile_rows, False, _LAUNCH_KEYS)
            self.splits = splitting.choose(work, problem.gpu.sms)
        if self.splits:
            self.combine = TileSplitCombine(problem, self.splits.total)

    def launch(self) -> None:
        self.problem.plan.launch(self)
        if self.combine:
            self.problem.plan.launch(self.combine)

    @abc.abstractmethod
    def mods(self) -> tuple[Functor, ...]: ...

    @abc.abstractmethod
    def operands(self) -> dict[str, Any]:
        """Fills the members q, k and v."""

    def definitions(self) -> str:
        return self.problem.mod_definitions(*self.mods())

    def config(self) -> Config:
        return self.problem.tiled_config(is_split=bool(self.splits)) | {
            "Blocks": self.blocks.cpp_type
        }

    def params(self) -> Struct:
        problem = self.problem
        scheduler = problem.tile_scheduler(
            rows=self.tile_rows,
            is_persistent=self.is_persistent,
            ctas_per_sm=1 if self.is_persistent else 2,
        )
        return {
            **self.operands(),
            "output": self.combine.input() if self.combine else problem.output(),
            **problem.sizes_and_extras(),
            "scheduler": self.splits.scheduler(scheduler) if self.splits else scheduler,
            "blocks": self.blocks.params,
            "log2_scale": problem.log2_scale,
            "mod_args": problem.mod_args(),
            "pages": problem.page_table(),
        }

    def ctas(self) -> int:
        problem = self.problem
        tiles = problem.tile_count(self.tile_rows) * (self.splits.total if self.splits else 1)
        return minimum(tiles, problem.gpu.sms) if self.is_persistent else tiles
