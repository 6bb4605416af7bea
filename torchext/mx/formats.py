"""The MX formats, and the sizes of their scales."""

from typing import NamedTuple

import torch

from torchext.runtime.specs import ceil_div

BLOCK = 32
SCALE = torch.float8_e8m0fnu
SCALE_TYPES = (SCALE, torch.uint8)
TILE_BYTES = 512  # of the swizzle: four scales of each of 128 rows


class Format(NamedTuple):
    cpp_name: str
    dtype: torch.dtype
    largest: float
    per_byte: int = 1


FORMATS = {
    "mxfp8": Format("mx::E4M3", torch.float8_e4m3fn, 448),
    "mxfp8_e5m2": Format("mx::E5M2", torch.float8_e5m2, 57344),
    "mxfp4": Format("mx::E2M1", torch.uint8, 6, per_byte=2),
}
OF_DTYPE = {each.dtype: each for each in FORMATS.values()}
OF_DTYPE[torch.float4_e2m1fn_x2] = FORMATS["mxfp4"]


def padded_rows(rows: int) -> int:
    return ceil_div(rows, 128) * 128


def swizzled_shape(shape: tuple[int, ...], groups: int | None = None) -> tuple[int, ...]:
    """For plain scales of this shape. These are the shapes that PyTorch's own ops take."""
    *stack, rows, blocks = shape
    columns = ceil_div(blocks, 4) * 4
    if groups is not None:
        return rows + 128 * groups, columns
    return (*stack, padded_rows(rows) * columns) if stack else (padded_rows(rows), columns)
