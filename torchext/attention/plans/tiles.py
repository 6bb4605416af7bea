"""The shapes of the forward kernels: tile sizes, pipeline depth and registers."""

from dataclasses import dataclass

from torchext.attention.mods.functor import Functor
from torchext.runtime.planning import Config
from torchext.runtime.specs import ceil_div

_STEP_SLOTS = 8  # kSteps in the persistent kernels
_CONSTANT_ROWS = 8  # ahead of FP8 values
_BOOKKEEPING_BYTES = 1024  # steps and barriers


def row_bytes(dim: int, element_bytes: int = 2) -> int:
    """In shared memory, whose tiles are made of panels."""
    return 128 * ceil_div(dim * element_bytes, 128)


def consumer_registers(producer_registers: int) -> int:
    """A Hopper block has 504 for a producer thread and two consumer threads together."""
    return (504 - producer_registers) // 2


@dataclass(frozen=True)
class Tiles:
    rows: int
    keys: int
    shared_bytes: int


@dataclass(frozen=True)
class HopperTiles(Tiles):
    stages: int  # of K, and of V
    q_stages: int
    spare_weights: bool
    producer_registers: int

    def config(self) -> Config:
        return {
            "kKeys": self.keys,
            "kStages": self.stages,
            "kQStages": self.q_stages,
            "kSpareWeights": self.spare_weights,
            "kProducerRegisters": self.producer_registers,
            "kConsumerRegisters": consumer_registers(self.producer_registers),
            "kSharedBytes": self.shared_bytes,
        }


def keeps_fp8_values(element_bytes: int, v_dim: int) -> bool:
    """Whether Hopper multiplies P and V in FP8, rather than in bf16.

    Each FP8 product must be added to fp32 sums by the warps. Up to 192 columns, that costs them
    more time than the tensor cores save.
    """
    return element_bytes == 1 and v_dim > 192


def for_sm90(
    qk_dim: int,
    v_dim: int,
    element_bytes: int,
    score: Functor,
    mask: Functor,
    extra_registers: int,
    shared_limit: int,
) -> HopperTiles:
    """The deepest pipeline that fits. Every choice divides a BlockMask's usual 128 x 128."""
    qk_row, fp8_values = row_bytes(qk_dim, element_bytes), keeps_fp8_values(element_bytes, v_dim)
    column_bytes = score.column_bytes + mask.column_bytes

    def shared_bytes(keys: int, stages: int, q_stages: int) -> int:
        transposed = (_CONSTANT_ROWS + ceil_div(v_dim, 64) * 64) * 128
        values = transposed if fp8_values else keys * row_bytes(v_dim)
        tiles = q_stages * 128 * qk_row + stages * (keys * qk_row + values)
        columns = ceil_div(_STEP_SLOTS * keys * column_bytes, 1024) * 1024
        return tiles + columns + _BOOKKEEPING_BYTES

    # Beside a wide output or a demanding mod, the scores of 128 keys do not fit in registers.
    cost = max(score.cost, mask.cost)
    kept = score.kept_registers + mask.kept_registers + extra_registers
    busy_walker = column_bytes > 0
    light_mods = not score.active and kept == 0 and cost <= 8 and not busy_walker
    roomy = (v_dim <= 128 and cost <= 12 and kept < 8) or (fp8_values and light_mods)
    pipelines = [(128, 4, 2), (128, 2, 2), (128, 2, 1)] if roomy else []
    pipelines += [(64, 2, 2), (64, 2, 1)]
    keys, stages, q_stages = next(p for p in pipelines if shared_bytes(*p) <= shared_limit)
    # A second set of weights lets the softmax overlap the product with V. That gains 3% where the
    # product is long, but leaves few registers for the mods.
    spare_weights = 64 < v_dim <= 128 and light_mods
    size, producer = shared_bytes(keys, stages, q_stages), 40 if busy_walker else 24
    return HopperTiles(128, keys, size, stages, q_stages, spare_weights, producer)


def for_sm100(
    qk_dim: int, v_dim: int, element_bytes: int, score: Functor, mask: Functor, shared_limit: int
) -> Config:
    """The deepest pipeline that fits. A tile is always 256 x 128."""
    qk_row, v_row = row_bytes(qk_dim, element_bytes), row_bytes(v_dim, element_bytes)
    column_bytes = score.column_bytes + mask.column_bytes
    for stages, q_stages in ((4, 4), (3, 2), (2, 2)):
        rows = 128 * (q_stages * qk_row + stages * (qk_row + v_row))
        size = rows + _STEP_SLOTS * 128 * column_bytes + 3 * _BOOKKEEPING_BYTES
        if size <= shared_limit:
            break
    is_costly = score.cost > 7 or score.kept_registers > 8
    return {
        "kStages": stages,
        "kQStages": q_stages,
        "kCostlyScores": is_costly,
        "kSharedBytes": size,
    }


def for_sm80(qk_dim: int, v_dim: int, score: Functor, mask: Functor, shared_limit: int) -> Tiles:
    """The largest tile whose sums and scores leave registers for the mods."""
    light = max(score.cost, mask.cost) <= 12 and score.kept_registers <= 4
    qk_row, v_row = row_bytes(qk_dim), row_bytes(v_dim)
    for rows, keys in ((128, 128), (128, 64), (64, 64), (64, 32)):
        columns = ceil_div(keys * (score.column_bytes + mask.column_bytes) + 32, 128) * 128
        size = rows * qk_row + keys * (qk_row + v_row) + columns
        registers = rows // 64 * (ceil_div(v_dim, 16) * 8 + keys // 2)
        if size <= shared_limit and registers <= (192 if light else 160):
            break
    return Tiles(rows, keys, size)
