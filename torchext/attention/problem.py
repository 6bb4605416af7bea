"""A call as attention's kernels see it, and the configs and parameters that they share."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torchext.attention import dropout, limits
from torchext.attention.args import UNBOUNDED, AttentionArgs
from torchext.attention.kernels.tile_table import (
    SPARE_SEQUENCES,
    TILE_ENTRY_WORDS,
    MakeTileTable,
    SequenceSource,
    entry_table,
    table_words,
    token_counts,
)
from torchext.attention.mods import functor
from torchext.attention.mods.compose import SCALED_SCORE
from torchext.attention.mods.functor import Functor
from torchext.attention.mods.lowering import NARROW_LIMIT, Indices
from torchext.attention.mods.program import Program
from torchext.attention.splitting import Work
from torchext.runtime.checks import HALVES
from torchext.runtime.kernel import CPP_TYPES, Config, Kernel
from torchext.runtime.params import (
    I64,
    U32,
    FloatArgument,
    Pointer,
    Struct,
    TensorMap,
    Value,
    lay_out,
)
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div, maximum, minimum, round_up
from torchext.runtime.tensor_meta import TensorMeta

MOD_TYPES: Config = {name: f"::{name}" for name in ("ModArgs", "ScoreMod", "MaskMod")}


def row_bytes(dim: int, element_bytes: int = 2) -> int:
    """Returns a row's size in shared memory, whose tiles are made of 128-byte swizzle atoms."""
    return round_up(dim * element_bytes, 128)


def column_slices(dim: int) -> int:
    """Counts the warps of an sm80 kernel that share the sums of a row."""
    return 1 if dim <= limits.MAX_NARROW_DIM else 2


def slice_width(dim: int) -> int:
    """Counts the columns of the wider slice, as csrc/attention/column_slices.cuh does."""
    return round_up(dim, 16) if column_slices(dim) == 1 else round_up(dim, 128) // 2


def consumer_registers(producer_registers: int) -> int:
    """Shares out the 504 that a Hopper CTA has for a producer thread and two consumer threads."""
    return (504 - producer_registers) // 2


def row_tensor(tensor: TensorMeta) -> Struct:
    """Fills a RowTensor or a SparsityMap."""
    batch, head, row = map(I64, tensor.broadcast_strides[:3])
    return {"data": tensor, "batch_stride": batch, "head_stride": head, "row_stride": row}


def per_head(tensor: TensorMeta | None) -> Struct:
    """Fills a PerHead from a tensor of [], [heads] or [batch, heads]."""
    batch, head = map(I64, [0, 0, *(tensor.broadcast_strides if tensor else ())][-2:])
    return {"data": tensor, "batch_stride": batch, "head_stride": head}


def _table(table: TensorMeta) -> Struct:
    if not table.ndim:
        return {"data": table}
    return {"data": table, "sizes": [*map(I64, table.shape)], "strides": [*map(I64, table.strides)]}


class TileShape(NamedTuple):
    """How a launch divides its work."""

    rows: int  # of each head
    by_keys: bool = False  # the rows are keys
    heads: int = 1  # that a tile of queries packs
    splits: int = 1


class Problem:
    """A checked call that has scores, and whose q, k and v have aligned rows."""

    least_tiled_queries = 0  # a packed call's shorter sequences are left to another kernel

    def __init__(self, plan: Plan, args: AttentionArgs[TensorMeta]) -> None:
        self.plan, self.gpu, self.args = plan, plan.gpu, args
        self.batch, self.heads, self.q_len, _ = args.q.shape
        self.kv_heads, self.kv_len = args.v.shape[1], self.key_capacity()
        self.qk_dim, self.v_dim = int(args.q.shape[3]), int(args.v.shape[3])
        for name, length in (("q", self.q_len), ("k", self.kv_len)):
            if length >= limits.MAX_LENGTH:
                raise ValueError(
                    f"ext::flex_attn: {name}'s length, {length}, must be below {limits.MAX_LENGTH}"
                )
        self.is_wide = limits.is_wide(self.qk_dim, self.v_dim)
        self.gqa_group = self.heads // self.kv_heads
        self.lists, self.is_packed = args.block_lists(), args.is_packed
        self._tile_tables: dict[tuple[int, bool], Struct] = {}
        # What the mods read. A plan may add a table of its own, and change the mask to read it.
        self.tables, self.ints = [*(args.captures or ())], [*(args.ints or ())]
        self.mask = args.mask
        # The softmax applies a plain scale for free, provided that it keeps the scores' order.
        self.scale = float(args.softmax_scale)
        is_plain = args.score is None and 1e-15 < self.scale < 1e15
        self.score = None if is_plain else args.score or SCALED_SCORE
        self.log2_scale = math.log2(math.e) * (self.scale if is_plain else 1.0)

    def key_capacity(self) -> int:
        return self.args.v.shape[2]

    def needs_wide_indices(self) -> bool:
        sizes = [self.args.sequences, self.heads, self.q_len, self.kv_len]
        sizes += [size for table in self.tables for size in table.shape]
        spans = (
            sum((size - 1) * stride for size, stride in zip(t.shape, t.strides, strict=True))
            for t in self.tables
        )
        return (
            not all(-NARROW_LIMIT < value < NARROW_LIMIT for value in self.args.ints or ())
            or any(size >= NARROW_LIMIT for size in sizes)
            or any(span >= 2**31 for span in spans)
        )

    def indices(self) -> Indices:
        return Indices(wide=self.needs_wide_indices(), signed_queries=self.is_packed)

    def _can_stream(self, table: TensorMeta) -> bool:
        """Whether its rows can be read eight keys at a time."""
        if table.dtype not in HALVES or not table.ndim:
            return False
        keys = table.shape[-1]
        return keys >= self.kv_len and keys % 8 == 0 and table.has_aligned_rows()

    def functor(
        self, name: str, program: Program | None, streams: bool = False, kv_stationary: bool = False
    ) -> Functor:
        tables = self.args.captures or ()
        streamable = [slot for slot, t in enumerate(tables) if streams and self._can_stream(t)]
        return functor.generate(name, program, self.indices(), frozenset(streamable), kv_stationary)

    def forward_mods(self, streams: bool = False) -> tuple[Functor, Functor]:
        return self.functor("ScoreMod", self.score, streams), self.functor("MaskMod", self.mask)

    def mod_definitions(self, *mods: Functor) -> str:
        """Writes ModArgs and the functors."""
        tables = [(table.dtype, table.ndim) for table in self.tables]
        declaration = functor.arguments_struct(tables, len(self.ints), len(self.args.floats or ()))
        return declaration + "".join(mod.code for mod in mods)

    def mod_args(self) -> Struct:
        values: Struct = {f"table{slot}": _table(table) for slot, table in enumerate(self.tables)}
        if self.ints:
            values["ints"] = [I64(value) for value in self.ints]
        if self.args.floats:
            values["floats"] = [FloatArgument(slot) for slot in range(len(self.args.floats))]
        values["scale"] = self.scale
        if (size := lay_out(values).size) > limits.MAX_ARGUMENT_BYTES:
            raise ValueError(
                f"ext::flex_attn: the mods' tensors and numbers take {size} bytes of kernel "
                f"parameters, and at most {limits.MAX_ARGUMENT_BYTES} fit; put numbers in a tensor"
            )
        return values

    @property
    def has_lists_by_head(self) -> bool:
        return any(each.shape[1] > 1 for pair in self.lists for each in pair)

    @property
    def has_scales(self) -> bool:
        return any((self.args.q_scale, self.args.k_scale, self.args.v_scale))

    def config(self) -> Config:
        """Returns what the Config of every attention kernel has."""
        lengths, sinks = self.args.kv_lengths, self.args.sinks
        return {
            "Element": CPP_TYPES[self.args.q.dtype],
            "Length": CPP_TYPES[lengths.dtype] if lengths else "i32",
            "Sink": CPP_TYPES[sinks.dtype] if sinks else "f32",
            "kQkDim": self.qk_dim,
            "kVDim": self.v_dim,
            "kLengths": lengths is not None,
            "kWindow": self.args.window_left != UNBOUNDED,
            "kPacked": self.is_packed,
            "kSplit": False,
            "kAddsSplits": False,
            "kSinks": sinks is not None,
            "kDropout": self.args.dropout_p > 0,
            "kScales": self.has_scales,
        }

    def tiled_config(self, is_split: bool) -> Config:
        """Adds what the kernels that iterate over blocks have."""
        tiles = "PackedScheduler" if self.is_packed else "TileScheduler"
        scheduler = f"SplitScheduler<{tiles}>" if is_split else tiles
        return self.config() | MOD_TYPES | {"Scheduler": scheduler, "kSplit": is_split}

    def _heads_of(self, tile: TileShape) -> tuple[int, int]:
        """Counts a scheduler's heads: all, and those of a section, which share their columns."""
        if tile.by_keys:
            return self.kv_heads * tile.splits, 1
        of_a_group = ceil_div(self.gqa_group, tile.heads) * tile.splits
        return self.kv_heads * of_a_group, of_a_group

    def work(self, tile: TileShape) -> Work:
        """Estimates it from the sizes. A mask is taken to be as uneven as a causal one."""
        rows, by_keys = tile.rows, tile.by_keys
        own, passed = (self.kv_len, self.q_len) if by_keys else (self.q_len, self.kv_len)
        (heads, _), (lower, upper) = self._heads_of(tile), self._diagonals()
        longest = minimum(passed, own - lower if by_keys else own + upper)
        tiles = self.batch * heads * ceil_div(own, rows)
        if self.is_packed:  # its longest sequence is taken to have twice the mean length
            longest = minimum(passed, 2 * passed // maximum(self.args.sequences, 1))
            tiles += heads * minimum(self.args.sequences, own) // 2
        longest = maximum(longest, 1)
        is_even = not (self.is_uneven or self.is_packed)
        mean = longest if is_even else longest - minimum(own, longest) // 2
        if UNBOUNDED not in (self.args.window_left, self.args.keys_ahead):
            longest, mean = (minimum(each, upper - lower + rows) for each in (longest, mean))
        return Work(tiles, self.gqa_group if by_keys else 1, longest, mean, is_even, self.is_packed)

    @property
    def is_uneven(self) -> bool:
        return bool(self.args.keys_ahead != UNBOUNDED or self.mask or self.lists)

    def _diagonals(self) -> tuple[int, int]:
        """Returns the least and the largest kv - q that is visible, within 32 bits."""
        args, shift = self.args, 0
        if args.bottom_right and not self.is_packed:  # a packed call's positions are aligned so
            shift = self.kv_len - self.q_len
        lower, upper = -self.q_len, self.kv_len
        if self.is_packed:
            lower, upper = -self.kv_len, self.q_len
        if args.window_left != UNBOUNDED:
            lower = maximum(lower, shift - min(args.window_left, 2**31))
        if args.keys_ahead != UNBOUNDED:
            upper = minimum(upper, shift + min(args.keys_ahead, 2**31))
        return lower, upper

    def sizes_and_extras(self) -> Struct:
        """Fills an AttentionSizes and an Extras, which always come together."""
        args, (lower_diagonal, diagonal) = self.args, self._diagonals()
        return {
            "sizes": {
                "heads": self.heads,
                "heads_per_kv_head": self.gqa_group,
                "q_len": self.q_len,
                "keys": {"length": self.kv_len, "diagonal": diagonal},
            },
            "extras": {
                "lengths": per_head(args.kv_lengths and args.kv_lengths.unsqueezed(-1)),
                "sinks": per_head(args.sinks),
                "q_scale": per_head(args.q_scale),
                "k_scale": per_head(args.k_scale),
                "v_scale": per_head(args.v_scale),
                "seed": args.seed,
                "drop_below": U32(dropout.drop_below(args.dropout_p)),
                "keep_scale": dropout.keep_scale(args.dropout_p),
                "bottom_right": args.bottom_right,
                "lower_diagonal": lower_diagonal,
            },
        }

    def rows(self, tensor: TensorMeta) -> Struct:
        """Fills the RowTensor of an operand or a result. csrc/attention/sequence.cuh reads it."""
        filled = row_tensor(tensor)
        return filled | {"batch_stride": filled["row_stride"]} if self.is_packed else filled

    def plain_tensor_map(
        self, tensor: TensorMeta, box_rows: int, batch: int, box_heads: int = 1
    ) -> TensorMap:
        """Describes [batch, heads, rows, dim] in 16-bit units."""
        _, heads, rows, dim = tensor.shape
        size = tensor.dtype.itemsize
        return TensorMap(
            base=Pointer.to(tensor),
            element_bytes=2,
            sizes=(ceil_div(dim * size, 2), rows, heads, batch),
            byte_strides=tuple(size * stride for stride in tensor.broadcast_strides[2::-1]),
            box=(64, box_rows, box_heads, 1),
        )

    def tensor_map(self, tensor: TensorMeta, box_rows: int, box_heads: int = 1) -> TensorMap:
        """Describes an operand for a MappedRows."""
        if not self.is_packed:
            return self.plain_tensor_map(tensor, box_rows, self.batch, box_heads)
        rows, (_, *strides) = tensor.shape[2], tensor.broadcast_strides
        earlier = tensor._replace(offset=tensor.offset - rows * strides[1] * tensor.dtype.itemsize)
        sliding = earlier.view((rows + 1, *tensor.shape[1:]), (strides[1], *strides))
        return self.plain_tensor_map(sliding, box_rows, rows + 1, box_heads)

    def sequence_source(self) -> SequenceSource:
        of_queries, of_keys = self.args.offsets()
        return SequenceSource(
            queries=token_counts(of_queries, most=self.q_len),
            keys=token_counts(of_keys, most=self.kv_len),
            sequences=self.args.sequences,
        )

    def most_tiles(self, rows: int, by_keys: bool) -> int:
        """Bounds a packed call's tiles for one head: each sequence may add a partial one."""
        tokens = self.kv_len if by_keys else self.q_len
        return tokens // rows + minimum(self.args.sequences + SPARE_SEQUENCES, tokens)

    def schedule(self, words: TensorMeta, maker: Callable[[Struct], Kernel]) -> Struct:
        """Fills an EntryTable, and adds the launch that makes it. `words` may be placed already."""
        table = entry_table(self.plan.buffer(words) if words.slot is None else words)
        self.plan.launch(maker(table))
        return table

    def tile_table(self, rows: int, by_keys: bool = False) -> Struct:
        """Fills a TileTable. The first use of one adds the launch that makes it."""
        if (rows, by_keys) not in self._tile_tables:
            source, least_rows = self.sequence_source(), self.least_tiled_queries
            self._tile_tables[rows, by_keys] = self.schedule(
                words=table_words(
                    self.most_tiles(rows, by_keys), TILE_ENTRY_WORDS, self.plan.device
                ),
                maker=lambda table: MakeTileTable(source, table, rows, by_keys, least_rows),
            )
        return self._tile_tables[rows, by_keys]

    def _tiles_per_head(self, tile: TileShape) -> int:
        if self.is_packed:
            return self.most_tiles(tile.rows, tile.by_keys)
        return ceil_div(self.kv_len if tile.by_keys else self.q_len, tile.rows)

    def tile_count(self, tile: TileShape) -> int:
        """For a packed call it is a bound."""
        count = self._tiles_per_head(tile) * self._heads_of(tile)[0] * self.batch
        if count >= 2**31:
            raise ValueError(f"ext::flex_attn: q of shape {self.args.q.shape} has too many rows")
        return count

    def tile_scheduler(self, tile: TileShape, counter: Value, ctas_per_sm: int = 1) -> Struct:
        """Fills a TileScheduler or a PackedScheduler. Only persistent kernels have a counter."""
        heads, section_heads = self._heads_of(tile)
        common: Struct = {"counter": counter, "heads": heads, "section_heads": section_heads}
        # Two rounds of tiles in order of length are enough to level out the longest one.
        last_tiles = 2 * ctas_per_sm * self.gpu.sms if self.is_uneven else 1
        passes_a_group = self.gqa_group > 1 and tile.splits == 1 and not self.is_packed
        if self.is_uneven and tile.by_keys and not passes_a_group:
            # After other sections, a second round of short tiles costs more in L2 than it saves.
            count = 2 * last_tiles if self.is_packed else self.tile_count(tile)
            last_tiles //= 1 + minimum(count // (last_tiles + 1), 1)
        if self.is_packed:
            table = self.tile_table(tile.rows, tile.by_keys)
            return common | {"table": table, "last_tiles": last_tiles}
        tiles_per_head = self._tiles_per_head(tile)
        last_sections = ceil_div(last_tiles, section_heads * tiles_per_head)
        return common | {
            "tiles": self.tile_count(tile),
            "tiles_per_head": tiles_per_head,
            "last_section_heads": minimum(heads * self.batch, section_heads * last_sections),
        }
