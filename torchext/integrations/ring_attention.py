"""Attention on tensors that are sharded along the sequence.

Keys and values travel round the ranks, and their gradients with them. First each rank swaps the
second half of its shard with the rank at the other end, which gives all the same causal work.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext.attention import reference, reference_backward
from torchext.attention.args import FP8, LIST_NAMES, UNBOUNDED, AttentionArgs, BackwardArgs
from torchext.attention.merge import merge_attention
from torchext.attention.mods import compose, program
from torchext.runtime import torch_private
from torchext.runtime.op import Op
from torchext.runtime.sizes import ceil_div

_Args = AttentionArgs[Tensor]


def can_run(args: _Args) -> bool:
    """Takes the whole call."""
    diagonal_is_on_device = args.bottom_right and args.kv_lengths is not None
    return args.has_scores and not (args.is_packed or diagonal_is_on_device or args.q.dtype == FP8)


class Ring(NamedTuple):
    group: Any
    ranks: int
    rank: int

    def _send(self, tensor: Tensor, targets: list[int]) -> Tensor:
        """Does not wait, so the transfer overlaps the work until its first use."""
        flat = tensor.contiguous().view(-1)
        return torch_private.permute_tensor(flat, targets, self.group).view(tensor.shape)

    def pass_on(self, tensor: Tensor) -> Tensor:
        return self._send(tensor, [(rank + 1) % self.ranks for rank in range(self.ranks)])

    def swap_second_half(self, tensor: Tensor) -> Tensor:
        first, second = tensor.chunk(2, 2)
        return torch.cat([first, self._send(second, [*reversed(range(self.ranks))])], 2)


class _Run(NamedTuple):
    positions: range
    first_row: int  # in the tensor that holds it

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(2, self.first_row, len(self.positions))

    def without_first(self, count: int) -> "_Run":
        return _Run(self.positions[count:], self.first_row + count)


class _Layout(NamedTuple):
    """Of the queries or of the keys. Every rank holds two halves, padded to one size."""

    ring: Ring
    length: int

    @property
    def half(self) -> int:
        return ceil_div(self.length, 2 * self.ring.ranks)

    def shard(self, rank: int) -> range:
        size = ceil_div(self.length, self.ring.ranks)
        return range(self.length)[rank * size : (rank + 1) * size]

    def runs(self, rank: int) -> tuple[_Run, _Run]:
        opposite = self.shard(self.ring.ranks - 1 - rank)
        return _Run(self.shard(rank)[: self.half], 0), _Run(opposite[self.half :], self.half)

    def balanced(self, shard: Tensor) -> Tensor:
        padding = [0, 0] * (shard.ndim - 3) + [0, 2 * self.half - shard.shape[2]]
        return self.ring.swap_second_half(F.pad(shard, padding))

    def as_shard(self, balanced: Tensor) -> Tensor:
        rows = len(self.shard(self.ring.rank))
        return self.ring.swap_second_half(balanced)[:, :, :rows].contiguous()


def _with_lists_as_a_mask(args: _Args, q_len: int, kv_len: int) -> _Args:
    """A table of blocks can be read at any offset, which lists cannot."""
    if not (lists := args.block_lists()):
        return args
    rows, blocks = ceil_div(q_len, args.q_block), ceil_div(kv_len, args.kv_block)
    partial, *full = (
        reference.listed_blocks(counts[:, :, :rows], indices[:, :, :rows], blocks).to(torch.uint8)
        for counts, indices in lists
    )
    table = torch.maximum(partial, 2 * full[0]) if full else partial
    captures, ints = [*(args.captures or ())], [*(args.ints or ())]
    return args.replace(
        mask_program=program.text_of(compose.within_blocks(args.mask, len(captures), len(ints))),
        captures=[*captures, table.expand(*args.q.shape[:2], -1, -1)],
        ints=[*ints, args.q_block, args.kv_block],
        **dict.fromkeys(LIST_NAMES),
    )


class RingAttention:
    """Takes a rank's shards, and gives its share of each result."""

    def __init__(self, ring: Ring, q_len: int, kv_len: int, args: _Args) -> None:
        self.ring, self.queries, self.keys = ring, _Layout(ring, q_len), _Layout(ring, kv_len)
        self.args = args
        shift = kv_len - q_len if args.bottom_right else 0
        # The least and the largest kv - q that is visible.
        self.lower = -q_len if args.window_left == UNBOUNDED else shift - args.window_left
        self.upper = kv_len if args.keys_ahead == UNBOUNDED else shift + args.keys_ahead

    def _pairs(self, step: int) -> Iterator[tuple[_Run, _Run]]:
        """Yields those that have a visible key, cut so that the first query sees the first key."""
        for queries in self.queries.runs(self.ring.rank):
            for keys in self.keys.runs((self.ring.rank - step) % self.ring.ranks):
                distance = keys.positions.start - queries.positions.start
                seeing = queries.without_first(max(distance - self.upper, 0))
                seen = keys.without_first(max(self.lower - distance, 0))
                if seeing.positions and seen.positions:
                    yield seeing, seen

    def _call(self, args: _Args, queries: _Run, keys: _Run, kv: Sequence[Tensor]) -> _Args:
        first_query, first_key = queries.positions.start, keys.positions.start
        left, right = first_key - first_query - self.lower, self.upper + first_query - first_key
        return compose.shifted(args, {"q": first_query, "kv": first_key}).replace(
            q=queries.of(args.q),
            k=keys.of(kv[0]),
            v=keys.of(kv[1]),
            causal=False,
            bottom_right=False,
            window_left=left if left < len(queries.positions) - 1 else UNBOUNDED,
            window_right=right if right < len(keys.positions) - 1 else UNBOUNDED,
            sinks=None,
            kv_lengths=None if args.kv_lengths is None else args.kv_lengths - first_key,
            seed=None
            if args.seed is None
            else args.seed ^ (first_query << 40 ^ first_key << 16) % 2**63,
        )

    def _balanced_call(self) -> Any:
        args = _with_lists_as_a_mask(self.args, self.queries.length, self.keys.length)
        by_query = {
            name: self.queries.balanced(tensor)
            for name in ("q", "out", "d_out", "lse", "d_lse")
            if (tensor := getattr(args, name, None)) is not None
        }
        return args.replace(**by_query)

    def _visitors(self) -> Iterator[list[Tensor]]:
        kv = [self.keys.balanced(each) for each in (self.args.k, self.args.v)]
        for _ in range(self.ring.ranks - 1):
            following = [self.ring.pass_on(each) for each in kv]
            yield kv
            kv = [torch_private.wait_tensor(each) for each in following]
        yield kv

    def forward(self, op: Op[Any]) -> list[Tensor]:
        args = self._balanced_call()
        dtype = torch.promote_types(args.q.dtype, torch.float32)
        out = args.q.new_zeros((*args.q.shape[:3], args.v.shape[3]), dtype=dtype)
        lse = out.new_full(out.shape[:3], -math.inf)
        if args.sinks is not None:  # one more part, whose value is zero
            lse[:] = args.sinks[:, None]
        largest, has_largest = lse.clone(), op.name == "flex_attn_with_max"
        for step, kv in enumerate(self._visitors()):
            for queries, keys in self._pairs(step):
                part, part_lse, *part_largest = op(self._call(args, queries, keys, kv))
                so_far = queries.of(out), queries.of(lse)
                merged = merge_attention([so_far[0], part.to(dtype)], [so_far[1], part_lse])
                for target, value in zip(so_far, merged, strict=True):
                    target.copy_(value)
                if has_largest:
                    queries.of(largest).clamp_(min=part_largest[0])
        torch_private.assert_async(
            ~reference_backward.is_far(lse, args.q.dtype).any(),
            "ext::flex_attn: a row's scores are too large in magnitude to be merged over a sharded "
            "sequence. Hide keys with a mask_mod or with -inf, and not with finfo.min",
        )
        results = [out.to(args.q.dtype), lse, *[largest] * has_largest]
        return [self.queries.as_shard(each) for each in results]

    def backward(self, op: Op[Any]) -> list[Tensor]:
        args: BackwardArgs[Tensor] = self._balanced_call()
        given, dtype = self.args, args.lse.dtype
        d_q = torch.zeros_like(args.q, dtype=dtype)
        d_kv = [
            each.new_zeros((*each.shape[:2], 2 * self.keys.half, each.shape[3]), dtype=dtype)
            for each in (given.k, given.v)
        ]
        tables = [(given.captures or ())[slot] for slot in args.learned]
        d_tables = [torch.zeros_like(each, dtype=dtype) for each in tables]
        for step, kv in enumerate(self._visitors()):
            for queries, keys in self._pairs(step):
                results = {name: getattr(args, name) for name in ("out", "d_out", "lse", "d_lse")}
                own = {name: queries.of(t) for name, t in results.items() if t is not None}
                parts = op(self._call(args, queries, keys, kv).replace(**own))
                sums = queries.of(d_q), *map(keys.of, d_kv), *d_tables
                for total, part in zip(sums, parts, strict=True):
                    total.add_(part)
            d_kv = [torch_private.wait_tensor(self.ring.pass_on(each)) for each in d_kv]
        gradients = [self.queries.as_shard(d_q.to(given.q.dtype))]
        gradients += [self.keys.as_shard(each.to(given.q.dtype)) for each in d_kv]
        gradients += [d.to(table.dtype) for d, table in zip(d_tables, tables, strict=True)]
        if given.sinks is not None:
            assert isinstance(given, BackwardArgs)
            deltas = reference_backward.row_deltas(given)
            gradients.append(reference_backward.sink_gradient(given.sinks, given.lse, deltas))
        return gradients
