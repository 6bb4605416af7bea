"""What the integer GEMM kernels share: csrc/gemm/integer_problem.cuh, and TMA's view of limbs."""

import abc
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from typing_extensions import Self

from torchext.gemm.examples import integer_examples
from torchext.gemm.integer_args import COLUMN_VECTORS, ROW_VECTORS
from torchext.gemm.kernels.split_limbs import Limbs
from torchext.runtime.checks import check_sizes
from torchext.runtime.device import Gpu
from torchext.runtime.kernel import CPP_TYPES, MAX_EVICT_FIRST_BYTES, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Pointer, Struct, TensorMap
from torchext.runtime.sizes import ceil_div, gcd, maximum, minimum
from torchext.runtime.strided import strided_params
from torchext.runtime.tensor_meta import TensorMeta

FEW = 64  # with no more rows than this, the operands are swapped
ATOM_BYTES = 128  # of K in a swizzled row of shared memory
BARRIER_BYTES = 384
_SWIZZLE_GROUP_ROWS = 2048  # makes the tiles in flight a near-square, whose operands L2 holds


@dataclass
class IntegerProblem:
    """a x b^T. If it is swapped, a is the op's b, and the epilogue's tensors are transposed."""

    gpu: Gpu
    op: str
    a: Limbs
    b: Limbs
    epilogue: dict[str, TensorMeta]  # "out" and the op's other tensors, all of the result's shape
    is_swapped: bool

    def __post_init__(self) -> None:
        self.out = self.epilogue["out"]
        *self.batch, self.rows, self.columns = self.out.shape
        self.batches, self.k_size = math.prod(self.batch), self.a.lowest.shape[-1]
        self.has_limbs = self.a.dtype.itemsize > 1 or self.b.dtype.itemsize > 1
        self.has_64_bits = self.out.dtype.itemsize == 8
        # Walking through limbs, or loading `acc`, takes registers too.
        self.is_short_of_registers = self.has_limbs or self.has_64_bits or "acc" in self.epilogue
        self.is_scaled = "a_scale" in self.epilogue
        self.is_aligned = (
            not self.is_swapped
            and self.columns * self.out.dtype.itemsize % 16 == 0
            and self.out.has_aligned_rows()
        )

    @property
    def narrow_width(self) -> int:
        """The columns of a tile for few columns."""
        return next((n for n in (16, 32) if self.columns <= n), FEW)

    def vector_bytes(self, rows: int, columns: int) -> int:
        """Returns the shared memory for the scales and the like of such a tile."""
        of_a, of_b = (len(each.keys() & self.epilogue) for each in (ROW_VECTORS, COLUMN_VECTORS))
        for_rows, for_columns = (of_b, of_a) if self.is_swapped else (of_a, of_b)
        return 4 * (for_rows * rows + for_columns * columns)


class Tile(NamedTuple):
    rows: int
    columns: int
    threads: int
    shared_bytes: int
    config: Config
    multicast: int = 1  # CTAs that load b together
    split_k: int = 1

    def counts(self, problem: IntegerProblem) -> tuple[int, int]:
        """Returns the tiles along M and along N. Those of one multicast count as one."""
        m_tiles = ceil_div(problem.rows, self.rows * self.multicast)
        return m_tiles, ceil_div(problem.columns, self.columns)

    def ctas(self, problem: IntegerProblem) -> int:
        """Returns how many it would take if none were persistent."""
        return problem.batches * math.prod(self.counts(problem)) * self.multicast * self.split_k


@dataclass
class IntegerGemm(Kernel):
    problem: IntegerProblem
    tile: Tile

    @classmethod
    def for_problem(cls, problem: IntegerProblem) -> Self:
        return cls(problem, cls.choose_tile(problem))

    def __post_init__(self) -> None:
        self.m_tiles, self.n_tiles = self.tile.counts(self.problem)
        self.tiles = self.problem.batches * self.m_tiles * self.n_tiles
        check_sizes(self.problem.op, {"the number of tiles": self.tiles})

    @classmethod
    @abc.abstractmethod
    def choose_tile(cls, problem: IntegerProblem) -> Tile: ...

    @classmethod
    def can_read(cls, operand: TensorMeta) -> bool:
        """Whether it reads a [..., rows, K] operand in place."""
        return operand.dtype.itemsize == 1 and operand.shape[-1] > 0 and operand.has_aligned_rows()

    def config(self) -> Config:
        problem, epilogue = self.problem, self.problem.epilogue

        def cpp_type(name: str, if_absent: torch.dtype = torch.float32) -> str:
            return CPP_TYPES[epilogue[name].dtype if name in epilogue else if_absent]

        return self.tile.config | {
            "ElementA": CPP_TYPES[problem.a.dtype],
            "ElementB": CPP_TYPES[problem.b.dtype],
            "Out": cpp_type("out"),
            "AScale": cpp_type("a_scale"),
            "BScale": cpp_type("b_scale"),
            "Bias": cpp_type("bias"),
            "ZeroPoint": cpp_type("a_zero_point", if_absent=torch.int32),
            "kRows": self.tile.rows,
            "kColumns": self.tile.columns,
            "kBatchDims": len(problem.batch),
            "kSwapped": problem.is_swapped,
            "kAligned": problem.is_aligned,
            "kInitial": "acc" in epilogue,
            "kScaled": problem.is_scaled,
            "kBias": "bias" in epilogue,
            "kZeroPoint": "a_zero_point" in epilogue,
        }

    def problem_params(self) -> Struct:
        problem, cluster_rows = self.problem, self.tile.rows * self.tile.multicast

        def strided(name: str) -> Struct:
            return strided_params(problem.epilogue.get(name), len(problem.batch))

        return {
            "batches": {"sizes": problem.batch},
            "rows": problem.rows,
            "columns": problem.columns,
            "k_size": problem.k_size,
            "tiles": self.tiles,
            "row_tiles": self.m_tiles,
            "column_tiles": self.n_tiles,
            "swizzle_group": minimum(self.m_tiles, _SWIZZLE_GROUP_ROWS // cluster_rows),
            "a_use": problem.a.use_params(),
            "b_use": problem.b.use_params(),
            "out": strided("out"),
            "initial": strided("acc"),
            **{n: strided(n) for n in ("a_scale", "b_scale", "bias", "a_zero_point", "b_sums")},
        }

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        return integer_examples(sms)


def _batch_steps(operand: TensorMeta) -> tuple[int, list[int], int]:
    """All batch dimensions share one of a map's. Returns its stride, their steps and the last."""
    strides = operand.broadcast_strides[:-2]
    stride = gcd(0, *strides)
    steps = [each // maximum(stride, 1) for each in strides]
    last = sum((size - 1) * step for size, step in zip(operand.shape, steps, strict=False))
    return stride, steps, last


class TmaIntegerGemm(IntegerGemm):
    """A persistent kernel whose producer warp loads with TMA."""

    @classmethod
    def can_read(cls, operand: TensorMeta) -> bool:
        # TMA finds a batch by one 32-bit coordinate.
        return super().can_read(operand) and _batch_steps(operand)[-1] < 2**31

    def _source(self, operand: Limbs, box_rows: int, is_read_again: bool) -> Struct:
        lowest, problem = operand.lowest, self.problem
        *_, rows, k_size = lowest.shape
        box_rows, (batch_stride, steps, last) = minimum(box_rows, rows), _batch_steps(lowest)
        is_broadcast = any(n > 1 and not step for n, step in zip(problem.batch, steps, strict=True))
        is_read_once = not (is_read_again or is_broadcast or problem.has_limbs)
        is_small = problem.batches * rows * k_size <= MAX_EVICT_FIRST_BYTES
        return {
            "map": TensorMap(
                base=Pointer.to(lowest),
                element_bytes=1,
                sizes=(k_size, rows, operand.dtype.itemsize, last + 1),
                byte_strides=(lowest.broadcast_strides[-2], operand.limb_bytes, batch_stride),
                box=(ATOM_BYTES, box_rows, 1, 1),
            ),
            "batch_steps": {"of": [I64(step) for step in steps]},
            "box_rows": box_rows,
            "leaves_l2_first": is_read_once and is_small,
        }

    def operand_params(self) -> Struct:
        problem, tile = self.problem, self.tile
        # A swizzle group's tiles read a part of b together, and then do not come back to it.
        return {
            "a": self._source(problem.a, tile.rows, is_read_again=self.n_tiles > 1),
            "b": self._source(problem.b, tile.columns // tile.multicast, is_read_again=False),
        }

    def grid(self) -> Grid:
        tile, clusters = self.tile, self.tiles
        cluster = tile.multicast * tile.split_k
        if tile.split_k == 1:
            clusters = minimum(clusters, self.problem.gpu.sms // cluster)
        return Grid(clusters * cluster, tile.threads, tile.shared_bytes, cluster=cluster)
