"""What the backward's kernels have in common."""

import abc
import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from torchext.attention import block_sources, splitting
from torchext.attention.args import BackwardArgs, rows_like
from torchext.attention.backward_passes import ALL_SEPARATE, Division, Pass
from torchext.attention.kernels.tile_table import QUERY_PADDING, SPARE_SEQUENCES
from torchext.attention.mods import functor
from torchext.attention.mods.functor import Functor
from torchext.attention.problem import Problem, TileShape, row_bytes, slice_width
from torchext.runtime.kernel import Config, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div, minimum, round_up
from torchext.runtime.tensor_meta import TensorMeta, contiguous

_MOST_QUERIES = 128  # of a tile or a step
_CONTROL_WORDS = 5  # of a BackwardControl, which starts with the passes' counters
_QUERY_TABLE_ROWS = 64  # kTileRows in csrc/attention/query_blocks.cuh


def _padded_q_len(args: BackwardArgs[TensorMeta]) -> int:
    """A packed call's last step may read the statistics of a whole step beyond its sequence."""
    padding = 0
    if args.is_packed:
        padding = QUERY_PADDING * (args.sequences + SPARE_SEQUENCES) + _MOST_QUERIES
    return round_up(args.q.shape[2] + padding, _MOST_QUERIES)


class BackwardProblem(Problem):
    """Adds the buffers and the source of blocks that all the passes share."""

    args: BackwardArgs[TensorMeta]

    def __init__(self, plan: Plan, args: BackwardArgs[TensorMeta], deterministic: bool) -> None:
        super().__init__(plan, args)
        # The entries of a batch that shares its keys add to one dK and dV, in any order.
        self.adds_batch = not deterministic and args.k.shape[0] == args.v.shape[0] < self.batch
        kv_batch = 1 if self.adds_batch else self.batch
        self.padded_q_len, self.dq_acc_dim = _padded_q_len(args), round_up(self.qk_dim, 64)
        self.d_q, self.d_k, self.d_v = (
            plan.buffer(rows_like(each, each.shape[3], batch))
            for each, batch in ((args.q, self.batch), (args.k, kv_batch), (args.v, kv_batch))
        )
        self.table_gradients = [
            plan.workspace(self.tables[slot].shape, torch.float32, zeroed=True)
            for slot in args.learned
        ]
        first = len(self.tables)
        self._gradient_slots = tuple((slot, first + i) for i, slot in enumerate(args.learned))
        self.tables += self.table_gradients
        self.padded_queries = self.batch * self.heads * self.padded_q_len
        # Not every width of step divides the padding.
        readable = self.padded_queries + _MOST_QUERIES
        self.stats = plan.workspace((readable, 2), torch.float32)
        self.row_maxima = plan.workspace((readable + _CONTROL_WORDS,), torch.float32)
        self.control = self.row_maxima._replace(offset=4 * readable)
        self.deltas = args.sinks and plan.workspace(args.lse.shape, torch.float32)
        self.dq_acc: TensorMeta | None = None  # if a pass fuses dQ
        self.blocks = block_sources.by_position(self)
        self.splits: splitting.Splits | None = None  # of the passes that keep keys resident
        self.dkv_acc: TensorMeta | None = None  # if the splits add to one
        self.k_results, self.v_results = self.d_k, self.d_v

    def split_keys_tiles(self, rows: int) -> None:
        """Does so if that is quicker. dK and dV then go to workspaces.

        Where dQ is added in any order, so are the splits. Otherwise each has its own place.
        """
        work = self.work(TileShape(rows, by_keys=True))
        costs = splitting.backward_with_dq(self.dq_acc_dim) if self.dq_acc else splitting.BACKWARD
        self.splits = splitting.choose(work, costs, self.gpu.sms)
        if self.adds_batch:
            self.splits = self.splits or splitting.Splits(heads=1, blocks=1)
        if not self.splits:
            return
        adds = self.adds_batch or self.dq_acc is not None
        places = 1 if adds else self.splits.total
        k, v = (
            contiguous((*each.shape[:3], places * each.shape[3]), torch.float32, each.device)
            for each in (self.d_k, self.d_v)
        )
        k_vectors, v_vectors = (ceil_div(math.prod(each.shape), 4) for each in (k, v))
        both = self.plan.workspace((k_vectors + v_vectors, 4), torch.float32)
        self.k_results = k._replace(slot=both.slot)
        self.v_results = v._replace(slot=both.slot, offset=16 * k_vectors)
        self.dkv_acc = both if adds else None

    def accumulators(self) -> Struct:
        """Fills the members for what has to be cleared."""
        return {
            "dq_acc": self.dq_acc,
            "dkv_acc": self.dkv_acc,
            "dkv_vectors": I64(self.dkv_acc.shape[0] if self.dkv_acc else 0),
            "dq_acc_dim": self.dq_acc_dim if self.dq_acc else 0,
        }

    @property
    def is_plain(self) -> bool:
        """Whether at most lengths, diagonals and windows change its scores."""
        return not (self.score or self.mask or self.lists or self.args.dropout_p > 0)

    def splits_of(self, gradients: Pass) -> splitting.Splits | None:
        return self.splits if gradients.kv_stationary else None

    def mods(self, gradients: Pass) -> tuple[Functor, Functor]:
        """Writes the functors of a pass. The one with dK also has the captures' gradients."""
        slots = self._gradient_slots if gradients.dk else ()
        kv_stationary = gradients.kv_stationary
        score = functor.generate_derivative(self.score, self.indices(), kv_stationary, slots)
        return score, self.functor("MaskMod", self.mask, kv_stationary=kv_stationary)

    def pass_config(self, gradients: Pass, rows: int, columns: int) -> Config:
        return self.tiled_config(is_split=bool(self.splits_of(gradients))) | {
            "Blocks": self.blocks.cpp_type,
            "kKvStationary": gradients.kv_stationary,
            "kQkGradient": gradients.has_qk_gradient,
            "kVGradient": gradients.dv,
            "kAddsSplits": gradients.kv_stationary and self.dkv_acc is not None,
            "kFusedDq": gradients.fuses_dq,
            "kRows": rows,
            "kColumns": columns,
        }

    def query_blocks_type(self) -> str:
        return "PackedQueryBlocks" if self.is_packed else "DenseQueryBlocks"

    def query_blocks(self) -> Struct:
        """Fills that type."""
        sizes: Struct = {
            "heads": self.heads,
            "q_len": self.q_len,
            "padded_q_len": self.padded_q_len,
        }
        return sizes | {"table": self.tile_table(_QUERY_TABLE_ROWS)} if self.is_packed else sizes

    def query_block_count(self, rows: int) -> int:
        if self.is_packed:
            return self.tile_count(TileShape(_QUERY_TABLE_ROWS)) * (_QUERY_TABLE_ROWS // rows)
        return self.padded_queries // rows

    def statistics(self) -> Struct:
        return {"stats": self.stats, "row_maxima": self.row_maxima, "control": self.control}

    def inputs(self) -> Struct:
        """Fills a BackwardInputs."""
        return {
            **self.sizes_and_extras(),
            **self.statistics(),
            "padded_q_len": self.padded_q_len,
            "scale": self.scale,
            "log2_scale": self.log2_scale,
            "mod_args": self.mod_args(),
        }

    def resident_row_bytes(self, gradients: Pass) -> int:
        """Returns the shared memory for each row of a pass's tile. dV alone needs no V."""
        return row_bytes(self.qk_dim) + gradients.has_qk_gradient * row_bytes(self.v_dim)

    def accumulator_registers(self, gradients: Pass, columns: int) -> int:
        """Counts a thread's registers for one fragment of the gradients, of S and of dP."""
        widths = columns
        if gradients.has_qk_gradient:
            widths += slice_width(self.qk_dim) + columns
        if gradients.dv:
            widths += slice_width(self.v_dim)
        return widths // 2


def is_light(score: Functor) -> bool:
    return score.cost <= 18 and score.kept_registers <= 6


def accumulator_budget(score: Functor) -> int:
    """Returns the registers of a thread that a mod leaves for accumulators."""
    return 192 if is_light(score) else 160


class Tiling(NamedTuple):
    rows: int
    columns: int
    threads: int
    shared_bytes: int
    config: Config


@dataclass
class BackwardKernel(Kernel):
    """One pass: a tile of rows stays resident, and blocks of columns stream past it."""

    is_persistent: ClassVar[bool]
    divisions: ClassVar[tuple[Division, ...]]  # the quickest first

    problem: BackwardProblem
    gradients: Pass
    tiling: Tiling
    ordinal: int  # among the passes

    @staticmethod
    @abc.abstractmethod
    def fit(problem: BackwardProblem, gradients: Pass, least_columns: int) -> Tiling | None:
        """Returns the best tiling of a pass, or None if none fits."""

    @abc.abstractmethod
    def operand(self, tensor: TensorMeta, box_rows: int) -> Any: ...

    @classmethod
    def passes(cls, problem: BackwardProblem, deterministic: bool) -> list["BackwardKernel"]:
        for passes, least_columns in [ALL_SEPARATE] if problem.is_wide else cls.divisions:
            fuses_dq = any(each.fuses_dq for each in passes)
            if (fuses_dq and deterministic) or (len(passes) == 1 and problem.qk_dim > 128):
                continue
            tilings = {each: cls.fit(problem, each, least_columns) for each in passes}
            if all(tilings.values()):
                numbered = enumerate(tilings.items())
                return [cls(problem, each, tiling, i) for i, (each, tiling) in numbered if tiling]
        raise NotImplementedError(
            f"ext::flex_attn_backward: {problem.gpu.name} has too little shared memory"
        )

    def is_independent(self) -> bool:
        return self.ordinal > 0

    @property
    def tile(self) -> TileShape:
        splits = self.problem.splits_of(self.gradients)
        by_keys = self.gradients.kv_stationary
        return TileShape(self.tiling.rows, by_keys, splits=splits.total if splits else 1)

    def scheduler(self) -> Struct:
        control, splits = self.problem.control, self.problem.splits_of(self.gradients)
        counter = control._replace(offset=control.offset + 4 * self.ordinal)
        tiles = self.problem.tile_scheduler(self.tile, counter if self.is_persistent else None)
        return splits.scheduler(tiles) if splits else tiles

    def symbol(self) -> str:
        return self.name.replace("backward", self.gradients.name)

    def definitions(self) -> str:
        return self.problem.mod_definitions(*self.problem.mods(self.gradients))

    def config(self) -> Config:
        tiling = self.tiling
        config = self.problem.pass_config(self.gradients, tiling.rows, tiling.columns)
        return {**config, "kSinks": False, "Sink": "f32", **tiling.config}  # lse has the sinks

    def params(self) -> Struct:
        problem, args, kv_stationary = self.problem, self.problem.args, self.gradients.kv_stationary
        of_keys, of_queries = (args.k, args.v), (args.q, args.d_out)
        rows, columns = (of_keys, of_queries) if kv_stationary else (of_queries, of_keys)
        return {
            "qk_rows": self.operand(rows[0], self.tiling.rows),
            "v_rows": self.operand(rows[1], self.tiling.rows),
            "qk_columns": self.operand(columns[0], self.tiling.columns),
            "v_columns": self.operand(columns[1], self.tiling.columns),
            "d_qk": problem.rows(problem.k_results if kv_stationary else problem.d_q),
            "d_v": problem.rows(problem.v_results),
            "dq_acc": problem.dq_acc,
            "scheduler": self.scheduler(),
            "blocks": problem.blocks.params,
            "in": problem.inputs(),
        }

    def grid(self) -> Grid:
        tiles = self.problem.tile_count(self.tile)
        ctas = minimum(tiles, self.problem.gpu.sms) if self.is_persistent else tiles
        return Grid(ctas=ctas, threads=self.tiling.threads, shared_bytes=self.tiling.shared_bytes)
