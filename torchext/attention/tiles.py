"""The shape of the Hopper forward kernel: tile sizes, pipeline depth and registers."""

from dataclasses import dataclass
from typing import ClassVar

from torchext.attention.mods.functor import Functor
from torchext.attention.problem import ceil_div

SHARED_LIMIT = 227 * 1024
_STEP_SLOTS = 8  # kSteps in the kernel
_BOOKKEEPING_BYTES = 1024  # steps and barriers
_REGISTERS = 504  # of a producer thread and two consumer threads together


@dataclass(frozen=True)
class Tiles:
    rows: ClassVar[int] = 128
    threads: ClassVar[int] = 384

    keys: int
    stages: int  # of K, and of V
    q_stages: int
    spare_weights: bool
    producer_registers: int
    shared_bytes: int

    @property
    def consumer_registers(self) -> int:
        return (_REGISTERS - self.producer_registers) // 2


def choose(qk_dim: int, v_dim: int, score: Functor, mask: Functor) -> Tiles:
    """The deepest pipeline that fits. Every choice divides a BlockMask's usual 128 x 128."""
    qk_row, v_row = (128 * ceil_div(dim, 64) for dim in (qk_dim, v_dim))
    column_bytes = score.column_bytes + mask.column_bytes

    def shared_bytes(keys: int, stages: int, q_stages: int) -> int:
        tiles = q_stages * Tiles.rows * qk_row + stages * keys * (qk_row + v_row)
        columns = ceil_div(_STEP_SLOTS * keys * column_bytes, 1024) * 1024
        return tiles + columns + _BOOKKEEPING_BYTES

    # Beside a wide output or a demanding mod, the scores of 128 keys do not fit in registers.
    cost = max(score.cost, mask.cost)
    kept = score.kept_registers + mask.kept_registers
    roomy = v_dim <= 128 and cost <= 12 and kept < 8
    pipelines = [(128, 4, 2), (128, 2, 2), (128, 2, 1)] if roomy else []
    pipelines += [(64, 2, 2), (64, 2, 1)]
    pipeline = next(p for p in pipelines if shared_bytes(*p) <= SHARED_LIMIT)
    busy_walker = column_bytes > 0
    # A second set of weights lets the softmax overlap the product with V. That gains 3% where the
    # product is long, but leaves few registers for the mods.
    light_mods = not score.active and kept == 0 and cost <= 8 and not busy_walker
    spare_weights = 64 < v_dim <= 128 and light_mods
    return Tiles(*pipeline, spare_weights, 40 if busy_walker else 24, shared_bytes(*pipeline))
