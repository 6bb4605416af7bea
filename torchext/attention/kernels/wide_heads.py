"""What Hopper's kernels for head dims above 256 share. See csrc/sm90/wide_heads.cuh."""

from collections.abc import Iterable

from torchext.attention.limits import MAX_NARROW_DIM
from torchext.attention.mods.functor import Functor
from torchext.attention.problem import Problem
from torchext.runtime.sizes import round_up

ROWS, KEYS, THREADS = 64, 64, 512
_STEP_SLOTS = 4  # kSteps in StepQueue
_BOOKKEEPING_BYTES = 3072  # the steps, the barriers, and what goes with a step's weights


def limitation(problem: Problem) -> str | None:
    return None if problem.is_wide else f"is for head dims above {MAX_NARROW_DIM}"


def bytes_beside_tiles(columns: int, staged_mods: Iterable[Functor] = ()) -> int:
    staged = _STEP_SLOTS * columns * sum(mod.column_bytes for mod in staged_mods)
    handoff = 2 * ROWS * columns
    return handoff + round_up(staged, 1024) + _BOOKKEEPING_BYTES
