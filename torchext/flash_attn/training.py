"""FlashAttention-2's dense and varlen functions, which have gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchext.attention import calls, fallback
from torchext.attention.paged.api import paged_attention
from torchext.attention.traced import Mod
from torchext.attention.varlen import as_one_batch_entry, by_token
from torchext.flash_attn.conventions import (
    flash_lse,
    mask_arguments,
    require_rank,
    score_mod_of,
    window_of,
)


def _attend(
    given: dict[str, Any],
    score_mod: Mod | None,
    *,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    deterministic: bool,
) -> Sequence[Tensor]:
    given = given | {
        "scale": None if softmax_scale is None else calls.number("softmax_scale", softmax_scale),
        "deterministic": bool(deterministic),
        **mask_arguments(causal, window_size),
        **calls.dropout_arguments(dropout_p, given["q"].device),
    }
    return fallback.on_kernels_or_reference(given, score_mod, mask_mod=None, wanted="lse")


def _returned(out: Tensor, lse: Tensor, return_attn_probs: bool) -> Any:
    """The probabilities are never held, so their place is empty."""
    return (out, flash_lse(lse), out.new_empty(0)) if return_attn_probs else out


def _unpacked(name: str, packed: Tensor, count: int, rank: int) -> Sequence[Tensor]:
    if packed.ndim != rank or packed.shape[-3] != count:
        raise ValueError(
            f"{name} must have {rank} dimensions and end in [{count}, heads, dim], but is "
            f"{list(packed.shape)}"
        )
    return packed.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attends to a dense batch. The last query is at the last key's position.

    Args:
        q: [batch, q_len, heads, dim].
        k, v: [batch, kv_len, kv_heads, dim]. kv_heads is any divisor of heads.
        dropout_p: The probability of dropping each element of P.
        softmax_scale: The factor of the logits; dim ** -0.5 by default.
        causal: Hides the keys beyond a query's position.
        window_size: (left, right). A query sees the keys from q - left to q + right; -1 is
            unbounded.
        softcap: If positive, scores become softcap * tanh(score / softcap).
        alibi_slopes: fp32, [heads] or [batch, heads]. Each score then loses slope * |q - kv|.
        deterministic: Makes the backward's bits repeat.
        return_attn_probs: Returns (out, lse, an empty tensor), with lse of [batch, heads, q_len].

    Returns:
        [batch, q_len, heads, dim], contiguous.
    """
    require_rank("[batch, length, heads, dim]", q=q, k=k, v=v)
    batch, q_len, heads, _ = q.shape
    out, lse, *_ = _attend(
        {"q": q.transpose(1, 2), "k": k.transpose(1, 2), "v": v.transpose(1, 2)},
        score_mod_of(softcap, alibi_slopes, batch, heads, shift=k.shape[1] - q_len),
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        deterministic=deterministic,
    )
    return _returned(out.transpose(1, 2).contiguous(), lse, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """As `flash_attn_func`, for a packed batch. lse is [heads, tokens].

    Args:
        q, k, v: [tokens, heads, dim].
        cu_seqlens_q, cu_seqlens_k: [sequences + 1], on the device.
        max_seqlen_q, max_seqlen_k: These are not needed.
        block_table: [sequences, width]. With it, k and v are [pages, page_size, kv_heads, dim],
            and there is neither dropout nor a gradient.
    """
    require_rank("[tokens, heads, dim]", q=q)
    score_mod = score_mod_of(softcap, alibi_slopes, len(cu_seqlens_q) - 1, q.shape[1])
    if block_table is not None:
        if dropout_p:
            raise ValueError(f"with a block_table, dropout_p must be 0, but is {dropout_p}")
        out, lse = paged_attention(
            q,
            k,
            v,
            page_table=block_table,
            kv_lengths=cu_seqlens_k.diff(),
            cu_seqlens_q=cu_seqlens_q,
            causal=causal,
            window=window_of(window_size),
            scale=softmax_scale,
            score_mod=score_mod,
            return_lse=True,
        )
        return _returned(out, lse.T, return_attn_probs)
    operands = {name: as_one_batch_entry(name, t) for name, t in (("q", q), ("k", k), ("v", v))}
    out, lse, *_ = _attend(
        operands | {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k},
        score_mod,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        deterministic=deterministic,
    )
    return _returned(by_token(out), lse.squeeze(0), return_attn_probs)


def flash_attn_qkvpacked_func(qkv: Tensor, *options: Any, **keywords: Any) -> Any:
    """As `flash_attn_func`, for qkv of [batch, length, 3, heads, dim]."""
    q, k, v = _unpacked("qkv", qkv, count=3, rank=5)
    return flash_attn_func(q, k, v, *options, **keywords)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    """As `flash_attn_func`, for kv of [batch, kv_len, 2, kv_heads, dim]."""
    k, v = _unpacked("kv", kv, count=2, rank=5)
    return flash_attn_func(q, k, v, *options, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *options: Any, **keywords: Any
) -> Any:
    """As `flash_attn_varlen_func`, for qkv of [tokens, 3, heads, dim]."""
    q, k, v = _unpacked("qkv", qkv, count=3, rank=4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **keywords
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    """As `flash_attn_varlen_func`, for kv of [kv_tokens, 2, kv_heads, dim]."""
    k, v = _unpacked("kv", kv, count=2, rank=4)
    return flash_attn_varlen_func(q, k, v, *options, **keywords)
