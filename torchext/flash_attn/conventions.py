"""Translates FlashAttention's options and results."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.attention import calls
from torchext.attention.calls import Window
from torchext.attention.traced import Mod


def window_of(window_size: Sequence[int | None]) -> Window:
    """There, a negative side is unbounded."""
    if len(window_size) != 2:
        raise ValueError(f"window_size must be (left, right), but is {window_size!r}")
    left, right = (None if side is None or side < 0 else side for side in window_size)
    return left, right


def mask_arguments(causal: bool, window_size: Sequence[int | None]) -> dict[str, Any]:
    """Returns the op's, with the last query at the last key."""
    window = window_of(window_size)
    is_aligned = bool(causal) or window != (None, None)
    return {"causal": bool(causal), "bottom_right": is_aligned, **calls.window_arguments(window)}


def score_mod_of(
    softcap: float, alibi_slopes: Tensor | None, sequences: int, heads: int, shift: int = 0
) -> Mod | None:
    """`shift` moves a query's index to its position among the keys."""
    if alibi_slopes is None and not softcap > 0:
        return None
    if alibi_slopes is not None and alibi_slopes.shape not in ((heads,), (sequences, heads)):
        raise ValueError(
            f"alibi_slopes must be [{heads}] or [{sequences}, {heads}], but is "
            f"{list(alibi_slopes.shape)}"
        )
    slopes = None if alibi_slopes is None else alibi_slopes.detach().expand(sequences, heads)

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        if softcap > 0:
            score = softcap * torch.tanh(score / softcap)
        return score if slopes is None else score - slopes[batch, head] * (q - kv + shift).abs()

    return score_mod


def flash_lse(lse: Tensor) -> Tensor:
    """There, a query that sees nothing has plus infinity."""
    return lse.masked_fill(lse == -math.inf, math.inf).contiguous()


def require_rank(layout: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.ndim != layout.count(",") + 1:
            raise ValueError(f"{name} must be {layout}, but is {list(tensor.shape)}")
