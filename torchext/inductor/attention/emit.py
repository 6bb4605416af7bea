"""Puts `ext::flex_attn` in the place of a node."""

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torchext.attention import dropout, limits, op
from torchext.attention.args import AttentionArgs, Wanted
from torchext.attention.checks import check_forward
from torchext.attention.mods.derivative import learnable_slots
from torchext.attention.mods.recorder import UnsupportedModError
from torchext.attention.traced import Given, Mod, with_mods
from torchext.inductor.attention import masks, views
from torchext.inductor.attention.programs import GraphArguments, as_mod
from torchext.inductor.decisions import Declined, Swap, declining_what_ops_refuse
from torchext.inductor.dynamo_graph import (
    argument,
    example,
    fixed,
    fixed_float,
    hint,
    hinted,
    is_same,
    name_of,
    source_of,
)
from torchext.inductor.rewrite import Rewrite
from torchext.runtime.device import Gpu


def require_kernel(gpu: Gpu | None, dtype: torch.dtype, qk_dim: Any, v_dim: Any) -> None:
    if dtype.itemsize == 1:
        raise Declined(f"its result is {dtype}, and ours would be torch.bfloat16")
    if gpu and (reason := limits.limitation(gpu, dtype, qk_dim, v_dim)):
        raise Declined(reason, "use bf16, fp16 or autocast" if dtype.itemsize > 2 else "")


def qkv_nodes(node: fx.Node) -> list[fx.Node]:
    return [argument(node, at, name) for at, name in enumerate(("query", "key", "value"))]


@contextlib.contextmanager
def _declining_unsupported_mods() -> Iterator[None]:
    try:
        yield
    except UnsupportedModError as error:
        raise Declined(str(error), "keep to the operations in docs/mods.md") from None


def _compile_ahead(args: AttentionArgs[Tensor], trains: bool) -> None:
    """Starts NVRTC, which then works while Inductor does."""
    example_args = args.map_tensors(hinted).replace(
        q_block=hint(args.q_block),
        kv_block=hint(args.kv_block),
        ints=args.ints and list(map(hint, args.ints)),
    )
    slots = learnable_slots(args.score_program)
    learned = [i for i, t in enumerate(args.captures or ()) if t.requires_grad and i in slots]
    with declining_what_ops_refuse():
        op.compile_ahead(example_args, learned if trains else None)


def attend(
    rewrite: Rewrite,
    given: Given,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    wanted: Wanted = "lse",
) -> tuple[Tensor, Any, Swap]:
    """Adds the op to the graph. Returns out, all its results, and the swap."""
    dtype = rewrite.result.dtype  # differs under autocast, which custom ops do not follow
    cast = {n: rewrite.method("to", given[n], dtype) for n in "qkv" if given[n].dtype != dtype}
    with _declining_unsupported_mods():
        args = with_mods({**given, **cast}, score_mod, mask_mod, read=GraphArguments(rewrite))
    with declining_what_ops_refuse():
        check_forward(args.described())
    learns = rewrite.result.requires_grad and any(t.requires_grad for t in args.captures or ())
    if learns and torch.are_deterministic_algorithms_enabled():
        raise Declined(
            "the kernels' gradient of a bias or a captured tensor is not deterministic",
            "freeze that tensor, or turn deterministic algorithms off",
        )
    _compile_ahead(args, rewrite.result.requires_grad)
    overload = op.op_for(args, wanted).overload
    results = rewrite.call(overload, *args)
    swap = Swap(overload, tuple(args), trains=rewrite.result.requires_grad)
    return rewrite.call(operator.getitem, results, 0), results, swap


def split_scores(rewrite: Rewrite, tensors: Sequence[Tensor], scores: masks.Scores) -> masks.Masked:
    q, k, _ = tensors
    with _declining_unsupported_mods():
        return masks.masked(rewrite, scores, (*q.shape[:3], k.shape[2]))


def attend_to_scores(
    rewrite: Rewrite,
    tensors: Sequence[Tensor],
    scale: float | None,
    found: masks.Masked,
    dropout_p: float,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Swap]:
    q, k, v = tensors
    seed = rewrite.call(dropout.new_seed, q.device) if dropout_p else None
    given = {"q": q, "k": k, "v": v, "scale": scale, "sinks": sinks, **found.blocks}
    given |= {"causal": found.causal, "bottom_right": found.bottom_right}
    given |= {"dropout_p": dropout_p, "seed": seed}
    score_mod, mask_mod = as_mod(rewrite, found.score), as_mod(rewrite, found.mask)
    out, results, swap = attend(rewrite, given, score_mod, mask_mod)
    if found.needs_nan:
        lse = rewrite.method("unsqueeze", rewrite.call(operator.getitem, results, 1), 3)
        out = rewrite.method("masked_fill", out, rewrite.method("isneginf", lse), math.nan)
    return out, swap


def sdpa_options(rewrite: Rewrite) -> dict[str, Any]:
    """Returns the op's arguments for the scale, causality and dropout of an SDPA node."""
    node = rewrite.node
    dropout_p = float(fixed(argument(node, 4, "dropout_p", default=0.0)))
    return {
        "scale": fixed_float(argument(node, 6, "scale")),
        "causal": bool(fixed(argument(node, 5, "is_causal", default=False))),
        "dropout_p": dropout_p,
        "seed": rewrite.call(dropout.new_seed, rewrite.result.device) if dropout_p else None,
    }


def _has_layout_of(tensor: Tensor, original: Tensor) -> bool:
    return all(
        is_same(tensor.stride(dim), original.stride(dim)) or is_same(size, 1)
        for dim, size in enumerate(tensor.shape)
    )


def _goes_unnoticed(rewrite: Rewrite, node: fx.Node, value: Tensor) -> bool:
    """Whether the node's users only move its elements, and end with the layout that they had."""
    if rewrite.edits.writes.count(node, rewrite.time):  # the backward needs the op's result
        return False
    return _has_layout_of(value, example(node)) or all(
        (name_of(user) in ("contiguous", "reshape", "flatten") or views.permutation(user))
        and source_of(user) is node
        and user.args
        and _goes_unnoticed(rewrite, user, rewrite.rerun(user, value))
        for user in node.users
        if name_of(user) not in ("size", "shape")
    )


def replace(rewrite: Rewrite, node: fx.Node, out: Tensor) -> None:
    """Replaces the node, keeping its dimensions' order in memory, for later nodes that view it."""
    if not _goes_unnoticed(rewrite, node, out):
        original = example(node)
        order = sorted(range(original.ndim), key=lambda dim: -hint(original.stride(dim)))
        moved = rewrite.method("permute", out, order)
        dense = rewrite.call(torch.clone, moved, memory_format=torch.contiguous_format)
        out = rewrite.method("permute", dense, [order.index(dim) for dim in range(len(order))])
        rewrite.node_of(out).meta["example_value"] = original  # by which its writes are known
    rewrite.replace(node, out)


def has_later_results_in_use(node: fx.Node) -> bool:
    return any(user.users and user.args[1] != 0 for user in node.users)


def replace_first_result(rewrite: Rewrite, out: Tensor) -> None:
    """Replaces a node that has several results, of which no other is used."""
    for user in list(rewrite.node.users):
        if user.users:
            replace(rewrite, user, out)
        else:
            rewrite.can_be_undone = False
            rewrite.graph.erase_node(user)
    rewrite.graph.erase_node(rewrite.node)
