"""The formats that kernels read. Each is a record here and a struct in csrc/quant."""

from dataclasses import dataclass

import torch

from torchext.runtime.checks import check_choice
from torchext.runtime.tensor_meta import TensorMeta

E8M0 = torch.float8_e8m0fnu


@dataclass(frozen=True, kw_only=True)
class QuantFormat:
    name: str
    element: str  # the C++ struct
    dtypes: tuple[torch.dtype, ...]  # that may hold the data; quantising gives the first
    largest: float  # magnitude of an element
    per_byte: int = 1  # elements, packed along K
    block: tuple[int, int] = (1, 32)  # the rows and the elements of K that share a scale
    scale_dtypes: tuple[torch.dtype, ...] = (E8M0, torch.uint8)
    scale_tile: tuple[int, int] = (128, 4)  # the rows and blocks of a tile of swizzled scales
    scale_words: int = 1  # of four bytes, that a row has for each 128 of K

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[0]

    @property
    def block_size(self) -> int:
        return self.block[1]

    def blocks(self, op: str, name: str, k_size: int) -> int:
        """Returns the number of scales in a row, which has to be whole."""
        if k_size % self.block_size:
            raise ValueError(
                f"ext::{op}: {name} has K = {k_size}, which must be a multiple of {self.block_size}"
            )
        return k_size // self.block_size


MXFP8 = QuantFormat(name="mxfp8", element="mx::E4M3", dtypes=(torch.float8_e4m3fn,), largest=448)
MXFP8_E5M2 = QuantFormat(
    name="mxfp8_e5m2", element="mx::E5M2", dtypes=(torch.float8_e5m2,), largest=57344
)
MXFP4 = QuantFormat(
    name="mxfp4",
    element="mx::E2M1",
    dtypes=(torch.uint8, torch.float4_e2m1fn_x2),
    largest=6,
    per_byte=2,
)
FORMATS = {each.name: each for each in (MXFP8, MXFP8_E5M2, MXFP4)}
DATA_DTYPES = list(dict.fromkeys(dtype for each in FORMATS.values() for dtype in each.dtypes))


def _scaled(
    name: str, element: str, dtype: torch.dtype, largest: int, scale_words: int
) -> QuantFormat:
    return QuantFormat(
        name=name,
        element=f"mx::{element}",
        dtypes=(dtype,),
        largest=largest,
        per_byte=2 if dtype == torch.uint8 else 1,
        scale_dtypes=(torch.uint8,),
        scale_words=scale_words,
    )


# For weights alone, and given by name. csrc/quant/scaled_formats.cuh says what their words hold.
SCALED_FORMATS = {
    each.name: each
    for each in (
        _scaled("fp8_block", "Fp8Blocks", torch.float8_e4m3fn, 448, scale_words=1),
        _scaled("fp8_row", "Fp8Rows", torch.float8_e4m3fn, 448, scale_words=0),
        _scaled("int8", "Int8Rows", torch.int8, 127, scale_words=0),
        _scaled("nvfp4", "Nvfp4", torch.uint8, 6, scale_words=2),
        _scaled("int4_g128", "Int4Chunks", torch.uint8, 15, scale_words=1),
        _scaled("int4_g64", "Int4<2, false>", torch.uint8, 15, scale_words=2),
        _scaled("int4_g32", "Int4<4, false>", torch.uint8, 15, scale_words=4),
        _scaled("int4_g64_bf16", "Int4<2, true>", torch.uint8, 15, scale_words=2),
        _scaled("int4_g32_bf16", "Int4<4, true>", torch.uint8, 15, scale_words=4),
    )
}


def format_of(
    op: str,
    data: TensorMeta | torch.Tensor,
    scale: TensorMeta | torch.Tensor,
    names: tuple[str, str] = ("data", "scale"),
) -> QuantFormat:
    """Returns the format of an op's operand, from its data and its scales together."""
    check_choice(op, names[0], data.dtype, DATA_DTYPES)
    fitting = [each for each in FORMATS.values() if data.dtype in each.dtypes]
    check_choice(op, names[1], scale.dtype, [t for each in fitting for t in each.scale_dtypes])
    return next(each for each in fitting if scale.dtype in each.scale_dtypes)
