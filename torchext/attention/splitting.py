"""Chooses how to cut the tiles of a call, if they are too few to fill the GPU, or too long.

The choice is a formula of the sizes, so that new lengths need no new plan. Times are counted in
the columns that a tile passes. The constants are fitted to an H100.
"""

from typing import NamedTuple

from torchext.runtime.params import Struct
from torchext.runtime.sizes import ceil_div, maximum, minimum, round_up

_CANDIDATES = (2, 3, 4, 5, 6, 8, 11, 16, 22, 32, 44, 64)
_MOST_WAVES = 4  # with more, the last one's idle SMs cost little more than splitting would
_MOST_UNSPLIT_HEADS = 4  # of a packed call's tile
_START = 128  # a piece fills its pipeline and stores its results
_RANKS = 128  # exceeds every candidate, which rides in the low digits of its time


class Work(NamedTuple):
    tiles: int
    heads: int  # that each tile passes
    longest: int  # the columns of a tile for one head
    mean: int
    is_even: bool
    is_packed: bool = False


class Costs(NamedTuple):
    """What splitting costs one kind of kernel."""

    block: int  # a split has whole ones
    launch: int  # of the kernel that finishes the results
    of_a_piece: int  # writing its fp32 results, and reading them if they have their own place
    of_a_tile: int = 0  # clearing and reading the place that its pieces add to
    most_columns: int | None = None  # that a piece may pass, on average


FORWARD = Costs(block=128, launch=384, of_a_piece=128)
BACKWARD = Costs(block=64, launch=96, of_a_piece=384)


def backward_with_dq(dim: int) -> Costs:
    """The tiles that share queries drift apart as they go, until none finds them or dQ in L2."""
    return Costs(
        block=64, launch=32, of_a_piece=128, of_a_tile=256, most_columns=20480 * 128 // dim
    )


class Splits(NamedTuple):
    heads: int
    blocks: int

    @property
    def total(self) -> int:
        return self.heads * self.blocks

    def scheduler(self, tiles: Struct) -> Struct:
        """Fills a SplitScheduler."""
        own = {"head_splits": self.heads, "block_splits": self.blocks}
        return {"counter": tiles["counter"], "tiles": tiles, **own}


def _divided(work: Work, count: int) -> Splits:
    heads = minimum(count, work.heads)
    return Splits(heads, count // heads)


def _time(work: Work, costs: Costs, splits: Splits, sms: int, fixed: int) -> int:
    def piece(columns: int) -> int:
        of_a_head = round_up(ceil_div(columns, splits.blocks), costs.block)
        return ceil_div(work.heads, splits.heads) * of_a_head + fixed

    pieces = work.tiles * splits.total
    if work.is_even:
        return ceil_div(pieces, sms) * piece(work.longest)
    return maximum(piece(work.longest), pieces * piece(work.mean) // sms)  # the longest start first


def choose(work: Work, costs: Costs, sms: int) -> Splits | None:
    """Returns the quickest, unless it saves less than a sixteenth."""
    least = 1
    if costs.most_columns:
        least = minimum(ceil_div(work.heads * work.mean, costs.most_columns), work.heads)
        least = minimum(least, _CANDIDATES[-1])  # a kernel counts splits in a byte

    def ranked(count: int) -> int:
        splits = _divided(work, maximum(count, least))
        return _time(work, costs, splits, sms, _START + costs.of_a_piece) * _RANKS + count

    # A packed call's kernel must not depend on its lengths, so at worst it has one split.
    if work.is_packed:
        if work.heads <= _MOST_UNSPLIT_HEADS:
            return None
        return _divided(work, maximum(minimum(*map(ranked, (1, *_CANDIDATES))) % _RANKS, least))
    if work.tiles > _MOST_WAVES * sms:
        return _divided(work, least) if least > 1 else None
    best = minimum(*map(ranked, _CANDIDATES))
    time = best // _RANKS + costs.launch + work.tiles * costs.of_a_tile // sms
    if least == 1 and time * 16 > _time(work, costs, Splits(1, 1), sms, _START) * 15:
        return None
    return _divided(work, maximum(best % _RANKS, least))
