"""`flex_attention` by its definition, for what neither the kernels nor PyTorch's version take.

It holds every score in memory, is differentiable, and accepts any mod that `vmap` does.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchext.attention import reference
from torchext.attention.outputs import output_dtype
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


def attend(request: Request) -> tuple[Tensor, Tensor, Tensor]:
    """The output, lse and largest score of each row."""
    call = request.without_mods()
    at = reference.positions(call, 0, call.q.shape[2])
    with torch.autocast(call.q.device.type, enabled=False):
        q, k, v = reference.operands(call)
        scores = q @ k.mT * reference.scale_of(call)
        if request.score_mod is not None:
            scores = _at_every_position(request.score_mod, at, scores).to(scores.dtype)
        mask = None if request.mask_mod is None else _at_every_position(request.mask_mod, at)
        scores = reference.hide(scores, mask, call, at["q"], at["kv"])
        weights, lse, largest = reference.softmax(scores, call.sinks)
        out = weights * reference.dropout_factors(call, at, weights.dtype) @ v
        return out.to(output_dtype(call.q.dtype)), lse, largest
