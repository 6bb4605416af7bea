"""The reference of `ext::flex_attn_backward`, and its CPU implementation."""

import math

import torch
from torch import Tensor

from torchext.attention import reference
from torchext.attention.args import BackwardArgs, backward_results
from torchext.attention.mods import derivative as derivatives
from torchext.attention.mods.evaluate import bounded_indices, evaluate_ops
from torchext.attention.sequences import Part, parts_of
from torchext.runtime.tensor_meta import allocate

_Args = BackwardArgs[Tensor]


def is_far(lse: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether it is too large to hold the logarithm of its row's sum, for results of that type."""
    largest = 1024 if dtype == torch.float16 else 8192  # kLargestOffset in row_statistics.cuh
    return lse.isfinite() & (lse.abs() > largest * math.log(2))


def row_deltas(args: _Args) -> Tensor:
    dtype = args.lse.dtype
    deltas = (args.d_out.to(dtype) * args.out.to(dtype)).sum(-1)
    return deltas if args.d_lse is None else deltas - args.d_lse


def sink_gradient(sinks: Tensor, lse: Tensor, deltas: Tensor) -> Tensor:
    probs = (sinks[:, None] - lse).exp().masked_fill(lse == -math.inf, 0)
    return -(probs * deltas).sum((0, 2)).to(sinks.dtype)


def _through_the_mod(
    args: _Args, at: dict[str, Tensor], d_scores: Tensor, tables: dict[int, Tensor]
) -> Tensor:
    """Returns the scaled logits' gradient, and adds to those of the learned tables."""
    score_program = args.score
    if score_program is None:
        return d_scores

    def times(partial: Tensor) -> Tensor:
        return torch.where(d_scores == 0, 0, d_scores * partial).to(d_scores.dtype)

    derivative = derivatives.differentiate(score_program, tuple(tables))
    arguments = (args.captures or (), args.ints or (), args.floats or ())
    values = evaluate_ops(derivative.ops, derivative.results, at, *arguments)
    for load, partial in derivative.gathers:
        op, terms = derivative.ops[load], times(values[partial])
        indices = bounded_indices(tables[op.slot], [values[index] for index in op.operands])
        flat = sum(i * stride for i, stride in zip(indices, tables[op.slot].stride(), strict=True))
        flat = torch.as_tensor(flat, device=terms.device).expand_as(terms)
        tables[op.slot].view(-1).index_add_(0, flat.flatten(), terms.flatten())
    return times(values[derivative.partial])


def _add_gradients(
    args: _Args, part: Part, deltas: Tensor, sums: list[Tensor], tables: dict[int, Tensor]
) -> None:
    """`sums` has the call's dQ, and its dK and dV for each query head."""
    d_q, d_k, d_v = sums[0][:, :, part.queries], *(t[:, :, part.keys] for t in sums[1:])
    deltas, d_out = deltas[:, :, part.queries], args.d_out[:, :, part.queries].to(deltas.dtype)
    q, k, v = reference.operands(part.args)
    for rows in reference.row_chunks(part.args):
        scores, at = reference.masked_scores(part, q[:, :, rows], k, rows)
        masked_out = scores == -math.inf
        probs, own_lse, _ = reference.softmax(scores, args.sinks)
        # As in the kernels, lse may also count keys that the call lacks.
        lse = args.lse[:, :, part.queries][:, :, rows]
        follows_lse = own_lse.isfinite() & ~is_far(lse, args.q.dtype)
        probs = probs * (own_lse - lse).exp().where(follows_lse, 1)[..., None]
        kept = reference.dropout_factors(args, at, deltas.dtype)
        d_probs = d_out[:, :, rows] @ v.mT * kept
        d_scores = (probs * (d_probs - deltas[:, :, rows, None])).masked_fill(masked_out, 0)
        d_logits = _through_the_mod(args, at, d_scores, tables) * args.softmax_scale
        d_q[:, :, rows] = d_logits @ k
        d_k += d_logits.mT @ q[:, :, rows]
        d_v += (probs * kept).mT @ d_out[:, :, rows]


def differentiate(args: _Args) -> list[Tensor]:
    """Computes the gradients of `args.differentiated()`."""
    gradients = [allocate(each) for each in backward_results(args.described())]
    batch, heads, _, _ = args.q.shape
    deltas = row_deltas(args)
    d_k, d_v = (deltas.new_zeros(batch, heads, *t.shape[2:]) for t in (args.k, args.v))
    tables = {
        slot: deltas.new_zeros(gradient.shape)
        for slot, gradient in zip(args.learned, gradients[3:], strict=False)
    }
    gradients[0].zero_()
    with torch.autocast(deltas.device.type, enabled=False):
        for part in parts_of(args):
            _add_gradients(args, part, deltas, [gradients[0], d_k, d_v], tables)
    for gradient, by_head in zip(gradients[1:3], (d_k, d_v), strict=True):
        kv_heads = gradient.shape[1]
        shared = by_head.unflatten(1, (kv_heads, heads // max(kv_heads, 1))).sum(2)
        gradient.copy_(shared.sum_to_size(gradient.shape))
    for gradient, table in zip(gradients[3:], tables.values(), strict=False):
        gradient.copy_(table)
    if args.sinks is not None:
        gradients[-1].copy_(sink_gradient(args.sinks, args.lse, deltas))
    return gradients
