"""What every attention plan is built with: slots, buffers, generated code and shared parameters."""

import math

import torch

from torchext.attention import dropout
from torchext.attention.mods import functor
from torchext.attention.mods.compose import SCALED_SCORE
from torchext.attention.mods.functor import Functor
from torchext.attention.mods.lowering import NARROW_LIMIT
from torchext.attention.mods.program import Program
from torchext.attention.plans import limits
from torchext.attention.problem import FP8, LIST_NAMES, Problem, default_scale
from torchext.runtime.device import Gpu
from torchext.runtime.launch import (
    COUNTER_SLOT,
    Field,
    Fixed,
    FloatArgument,
    IntArgument,
    Pointer,
    TensorMap,
    f32,
    i32,
    i64,
    lay_out,
)
from torchext.runtime.planning import Config, Placed, PlanBuilder, pointer
from torchext.runtime.specs import Spec, ceil_div, has_aligned_rows

_ELEMENTS = functor.ELEMENTS | {FP8: "e4m3"}


def without_mods(config: Config) -> Config:
    """For a kernel whose source declares none."""
    return {name: value for name, value in config.items() if "Mod" not in name}


def _can_stream(table: Spec, kv_len: int) -> bool:
    """Whether its rows can be read eight keys at a time."""
    if table.dtype not in (torch.bfloat16, torch.float16) or not table.shape:
        return False
    return table.shape[-1] >= kv_len and table.shape[-1] % 8 == 0 and has_aligned_rows(table)


class Planner(PlanBuilder):
    """For a checked problem that has scores, and whose q, k and v have aligned rows."""

    def __init__(
        self, gpu: Gpu, problem: Problem, wide_ints: bool, **more_inputs: Spec | None
    ) -> None:
        super().__init__(gpu, problem.inputs() | more_inputs)
        self.problem, self.wide_ints = problem, wide_ints
        self.batch, self.heads, self.q_len, self.qk_dim = problem.q.shape
        _, self.kv_heads, self.kv_len, self.v_dim = problem.v.shape
        for name, length in (("q", self.q_len), ("k", self.kv_len)):
            if length >= limits.MAX_LENGTH:
                raise ValueError(
                    f"ext::flex_attn: {name}'s length, {length}, must be below {limits.MAX_LENGTH}"
                )
        self.group = self.heads // self.kv_heads
        self.lists = [self.inputs[name] for name in LIST_NAMES if name in self.inputs]
        self.tables = [self.inputs[f"captures[{i}]"] for i in range(len(problem.captures))]
        self.fixed_ints: list[int] = []  # follow the call's own
        self.scale = default_scale(problem.scale, self.qk_dim)
        self.mask = problem.mask
        # The softmax applies a plain scale for free, provided that it keeps the scores' order.
        plain = problem.score is None and 1e-15 < self.scale < 1e15
        self.score = None if plain else problem.score or SCALED_SCORE
        self.log2_scale = math.log2(math.e) * (self.scale if plain else 1.0)

    def check_count(self, count: int) -> None:
        if count >= 2**31:
            raise ValueError(f"ext::flex_attn: q of shape {self.problem.q.shape} has too many rows")

    def needs_wide_indices(self) -> bool:
        tables = [table.spec for table in self.tables]
        spans = [sum((n - 1) * s for n, s in zip(t.shape, t.strides, strict=True)) for t in tables]
        sizes = [
            self.batch,
            self.heads,
            self.q_len,
            self.kv_len,
            *(n for t in tables for n in t.shape),
        ]
        return self.wide_ints or max(sizes) >= NARROW_LIMIT or max(spans, default=0) >= 2**31

    def functor(
        self, name: str, program: Program | None, streams: bool = False, keys_stay: bool = False
    ) -> Functor:
        tables = enumerate(self.problem.captures if streams else ())
        streamable = frozenset(slot for slot, table in tables if _can_stream(table, self.kv_len))
        return functor.generate(name, program, self.needs_wide_indices(), streamable, keys_stay)

    def forward_mods(self, streams: bool = False) -> tuple[Functor, Functor]:
        return self.functor("ScoreMod", self.score, streams), self.functor("MaskMod", self.mask)

    def mod_arguments(self) -> tuple[str, Field]:
        """The declaration of ModArgs, and its value."""
        problem = self.problem
        fields: list[Field] = [
            (Pointer(slot), *i64(*t.shape, *t.strides)) for slot, t, _ in self.tables
        ]
        fields += [*map(IntArgument, range(problem.int_count)), *i64(*self.fixed_ints)]
        fields += [*map(FloatArgument, range(problem.float_count)), f32(self.scale)]
        size = len(lay_out(tuple(fields)).data)
        if size > limits.MAX_ARGUMENT_BYTES:
            raise ValueError(
                f"ext::flex_attn: the mods' tensors and numbers take {size} bytes of kernel "
                f"parameters, and at most {limits.MAX_ARGUMENT_BYTES} fit; put numbers in a tensor"
            )
        declaration = functor.arguments_struct(
            [(table.dtype, len(table.shape)) for _, table, _ in self.tables],
            problem.int_count + len(self.fixed_ints),
            problem.float_count,
        )
        return declaration, tuple(fields)

    def config(self) -> Config:
        """What the Config of every attention kernel has."""
        problem = self.problem
        lengths, sinks = problem.kv_lengths, problem.sinks
        return {
            "Element": _ELEMENTS[problem.q.dtype],
            "Length": _ELEMENTS[lengths.dtype] if lengths else "i32",
            "Sink": _ELEMENTS[sinks.dtype] if sinks else "f32",
            **{name: f"::{name}" for name in ("ModArgs", "ScoreMod", "MaskMod")},
            "kQkDim": self.qk_dim,
            "kVDim": self.v_dim,
            "kLengths": lengths is not None,
            "kSinks": sinks is not None,
            "kDropout": problem.dropout_p > 0,
            "kScales": any((problem.q_scale, problem.k_scale, problem.v_scale)),
        }

    def sizes(self) -> Field:
        diagonal = self.kv_len
        if self.problem.causal:
            diagonal = self.kv_len - self.q_len if self.problem.bottom_right else 0
        return i32(self.heads, self.group, self.q_len, self.kv_len, diagonal)

    def extras(self) -> Field:
        def per_head(name: str, by_batch: bool = False) -> Field:
            tensor = self.inputs.get(name)
            strides = [0, 0, *tensor.strides, *[0] * by_batch] if tensor else [0, 0]
            return (pointer(tensor), *i64(*strides[-2:]))

        probability = self.problem.dropout_p
        return (
            per_head("kv_lengths", by_batch=True),
            *map(per_head, ("sinks", "q_scale", "k_scale", "v_scale")),
            pointer(self.inputs.get("seed")),
            Fixed("I", dropout.drop_below(probability)),
            f32(dropout.keep_scale(probability)),
            *i32(self.problem.bottom_right),
        )

    def tensor_map(self, tensor: Placed, rows: int) -> TensorMap:
        """In 16-bit units, with boxes of `rows` rows."""
        *outer, dim = tensor.spec.shape
        size = tensor.spec.dtype.itemsize
        sizes = (self.batch, *outer[1:], ceil_div(dim * size, 2))
        byte_strides = tuple(size * stride for stride in tensor.strides[2::-1])
        return TensorMap(tensor.slot, 2, sizes[::-1], byte_strides, (64, rows, 1, 1))

    def tile_order(
        self, tiles: int, heads: int, section: int, resident: int = 1
    ) -> tuple[int, Field]:
        """The count and the TileOrder, given the tiles of a head and the heads that share keys."""
        heads *= self.batch
        self.check_count(tiles * heads)
        # Two rounds of tiles in order of length are enough to level out the longest one.
        uneven = self.problem.causal or self.mask or self.lists
        last_tiles = 2 * resident * self.gpu.multiprocessors if uneven else 1
        last_section = min(heads, section * ceil_div(last_tiles, section * tiles))
        self.plan.counts = self.gpu.architecture == "sm90"  # whose blocks are persistent
        sizes = i32(tiles * heads, tiles, section, last_section)
        return tiles * heads, (Pointer(COUNTER_SLOT), *sizes)
