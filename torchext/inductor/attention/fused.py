"""Swaps `scaled_dot_product_attention` and `flex_attention` nodes for `ext::flex_attn`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from torchext.attention.api import WHOLE_LENGTH_BLOCK
from torchext.attention.args import LIST_NAMES
from torchext.attention.mods import tracing
from torchext.attention.mods.proxies import Traced
from torchext.attention.traced import Mod
from torchext.inductor import workloads
from torchext.inductor.attention import emit, masks, speed, terms
from torchext.inductor.attention.elements import Elements
from torchext.inductor.attention.operands import Operand, as_heads, without_copies
from torchext.inductor.attention.terms import BATCH, HEAD, KV, SCORE, Q, make
from torchext.inductor.decisions import Declined, Swap, require_a_win, require_gpu
from torchext.inductor.dynamo_graph import argument, example, fixed, fixed_float, is_same
from torchext.inductor.rewrite import Rewrite
from torchext.inductor.settings import Settings
from torchext.runtime import torch_private
from torchext.runtime.device import Gpu
from torchext.runtime.torch_private import tree_leaves

SDPA = (
    torch.nn.functional.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)
_FLEX = torch.ops.higher_order.flex_attention
# What `causal_lower_right` becomes on a GPU. Its causal mask is aligned to the last key.
_FLASH_NAME = "aten::_scaled_dot_product_flash_attention"
TARGETS = (*SDPA, _FLEX)


def is_flash(node: fx.Node) -> bool:
    return node.op == "call_function" and torch_private.qualified_name(node.target) == _FLASH_NAME


def _sdpa_operands(rewrite: Rewrite, nodes: Sequence[fx.Node]) -> list[Tensor]:
    rank = example(nodes[0]).ndim
    if any(example(node).ndim != rank for node in nodes) or rank > 4:
        raise Declined("q, k and v must be of one rank", "give them all four dimensions")
    labels = tuple("bhld")
    q, *given = (Operand(node, labels[-rank:], rewrite.node) for node in nodes)
    k, v = (without_copies(rewrite, each, "d", "h") for each in given)
    if not is_same(k.size("h"), v.size("h")):
        k, v = (without_copies(rewrite, each, "d", None) for each in given)
    # The result's batch and heads may come from k, v or the mask alone.
    sizes = (1, 1, *rewrite.result.shape)[-4:-2]
    queries = as_heads(rewrite, without_copies(rewrite, q, "d", None), labels, sizes, sizes[0])
    return [
        queries,
        *(as_heads(rewrite, x, labels, (x.size("b"), x.size("h")), x.size("b")) for x in (k, v)),
    ]


def _sdpa_scores(rewrite: Rewrite) -> masks.Scores:
    node, dtype = rewrite.node, rewrite.result.dtype
    is_causal = fixed(argument(node, 5, "is_causal", default=False))
    visible = make("le", torch.bool, KV, Q) if is_causal else terms.TRUE
    if (mask := argument(node, 3, "attn_mask")) is None:
        return masks.Scores(SCORE, visible)
    term = Elements(rewrite).at(mask, (BATCH, HEAD, Q, KV), node)
    if term.dtype == torch.bool:
        return masks.Scores(SCORE, terms.all_of([visible, term]))
    if rewrite.site.autocast.get(rewrite.result.device.type) and example(mask).dtype != dtype:
        term = terms.cast(term, dtype)
        if any(load.varies_with_both for load in term.loads()):  # fewer bytes to read
            rounded = rewrite.node_of(rewrite.method("to", rewrite.value(mask), dtype))
            term = Elements(rewrite).at(rounded, (BATCH, HEAD, Q, KV), node)
    return masks.Scores(make("add", SCORE.dtype, SCORE, terms.cast(term, SCORE.dtype)), visible)


def _workload(node: workloads.AttentionNode, q: Tensor, v: Tensor, trains: bool) -> str:
    return workloads.attention(node, q.shape[2], (q.shape[3], v.shape[3]), trains)


def _swap_sdpa(
    rewrite: Rewrite, nodes: Sequence[fx.Node], gpu: Gpu | None, settings: Settings
) -> Swap:
    node, tensors = rewrite.node, _sdpa_operands(rewrite, nodes)
    is_plain, trains = argument(node, 3, "attn_mask") is None, rewrite.result.requires_grad
    if gpu and not settings.force:
        speed.require_a_gain(gpu, tensors, trains, baseline="plain" if is_plain else "masked")
    masked = emit.split_scores(rewrite, tensors, _sdpa_scores(rewrite))
    # PyTorch reads a mask as a dense tensor and skips nothing, so skipping wins on any GPU.
    if gpu and (is_plain or not masked.skips_blocks):
        kind: workloads.AttentionNode = "SDPA" if is_plain else "SDPA with a bias"
        require_a_win(gpu, settings, _workload(kind, tensors[0], tensors[2], trains))
    scale = fixed_float(argument(node, 6, "scale"))
    dropout_p = float(fixed(argument(node, 4, "dropout_p", default=0.0)))
    out, swap = emit.attend_to_scores(rewrite, tensors, scale, masked, dropout_p)
    for _ in range(4 - rewrite.result.ndim):
        out = rewrite.method("squeeze", out, 0)
    emit.replace(rewrite, node, out)
    return swap


def _swap_flash(
    rewrite: Rewrite, nodes: Sequence[fx.Node], gpu: Gpu | None, settings: Settings
) -> Swap:
    node, trains = rewrite.node, rewrite.result.requires_grad
    if emit.has_later_results_in_use(node):
        raise Declined("its lse or its other results are used")
    q, _, v = tensors = _sdpa_operands(rewrite, nodes)
    if gpu and not settings.force:
        speed.require_a_gain(gpu, tensors, trains, baseline="plain")
    require_a_win(gpu, settings, _workload("SDPA", q, v, trains))
    is_causal = bool(fixed(argument(node, 4, "is_causal", default=False)))
    dropout_p = float(fixed(argument(node, 3, "dropout_p", default=0.0)))
    scale = fixed_float(node.kwargs.get("scale"))
    masked = masks.Masked(SCORE, terms.TRUE, is_causal, is_causal, blocks={}, needs_nan=False)
    out, swap = emit.attend_to_scores(rewrite, tensors, scale, masked, dropout_p)
    emit.replace_first_result(rewrite, out)
    return swap


def _graph_mod(rewrite: Rewrite, module: fx.GraphModule, captured: Sequence[Any]) -> Mod:
    def execute(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if node.op == "get_attr" or any(isinstance(x, Traced) for x in tree_leaves((args, kwargs))):
            return tracing.execute(node, args, kwargs)
        # It is the same for every score, so it moves out into the surrounding graph.
        return rewrite.add(node.op, node.target, args, kwargs, node.meta.get("example_value"))

    return lambda *inputs: tracing.run_graph(module, (*inputs, *captured), execute)


def _swap_flex(rewrite: Rewrite) -> Swap:
    args: Any = fx.map_arg(rewrite.node.args, rewrite.value)
    q, k, v, score_graph, block_mask, scale, options, score_captures, mask_captures = args
    # PyTorch's releases differ in what lies between the first and the last entries.
    q_len, _, *lists = block_mask[:6]
    *block_sizes, mask_graph = block_mask[-3:]
    no_block_mask = is_same((q_len, *block_sizes), (1, WHOLE_LENGTH_BLOCK, WHOLE_LENGTH_BLOCK))
    outputs = list(rewrite.node.users)
    used = {output.args[1] for output in outputs if output.users}
    if used - {0} and options.get("BACKEND") == "FLASH":
        raise Declined(
            "with BACKEND='FLASH', the base of lse depends on PyTorch's version",
            "leave BACKEND out",
        )
    given = {"q": q, "k": k, "v": v, "scale": float(guard_scalar(scale))}
    if not no_block_mask:
        given |= dict(
            zip((*LIST_NAMES, "q_block", "kv_block"), (*lists, *block_sizes), strict=True)
        )
    out, results, swap = emit.attend(
        rewrite,
        given,
        score_mod=_graph_mod(rewrite, score_graph, score_captures),
        mask_mod=_graph_mod(rewrite, mask_graph, mask_captures),
        wanted="max_scores" if 2 in used else "lse",
    )
    for output in outputs:
        if not output.users:
            rewrite.graph.erase_node(output)
        elif output.args[1] == 0:
            emit.replace(rewrite, output, out)
        else:  # this node gives lse and max_scores in base 2
            natural = rewrite.call(operator.getitem, results, output.args[1])
            rewrite.replace(output, rewrite.call(operator.truediv, natural, math.log(2)))
    rewrite.graph.erase_node(rewrite.node)
    return swap


def swap(rewrite: Rewrite, settings: Settings) -> Swap:
    node = rewrite.node
    nodes = emit.qkv_nodes(node)
    gpu = require_gpu(rewrite.result.device, settings)
    emit.require_kernel(gpu, rewrite.result.dtype, *(example(nodes[at]).shape[-1] for at in (0, 2)))
    if is_flash(node):
        return _swap_flash(rewrite, nodes, gpu, settings)
    if node.target is not _FLEX:
        return _swap_sdpa(rewrite, nodes, gpu, settings)
    if gpu:
        q, _, v = map(example, nodes)
        require_a_win(
            gpu, settings, _workload("flex_attention", q, v, rewrite.result.requires_grad)
        )
    return _swap_flex(rewrite)
