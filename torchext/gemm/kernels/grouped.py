"""What the grouped GEMM kernels share: the tile scheduler, the epilogue and row-wise scales."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

import torch

from torchext.quant.groups import EVERY_GROUP, GroupFilter, groups_params
from torchext.quant.swizzle import padded_rows
from torchext.runtime.checks import check_sizes
from torchext.runtime.device import Gpu
from torchext.runtime.kernel import CPP_TYPES, MAX_EVICT_FIRST_BYTES, Config, Kernel
from torchext.runtime.params import I64, WORK_COUNTER, Pointer, Struct, TensorMap, Value
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div, minimum
from torchext.runtime.tensor_meta import TensorMeta

_OUT_OF_RANGE, _HAS_BLOCK_SCALES = 0x1, 0x100  # a group's flags


class RowwiseScales(NamedTuple):
    """One factor for each row of a and each column of b, and the flags of the range check."""

    row_factors: TensorMeta
    column_factors: TensorMeta
    flags: TensorMeta | None = None

    @classmethod
    def add_to(cls, plan: Plan, groups: int, rows: int, columns: int) -> "RowwiseScales":
        # A tile may read the factors of 128 more columns.
        return cls(
            row_factors=plan.workspace([rows], torch.float32),
            column_factors=plan.workspace([groups * padded_rows(columns) + 128], torch.float32),
            flags=plan.workspace([groups + 1], torch.int16, zeroed=True),
        )

    def out_of_range(self) -> GroupFilter:
        return GroupFilter(self.flags, mask=_OUT_OF_RANGE, wanted=_OUT_OF_RANGE)

    def in_range(self, has_block_scales: bool = False) -> GroupFilter:
        wanted = _HAS_BLOCK_SCALES if has_block_scales else 0
        return GroupFilter(self.flags, mask=_OUT_OF_RANGE | _HAS_BLOCK_SCALES, wanted=wanted)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A GroupedSchedule of csrc/gemm/grouped_scheduler.cuh."""

    op: str
    offs: TensorMeta
    rows: int  # that `offs` divides
    tile_rows: int
    column_tiles: int
    is_dynamic: bool  # CTAs claim their tiles from a counter, unless K is split
    filter: GroupFilter = EVERY_GROUP
    wgrad_rows: int | None = None  # of each group's result, if the groups divide K
    splits: int = 1  # of K, by so many neighbouring CTAs, which need their tiles dealt out in turn
    is_settled: bool = False  # `offs` is older than the previous launch, which has waited for it
    resident: int = 0  # CTAs that the GPU runs at once, if that is known
    keeps_order: bool = False  # or else a dynamic schedule leaves the small groups until last

    @property
    def fits_at_once(self) -> bool:
        """Whether each CTA gets one tile at most, leaving aside the tail of a single group."""
        if self.offs.shape[0] == 1 and self.wgrad_rows is None:
            return ceil_div(self.rows, self.tile_rows) * self.column_tiles <= self.resident
        return self.max_tiles <= self.resident

    @property
    def claims_tiles(self) -> bool:
        return self.is_dynamic and self.splits == 1 and not self.fits_at_once

    @property
    def max_tiles(self) -> int:
        groups = self.offs.shape[0]
        if self.wgrad_rows is None:
            m_tiles = self.rows // self.tile_rows + minimum(groups + 1, self.rows)
        else:
            m_tiles = groups * ceil_div(self.wgrad_rows, self.tile_rows)
        return m_tiles * self.column_tiles

    def ctas(self, in_clusters: bool = False) -> int:
        """A cluster that adds up its own splits takes one tile at most."""
        at_once = self.max_tiles if in_clusters else self.resident // self.splits
        return minimum(self.max_tiles, at_once) * self.splits

    def params(self) -> Struct:
        check_sizes(
            self.op, {"the number of rows": self.rows, "the number of tiles": self.max_tiles}
        )
        reorders = self.claims_tiles and not self.keeps_order
        return {
            "groups": groups_params(self.offs, self.rows),
            "column_tiles": self.column_tiles,
            "wgrad_rows": self.wgrad_rows or 0,
            "most_in_small": self.rows // self.offs.shape[0] if reorders else 0,
            "splits": self.splits,
            "max_tiles": self.max_tiles,
            "is_settled": self.is_settled and self.filter is EVERY_GROUP,
            "counter": WORK_COUNTER if self.claims_tiles else None,
            "filter": self.filter.params(),
        }


class Epilogue(NamedTuple):
    out: TensorMeta
    bias: TensorMeta | None = None
    swiglu: Sequence[float] | None = None
    split_gate: bool = False  # b has all its gate columns first, and not in turn with up's
    function: str = "Silu"  # with `swiglu`'s constants. Only an MxGemm takes another, or no gate
    has_gate: bool = True
    rowwise: RowwiseScales | None = None
    weight_factors: TensorMeta | None = None  # [E, N]; only Blackwell's pairs take these two
    token_factors: TensorMeta | None = None  # [M]

    def config(self) -> Config:
        return {
            "Out": CPP_TYPES[self.out.dtype],
            "Bias": CPP_TYPES[self.bias.dtype if self.bias else torch.float32],
            "kBias": self.bias is not None,
            "kActivated": self.swiglu is not None,
            "Function": self.function,
            "kGated": self.swiglu is not None and self.has_gate,
            "kSplitGate": self.split_gate,
        }

    def params(self, factors: tuple[str, str] = ("row_factors", "column_factors")) -> Struct:
        alpha, limit, up_offset = map(float, self.swiglu or (0, 0, 0))
        return {
            "bias": self.bias,
            "bias_strides": [
                I64(n) for n in (self.bias.broadcast_strides if self.bias else (0, 0))
            ],
            "out": self.out,
            "swiglu": {"alpha": alpha, "limit": limit, "up_offset": up_offset},
            factors[0]: self.rowwise.row_factors if self.rowwise else None,
            factors[1]: self.rowwise.column_factors if self.rowwise else None,
        }


def weights_leave_l2_first(w: TensorMeta, *, rows: int, tile_rows: int) -> bool:
    """Takes [E, K, N]. Says whether it is read about once, and is small enough for that to pay."""
    experts, k_size, columns = w.shape
    bytes_read = minimum(rows, experts) * k_size * columns * w.dtype.itemsize
    return rows <= tile_rows * experts and bytes_read <= MAX_EVICT_FIRST_BYTES


class Gathered(NamedTuple):
    """The source of an operand that has no buffer: its row r is token choice_of[r] // top_k."""

    tokens: TensorMeta
    choice_of: TensorMeta

    @property
    def top_k(self) -> int:
        return self.choice_of.shape[0] // self.tokens.shape[0]


def row_tokens_params(gathered: Gathered | None) -> Struct:
    """Describes a RowTokens of csrc/common/row_tokens.cuh."""
    return {
        "choice_of": gathered and gathered.choice_of,
        "choices": gathered.choice_of.shape[0] if gathered else 0,
        "top_k": gathered.top_k if gathered else 0,
    }


class GroupedProblem(NamedTuple):
    """a x b, with 16-bit operands or with e4m3."""

    op: str
    a: TensorMeta  # [M, K]
    b: TensorMeta  # [E, K, N] if the groups divide M, and [K, N] if they divide K
    offs: TensorMeta
    epilogue: Epilogue
    filter: GroupFilter = EVERY_GROUP
    unpadded_k: int | None = None  # if the operands pad each group of K
    splits: int = 1  # of K, on Hopper
    gathered: Gathered | None = None  # for a, on Hopper
    has_settled_offsets: bool = False  # see Schedule
    # On Blackwell, a contiguous operand may be the first of several parts that add up to it.
    parts_of_a: int = 1
    parts_of_b: int = 1


@dataclass
class GroupedGemm(Kernel):
    tile_rows = tile_columns = 128
    is_dynamic: ClassVar[bool]
    has_tma: ClassVar[bool] = True

    gpu: Gpu
    problem: GroupedProblem

    def __post_init__(self) -> None:
        problem, a, b = self.problem, self.problem.a, self.problem.b
        self.is_k_grouped, self.is_rowwise = b.ndim == 2, problem.epilogue.rowwise is not None
        self.is_fp8 = a.dtype.itemsize == 1  # its MMAs take only K-major operands
        self.a_is_transposed = self.is_k_grouped and not self.is_fp8
        self.b_is_transposed = self.a_is_transposed or (not self.is_fp8 and b.has_aligned_rows())
        m, k = a.shape if problem.unpadded_k is None else (a.shape[0], problem.unpadded_k)
        self.schedule = Schedule(
            op=problem.op,
            offs=problem.offs,
            rows=k if self.is_k_grouped else m,
            tile_rows=self.tile_rows,
            column_tiles=ceil_div(b.shape[-1], self.tile_columns),
            is_dynamic=self.is_dynamic,
            splits=problem.splits,
            is_settled=problem.has_settled_offsets,
            resident=self.resident_ctas(),
            filter=problem.filter,
            wgrad_rows=m if self.is_k_grouped else None,
        )

    @classmethod
    def limitation(cls, problem: GroupedProblem) -> str | None:
        if problem.epilogue.split_gate and (problem.b.has_aligned_rows() or not cls.has_tma):
            return "needs TMA and K-major weights to load a split gate"
        return None

    def resident_ctas(self) -> int:
        return 0

    def summed_size(self, k_size: int) -> int:
        return k_size

    @abc.abstractmethod
    def source(self, name: Literal["a", "b"], operand: TensorMeta) -> Value:
        """Describes a stack of matrices with contiguous rows."""

    def _plain_map(self, operand: TensorMeta, box_rows: int) -> TensorMap:
        """Describes it to TMA, which sm90/grouped_gemm.cuh makes cut off a group of K."""
        element_bytes, (matrices, rows, columns) = operand.dtype.itemsize, operand.shape
        matrix_stride, row_stride, _ = (element_bytes * stride for stride in operand.strides)
        base = Pointer.to(operand)
        if self.a_is_transposed:
            matrices, matrix_stride = rows + 1, row_stride
            base = Pointer(base.slot, base.offset - rows * row_stride)
        return TensorMap(
            base=base,
            element_bytes=2,
            sizes=(columns * element_bytes // 2, rows, matrices, 1),
            byte_strides=(row_stride, matrix_stride, 0),
            box=(64, box_rows, 1, 1),
        )

    def tensor_map(self, name: Literal["a", "b"], operand: TensorMeta, box_rows: int) -> TensorMap:
        """A box of weights with a split gate takes a row from each half in turn."""
        plain = self._plain_map(operand, box_rows)
        if name == "a" or not self.problem.epilogue.split_gate:
            return plain
        k_size, rows, matrices, _ = plain.sizes
        row_stride, matrix_stride, _ = plain.byte_strides
        return replace(
            plain,
            sizes=(k_size, 2, rows // 2, matrices),
            byte_strides=(rows // 2 * row_stride, row_stride, matrix_stride),
            box=(64, 2, box_rows // 2, 1),
        )

    def config(self) -> Config:
        epilogue = self.problem.epilogue
        return epilogue.config() | {
            "Element": "e4m3" if self.is_fp8 else CPP_TYPES[self.problem.a.dtype],
            "kRowwise": self.is_rowwise,
            "kKGrouped": self.is_k_grouped,
            "kBIsTransposed": self.b_is_transposed,
            "kAligned": epilogue.out.shape[-1] % 8 == 0,
        }

    def params(self) -> Struct:
        gathered, b = self.problem.gathered, self.problem.b
        a = gathered.tokens if gathered else self.problem.a
        sizes: Struct = {"columns": b.shape[-1], "k_size": self.summed_size(a.shape[1])}
        return {
            "a": self.source("a", (a.transposed() if self.a_is_transposed else a).batched()),
            "b": self.source("b", (b if self.b_is_transposed else b.transposed()).batched()),
            "problem": {
                "schedule": self.schedule.params(),
                **sizes,
                **self.problem.epilogue.params(),
            },
        }
