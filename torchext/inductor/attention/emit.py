"""Puts `ext::flex_attn` in the place of a node."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torchext.attention import cuda, dropout, op
from torchext.attention.call import Call
from torchext.attention.mods.derivative import learnable_slots
from torchext.attention.mods.recorder import UnsupportedModError
from torchext.attention.plans import limits
from torchext.attention.problem import check
from torchext.attention.request import Request
from torchext.inductor.attention import masks, views
from torchext.inductor.attention.programs import GraphArguments, as_mod
from torchext.inductor.decisions import Declined, Swap, declining_what_ops_refuse
from torchext.inductor.dynamo_graph import example, hint, hinted, is_same, name_of, source_of
from torchext.inductor.rewrite import Rewrite
from torchext.runtime.device import Gpu


def require_kernel(gpu: Gpu | None, dtype: torch.dtype, qk_dim: Any, v_dim: Any) -> None:
    if dtype.itemsize == 1:
        raise Declined(f"its result is {dtype}, and ours would be torch.bfloat16")
    if gpu and (reason := limits.limitation(gpu, dtype, qk_dim, v_dim)):
        raise Declined(reason, "use bf16, fp16 or autocast" * (dtype.itemsize > 2))


def _compile_ahead(call: Call, trains: bool) -> None:
    """NVRTC then works while Inductor does."""
    problem = call._replace(q_block=hint(call.q_block), kv_block=hint(call.kv_block)).problem(
        hinted
    )
    slots = learnable_slots(call.score_program)
    learned = tuple(i for i, t in enumerate(call.captures or ()) if t.requires_grad and i in slots)
    with declining_what_ops_refuse():
        cuda.compile_ahead(problem, learned if trains else None)


def attend(rewrite: Rewrite, request: Request, count: int = 2) -> tuple[Tensor, Any, Swap]:
    """Gives out, and all the op's results."""
    dtype = rewrite.result.dtype  # differs under autocast, which custom ops do not follow
    q, k, v = (t if t.dtype == dtype else rewrite.method("to", t, dtype) for t in request[:3])
    try:
        call = request._replace(q=q, k=k, v=v).traced(GraphArguments(rewrite))
    except UnsupportedModError as error:
        raise Declined(str(error), "keep to the operations in docs/mods.md") from None
    with declining_what_ops_refuse():
        check(call.problem())
    learns = rewrite.result.requires_grad and any(t.requires_grad for t in call.captures or ())
    if learns and torch.are_deterministic_algorithms_enabled():
        raise Declined(
            "the kernels' gradient of a bias or a captured tensor is not deterministic",
            "freeze that tensor, or turn deterministic algorithms off",
        )
    _compile_ahead(call, rewrite.result.requires_grad)
    results = rewrite.call(op.with_results(count), *call)
    swap = Swap(op.with_results(count), call, rewrite.result.requires_grad)
    return rewrite.call(operator.getitem, results, 0), results, swap


def attend_to_scores(
    rewrite: Rewrite,
    tensors: Sequence[Tensor],
    scale: float | None,
    scores: masks.Scores,
    dropout_p: float,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Swap]:
    q, k, v = tensors
    try:
        found = masks.masked(rewrite, scores, (*q.shape[:3], k.shape[2]))
    except UnsupportedModError as error:
        raise Declined(str(error), "keep to the operations in docs/mods.md") from None
    seed = rewrite.call(dropout.new_seed, q.device) if dropout_p else None
    extras = found.bottom_right, dropout_p, seed, None, sinks, None, None, None
    mods = as_mod(rewrite, found.score), as_mod(rewrite, found.mask)
    out, results, swap = attend(
        rewrite, Request(q, k, v, scale, found.causal, *mods, found.blocks, extras)
    )
    if found.needs_nan:
        lse = rewrite.method("unsqueeze", rewrite.call(operator.getitem, results, 1), 3)
        out = rewrite.method("masked_fill", out, rewrite.method("isneginf", lse), math.nan)
    return out, swap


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
    """Later nodes may view the result, so its dimensions must keep their order in memory."""
    if not _goes_unnoticed(rewrite, node, out):
        original = example(node)
        order = sorted(range(original.ndim), key=lambda dim: -hint(original.stride(dim)))
        moved = rewrite.method("permute", out, order)
        dense = rewrite.call(torch.clone, moved, memory_format=torch.contiguous_format)
        out = rewrite.method("permute", dense, [order.index(dim) for dim in range(len(order))])
        rewrite.node_of(out).meta["example_value"] = original  # by which its writes are known
    rewrite.replace(node, out)
