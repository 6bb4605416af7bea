"""`torchext.flex_attention`."""

import math
import warnings
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from torchext.attention import in_dynamo, op, plain, plan
from torchext.attention.mods.recorder import Arguments
from torchext.attention.request import Mod, Request
from torchext.runtime import device as devices

WHOLE_LENGTH_BLOCK = 2**30  # the block size of PyTorch's stand-in for no BlockMask


@torch.compiler.assume_constant_result
def _warn(message: str) -> None:
    # PyTorch's own warning about an uncompiled call would only repeat the end of ours.
    shown: set[str] = getattr(torch_flex, "_WARNINGS_SHOWN", set())
    shown.add("flex_attention_performance")
    warnings.warn(message, stacklevel=3)


@torch.compiler.assume_constant_result
def _limitation(device: torch.device, dtype: torch.dtype, qk_dim: int, v_dim: int) -> str | None:
    if gpu := devices.gpu_of(device):
        return plan.limitation(gpu, dtype, qk_dim, v_dim)
    return None if device.type == "cpu" else f"there is no kernel for the device {device}"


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


def _check_extras(
    query: Tensor, dropout_p: float, sinks: Tensor | None, kv_lengths: Tensor | None
) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, but is {dropout_p}")
    for name, tensor, dim in (("kv_lengths", kv_lengths, 0), ("sinks", sinks, 1)):
        if tensor is not None and tensor.shape != (query.shape[dim],):
            shape = list(tensor.shape)
            raise ValueError(f"{name} must have shape [{query.shape[dim]}], but has {shape}")


# The two ways to our op. Each gives None if a mod captures a tensor that needs a gradient.


@torch.compiler.disable
def _attend_now(request: Request, with_lse: bool) -> tuple[Tensor, Any] | None:
    arguments = Arguments(request.q.device)
    call = request.traced(arguments)
    for tensor in arguments.captures:
        if tensor.requires_grad and torch.is_grad_enabled():
            return None
    return op.call_without_gradients(call, with_lse)


def _attend_in_graph(request: Request, with_lse: bool) -> tuple[Tensor, Any] | None:
    out, lse = in_dynamo.attend(request)
    return None if out.requires_grad else (out, lse)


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
    dropout_p: float = 0.0,
    sinks: Tensor | None = None,
    kv_lengths: Tensor | None = None,
) -> Any:
    """PyTorch's `flex_attention` on torchext's kernels. It needs no `torch.compile`.

    `mask_mod` is a mask without a BlockMask; given both, a score must pass both. `sinks` holds one
    logit a head, and `kv_lengths` the valid keys of each batch entry. `kernel_options` only reach
    PyTorch's kernels. A call that the kernels do not cover warns and takes a slower route, as
    docs/attention.md describes.
    """
    _, heads, q_len, qk_dim = _shape("query", query)
    _, kv_heads, kv_len, _ = _shape("key", key)
    v_dim = _shape("value", value)[3]
    if not enable_gqa and heads != kv_heads:
        raise ValueError(
            f"query has {heads} heads and key has {kv_heads}; pass enable_gqa=True to share keys"
        )
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux cannot both be given")
    device = query.device
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        query, key, value = (
            t if t.dtype == torch.float64 else t.to(dtype) for t in (query, key, value)
        )
    if block_mask is None:
        request = Request(query, key, value, scale, False, score_mod, mask_mod)
    else:
        blocks = _blocks(block_mask, q_len, kv_len)
        # Full blocks skip the BlockMask's own mask, so a second one joins the score_mod.
        both = score_mod if mask_mod is None else _masking(score_mod, mask_mod)
        request = Request(query, key, value, scale, False, both, block_mask.mask_mod, blocks)

    needs_definition = dropout_p != 0 or sinks is not None or kv_lengths is not None
    if needs_definition:
        _check_extras(query, dropout_p, sinks, kv_lengths)
        reason = "the kernels do not take dropout_p, sinks or kv_lengths"
    elif return_aux is not None and return_aux.max_scores:
        reason = "the kernels do not return max_scores"
    elif (
        query.requires_grad or key.requires_grad or value.requires_grad
    ) and torch.is_grad_enabled():
        reason = op.NO_BACKWARD
    else:
        # Under Dynamo, `index` makes the dims constants.
        reason = _limitation(device, query.dtype, index(qk_dim), index(v_dim))

    lse: Tensor | None
    max_scores = None
    attend = _attend_in_graph if torch.compiler.is_dynamo_compiling() else _attend_now
    if reason is None and (results := attend(request, return_lse or bool(return_aux))) is not None:
        out, lse = results
    elif needs_definition or mask_mod is not None or device.type == "cpu":
        op.allocate(*request.without_mods())  # for its checks
        _warn(
            f"torchext.flex_attention: {reason or op.NO_BACKWARD}. Using the plain definition, "
            "which holds every score in memory."
        )
        out, lse, max_scores = plain.attend(request, dropout_p, sinks, kv_lengths)
    else:
        _warn(
            f"torchext.flex_attention: {reason or op.NO_BACKWARD}. Using PyTorch's flex_attention, "
            "which holds every score in memory unless it is compiled."
        )
        wanted = return_aux or AuxRequest(lse=return_lse)
        shared = (query, key, value, score_mod, block_mask, scale, enable_gqa)
        out, (lse, max_scores) = torch_flex.flex_attention(
            *shared, kernel_options=kernel_options, return_aux=wanted
        )
    if return_aux is not None:
        return out, AuxOutput(
            lse if return_aux.lse else None, max_scores if return_aux.max_scores else None
        )
    return (out, lse) if return_lse else out
