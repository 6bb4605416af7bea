"""What the GEMM kernels that upcast MX weights share. Only a group's mean size is known here."""

import abc
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from torchext.gemm.grouped_args import RaggedMatmulArgs
from torchext.gemm.kernels.grouped import Epilogue, Schedule
from torchext.quant.formats import QuantFormat
from torchext.quant.groups import GroupFilter
from torchext.quant.kernels.rows import ScaleRows
from torchext.quant.swizzle import TILE_BYTES
from torchext.runtime.device import Gpu
from torchext.runtime.kernel import Config, Grid, Kernel
from torchext.runtime.params import Struct
from torchext.runtime.sizes import ceil_div, round_up
from torchext.runtime.tensor_meta import TensorMeta

# Mean rows of a group. Memory is the limit up to the first, and arithmetic from the second on.
FEW_TOKENS, MANY_TOKENS = 8, 192
_BARRIER_BYTES = 512


@dataclass
class MxProblem:
    """A checked call of `ragged_matmul`."""

    gpu: Gpu
    args: RaggedMatmulArgs[TensorMeta]
    epilogue: Epilogue
    has_settled_offsets: bool = False  # see Schedule
    runs_beside_previous: bool = False  # on Hopper, where it is one launch

    def __post_init__(self) -> None:
        self.rows, (self.experts, _, self.columns) = self.args.x.shape[0], self.args.w.shape
        self.weights = self.args.w.transposed()  # [E, N, K]
        self.token_parts = 2 if self.args.x.dtype == torch.float16 else 1  # bf16 hi and lo

    @property
    def weight_format(self) -> QuantFormat:
        assert self.args.w_format
        return self.args.w_format

    @property
    def scale_bytes(self) -> int:
        """Those of 128 rows, for 128 of K, in shared memory."""
        return TILE_BYTES * max(self.weight_format.scale_words, 1)

    @property
    def has_few_tokens(self) -> bool:
        return self.rows <= FEW_TOKENS * self.experts

    @property
    def has_many_tokens(self) -> bool:
        return self.rows >= MANY_TOKENS * self.experts

    def dense_tiles(self, *, tile_tokens: int, tile_columns: int) -> int:
        return ceil_div(self.rows, tile_tokens) * ceil_div(self.columns, tile_columns)

    def fills_half_at_most(self, *, tile_tokens: int, tile_columns: int) -> bool:
        """Of the SMs. Smaller tiles then cost less than splitting K does."""
        tiles = self.dense_tiles(tile_tokens=tile_tokens, tile_columns=tile_columns)
        return self.experts == 1 and 2 * tiles <= self.gpu.sms

    def token_rows(self) -> ScaleRows:
        """Describes MX tokens."""
        args = self.args
        assert args.x_format
        return ScaleRows(
            "ragged_matmul",
            plain_shape=(self.rows, args.k_size // args.x_format.block_size),
            scales=args.x_scale,
            is_swizzled=True,
            offs=args.offs,
            given_tiles=args.x_scale_tiles(),
        )


class Tile(NamedTuple):
    rows: int  # of the weights
    tokens: int
    threads: int
    ctas_per_sm: int
    shared_bytes: int
    config: Config
    summing_ctas: int = 1  # a cluster of so many splits K, and adds up the parts itself
    splits_in_workspace: bool = True  # or else it splits K only in that way
    needs_reordered_tokens: bool = False  # given in the order of mx_token_order.cuh


def pipeline_stages(
    gpu: Gpu, stage_bytes: int, ctas_per_sm: int, other_bytes: int = 0
) -> tuple[int, int]:
    """Returns the stages that fit, and all the shared memory."""
    room = gpu.shared_bytes_for_each(ctas_per_sm) // 1024 * 1024
    other_bytes += _BARRIER_BYTES
    stages = min((room - other_bytes) // stage_bytes, 8)
    return stages, round_up(stages * stage_bytes + other_bytes, 1024)


@dataclass
class MxGemm(Kernel):
    is_dynamic: ClassVar[bool]

    problem: MxProblem
    tile: Tile
    tokens: TensorMeta  # [M, K] or [2, M, K]
    epilogue: Epilogue
    filter: GroupFilter
    splits: int = 1  # of K

    def __post_init__(self) -> None:
        self.tokens = self.tokens.batched()
        element_bytes = self.tokens.dtype.itemsize
        self.part_bytes, self.token_bytes, _ = (element_bytes * n for n in self.tokens.strides)
        self.schedule = Schedule(
            op="ragged_matmul",
            offs=self.problem.args.offs,
            rows=self.problem.rows,
            tile_rows=self.tile.tokens,
            column_tiles=ceil_div(self.problem.columns, self.tile.rows),
            is_dynamic=self.is_dynamic and not self.is_independent(),  # the counter is shared
            splits=self.splits,
            is_settled=self.problem.has_settled_offsets,
            resident=self.tile.ctas_per_sm * self.problem.gpu.sms,
            filter=self.filter,
        )

    @classmethod
    @abc.abstractmethod
    def choose_tile(cls, problem: MxProblem) -> Tile: ...

    def config(self) -> Config:
        return {
            **self.epilogue.config(),
            "Format": self.problem.weight_format.element,
            **self.tile.config,
            "kTokens": self.tile.tokens,
            "kSplitK": self.splits > 1,
            "kTokenParts": self.problem.token_parts,
            "kFast": self.epilogue.rowwise is not None,
            "kRowScale": self.problem.args.row_scale is not None,
            "kAligned": self.problem.columns % 4 == 0,
        }

    def problem_params(self) -> Struct:
        args = self.problem.args
        return {
            "schedule": self.schedule.params(),
            "columns": self.problem.columns,
            "k_size": args.k_size,
            "weight_scales": args.w_scale,
            "scale_tiles": args.w_scale_tiles(),
            **self.epilogue.params(factors=("token_factors", "weight_factors")),
            **({"weight_factors": args.row_scale} if args.row_scale else {}),
        }

    def grid(self) -> Grid:
        problem, tile = self.problem, self.tile
        ctas = self.schedule.ctas(in_clusters=tile.summing_ctas > 1)
        if tile.summing_ctas > 1 and problem.experts == 1:  # any more tiles only get zeros
            tiles = problem.dense_tiles(tile_tokens=tile.tokens, tile_columns=tile.rows)
            ctas = tiles * tile.summing_ctas
        return Grid(
            ctas=ctas,
            threads=tile.threads,
            shared_bytes=tile.shared_bytes,
            cluster=tile.summing_ctas,
            ctas_per_sm=tile.ctas_per_sm,
        )
