"""Plans how a kernel learns which of its tiles are hidden, partial or full."""

import math

import torch

from torchext.attention.mods.compose import within_blocks
from torchext.attention.plans.planner import Planner
from torchext.runtime.launch import NULL, Field, Pointer, i32, i64
from torchext.runtime.planning import Placed
from torchext.runtime.specs import ceil_div

_HEADER = "common/coverage.cuh"
FEW_KEYS = 256  # skipping some of their blocks would not pay for another launch
Tile = tuple[int, int]  # queries and keys


def block_sizes(planner: Planner) -> Tile:
    return min(planner.problem.q_block, planner.q_len), min(
        planner.problem.kv_block, planner.kv_len
    )


def has_whole_tiles(planner: Planner, tile: Tile) -> bool:
    """Whether no tile lies in two of the lists' blocks."""
    lengths = planner.q_len, planner.kv_len
    sides = zip(block_sizes(planner), lengths, tile, strict=True)
    return all(block == length or block % side == 0 for block, length, side in sides)


def _new_map(planner: Planner, batch: int, heads: int, tile: Tile, spare: int = 0) -> Placed:
    rows, columns = ceil_div(planner.q_len, tile[0]), ceil_div(planner.kv_len, tile[1])
    return planner.workspace((batch, heads, rows + spare, columns + spare), torch.uint8)


def _map_and_shape(table: Placed) -> tuple[Field, Field]:
    return Pointer(table.slot), i32(*table.spec.shape[1:])


def _both_lists(planner: Planner) -> list[Field]:
    fields: list[Field] = [(NULL, NULL, i64(*[0] * 7), *i32(0))] * 2
    for i, (counts, indices) in enumerate(
        zip(planner.lists[::2], planner.lists[1::2], strict=True)
    ):
        strides = i64(*counts.strides, *indices.strides)
        fields[i] = (
            Pointer(counts.slot),
            Pointer(indices.slot),
            strides,
            *i32(indices.spec.shape[3]),
        )
    return fields


def cover_mask(planner: Planner, tile: Tile, padding_hides: bool = False, spare: int = 0) -> Placed:
    """Evaluates a mask that came without lists."""
    mask = planner.mask
    batch = planner.batch if mask and mask.reads("batch") else 1
    heads = planner.heads if mask and mask.reads("head") else 1
    tiles = _new_map(planner, batch, heads, tile, spare)
    declaration, arguments = planner.mod_arguments()
    planner.launch(
        "ext_cover_mask",
        _HEADER,
        "CoverMask",
        declaration + planner.functor("MaskMod", mask).code,
        {"ModArgs": "::ModArgs", "MaskMod": "::MaskMod", "kRows": tile[0], "kKeys": tile[1]},
        (*_map_and_shape(tiles), *i32(planner.q_len, planner.kv_len, padding_hides), arguments),
        math.prod(tiles.spec.shape),
        min(ceil_div(tile[1], 32) * 32, 128),
    )
    return tiles


def list_blocks(planner: Planner, block: Tile, padding_hides: bool, spare: int) -> None:
    """Makes the first eight buffers the counts and indices of a BlockMask's four lists.

    They have `spare` more rows and columns of blocks than the lengths need, which are hidden.
    """
    rows, columns = ceil_div(planner.q_len, block[0]), ceil_div(planner.kv_len, block[1])
    rows, columns = rows + spare, columns + spare
    shapes = [(rows,), (rows, columns)] * 2 + [(columns,), (columns, rows)] * 2
    lists = [
        planner.workspace((planner.batch, planner.heads, *shape), torch.int32) for shape in shapes
    ]
    blocks = cover_mask(planner, block, padding_hides, spare)
    fields = (
        blocks.rows(),
        i32(planner.heads, rows, columns),
        *(Pointer(each.slot) for each in lists),
    )
    lines = planner.batch * planner.heads * (rows + columns)
    planner.launch("ext_list_blocks", _HEADER, "ListBlocks", "", {}, fields, lines, 64)


def expand_lists(planner: Planner) -> Placed:
    """A map with an entry for each of the lists' own blocks."""
    batch, heads = (max(each.spec.shape[dim] for each in planner.lists) for dim in (0, 1))
    blocks = _new_map(planner, batch, heads, block_sizes(planner))
    fields = (*_map_and_shape(blocks), *_both_lists(planner))
    rows = math.prod(blocks.spec.shape[:3])
    planner.launch("ext_expand_lists", _HEADER, "ExpandLists", "", {}, fields, rows, 128)
    return blocks


def move_lists_into_mask(planner: Planner) -> Placed:
    """For blocks that cut through tiles: the mask reads their map for each score."""
    blocks = expand_lists(planner)
    planner.mask = within_blocks(planner.mask, len(planner.tables), planner.problem.int_count)
    planner.tables.append(blocks)
    planner.fixed_ints += block_sizes(planner)
    return blocks


def retile(planner: Planner, blocks: Placed, tile: Tile) -> Placed:
    tiles = _new_map(planner, blocks.spec.shape[0], blocks.spec.shape[1], tile)
    count = math.prod(tiles.spec.shape)
    sizes = i32(planner.q_len, planner.kv_len, *block_sizes(planner), *tile)
    fields = (*_map_and_shape(tiles), *i64(count), blocks.rows(), *sizes)
    planner.launch(
        "ext_retile_map", _HEADER, "RetileMap", "", {}, fields, ceil_div(count, 128), 128
    )
    return tiles


def _everywhere(planner: Planner) -> str:
    return "kPartial" if planner.mask else "kFull"


def _is_worth_covering(planner: Planner) -> bool:
    return planner.mask is not None and planner.kv_len > FEW_KEYS


def block_lists(planner: Planner, keys: int) -> Field:
    """A block that is the whole length grows to a multiple of `keys`."""
    q_block, kv_block = block_sizes(planner)
    kv_block += -kv_block % keys
    return (*_both_lists(planner), *i32(q_block, kv_block, ceil_div(planner.kv_len, kv_block)))


def key_blocks(planner: Planner, tile: Tile, expanded: Placed | None) -> tuple[str, Field]:
    """A forward kernel's source of blocks: its C++ type and its value."""
    if expanded:
        return "CoverageMap", retile(planner, expanded, tile).rows()
    if planner.lists:
        return "BlockLists", block_lists(planner, tile[1])
    if _is_worth_covering(planner):
        return "CoverageMap", cover_mask(planner, tile).rows()
    return f"AllBlocks<{_everywhere(planner)}>", ()


def any_tiles(planner: Planner) -> tuple[str, Field]:
    """A source that can be read by rows or by columns, for tiles within 128."""
    tile = (128, 128)
    if planner.lists and has_whole_tiles(planner, tile):
        return "BlockCoverage", (expand_lists(planner).rows(), *i32(*block_sizes(planner)))
    if planner.lists:
        return "BlockCoverage", (
            retile(planner, move_lists_into_mask(planner), tile).rows(),
            *i32(*tile),
        )
    if _is_worth_covering(planner):
        return "BlockCoverage", (cover_mask(planner, tile).rows(), *i32(*tile))
    return f"SameCoverage<{_everywhere(planner)}>", ()
