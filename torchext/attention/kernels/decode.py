"""Split-KV decoding: attention's forward for a few queries."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.attention import block_sources
from torchext.attention.args import FP8, UNBOUNDED
from torchext.attention.examples import forward_example
from torchext.attention.kernels.forward import ForwardKernel, ForwardProblem
from torchext.attention.kernels.split_kv_combine import SplitKvCombine
from torchext.attention.limits import MAX_NARROW_DIM
from torchext.attention.problem import MOD_TYPES, row_bytes, row_tensor
from torchext.runtime.kernel import MAX_EVICT_FIRST_BYTES, Config, Example, Grid
from torchext.runtime.params import Struct
from torchext.runtime.sizes import ceil_div, maximum, minimum, round_up

MAX_QUERIES = 16
_TILE_ROWS = 16
# Chunks of a warp. Splitting fewer would not repay the combining, or its launch on a busy host.
_MOST_UNSPLIT_CHUNKS, _MOST_UNSPLIT_CHUNKS_ON_HOST = 4, 16
_LEAST_CHUNKS_IN_WAVES = 4  # that repay a split's start, if it has to wait for an SM


def _choose_splits(tiles: int, sms: int, most: int) -> int:
    """Takes the fewest that keep nine in ten SMs busy, or else the best of the next few."""
    one_wave = maximum(1, minimum(most, sms // tiles))
    best, best_slots = 0, 1
    for splits in (one_wave + more for more in range(9)):
        if splits > most:
            break
        slots = round_up(tiles * splits, sms)
        if 10 * tiles * splits >= 9 * slots:
            return splits
        if splits * best_slots > best * slots:
            best, best_slots = splits, slots
    return best


def _most_keys_seen(problem: ForwardProblem) -> int:
    left, right = problem.args.window_left, problem.args.keys_ahead
    if UNBOUNDED in (left, right):
        return problem.kv_len
    return minimum(problem.kv_len, problem.q_len + min(left + right, 2**31))


@dataclass
class Decode(ForwardKernel):
    name = "ext_flex_attn_decode"
    summary = "Split-KV decoding of up to 16 queries, in bf16 or fp16"
    header, struct = "sm80/attention_decode.cuh", "sm80::AttentionDecode"

    @classmethod
    def limitation(cls, problem: ForwardProblem) -> str | None:
        """The number of keys does not count, so that a growing cache keeps its kernel."""
        if problem.is_packed:
            return "takes no packed batches"
        if problem.is_wide:
            return f"takes head dims up to {MAX_NARROW_DIM}"
        if problem.q_len > MAX_QUERIES:
            return f"takes up to {MAX_QUERIES} queries"
        if problem.lists and problem.q_len > problem.args.q_block:
            return "needs the queries to share one block list"
        return "takes no FP8" if problem.args.q.dtype == FP8 or problem.has_scales else None

    @classmethod
    def add_to(cls, problem: ForwardProblem) -> None:
        problem.plan.launch(decode := cls(problem))
        problem.plan.launch(decode.combine)

    def __post_init__(self) -> None:
        problem = self.problem
        self.key_bytes = row_bytes(problem.qk_dim) + row_bytes(problem.v_dim)
        self.keys = 32 if self.key_bytes <= 256 else 16
        for self.warps, self.stages in ((8, 3), (8, 2), (4, 3), (4, 2), (2, 2)):
            of_a_warp = 128 + self.stages * self.keys * self.key_bytes
            self.shared_bytes = _TILE_ROWS * row_bytes(problem.qk_dim) + self.warps * of_a_warp
            if self.shared_bytes <= problem.gpu.shared_bytes:
                break
        # The heads of a tile have to share one block list.
        self.packed_heads = 1 if problem.has_lists_by_head else problem.gqa_group
        self.tiles_per_pack = ceil_div(self.packed_heads * problem.q_len, _TILE_ROWS)
        self.tiles = problem.batch * problem.heads // self.packed_heads * self.tiles_per_pack
        self.combine = SplitKvCombine(problem, self._count_splits())

    def _count_splits(self) -> int:
        problem, sms = self.problem, self.problem.gpu.sms
        chunks = ceil_div(_most_keys_seen(problem), self.keys * self.warps)
        is_host_bound = problem.plan.is_host_bound
        if chunks <= (_MOST_UNSPLIT_CHUNKS_ON_HOST if is_host_bound else _MOST_UNSPLIT_CHUNKS):
            return 1
        in_one_wave = minimum(chunks, sms // self.tiles)
        most = maximum(in_one_wave, ceil_div(chunks, _LEAST_CHUNKS_IN_WAVES))
        return _choose_splits(self.tiles, sms, most)

    def definitions(self) -> str:
        return self.problem.mod_definitions(*self.problem.forward_mods())

    def config(self) -> Config:
        shape: Config = {"kWarps": self.warps, "kKeys": self.keys, "kStages": self.stages}
        return self.problem.config() | MOD_TYPES | shape

    def params(self) -> Struct:
        problem = self.problem
        cache_bytes = problem.batch * problem.kv_heads * problem.kv_len * self.key_bytes
        return {
            **{name: row_tensor(getattr(problem.args, name)) for name in "qkv"},
            "results": self.combine.params(),
            "lists": block_sources.block_lists(problem, tile_keys=1),
            "packed_heads": self.packed_heads,
            "tiles_per_pack": self.tiles_per_pack,
            "tiles": self.tiles,
            "evict_first": cache_bytes <= MAX_EVICT_FIRST_BYTES,
            "log2_scale": problem.log2_scale,
            "mod_args": problem.mod_args(),
        }

    def grid(self) -> Grid:
        ctas = self.tiles * self.combine.splits
        return Grid(ctas=ctas, threads=32 * self.warps, shared_bytes=self.shared_bytes)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield forward_example("one query", sms, q_len=1)
        yield forward_example("maxima", sms, q_len=3, dtype=torch.float16, op="flex_attn_with_max")
