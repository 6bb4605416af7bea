"""The references of the ops on a paged cache, and their CPU implementations."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchext.attention import reference
from torchext.attention.args import FP8, UNBOUNDED
from torchext.attention.paged.args import AppendArgs, PagedArgs, paged_results
from torchext.attention.sequences import Part, spans_of
from torchext.runtime.tensor_meta import allocate

_Args = PagedArgs[Tensor]


def _gathered(cache: Tensor, pages: Tensor, keys: Tensor) -> Tensor:
    """Returns [1, heads, keys, dim]. A page outside the pool holds zeros."""
    page, row = pages[keys // cache.shape[1]].long(), keys % cache.shape[1]
    exists = (page >= 0) & (page < len(cache))
    source = cache.view(torch.uint8) if cache.dtype == FP8 else cache
    rows = source.new_zeros(len(keys), *cache.shape[2:])
    rows[exists] = source[page[exists], row[exists]]
    return rows.view(cache.dtype).transpose(0, 1)[None]


def _part(args: _Args, sequence: int, queries: slice, first_query: int, keys: Tensor) -> Part:
    """Leaves out the keys that no query can see, which may hold anything."""
    q = args.q[queries].transpose(0, 1)[None]
    if args.window_left != UNBOUNDED:
        keys = keys[keys >= first_query - args.window_left]
    k, v = (_gathered(each, args.page_table[sequence], keys) for each in (args.k, args.v))
    dense = args.as_attention(q, k, v, cu_seqlens_q=None)
    return Part(dense, queries, first_batch=sequence, first_query=first_query, key_positions=keys)


def _parts_of(args: _Args) -> Iterator[Part]:
    tokens, capacity = len(args.q), args.page_table.shape[1] * args.k.shape[1]
    offsets = torch.arange(tokens + 1) if args.cu_seqlens_q is None else args.cu_seqlens_q
    lengths = args.kv_lengths.clamp(0, capacity).tolist()
    for sequence, (span, length) in enumerate(zip(spans_of(offsets, tokens), lengths, strict=True)):
        if args.indices is None:
            keys = torch.arange(length, device=args.q.device)
            yield _part(args, sequence, span, length - (span.stop - span.start), keys)
            continue
        for token in range(span.start, span.stop):
            keys, position = args.indices[token].long(), length - (span.stop - token)
            keys = keys[(keys >= 0) & (keys < (position + 1 if args.causal else length))]
            yield _part(args, sequence, slice(token, token + 1), position, keys)


def attend_to_nothing(args: _Args) -> list[Tensor]:
    out, lse = map(allocate, paged_results(args.described()))
    lse[:] = -math.inf if args.sinks is None else args.sinks
    return [out.zero_(), lse]


def attend(args: _Args) -> list[Tensor]:
    """Computes out and lse."""
    results = attend_to_nothing(args)
    reference.attend_to_parts(_parts_of(args), [each.transpose(0, 1)[None] for each in results])
    return results


def append(args: AppendArgs[Tensor]) -> list[Tensor]:
    pages, page_size = args.k_cache.shape[:2]
    is_kept = (args.slots >= 0) & (args.slots < pages * page_size)
    slots = args.slots[is_kept].long()
    for cache, tokens, scale in args.sides():
        if cache.dtype == FP8 and tokens.dtype != FP8:
            scaled = tokens.float() if scale is None else tokens.float() / scale[..., None]
            tokens = scaled.clamp(-torch.finfo(FP8).max, torch.finfo(FP8).max).to(FP8)
        if cache.dtype == FP8:
            cache, tokens = cache.view(torch.uint8), tokens.view(torch.uint8)
        cache[slots // page_size, slots % page_size] = tokens[is_kept]
    return []
