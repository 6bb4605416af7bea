"""Which weights dropout keeps: the same function as in csrc/common/attention_inputs.cuh."""

import torch
from torch import Tensor

_WORD = 2**32 - 1


def new_seed(device: torch.device) -> Tensor:
    """From PyTorch's generator, so that checkpointing repeats it and a graph's replay does not."""
    return torch.randint(2**62, (1,), device=device)


def drop_below(probability: float) -> int:
    return min(round(probability * 2**32), _WORD)


def keep_scale(probability: float) -> float:
    return 0.0 if probability == 1 else 1 / (1 - probability)


def _mix(x: Tensor) -> Tensor:
    def fold(x: Tensor, bits: int) -> Tensor:
        return x ^ (x >> bits) & (2 ** (64 - bits) - 1)

    x = fold(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    return fold(fold(x, 27) * (0x94D049BB133111EB - 2**64), 31)


def factors(seed: Tensor, probability: float, heads: int, at: dict[str, Tensor]) -> Tensor:
    """Zero or 1 / (1 - probability), in float64, for the positions of `reference.positions`."""
    key = _mix(_mix(seed.view(())) + (at["batch"] * heads + at["head"]))
    x = (key + at["q"] * 0x85EBCA77 + at["kv"] * 0x9E3779B1) & _WORD
    x = (x ^ (x >> 16) ^ (key >> 32)) * 0x21F0AAAD & _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & _WORD
    return (x >= drop_below(probability)).double() * keep_scale(probability)
