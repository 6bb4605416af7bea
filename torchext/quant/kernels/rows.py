"""What the kernels that go through MX data row by row share: csrc/quant/mx_rows.cuh."""

import math
from dataclasses import dataclass
from typing import ClassVar

from torchext.quant.groups import groups_params
from torchext.quant.swizzle import TILE_BLOCKS, TILE_ROWS, padded_rows
from torchext.runtime.checks import check_sizes
from torchext.runtime.copies import Copy, dense_copy
from torchext.runtime.device import Gpu
from torchext.runtime.kernel import Grid, Kernel
from torchext.runtime.params import I64, Struct
from torchext.runtime.sizes import ceil_div, maximum, minimum
from torchext.runtime.strided import coalesced
from torchext.runtime.tensor_meta import TensorMeta

_PLAIN, _STACKED, _RAGGED = range(3)  # mx::Layout
THREADS, CTAS_PER_SM = 256, 4


def row_stride(tensor: TensorMeta) -> int | None:
    """Returns the distance between rows, or None unless they are aligned and evenly spaced."""
    if 0 in tensor.shape:
        return 0
    *outer, _ = coalesced({"rows": tensor})["rows"].broadcast_strides
    return sum(outer) if len(outer) <= 1 and tensor.has_aligned_rows() else None


def unless_evenly_spaced(tensor: TensorMeta) -> Copy | None:
    return dense_copy if row_stride(tensor) is None else None


@dataclass(frozen=True)
class ScaleRows:
    """The rows of MX data, and the layout of their scales."""

    op: str
    plain_shape: tuple[int, ...]  # of the scales
    scales: TensorMeta | None = None
    is_swizzled: bool = False
    offs: TensorMeta | None = None
    given_tiles: int | None = None  # along K, of swizzled scales that the caller brought

    @property
    def layout(self) -> int:
        return _RAGGED if self.offs else _STACKED if self.is_swizzled else _PLAIN

    @property
    def tiles(self) -> int:
        if self.given_tiles is not None:
            return self.given_tiles
        return ceil_div(self.plain_shape[-1], TILE_BLOCKS) if self.is_swizzled else 0

    @property
    def count(self) -> int:
        return math.prod(self.plain_shape[:-1])

    @property
    def padded_count(self) -> int:
        if not self.is_swizzled:
            return padded_rows(self.count)
        *stack, rows, _ = self.plain_shape
        groups_and_tail = self.offs.shape[0] + 1 if self.offs else 0
        return math.prod(stack) * padded_rows(rows + TILE_ROWS * groups_and_tail)


@dataclass
class RowsKernel(Kernel):
    """Each warp takes items, which are a segment of one row or of a few padded rows."""

    gpu: Gpu
    rows: ScaleRows
    padded_rows_per_item: ClassVar[int | None] = None

    def blocks_per_segment(self) -> int:
        return self.rows.plain_shape[-1]

    def _segments(self) -> int:
        return ceil_div(self.rows.plain_shape[-1], self.blocks_per_segment())

    def _items(self) -> int:
        rows, per_item = self.rows, self.padded_rows_per_item
        return self._segments() * (rows.padded_count // per_item if per_item else rows.count)

    def rows_params(self) -> Struct:
        rows = self.rows
        check_sizes(rows.op, {"the number of rows": maximum(self._items(), rows.padded_count)})
        *_, matrix_rows, blocks = 1, *rows.plain_shape
        return {
            "groups": groups_params(rows.offs, rows.count),
            "matrix_rows": matrix_rows,
            "blocks": blocks,
            "tiles": rows.tiles,
            "segments": self._segments(),
            "items": self._items(),
            "scale_bytes": I64(math.prod(rows.scales.shape) if rows.scales else 0),
        }

    def grid(self) -> Grid:
        # Each warp looks through the offsets once, so the more there are, the more items it takes.
        ctas = ceil_div(self._items(), THREADS // 32)
        repeats = ceil_div(self.rows.offs.shape[0], 16) if self.rows.offs else 1
        ctas = minimum(ctas, maximum(ctas // repeats, CTAS_PER_SM * self.gpu.sms))
        return Grid(ctas=ctas, threads=THREADS, ctas_per_sm=CTAS_PER_SM)
