"""The arguments of the attention ops, as values."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

from torch import Tensor

from torchext.attention.problem import Problem
from torchext.runtime.specs import Spec, spec

ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, float? scale=None, bool causal=False, "
    'str score_program="", str mask_program="", '
    "Tensor[]? captures=None, SymInt[]? ints=None, float[]? floats=None, "
    "Tensor? kv_num_blocks=None, Tensor? kv_indices=None, "
    "Tensor? full_kv_num_blocks=None, Tensor? full_kv_indices=None, "
    "SymInt q_block=128, SymInt kv_block=128, bool bottom_right=False, float dropout_p=0., "
    "Tensor? seed=None, Tensor? kv_lengths=None, Tensor? sinks=None, "
    "Tensor? q_scale=None, Tensor? k_scale=None, Tensor? v_scale=None"
)
BACKWARD_ARGUMENTS = "Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, int[] learned"


_named_tensors = itemgetter(*range(3), *range(10, 14), *range(18, 24))
SINKS, FIRST_CAPTURE = 9, 13  # among Call.tensors()
# Takes a Call. Gives its arguments that are neither tensors nor the mods' numbers.
settings = itemgetter(*range(3, 7), *range(14, 18))


class Call(NamedTuple):
    """The dispatcher leaves out trailing defaults, so these repeat the schema's."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None = None
    causal: bool = False
    score_program: str = ""
    mask_program: str = ""
    captures: Sequence[Tensor] | None = None
    ints: Sequence[int] | None = None
    floats: Sequence[float] | None = None
    kv_num_blocks: Tensor | None = None
    kv_indices: Tensor | None = None
    full_kv_num_blocks: Tensor | None = None
    full_kv_indices: Tensor | None = None
    q_block: int = 128
    kv_block: int = 128
    bottom_right: bool = False
    dropout_p: float = 0.0
    seed: Tensor | None = None
    kv_lengths: Tensor | None = None
    sinks: Tensor | None = None
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    def tensors(self) -> list[Tensor | None]:
        """In the order of `Problem.inputs`."""
        return [*_named_tensors(self), *(self.captures or ())]

    def with_tensors(self, tensors: Sequence[Tensor | None]) -> "Call":
        captures = list(tensors[FIRST_CAPTURE:]) or None
        arguments = (*tensors[:3], *self[3:7], captures, *self[8:10], *tensors[3:7], *self[14:18])
        return Call._make((*arguments, *tensors[7:FIRST_CAPTURE]))

    def problem(self, spec: Callable[[Tensor], Spec] = spec) -> Problem:
        specs = [None if tensor is None else spec(tensor) for tensor in self.tensors()]
        return Problem._make(
            (
                *specs[:3],
                *self[3:7],
                tuple(specs[FIRST_CAPTURE:]),
                len(self.ints or ()),
                len(self.floats or ()),
                tuple(specs[3:7]),
                *self[14:18],
                *specs[7:FIRST_CAPTURE],
            )
        )


class Results(NamedTuple):
    """What the backward op takes ahead of the call: the forward's results, and their gradients."""

    d_out: Tensor
    d_lse: Tensor | None
    out: Tensor
    lse: Tensor
    learned: Sequence[int]  # the captures whose gradients are wanted
