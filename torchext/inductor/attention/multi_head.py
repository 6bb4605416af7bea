"""Writes out `nn.MultiheadAttention` and the encoder layer's fast path, which are one node each."""

import inspect
import math
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torchext.inductor.attention import emit
from torchext.inductor.decisions import Declined, require_gpu
from torchext.inductor.dynamo_graph import fixed
from torchext.inductor.rewrite import Rewrite
from torchext.inductor.settings import Settings

_NOT_COVERED = ("bias_k", "static_k", "static_v")
_KEY_PADDING = 1  # a mask_type


class _EncoderLayer(NamedTuple):
    """The arguments of `aten::_transformer_encoder_layer_fwd`."""

    src: Tensor
    embed_dim: int
    num_heads: int
    qkv_weight: Tensor
    qkv_bias: Tensor
    proj_weight: Tensor
    proj_bias: Tensor
    use_gelu: bool
    norm_first: bool
    eps: float
    norm_weight_1: Tensor
    norm_bias_1: Tensor
    norm_weight_2: Tensor
    norm_bias_2: Tensor
    ffn_weight_1: Tensor
    ffn_bias_1: Tensor
    ffn_weight_2: Tensor
    ffn_bias_2: Tensor
    mask: Tensor | None = None
    mask_type: int | None = None


def _values(rewrite: Rewrite) -> tuple[Any, Any]:
    return fx.map_arg((rewrite.node.args, rewrite.node.kwargs), rewrite.value)


def _require_kernel(rewrite: Rewrite, heads: int, settings: Settings) -> None:
    result = rewrite.result
    if result.ndim != 3:
        raise Declined("its input has no batch dimension", "give it one")
    dim = fixed(result.shape[-1]) // heads
    emit.require_kernel(require_gpu(result.device, settings), result.dtype, dim, dim)


def _by_head(rewrite: Rewrite, x: Tensor, heads: int, order: list[int]) -> Tensor:
    return rewrite.method("permute", rewrite.method("unflatten", x, 2, (heads, -1)), order)


def _softmax_attention(
    rewrite: Rewrite, tensors: list[Tensor], bias: Tensor | None, dropout_p: float = 0.0
) -> Tensor:
    """Unlike SDPA, it gives NaN for a query that sees nothing."""
    q, k, v = tensors
    logits = rewrite.call(torch.matmul, q, rewrite.method("transpose", k, 2, 3))
    scores = rewrite.call(operator.mul, logits, fixed(q.shape[3]) ** -0.5)
    if bias is not None:
        scores = rewrite.call(operator.add, scores, bias)
    probs = rewrite.method("to", rewrite.method("softmax", scores, 3), v.dtype)
    if dropout_p:
        probs = rewrite.call(F.dropout, probs, dropout_p)
    return rewrite.call(torch.matmul, probs, v)


def _hiding(rewrite: Rewrite, hidden: Tensor, dtype: torch.dtype) -> Tensor:
    zeros = rewrite.call(torch.zeros_like, hidden, dtype=dtype)
    return rewrite.method("masked_fill", zeros, hidden, -math.inf)


def _for_each_key(rewrite: Rewrite, mask: Tensor) -> Tensor:
    return rewrite.method("unsqueeze", rewrite.method("unsqueeze", mask, 1), 1)


def _thirds(rewrite: Rewrite, tensor: Tensor, dim: int) -> list[Tensor]:
    parts = rewrite.method("chunk", tensor, 3, dim)
    return [rewrite.call(operator.getitem, parts, index) for index in range(3)]


def _projections(rewrite: Rewrite, given: dict[str, Any]) -> list[Tensor]:
    inputs = [given[name] for name in ("query", "key", "value")]
    weight, bias = given["in_proj_weight"], given["in_proj_bias"]
    if given["use_separate_proj_weight"]:
        weights = [given[f"{name}_proj_weight"] for name in "qkv"]
    elif inputs[0] is inputs[1] is inputs[2]:
        return _thirds(rewrite, rewrite.call(F.linear, inputs[0], weight, bias), dim=2)
    else:
        weights = _thirds(rewrite, weight, dim=0)
    biases = [None] * 3 if bias is None else _thirds(rewrite, bias, dim=0)
    return [rewrite.call(F.linear, *each) for each in zip(inputs, weights, biases, strict=True)]


def _bias(rewrite: Rewrite, given: dict[str, Any], heads: int) -> Tensor | None:
    mask, padding = (
        _hiding(rewrite, each, given["query"].dtype)
        if each is not None and each.dtype == torch.bool
        else each
        for each in (given["attn_mask"], given["key_padding_mask"])
    )
    if mask is not None and mask.ndim == 3:
        mask = rewrite.method("unflatten", mask, 0, (-1, heads))
    if padding is None:
        return mask
    padding = _for_each_key(rewrite, padding)
    return padding if mask is None else rewrite.call(operator.add, mask, padding)


def expand_attention(rewrite: Rewrite, settings: Settings) -> None:
    """For `F.multi_head_attention_forward`, whose tensors are [length, batch, features]."""
    node, (args, kwargs) = rewrite.node, _values(rewrite)
    bound = inspect.signature(F.multi_head_attention_forward).bind(*args, **kwargs)
    bound.apply_defaults()
    given, heads = bound.arguments, fixed(bound.arguments["num_heads"])
    if emit.has_later_results_in_use(node):
        raise Declined("its weights are used", "need_weights=False")
    if given["add_zero_attn"] or any(given[name] is not None for name in _NOT_COVERED):
        raise Declined("it has add_bias_kv, add_zero_attn or static keys")
    _require_kernel(rewrite, heads, settings)
    tensors = [_by_head(rewrite, x, heads, [1, 2, 0, 3]) for x in _projections(rewrite, given)]
    dropout_p = float(fixed(given["dropout_p"])) if given["training"] else 0.0
    if given["need_weights"]:
        out = _softmax_attention(rewrite, tensors, _bias(rewrite, given, heads), dropout_p)
    else:
        is_causal = bool(given["is_causal"]) and given["key_padding_mask"] is None
        bias = None if is_causal else _bias(rewrite, given, heads)
        out = rewrite.call(F.scaled_dot_product_attention, *tensors, bias, dropout_p, is_causal)
    out = rewrite.method("flatten", rewrite.method("permute", out, [2, 0, 1, 3]), 2)
    out = rewrite.call(F.linear, out, given["out_proj_weight"], given["out_proj_bias"])
    emit.replace_first_result(rewrite, out)


def _self_attention(rewrite: Rewrite, x: Tensor, layer: _EncoderLayer) -> Tensor:
    parts = _thirds(rewrite, rewrite.call(F.linear, x, layer.qkv_weight, layer.qkv_bias), dim=2)
    tensors = [_by_head(rewrite, each, fixed(layer.num_heads), [0, 2, 1, 3]) for each in parts]
    if layer.mask is None:
        out = rewrite.call(F.scaled_dot_product_attention, *tensors)
    else:  # this path hides a key for any value but zero
        hidden = rewrite.method("to", layer.mask, torch.bool)
        hidden = _for_each_key(rewrite, hidden) if layer.mask_type == _KEY_PADDING else hidden
        out = _softmax_attention(rewrite, tensors, _hiding(rewrite, hidden, tensors[0].dtype))
    out = rewrite.method("flatten", rewrite.method("transpose", out, 1, 2), 2)
    return rewrite.call(F.linear, out, layer.proj_weight, layer.proj_bias)


def _feed_forward(rewrite: Rewrite, x: Tensor, layer: _EncoderLayer) -> Tensor:
    inner = rewrite.call(F.linear, x, layer.ffn_weight_1, layer.ffn_bias_1)
    inner = rewrite.call(F.gelu if layer.use_gelu else F.relu, inner)
    return rewrite.call(F.linear, inner, layer.ffn_weight_2, layer.ffn_bias_2)


def expand_encoder_layer(rewrite: Rewrite, settings: Settings) -> None:
    args, kwargs = _values(rewrite)
    layer = _EncoderLayer(*args, **kwargs)
    _require_kernel(rewrite, fixed(layer.num_heads), settings)
    x, shape, eps = layer.src, [fixed(layer.embed_dim)], float(fixed(layer.eps))
    for block, *norm in (
        (_self_attention, layer.norm_weight_1, layer.norm_bias_1),
        (_feed_forward, layer.norm_weight_2, layer.norm_bias_2),
    ):
        read = rewrite.call(F.layer_norm, x, shape, *norm, eps) if layer.norm_first else x
        x = rewrite.call(operator.add, x, block(rewrite, read, layer))
        x = x if layer.norm_first else rewrite.call(F.layer_norm, x, shape, *norm, eps)
    emit.replace(rewrite, rewrite.node, x)
