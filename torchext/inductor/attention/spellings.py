"""Rewrites rarer spellings of attention into those that the swaps read. Each keeps the meaning."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torchext.inductor.attention import emit, fused, multi_head
from torchext.inductor.attention.span import before_stabilising, span_around
from torchext.inductor.decisions import require_gpu
from torchext.inductor.dynamo_graph import (
    argument,
    example,
    is_in_place,
    is_same,
    name_of,
    source_of,
)
from torchext.inductor.rewrite import Rewrite
from torchext.inductor.settings import Settings

Respelling = Callable[[Rewrite, Settings], None]
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def _softmax_dim(node: fx.Node) -> int | None:
    """Returns it if the node is e / e.sum(dim), where e is exp(x - x.amax(dim)).

    Without the maximum, eager overflows where a softmax does not.
    """
    if name_of(node) not in ("truediv", "div", "divide") or len(node.args) != 2 or node.kwargs:
        return None
    powers, total = node.args
    if name_of(powers) != "exp" or name_of(total) != "sum" or source_of(total) is not powers:  # type: ignore[arg-type]
        return None
    assert isinstance(powers, fx.Node) and isinstance(total, fx.Node)
    dim, keeps = argument(total, 1, "dim", "axis"), argument(total, 2, "keepdim", "keepdims")
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    if type(dim) is not int or not keeps or is_in_place(node) or is_in_place(powers):
        return None
    dim, shifted = dim % example(node).ndim, source_of(powers)
    is_private = set(powers.users) == {node, total} and len(total.users) == 1
    is_one_type = example(shifted).dtype == example(node).dtype == example(total).dtype
    is_stable = before_stabilising(shifted, dim) is not shifted
    return dim if is_private and is_one_type and is_stable else None


def _as_softmax(rewrite: Rewrite, settings: Settings) -> None:
    node, dim = rewrite.node, _softmax_dim(rewrite.node)
    powers, total = node.all_input_nodes
    writes = rewrite.edits.writes
    if not writes.count(source_of(powers), writes.order[powers], rewrite.time):
        scores = rewrite.value(source_of(powers))
        probs = rewrite.method("softmax", scores, dim)
        if probs.dtype != rewrite.result.dtype:
            probs = rewrite.method("to", probs, rewrite.result.dtype)
        emit.replace(rewrite, node, probs)
        rewrite.graph.erase_node(total)
        rewrite.graph.erase_node(powers)


def _flatten_sdpa(rewrite: Rewrite, settings: Settings) -> None:
    """Joins all the dimensions before the heads."""
    node, outer = rewrite.node, rewrite.result.shape[:-3]
    args, kwargs = fx.map_arg((node.args, node.kwargs), rewrite.value)
    given: dict[str, Any] = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs
    gpu = require_gpu(rewrite.result.device, settings)
    emit.require_kernel(
        gpu, rewrite.result.dtype, *(given[n].shape[-1] for n in ("query", "value"))
    )
    sizes = [rewrite.size(size) for size in outer]

    def flattened(tensor: Tensor, may_broadcast: bool) -> Tensor:
        for _ in range(rewrite.result.ndim - tensor.ndim):
            tensor = rewrite.method("unsqueeze", tensor, 0)
        is_shared = may_broadcast and all(is_same(size, 1) for size in tensor.shape[:-3])
        if not (is_shared or is_same(tuple(tensor.shape[:-3]), tuple(outer))):
            tensor = rewrite.method("expand", tensor, [*sizes, -1, -1, -1])
        return rewrite.method("flatten", tensor, 0, len(outer) - 1)

    for name in _SDPA_ARGUMENTS[:4]:
        if given.get(name) is not None:
            given[name] = flattened(given[name], may_broadcast=name == "attn_mask")
    out = rewrite.call(F.scaled_dot_product_attention, **given)
    emit.replace(rewrite, node, rewrite.method("unflatten", out, 0, sizes))


def respelling_of(node: fx.Node) -> Respelling | None:
    if node.target is F.multi_head_attention_forward:
        return multi_head.expand_attention
    if name_of(node) == "transformer_encoder_layer_fwd":
        return multi_head.expand_encoder_layer
    if node.target in fused.SDPA and example(node).layout == torch.strided:
        return _flatten_sdpa if example(node).ndim > 4 else None
    return _as_softmax if _softmax_dim(node) is not None and span_around(node) else None
