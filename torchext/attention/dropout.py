"""Which probabilities dropout keeps: the same function as in csrc/attention/inputs.cuh."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import traceback as fx_traceback
from torch.utils.checkpoint import CheckpointPolicy

from torchext.runtime.args import OpArgs
from torchext.runtime.op import define_composite

_WORD = 2**32 - 1
_FIRST_FACTOR, _SECOND_FACTOR = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


@contextlib.contextmanager
def _partitioned_by(policy: CheckpointPolicy) -> Iterator[None]:
    """Tags the nodes that are traced within, unless a checkpointed region does."""
    meta = fx_traceback.get_current_meta()
    if not fx_traceback.has_preserved_node_meta() or "recompute" in meta:
        yield
        return
    meta["recompute"] = policy
    try:
        yield
    finally:
        del meta["recompute"]


def _draw_seed(device: torch.device) -> Tensor:
    """Draws from PyTorch's generator, so checkpointing repeats it and a graph's replay does not.

    Short of memory, the partitioner recomputes even a node that it was told to save. It restores
    the generator only for a draw that is tagged for recomputing. Inductor would merge `randint`
    with other draws, and lose that tag.
    """
    with _partitioned_by(CheckpointPolicy.PREFER_RECOMPUTE):
        drawn = torch.empty(1, dtype=torch.int64, device=device).random_(2**62)
    if not fx_traceback.has_preserved_node_meta():
        return drawn
    with _partitioned_by(CheckpointPolicy.MUST_SAVE):
        return drawn.abs()  # the same number, in a node that no pass removes


@dataclass(eq=False)
class _SeedArgs(OpArgs[Tensor]):
    device: torch.device


new_seed = define_composite("dropout_seed", _SeedArgs, lambda args: _draw_seed(args.device))


def drop_below(probability: float) -> int:
    return min(round(probability * 2**32), _WORD)


def keep_scale(probability: float) -> float:
    return 0.0 if probability == 1 else 1 / (1 - probability)


def _fold(x: Tensor, bits: int) -> Tensor:
    return x ^ (x >> bits) & (2 ** (64 - bits) - 1)


def _times(x: Tensor, factor: int) -> Tensor:
    """Multiplies modulo 2**64."""
    return x * (factor - 2**64 if factor >= 2**63 else factor)


def _mix(x: Tensor) -> Tensor:
    return _fold(_times(_fold(_times(_fold(x, 30), _FIRST_FACTOR), 27), _SECOND_FACTOR), 31)


def _unmix(x: Tensor) -> Tensor:
    def unfold(x: Tensor, bits: int) -> Tensor:
        return _fold(_fold(x, bits), 2 * bits)

    x = unfold(_times(unfold(x, 31), pow(_SECOND_FACTOR, -1, 2**64)), 27)
    return unfold(_times(x, pow(_FIRST_FACTOR, -1, 2**64)), 30)


def seed_of_later_heads(seed: Tensor, heads: int) -> Tensor:
    """Returns the seed whose masks are those of `seed` after so many of a batch's heads."""
    return _unmix(_mix(seed) + heads)


def factors(seed: Tensor, probability: float, heads: int, at: dict[str, Tensor]) -> Tensor:
    """Returns zero or 1 / (1 - probability), in float64, at `reference.positions`."""
    key = _mix(_mix(seed.view(())) + (at["batch"] * heads + at["head"]))
    x = (key + at["q"] * 0x85EBCA77 + at["kv"] * 0x9E3779B1) & _WORD
    x = (x ^ (x >> 16) ^ (key >> 32)) * 0x21F0AAAD & _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & _WORD
    return (x >= drop_below(probability)).double() * keep_scale(probability)
