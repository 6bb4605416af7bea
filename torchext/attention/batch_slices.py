"""Runs the backward on a few entries of a batch at a time, where each keeps its own dK and dV.

The entries of a batch that shares its keys do so in deterministic mode, as do those that share only
one of k and v. The memory for that would otherwise grow with the batch.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchext.attention import dropout
from torchext.attention.args import BackwardArgs
from torchext.attention.mods import compose
from torchext.runtime.args import signature_of

SLICE_BYTES = 2**27  # of dK and dV, which are then enough to fill the GPU

Differentiate = Callable[[BackwardArgs[Tensor]], Sequence[Tensor]]


def _slice(args: BackwardArgs[Tensor], first: int, count: int) -> BackwardArgs[Tensor]:
    changes = {}
    for name, declared in signature_of(BackwardArgs).tensor_args.items():
        tensor = getattr(args, name)
        has_batch = declared.dims.startswith("b") and getattr(tensor, "ndim", 0) == len(
            declared.dims
        )
        if has_batch and len(tensor) > 1:
            changes[name] = tensor[first : first + count]
    if args.seed is not None:
        changes["seed"] = dropout.seed_of_later_heads(args.seed, first * args.q.shape[1])
    return compose.shifted(args.replace(**changes), {"batch": first})


def differentiate(args: BackwardArgs[Tensor], run: Differentiate) -> Sequence[Tensor]:
    """As `run`, which gives dQ, dK, dV, the captures' gradients and any deltas.

    What the entries share is summed in fp32, in their order.
    """
    batch = len(args.q)
    count = max(SLICE_BYTES // (args.k[0].nbytes + args.v[0].nbytes), 1)
    if count >= batch:
        return run(args)
    inputs = args.differentiated()
    is_own = [
        name == "sinks" or (name in ("q", "k", "v") and len(t) == batch)
        for name, t in inputs.items()
    ]
    totals: list[Tensor] = []
    for first in range(0, batch, count):
        parts = run(_slice(args, first, count))
        totals = totals or [
            part.new_empty(batch, *part.shape[1:])
            if own
            else torch.zeros_like(t, dtype=torch.float32)
            for part, own, t in zip(parts, is_own, inputs.values(), strict=True)
        ]
        for total, part, own in zip(totals, parts, is_own, strict=True):
            if own:
                total[first : first + count] = part
            else:
                total += part if part.shape == total.shape else part.sum(0, dtype=torch.float32)
    return totals
