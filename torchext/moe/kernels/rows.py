"""What the expert layer's small kernels share."""

from collections.abc import Iterable

import torch

from torchext.moe.args import DispatchArgs
from torchext.runtime.kernel import CPP_TYPES, Config, Example, Grid
from torchext.runtime.params import I64, Struct
from torchext.runtime.sizes import ceil_div
from torchext.runtime.tensor_meta import TensorMeta

_THREADS, _VECTOR = 128, 8


def vector_size(matrices: Iterable[TensorMeta]) -> int:
    is_whole = all(each.shape[1] % _VECTOR == 0 and each.has_aligned_rows() for each in matrices)
    return _VECTOR if is_whole else 1


def rows_config(*matrices: TensorMeta) -> Config:
    return {"Element": CPP_TYPES[matrices[0].dtype], "kVector": vector_size(matrices)}


def vector_rows(matrix: TensorMeta) -> Struct:
    return {"data": matrix, "stride": I64(matrix.strides[0])}


def by_choice(values: TensorMeta | None, top_k: int) -> Struct:
    token_stride, rank_stride = map(I64, values.strides if values else (0, 0))
    return {
        "data": values,
        "token_stride": token_stride,
        "rank_stride": rank_stride,
        "top_k": top_k,
    }


def a_thread_a_vector(rows: int, vectors: int) -> Grid:
    return Grid(ctas=rows * ceil_div(vectors, _THREADS), threads=_THREADS)


def a_warp_a_row(rows: int) -> Grid:
    return Grid(ctas=ceil_div(rows, _THREADS // 32), threads=_THREADS)


def dispatch_example(tokens: int) -> Example:
    """Some ids repeat within a token, and some name no expert."""
    args = DispatchArgs(torch.randn(tokens, 72).bfloat16(), torch.randint(-1, 41, (tokens, 3)), 40)
    return Example(f"{tokens} tokens", "moe_dispatch", args)
