"""Attention in plain PyTorch: the definition of `ext::flex_attn`, and its CPU implementation."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchext.attention import dropout
from torchext.attention.call import Call
from torchext.attention.mods import program
from torchext.attention.mods.evaluate import evaluate
from torchext.attention.problem import default_scale
from torchext.runtime.specs import ceil_div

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


def scale_of(call: Call) -> float:
    return default_scale(call.scale, call.q.shape[3])


def _lengths(call: Call) -> Tensor | int:
    keys = call.k.shape[2]
    return keys if call.kv_lengths is None else call.kv_lengths.clamp(0, keys).view(-1, 1, 1, 1)


def operands(call: Call) -> list[Tensor]:
    """q, k and v: widened, scaled, with q's heads, and with zeros beyond the valid keys."""
    dtype = torch.float64 if call.q.dtype == torch.float64 else torch.float32
    widened = []
    for i, (tensor, scale) in enumerate(zip(call[:3], call[-3:], strict=True)):
        tensor = tensor.to(dtype) if scale is None else tensor.to(dtype) * scale[..., None, None]
        if i > 0 and call.kv_lengths is not None:
            keys = torch.arange(tensor.shape[2], device=tensor.device)[:, None]
            tensor = torch.where(keys < _lengths(call), tensor, 0)
        widened.append(tensor.repeat_interleave(call.q.shape[1] // max(tensor.shape[1], 1), dim=1))
    return widened


def hide(scores: Tensor, mask: Tensor | None, call: Call, q: Tensor, kv: Tensor) -> Tensor:
    """Minus infinity wherever the mask, the block lists, the lengths or causality hide a score."""
    visible = scores.new_ones((), dtype=torch.bool) if mask is None else mask
    if call.kv_num_blocks is not None and call.kv_indices is not None:
        visible = visible & _listed(call.kv_num_blocks, call.kv_indices, call, q, kv)
    if call.full_kv_num_blocks is not None and call.full_kv_indices is not None:
        visible = visible | _listed(call.full_kv_num_blocks, call.full_kv_indices, call, q, kv)
    if call.causal:
        visible = visible & (kv <= q + (_lengths(call) - call.q.shape[2]) * call.bottom_right)
    if call.kv_lengths is not None:
        visible = visible & (kv < _lengths(call))
    return scores.masked_fill(~visible, -math.inf)


def masked_scores(
    call: Call, q: Tensor, k: Tensor, rows: slice
) -> tuple[Tensor, dict[str, Tensor]]:
    """For those rows of q. Also gives the programs' inputs."""
    at = positions(call, rows.start, rows.stop)
    at["score"] = scores = q @ k.mT * scale_of(call)
    arguments = (call.captures or (), call.ints or (), call.floats or ())
    if score_program := program.parse(call.score_program, "score"):
        scores = evaluate(score_program, at, *arguments).expand_as(scores)
    mask_program = program.parse(call.mask_program, "mask")
    indices = {name: index for name, index in at.items() if name != "score"}
    mask = evaluate(mask_program, indices, *arguments) if mask_program else None
    return hide(scores, mask, call, at["q"], at["kv"]), at


def softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, lse and maxima. A row with nothing visible has zero weights and finite gradients."""
    # A sink is one more score, which has no value.
    sink = scores.new_full((), -math.inf) if sinks is None else sinks[:, None, None]
    scores = torch.cat([scores, sink.to(scores.dtype).expand(*scores.shape[:3], 1)], -1)
    largest = scores.detach().amax(-1)
    empty = largest == -math.inf
    scores = scores.masked_fill(empty[..., None], 0.0)
    weights = scores.softmax(-1).masked_fill(empty[..., None], 0.0)[..., :-1]
    return weights, scores.logsumexp(-1).masked_fill(empty, -math.inf), largest


def dropout_factors(call: Call, at: dict[str, Tensor], dtype: torch.dtype) -> Tensor | float:
    if call.seed is None or call.dropout_p == 0:
        return 1.0
    return dropout.factors(call.seed, call.dropout_p, call.q.shape[1], at).to(dtype)


def row_chunks(call: Call) -> Iterator[slice]:
    """A few rows at a time, so that memory does not grow as queries x keys. None without scores."""
    batch, heads, q_len, _ = call.q.shape
    if per_row := batch * heads * call.k.shape[2]:
        rows = max(1, _SCORES_AT_ONCE // per_row)
        yield from (slice(first, min(first + rows, q_len)) for first in range(0, q_len, rows))


def attend_to_nothing(call: Call, results: Sequence[Tensor]) -> None:
    results[0].zero_()
    for per_row in results[1:]:
        per_row[:] = -math.inf if call.sinks is None else call.sinks[:, None]


def attend_into(call: Call, results: Sequence[Tensor]) -> None:
    """Fills out and lse, and max_scores if that is given too."""
    attend_to_nothing(call, results)
    q, k, v = operands(call)
    with torch.autocast(q.device.type, enabled=False):
        for rows in row_chunks(call):
            scores, at = masked_scores(call, q[:, :, rows], k, rows)
            weights, *others = softmax(scores, call.sinks)
            out = weights * dropout_factors(call, at, weights.dtype) @ v
            for result, part in zip(results, (out, *others), strict=False):
                result[:, :, rows] = part
