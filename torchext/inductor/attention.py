"""Swaps `scaled_dot_product_attention` and `flex_attention` nodes for `ext::flex_attn`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true
from torch.utils._pytree import tree_leaves

from torchext.attention import op
from torchext.attention.flex import WHOLE_LENGTH_BLOCK
from torchext.attention.mods import tracing
from torchext.attention.mods.recorder import Arguments, UnsupportedModError
from torchext.attention.mods.stand_ins import Traced
from torchext.attention.plans import limits
from torchext.attention.problem import check
from torchext.attention.request import Mod, Request
from torchext.inductor.decisions import (
    EVERY_GPU,
    Declined,
    report_refusal,
    report_swap,
    require_gpu,
)
from torchext.inductor.rewrite import Rewrite, walk
from torchext.inductor.settings import Settings

_SDPA = (
    torch.nn.functional.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)
_FLEX = torch.ops.higher_order.flex_attention
_MULTI_HEAD = torch.nn.functional.multi_head_attention_forward


class _GraphArguments(Arguments):
    def __init__(self, rewrite: Rewrite) -> None:
        super().__init__(rewrite.result.device)
        self.compute = rewrite.call  # type: ignore[method-assign]


def _hint(size: Any) -> int:
    """The size in the example, without a guard: this only decides speed."""
    return size if isinstance(size, int) else size.node.hint or 2**20


def _require_kernel(q: Tensor, v: Tensor, settings: Settings) -> None:
    gpu = require_gpu(q.device, settings, EVERY_GPU)
    if gpu and (reason := limits.limitation(gpu, q.dtype, q.shape[3], v.shape[3])):
        raise Declined(reason)


def _attend(
    rewrite: Rewrite, request: Request, settings: Settings, count: int = 2
) -> tuple[Tensor, Any]:
    dtype = rewrite.result.dtype  # differs under autocast, which custom ops do not follow
    if dtype.itemsize == 1:
        raise Declined(f"its result is {dtype}, and ours would be torch.bfloat16")
    q, k, v = (t if t.dtype == dtype else rewrite.method("to", t, dtype) for t in request[:3])
    _require_kernel(q, v, settings)
    try:
        call = request._replace(q=q, k=k, v=v).traced(_GraphArguments(rewrite))
        check(call.problem())
    except (UnsupportedModError, ValueError, TypeError) as error:
        raise Declined(str(error)) from None
    learns = rewrite.result.requires_grad and any(t.requires_grad for t in call.captures or ())
    if learns and torch.are_deterministic_algorithms_enabled():
        raise Declined("the kernels' gradient of a bias or a captured tensor is not deterministic")
    results = rewrite.call(op.with_results(count), *call)
    return rewrite.call(operator.getitem, results, 0), results


def _laid_out_like(rewrite: Rewrite, out: Tensor, original: Tensor) -> Tensor:
    """Later nodes may view the result, so its dimensions must keep their order in memory."""
    order = sorted(range(original.ndim), key=lambda dim: -_hint(original.stride(dim)))
    if all(
        statically_known_true(out.stride(dim) == original.stride(dim)) or _hint(out.shape[dim]) == 1
        for dim in order
    ):
        return out
    dense = rewrite.method("contiguous", rewrite.method("permute", out, order))
    return rewrite.method("permute", dense, [order.index(dim) for dim in range(len(order))])


def _dense_mask_mods(mask: Tensor | None) -> tuple[Mod | None, Mod | None]:
    if mask is None:
        return None, None
    # A mask that ignores the batch or the head has its blocks classified once for all of them.
    varies = [
        not (statically_known_true(size == 1) or statically_known_true(stride == 0))
        for size, stride in zip(mask.shape, mask.stride(), strict=True)
    ]

    def element(b: Any, h: Any, q: Any, kv: Any) -> Any:
        indices = (b, h, q, kv)[4 - len(varies) :]
        return mask[
            tuple(i if used else q.new_zeros(()) for i, used in zip(indices, varies, strict=True))
        ]

    if mask.dtype == torch.bool:
        return None, element
    return (lambda score, *position: score + element(*position)), None


def _swap_sdpa(rewrite: Rewrite, settings: Settings, autocast: bool) -> None:
    def bind(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Request:
        tensors = [query, key, value]
        if any(t.ndim != query.ndim for t in tensors) or query.ndim > 4:
            raise Declined("q, k and v must be of one rank, 4 at most")
        for _ in range(4 - query.ndim):
            tensors = [rewrite.method("unsqueeze", t, 0) for t in tensors]
        if attn_mask is not None and attn_mask.is_floating_point() and autocast:
            attn_mask = rewrite.method("to", attn_mask, rewrite.result.dtype)
        q, k, v = tensors
        scale = None if scale is None else float(guard_scalar(scale))
        extras: tuple[Any, ...] = ()
        if probability := float(guard_scalar(dropout_p)):
            seed = rewrite.call(torch.randint, 2**62, (1,), device=q.device)
            extras = False, probability, seed, *[None] * 5
        mods = _dense_mask_mods(attn_mask)
        return Request(q, k, v, scale, bool(guard_scalar(is_causal)), *mods, (), extras)

    out, _ = _attend(rewrite, bind(*rewrite.args, **rewrite.kwargs), settings)
    for _ in range(4 - rewrite.result.ndim):
        out = rewrite.method("squeeze", out, 0)
    rewrite.replace(rewrite.node, _laid_out_like(rewrite, out, rewrite.result))


def _graph_mod(rewrite: Rewrite, module: fx.GraphModule, captured: Sequence[Any]) -> Mod:
    def execute(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if node.op == "get_attr" or any(isinstance(x, Traced) for x in tree_leaves((args, kwargs))):
            return tracing.execute(node, args, kwargs)
        # It is the same for every score, so it moves out into the surrounding graph.
        return rewrite.add(node.op, node.target, args, kwargs, node.meta.get("example_value"))

    return lambda *inputs: tracing.run_graph(module, (*inputs, *captured), execute)


def _swap_flex(rewrite: Rewrite, settings: Settings) -> None:
    q, k, v, score_graph, block_mask, scale, options, score_captures, mask_captures = rewrite.args
    # PyTorch's releases differ in what lies between the first and the last entries.
    q_len, _, *lists = block_mask[:6]
    *block_sizes, mask_graph = block_mask[-3:]
    no_block_mask = all(
        statically_known_true(a == b)
        for a, b in zip(
            (q_len, *block_sizes), (1, WHOLE_LENGTH_BLOCK, WHOLE_LENGTH_BLOCK), strict=True
        )
    )
    outputs = list(rewrite.node.users)
    used = {output.args[1] for output in outputs if output.users}
    if used - {0} and options.get("BACKEND") == "FLASH":
        raise Declined("with BACKEND='FLASH', the base of lse depends on PyTorch's version")
    mods = (
        _graph_mod(rewrite, score_graph, score_captures),
        _graph_mod(rewrite, mask_graph, mask_captures),
    )
    blocks = () if no_block_mask else (*lists, *block_sizes)
    request = Request(q, k, v, float(guard_scalar(scale)), False, *mods, blocks)
    out, results = _attend(rewrite, request, settings, 3 if 2 in used else 2)
    for output in outputs:
        if not output.users:
            rewrite.graph.erase_node(output)
        elif output.args[1] == 0:
            rewrite.replace(output, _laid_out_like(rewrite, out, rewrite.result))
        else:  # this node gives lse and max_scores in base 2
            natural = rewrite.call(operator.getitem, results, output.args[1])
            rewrite.replace(output, rewrite.call(operator.truediv, natural, math.log(2)))
    rewrite.graph.erase_node(rewrite.node)


def _swap(rewrite: Rewrite, settings: Settings, autocast: dict[str, bool]) -> None:
    if rewrite.node.target is _MULTI_HEAD:
        raise Declined("Dynamo does not trace into it, so its attention cannot be reached")
    inputs = tree_leaves((rewrite.args, rewrite.kwargs))
    if any(isinstance(x, Tensor) and not isinstance(x, FakeTensor) for x in inputs):
        raise Declined("an input is a tensor subclass, or is inside a torch.func transform")
    if rewrite.node.target is _FLEX:
        _swap_flex(rewrite, settings)
    else:
        _swap_sdpa(rewrite, settings, autocast.get(rewrite.result.device.type, False))


def swap_attention(module: fx.GraphModule, settings: Settings) -> None:
    autocast = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")}
    changed: set[Any] = set()
    for node, autocast_here in walk(module, autocast):
        if node.op != "call_function" or node.target not in (*_SDPA, _FLEX, _MULTI_HEAD):
            continue
        rewrite = Rewrite(node)
        try:
            _swap(rewrite, settings, autocast_here)
        except Declined as reason:
            rewrite.undo()
            report_refusal(node, reason, settings)
        else:
            report_swap(node, "ext::flex_attn")
            changed.add(node.graph.owning_module)
    for owner in changed:
        owner.recompile()
