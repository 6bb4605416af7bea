"""Attention in plain PyTorch: the reference of `ext::flex_attn`, and its CPU implementation."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from torchext.attention import dropout
from torchext.attention.args import (
    UNBOUNDED,
    AttentionArgs,
    Wanted,
    accumulator_dtype,
    forward_results,
)
from torchext.attention.mods.evaluate import evaluate
from torchext.attention.sequences import Part, parts_of
from torchext.runtime.sizes import ceil_div
from torchext.runtime.tensor_meta import allocate

_Args = AttentionArgs[Tensor]
_SCORES_AT_ONCE = 2**24


def listed_blocks(counts: Tensor, indices: Tensor, blocks: int) -> Tensor:
    """Whether each block of each row is listed. Entries outside the keys name no block."""
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    targets = torch.where(used & (indices >= 0) & (indices < blocks), indices.long(), blocks)
    listed = targets.new_zeros((*targets.shape[:3], blocks + 1), dtype=torch.bool)
    return listed.scatter(-1, targets, True)[..., :blocks]


def _listed(counts: Tensor, indices: Tensor, args: _Args, q: Tensor, kv: Tensor) -> Tensor:
    """Whether each score lies in a listed block."""
    row, blocks = q.flatten() // args.q_block, ceil_div(args.k.shape[2], args.kv_block)
    listed = listed_blocks(counts[:, :, row], indices[:, :, row], blocks)
    return listed[..., kv.flatten() // args.kv_block]


def positions(
    sizes: Sequence[int], device: torch.device, rows: slice | None = None
) -> dict[str, Tensor]:
    """Makes a mod's index arguments, which broadcast to `sizes`: [batch, heads, queries, keys]."""
    batch, heads, q_len, kv_len = sizes
    first_row, end_row = (0, q_len) if rows is None else (rows.start, rows.stop)
    return {
        "batch": torch.arange(batch, device=device).view(-1, 1, 1, 1),
        "head": torch.arange(heads, device=device).view(-1, 1, 1),
        "q": torch.arange(first_row, end_row, device=device).view(-1, 1),
        "kv": torch.arange(kv_len, device=device),
    }


def positions_in(part: Part, rows: slice | None = None) -> dict[str, Tensor]:
    q, k = part.args.q, part.args.k
    at = positions((*q.shape[:3], k.shape[2]), q.device, rows)
    if part.key_positions is not None:
        at["kv"] = part.key_positions
    return at | {"batch": at["batch"] + part.first_batch, "q": at["q"] + part.first_query}


def _lengths(args: _Args) -> Tensor | int:
    keys = args.k.shape[2]
    return keys if args.kv_lengths is None else args.kv_lengths.clamp(0, keys).view(-1, 1, 1, 1)


def operands(args: _Args) -> list[Tensor]:
    """Returns q, k and v upcast and scaled, with q's heads and with zeros beyond the valid keys."""
    dtype = accumulator_dtype(args.q.dtype)

    def scaled(tensor: Tensor, scale: Tensor | None) -> Tensor:
        return tensor.to(dtype) if scale is None else tensor.to(dtype) * scale[..., None, None]

    def for_each_query_head(tensor: Tensor) -> Tensor:
        if args.kv_lengths is not None:
            keys = torch.arange(tensor.shape[2], device=tensor.device)[:, None]
            tensor = torch.where(keys < _lengths(args), tensor, 0)
        return tensor.repeat_interleave(args.q.shape[1] // max(tensor.shape[1], 1), dim=1)

    k, v = scaled(args.k, args.k_scale), scaled(args.v, args.v_scale)
    return [scaled(args.q, args.q_scale), for_each_query_head(k), for_each_query_head(v)]


def apply_masks(scores: Tensor, mask: Tensor | None, args: _Args, q: Tensor, kv: Tensor) -> Tensor:
    """Puts minus infinity where the mask, the block lists, the lengths or a diagonal say so."""
    visible = scores.new_ones((), dtype=torch.bool) if mask is None else mask
    if args.kv_num_blocks is not None and args.kv_indices is not None:
        visible = visible & _listed(args.kv_num_blocks, args.kv_indices, args, q, kv)
    if args.full_kv_num_blocks is not None and args.full_kv_indices is not None:
        visible = visible | _listed(args.full_kv_num_blocks, args.full_kv_indices, args, q, kv)
    distance = kv - q - (_lengths(args) - args.q.shape[2] if args.bottom_right else 0)
    if args.keys_ahead != UNBOUNDED:
        visible = visible & (distance <= args.keys_ahead)
    if args.window_left != UNBOUNDED:
        visible = visible & (distance >= -args.window_left)
    if args.kv_lengths is not None:
        visible = visible & (kv < _lengths(args))
    return scores.masked_fill(~visible, -math.inf)


def masked_scores(
    part: Part, q: Tensor, k: Tensor, rows: slice
) -> tuple[Tensor, dict[str, Tensor]]:
    """Computes the scores of those rows of q. Also returns the programs' inputs."""
    args, at = part.args, positions_in(part, rows)
    at["score"] = scores = q @ k.mT * args.softmax_scale
    arguments = (args.captures or (), args.ints or (), args.floats or ())
    if score_program := args.score:
        scores = evaluate(score_program, at, *arguments).expand_as(scores)
    mask_program = args.mask
    indices = {name: index for name, index in at.items() if name != "score"}
    mask = evaluate(mask_program, indices, *arguments) if mask_program else None
    return apply_masks(scores, mask, args, at["q"], at["kv"]), at


def softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns P, lse and the maxima. A row that sees nothing gets zeros, and finite gradients."""
    # A sink is one more score, which has no value.
    sink = scores.new_full((), -math.inf) if sinks is None else sinks[:, None, None]
    scores = torch.cat([scores, sink.to(scores.dtype).expand(*scores.shape[:3], 1)], -1)
    largest = scores.detach().amax(-1)
    empty = largest == -math.inf
    scores = scores.masked_fill(empty[..., None], 0.0)
    probs = scores.softmax(-1).masked_fill(empty[..., None], 0.0)[..., :-1]
    return probs, scores.logsumexp(-1).masked_fill(empty, -math.inf), largest


def dropout_factors(args: _Args, at: dict[str, Tensor], dtype: torch.dtype) -> Tensor | float:
    if args.seed is None or args.dropout_p == 0:
        return 1.0
    return dropout.factors(args.seed, args.dropout_p, args.q.shape[1], at).to(dtype)


def row_chunks(args: _Args) -> Iterator[slice]:
    """Yields a few rows at a time, so that memory does not grow as queries x keys."""
    batch, heads, q_len, _ = args.q.shape
    if per_row := batch * heads * args.k.shape[2]:
        rows = max(1, _SCORES_AT_ONCE // per_row)
        yield from (slice(first, min(first + rows, q_len)) for first in range(0, q_len, rows))


def attend_to_nothing(args: _Args, wanted: Wanted) -> list[Tensor]:
    """Returns the results of rows that see no key."""
    out, *others = map(allocate, forward_results(args.described(), wanted))
    for per_row in others:
        per_row[:] = -math.inf if args.sinks is None else args.sinks[:, None]
    return [out.zero_(), *others]


def attend_to_parts(parts: Iterable[Part], results: Sequence[Tensor]) -> None:
    """Writes the parts' rows of out, and of as many of lse and max_scores as there are."""
    with torch.autocast(results[0].device.type, enabled=False):
        for part in parts:
            args, (q, k, v) = part.args, operands(part.args)
            for rows in row_chunks(args):
                scores, at = masked_scores(part, q[:, :, rows], k, rows)
                probs, *others = softmax(scores, args.sinks)
                out = probs * dropout_factors(args, at, probs.dtype) @ v
                for result, found in zip(results, (out, *others), strict=False):
                    result[:, :, part.queries][:, :, rows] = found


def attend(args: _Args, wanted: Wanted) -> list[Tensor]:
    """Computes out, lse and max_scores, up to the one that is wanted."""
    results = attend_to_nothing(args, wanted)
    attend_to_parts(parts_of(args), results)
    return results
