"""Chooses how to cut the tiles of a call that has too few to fill the GPU.

The choice is a formula of the sizes, so that new lengths need no new plan. Times are counted in
the columns that a tile passes. The constants are estimates from the kernels' measured speed.
"""

from typing import NamedTuple

from torchext.runtime.params import Struct
from torchext.runtime.sizes import ceil_div, maximum, minimum, round_up

_CANDIDATES = (2, 3, 4, 5, 6, 8, 11, 16, 22, 32, 44, 64)
_MOST_WAVES = 4  # with more, the last one's idle SMs cost little more than splitting would
_BLOCK = 128
_START = 128  # a piece fills its pipeline and stores its results
_FP32_RESULTS = 384  # a split's are written, and read again
_RANKS = 128  # exceeds every candidate, which rides in the low digits of its time


class Work(NamedTuple):
    tiles: int
    heads: int  # that each tile passes
    longest: int  # the columns of a tile for one head
    mean: int
    is_even: bool
    launch: int  # the time of a further launch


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


def _time(work: Work, splits: Splits, sms: int) -> int:
    def piece(columns: int) -> int:
        of_a_head = round_up(ceil_div(columns, splits.blocks), _BLOCK)
        return ceil_div(work.heads, splits.heads) * of_a_head + _START

    pieces = work.tiles * splits.total
    if work.is_even:
        return ceil_div(pieces, sms) * piece(work.longest)
    return maximum(piece(work.longest), pieces * piece(work.mean) // sms)  # the longest start first


def choose(work: Work, sms: int) -> Splits | None:
    """Returns the quickest, unless it saves less than an eighth."""
    if work.tiles > _MOST_WAVES * sms:
        return None

    def ranked(count: int) -> int:
        splits = _divided(work, count)
        combining = work.launch + work.tiles * splits.total * _FP32_RESULTS // sms
        return (_time(work, splits, sms) + combining) * _RANKS + count

    best = minimum(*map(ranked, _CANDIDATES))
    if best // _RANKS * 8 > _time(work, Splits(1, 1), sms) * 7:
        return None
    return _divided(work, best % _RANKS)
