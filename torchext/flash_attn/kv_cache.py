"""FlashAttention-2's function for a KV cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.attention.paged.api import append_kv, paged_attention
from torchext.flash_attn.conventions import flash_lse, require_rank, score_mod_of, window_of


def _rotated(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, is_interleaved: bool
) -> Tensor:
    """Rotates the first dims of [batch, length, heads, dim], for positions of [batch, length]."""
    width = 2 * cos.shape[1]
    cos, sin = (table[positions][:, :, None].float() for table in (cos, sin))
    pair_dim, sizes = (-1, (-1, 2)) if is_interleaved else (-2, (2, -1))
    first, second = x[..., :width].unflatten(-1, sizes).unbind(pair_dim)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], pair_dim)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., width:]], -1)


def _slots(table: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """A position beyond the table gets none."""
    column = positions // page_size
    pages = table.gather(1, column.clamp(0, table.shape[1] - 1)).long()
    is_outside = (column < 0) | (column >= table.shape[1])
    return (pages * page_size + positions % page_size).masked_fill(is_outside, -1).flatten()


def _check_options(**given: Any) -> None:
    needs = [
        *(("k", "v"), ("v", "k"), ("k", "cache_seqlens")),
        *(("rotary_cos", "rotary_sin"), ("rotary_sin", "rotary_cos"), ("rotary_cos", "k")),
    ]
    for name, needed in needs:
        if given[name] is not None and given[needed] is None:
            raise ValueError(f"flash_attn_with_kvcache got {name}, and so needs {needed}")
    for name in ("cache_batch_idx", "cache_leftpad"):
        if given[name] is not None and given["block_table"] is not None:
            raise ValueError(f"flash_attn_with_kvcache takes {name} or block_table, but not both")


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends any new keys and values to a cache in place, and attends to it. It has no gradients.

    The options that are not listed are those of `flash_attn_func`.

    Args:
        q: [batch, q_len, heads, dim].
        k_cache, v_cache: [entries, length, kv_heads, dim]; with a block_table, entries are pages.
        k, v: [batch, new tokens, kv_heads, dim], which are written from cache_seqlens on.
        rotary_cos, rotary_sin: [positions, rotated dims / 2]. New keys are rotated at their
            positions. So are queries if causal or windowed, and otherwise all at cache_seqlens.
        cache_seqlens: An int or [batch]: the lengths before the append. They are not advanced.
        cache_batch_idx: [batch]. Each sequence's entry in the cache.
        cache_leftpad: [batch]. Where each sequence's keys start.
        block_table: [batch, width]. Each sequence's pages, which may be of any size.
        rotary_interleaved: Whether a rotated pair is two neighbours, or one dim of each half.
        num_splits: This is not needed.
        return_softmax_lse: Also returns lse: [batch, heads, q_len].

    Returns:
        [batch, q_len, heads, dim].
    """
    require_rank("[batch, length, heads, dim]", q=q, k_cache=k_cache, v_cache=v_cache)
    _check_options(
        k=k,
        v=v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        block_table=block_table,
    )
    (batch, q_len, heads, _), page_size = q.shape, k_cache.shape[1]
    window, table = window_of(window_size), block_table

    def count(end: int) -> Tensor:
        return torch.arange(end, device=q.device)

    if table is None:  # each entry is one page
        if cache_batch_idx is None and len(k_cache) < batch:
            raise ValueError(f"q has a batch of {batch}, but k_cache only one of {len(k_cache)}")
        table = (count(batch) if cache_batch_idx is None else cache_batch_idx)[:, None]
    lengths = table.shape[1] * page_size if cache_seqlens is None else cache_seqlens
    if not isinstance(lengths, Tensor):
        lengths = torch.full((batch,), lengths, device=q.device)
    if k is not None and v is not None:
        require_rank("[batch, length, heads, dim]", k=k, v=v)
        positions = lengths[:, None] + count(k.shape[1])
        if rotary_cos is not None and rotary_sin is not None:
            advances = causal or window != (None, None)
            of_queries = lengths[:, None] + count(q_len if advances else 1)
            q = _rotated(q, rotary_cos, rotary_sin, of_queries, rotary_interleaved)
            k = _rotated(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
        slots = _slots(table, positions, page_size)
        append_kv(k_cache, v_cache, k.flatten(0, 1), v.flatten(0, 1), slots)
        lengths = lengths + k.shape[1]
    if cache_leftpad is not None:  # pages of one key can start anywhere
        k_cache, v_cache = (each.flatten(0, 1)[:, None] for each in (k_cache, v_cache))
        table = table * page_size + cache_leftpad[:, None] + count(page_size)
        lengths = lengths.clamp(max=page_size) - cache_leftpad
    out, lse = paged_attention(
        q.flatten(0, 1),
        k_cache,
        v_cache,
        page_table=table,
        kv_lengths=lengths,
        cu_seqlens_q=None if q_len == 1 else count(batch + 1) * q_len,
        causal=causal,
        window=window,
        scale=softmax_scale,
        score_mod=score_mod_of(softcap, alibi_slopes, batch, heads),
        return_lse=True,
    )
    out = out.unflatten(0, (batch, q_len))
    return (out, flash_lse(lse.unflatten(0, (batch, q_len)).mT)) if return_softmax_lse else out
