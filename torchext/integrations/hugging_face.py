"""`attn_implementation="ext"` and `experts_implementation="ext"` in transformers."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from transformers import masking_utils
from transformers.integrations import moe
from transformers.modeling_utils import AttentionInterface

from torchext.attention.flex import WHOLE_LENGTH_BLOCK, flex_attention
from torchext.attention.request import Mod
from torchext.mx import op, routing
from torchext.mx.problem import HALVES


def mask(**given: Any) -> BlockMask | Tensor:
    """A BlockMask without lists, which only carries the mask's function to each layer.

    It is never None or boolean: a model that ignores `attention` would misread those in silence.
    """
    q_length, kv_length = given["q_length"], given["kv_length"]
    function = given.get("mask_function", masking_utils.causal_mask_function)
    if q_length == 1:  # small, and a tensor can be an input of a CUDA graph
        given |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return masking_utils.eager_mask(**given)
    # A static cache advances its tensor of offsets before the layers read it.
    offsets = [given.get(name, 0) for name in ("q_offset", "kv_offset")]
    offsets = [each.clone() if isinstance(each, Tensor) else each for each in offsets]
    real = masking_utils.prepare_padding_mask(given.get("attention_mask"), kv_length, offsets[1])
    if real is not None:
        function = masking_utils.and_masks(function, masking_utils.padding_mask_function(real))
    if any(isinstance(each, Tensor) or each != 0 for each in offsets):
        function = masking_utils.add_offsets_to_mask_function(function, *offsets)
    counts = torch.ones(1, 1, 1, dtype=torch.int32, device=given.get("device"))
    lists: list[Any] = [counts, counts.new_zeros(1, 1, 1, 1), *[None] * 6]
    carrier = BlockMask((q_length, kv_length), *lists, (WHOLE_LENGTH_BLOCK,) * 2, function)  # type: ignore[call-arg, arg-type]
    carrier.ndim = 4  # type: ignore[attr-defined]  # GPT-2 asks
    return carrier


def _reading(table: Tensor) -> Mod:
    """For one that broadcasts to the scores."""
    if table.ndim != 4:
        raise ValueError(
            f'attn_implementation="ext" got a mask or a bias of shape {list(table.shape)}; it must '
            "broadcast to [batch, heads, queries, keys], and have four dimensions"
        )
    kept = [dim for dim in range(4) if table.shape[dim] != 1] or [3]
    rows = table[tuple(slice(None) if dim in kept else 0 for dim in range(4))]
    return lambda *position: rows[tuple(position[dim] for dim in kept)]


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: BlockMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if others.get("output_attentions") or others.get("head_mask") is not None:
        raise ValueError(
            'attn_implementation="ext" never holds the weights, so it can neither return nor mask '
            'them; use attn_implementation="eager"'
        )
    options: dict[str, Any] = {"dropout_p": dropout, "sinks": s_aux, "scale": scaling}
    biases = [] if position_bias is None else [_reading(position_bias.contiguous())]
    if attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options["causal"] = "top_left" if is_causal and query.shape[2] > 1 else None
    elif isinstance(attention_mask, Tensor):
        if attention_mask.dtype == torch.bool:
            options["mask_mod"] = _reading(attention_mask)
        else:
            biases.append(_reading(attention_mask))
    elif attention_mask.BLOCK_SIZE[0] != WHOLE_LENGTH_BLOCK:
        options["block_mask"] = attention_mask
    elif attention_mask.mask_mod is masking_utils.causal_mask_function:
        options["causal"] = "top_left"
    else:
        options["mask_mod"] = attention_mask.mask_mod

    def score_mod(score: Tensor, *position: Tensor) -> Tensor:
        score = score if softcap is None else softcap * torch.tanh(score / softcap)
        for bias in biases:
            score = score + bias(*position)
        return score

    if biases or softcap is not None:
        options["score_mod"] = score_mod
    out = flex_attention(query, key, value, enable_gqa=True, **options)
    return out.transpose(1, 2).contiguous(), None


def experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    device, dtype = hidden_states.device.type, self.down_proj.dtype
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
    if dtype not in HALVES:
        if not torch.compiler.is_compiling():
            warnings.warn(
                f'experts_implementation="ext" takes bf16 and fp16, not {dtype}. '
                'Using "grouped_mm".',
                stacklevel=2,
            )
        return moe.grouped_mm_experts_forward(self, hidden_states, top_k_index, top_k_weights)
    routes = routing.route(top_k_index, self.down_proj.shape[0])

    def project(x: Tensor, name: str) -> Tensor:
        weights = getattr(self, name).to(dtype)
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        weights = weights if self.is_transposed else weights.mT
        return op.ragged_matmul(x.to(dtype), weights, routes.offs, None, None, bias)

    x = routes.spread(hidden_states)
    if self.has_gate:
        x = project(self._apply_gate(project(x, "gate_up_proj")), "down_proj")
    else:
        x = project(self.act_fn(project(x, "up_proj")), "down_proj")
    if getattr(self, "has_post_expert_norm", False):
        x = self._apply_post_expert_norm(x, routes.ids.clamp(max=self.down_proj.shape[0] - 1))
    return routes.combine(x, top_k_weights).to(hidden_states.dtype)


AttentionInterface.register("ext", attention)
masking_utils.AttentionMaskInterface.register("ext", mask)
moe.ExpertsInterface.register("ext", experts)
