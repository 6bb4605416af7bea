"""Swaps `varlen_attn`, and SDPA of jagged nested tensors, for packed calls of `ext::flex_attn`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torchext.attention.args import UNBOUNDED
from torchext.inductor.attention import emit
from torchext.inductor.decisions import Declined, Swap, require_a_win, require_gpu
from torchext.inductor.dynamo_graph import argument, example, fixed, fixed_float
from torchext.inductor.rewrite import Rewrite
from torchext.inductor.settings import Settings
from torchext.runtime import torch_private

_VARLEN_ATTN = "torch_attn::_varlen_attn"  # registered only once its module is imported
_OF_A_CACHE = {"seqused_k": 11, "block_table": 12}  # by position


def is_varlen_attn(node: fx.Node) -> bool:
    return node.op == "call_function" and torch_private.qualified_name(node.target) == _VARLEN_ATTN


def has_jagged_query(node: fx.Node) -> bool:
    query = example(argument(node, 0, "query"))
    return isinstance(query, Tensor) and query.layout == torch.jagged


def _require_kernel(rewrite: Rewrite, q: Tensor, v: Tensor, settings: Settings) -> None:
    gpu = require_gpu(rewrite.result.device, settings)
    emit.require_kernel(gpu, rewrite.result.dtype, q.shape[-1], v.shape[-1])
    require_a_win(gpu, settings, workload=None)


def _as_one_batch_entry(rewrite: Rewrite, tensors: Sequence[Tensor]) -> dict[str, Any]:
    by_head = (rewrite.method("transpose", each, 0, 1) for each in tensors)
    return {name: rewrite.method("unsqueeze", t, 0) for name, t in zip("qkv", by_head, strict=True)}


def _by_token(rewrite: Rewrite, out: Tensor) -> Tensor:
    return rewrite.method("transpose", rewrite.method("squeeze", out, 0), 0, 1)


def swap_varlen_attn(rewrite: Rewrite, settings: Settings) -> Swap:
    node = rewrite.node
    for name, position in _OF_A_CACHE.items():
        if argument(node, position, name) is not None:
            raise Declined(f"it has a {name}", "call torchext.paged_attention")
    q, k, v, of_queries, of_keys = (rewrite.value(each) for each in node.args[:5])  # type: ignore[arg-type]
    _require_kernel(rewrite, q, v, settings)
    left, right = map(fixed, argument(node, 9, "window_size") or (UNBOUNDED, UNBOUNDED))
    given = _as_one_batch_entry(rewrite, (q, k, v)) | {
        "scale": fixed_float(argument(node, 8, "scale")),
        "causal": bool(fixed(argument(node, 7, "is_causal", default=False))),
        "window_left": max(left, UNBOUNDED),
        "window_right": max(right, UNBOUNDED),
        "cu_seqlens_q": of_queries,
        "cu_seqlens_k": of_keys,
    }
    outputs = {user: user.args[1] for user in node.users}
    if any(index == 2 and user.users for user, index in outputs.items()):
        raise Declined("its generator's state is used")
    out, results, swap = emit.attend(rewrite, given, score_mod=None, mask_mod=None)
    for user, index in outputs.items():
        if not user.users:
            rewrite.graph.erase_node(user)
        elif index == 0:
            emit.replace(rewrite, user, _by_token(rewrite, out))
        else:  # PyTorch's has no gradient, and is +inf for a query that sees nothing
            lse = rewrite.method("squeeze", rewrite.call(operator.getitem, results, 1), 0)
            lse = rewrite.method("detach", lse)
            is_empty = rewrite.method("isneginf", lse)
            rewrite.replace(user, rewrite.method("masked_fill", lse, is_empty, math.inf))
    rewrite.graph.erase_node(node)
    return swap


def _jagged_like(query: Tensor, values: Tensor) -> Tensor:
    least, most = torch_private.known_jagged_lengths(query)
    offsets = query.offsets()  # type: ignore[attr-defined]
    nested = torch_private.jagged_view(values, offsets, min_seqlen=least, max_seqlen=most)
    return nested.transpose(1, 2)


def swap_jagged_sdpa(rewrite: Rewrite, settings: Settings) -> Swap:
    node = rewrite.node
    q, k, v = tensors = [rewrite.value(each) for each in emit.qkv_nodes(node)]
    for each in tensors:
        if each.ndim != 4 or not torch_private.is_jagged_size(each.shape[2]):
            raise Declined("a jagged tensor is not [batch, heads, ragged length, dim]")
        if each.lengths() is not None:
            raise Declined("a jagged tensor has holes", "make it contiguous")
    is_causal = bool(fixed(argument(node, 5, "is_causal", default=False)))
    if is_causal and q.shape[2] != k.shape[2]:
        raise Declined("PyTorch's kernels align a causal mask differently for other key lengths")
    _require_kernel(rewrite, q, v, settings)
    by_token = [rewrite.method("values", rewrite.method("transpose", t, 1, 2)) for t in tensors]
    given = _as_one_batch_entry(rewrite, by_token) | {
        **emit.sdpa_options(rewrite),
        "cu_seqlens_q": rewrite.method("offsets", q),
        "cu_seqlens_k": rewrite.method("offsets", k),
    }
    out, _, swap = emit.attend(rewrite, given, score_mod=None, mask_mod=None)
    rewrite.replace(node, rewrite.call(_jagged_like, q, _by_token(rewrite, out)))
    return swap
