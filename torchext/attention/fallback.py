"""The slower routes of `flex_attention`, for calls that the kernels do not cover."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchext.attention import reference
from torchext.attention.args import AttentionArgs, output_dtype
from torchext.attention.checks import check_forward
from torchext.attention.traced import Given, Mod
from torchext.runtime.dynamo_marks import assume_constant_result
from torchext.runtime.tensor_meta import meta_of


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
    given: Given, score_mod: Mod | None = None, mask_mod: Mod | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes out, lse and max_scores in differentiable PyTorch, for any mod that `vmap` takes."""
    args = AttentionArgs(**given)
    at = reference.positions((*args.q.shape[:3], args.k.shape[2]), args.q.device)
    with torch.autocast(args.q.device.type, enabled=False):
        q, k, v = reference.operands(args)
        scores = q @ k.mT * args.softmax_scale
        if score_mod is not None:
            scores = _at_every_position(score_mod, at, scores).to(scores.dtype)
        mask = None if mask_mod is None else _at_every_position(mask_mod, at)
        scores = reference.apply_masks(scores, mask, args, at["q"], at["kv"])
        probs, lse, largest = reference.softmax(scores, args.sinks)
        out = probs * reference.dropout_factors(args, at, probs.dtype) @ v
        return out.to(output_dtype(args.q.dtype)), lse, largest


@assume_constant_result
def _warn(message: str) -> None:
    warnings.warn(f"torchext.flex_attention: {message}", stacklevel=4)


def to_reference(
    given: Given, score_mod: Mod | None, mask_mod: Mod | None, reason: str
) -> Sequence[Tensor]:
    tensors = {name: meta_of(each) for name, each in given.items() if isinstance(each, Tensor)}
    check_forward(AttentionArgs(**{**given, **tensors}))
    _warn(f"{reason}. Using the plain reference, which holds every score in memory.")
    return attend(given, score_mod, mask_mod)


def to_pytorch(call: Callable[[], Any], reason: str) -> Sequence[Tensor | None]:
    _warn(
        f"{reason}. Using PyTorch's flex_attention, which holds every score in memory unless it "
        "is compiled."
    )
    out, aux = call()
    return out, *aux
