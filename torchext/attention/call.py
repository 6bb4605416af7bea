"""The arguments of `ext::flex_attn`, as one value."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from torchext.attention.problem import Problem, Spec, spec

SCHEMA = (
    "flex_attn(Tensor q, Tensor k, Tensor v, float? scale=None, bool causal=False, "
    'str score_program="", str mask_program="", '
    "Tensor[]? captures=None, SymInt[]? ints=None, float[]? floats=None, "
    "Tensor? kv_num_blocks=None, Tensor? kv_indices=None, "
    "Tensor? full_kv_num_blocks=None, Tensor? full_kv_indices=None, "
    "SymInt q_block=128, SymInt kv_block=128) -> (Tensor out, Tensor lse)"
)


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

    @property
    def lists(self) -> tuple[Tensor | None, ...]:
        return self.kv_num_blocks, self.kv_indices, self.full_kv_num_blocks, self.full_kv_indices

    def differentiable_inputs(self) -> tuple[Tensor, ...]:
        return self.q, self.k, self.v, *(self.captures or ())

    def problem(self, spec: Callable[[Tensor], Spec] = spec) -> Problem:
        return Problem(
            spec(self.q),
            spec(self.k),
            spec(self.v),
            self.scale,
            self.causal,
            self.score_program,
            self.mask_program,
            tuple(map(spec, self.captures or ())),
            len(self.ints or ()),
            len(self.floats or ()),
            tuple(None if tensor is None else spec(tensor) for tensor in self.lists),
            self.q_block,
            self.kv_block,
        )
