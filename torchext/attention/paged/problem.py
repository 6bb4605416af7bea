"""A paged call as attention's kernels see it: a packed one whose keys lie in pages."""

import math
from collections.abc import Callable

from torchext.attention.args import FP8, Wanted
from torchext.attention.kernels.decode import MAX_QUERIES
from torchext.attention.kernels.forward import ForwardProblem
from torchext.attention.kernels.tile_table import (
    SPARE_SEQUENCES,
    SequenceSource,
    entry_table,
    token_counts,
)
from torchext.attention.paged.args import PagedArgs, SharingArgs, as_packed, by_head, paged_results
from torchext.attention.problem import row_tensor
from torchext.runtime.kernel import CPP_TYPES, Config, Kernel
from torchext.runtime.params import I64, Struct, TensorMap
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import minimum
from torchext.runtime.tensor_meta import TensorMeta


class PagedProblem(ForwardProblem):
    """Sequences of up to MAX_QUERIES queries are decoded, and the others are tiled."""

    least_tiled_queries = MAX_QUERIES + 1

    def __init__(
        self, plan: Plan, paged: PagedArgs[TensorMeta], is_view: bool, wanted: Wanted
    ) -> None:
        self.paged = paged
        self.pages, self.page_size, *_ = paged.k.shape
        super().__init__(plan, as_packed(paged), wanted)
        # Whether V is read from the tiles of K, of which it is the first swizzle atoms.
        self.values_in_keys = is_view and self.v_dim % 64 == 0 and self.v_dim <= self.qk_dim
        self.has_fp8_cache = paged.k.dtype == FP8
        dims = self.qk_dim if self.values_in_keys else self.qk_dim + self.v_dim
        self.key_bytes = dims * paged.k.dtype.itemsize  # with its values
        # TMA's boxes lie within pages, and so need to know only this much of their size.
        self.page_alignment = next(n for n in (128, 64, 32, 16, 8, 1) if self.page_size % n == 0)

    def key_capacity(self) -> int:
        return self.paged.page_table.shape[1] * self.page_size

    def allocate_results(self) -> list[TensorMeta]:
        wanted = paged_results(self.paged)[: 1 if self.wanted == "out" else 2]
        self.paged_results = out, *lse = list(map(self.plan.buffer, wanted))
        return [by_head(out), *lse]

    def config(self) -> Config:
        entry = CPP_TYPES[self.paged.page_table.dtype]
        paging: Config = {"kPaged": True, "Pages": f"PageTable<{entry}>"}
        return super().config() | paging | {"kFp8Cache": self.has_fp8_cache}

    def page_table(self) -> Struct:
        table = self.paged.page_table
        return {
            "data": table,
            "row_stride": I64(table.strides[0]),
            "column_stride": I64(table.strides[1]),
            "page_size": self.page_size,
            "pages": self.pages,
        }

    def key_rows(self, cache: TensorMeta) -> Struct:
        """Counts an FP8 cache in 16-bit units."""
        units = 2 // cache.dtype.itemsize
        return row_tensor(cache.view(cache.shape, [stride // units for stride in cache.strides]))

    def box_rows(self, keys: int) -> int:
        return math.gcd(keys, self.page_alignment)

    def key_map(self, cache: TensorMeta, keys: int) -> TensorMap:
        return self.plain_tensor_map(cache, self.box_rows(keys), batch=self.pages)

    def sequence_source(self) -> SequenceSource:
        return SequenceSource(
            queries=token_counts(self.paged.cu_seqlens_q, most=self.q_len),
            keys=token_counts(self.paged.kv_lengths, most=self.kv_len),
            sequences=self.args.sequences,
            is_paged=True,
        )

    def most_tiles(self, rows: int, by_keys: bool) -> int:
        tiled = minimum(
            self.args.sequences + SPARE_SEQUENCES, self.q_len // self.least_tiled_queries
        )
        return self.q_len // rows + tiled


class SharingProblem(PagedProblem):
    paged: SharingArgs[TensorMeta]
    _tables_used = 0

    def schedule(self, words: TensorMeta, maker: Callable[[Struct], Kernel]) -> Struct:
        if self.paged.tables:
            self._tables_used += 1
            return entry_table(self.paged.tables[self._tables_used - 1])
        self.paged_results.append(own := self.plan.buffer(words._replace(offset=0)))
        return super().schedule(own, maker)
