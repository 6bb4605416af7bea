"""Runs a few queries over a padded cache as a paged call, whose pages are the batch's entries.

The dense kernel splits every sequence alike, so that long ones end last. The paged schedule evens
that out, for about ten microseconds.
"""

import torch
from torch import Tensor

from torchext.attention.args import UNBOUNDED, AttentionArgs
from torchext.attention.kernels.decode import Decode
from torchext.attention.kernels.forward import ForwardProblem
from torchext.attention.paged.args import PagedArgs
from torchext.attention.paged.op import PAGED_ATTN

LEAST_CACHE_BYTES = 2**29  # the host does not know how much of it is in use
_MOST_WAVES = 8  # more tiles even each other out


def _has_paged_form(problem: ForwardProblem) -> bool:
    """A paged call's queries end at its last key's position, and a dense one's start at zero."""
    args = problem.args
    if problem.lists or args.dropout_p > 0 or problem.wants_max_scores:
        return False
    has_diagonals = args.window_left != UNBOUNDED or args.keys_ahead != UNBOUNDED
    reads_position = any(mod and mod.reads("q") for mod in (args.score, args.mask))
    return not reads_position and (args.bottom_right or not has_diagonals)


def gains_from_a_schedule(problem: ForwardProblem) -> bool:
    if not problem.args.kv_lengths or Decode.limitation(problem) or not _has_paged_form(problem):
        return False
    tiles = problem.batch * problem.kv_heads
    cache_bytes = tiles * problem.kv_len * 2 * (problem.qk_dim + problem.v_dim)
    is_uneven = problem.batch > 1 and tiles < _MOST_WAVES * problem.gpu.sms
    return is_uneven and cache_bytes >= LEAST_CACHE_BYTES


def attend(args: AttentionArgs[Tensor]) -> list[Tensor]:
    """Returns out and lse, in the dense shapes."""
    batch, _, queries, _ = args.q.shape
    k, v = (each.expand(batch, -1, -1, -1).transpose(1, 2) for each in (args.k, args.v))
    assert args.kv_lengths is not None
    counting = torch.arange(batch + 1, dtype=torch.int32, device=args.q.device)
    mods = "score_program", "mask_program", "captures", "ints", "floats"
    shared = "scale", "causal", "window_left", "window_right", "sinks", *mods
    paged = PagedArgs(
        q=args.q.transpose(1, 2).flatten(0, 1),
        k=k,
        v=v,
        page_table=counting[:-1, None],
        kv_lengths=args.kv_lengths,
        cu_seqlens_q=counting * queries if queries > 1 else None,
        **{name: getattr(args, name) for name in shared},
    )
    return [each.unflatten(0, (batch, queries)).transpose(1, 2) for each in PAGED_ATTN.run(paged)]
