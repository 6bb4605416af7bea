"""Chooses the tile of an integer product."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torchext.runtime.device import Gpu
from torchext.runtime.planning import Config
from torchext.runtime.specs import ceil_div

FEW = 64  # with no more rows than this, the operands are swapped
SUM_REGISTERS = 128  # of a thread of the sm80 kernel; docs/performance.md compares smaller budgets
_LINE = 128  # bytes of K in a swizzled row of shared memory


class Work(NamedTuple):
    """A product as a kernel sees it."""

    batches: int
    rows: int
    columns: int
    depth: int
    has_limbs: bool  # an operand is wider than a byte
    has_acc: bool
    is_wide: bool  # the sums have 64 bits
    can_hold: bool  # the result is scaled, has 16 bits, and suits TMA
    vectors: tuple[int, int]  # scales and the like, for each row and for each column

    @property
    def narrow_width(self) -> int:
        """Of the tiles for few columns."""
        return next((n for n in (16, 32) if self.columns <= n), FEW)


class Tile(NamedTuple):
    rows: int
    columns: int
    threads: int
    shared_bytes: int
    config: Config
    sharers: int = 1  # blocks that load one operand together
    parts: int = 1  # blocks that split K

    def grid(self, work: Work) -> tuple[int, int]:
        """Down and across. Tiles of sharers count as one."""
        return ceil_div(work.rows, self.rows * self.sharers), ceil_div(work.columns, self.columns)

    def blocks(self, work: Work) -> int:
        """If none were persistent."""
        return work.batches * math.prod(self.grid(work)) * self.sharers * self.parts


def _vector_bytes(work: Work, rows: int, columns: int) -> int:
    return 4 * (work.vectors[0] * rows + work.vectors[1] * columns)


def hopper_tile(
    gpu: Gpu, work: Work, rows: int, columns: int, sharers: int = 1, parts: int = 1
) -> Tile:
    # Longer runs of a row suit DRAM, which bounds a narrow tile.
    longest = 1 if work.columns > FEW or parts > 1 else 4 if rows + columns <= 96 else 2
    lines = math.gcd(ceil_div(work.depth, _LINE), longest)
    stage = (rows + columns) * _LINE * lines
    barriers, part = 384, 4 * rows * columns * (parts > 1)
    holds = work.can_hold and parts == 1 and columns >= 64
    outbox = rows * _LINE * holds
    size = _vector_bytes(work, rows, columns) + barriers + part + outbox
    stages = min((gpu.shared_bytes - size) // stage, 16)
    size += stages * stage
    outboxes = holds * (2 if columns >= 128 and size + outbox <= gpu.shared_bytes else 1)
    config: Config = {
        "kDepth": _LINE * lines,
        "kStages": stages,
        "kPaired": sharers == 2,
        "kParts": parts,
        "kHolds": holds,
        "kOutboxes": outboxes,
    }
    size = ceil_div(size + outbox * (outboxes == 2), 1024) * 1024
    return Tile(rows, columns, 128 + 2 * rows, size, config, sharers, parts)


def _hopper_tiles(gpu: Gpu, work: Work) -> Iterator[Tile]:
    for columns in (256, 128) if work.columns > FEW else ():
        if work.rows > 128 and work.columns >= columns:
            yield hopper_tile(gpu, work, 128, columns, sharers=2)
        yield hopper_tile(gpu, work, 128, columns)
    yield hopper_tile(gpu, work, 128, work.narrow_width)
    yield hopper_tile(gpu, work, 64, work.narrow_width)
    for parts in () if work.is_wide else (2, 4, 8):
        tile = hopper_tile(gpu, work, 64, work.narrow_width, parts=parts)
        # Larger clusters cannot be placed on every multiprocessor.
        room = gpu.multiprocessors if parts == 2 else gpu.multiprocessors * 3 // 4
        if tile.blocks(work) <= room and work.depth >= parts * _LINE:
            yield tile


def _hopper_nanoseconds(gpu: Gpu, work: Work, tile: Tile) -> float:
    """An estimate, fitted to an H200. A step is bound by the tensor cores or by its loads."""
    blocks, area = tile.blocks(work), tile.rows * tile.columns
    for_a_line = max(1.2, 1.8 * min(1.0, blocks / gpu.multiprocessors))
    step = max(area / 56, (tile.rows + tile.columns / tile.sharers) * for_a_line)
    of_a_tile = ceil_div(work.depth, _LINE * tile.parts) * step + area / 32
    of_clusters = 1000 if tile.parts > 1 else 400 if tile.sharers > 1 else 0
    return ceil_div(blocks, gpu.multiprocessors) * of_a_tile + of_clusters


def generation(gpu: Gpu) -> str | None:
    """The folder of its kernel. sm_103 has no integer form of tcgen05."""
    return "sm100" if gpu.has_tensor_memory and gpu.capability == (10, 0) else gpu.architecture


def blackwell_tile(gpu: Gpu, work: Work) -> Tile:
    """The widest that leaves registers for limbs or `acc`, and work for every multiprocessor."""
    is_plain = not (work.has_limbs or work.is_wide or work.has_acc)
    blocks = work.batches * ceil_div(work.rows, 128) * ceil_div(work.columns, 256)
    columns = 256 if is_plain and work.columns > 128 and blocks >= gpu.multiprocessors else 128
    columns = work.narrow_width if work.columns <= FEW else columns
    stage, rest = (128 + columns) * _LINE, _vector_bytes(work, 128, columns) + 384
    stages, storers = min((gpu.shared_bytes - rest) // stage, 16), 4 if columns <= FEW else 8
    config: Config = {"kDepth": _LINE, "kStages": stages, "kStorers": storers}
    return Tile(
        128, columns, 32 * storers + 128, ceil_div(stages * stage + rest, 1024) * 1024, config
    )


def warp_tile(registers: int) -> tuple[int, int]:
    """The largest near-square share of a warp whose sums take that many registers a thread."""
    down = across = 16
    while 2 * down * across <= 32 * registers:
        down, across = (down, 2 * across) if across == down else (2 * down, across)
    return down, across


def portable_tile(gpu: Gpu, work: Work, share: tuple[int, int], warps: tuple[int, int]) -> Tile:
    rows, columns = share[0] * warps[0], share[1] * warps[1]
    stage, vectors = (rows + columns) * _LINE, _vector_bytes(work, rows, columns) + 128
    stages = min((gpu.shared_bytes - vectors) // stage, max(3, 2**16 // stage), 8)
    config: Config = {
        "kDepth": _LINE,
        "kStages": stages,
        "kWarpRows": share[0],
        "kWarpColumns": share[1],
    }
    return Tile(rows, columns, 32 * math.prod(warps), stages * stage + vectors, config)


def _portable_tiles(gpu: Gpu, work: Work) -> Iterator[Tile]:
    """The largest first."""
    if work.columns <= FEW:
        yield from (
            portable_tile(gpu, work, (16, work.narrow_width), (warps, 1)) for warps in (4, 2)
        )
        return
    # Walking through limbs, or loading `acc`, takes registers too.
    registers = SUM_REGISTERS // (2 if work.has_limbs or work.is_wide or work.has_acc else 1)
    share = warp_tile(registers)
    largest = portable_tile(gpu, work, share, (2, 4) if share[0] == share[1] else (4, 2))
    if int(largest.config["kStages"]) >= 3 and work.columns >= largest.columns:
        yield largest
    while registers >= 32:
        yield portable_tile(gpu, work, warp_tile(registers), (2, 2))
        registers //= 2


def choose(gpu: Gpu, work: Work) -> Tile:
    if generation(gpu) == "sm100":
        return blackwell_tile(gpu, work)
    if generation(gpu) == "sm90":
        return min(_hopper_tiles(gpu, work), key=lambda t: _hopper_nanoseconds(gpu, work, t))
    *larger, smallest = _portable_tiles(gpu, work)
    return next((t for t in larger if t.blocks(work) >= 0.8 * gpu.multiprocessors), smallest)
