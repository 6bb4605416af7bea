"""`torch.nn.attention.activate_flash_attention_impl("ext")`: our kernels in place of aten's.

aten's flash ops take [batch, length, heads, dim], or [tokens, heads, dim] with offsets. Their
generator state holds our dropout's seed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from torchext.attention.args import AttentionArgs, BackwardArgs
from torchext.attention.op import FLEX_ATTN, FLEX_ATTN_BACKWARD
from torchext.attention.paged.api import paged_attention
from torchext.attention.traced import with_mods
from torchext.flash_attn.conventions import mask_arguments, score_mod_of, window_of


def _by_head(tensor: Tensor) -> Tensor:
    return (tensor if tensor.ndim == 4 else tensor[None]).transpose(1, 2)


def _laid_out_like(by_head: Tensor, model: Tensor) -> Tensor:
    """Undoes `_by_head`, with the strides that aten's op promises to a compiler."""
    result = by_head.transpose(1, 2) if model.ndim == 4 else by_head[0].transpose(0, 1)
    if result.stride() == torch.empty_like(model, device="meta").stride():
        return result
    return torch.empty_like(model).copy_(result) if result.shape == model.shape else result


def _given(
    tensors: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Tensor | None, Tensor | None],
    is_causal: bool,
    scale: float | None,
    window_size: tuple[int | None, int | None],
) -> dict[str, Any]:
    is_packed = tensors[0].ndim == 3
    return {
        **dict(zip("qkv", map(_by_head, tensors), strict=True)),
        **({"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]} if is_packed else {}),
        **mask_arguments(is_causal, window_size),
        "scale": scale,
    }


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cum_seq_q: Any,
    cum_seq_k: Any,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    window_size, is_packed = (window_size_left, window_size_right), q.ndim == 3
    reads_a_cache = seqused_k is not None or block_table is not None
    if return_debug_mask or (reads_a_cache and (dropout_p or not is_packed)):
        raise NotImplementedError(
            'the flash attention "ext" has no debug mask, and takes seqused_k and block_table only '
            "in a packed batch without dropout"
        )
    sequences, shift = (len(cum_seq_q) - 1, 0) if is_packed else (len(q), k.shape[1] - q.shape[1])
    score_mod = score_mod_of(0, alibi_slopes, sequences, q.shape[-2], shift)
    state = torch.empty(2, dtype=torch.int64, device=q.device)
    if reads_a_cache:
        if block_table is None:  # pages of one key can start anywhere
            block_table = cum_seq_k[:-1, None] + torch.arange(max_k, device=q.device)
            k, v = k[:, None], v[:, None]
        out, lse = paged_attention(
            q,
            k,
            v,
            page_table=block_table,
            kv_lengths=cum_seq_k.diff() if seqused_k is None else seqused_k,
            cu_seqlens_q=cum_seq_q,
            causal=is_causal,
            window=window_of(window_size),
            scale=scale,
            score_mod=score_mod,
            return_lse=True,
        )
        out, lse = _by_head(out), lse.T[None]
    else:
        given = _given((q, k, v), (cum_seq_q, cum_seq_k), is_causal, scale, window_size)
        if dropout_p:
            given |= {"dropout_p": dropout_p, "seed": state.random_(2**62)[:1]}
        out, lse = FLEX_ATTN.run(with_mods(given, score_mod))
    unused, no_mask = state.new_empty((), dtype=torch.uint64), q.new_empty(0)
    lse = lse[0] if is_packed else lse
    return _laid_out_like(out, q), lse, state.view(torch.uint64), unused, no_mask


def _forward_in_place(out: Tensor, *args: Any, **keywords: Any) -> Tensor:
    result, lse, *_ = _forward(*args, **keywords)
    out.copy_(result)
    return lse


def _backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    window_size = window_size_left, window_size_right
    given = _given((q, k, v), (cum_seq_q, cum_seq_k), is_causal, scale, window_size)
    if dropout_p:
        given |= {"dropout_p": dropout_p, "seed": state.view(torch.int64)[:1]}
    args = BackwardArgs(
        d_out=_by_head(d_out),
        d_lse=None,
        out=_by_head(out),
        lse=lse[None] if q.ndim == 3 else lse,
        learned=[],
        **vars(AttentionArgs(**given)),
    )
    return tuple(map(_laid_out_like, FLEX_ATTN_BACKWARD.run(args), (q, k, v)))


def _sdpa_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """This pair of ops takes [batch, heads, length, dim]."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    extent = None, None, q.shape[1], k.shape[1]
    out, lse, *rest = _forward(
        q, k, v, *extent, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return out.transpose(1, 2), lse, *extent, *rest


def _sdpa_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    d_out, q, k, v, out = (each.transpose(1, 2) for each in args[:5])
    gradients = _backward(d_out, q, k, v, out, *args[5:], scale=scale)
    return tuple(each.transpose(1, 2) for each in gradients)


_KERNELS = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_in_place,  # PyTorch 2.11 lacks it
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
}


class Activation:
    """Overrides aten's kernels until it is removed."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library: torch.library.Library | None = torch.library.Library("aten", "IMPL")
        for name, kernel in _KERNELS.items():
            if hasattr(torch.ops.aten, name):
                self._library.impl(name, kernel, dispatch_key)
        # SDPA would otherwise prefer cuDNN on Hopper and later.
        self._had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)

    def remove(self) -> None:
        self._library = None
        torch.backends.cuda.enable_cudnn_sdp(self._had_cudnn)


register_flash_attention_impl("ext", register_fn=Activation)
