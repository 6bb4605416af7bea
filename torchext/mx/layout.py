"""Where the 128 x 4 swizzle puts each scale, in plain PyTorch and without a read on the host."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchext.mx.formats import BLOCK, TILE_BYTES, padded_rows
from torchext.runtime.specs import ceil_div

NAN_SCALE = 255


def group_bounds(offs: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Starts and ends. An offset counts as at least the one before it, and at most `rows`."""
    ends = offs.long().clamp(0, rows).cummax(0).values
    return torch.cat([ends.new_zeros(1), ends[:-1]]), ends


def _place(row: Tensor, block: Tensor, tiles: Tensor | int) -> Tensor:
    within = row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    return (row // 128 * tiles + block // 4) * TILE_BYTES + within


def stacked_places(shape: Sequence[int], tiles: int, device: torch.device) -> Tensor:
    """For plain scales of that shape."""
    *stack, rows, blocks = shape
    matrix, row, block = (torch.arange(n, device=device) for n in (math.prod(stack), rows, blocks))
    padded = matrix[:, None] * padded_rows(rows) + row
    return _place(padded[..., None], block, tiles).view(shape)


def ragged_places(offs: Tensor, rows: int, blocks: int, tiles: int) -> Tensor:
    """[rows in groups, blocks]. Each group starts on a multiple of 128 rows."""
    starts, ends = group_bounds(offs, rows)
    heights = (ends - starts + 127) // 128 * 128
    shifts = (heights.cumsum(0) - heights - starts).repeat_interleave(ends - starts)
    padded = torch.arange(len(shifts), device=offs.device) + shifts
    return _place(padded[:, None], torch.arange(blocks, device=offs.device), tiles)


def ragged_depth_places(offs: Tensor, rows: int, blocks: int) -> Tensor:
    """[rows, blocks], where the groups divide K and each is a swizzled matrix of its own.

    A group that does not start and end on a block has no scales, and gets negative places.
    """
    starts, ends = group_bounds(offs, BLOCK * blocks)
    row, block = (torch.arange(n, device=offs.device) for n in (rows, blocks))
    tiles = (ends - starts + 127) // 128
    firsts = (tiles.cumsum(0) - tiles) * ceil_div(rows, 128) * TILE_BYTES
    firsts = firsts.where((starts | ends) % BLOCK == 0, -(2**62))
    group = torch.searchsorted(ends, BLOCK * block, right=True).clamp(max=len(ends) - 1)
    return firsts[group] + _place(row[:, None], block - starts[group] // BLOCK, tiles[group])


def gathered(swizzled: Tensor, places: Tensor) -> Tensor:
    """Plain scales as bytes, with NaN for those that are not there."""
    flat = swizzled.view(torch.uint8).flatten()
    exists = (places >= 0) & (places < len(flat))
    return flat[places.where(exists, 0)].where(exists, NAN_SCALE)
