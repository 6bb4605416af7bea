"""Attention on tensors that are sharded along the sequence.

Keys and values travel round the ranks, and their gradients with them. First each rank swaps the
second half of its shard with the rank at the other end, which gives all the same causal work.

A row's parts are weighed by their lse, which fp32 cannot do where that is huge. A call with such a
row gathers the keys, so that one kernel sees the whole row.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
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

    def any(self, flags: Tensor) -> bool:
        """Whether one is set on some rank. The host waits for the answer."""
        found = flags.any().int()
        dist.all_reduce(found, dist.ReduceOp.MAX, self.group)
        return bool(found)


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

    @property
    def own(self) -> range:
        return self.shard(self.ring.rank)

    def runs(self, rank: int) -> tuple[_Run, _Run]:
        opposite = self.shard(self.ring.ranks - 1 - rank)
        return _Run(self.shard(rank)[: self.half], 0), _Run(opposite[self.half :], self.half)

    def balanced(self, shard: Tensor) -> Tensor:
        padding = [0, 0] * (shard.ndim - 3) + [0, 2 * self.half - shard.shape[2]]
        return self.ring.swap_second_half(F.pad(shard, padding))

    def as_shard(self, balanced: Tensor) -> Tensor:
        return self.ring.swap_second_half(balanced)[:, :, : len(self.own)].contiguous()

    def gathered(self, shard: Tensor) -> Tensor:
        padded = F.pad(shard, [0, 0, 0, len(self.shard(0)) - shard.shape[2]]).contiguous()
        shards = [torch.empty_like(padded) for _ in range(self.ring.ranks)]
        dist.all_gather(shards, padded, self.ring.group)
        return torch.cat(shards, 2)[:, :, : self.length]

    def shard_of_sum(self, whole: Tensor) -> Tensor:
        dist.all_reduce(whole, group=self.ring.group)
        return whole[:, :, self.own.start : self.own.stop].contiguous()


class _Gradients(NamedTuple):
    q: Tensor
    kv: list[Tensor]
    tables: list[Tensor]

    @staticmethod
    def zeros(args: BackwardArgs[Tensor], keys: int) -> "_Gradients":
        zeros, tables = args.lse.new_zeros, args.captures or ()
        return _Gradients(
            q=zeros(args.q.shape),
            kv=[zeros((*each.shape[:2], keys, each.shape[3])) for each in (args.k, args.v)],
            tables=[zeros(tables[slot].shape) for slot in args.learned],
        )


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
        self.args = _with_lists_as_a_mask(args, q_len, kv_len)
        shift = kv_len - q_len if args.bottom_right else 0
        # The least and the largest kv - q that is visible.
        self.lower = -q_len if args.window_left == UNBOUNDED else shift - args.window_left
        self.upper = kv_len if args.keys_ahead == UNBOUNDED else shift + args.keys_ahead

    def _visible(self, queries: _Run, keys: _Run) -> Iterator[tuple[_Run, _Run]]:
        """Yields the pair if a key is visible, cut so that the first query sees the first key."""
        distance = keys.positions.start - queries.positions.start
        seeing = queries.without_first(max(distance - self.upper, 0))
        seen = keys.without_first(max(self.lower - distance, 0))
        if seeing.positions and seen.positions:
            yield seeing, seen

    def _pairs(self, step: int) -> Iterator[tuple[_Run, _Run]]:
        for queries in self.queries.runs(self.ring.rank):
            for keys in self.keys.runs((self.ring.rank - step) % self.ring.ranks):
                yield from self._visible(queries, keys)

    def _pairs_with_all_keys(self) -> Iterator[tuple[_Run, _Run]]:
        return self._visible(_Run(self.queries.own, 0), _Run(range(self.keys.length), 0))

    def _needs_all_keys(self, lse: Tensor) -> bool:
        if lse.is_cuda and torch.cuda.is_current_stream_capturing():
            return True  # the host cannot ask
        return self.ring.any(reference_backward.is_far(lse, self.args.q.dtype))

    def _call(self, args: _Args, queries: _Run, keys: _Run, kv: Sequence[Tensor]) -> _Args:
        first_query, first_key = queries.positions.start, keys.positions.start
        left, right = first_key - first_query - self.lower, self.upper + first_query - first_key
        own_bits = (first_query << 40 ^ first_key << 16) % 2**63  # so that parts drop differently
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
            seed=None if args.seed is None else args.seed ^ own_bits,
        )

    def _balanced_call(self) -> Any:
        by_query = {
            name: self.queries.balanced(tensor)
            for name in ("q", "out", "d_out", "lse", "d_lse")
            if (tensor := getattr(self.args, name, None)) is not None
        }
        return self.args.replace(**by_query)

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
        results = [out.to(args.q.dtype), lse, *[largest] * has_largest]
        results = [self.queries.as_shard(each) for each in results]
        # lse stays, so that the backward decides alike and repeats dropout's mask.
        if self._needs_all_keys(lse):
            kv = [self.keys.gathered(each) for each in (self.args.k, self.args.v)]
            for queries, keys in self._pairs_with_all_keys():
                call = self._call(self.args, queries, keys, kv).replace(sinks=args.sinks)
                queries.of(results[0]).copy_(op(call)[0])
        return results

    def _add_gradients(
        self, op: Op[Any], call: Any, queries: _Run, keys: _Run, sums: _Gradients
    ) -> None:
        results = {name: getattr(call, name) for name in ("out", "d_out", "lse", "d_lse")}
        own = {name: queries.of(t) for name, t in results.items() if t is not None}
        totals = queries.of(sums.q), *map(keys.of, sums.kv), *sums.tables
        for total, part in zip(totals, op(call.replace(**own)), strict=False):  # but the sinks'
            total.add_(part)

    def _backward_round_the_ring(self, op: Op[Any]) -> _Gradients:
        args = self._balanced_call()
        sums = _Gradients.zeros(args, keys=2 * self.keys.half)
        for step, kv in enumerate(self._visitors()):
            for queries, keys in self._pairs(step):
                self._add_gradients(op, self._call(args, queries, keys, kv), queries, keys, sums)
            sums.kv[:] = [torch_private.wait_tensor(self.ring.pass_on(each)) for each in sums.kv]
        d_kv = [self.keys.as_shard(each.to(args.q.dtype)) for each in sums.kv]
        return _Gradients(self.queries.as_shard(sums.q.to(args.q.dtype)), d_kv, sums.tables)

    def _backward_with_all_keys(self, op: Op[Any]) -> _Gradients:
        args: Any = self.args
        sums = _Gradients.zeros(args, keys=self.keys.length)
        kv = [self.keys.gathered(each) for each in (args.k, args.v)]
        for queries, keys in self._pairs_with_all_keys():
            call = self._call(args, queries, keys, kv).replace(sinks=args.sinks)
            self._add_gradients(op, call, queries, keys, sums)
        return sums._replace(kv=[self.keys.shard_of_sum(each) for each in sums.kv])

    def backward(self, op: Op[Any]) -> list[Tensor]:
        args = self.args
        assert isinstance(args, BackwardArgs)
        gathers = self._needs_all_keys(args.lse)
        sums = self._backward_with_all_keys(op) if gathers else self._backward_round_the_ring(op)
        gradients = [sums.q, *sums.kv, *sums.tables]
        if args.sinks is not None:
            deltas = reference_backward.row_deltas(args)
            gradients.append(reference_backward.sink_gradient(args.sinks, args.lse, deltas))
        return gradients
