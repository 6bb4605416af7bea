"""`torchext.explain`."""

import collections
import itertools
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext.inductor import decisions
from torchext.inductor.compile import backend
from torchext.inductor.decisions import Decision, Swap
from torchext.inductor.dynamo_graph import hint, hinted
from torchext.runtime import driver, torch_private
from torchext.runtime.tensor_meta import allocate
from torchext.runtime.torch_private import tree_leaves, tree_map

_COLUMNS = {"Source": 44, "Node": 28, "Times": 5, "Outcome": 56}


class Candidate(NamedTuple):
    node: str
    source: str
    op: str = ""  # that replaced it, or empty if it was declined
    kernels: tuple[str, ...] = ()
    reason: str = ""
    remedy: str = ""

    def outcome(self) -> str:
        if self.op:
            return f"{self.op}, on {', '.join(self.kernels) or 'its reference in PyTorch'}"
        remedy = f"\nTo change that: {self.remedy}." if self.remedy else ""
        return f"Declined: {self.reason}.{remedy}"


@dataclass(frozen=True, repr=False)
class Report:
    candidates: list[Candidate]

    @property
    def swapped(self) -> list[Candidate]:
        return [each for each in self.candidates if each.op]

    @property
    def declined(self) -> list[Candidate]:
        return [each for each in self.candidates if not each.op]

    def __repr__(self) -> str:
        return f"{len(self.swapped)} swapped, {len(self.declined)} declined"

    def __str__(self) -> str:
        if not self.candidates:
            return "No attention, quantised GEMM or grouped GEMM reached the compiler."
        rows = [list(_COLUMNS)]
        for each, times in collections.Counter(self.candidates).items():
            rows.append([_shortened(each.source), each.node, str(times), each.outcome()])
        return "\n".join([*_table(rows), repr(self)])


def _shortened(source: str) -> str:
    place, _, rest = source.partition('", line ')
    number, _, code = rest.partition(": ")
    return f"{place.rpartition('/')[2]}:{number}\n{code}" if rest else source


def _table(rows: list[list[str]]) -> list[str]:
    def wrapped(text: str, width: int) -> list[str]:
        paragraphs = text.splitlines()
        return [
            x for each in paragraphs for x in textwrap.wrap(each, width, break_long_words=False)
        ]

    cells = [list(map(wrapped, row, _COLUMNS.values())) for row in rows]
    widths = [max(map(len, itertools.chain(*column))) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        for parts in itertools.zip_longest(*row, fillvalue=""):
            lines.append("  ".join(map(str.ljust, parts, widths)).rstrip())
        lines.append("  ".join("-" * width for width in widths))
    return lines


def _as_zeros(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return hint(value) if isinstance(value, torch.SymInt) else value
    tensor = allocate(hinted(value))
    tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return tensor.requires_grad_(value.requires_grad)


def _kernels(swap: Swap) -> tuple[str, ...]:
    """Names the op's kernels by running it alone, since a graph hides who launched what."""
    with torch.inference_mode(False), torch.set_grad_enabled(swap.trains):
        args = tree_map(_as_zeros, list(swap.args))
        with driver.watching() as names:
            out = tree_leaves(swap.op(*args))[0]
            if out.requires_grad:
                out.backward(out.detach())
    return tuple(dict.fromkeys(names))


def _candidate(decision: Decision) -> Candidate:
    node, source, outcome = decision
    if isinstance(outcome, Swap):
        return Candidate(node, source, outcome.op.name(), _kernels(outcome))
    return Candidate(node, source, reason=str(outcome), remedy=outcome.remedy)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles and calls the model once, and prints what was swapped, what was declined and why.

    For other options than the defaults, pass what `torch.compile(backend="ext")` returned.
    It calls `torch.compiler.reset`, before and after.
    """
    is_compiled = isinstance(model, torch_private.OptimizedModule) or (
        not isinstance(model, torch.nn.Module) and torch_private.is_compiled_function(model)
    )
    torch.compiler.reset()
    try:
        with decisions.listening() as made:
            (model if is_compiled else torch.compile(model, backend=backend))(*args, **kwargs)
    finally:
        torch.compiler.reset()
    report = Report(list(map(_candidate, made)))
    print(report)
    return report
