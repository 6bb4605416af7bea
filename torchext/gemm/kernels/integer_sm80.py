"""The integer GEMM on `mma.sync`. It also serves sm_103, whose tcgen05 has no integer form."""

import math
from collections.abc import Iterator

from torchext.gemm.kernels.integer import ATOM_BYTES, FEW, IntegerGemm, IntegerProblem, Tile
from torchext.gemm.kernels.split_limbs import Limbs
from torchext.runtime.kernel import Config, Grid
from torchext.runtime.params import Struct
from torchext.runtime.strided import strided_params
from torchext.runtime.tensor_meta import TensorMeta

ACCUMULATOR_REGISTERS = 128  # of a thread; docs/performance.md compares smaller budgets


def warp_tile(registers: int) -> tuple[int, int]:
    """Returns the largest near-square whose accumulator takes so many registers a thread."""
    m = n = 16
    while 2 * m * n <= 32 * registers:
        m, n = (m, 2 * n) if m == n else (2 * m, n)
    return m, n


def make_tile(problem: IntegerProblem, of_warp: tuple[int, int], warps: tuple[int, int]) -> Tile:
    rows, columns = of_warp[0] * warps[0], of_warp[1] * warps[1]
    stage, rest = (rows + columns) * ATOM_BYTES, problem.vector_bytes(rows, columns) + 128
    stages = min((problem.gpu.shared_bytes - rest) // stage, max(3, 2**16 // stage), 8)
    config: Config = {
        "kTileK": ATOM_BYTES,
        "kStages": stages,
        "kWarpRows": of_warp[0],
        "kWarpColumns": of_warp[1],
    }
    return Tile(rows, columns, 32 * math.prod(warps), stages * stage + rest, config)


def candidate_tiles(problem: IntegerProblem) -> Iterator[Tile]:
    """Yields the largest first."""
    if problem.columns <= FEW:
        for warps in (4, 2):
            yield make_tile(problem, of_warp=(16, problem.narrow_width), warps=(warps, 1))
        return
    registers = ACCUMULATOR_REGISTERS // (2 if problem.is_short_of_registers else 1)
    m, n = warp_tile(registers)
    largest = make_tile(problem, of_warp=(m, n), warps=(2, 4) if m == n else (4, 2))
    if int(largest.config["kStages"]) >= 3 and problem.columns >= largest.columns:
        yield largest
    while registers >= 32:
        yield make_tile(problem, of_warp=warp_tile(registers), warps=(2, 2))
        registers //= 2


class IntegerGemmSm80(IntegerGemm):
    name = "ext_integer_gemm_sm80"
    summary = "Integer GEMM, exact or with scales"
    header, struct = "sm80/integer_gemm.cuh", "sm80::IntegerGemm"
    gpus = ("sm80", "sm103")

    @classmethod
    def can_read(cls, operand: TensorMeta) -> bool:
        # cp.async takes six more instructions for a part of a 16-byte vector.
        return super().can_read(operand) and operand.shape[-1] % 16 == 0

    @classmethod
    def choose_tile(cls, problem: IntegerProblem) -> Tile:
        """Takes the largest that gives four in five SMs a CTA."""
        *larger, smallest = candidate_tiles(problem)
        return next((t for t in larger if 5 * t.ctas(problem) >= 4 * problem.gpu.sms), smallest)

    def _source(self, operand: Limbs) -> Struct:
        """Describes it as matrices with a column for each limb."""
        lowest = operand.lowest
        limbs = lowest.view(
            shape=[*lowest.shape[:-1], operand.dtype.itemsize],
            strides=[*lowest.broadcast_strides[:-1], operand.limb_bytes],
        )
        return strided_params(limbs, len(self.problem.batch))

    def params(self) -> Struct:
        a, b = self._source(self.problem.a), self._source(self.problem.b)
        return {"a": a, "b": b, "problem": self.problem_params()}

    def grid(self) -> Grid:
        return Grid(self.tiles, self.tile.threads, self.tile.shared_bytes)
