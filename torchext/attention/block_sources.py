"""Plans how a kernel learns which of its tiles are masked out, partial or full."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from torchext.attention.kernels.block_sparsity import (
    ClassifyBlocks,
    ExpandLists,
    RetileMap,
    Tile,
    both_lists,
)
from torchext.attention.mods.compose import within_blocks
from torchext.attention.problem import Problem, row_tensor
from torchext.runtime.params import Struct
from torchext.runtime.sizes import ceil_div, maximum, minimum, round_up
from torchext.runtime.tensor_meta import TensorMeta

FEW_KEYS = 256  # skipping some of their blocks would not pay for another launch


class BlockSource(NamedTuple):
    """A kernel's member `blocks`."""

    cpp_type: str
    params: Struct


class _HasTile(Protocol):
    @property
    def tile(self) -> Tile: ...


_Tiling = TypeVar("_Tiling", bound=_HasTile)


def _listed_block(problem: Problem) -> Tile:
    args = problem.args
    return Tile(minimum(args.q_block, problem.q_len), minimum(args.kv_block, problem.kv_len))


def _blocks_cut_tiles(problem: Problem, tile: Tile) -> bool:
    """Whether some tile lies in two of the lists' blocks."""
    args = problem.args
    sides = (args.q_block, tile.rows, problem.q_len), (args.kv_block, tile.keys, problem.kv_len)
    return bool(problem.lists) and any(block % side and block < n for block, side, n in sides)


def _new_map(problem: Problem, batch: int, heads: int, tile: Tile) -> TensorMeta:
    rows, columns = ceil_div(problem.q_len, tile.rows), ceil_div(problem.kv_len, tile.keys)
    return problem.plan.workspace((batch, heads, rows, columns), torch.uint8)


def classify_blocks(
    problem: Problem, tile: Tile, *, q_len: int, padding_masks: bool = False, spare: int = 0
) -> TensorMeta:
    """Evaluates the mask into a map, with `spare` more rows and columns that are masked out."""
    mask = problem.mask
    batch = problem.batch if mask and mask.reads("batch") else 1
    heads = problem.heads if mask and mask.reads("head") else 1
    rows, columns = ceil_div(q_len, tile.rows), ceil_div(problem.kv_len, tile.keys)
    tiles = problem.plan.workspace((batch, heads, rows + spare, columns + spare), torch.uint8)
    problem.plan.launch(ClassifyBlocks(problem, tiles, tile, q_len, padding_masks))
    return tiles


def _expand_lists(problem: Problem) -> TensorMeta:
    """Makes a map with an entry for each of the lists' own blocks."""
    lists = [each for pair in problem.lists for each in pair]
    batch, heads = (maximum(*(each.shape[dim] for each in lists)) for dim in (0, 1))
    blocks = _new_map(problem, batch, heads, _listed_block(problem))
    problem.plan.launch(ExpandLists(problem, blocks))
    return blocks


def _move_lists_into_mask(problem: Problem) -> TensorMeta:
    """Has the mask read the lists' map for each score, and returns that map."""
    blocks = _expand_lists(problem)
    problem.mask = within_blocks(problem.mask, len(problem.tables), len(problem.ints))
    problem.tables.append(blocks)
    problem.ints += _listed_block(problem)
    return blocks


def _retile(problem: Problem, blocks: TensorMeta, tile: Tile) -> TensorMeta:
    tiles = _new_map(problem, blocks.shape[0], blocks.shape[1], tile)
    problem.plan.launch(
        RetileMap(problem, tiles, tile, blocks=blocks, block=_listed_block(problem))
    )
    return tiles


def _classify_tiles(problem: Problem, tile: Tile) -> TensorMeta:
    """A mask of keys alone, such as padding, is evaluated for one query, which stands for all."""
    reads_queries = problem.mask and problem.mask.reads("q")
    return classify_blocks(problem, tile, q_len=problem.q_len if reads_queries else 1)


def _uniform_state(problem: Problem) -> str:
    return "kPartial" if problem.mask else "kFull"


def _is_worth_classifying(problem: Problem) -> bool:
    """A map of a packed batch would grow with the square of its tokens."""
    return problem.mask is not None and not problem.is_packed and problem.kv_len > FEW_KEYS


def block_lists(problem: Problem, tile_keys: int) -> Struct:
    """Fills a BlockLists. A block that is the whole length grows to a multiple of `tile_keys`."""
    block = _listed_block(problem)
    keys = round_up(block.keys, tile_keys)
    sizes = {"q_block": block.rows, "kv_block": keys, "kv_blocks": ceil_div(problem.kv_len, keys)}
    return {**both_lists(problem), **sizes}


def by_rows(problem: Any, choose_tiling: Callable[[Any], _Tiling]) -> tuple[_Tiling, BlockSource]:
    """Plans a source that lists a tile's key blocks. It may change the mask, and so the tile."""
    tiling = choose_tiling(problem)
    if _blocks_cut_tiles(problem, tiling.tile):
        blocks = _move_lists_into_mask(problem)
        tiling = choose_tiling(problem)
        return tiling, BlockSource("SparsityMap", row_tensor(_retile(problem, blocks, tiling.tile)))
    if problem.lists:
        return tiling, BlockSource("BlockLists", block_lists(problem, tiling.tile.keys))
    if _is_worth_classifying(problem):
        return tiling, BlockSource("SparsityMap", row_tensor(_classify_tiles(problem, tiling.tile)))
    return tiling, BlockSource(f"AllBlocks<{_uniform_state(problem)}>", {})


def by_position(problem: Problem) -> BlockSource:
    """Plans a source that gives the state at any position, for tiles within 128 x 128."""
    block = Tile(rows=128, keys=128)
    if _blocks_cut_tiles(problem, block):
        states = _retile(problem, _move_lists_into_mask(problem), block)
    elif problem.lists:
        states, block = _expand_lists(problem), _listed_block(problem)
    elif _is_worth_classifying(problem):
        states = _classify_tiles(problem, block)
    else:
        return BlockSource(f"UniformSparsity<{_uniform_state(problem)}>", {})
    params: Struct = {"map": row_tensor(states), "q_block": block.rows, "kv_block": block.keys}
    return BlockSource("BlockSparsity", params)
