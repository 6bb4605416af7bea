"""The 128 x 4 swizzle of scales: its shapes, and where it puts each scale, without a host read."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchext.quant.formats import MXFP8
from torchext.quant.groups import group_bounds
from torchext.runtime.sizes import ceil_div, round_up
from torchext.runtime.tensor_meta import TensorMeta

TILE_ROWS, TILE_BLOCKS = MXFP8.scale_tile
TILE_BYTES = TILE_ROWS * TILE_BLOCKS
NAN_SCALE = 255


def padded_rows(rows: int) -> int:
    return round_up(rows, TILE_ROWS)


def swizzled_shape(plain: Sequence[int], groups: int | None = None) -> tuple[int, ...]:
    """Returns the shape that PyTorch's own ops take, for plain scales of that shape."""
    *stack, rows, blocks = plain
    columns = round_up(blocks, TILE_BLOCKS)
    if groups is not None:
        return rows + TILE_ROWS * groups, columns
    return (*stack, padded_rows(rows) * columns) if stack else (padded_rows(rows), columns)


def tiles_per_row(
    op: str, name: str, scale: TensorMeta, plain: Sequence[int], is_ragged: bool
) -> int:
    """Checks swizzled scales against their plain shape, and returns the tiles along K.

    triton_kernels rounds that number up to an even one.
    """
    *stack, rows, blocks = plain
    least, count = ceil_div(blocks, TILE_BLOCKS), math.prod(scale.shape)
    found_width = TILE_BLOCKS * scale.shape[2] if scale.ndim == 5 else math.prod(scale.shape[-1:])
    for tiles in (least, round_up(least, 2)):
        width = TILE_BLOCKS * tiles
        # Ragged scales may have any number of rows. Those of one group are also dense ones.
        is_as_wide = is_ragged and (scale.ndim == 1 or found_width == width)
        if is_as_wide and count >= rows * width:
            return tiles
        if count == math.prod(stack) * padded_rows(rows) * width:
            return tiles
    wanted = f"[{rows} + 128 * E, {4 * least}]" if is_ragged else list(swizzled_shape(plain))
    raise ValueError(
        f"ext::{op}: {name} has shape {list(scale.shape)}, but must be what swizzle_scales makes "
        f"of scales of shape {list(plain)}, which is {wanted}"
    )


def _position(row: Tensor, block: Tensor, tiles: Tensor | int) -> Tensor:
    in_tile = row % 32 * 16 + row % TILE_ROWS // 32 * TILE_BLOCKS + block % TILE_BLOCKS
    return (row // TILE_ROWS * tiles + block // TILE_BLOCKS) * TILE_BYTES + in_tile


def stacked_positions(plain: Sequence[int], tiles: int, device: torch.device) -> Tensor:
    """Returns where each scale of a stack of matrices lies, in a tensor of the plain shape."""
    *stack, rows, blocks = plain
    matrix, row, block = (torch.arange(n, device=device) for n in (math.prod(stack), rows, blocks))
    padded = matrix[:, None] * padded_rows(rows) + row
    return _position(padded[..., None], block, tiles).view(plain)


def m_grouped_positions(offs: Tensor, rows: int, blocks: int, tiles: int) -> Tensor:
    """Returns [rows in groups, blocks] positions. Each group starts on a new row of tiles."""
    starts, ends = group_bounds(offs, rows)
    heights = (ends - starts + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
    shifts = (heights.cumsum(0) - heights - starts).repeat_interleave(ends - starts)
    padded = torch.arange(len(shifts), device=offs.device) + shifts
    return _position(padded[:, None], torch.arange(blocks, device=offs.device), tiles)


def k_grouped_positions(offs: Tensor, rows: int, blocks: int, block_size: int) -> Tensor:
    """Returns [rows, blocks] positions, where the groups divide K and each is swizzled alone.

    A group that does not start and end on a block has no scales, and gets negative positions.
    """
    starts, ends = group_bounds(offs, block_size * blocks)
    row, block = (torch.arange(n, device=offs.device) for n in (rows, blocks))
    tile_k = TILE_BLOCKS * block_size
    tiles = (ends - starts + tile_k - 1) // tile_k
    firsts = (tiles.cumsum(0) - tiles) * ceil_div(rows, TILE_ROWS) * TILE_BYTES
    firsts = firsts.where((starts | ends) % block_size == 0, -(2**62))
    group = torch.searchsorted(ends, block_size * block, right=True).clamp(max=len(ends) - 1)
    in_group = block - starts[group] // block_size
    return firsts[group] + _position(row[:, None], in_group, tiles[group])


def gather(swizzled: Tensor, positions: Tensor) -> Tensor:
    """Returns plain scales as bytes, with NaN for those that are not there."""
    flat = swizzled.view(torch.uint8).flatten()
    exists = (positions >= 0) & (positions < len(flat))
    return flat[positions.where(exists, 0)].where(exists, NAN_SCALE)
