"""What an expert would give `transformers` as its attention, to get the most from PyTorch.

No mask function is registered under these names, so a model builds no mask for them.
"""

from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn


def causal_sdpa(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> Any:
    """Under a causal mask no real token sees the padding to its right, so SDPA can take cuDNN."""
    out = F.scaled_dot_product_attention(
        q,
        k,
        v,
        dropout_p=options.get("dropout", 0.0),
        is_causal=True,
        scale=options.get("scaling"),
        enable_gqa=q.shape[1] != k.shape[1],
    )
    return out.transpose(1, 2).contiguous(), None


def packed_varlen(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> Any:
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    offsets, longest = options["cu_seq_lens_q"], options["max_length_q"]
    packed = (each[0].transpose(0, 1) for each in (q, k, v))
    out = varlen_attn(
        *packed, offsets, offsets, longest, longest, scale=options["scaling"], window_size=(-1, 0)
    )
    return out[None], None


transformers.AttentionInterface.register("causal_sdpa", causal_sdpa)
transformers.AttentionInterface.register("packed_varlen", packed_varlen)
