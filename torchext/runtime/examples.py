"""Compares what a kernel's example gives on a device with its op's reference."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.runtime.kernel import Example
from torchext.runtime.op import OPS

_LEAST_ROW = 0.01  # of the mean row's norm; a smaller row's error is measured against that


def _error(found: Tensor, expected: Tensor, is_exact: bool) -> float:
    if found.numel() == expected.numel() == 0:  # a result that was not asked for
        return 0.0
    if is_exact:
        ours, right = (each.contiguous().view(torch.uint8) for each in (found, expected))
        return (ours != right).double().mean().item()
    is_settled = expected.isinf() & (found == expected)  # as is lse where nothing is visible
    found, expected = (each.masked_fill(is_settled, 0) for each in (found, expected))
    errors, norms = (each.double().norm(dim=-1) for each in (found - expected.double(), expected))
    return (errors / norms.clamp(min=_LEAST_ROW * norms.mean())).max().item()


def _outcome(
    run: Callable[[Any], Sequence[Tensor]], args: Any, written: list[str], device: torch.device
) -> list[Tensor]:
    """Returns the results, and copies of the arguments that are written in place."""
    moved = args.replace(**{name: getattr(args, name).clone() for name in written})
    # A tensor that is given twice stays one.
    moved = moved.map_tensors(functools.cache(lambda tensor: tensor.to(device)))
    results = run(moved.replace(device=device) if hasattr(moved, "device") else moved)
    return [*results, *(getattr(moved, name) for name in written)]


def error_of(example: Example, device: torch.device) -> float:
    """Returns the worst row's relative error or, for an exact example, the share of wrong bytes."""
    op = OPS[example.op]
    found, expected = (
        _outcome(run, example.args, op.signature.written, place)
        for run, place in ((op, device), (op.reference, torch.device("cpu")))
    )
    pairs = zip(found, expected, strict=True)
    errors = [_error(ours.cpu(), right, example.tolerance == 0) for ours, right in pairs]
    return torch.tensor(errors).max().item()  # which keeps a NaN
