"""`flex_attention` by its definition, for what neither the kernels nor PyTorch's version take.

It holds every score in memory, is differentiable, and accepts any mod that `vmap` does.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchext.attention import reference
from torchext.attention.request import Mod, Request


class _GatherInsteadOfSelect(TorchFunctionMode):
    """`table[index]` reads a scalar index's value, which it does not have under `vmap`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not Tensor.__getitem__:
            return function(*args, **(kwargs or {}))
        tensor, key = args
        keys = key if isinstance(key, tuple) else (key,)
        if not any(isinstance(k, Tensor) for k in keys):
            return function(tensor, key)
        indices = [None if isinstance(k, slice) and k == slice(None) else k for k in keys]
        indices = [
            tensor.new_full((), k, dtype=torch.long) if isinstance(k, int) else k for k in indices
        ]
        return torch.ops.aten.index(tensor, indices)


def _at_every_position(mod: Mod, at: dict[str, Tensor], *scores: Tensor) -> Tensor:
    for dim in (3, 2, 1, 0):
        in_dims = [0] * len(scores) + [0 if i == dim else None for i in range(4)]
        mod = torch.vmap(mod, in_dims=tuple(in_dims))
    with _GatherInsteadOfSelect():
        return mod(*scores, *[index.flatten() for index in at.values()])


def attend(
    request: Request, dropout_p: float, sinks: Tensor | None, kv_lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, lse and largest score of each row."""
    q, k, v = request.q, request.k, request.v
    call = request.without_mods()
    at = reference.positions(call, 0, q.shape[2])
    if kv_lengths is not None:
        valid = (at["kv"] < kv_lengths.view(-1, 1))[:, None, :, None]
        k, v = torch.where(valid, k, 0), torch.where(valid, v, 0)
    with torch.autocast(q.device.type, enabled=False):
        scores = reference.scaled_products(q, k, request.scale)
        if request.score_mod is not None:
            scores = _at_every_position(request.score_mod, at, scores).to(scores.dtype)
        mask = None if request.mask_mod is None else _at_every_position(request.mask_mod, at)
        scores = reference.hide(scores, mask, call, at["q"], at["kv"])
        if kv_lengths is not None:
            scores = scores.masked_fill(~valid.mT, -math.inf)
        # A sink is one more score, which has no value.
        sink = scores.new_full((), -math.inf) if sinks is None else sinks.view(-1, 1, 1)
        scores = torch.cat([scores, sink.to(scores.dtype).expand(*scores.shape[:3], 1)], -1)
        weights, lse = reference.softmax(scores)
        weights = torch.nn.functional.dropout(weights[..., :-1], dropout_p)
        return reference.weighted_values(weights, v), lse, scores.detach().amax(-1)
