"""Split-KV attention over a paged 16-bit cache on Hopper, for MLA and other head dims above 256."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchext.attention.kernels import wide_heads
from torchext.attention.kernels.paged_splits import PagedSplitKernel, PagedSplits, SplitShape
from torchext.attention.kernels.wide_heads import KEYS, ROWS
from torchext.attention.paged.examples import paged_example, top_k_example
from torchext.attention.paged.problem import PagedProblem
from torchext.attention.problem import row_bytes
from torchext.runtime.device import HOPPER
from torchext.runtime.kernel import Config, Example, Grid


@dataclass
class WidePaged(PagedSplitKernel):
    name = "ext_paged_attn_wide"
    summary = "Paged attention for MLA and other head dims above 256, also of top-k keys"
    header, struct = "sm90/attention_wide_forward.cuh", "sm90::AttentionWideForward"
    gpus = HOPPER

    @classmethod
    def add_to(cls, problem: PagedProblem) -> None:
        shape = SplitShape(tile_rows=ROWS, block_keys=KEYS, ctas=problem.gpu.sms)
        cls(problem, PagedSplits(problem, takes_prefills=True, shape=shape)).launch()

    def config(self) -> Config:
        return super().config() | {"Work": "sm90::wide::PagedWork<Config>"}

    def grid(self) -> Grid:
        problem = self.problem
        qk_row = row_bytes(problem.qk_dim)
        second_buffer = qk_row if problem.values_in_keys else row_bytes(problem.v_dim)
        size = ROWS * qk_row + KEYS * (qk_row + second_buffer) + wide_heads.bytes_beside_tiles(KEYS)
        return Grid(ctas=self.ctas(), threads=wide_heads.THREADS, shared_bytes=size)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield paged_example("one latent", dims=(512, 512), heads=40, values_are_keys=True)
        yield top_k_example()
