"""`torchext.varlen_attention`."""

from typing import Any

from torch import Tensor

from torchext.attention import calls, fallback
from torchext.attention.args import Wanted
from torchext.attention.calls import Window
from torchext.attention.traced import Mod, check_mods


def as_one_batch_entry(name: str, tensor: Tensor) -> Tensor:
    """Views [tokens, heads, dim] as the op takes it."""
    if not isinstance(tensor, Tensor) or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, but is a {type(tensor).__name__}")
    if tensor.ndim != 3:
        raise ValueError(f"{name} must be [tokens, heads, dim], but is {list(tensor.shape)}")
    return tensor.transpose(0, 1).unsqueeze(0)


def by_token(result: Tensor) -> Tensor:
    """Undoes `as_one_batch_entry`. Indexing would make the backward copy its gradient."""
    return result.squeeze(0).transpose(0, 1)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    dropout_p: float = 0,  # with dynamic=True, a float would make Dynamo trace twice
    sinks: Tensor | None = None,
    return_lse: bool = False,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Any:
    """Runs attention within each sequence of a packed batch.

    Positions count from a sequence's first key, with its last query at its last key. The offsets
    are never read on the host, and tokens outside them give zeros (docs/packed.md).

    Args:
        q: [tokens, heads, dim], in bf16, fp16 or float8_e4m3fn, with any strides.
        k: [kv_tokens, kv_heads, dim], of the same type. kv_heads is any divisor of heads.
        v: [kv_tokens, kv_heads, v_dim], of the same type.
        cu_seqlens_q: [sequences + 1], int32 or int64, on the device. Where each sequence's queries
            start, and then where the last one's end.
        cu_seqlens_k: The same for the keys; cu_seqlens_q by default.
        causal: Hides the keys beyond a query's position.
        window: (left, right). A query sees the keys from q - left to q + right; None is unbounded.
        scale: The factor of the logits; dim ** -0.5 by default.
        score_mod: Takes (score, sequence, head, q, kv), and returns the new score.
        mask_mod: Takes (sequence, head, q, kv), and says whether the score is visible.
        dropout_p: The probability of dropping each element of P.
        sinks: [heads], floating-point. One more logit in each row's softmax, which has no value.
        return_lse: Also returns lse: fp32, [tokens, heads], in natural logarithms.
        q_scale, k_scale, v_scale: For FP8. They are fp32, of [], [heads] or [sequences, heads].

    Returns:
        [tokens, heads, v_dim], contiguous, in q's type, or bf16 for FP8.
    """
    q, k, v = calls.autocast(
        as_one_batch_entry("q", q), as_one_batch_entry("k", k), as_one_batch_entry("v", v)
    )
    if not isinstance(cu_seqlens_q, Tensor):
        raise TypeError(f"cu_seqlens_q must be a tensor, but is a {type(cu_seqlens_q).__name__}")
    check_mods(score_mod, mask_mod)
    given = {
        "q": q,
        "k": k,
        "v": v,
        "scale": None if scale is None else calls.number("scale", scale),
        "causal": calls.flag("causal", causal),
        "cu_seqlens_q": cu_seqlens_q,
        **calls.tensor_arguments(
            cu_seqlens_k=cu_seqlens_k,
            sinks=sinks,
            q_scale=q_scale,
            k_scale=k_scale,
            v_scale=v_scale,
        ),
        **calls.window_arguments(window),
        **calls.dropout_arguments(dropout_p, q.device),
    }
    wanted: Wanted = "lse" if return_lse else "out"
    results = fallback.on_kernels_or_reference(given, score_mod, mask_mod, wanted)
    return (by_token(results[0]), by_token(results[1])) if return_lse else by_token(results[0])
