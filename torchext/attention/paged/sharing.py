"""`torchext.shared_schedule`, with which the layers of a step make their schedule once."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext.attention.paged.args import PagedArgs, SharingArgs
from torchext.runtime import driver, torch_private
from torchext.runtime.args import signature_of


class _Schedule(NamedTuple):
    tables: Sequence[Tensor]
    sources: tuple[Tensor | None, ...]  # kept, so that no other tensor takes their addresses


def _key(args: PagedArgs[Tensor]) -> Hashable:
    """Holds all that chooses a plan, and names the lengths and offsets as they now stand."""
    tensors, ints, _, settings = signature_of(PagedArgs).unpack(args)
    kinds, sizes, _ = driver.signature(tensors)
    contents = (
        (each.data_ptr(), torch_private.count_writes(each))
        for each in (args.kv_lengths, args.cu_seqlens_q)
        if each is not None
    )
    is_view = args.k.data_ptr() == args.v.data_ptr()
    return (
        kinds,
        sizes,
        *ints,
        settings,
        is_view,
        *contents,
        driver.launch_order(args.q.device.index),
    )


class Schedules:
    def __init__(self) -> None:
        self._made: dict[Hashable, _Schedule] = {}

    def attend(
        self, args: PagedArgs[Tensor], run: Callable[[Any], Sequence[Tensor]]
    ) -> Sequence[Tensor]:
        made = self._made.get(key := _key(args))
        out, lse, *tables = run(SharingArgs(**vars(args), tables=made and made.tables))
        if tables:
            self._made[key] = _Schedule(tables, sources=(args.kv_lengths, args.cu_seqlens_q))
        return out, lse


SCHEDULES: ContextVar[Schedules | None] = ContextVar("torchext schedules", default=None)


@contextlib.contextmanager
def _sharing() -> Iterator[None]:
    token = SCHEDULES.set(Schedules())
    try:
        yield
    finally:
        SCHEDULES.reset(token)


def shared_schedule() -> contextlib.AbstractContextManager[None]:
    """Within it, calls of `paged_attention` that differ only in their data share one schedule.

    Put it around the layers of one step, and leave `kv_lengths` and `cu_seqlens_q` as they are
    until it ends. It has no effect under `torch.compile` (docs/serving.md).
    """
    return contextlib.nullcontext() if torch.compiler.is_compiling() else _sharing()
