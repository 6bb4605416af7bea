"""A call of `flex_attention` whose mods are still Python functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from torchext.attention.call import Call
from torchext.attention.mods.recorder import Arguments
from torchext.attention.mods.tracing import trace

Mod = Callable[..., Any]
_DEFAULTS = tuple(Call._field_defaults.values())
_NO_BLOCKS, _NO_EXTRAS = _DEFAULTS[-14:-8], _DEFAULTS[-8:]


def check_mod(name: str, mod: Any) -> None:
    if not callable(mod):
        raise TypeError(f"{name} must be a function, but is a {type(mod).__name__}")


class Request(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    causal: bool = False
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    blocks: tuple[Any, ...] = ()  # the op's four block lists and two block sizes, or nothing
    extras: tuple[Any, ...] = ()  # the op's arguments from bottom_right on, or nothing

    def with_programs(self, score: str, mask: str, arguments: Arguments) -> Call:
        values = arguments.captures or None, arguments.ints or None, arguments.floats or None
        last = *(self.blocks or _NO_BLOCKS), *(self.extras or _NO_EXTRAS)
        return Call._make((*self[:5], score, mask, *values, *last))

    def without_mods(self) -> Call:
        return self.with_programs("", "", Arguments(self.q.device))

    def traced(self, arguments: Arguments) -> Call:
        score = trace(self.score_mod, "score", arguments)
        return self.with_programs(score, trace(self.mask_mod, "mask", arguments), arguments)
