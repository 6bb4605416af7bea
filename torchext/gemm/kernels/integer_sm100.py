"""The integer GEMM on sm_100, with its accumulator in TMEM."""

from torchext.gemm.kernels.integer import (
    ATOM_BYTES,
    BARRIER_BYTES,
    FEW,
    IntegerProblem,
    Tile,
    TmaIntegerGemm,
)
from torchext.runtime.kernel import Config
from torchext.runtime.params import Struct
from torchext.runtime.sizes import ceil_div, round_up

_ROWS = 128


def _tile_columns(problem: IntegerProblem) -> int:
    """Takes the widest that leaves registers for limbs or `acc`, and work for every SM."""
    if problem.columns <= FEW:
        return problem.narrow_width
    if problem.is_short_of_registers or problem.columns <= 128:
        return 128
    ctas = problem.batches * ceil_div(problem.rows, _ROWS) * ceil_div(problem.columns, 256)
    return 256 if ctas >= problem.gpu.sms else 128


class IntegerGemmSm100(TmaIntegerGemm):
    name = "ext_integer_gemm_sm100"
    summary = "Integer GEMM, exact or with scales"
    header, struct = "sm100/integer_gemm.cuh", "sm100::IntegerGemm"
    gpus = ("sm100",)
    self_check = "integer"

    @classmethod
    def choose_tile(cls, problem: IntegerProblem) -> Tile:
        columns = _tile_columns(problem)
        stage = (_ROWS + columns) * ATOM_BYTES
        rest = problem.vector_bytes(_ROWS, columns) + BARRIER_BYTES
        stages = min((problem.gpu.shared_bytes - rest) // stage, 16)
        warps = 4 if columns <= FEW else 8
        config: Config = {"kTileK": ATOM_BYTES, "kStages": stages, "kEpilogueWarps": warps}
        return Tile(_ROWS, columns, 32 * warps + 128, round_up(stages * stage + rest, 1024), config)

    def params(self) -> Struct:
        return self.operand_params() | {"problem": self.problem_params()}
