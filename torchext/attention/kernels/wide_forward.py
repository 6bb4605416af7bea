"""Attention's forward on Hopper for head dims above 256, in a dense or a packed call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchext.attention import block_sources
from torchext.attention.examples import forward_example, mods_example, packed_example
from torchext.attention.kernels import wide_heads
from torchext.attention.kernels.forward import ForwardProblem, TiledForward, choose_tile_heads
from torchext.attention.kernels.wide_heads import KEYS, ROWS
from torchext.attention.mods.functor import Functor
from torchext.attention.problem import row_bytes
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import Config, Example, Grid


class _Tiling(NamedTuple):
    tile: block_sources.Tile = block_sources.Tile(ROWS, KEYS)


@dataclass
class WideForward(TiledForward):
    name = "ext_flex_attn_wide"
    summary = "Attention's forward for head dims above 256"
    header, struct = "sm90/attention_wide_forward.cuh", "sm90::AttentionWideForward"
    gpus = HOPPER

    @classmethod
    def limitation(cls, problem: ForwardProblem) -> str | None:
        return wide_heads.limitation(problem)

    @classmethod
    def add_to(cls, problem: ForwardProblem) -> None:
        _, blocks = block_sources.by_rows(problem, lambda problem: _Tiling())
        cls(problem, blocks, ROWS, tile_heads=choose_tile_heads(problem, ROWS)).launch()

    def mods(self) -> tuple[Functor, ...]:
        return self.problem.forward_mods(streams=True)

    def config(self) -> Config:
        own: Config = {"Work": "sm90::wide::DenseWork<Config>", "kValuesInKeys": False}
        return super().config() | self.head_packing() | own

    def operands(self) -> dict[str, Any]:
        return {name: self.problem.rows(getattr(self.problem.args, name)) for name in "qkv"}

    def grid(self) -> Grid:
        qk_row, v_row = row_bytes(self.problem.qk_dim), row_bytes(self.problem.v_dim)
        size = ROWS * qk_row + KEYS * (qk_row + v_row)
        size += wide_heads.bytes_beside_tiles(KEYS, self.mods())
        return Grid(ctas=self.ctas(), threads=wide_heads.THREADS, shared_bytes=size)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield forward_example("causal", sms // 4 + 1, dim=512, causal=True)
        yield mods_example(sms // 4 + 1, dim=320, dtype=torch.float16)
        yield packed_example(sms, dim=264)
