"""Recognises the mask functions that the kernels can do without."""

import inspect
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from torchext.attention.traced import Mod


class Pattern(NamedTuple):
    """A query sees the keys of its own document, from q - left to q + right."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None  # [batch, length]: a label for each token


def _narrower(first: int | None, second: int | None) -> int | None:
    return min((side for side in (first, second) if side is not None), default=None)


def _intersection(patterns: list[Pattern | None]) -> Pattern | None:
    whole = Pattern()
    for each in patterns:
        if each is None or (each.documents is not None and whole.documents is not None):
            return None
        whole = Pattern(
            left=_narrower(whole.left, each.left),
            right=_narrower(whole.right, each.right),
            documents=whole.documents if each.documents is None else each.documents,
        )
    return whole


def pattern_of(function: Mod) -> Pattern | None:
    """Returns None unless it is made of transformers' plain masks alone."""
    if function is masking_utils.causal_mask_function:
        return Pattern(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if torch.compiler.is_dynamo_compiling():  # which cannot look into a closure
        return None
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        return None
    maker = function.__qualname__.partition(".")[0]
    match maker, inspect.getclosurevars(function).nonlocals:
        case "and_masks", {"mask_functions": functions}:
            return _intersection([pattern_of(each) for each in functions])
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
            return Pattern(left=size - 1)
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
            return Pattern(left=size, right=size)
        case "packed_sequence_mask_function", {"packed_sequence_mask": labels}:
            return Pattern(documents=labels)
        # It comes with the documents, within which positions are as far apart as tokens.
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            return pattern_of(inner)
    return None
