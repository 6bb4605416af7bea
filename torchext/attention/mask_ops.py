"""Registers the ops that examine a mask once, for all the attention calls that share it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.attention import reference
from torchext.attention.call import Call
from torchext.attention.mods import program
from torchext.attention.mods.evaluate import evaluate
from torchext.attention.plans import coverage, limits
from torchext.attention.plans.planner import Planner
from torchext.attention.problem import check
from torchext.runtime import device as devices
from torchext.runtime import driver
from torchext.runtime.dispatch import define, register_composite, register_factory
from torchext.runtime.specs import ceil_div

BLOCK = 128
_SPARE = 1  # row and column of blocks: a symbolic size that may be 1 costs a second graph
HUGE = -3e4  # a bias of twice this hides a score, as fp16's least number does

_ARGUMENTS = (
    "SymInt[] sizes, Device device, str program, "
    "Tensor[]? captures=None, SymInt[]? ints=None, float[]? floats=None"
)
define(
    f"mask_blocks({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    f"hidden_row_fills({_ARGUMENTS}) -> Tensor",
)
mask_blocks = torch.ops.ext.mask_blocks.default
hidden_row_fills = torch.ops.ext.hidden_row_fills.default


def _as_call(sizes: Sequence[int], device: torch.device, *mods: Any) -> Call:
    """An attention call with those programs, whose q, k and v nothing reads."""
    if len(sizes) != 4 or any(size < 1 for size in sizes):
        raise ValueError(f"sizes must be the batch, heads, queries and keys, but is {list(sizes)}")
    one = torch.empty((), dtype=torch.bfloat16, device=device)
    q, k = (one.expand(*sizes[:2], length, 1) for length in sizes[2:])
    call = Call(q, k, k, None, False, *mods)
    check(call.problem())
    return call


def list_blocks(
    gpu: devices.Gpu,
    sizes: Sequence[int],
    device: torch.device,
    text: str,
    captures: Sequence[Tensor],
    ints: Sequence[int],
    floats: Sequence[float],
    blocks: tuple[int, int],
    as_pytorch: bool,
) -> list[Tensor]:
    """The eight lists of a BlockMask."""
    signature, addresses = driver.signature(list(captures))
    wide = limits.has_wide_ints(ints)
    key = signature, text, *sizes, blocks, as_pytorch, device, len(ints), len(floats), wide
    ready = driver.prepared.get(key)
    if ready is None:
        problem = _as_call(sizes, device, "", text, captures, ints, floats).problem()
        planner = Planner(gpu, problem, wide)
        coverage.list_blocks(planner, blocks, as_pytorch, 0 if as_pytorch else _SPARE)
        ready = driver.remember(key, planner.plan, device.index)
    return driver.run(ready, [0, 0, 0, *addresses], ints, floats)[:8]


def _at_every_position(call: Call, text: str, kind: str) -> Tensor:
    at = reference.positions(call, 0, call.q.shape[2])
    score = at["q"].new_zeros((), dtype=torch.float32)
    if (parsed := program.parse(text, kind)) is None:
        return score if kind == "score" else score == 0
    captures = [table.detach() for table in call.captures or ()]
    inputs = at | {"score": score} if kind == "score" else at
    return evaluate(parsed, inputs, captures, call.ints or (), call.floats or ())


def _allocate_lists(sizes: Sequence[int], device: torch.device, *mask: Any) -> tuple[Tensor, ...]:
    _as_call(sizes, device, "", *mask)
    rows = [*sizes[:2], ceil_div(sizes[2], BLOCK) + _SPARE]
    shapes = [rows, [*rows, ceil_div(sizes[3], BLOCK) + _SPARE]] * 2
    return tuple(torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes)


def _mask_blocks(sizes: Sequence[int], device: torch.device, text: str, *lists: Any) -> Any:
    device = devices.with_index(device)
    if devices.gpu_of(device):
        gpu = devices.capable_gpu("mask_blocks", device)
        captures, ints, floats = (each or [] for each in (*lists, None, None, None)[:3])
        found = list_blocks(gpu, sizes, device, text, captures, ints, floats, (BLOCK, BLOCK), False)
        return tuple(found[:4])
    visible = _at_every_position(_as_call(sizes, device, "", text, *lists), text, "mask")

    def in_blocks(mask: Tensor) -> Tensor:
        rows, keys = (-size % BLOCK + _SPARE * BLOCK for size in sizes[2:])
        padded = torch.nn.functional.pad(mask, (0, keys, 0, rows))
        return padded.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).any(5).any(3)

    some_visible, some_hidden = (in_blocks(each.expand(sizes)) for each in (visible, ~visible))
    results = []
    for listed in (some_visible & some_hidden, some_visible & ~some_hidden):
        order = listed.byte().argsort(dim=3, descending=True, stable=True)
        results += [listed.sum(3, dtype=torch.int32), order.int()]
    return tuple(results)


def _hidden_row_fills(sizes: Sequence[int], device: torch.device, text: str, *lists: Any) -> Tensor:
    """Each row's largest bias if that is huge and negative, or else zero."""
    bias = _at_every_position(_as_call(sizes, device, text, "", *lists), text, "score")
    largest = bias[(None,) * (4 - bias.ndim)].amax(3)
    return torch.where(largest < HUGE, largest, 0.0)


register_factory("mask_blocks", _mask_blocks, _allocate_lists)
register_composite("hidden_row_fills", _hidden_row_fills)
