"""The shape of the Hopper forward kernel: tile sizes, pipeline depth and registers."""

from dataclasses import dataclass, replace

from torchext.attention.problem import ceil_div

SHARED_LIMIT = 227 * 1024
_STEP_SLOTS = 8  # kSteps in the kernel
_BOOKKEEPING_BYTES = 1024  # steps and barriers


@dataclass(frozen=True)
class Tiles:
    consumers: int
    keys: int
    stages: int = 2
    q_stages: int = 2
    q_in_registers: bool = False
    turns: int = 1
    early_v: bool = False
    prefetch_q: bool = True
    headroom: float = 3.0
    serial: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    @property
    def threads(self) -> int:
        return 128 * (1 + self.consumers)

    def registers(self, busy_walker: bool) -> tuple[int, int]:
        """For a thread of the producers, and of the consumers. Together they fill the SM."""
        if self.consumers == 3:
            return 32, 160
        return (56, 224) if busy_walker else (40, 232)

    def shared_bytes(self, qk_dim: int, v_dim: int, column_bytes: int) -> int:
        qk_row, v_row = (128 * ceil_div(dim, 64) for dim in (qk_dim, v_dim))
        tiles = self.q_stages * self.rows * qk_row + self.stages * self.keys * (qk_row + v_row)
        columns = ceil_div(_STEP_SLOTS * self.keys * column_bytes, 1024) * 1024
        return tiles + columns + _BOOKKEEPING_BYTES


OVERRIDE = None


def choose(qk_dim: int, v_dim: int, column_bytes: int, has_lists: bool) -> Tiles:
    if OVERRIDE:
        return OVERRIDE
    keys = 128 if v_dim <= 128 else 64
    for tiles in (Tiles(2, keys), Tiles(2, keys, q_stages=1), Tiles(2, 64, q_stages=1), Tiles(2, 32, q_stages=1)):
        if tiles.shared_bytes(qk_dim, v_dim, column_bytes) <= SHARED_LIMIT:
            return tiles
