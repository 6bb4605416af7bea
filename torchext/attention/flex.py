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

from torchext.attention import dropout, fallback, op
from torchext.attention.mods.recorder import Arguments, UnsupportedModError
from torchext.attention.plans import limits
from torchext.attention.problem import EXTRA_NAMES, FP8
from torchext.attention.request import Mod, Request, check_mod
from torchext.runtime import device as devices
from torchext.runtime import driver
from torchext.runtime.dynamo_marks import assume_constant_result, never_traced

WHOLE_LENGTH_BLOCK = 2**30  # the block size of PyTorch's stand-in for no BlockMask


@assume_constant_result
def _limitation(device: torch.device, dtype: torch.dtype, qk_dim: int, v_dim: int) -> str | None:
    key = device, dtype, qk_dim, v_dim
    if key in driver.prepared:
        return None
    gpu = devices.gpu_of(device)
    if gpu is None:
        return None if device.type == "cpu" else f"there is no kernel for the device {device}"
    if (reason := limits.limitation(gpu, dtype, qk_dim, v_dim)) is None:
        driver.prepared[key] = True
    return reason


def _blocks(block_mask: BlockMask, q_len: int, kv_len: int) -> tuple[Any, ...]:
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, but is a {type(block_mask).__name__}")
    q_block, kv_block = block_mask.BLOCK_SIZE
    rows, keys = block_mask.seq_lengths
    if (rows != q_len or keys != kv_len) and min(q_block, kv_block) != WHOLE_LENGTH_BLOCK:
        raise ValueError(
            f"block_mask was made for {rows} queries and {keys} keys, but there are {q_len} "
            f"queries and {kv_len} keys"
        )
    partial = block_mask.kv_num_blocks, block_mask.kv_indices
    return *partial, block_mask.full_kv_num_blocks, block_mask.full_kv_indices, q_block, kv_block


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


def _extras(
    device: torch.device, causal: str | bool | None, dropout_p: float, *tensors: Any
) -> tuple[Any, ...]:
    for name, tensor in zip(EXTRA_NAMES[1:], tensors, strict=True):
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor or None, but is a {type(tensor).__name__}")
    kv_lengths, sinks, *scales = tensors
    if isinstance(causal, Tensor) or causal not in (None, False, True, "top_left", "bottom_right"):
        raise ValueError(
            f"causal must be a bool, None, 'top_left' or 'bottom_right', but is {causal!r}"
        )
    if kv_lengths is not None and kv_lengths.dtype not in (torch.int32, torch.int64):
        kv_lengths = kv_lengths.double().ceil().clamp(0, 2**31).long()
    if sinks is not None and not sinks.is_floating_point():
        sinks = sinks.float()
    seed = dropout.new_seed(device) if dropout_p > 0 else None
    return causal == "bottom_right", float(dropout_p), seed, kv_lengths, sinks, *scales


@never_traced
def _attend_now(request: Request, count: int) -> Sequence[Tensor] | str:
    """The results, or why the kernels cannot give them."""
    if torch._C._are_functorch_transforms_active():
        return "the kernels do not follow torch.func transforms"
    try:
        call = request.traced(Arguments(request.q.device))
    except UnsupportedModError as error:
        return error.summary
    return op.attend(call, count, bool(request.extras))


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
    """PyTorch's `flex_attention` on torchext's kernels. It needs no `torch.compile`.

    `mask_mod` is a mask without a BlockMask; given both, a score must pass both. `sinks` holds one
    logit a head, and `kv_lengths` the valid keys of each batch entry. `causal` is True or
    "top_left", or "bottom_right" to let the last query see the last valid key. The three scales are
    for FP8. `kernel_options` only reach PyTorch's kernels. A call that the kernels do not cover
    warns and takes a slower route, as docs/attention.md describes.
    """
    _, heads, q_len, qk_dim = _shape("query", query)
    _, kv_heads, kv_len, _ = _shape("key", key)
    v_dim = _shape("value", value)[3]
    if not enable_gqa and heads != kv_heads:
        raise ValueError(
            f"query has {heads} heads and key has {kv_heads}; pass enable_gqa=True to share keys"
        )
    if return_aux is not None and not isinstance(return_aux, AuxRequest):
        raise TypeError(f"return_aux must be an AuxRequest, but is a {type(return_aux).__name__}")
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux cannot both be given")
    if score_mod is not None:
        check_mod("score_mod", score_mod)
    if mask_mod is not None:
        check_mod("mask_mod", mask_mod)
    if scale is not None:
        scale = _number("scale", scale)
    device = query.device
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        query, key, value = (
            t if t.dtype in (torch.float64, FP8) else t.to(dtype) for t in (query, key, value)
        )
    extras: tuple[Any, ...] = ()
    if dropout_p or not (causal is kv_lengths is sinks is q_scale is k_scale is v_scale is None):
        tensors = kv_lengths, sinks, q_scale, k_scale, v_scale
        extras = _extras(device, causal, _number("dropout_p", dropout_p), *tensors)
    is_causal = bool(causal)
    if block_mask is None:
        request = Request(query, key, value, scale, is_causal, score_mod, mask_mod, (), extras)
    else:
        blocks = _blocks(block_mask, q_len, kv_len)
        # Full blocks skip the BlockMask's own mask, so a second one joins the score_mod.
        both = score_mod if mask_mod is None else _masking(score_mod, mask_mod)
        request = Request(
            query, key, value, scale, is_causal, both, block_mask.mask_mod, blocks, extras
        )

    count = 2 if return_lse else 1
    if return_aux is not None:
        count = 3 if return_aux.max_scores else 2 if return_aux.lse else 1
    # Under Dynamo, `index` makes the dims constants.
    results: Any = _limitation(device, query.dtype, index(qk_dim), index(v_dim))
    if results is None and torch.compiler.is_dynamo_compiling():
        from torchext.attention import in_dynamo  # which imports Dynamo

        results = in_dynamo.attend(request, count)
    elif results is None:
        results = _attend_now(request, count)
    if isinstance(reason := results, str):
        if extras or mask_mod is not None or device.type == "cpu" or query.dtype == FP8:
            results = fallback.to_definition(request, reason)
        else:
            shared = (query, key, value, score_mod, block_mask, scale, enable_gqa)
            options = {
                "kernel_options": kernel_options,
                "return_aux": return_aux or AuxRequest(return_lse),
            }
            results = fallback.to_pytorch(
                lambda: torch_flex.flex_attention(*shared, **options), reason
            )
    out = _laid_out_like(results[0], query)
    if return_aux is not None:
        lse = results[1] if return_aux.lse else None
        return out, AuxOutput(lse, results[2] if return_aux.max_scores else None)
    return (out, results[1]) if return_lse else out
