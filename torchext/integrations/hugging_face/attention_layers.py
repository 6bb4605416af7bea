"""The function that a model's attention layers call."""

from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from torchext.attention import limits, plain
from torchext.attention.api import flex_attention
from torchext.attention.traced import Mod
from torchext.attention.varlen import varlen_attention
from torchext.integrations.hugging_face import keywords
from torchext.integrations.hugging_face.lazy_mask import LazyMask
from torchext.integrations.hugging_face.mask_patterns import Pattern
from torchext.integrations.hugging_face.packing import Documents, find_documents
from torchext.runtime import device as devices
from torchext.runtime.autocast import working_dtype
from torchext.runtime.dynamo_marks import assume_constant_result


class _SdpaLayer(NamedTuple):
    """What transformers' SDPA reads of a module."""

    num_key_value_groups: int


@assume_constant_result
def has_kernel(device: torch.device, dtype: torch.dtype, qk_dim: int, v_dim: int) -> bool:
    gpu = devices.gpu_of(device)
    return gpu is not None and not limits.limitation(gpu, dtype, qk_dim, v_dim)


def _working_dtype(query: Tensor) -> torch.dtype:
    return query.dtype if query.dtype == torch.float64 else working_dtype(query.device, query.dtype)


def _checked(table: Tensor, scores: tuple[int, ...]) -> Tensor:
    """Checks a mask or a bias, and drops any keys beyond the last."""
    if table.ndim == 4 and table.shape[3] > scores[3]:
        table = table[..., : scores[3]]
    if table.ndim != 4 or any(table.shape[dim] not in (1, scores[dim]) for dim in range(4)):
        raise ValueError(
            f'attn_implementation="ext" got a mask or a bias of shape {list(table.shape)}; it must '
            f"have four dimensions and broadcast to [batch, heads, queries, keys], {list(scores)}"
        )
    return table


def _reading(table: Tensor) -> Mod:
    kept = [dim for dim in range(4) if table.shape[dim] != 1] or [3]
    rows = table[tuple(slice(None) if dim in kept else 0 for dim in range(4))]
    return lambda *position: rows[tuple(position[dim] for dim in kept)]


def _within_window(query: Tensor, kv_len: int, window: int, is_causal: bool) -> Tensor:
    """Makes a sliding window as FlashAttention has it: the last query lies at the last key."""
    keys = torch.arange(kv_len, device=query.device)
    behind = keys[kv_len - query.shape[2] :, None] - keys
    return ((behind < window) & (behind >= 0 if is_causal else behind > -window))[None, None]


def _only_selected(mask: Any, indices: Tensor, scores: tuple[int, ...]) -> Tensor:
    """Masks all but the keys that sparse attention chose. Negative `indices` choose none."""
    batch, _, q_len, kv_len = scores
    if not isinstance(mask, Tensor) or indices.ndim != 3 or indices.shape[:2] != (batch, q_len):
        raise ValueError(
            f'attn_implementation="ext" takes the keyword indices as [{batch}, {q_len}, keys] '
            f'beside a mask, but got {list(indices.shape)}; use attn_implementation="eager"'
        )
    columns = (indices[:, None].long() + 1).clamp(0, kv_len + 1)
    selected = columns.new_zeros(batch, 1, q_len, kv_len + 2, dtype=torch.bool)
    selected = selected.scatter(3, columns, True)[..., 1:-1]
    mask = _checked(mask, scores)
    return mask.where(selected, False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min)


def _only_within(documents: Documents, mask: Tensor | None, scores: tuple[int, ...]) -> Tensor:
    """Makes a dense mask that also keeps documents apart."""
    of_queries, of_keys = documents.label_tokens(scores[0], *scores[2:])
    same = (of_queries[:, :, None] == of_keys[:, None])[:, None]
    if mask is None:
        return same
    return mask.where(same, False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min)


def _score_mod(softcap: float | None, biases: list[Mod]) -> Mod | None:
    def score_mod(score: Tensor, *position: Tensor) -> Tensor:
        score = score if softcap is None else softcap * torch.tanh(score / softcap)
        for each in biases:
            score = score + each(*position)
        return score

    return score_mod if biases or softcap is not None else None


def _flex_options(
    mask: BlockMask | Tensor | None, is_causal: bool, softcap: float | None, bias: Tensor | None
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    biases = [] if bias is None else [_reading(bias.contiguous())]
    if mask is None:
        options["causal"] = is_causal or None
    elif isinstance(mask, BlockMask):
        options["block_mask"] = mask
    elif isinstance(mask, LazyMask):
        options = mask.flex_options()
    elif mask.dtype == torch.bool:
        options["mask_mod"] = _reading(mask)
    else:
        biases.append(_reading(mask))
    return options | {"score_mod": _score_mod(softcap, biases)}


def _mod_within(documents: Documents, mask_mod: Mod | None, scores: tuple[int, ...]) -> Mod:
    of_queries, of_keys = documents.label_tokens(scores[0], *scores[2:])

    def within(batch: Tensor, head: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        same = of_queries[batch, q] == of_keys[batch, kv]
        return same if mask_mod is None else same & mask_mod(batch, head, q, kv)

    return within


def _pattern_within(mask: Any, documents: Documents, without_mask: Pattern) -> Pattern | None:
    """Returns what a query sees of its document, if `varlen_attention` needs no mod for that."""
    if documents.offsets is None or documents.has_padding:
        return None
    if mask is None:
        return without_mask
    is_aligned = mask.materialised is None and mask.given["q_length"] == mask.given["kv_length"]
    return mask.pattern if is_aligned else None


def _attend_packed(
    tensors: tuple[Tensor, Tensor, Tensor], documents: Documents, pattern: Pattern, **options: Any
) -> Tensor:
    assert documents.offsets is not None
    q, k, v = (each.transpose(1, 2).flatten(0, 1) for each in tensors)
    offsets_q, offsets_k = (each.to(q.device) for each in documents.offsets)
    window = pattern.left, pattern.right
    out = varlen_attention(q, k, v, offsets_q, offsets_k, window=window, **options)
    return out.unflatten(0, (len(tensors[0]), -1))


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
    sinks: Tensor | None = None,
    sliding_window: int | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    position_ids: Tensor | None = None,
    packed_position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attends to [batch, heads, length, dim] tensors, and returns [batch, length, heads, dim].

    `s_aux` has a sink for each head, and `sinks` one for each query: [batch, heads, queries, 1].
    A mask includes `is_causal` and `sliding_window`, so those count only without one.
    `packed_position_ids` stand for the `position_ids` that a model does not hand down.
    """
    mask = attention_mask
    keywords.check_unused(module, others)
    batch, heads, q_len, qk_dim = query.shape
    scores = batch, heads, q_len, key.shape[2]
    if (
        isinstance(mask, LazyMask)
        and softcap is s_aux is sinks is position_bias is indices is None
        and cu_seq_lens_q is cu_seq_lens_k is None
        and not dropout
        and (kind := mask.plain_kind(scores))
        and (out := plain.try_attend(query, key, value, scaling, kind == "causal")) is not None
    ):
        return out.transpose(1, 2).contiguous(), None

    is_causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    is_causal = is_causal and keywords.is_causal_reliable(type(module).__module__)
    has_window = mask is None and sliding_window is not None and sliding_window < scores[3]
    has_window = has_window and keywords.applies_window(type(module).__module__)
    # Under Dynamo, `index` makes the dims constants.
    dims = index(qk_dim), index(value.shape[3])
    suits_sdpa = softcap is None and s_aux is None and sinks is None
    suits_sdpa = suits_sdpa and not isinstance(mask, BlockMask)
    takes_sdpa = suits_sdpa and not has_kernel(query.device, _working_dtype(query), *dims)
    shared: dict[str, Any] = {"dropout_p": dropout, "sinks": s_aux, "scale": scaling}

    positions = position_ids if packed_position_ids is None else packed_position_ids
    documents = find_documents(mask, scores, (cu_seq_lens_q, cu_seq_lens_k), positions)
    if documents and (mask is None or not takes_sdpa) and position_bias is sinks is indices is None:
        side = sliding_window - 1 if sliding_window and has_window else None
        if pattern := _pattern_within(mask, documents, Pattern(side, 0 if is_causal else side)):
            shared["score_mod"] = _score_mod(softcap, [])
            return _attend_packed((query, key, value), documents, pattern, **shared), None

    if documents and mask is None and q_len != scores[3] and (is_causal or has_window):
        raise ValueError(
            'attn_implementation="ext" cannot combine a position bias or sinks for each query '
            "with a packed batch that has more keys than queries"
        )
    if sliding_window and has_window:
        mask = _within_window(query, scores[3], sliding_window, is_causal)
    is_causal = is_causal and q_len > 1
    if indices is not None:
        mask = _only_selected(mask, indices, scores)
    if position_bias is not None:
        position_bias = _checked(position_bias, scores)
    if isinstance(mask, LazyMask) and (
        mask.materialised is not None or mask.shape != (batch, 1, *scores[2:])
    ):
        mask = mask.dense()
    if isinstance(mask, Tensor) and not isinstance(mask, LazyMask):
        mask = _checked(mask, scores)

    if takes_sdpa:
        if isinstance(mask, LazyMask):
            mask, is_causal = (mask.dense(), False) if documents else mask.sdpa_arguments()
        if documents:
            if mask is None and is_causal:
                mask = _within_window(query, scores[3], scores[3], is_causal)
            mask = _only_within(documents, mask, scores)  # type: ignore[arg-type]
        layer = _SdpaLayer(num_key_value_groups=heads // key.shape[1])
        return sdpa_attention_forward(
            layer,
            query,
            key,
            value,
            mask,
            dropout=dropout,
            scaling=scaling,
            is_causal=is_causal,
            position_bias=position_bias,
        )

    # One row is quicker to read than its function is to trace, and is None if it hides nothing.
    if isinstance(mask, LazyMask) and q_len == 1:
        mask, _ = mask.sdpa_arguments()
    options = _flex_options(mask, is_causal, softcap, position_bias)
    options |= {**shared, "enable_gqa": True}
    if documents:
        options["mask_mod"] = _mod_within(documents, options.get("mask_mod"), scores)
    if sinks is None:
        out = flex_attention(query, key, value, **options)
    else:
        sinks = _checked(sinks.view(1, -1, 1, 1) if sinks.ndim == 1 else sinks, (*scores[:3], 1))
        out, lse = flex_attention(query, key, value, return_lse=True, **options)
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None
