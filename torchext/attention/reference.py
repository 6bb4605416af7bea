"""Attention in plain PyTorch: the definition of `ext::flex_attn`, and its CPU implementation."""

import math

import torch
from torch import Tensor

from torchext.attention.call import Call
from torchext.attention.mods import program
from torchext.attention.mods.evaluate import evaluate
from torchext.attention.problem import ceil_div, default_scale

_SCORES_AT_ONCE = 2**24


def _listed(counts: Tensor, indices: Tensor, call: Call, q: Tensor, kv: Tensor) -> Tensor:
    """Whether each score lies in a listed block. Entries outside the keys name no block."""
    blocks = ceil_div(call.k.shape[2], call.kv_block)
    row = q.flatten() // call.q_block
    counts, indices = counts[:, :, row], indices[:, :, row].long()
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    targets = torch.where(used & (indices >= 0) & (indices < blocks), indices, blocks)
    listed = targets.new_zeros((*targets.shape[:3], blocks + 1), dtype=torch.bool)
    return listed.scatter(-1, targets, True)[..., kv.flatten() // call.kv_block]


def positions(call: Call, first_row: int, end_row: int) -> dict[str, Tensor]:
    """A mod's index arguments, shaped to broadcast over [batch, heads, rows, keys]."""
    batch, heads, _, _ = call.q.shape
    device = call.q.device
    return {
        "batch": torch.arange(batch, device=device).view(-1, 1, 1, 1),
        "head": torch.arange(heads, device=device).view(-1, 1, 1),
        "q": torch.arange(first_row, end_row, device=device).view(-1, 1),
        "kv": torch.arange(call.k.shape[2], device=device),
    }


def scaled_products(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    dtype = torch.promote_types(q.dtype, torch.float32)
    keys = _for_each_head(k.to(dtype), q.shape[1])
    return q.to(dtype) @ keys.mT * default_scale(scale, q.shape[3])


def hide(scores: Tensor, mask: Tensor | None, call: Call, q: Tensor, kv: Tensor) -> Tensor:
    """Minus infinity wherever the mask, the block lists or causality hide a score."""
    visible = scores.new_ones((), dtype=torch.bool) if mask is None else mask
    if call.kv_num_blocks is not None and call.kv_indices is not None:
        visible = visible & _listed(call.kv_num_blocks, call.kv_indices, call, q, kv)
    if call.full_kv_num_blocks is not None and call.full_kv_indices is not None:
        visible = visible | _listed(call.full_kv_num_blocks, call.full_kv_indices, call, q, kv)
    if call.causal:
        visible = visible & (kv <= q)
    return scores.masked_fill(~visible, -math.inf)


def masked_scores(call: Call, first_row: int, end_row: int) -> Tensor:
    scores = scaled_products(call.q[:, :, first_row:end_row], call.k, call.scale)
    at = positions(call, first_row, end_row)
    arguments = (call.captures or (), call.ints or (), call.floats or ())
    if score_program := program.parse(call.score_program, "score"):
        scores = evaluate(score_program, {"score": scores, **at}, *arguments).expand_as(scores)
    mask_program = program.parse(call.mask_program, "mask")
    mask = evaluate(mask_program, at, *arguments) if mask_program else None
    return hide(scores, mask, call, at["q"], at["kv"])


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    return tensor.repeat_interleave(heads // tensor.shape[1], dim=1)


def softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and lse. A row with nothing visible has zero weights, and finite gradients."""
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0.0)
    lse = scores.logsumexp(-1).masked_fill(empty.squeeze(-1), -math.inf)
    return scores.softmax(-1).masked_fill(empty, 0.0), lse


def weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    return (weights @ _for_each_head(v.to(weights.dtype), weights.shape[1])).to(v.dtype)


def attend_into(call: Call, out: Tensor, lse: Tensor) -> None:
    """Fills the results a few rows at a time, so that memory does not grow as queries x keys."""
    batch, heads, q_len, _ = call.q.shape
    if 0 in (batch, heads, call.k.shape[2]):  # captured tensors may be empty too
        out.zero_()
        lse.fill_(-math.inf)
        return
    rows = max(1, _SCORES_AT_ONCE // (batch * heads * call.k.shape[2]))
    with torch.autocast(out.device.type, enabled=False):
        for first in range(0, q_len, rows):
            end = min(first + rows, q_len)
            weights, lse[:, :, first:end] = softmax(masked_scores(call, first, end))
            out[:, :, first:end] = weighted_values(weights, call.v)
