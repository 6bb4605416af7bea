"""Lists the tiles of a packed or a paged call on the device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchext.attention.examples import packed_example
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.tensor_meta import TensorMeta, contiguous

SPARE_SEQUENCES = 2  # before the first offset, and after the last
QUERY_PADDING = 16  # kQueryPadding in the kernels
TILE_ENTRY_WORDS = 8


class TokenCounts(NamedTuple):
    cpp_type: str
    params: Struct


def token_counts(counts: TensorMeta | None, most: int) -> TokenCounts:
    stride = I64(counts.strides[0] if counts else 0)
    cpp_type = CPP_TYPES[counts.dtype if counts else torch.int32]
    return TokenCounts(cpp_type, {"data": counts, "stride": stride, "most": most})


class SequenceSource(NamedTuple):
    """Where a SequenceSort finds each sequence's extent."""

    queries: TokenCounts
    keys: TokenCounts
    sequences: int
    is_paged: bool = False  # the keys' counts are lengths, and not offsets


def table_words(capacity: int, entry_words: int, device: torch.device) -> TensorMeta:
    """Describes the memory of an EntryTable, whose count comes after its entries."""
    return contiguous((capacity + 1, entry_words), torch.int32, device)


def entry_table(words: TensorMeta) -> Struct:
    rows, entry_words = words.shape
    return {
        "entries": words,
        "count": words._replace(offset=words.offset + 4 * entry_words * (rows - 1)),
    }


@dataclass
class SortKernel(Kernel):
    """A kernel whose first parameter is a SequenceSort."""

    source: SequenceSource
    table: Struct

    def config(self) -> Config:
        queries, keys, _, is_paged = self.source
        return {"QueryCount": queries.cpp_type, "KeyCount": keys.cpp_type, "kPaged": is_paged}

    def params(self) -> Struct:
        queries, keys, sequences, _ = self.source
        counts: Struct = {"queries": queries.params, "keys": keys.params}
        return {"sort": counts | {"sequences": sequences, "table": self.table}}

    def grid(self) -> Grid:
        return Grid(ctas=1, threads=1024)


@dataclass
class MakeTileTable(SortKernel):
    name = "ext_make_tile_table"
    summary = "Lists the tiles of a packed batch or of paged prefills, longest first"
    header, struct = "attention/make_tile_table.cuh", "MakeTileTable"

    rows: int
    by_keys: bool
    least_rows: int

    def is_independent(self) -> bool:
        return self.source.is_paged  # it then follows the kernels of decoding

    def params(self) -> Struct:
        own = {"tile_rows": self.rows, "by_keys": self.by_keys, "least_rows": self.least_rows}
        return super().params() | own

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield packed_example(sms)
