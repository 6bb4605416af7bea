"""Sorts tokens by their experts for the grouped GEMMs, and sums the results back."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routes(NamedTuple):
    top_k: int
    ids: Tensor  # sorted
    order: Tensor
    offs: Tensor

    def spread(self, x: Tensor) -> Tensor:
        """Gathers a row for each token and choice, sorted by expert."""
        return x.index_select(0, self.order // self.top_k)

    def combine(self, results: Tensor, weights: Tensor) -> Tensor:
        rows = torch.arange(len(self.order), device=results.device)
        by_token = results.index_select(0, torch.empty_like(rows).scatter_(0, self.order, rows))
        by_token = by_token.view(*weights.shape, results.shape[1])
        return (weights.to(results.dtype).unsqueeze(1) @ by_token).squeeze(1)


def route(expert_ids: Tensor, experts: int) -> Routes:
    """Sorts the choices. An id that names no expert comes last, where the GEMMs give zeros."""
    ids, order = expert_ids.where(expert_ids >= 0, experts).flatten().sort(stable=True)
    each_expert = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    offs = torch.searchsorted(ids, each_expert, right=True, out_int32=True)
    return Routes(expert_ids.shape[1], ids, order, offs)
