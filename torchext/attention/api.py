"""`torchext.flex_attention`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from torchext.attention import calls, fallback
from torchext.attention.args import FP8, Wanted
from torchext.attention.calls import Window
from torchext.attention.traced import Mod, check_mods

WHOLE_LENGTH_BLOCK = 2**30  # the block size of PyTorch's stand-in for no BlockMask


def _blocks(block_mask: BlockMask, q_len: int, kv_len: int) -> dict[str, Any]:
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, but is a {type(block_mask).__name__}")
    q_block, kv_block = block_mask.BLOCK_SIZE
    rows, keys = block_mask.seq_lengths
    if (rows != q_len or keys != kv_len) and min(q_block, kv_block) != WHOLE_LENGTH_BLOCK:
        raise ValueError(
            f"block_mask was made for {rows} queries and {keys} keys, but there are {q_len} "
            f"queries and {kv_len} keys"
        )
    return {
        "kv_num_blocks": block_mask.kv_num_blocks,
        "kv_indices": block_mask.kv_indices,
        "full_kv_num_blocks": block_mask.full_kv_num_blocks,
        "full_kv_indices": block_mask.full_kv_indices,
        "q_block": q_block,
        "kv_block": kv_block,
    }


def _masking(score_mod: Mod | None, mask_mod: Mod) -> Mod:
    def masked(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        score = score if score_mod is None else score_mod(score, b, h, q, kv)
        return torch.where(mask_mod(b, h, q, kv), score, -math.inf)

    return masked


def _shape(name: str, tensor: Tensor) -> torch.Size:
    if not isinstance(tensor, Tensor) or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, but is a {type(tensor).__name__}")
    shape = tensor.shape
    if len(shape) != 4:
        raise ValueError(f"{name} must be [batch, heads, length, dim], but is {list(shape)}")
    return shape


def _causal_arguments(causal: str | bool) -> dict[str, bool]:
    if isinstance(causal, Tensor) or causal not in (False, True, "top_left", "bottom_right"):
        raise ValueError(
            f"causal must be a bool, None, 'top_left' or 'bottom_right', but is {causal!r}"
        )
    return {"causal": bool(causal), "bottom_right": causal == "bottom_right"}


def _wanted(return_lse: bool, return_aux: AuxRequest) -> Wanted:
    if not isinstance(return_aux, AuxRequest):
        raise TypeError(f"return_aux must be an AuxRequest, but is a {type(return_aux).__name__}")
    if return_lse:
        raise ValueError("return_lse and return_aux cannot both be given")
    return "max_scores" if return_aux.max_scores else "lse" if return_aux.lse else "out"


def _laid_out_like(out: Tensor, query: Tensor) -> Tensor:
    """Orders the batch, the heads and the positions in memory as the query has them."""
    strides = query.stride()
    if strides[0] >= strides[1] > 0 and strides[0] >= strides[2]:  # as the op has it already
        return out
    order = [0, 1, 2, 3]
    for i in (0, 1, 0):  # Dynamo cannot sort symbolic strides
        if strides[order[i]] < strides[order[i + 1]]:
            order[i], order[i + 1] = order[i + 1], order[i]
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: Mod | None = None,
    dropout_p: float = 0,  # with dynamic=True, a float would make Dynamo trace twice
    sinks: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    causal: str | bool | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    window: Window | None = None,
) -> Any:
    """Runs PyTorch's `flex_attention` on torchext's kernels, with or without `torch.compile`.

    A call that the kernels do not cover warns and takes a slower route (docs/attention.md).

    Args:
        query: [batch, heads, q_len, dim], in bf16, fp16 or float8_e4m3fn, with any strides.
        key: [batch or 1, kv_heads, kv_len, dim], of the same type.
        value: [batch or 1, kv_heads, kv_len, v_dim], of the same type.
        score_mod: Takes (score, batch, head, q, kv), and returns the new score.
        block_mask: A BlockMask for q_len queries and kv_len keys.
        scale: The factor of the logits; dim ** -0.5 by default.
        enable_gqa: Lets kv_heads be any divisor of heads.
        return_lse: Also returns lse: fp32, [batch, heads, q_len], in natural logarithms.
        kernel_options: These only reach PyTorch's kernels.
        return_aux: Also returns an AuxOutput, with lse or max_scores of that shape.
        mask_mod: Takes (batch, head, q, kv), and says whether the score is visible. It needs no
            BlockMask; given both, a score must pass both.
        dropout_p: The probability of dropping each element of P.
        sinks: [heads], floating-point. One more logit in each row's softmax, which has no value.
        kv_lengths: [batch], int32 or int64, on the device. The valid keys of each batch entry.
        causal: True or "top_left"; or "bottom_right", for the last query to see the last valid key.
        q_scale, k_scale, v_scale: For FP8. They are fp32, of [], [heads] or [batch, heads].
        window: (left, right). A query sees the keys from q - left to q + right; None is unbounded.
            It is aligned as `causal` is.

    Returns:
        [batch, heads, q_len, v_dim] in the query's type, or bf16 for FP8, laid out like the query.
    """
    _, heads, q_len, _ = _shape("query", query)
    _, kv_heads, kv_len, _ = _shape("key", key)
    _shape("value", value)
    if not enable_gqa and heads != kv_heads:
        raise ValueError(
            f"query has {heads} heads and key has {kv_heads}; pass enable_gqa=True to share keys"
        )
    wanted: Wanted = "lse" if return_lse else "out"
    if return_aux is not None:
        wanted = _wanted(return_lse, return_aux)
    check_mods(score_mod, mask_mod)
    if scale is not None:
        scale = calls.number("scale", scale)
    query, key, value = calls.autocast(query, key, value)
    options: dict[str, Any] = {}
    if not (kv_lengths is sinks is q_scale is k_scale is v_scale is None):
        options = calls.tensor_arguments(
            kv_lengths=kv_lengths, sinks=sinks, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale
        )
    if causal is not None:
        options |= _causal_arguments(causal)
    if window is not None:
        options |= calls.window_arguments(window)
    if dropout_p:
        options |= calls.dropout_arguments(dropout_p, query.device)
    given = {"q": query, "k": key, "v": value, "scale": scale, **options}
    mods = score_mod, mask_mod
    if block_mask is not None:
        given.update(_blocks(block_mask, q_len, kv_len))
        # Full blocks skip the BlockMask's own mask, so a second one joins the score_mod.
        mods = score_mod if mask_mod is None else _masking(score_mod, mask_mod), block_mask.mask_mod

    results: Any = calls.try_kernels(given, *mods, wanted)
    if isinstance(reason := results, str):
        if options or mask_mod is not None or query.is_cpu or query.dtype == FP8:
            results = fallback.to_reference(given, *mods, reason)
        else:
            shared = (query, key, value, score_mod, block_mask, scale, enable_gqa)
            keywords = {
                "kernel_options": kernel_options,
                "return_aux": return_aux or AuxRequest(return_lse),
            }
            results = fallback.to_pytorch(
                lambda: torch_flex.flex_attention(*shared, **keywords), reason
            )
    out = _laid_out_like(results[0], query)
    if return_aux is not None:
        lse = results[1] if return_aux.lse else None
        return out, AuxOutput(lse, results[2] if return_aux.max_scores else None)
    return (out, results[1]) if return_lse else out
