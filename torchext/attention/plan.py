"""From a GPU and a problem to launches. Pure: it touches no device and no data.

Each parameter below mirrors a struct in csrc/, member by member.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from torchext.attention import tiles as tile_choice
from torchext.attention.mods import functor
from torchext.attention.mods.compose import SCALED_SCORE, within_blocks
from torchext.attention.mods.lowering import NARROW_LIMIT
from torchext.attention.mods.program import Program
from torchext.attention.problem import Problem, Spec, ceil_div, default_scale, output_strides
from torchext.attention.tiles import Tiles
from torchext.runtime.compiler import KernelSource, entry_point
from torchext.runtime.device import Gpu
from torchext.runtime.launch import (
    NULL,
    Field,
    FloatArgument,
    IntArgument,
    Launch,
    Pointer,
    TensorMap,
    f32,
    i32,
    i64,
    lay_out,
)

MAX_DIM = 256
MAX_LENGTH = 2**30
MAX_ARGUMENT_BYTES = 3072
KERNEL_NAME = "ext_flex_attn_sm90"
_TARGET = "sm_90a"
_ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}

# A call's addresses: these, then the block lists that are present, the captures, the workspaces.
_OUT, _LSE, _COUNTER, _Q, _K, _V, _FIRST_LIST = range(7)


@dataclass
class Plan:
    launches: list[Launch] = field(default_factory=list)
    workspace_bytes: list[int] = field(default_factory=list)


def limitation(gpu: Gpu, dtype: torch.dtype, qk_dim: int, v_dim: int) -> str | None:
    """Why no kernel covers such a call, or None."""
    if gpu.capability != (9, 0):
        major, minor = gpu.capability
        return f"the kernels need a Hopper GPU (sm_90), and {gpu.name} is sm_{major}{minor}"
    if dtype not in _ELEMENTS:
        return f"the kernels take torch.bfloat16 and torch.float16, not {dtype}"
    if qk_dim > MAX_DIM or v_dim > MAX_DIM:
        return f"the kernels take head dims up to {MAX_DIM}, not {qk_dim} (q, k) and {v_dim} (v)"
    return None


def has_wide_ints(ints: Sequence[int]) -> bool:
    return bool(ints) and max(map(abs, ints)) >= NARROW_LIMIT


def has_aligned_rows(tensor: Spec) -> bool:
    """Whether the rows of a 16-bit tensor are contiguous and start at multiples of 16 bytes."""
    *outer, (dim, dim_stride) = zip(tensor.shape, tensor.strides, strict=True)
    aligned = tensor.aligned and all(n == 1 or stride % 8 == 0 for n, stride in outer)
    return aligned and (dim == 1 or dim_stride == 1)


def _can_stream(table: Spec, kv_len: int) -> bool:
    """Whether its rows can be read eight keys at a time."""
    if table.dtype not in _ELEMENTS or not table.shape:
        return False
    return table.shape[-1] >= kv_len and table.shape[-1] % 8 == 0 and has_aligned_rows(table)


def _broadcast_strides(tensor: Spec) -> list[int]:
    return [0 if n == 1 else stride for n, stride in zip(tensor.shape, tensor.strides, strict=True)]


def _tensor_map(slot: int, tensor: Spec, batch: int, rows: int) -> TensorMap:
    sizes = (batch, *tensor.shape[1:])
    byte_strides = [2 * stride for stride in _broadcast_strides(tensor)[:3]]
    return TensorMap(slot, 2, sizes[::-1], tuple(byte_strides[::-1]), (64, rows, 1, 1))


def _contiguous_bytes(shape: Sequence[int], device: torch.device) -> Spec:
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return Spec(tuple(shape), strides, torch.uint8, device)


def _needs_wide_indices(tables: Sequence[Spec], sizes: Sequence[int]) -> bool:
    spans = [sum((n - 1) * s for n, s in zip(t.shape, t.strides, strict=True)) for t in tables]
    sizes = [*sizes, *(size for table in tables for size in table.shape)]
    return max(sizes) >= NARROW_LIMIT or max(spans, default=0) >= 2**31


def _config(members: dict[str, str | int | bool]) -> str:
    lines = [
        f"  using {name} = {value};"
        if isinstance(value, str)
        else f"  static constexpr {type(value).__name__} {name} = {str(value).lower()};"
        for name, value in members.items()
    ]
    return "\n".join(["struct Config {", *lines, "};", ""])


def _source(name: str, header: str, definitions: str, kernel: str, threads: int) -> KernelSource:
    includes = f'#include "common/mod_math.cuh"\n#include "{header}"\nusing namespace ext;\n'
    return KernelSource(name, includes + definitions + entry_point(name, kernel, threads), _TARGET)


class _Planner:
    def __init__(self, gpu: Gpu, problem: Problem, wide_ints: bool) -> None:
        self.gpu, self.problem, self.plan = gpu, problem, Plan()
        self.batch, self.heads, self.q_len, self.qk_dim = problem.q.shape
        _, self.kv_heads, self.kv_len, self.v_dim = problem.v.shape
        self.scale = default_scale(problem.scale, self.qk_dim)
        self.lists = [tensor for tensor in problem.lists if tensor is not None]
        first_capture = _FIRST_LIST + len(self.lists)
        self.tables = list(enumerate(problem.captures, first_capture))
        self.first_workspace = first_capture + len(self.tables)
        self.fixed_ints: list[int] = []  # follow the call's own
        # A block beyond the length is the whole length, which any tile divides.
        self.q_block = problem.q_block if problem.q_block < self.q_len else None
        self.kv_block = problem.kv_block if problem.kv_block < self.kv_len else None
        self.wide_ints = wide_ints
        self.mask = problem.mask
        # The softmax applies a plain scale for free, provided that it keeps the scores' order.
        plain = problem.score is None and 1e-30 < self.scale < 1e30
        self.score = None if plain else problem.score or SCALED_SCORE

    def functor(self, name: str, program: Program | None) -> functor.Functor:
        sizes = (self.batch, self.heads, self.q_len, self.kv_len)
        wide = self.wide_ints or _needs_wide_indices([table for _, table in self.tables], sizes)
        tables = enumerate(self.problem.captures if program is self.score else ())
        streamable = frozenset(slot for slot, table in tables if _can_stream(table, self.kv_len))
        return functor.generate(name, program, wide, streamable)

    def mod_arguments(self) -> tuple[str, Field]:
        problem = self.problem
        fields: list[Field] = [
            (Pointer(slot), *i64(*t.shape, *t.strides)) for slot, t in self.tables
        ]
        fields += [*map(IntArgument, range(problem.int_count)), *i64(*self.fixed_ints)]
        fields += [*map(FloatArgument, range(problem.float_count)), f32(self.scale)]
        size = len(lay_out(tuple(fields)).data)
        if size > MAX_ARGUMENT_BYTES:
            raise ValueError(
                f"ext::flex_attn: the mods' tensors and numbers take {size} bytes of kernel "
                f"parameters, and at most {MAX_ARGUMENT_BYTES} fit; put numbers in a tensor"
            )
        declaration = functor.arguments_struct(
            [(table.dtype, len(table.shape)) for _, table in self.tables],
            problem.int_count + len(self.fixed_ints),
            problem.float_count,
        )
        return declaration, tuple(fields)

    def new_map(self, *shape: int) -> tuple[int, Spec]:
        self.plan.workspace_bytes.append(math.prod(shape))
        slot = self.first_workspace + len(self.plan.workspace_bytes) - 1
        return slot, _contiguous_bytes(shape, self.problem.q.device)

    def new_tile_map(self, batch: int, heads: int, tiles: Tiles) -> tuple[int, Spec]:
        rows, columns = ceil_div(self.q_len, tiles.rows), ceil_div(self.kv_len, tiles.keys)
        return self.new_map(batch, heads, rows, columns)

    def block_list(self, first: int) -> Field:
        if first >= len(self.lists):
            return (NULL, NULL, i64(*[0] * 7), *i32(0))
        counts, indices = self.lists[first : first + 2]
        return (
            Pointer(_FIRST_LIST + first),
            Pointer(_FIRST_LIST + first + 1),
            i64(*_broadcast_strides(counts), *_broadcast_strides(indices)),
            *i32(indices.shape[3]),
        )

    def add_helper(
        self, name: str, kernel: str, definitions: str, blocks: int, threads: int, *fields: Field
    ) -> None:
        source = _source(name, "common/coverage.cuh", definitions, kernel, threads)
        self.plan.launches.append(Launch(source, blocks, threads, 0, fields))

    def cover_mask(self, mask: Program, tiles: Tiles) -> Field:
        """Finds the hidden and the full tiles of a mask that came without lists."""
        batch = self.batch if mask.reads("batch") else 1
        slot, tile_map = self.new_tile_map(batch, self.heads if mask.reads("head") else 1, tiles)
        declaration, arguments = self.mod_arguments()
        config = {"ModArgs": "::ModArgs", "MaskMod": "::MaskMod"}
        definitions = declaration + self.functor("MaskMod", mask).code
        self.add_helper(
            "ext_cover_mask",
            "CoverMask<Config>",
            definitions + _config({**config, "kRows": tiles.rows, "kKeys": tiles.keys}),
            math.prod(tile_map.shape),
            tiles.keys,
            Pointer(slot),
            i32(*tile_map.shape[1:]),
            *i32(self.q_len, self.kv_len),
            arguments,
        )
        return _coverage_map(slot, tile_map)

    def expand_lists(self) -> tuple[int, Spec]:
        """Makes the lists a table, which the mask then reads for each score of a partial tile."""
        block_sizes = self.block_sizes()
        slot, blocks = self.new_map(
            max(tensor.shape[0] for tensor in self.lists),
            max(tensor.shape[1] for tensor in self.lists),
            ceil_div(self.q_len, block_sizes[0]),
            ceil_div(self.kv_len, block_sizes[1]),
        )
        fields = (Pointer(slot), i32(*blocks.shape[1:]), self.block_list(0), self.block_list(2))
        rows = math.prod(blocks.shape[:3])
        self.add_helper("ext_expand_lists", "ExpandLists", "", rows, 128, *fields)
        self.mask = within_blocks(self.mask, len(self.tables), self.problem.int_count)
        self.tables.append((slot, blocks))
        self.fixed_ints += block_sizes
        return slot, blocks

    def retile(self, blocks_slot: int, blocks: Spec, tiles: Tiles) -> Field:
        slot, tile_map = self.new_tile_map(blocks.shape[0], blocks.shape[1], tiles)
        count = math.prod(tile_map.shape)
        self.add_helper(
            "ext_retile_map",
            "RetileMap",
            "",
            ceil_div(count, 128),
            128,
            Pointer(slot),
            i32(*tile_map.shape[1:]),
            *i64(count),
            _coverage_map(blocks_slot, blocks),
            *i32(self.q_len, self.kv_len, *self.block_sizes(), tiles.rows, tiles.keys),
        )
        return _coverage_map(slot, tile_map)

    def block_sizes(self) -> tuple[int, int]:
        return self.q_block or self.q_len, self.kv_block or self.kv_len

    def choose_tiles(self) -> Tiles:
        mods = self.functor("ScoreMod", self.score), self.functor("MaskMod", self.mask)
        return tile_choice.choose(self.qk_dim, self.v_dim, *mods)

    def choose_blocks(self) -> tuple[Tiles, str, Field]:
        """The tiles, and the kernel's source of key blocks: its C++ type and its value."""
        tiles = self.choose_tiles()
        if not self.lists:
            # With so few blocks, skipping some would not pay for another launch.
            if self.mask and self.kv_len > 2 * tiles.keys:
                return tiles, "CoverageMap", self.cover_mask(self.mask, tiles)
            return tiles, f"AllBlocks<{'kPartial' if self.mask else 'kFull'}>", ()
        if (self.q_block or 0) % tiles.rows == 0 and (self.kv_block or 0) % tiles.keys == 0:
            q_block = self.q_block or self.q_len
            kv_block = self.kv_block or ceil_div(self.kv_len, tiles.keys) * tiles.keys
            sizes = i32(q_block, kv_block, ceil_div(self.kv_len, kv_block))
            return tiles, "BlockLists", (self.block_list(0), self.block_list(2), *sizes)
        slot, blocks = self.expand_lists()
        tiles = self.choose_tiles()
        return tiles, "CoverageMap", self.retile(slot, blocks, tiles)

    def tile_order(self, tiles: Tiles) -> tuple[int, Field]:
        q_tiles, heads = ceil_div(self.q_len, tiles.rows), self.batch * self.heads
        if q_tiles * heads >= 2**31:
            raise ValueError(f"ext::flex_attn: q of shape {self.problem.q.shape} has too many rows")
        section = self.heads // self.kv_heads
        # Two rounds of tiles in order of length are enough to level out the longest one.
        uneven = self.problem.causal or self.mask or self.lists
        last_tiles = 2 * self.gpu.multiprocessors if uneven else 1
        last_section = min(heads, section * ceil_div(last_tiles, section * q_tiles))
        sizes = i32(q_tiles * heads, q_tiles, section, last_section)
        return q_tiles * heads, (Pointer(_COUNTER), *sizes)

    def attend(self) -> Plan:
        problem = self.problem
        tiles, blocks_type, blocks = self.choose_blocks()
        score, mask = self.functor("ScoreMod", self.score), self.functor("MaskMod", self.mask)
        declaration, arguments = self.mod_arguments()
        config = _config(
            {
                "Element": _ELEMENTS[problem.q.dtype],
                "Blocks": blocks_type,
                **{name: f"::{name}" for name in ("ModArgs", "ScoreMod", "MaskMod")},
                "kQkDim": self.qk_dim,
                "kVDim": self.v_dim,
                "kKeys": tiles.keys,
                "kStages": tiles.stages,
                "kQStages": tiles.q_stages,
                "kSpareWeights": tiles.spare_weights,
                "kProducerRegisters": tiles.producer_registers,
                "kConsumerRegisters": tiles.consumer_registers,
                "kSharedBytes": tiles.shared_bytes,
            }
        )
        source = _source(
            KERNEL_NAME,
            "sm90/attention_forward.cuh",
            declaration + score.code + mask.code + config,
            "sm90::AttentionForward<Config>",
            tiles.threads,
        )
        tile_count, order = self.tile_order(tiles)
        parameter: Field = (
            _tensor_map(_Q, problem.q, self.batch, tiles.rows),
            _tensor_map(_K, problem.k, self.batch, tiles.keys),
            _tensor_map(_V, problem.v, self.batch, tiles.keys),
            (Pointer(_OUT), Pointer(_LSE), *i64(*output_strides(problem.q, self.v_dim)[:3])),
            i32(self.heads, self.heads // self.kv_heads, self.q_len, self.kv_len, problem.causal),
            order,
            blocks,
            f32(math.log2(math.e) * (1.0 if self.score else self.scale)),
            arguments,
        )
        grid = min(tile_count, self.gpu.multiprocessors)
        self.plan.launches.append(
            Launch(source, grid, tiles.threads, tiles.shared_bytes, parameter)
        )
        return self.plan


def _coverage_map(slot: int, table: Spec) -> Field:
    return (Pointer(slot), *i64(*_broadcast_strides(table)[:3]))


def plan(gpu: Gpu, problem: Problem, wide_ints: bool = False) -> Plan:
    """For a checked problem that has scores, and whose q, k and v TMA can read."""
    for name, length in (("q", problem.q.shape[2]), ("k", problem.k.shape[2])):
        if length >= MAX_LENGTH:
            raise ValueError(
                f"ext::flex_attn: {name}'s length, {length}, must be below {MAX_LENGTH}"
            )
    return _Planner(gpu, problem, wide_ints).attend()
