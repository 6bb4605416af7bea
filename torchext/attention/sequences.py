"""Divides a packed call into dense ones, for the routes that run in plain PyTorch."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from torchext.attention.args import SCALE_NAMES, AttentionArgs


class Part(NamedTuple):
    """A dense call: the whole of one, or one sequence of a packed call."""

    args: AttentionArgs[Tensor]
    queries: slice = slice(None)  # its rows among the call's
    keys: slice = slice(None)
    first_batch: int = 0  # as its mods and its diagonals count
    first_query: int = 0
    key_positions: Tensor | None = None  # if they do not count from zero


def spans_of(offsets: Tensor, tokens: int) -> list[slice]:
    """As in the kernels, an offset is clamped to the tokens, and to the largest before it."""
    bounds = itertools.accumulate(offsets.clamp(0, tokens).tolist(), max)
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def parts_of(args: AttentionArgs[Tensor]) -> Iterator[Part]:
    """Reads a packed call's offsets on the host, and leaves out the sequences without queries."""
    if not args.is_packed:
        yield Part(args)
        return
    of_queries, of_keys = args.offsets()
    spans = zip(
        spans_of(of_queries, args.q.shape[2]), spans_of(of_keys, args.k.shape[2]), strict=True
    )
    dense = args.replace(cu_seqlens_q=None, cu_seqlens_k=None, bottom_right=False)
    for index, (queries, keys) in enumerate(spans):
        q, k, v = args.q[:, :, queries], args.k[:, :, keys], args.v[:, :, keys]
        scales = {
            name: scale[index]
            for name in SCALE_NAMES
            if (scale := getattr(args, name)) is not None and scale.ndim == 2
        }
        if q.shape[2] > 0:
            own = dense.replace(q=q, k=k, v=v, **scales)
            yield Part(own, queries, keys, first_batch=index, first_query=k.shape[2] - q.shape[2])
