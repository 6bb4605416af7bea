"""Attention's slower routes, for calls that the kernels do not cover."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchext.attention import calls, reference
from torchext.attention.args import SCALE_NAMES, AttentionArgs, Wanted, output_dtype
from torchext.attention.checks import check_forward
from torchext.attention.sequences import Part, parts_of
from torchext.attention.traced import Given, Mod
from torchext.runtime.dynamo_marks import assume_constant_result, never_traced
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


def _attend_to_part(
    part: Part, score_mod: Mod | None, mask_mod: Mod | None
) -> tuple[Tensor, Tensor, Tensor]:
    args, at = part.args, reference.positions_in(part)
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


@never_traced
def _attend_to_each_sequence(
    args: AttentionArgs[Tensor], score_mod: Mod | None, mask_mod: Mod | None
) -> Sequence[Tensor]:
    if torch.compiler.is_compiling():
        raise NotImplementedError(
            "torchext.varlen_attention cannot be compiled for a call that the kernels do not "
            "cover, since its slower route reads the offsets on the host; call it eagerly for "
            "a warning with the reason"
        )
    parts = list(parts_of(args))
    first, end = (parts[0].queries.start, parts[-1].queries.stop) if parts else (0, 0)
    dense = args.replace(cu_seqlens_q=None, cu_seqlens_k=None, **dict.fromkeys(SCALE_NAMES))
    before, after = (
        Part(dense.replace(q=torch.zeros_like(q), k=args.k[:, :, :0], v=args.v[:, :, :0]))
        for q in (args.q[:, :, :first], args.q[:, :, end:])
    )
    results = [
        _attend_to_part(part, *((score_mod, mask_mod) if part.args.has_scores else (None, None)))
        for part in (before, *parts, after)
    ]
    by_token = ([t.transpose(1, 2) for t in pieces] for pieces in zip(*results, strict=True))
    return [torch.cat(pieces, 1).transpose(1, 2) for pieces in by_token]


def attend(
    given: Given, score_mod: Mod | None = None, mask_mod: Mod | None = None
) -> Sequence[Tensor]:
    """Computes out, lse and max_scores in differentiable PyTorch, for any mod that `vmap` takes."""
    args = AttentionArgs(**given)
    if args.is_packed:
        return _attend_to_each_sequence(args, score_mod, mask_mod)
    return _attend_to_part(Part(args), score_mod, mask_mod)


@assume_constant_result
def _warn(message: str, function: str = "flex_attention", depth: int = 0) -> None:
    warnings.warn(f"torchext.{function}: {message}", stacklevel=4 + depth)


def to_reference(
    given: Given, score_mod: Mod | None, mask_mod: Mod | None, reason: str, depth: int = 0
) -> Sequence[Tensor]:
    """`depth` counts the calls between the public function and this one, for the warning."""
    tensors = {name: meta_of(each) for name, each in given.items() if isinstance(each, Tensor)}
    check_forward(AttentionArgs(**{**given, **tensors}))
    _warn(
        f"{reason}. Using the plain reference, which holds every score in memory.",
        function="varlen_attention" if "cu_seqlens_q" in given else "flex_attention",
        depth=depth,
    )
    return attend(given, score_mod, mask_mod)


def on_kernels_or_reference(
    given: Given, score_mod: Mod | None, mask_mod: Mod | None, wanted: Wanted
) -> Sequence[Tensor]:
    results = calls.try_kernels(given, score_mod, mask_mod, wanted)
    if isinstance(results, str):
        return to_reference(given, score_mod, mask_mod, reason=results, depth=1)
    return results


def to_pytorch(call: Callable[[], Any], reason: str) -> Sequence[Tensor | None]:
    _warn(
        f"{reason}. Using PyTorch's flex_attention, which holds every score in memory unless it "
        "is compiled."
    )
    out, aux = call()
    return out, *aux
