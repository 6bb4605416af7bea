"""`torchext.paged_attention` and `torchext.append_kv`."""

from typing import Any

import torch
from torch import Tensor

from torchext.attention import calls
from torchext.attention.calls import Window
from torchext.attention.traced import Mod, check_mods


def _scale(name: str, scale: Tensor | float | None, like: Tensor) -> Any:
    if scale is None or isinstance(scale, Tensor):
        return scale
    return torch.full((), calls.number(name, scale), dtype=torch.float32, device=like.device)


def _require_tensors(**tensors: Any) -> dict[str, Any]:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
    return tensors


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lengths: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    causal: bool = True,
    window: Window | None = None,
    scale: float | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    indices: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Runs any mix of decoding steps and prefills over a paged cache. It has no gradients.

    Positions count from a sequence's first key, with its last query at its last key. Nothing is
    read on the host, and tokens outside the offsets give zeros (docs/serving.md).

    Args:
        q: [tokens, heads, dim], in bf16 or fp16.
        k_cache: [pages, page_size, kv_heads, dim], in q's type or float8_e4m3fn, with any strides.
        v_cache: [pages, page_size, kv_heads, v_dim], of that type. For MLA, k_cache[..., :512].
        page_table: [sequences, width], int32 or int64. Each sequence's pages, in order.
        kv_lengths: [sequences], int32 or int64. Each sequence's keys, the new tokens' included.
        cu_seqlens_q: [sequences + 1], int32 or int64. Without it, each sequence has one query.
        causal: Hides the keys beyond a query's position.
        window: (left, right). A query sees the keys from q - left to q + right; None is unbounded.
        scale: The factor of the logits; dim ** -0.5 by default.
        score_mod: Takes (score, sequence, head, q, kv), and returns the new score.
        mask_mod: Takes (sequence, head, q, kv), and says whether the score is visible.
        sinks: [heads], floating-point. One more logit in each row's softmax, which has no value.
        k_scale, v_scale: What an FP8 cache is multiplied by: a number, or fp32 of [] or [kv_heads].
        indices: [tokens, top_k], int32 or int64. The only keys that each token sees; -1 is none.
        batch_invariant: Makes a token's bits depend on its own sequence alone.
        return_lse: Also returns lse: fp32, [tokens, heads], in natural logarithms.
        out: [tokens, heads, v_dim], in q's type. The result is copied there.

    Returns:
        [tokens, heads, v_dim], in q's type.
    """
    given = _require_tensors(
        q=q, k=k_cache, v=v_cache, page_table=page_table, kv_lengths=kv_lengths
    )
    # Only what is given is examined, since a decoding step's time may be that of the host.
    if causal is not True:
        given["causal"] = calls.flag("causal", causal)
    check_mods(score_mod, mask_mod)
    if scale is not None:
        given["scale"] = calls.number("scale", scale)
    if batch_invariant:
        given["batch_invariant"] = True
    if window is not None:
        given |= calls.window_arguments(window)
    if cu_seqlens_q is not None:
        given |= _require_tensors(cu_seqlens_q=cu_seqlens_q)
    if sinks is not None or k_scale is not None or v_scale is not None or indices is not None:
        given |= calls.tensor_arguments(
            sinks=sinks,
            k_scale=_scale("k_scale", k_scale, q),
            v_scale=_scale("v_scale", v_scale, q),
            indices=indices,
        )
    if out is not None:
        _require_tensors(out=out)
        shape = [*q.shape[:2], v_cache.shape[-1]]
        if list(out.shape) != shape or out.dtype != q.dtype or out.device != q.device:
            raise ValueError(
                f"out must be {q.dtype} of shape {shape} on {q.device}, but is {out.dtype} of "
                f"shape {list(out.shape)} on {out.device}"
            )
    results = calls.run_op(given, score_mod, mask_mod, wanted="lse" if return_lse else "out")
    if isinstance(results, str):
        raise NotImplementedError(f"torchext.paged_attention: {results}")
    out = results[0] if out is None else out.copy_(results[0])
    return (out, results[1]) if return_lse else out


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Writes new tokens' keys and values into a paged cache, in place.

    Args:
        k_cache, v_cache: [pages, page_size, kv_heads, dim], with any strides. For MLA, v_cache and
            v may be None.
        k, v: [tokens, kv_heads, dim], in the caches' type. For an FP8 cache they may also be bf16,
            fp16 or fp32, and are then divided by the scales, saturated and rounded.
        slots: [tokens], int32 or int64: page * page_size + row. One outside the pool is skipped.
        k_scale, v_scale: A number, or fp32 of [] or [kv_heads].
    """
    _require_tensors(k_cache=k_cache, k=k, slots=slots)
    scales = _scale("k_scale", k_scale, k), _scale("v_scale", v_scale, k)
    torch.ops.ext.append_kv(k_cache, v_cache, k, v, slots, *scales)
