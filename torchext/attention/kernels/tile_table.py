"""Lists a packed batch's tiles on the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchext.attention.args import AttentionArgs
from torchext.attention.examples import packed_example
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import minimum
from torchext.runtime.tensor_meta import TensorMeta

SPARE_SEQUENCES = 2  # before the first offset, and after the last
QUERY_PADDING = 16  # kQueryPadding in the kernels
_ENTRY_WORDS = 8


def most_tiles(args: AttentionArgs[TensorMeta], rows: int, by_keys: bool) -> int:
    """Bounds the tiles of one head: each sequence that has tokens may add a partial one."""
    tokens = (args.k if by_keys else args.q).shape[2]
    return tokens // rows + minimum(args.sequences + SPARE_SEQUENCES, tokens)


def _offsets(offsets: TensorMeta, rows: TensorMeta) -> Struct:
    return {"data": offsets, "stride": I64(offsets.strides[0]), "tokens": rows.shape[2]}


@dataclass
class MakeTileTable(Kernel):
    name = "ext_make_tile_table"
    summary = "Lists the tiles of a packed batch, longest first"
    header, struct = "attention/make_tile_table.cuh", "MakeTileTable"

    args: AttentionArgs[TensorMeta]
    table: Struct
    rows: int
    by_keys: bool

    @classmethod
    def add_to(
        cls, plan: Plan, args: AttentionArgs[TensorMeta], rows: int, by_keys: bool
    ) -> Struct:
        """Adds the launch, and returns its TileTable."""
        capacity = most_tiles(args, rows, by_keys)
        entries = plan.workspace((capacity + 1, _ENTRY_WORDS), torch.int32)
        count = entries._replace(offset=4 * _ENTRY_WORDS * capacity)
        table: Struct = {"entries": entries, "count": count}
        plan.launch(cls(args, table, rows=rows, by_keys=by_keys))
        return table

    def config(self) -> Config:
        of_queries, of_keys = self.args.offsets()
        return {"QueryOffset": CPP_TYPES[of_queries.dtype], "KeyOffset": CPP_TYPES[of_keys.dtype]}

    def params(self) -> Struct:
        args = self.args
        of_queries, of_keys = args.offsets()
        return {
            "queries": _offsets(of_queries, args.q),
            "keys": _offsets(of_keys, args.k),
            "table": self.table,
            "sequences": args.sequences,
            "tile_rows": self.rows,
            "by_keys": self.by_keys,
        }

    def grid(self) -> Grid:
        return Grid(ctas=1, threads=1024)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        yield packed_example(sms)
