"""Turns a call whose mods are Python functions into the op's arguments."""

from collections.abc import Callable, Mapping
from typing import Any

from torchext.attention.args import AttentionArgs
from torchext.attention.mods.recorder import Arguments
from torchext.attention.mods.tracing import trace
from torchext.attention.paged.args import PagedArgs

Mod = Callable[..., Any]
Given = Mapping[str, Any]  # the op's arguments by name, less those of the mods


def check_mod(name: str, mod: Any) -> None:
    if not callable(mod):
        raise TypeError(f"{name} must be a function, but is a {type(mod).__name__}")


def check_mods(score_mod: Any, mask_mod: Any) -> None:
    """Either may be None."""
    if score_mod is not None:
        check_mod("score_mod", score_mod)
    if mask_mod is not None:
        check_mod("mask_mod", mask_mod)


def without_mods(given: Given) -> Any:
    """Returns the record of the op that takes those arguments."""
    return PagedArgs(**given) if "page_table" in given else AttentionArgs(**given)


def with_programs(given: Given, score: str, mask: str, read: Arguments) -> Any:
    """Adds two programs, and the tensors and numbers that they read."""
    args = without_mods(given)  # merging more keywords into those would be slower
    args.score_program, args.mask_program = score, mask
    args.captures, args.ints, args.floats = read.lists()
    return args


def with_mods(
    given: Given,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    read: Arguments | None = None,
) -> Any:
    """Traces the mods, and adds their programs. `read` collects what they capture."""
    if score_mod is None and mask_mod is None:
        return without_mods(given)
    read = Arguments(given["q"].device) if read is None else read
    score = trace(score_mod, "score", read)
    return with_programs(given, score, trace(mask_mod, "mask", read), read)
