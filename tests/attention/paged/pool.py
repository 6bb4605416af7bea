"""A packed batch whose keys are scattered over a pool that is otherwise full of NaN."""

import math

import torch

from tests.attention.packing import Packed

FP8 = torch.float8_e4m3fn


class Paged(Packed):
    """`tensors` keeps the packed operands, with an FP8 cache's values as they are stored."""

    def __init__(
        self, device, q_lengths, kv_lengths, *, page_size=16, fp8=False, mla=False, **sizes
    ):
        super().__init__(device, q_lengths, kv_lengths, **sizes)
        q, k, v = (each.detach() for each in self.tensors)
        if fp8:
            k, v = (each.to(FP8).to(q.dtype) for each in (k, v))
        self.tensors = [q, k, k[..., : v.shape[2]] if mla else v]
        counts = [-(-length // page_size) for length in kv_lengths]
        pages = torch.randperm(sum(counts) + 3)
        # Unused entries name stale pages, or none of the pool's.
        unused = torch.tensor([pages[-1], -1, len(pages), 2**31 - 1, -(2**31)])
        table = unused[torch.randint(len(unused), (len(counts), max(counts) + 2))]
        for row, own in zip(table, pages[:-3].split(counts), strict=True):
            row[: len(own)] = own
        self.table = table.to(device, torch.int32)
        self.lengths = torch.tensor(kv_lengths, dtype=torch.int32, device=device)
        is_used = self.kv_sequence >= 0
        positions = self.kv_position[is_used]
        self.pages = self.table[self.kv_sequence[is_used], positions // page_size].long()
        self.rows = positions % page_size
        self.caches = []
        for tokens in self.tensors[1:]:
            cache = tokens.new_full((len(pages), page_size, *tokens.shape[1:]), math.nan)
            cache[self.pages, self.rows] = tokens[is_used]
            self.caches.append(cache.to(FP8) if fp8 else cache)
        if mla:
            self.caches[1] = self.caches[0][..., : v.shape[2]]
        self.decodes = set(q_lengths) == {1} and len(q) == len(q_lengths)

    def __iter__(self):
        """Yields the leading arguments of `paged_attention`."""
        offsets = None if self.decodes else self.offsets[0]
        return iter([self.tensors[0], *self.caches, self.table, self.lengths, offsets])

    def poison(self, is_hidden):
        """Puts NaN in the slots of those keys."""
        is_hidden = is_hidden[self.kv_sequence >= 0]
        for cache in self.caches:
            cache.view(torch.uint8)[self.pages[is_hidden], self.rows[is_hidden]] = 255
