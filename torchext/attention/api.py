"""`torchext.flex_attention`."""

import math
import numbers
from collections.abc import Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from torchext.attention import dropout, fallback, limits, op
from torchext.attention.args import FP8, Wanted
from torchext.attention.mods.recorder import UnsupportedModError
from torchext.attention.traced import Given, Mod, check_mod, with_mods
from torchext.runtime import device as devices
from torchext.runtime.dynamo_marks import assume_constant_result, never_traced
from torchext.runtime.torch_private import are_functorch_transforms_active, is_any_autocast_enabled

WHOLE_LENGTH_BLOCK = 2**30  # the block size of PyTorch's stand-in for no BlockMask


@assume_constant_result
def _limitation(device: torch.device, dtype: torch.dtype, qk_dim: int, v_dim: int) -> str | None:
    if gpu := devices.gpu_of(device):
        return limits.limitation(gpu, dtype, qk_dim, v_dim)
    return None if device.type == "cpu" else f"there is no kernel for the device {device}"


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


def _number(name: str, value: Any) -> Any:
    if isinstance(value, (float, int, torch.SymFloat, torch.SymInt)):
        return value
    is_scalar = isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
    if is_scalar or isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"{name} must be a number, but is a {type(value).__name__}")


def _options(
    device: torch.device, causal: str | bool | None, dropout_p: float, **tensors: Any
) -> dict[str, Any]:
    """Turns the keywords that PyTorch's function lacks into the op's arguments."""
    options: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if tensor is not None:
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"{name} must be a tensor or None, but is a {type(tensor).__name__}"
                )
            options[name] = tensor
    if "kv_lengths" in options and options["kv_lengths"].dtype not in (torch.int32, torch.int64):
        options["kv_lengths"] = options["kv_lengths"].double().ceil().clamp(0, 2**31).long()
    if "sinks" in options and not options["sinks"].is_floating_point():
        options["sinks"] = options["sinks"].float()
    if causal is not None:
        if isinstance(causal, Tensor) or causal not in (False, True, "top_left", "bottom_right"):
            raise ValueError(
                f"causal must be a bool, None, 'top_left' or 'bottom_right', but is {causal!r}"
            )
        options |= {"causal": bool(causal), "bottom_right": causal == "bottom_right"}
    if dropout_p:
        options["dropout_p"] = dropout_p = float(_number("dropout_p", dropout_p))
        options["seed"] = dropout.new_seed(device) if dropout_p > 0 else None
    return options


def _wanted(return_lse: bool, return_aux: AuxRequest) -> Wanted:
    if not isinstance(return_aux, AuxRequest):
        raise TypeError(f"return_aux must be an AuxRequest, but is a {type(return_aux).__name__}")
    if return_lse:
        raise ValueError("return_lse and return_aux cannot both be given")
    return "max_scores" if return_aux.max_scores else "lse" if return_aux.lse else "out"


@never_traced
def _attend_now(
    given: Given, score_mod: Mod | None, mask_mod: Mod | None, wanted: Wanted
) -> Sequence[Tensor] | str:
    """Returns the results, or why the kernels cannot give them."""
    if are_functorch_transforms_active():
        return "the kernels do not follow torch.func transforms"
    try:
        args = with_mods(given, score_mod, mask_mod)
    except UnsupportedModError as error:
        return error.summary
    return op.attend(args, wanted)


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

    Returns:
        [batch, heads, q_len, v_dim] in the query's type, or bf16 for FP8, laid out like the query.
    """
    _, heads, q_len, qk_dim = _shape("query", query)
    _, kv_heads, kv_len, _ = _shape("key", key)
    v_dim = _shape("value", value)[3]
    if not enable_gqa and heads != kv_heads:
        raise ValueError(
            f"query has {heads} heads and key has {kv_heads}; pass enable_gqa=True to share keys"
        )
    wanted: Wanted = "lse" if return_lse else "out"
    if return_aux is not None:
        wanted = _wanted(return_lse, return_aux)
    if score_mod is not None:
        check_mod("score_mod", score_mod)
    if mask_mod is not None:
        check_mod("mask_mod", mask_mod)
    if scale is not None:
        scale = _number("scale", scale)
    device = query.device
    if is_any_autocast_enabled() and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        query, key, value = (
            t if t.dtype in (torch.float64, FP8) else t.to(dtype) for t in (query, key, value)
        )
    options: dict[str, Any] = {}
    if dropout_p or not (causal is kv_lengths is sinks is q_scale is k_scale is v_scale is None):
        scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
        options = _options(device, causal, dropout_p, kv_lengths=kv_lengths, sinks=sinks, **scales)
    given = {"q": query, "k": key, "v": value, "scale": scale, **options}
    mods = score_mod, mask_mod
    if block_mask is not None:
        given.update(_blocks(block_mask, q_len, kv_len))
        # Full blocks skip the BlockMask's own mask, so a second one joins the score_mod.
        mods = score_mod if mask_mod is None else _masking(score_mod, mask_mod), block_mask.mask_mod

    # Under Dynamo, `index` makes the dims constants.
    results: Any = _limitation(device, query.dtype, index(qk_dim), index(v_dim))
    if results is None and torch.compiler.is_dynamo_compiling():
        from torchext.attention import in_dynamo  # which imports Dynamo

        results = in_dynamo.attend(given, *mods, wanted)
    elif results is None:
        results = _attend_now(given, *mods, wanted)
    if isinstance(reason := results, str):
        if options or mask_mod is not None or device.type == "cpu" or query.dtype == FP8:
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
