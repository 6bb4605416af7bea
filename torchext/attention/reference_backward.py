"""The definition of `ext::flex_attn_backward`, and its CPU implementation."""

import math

import torch
from torch import Tensor

from torchext.attention import reference
from torchext.attention.call import Call, Results
from torchext.attention.mods import program
from torchext.attention.mods.derivative import differentiate
from torchext.attention.mods.evaluate import bounded_indices, evaluate_ops


def row_deltas(results: Results) -> Tensor:
    dtype = results.lse.dtype
    deltas = (results.d_out.to(dtype) * results.out.to(dtype)).sum(-1)
    return deltas if results.d_lse is None else deltas - results.d_lse


def sink_gradient(sinks: Tensor, lse: Tensor, deltas: Tensor) -> Tensor:
    weights = (sinks[:, None] - lse).exp().masked_fill(lse == -math.inf, 0)
    return -(weights * deltas).sum((0, 2)).to(sinks.dtype)


def _through_the_mod(
    call: Call, at: dict[str, Tensor], d_scores: Tensor, tables: dict[int, Tensor]
) -> Tensor:
    """The gradient of the scaled products. Adds to those of the learned tables."""
    score_program = program.parse(call.score_program, "score")
    if score_program is None:
        return d_scores

    def times(slope: Tensor) -> Tensor:
        return torch.where(d_scores == 0, 0, d_scores * slope).to(d_scores.dtype)

    derivative = differentiate(score_program, tuple(tables))
    arguments = (call.captures or (), call.ints or (), call.floats or ())
    values = evaluate_ops(derivative.ops, derivative.results, at, *arguments)
    for load, slope in derivative.look_ups:
        op, terms = derivative.ops[load], times(values[slope])
        indices = bounded_indices(tables[op.slot], [values[index] for index in op.operands])
        flat = sum(i * stride for i, stride in zip(indices, tables[op.slot].stride(), strict=True))
        flat = torch.as_tensor(flat, device=terms.device).expand_as(terms)
        tables[op.slot].view(-1).index_add_(0, flat.flatten(), terms.flatten())
    return times(values[derivative.slope])


def differentiate_into(call: Call, results: Results, gradients: list[Tensor]) -> None:
    """Fills the gradients of q, k and v, of the learned captures, and of any sinks."""
    dtype, (batch, heads, _, _) = results.lse.dtype, call.q.shape
    deltas, d_out = row_deltas(results), results.d_out.to(dtype)
    k, v = reference.operands(call)[1:]
    d_k, d_v = (t.new_zeros(batch, *t.shape[1:]) for t in (k, v))
    tables = {
        slot: d_k.new_zeros(gradient.shape)
        for slot, gradient in zip(results.learned, gradients[3:], strict=False)
    }
    gradients[0].zero_()
    with torch.autocast(d_out.device.type, enabled=False):
        for rows in reference.row_chunks(call):
            q = call.q[:, :, rows].to(dtype)
            scores, at = reference.masked_scores(call, q, k, rows)
            hidden = scores == -math.inf
            weights = reference.softmax(scores, call.sinks)[0]
            kept = reference.dropout_factors(call, at, dtype)
            d_weights = d_out[:, :, rows] @ v.mT * kept
            d_scores = (weights * (d_weights - deltas[:, :, rows, None])).masked_fill(hidden, 0)
            d_products = _through_the_mod(call, at, d_scores, tables) * reference.scale_of(call)
            gradients[0][:, :, rows] = d_products @ k
            d_k += d_products.mT @ q
            d_v += (weights * kept).mT @ d_out[:, :, rows]
    for gradient, by_head in zip(gradients[1:3], (d_k, d_v), strict=True):
        shared = by_head.unflatten(1, (gradient.shape[1], heads // max(gradient.shape[1], 1))).sum(
            2
        )
        gradient.copy_(shared.sum_to_size(gradient.shape))
    for gradient, table in zip(gradients[3:], tables.values(), strict=False):
        gradient.copy_(table)
    if call.sinks is not None:
        gradients[-1].copy_(sink_gradient(call.sinks, results.lse, deltas))
