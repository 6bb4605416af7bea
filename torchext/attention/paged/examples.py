"""Builds the calls that the paged kernels give as their examples."""

from typing import Any

import torch

from torchext.attention.args import FP8
from torchext.attention.paged.args import AppendArgs, PagedArgs
from torchext.runtime.kernel import Example

_PAGE_SIZE, _WIDTH = 16, 160


def paged_example(
    name: str,
    *,
    q_lengths: tuple[int, ...] = (1, 3, 0, 1),
    cache_type: torch.dtype = torch.bfloat16,
    dims: tuple[int, int] = (128, 128),
    heads: int = 4,
    values_are_keys: bool = False,
    **options: Any,
) -> Example:
    """The first sequence is long enough to be split."""
    pages = len(q_lengths) * _WIDTH
    k, v = (torch.randn(pages, _PAGE_SIZE, 1, dim).to(cache_type) for dim in dims)
    args = PagedArgs(
        q=torch.randn(sum(q_lengths), heads, dims[0]).bfloat16(),
        k=k,
        v=k if values_are_keys else v,
        page_table=torch.randperm(pages).view(-1, _WIDTH).int(),
        kv_lengths=torch.tensor([_PAGE_SIZE * _WIDTH - 5, 301, 40, 203]),
        cu_seqlens_q=torch.tensor([0, *q_lengths]).cumsum(0),
        **options,
    )
    return Example(f"{name}, {cache_type}, dims {dims}", "paged_attn", args, tolerance=0.01)


def prefill_example(**options: Any) -> Example:
    return paged_example("paged prefill", q_lengths=(1, 290, 0, 150), window_left=77, **options)


def top_k_example(**options: Any) -> Example:
    indices = torch.randint(-1, 200, (5, 70))
    return paged_example("top-k", dims=(576, 512), indices=indices, **options)


def append_example(cache_type: torch.dtype) -> Example:
    k_cache, v_cache = torch.zeros(2, 5, _PAGE_SIZE, 2, 64, dtype=cache_type)
    k, v = torch.randn(2, 4, 2, 64).bfloat16()
    scale = torch.tensor([0.5, 0.002]) if cache_type == FP8 else None
    args = AppendArgs(k_cache, v_cache, k, v, torch.tensor([70, -1, 3, 4]), scale, scale)
    return Example(f"appending, {cache_type}", "append_kv", args)
