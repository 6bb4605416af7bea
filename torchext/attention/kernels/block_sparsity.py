"""The small kernels that find which blocks of scores are masked out, partial or full."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchext.attention.args import MaskArgs
from torchext.attention.examples import KV_LEN, Q_LEN, forward_example
from torchext.attention.mods.recorder import Arguments
from torchext.attention.mods.tracing import trace
from torchext.attention.problem import Problem, row_tensor
from torchext.runtime.kernel import Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.sizes import ceil_div, round_up
from torchext.runtime.tensor_meta import TensorMeta

_HEADER = "attention/block_sparsity.cuh"


class Tile(NamedTuple):
    rows: int
    keys: int


def _map_shape(shape: Sequence[int]) -> Struct:
    _, heads, rows, columns = shape
    return {"heads": heads, "rows": rows, "columns": columns}


def _block_list(counts: TensorMeta | None = None, indices: TensorMeta | None = None) -> Struct:
    return {
        "counts": counts,
        "indices": indices,
        "count_strides": [I64(n) for n in (counts.broadcast_strides if counts else [0] * 3)],
        "index_strides": [I64(n) for n in (indices.broadcast_strides if indices else [0] * 4)],
        "capacity": indices.shape[3] if indices else 0,
    }


def both_lists(problem: Problem) -> Struct:
    """Fills the BlockLists `partial` and `full`. Either may be absent."""
    partial, full, *_ = *problem.lists, (), ()
    return {"partial": _block_list(*partial), "full": _block_list(*full)}


def _mask_example() -> Example:
    device = torch.device("cpu")
    program = trace(lambda b, h, q, kv: kv <= q, "mask", Arguments(device))
    return Example("a causal mask", "mask_blocks", MaskArgs([1, 1, 300, 400], device, program))


def _odd_blocks_example(sms: int) -> Example:
    """Each row of 48 queries sees every other block of 48 keys."""
    rows, columns = ceil_div(Q_LEN, 48), ceil_div(KV_LEN, 48)
    indices = torch.arange(0, columns, 2, dtype=torch.int32).repeat(1, 1, rows, 1)
    counts = torch.full((1, 1, rows), indices.shape[3], dtype=torch.int32)
    return forward_example(
        "blocks of 48",
        sms,
        dim=64,
        kv_num_blocks=counts,
        kv_indices=indices,
        q_block=48,
        kv_block=48,
    )


@dataclass
class ClassifyBlocks(Kernel):
    name = "ext_classify_blocks"
    summary = "Evaluates a mask that has no block lists"
    header, struct = _HEADER, "ClassifyBlocks"

    problem: Problem
    map: TensorMeta
    tile: Tile
    q_len: int
    padding_masks: bool

    def definitions(self) -> str:
        return self.problem.mod_definitions(self.problem.functor("MaskMod", self.problem.mask))

    def config(self) -> Config:
        types: Config = {"ModArgs": "::ModArgs", "MaskMod": "::MaskMod"}
        return types | {"kRows": self.tile.rows, "kKeys": self.tile.keys}

    def params(self) -> Struct:
        return {
            "map": self.map,
            "shape": _map_shape(self.map.shape),
            "q_len": self.q_len,
            "kv_len": self.problem.kv_len,
            "padding_masks": self.padding_masks,
            "mod_args": self.problem.mod_args(),
        }

    def grid(self) -> Grid:
        return Grid(ctas=math.prod(self.map.shape), threads=min(round_up(self.tile.keys, 32), 128))

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield _mask_example()


@dataclass
class ListBlocks(Kernel):
    name = "ext_list_blocks"
    summary = "Writes a BlockMask's lists"
    header, struct = _HEADER, "ListBlocks"

    blocks: TensorMeta
    shape: tuple[int, ...]  # of that map, with every batch entry and head
    lists: Sequence[TensorMeta]  # counts and indices; partial and full; by rows and by columns

    def params(self) -> Struct:
        pairs = zip(self.lists[::2], self.lists[1::2], strict=True)
        lists = [{"counts": counts, "indices": indices} for counts, indices in pairs]
        return {
            "blocks": row_tensor(self.blocks),
            "shape": _map_shape(self.shape),
            "lists": [lists[:2], lists[2:]],
        }

    def grid(self) -> Grid:
        batch, heads, rows, columns = self.shape
        return Grid(ctas=batch * heads * (rows + columns), threads=64)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield _mask_example()


@dataclass
class ExpandLists(Kernel):
    name = "ext_expand_lists"
    summary = "Turns a BlockMask's lists into a map"
    header, struct = _HEADER, "ExpandLists"

    problem: Problem
    map: TensorMeta

    def params(self) -> Struct:
        return {"map": self.map, "shape": _map_shape(self.map.shape), **both_lists(self.problem)}

    def grid(self) -> Grid:
        return Grid(ctas=math.prod(self.map.shape[:3]), threads=128)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield _odd_blocks_example(sms)


@dataclass
class RetileMap(Kernel):
    name = "ext_retile_map"
    summary = "Turns a map of a BlockMask's blocks into one of a kernel's tiles"
    header, struct = _HEADER, "RetileMap"

    problem: Problem
    map: TensorMeta
    tile: Tile
    blocks: TensorMeta
    block: Tile

    def params(self) -> Struct:
        return {
            "map": self.map,
            "shape": _map_shape(self.map.shape),
            "tiles": I64(math.prod(self.map.shape)),
            "blocks": row_tensor(self.blocks),
            "q_len": self.problem.q_len,
            "kv_len": self.problem.kv_len,
            "q_block": self.block.rows,
            "kv_block": self.block.keys,
            "tile_rows": self.tile.rows,
            "tile_keys": self.tile.keys,
        }

    def grid(self) -> Grid:
        return Grid(ctas=ceil_div(math.prod(self.map.shape), 128), threads=128)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield _odd_blocks_example(sms)
