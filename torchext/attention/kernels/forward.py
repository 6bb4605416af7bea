"""What the forward kernels have in common."""

import abc
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torchext.attention import splitting
from torchext.attention.args import FP8, AttentionArgs, Wanted, forward_results
from torchext.attention.block_sources import BlockSource
from torchext.attention.kernels.split_kv_combine import TileSplitCombine
from torchext.attention.mods.functor import Functor
from torchext.attention.problem import Problem, TileShape
from torchext.runtime.kernel import Config, Kernel
from torchext.runtime.params import WORK_COUNTER, Struct, TensorMap
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import minimum
from torchext.runtime.tensor_meta import TensorMeta

PACKED_HEADS = 4, 2  # that a tile may have, the best first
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


def choose_tile_heads(problem: ForwardProblem, rows: int) -> int:
    """Packs heads that share keys, unless they would differ in their blocks or staged columns."""
    score, _ = problem.forward_mods(streams=True)
    if (
        problem.has_lists_by_head
        or (problem.mask and problem.mask.reads("head"))
        or (problem.score and problem.score.reads("head") and score.column_bytes)
    ):
        return 1
    group = problem.gqa_group
    for heads in PACKED_HEADS:
        if group % heads == 0:
            return heads
        # Spare warps cost less than spare rows. A packed sequence must not depend on the others.
        if group > heads // 2 and not problem.is_packed and problem.q_len <= rows // heads:
            return heads
    return 1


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
    tile_heads: int = field(default=1, kw_only=True)  # which share those rows

    def __post_init__(self) -> None:
        problem, self.splits, self.combine = self.problem, None, None
        self.tile = TileShape(self.tile_rows // self.tile_heads, heads=self.tile_heads)
        if not (problem.is_packed or problem.has_scales or problem.args.q.dtype == FP8):
            work = problem.work(self.tile)
            self.splits = splitting.choose(work, splitting.FORWARD, problem.gpu.sms)
        if self.splits:
            self.combine = TileSplitCombine(problem, self.splits.total)
            self.tile = self.tile._replace(splits=self.splits.total)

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
        config = self.problem.tiled_config(is_split=bool(self.splits))
        if self.tile_heads > 1:
            config["Scheduler"] = f"HeadPackScheduler<{config['Scheduler']}, {self.tile_heads}>"
        return config | {"Blocks": self.blocks.cpp_type}

    def head_packing(self) -> Config:
        """Returns the Config of csrc/attention/head_packing.cuh."""
        has_spare_warps = self.tile_heads > 1 and self.problem.gqa_group % self.tile_heads != 0
        return {"kTileHeads": self.tile_heads, "kSpareWarps": has_spare_warps}

    def scheduler(self) -> Struct:
        counter, ctas_per_sm = (WORK_COUNTER, 1) if self.is_persistent else (None, 2)
        scheduler = self.problem.tile_scheduler(self.tile, counter, ctas_per_sm)
        if self.splits:
            scheduler = self.splits.scheduler(scheduler)
        return {"counter": counter, "tiles": scheduler} if self.tile_heads > 1 else scheduler

    def params(self) -> Struct:
        problem = self.problem
        return {
            **self.operands(),
            "output": self.combine.input() if self.combine else problem.output(),
            **problem.sizes_and_extras(),
            "scheduler": self.scheduler(),
            "blocks": self.blocks.params,
            "log2_scale": problem.log2_scale,
            "mod_args": problem.mod_args(),
            "pages": problem.page_table(),
        }

    def ctas(self) -> int:
        problem = self.problem
        tiles = problem.tile_count(self.tile)
        return minimum(tiles, problem.gpu.sms) if self.is_persistent else tiles
