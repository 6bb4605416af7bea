"""Recognises the activation between an expert layer's GEMMs."""

import math
from typing import Any, NamedTuple

from torch import fx

from torchext.inductor.dynamo_graph import (
    argument,
    example,
    is_same,
    name_of,
    shares_memory,
    source_of,
)
from torchext.inductor.experts.steps import OnlyTheGemms, Steps, number
from torchext.moe.args import SILU
from torchext.moe.routing import Activation

_VIEWS = {"getitem", "chunk", "split", "tensor_split", "narrow", "unbind", "select"}
_VIEWS |= {"view", "unflatten"}
_UNKNOWN = "its activation is none of those that `torchext.moe` names"
_NOT_HALVES = "its gate and up are not the halves of one GEMM's result"


class _Half(NamedTuple):
    whole: Any
    layout: str
    is_up: bool


def _half(steps: Steps, node: Any) -> _Half:
    """Any spelling will do, since the strides say which columns a view has."""
    view, first = example(node), node
    while name_of(first) in _VIEWS and name_of(source_of(first)) in _VIEWS:
        first = steps.latest(source_of(first), first)
    if name_of(first) not in _VIEWS or not shares_memory(node, source_of(first)):
        raise OnlyTheGemms(_NOT_HALVES)
    whole = example(source_of(first))
    if (
        whole.ndim == view.ndim == 2
        and view.dtype == whole.dtype
        and is_same(view.shape[0], whole.shape[0])
    ):
        # The widths are those of the weights, so fixing them costs no compile.
        width, row_stride, stride = map(number, (whole.shape[1], *whole.stride()))
        offset = view.storage_offset() - whole.storage_offset()
        found = tuple(map(number, (view.shape[1], *view.stride(), offset)))
        for layout, step, up_start in (("split", 1, width // 2), ("interleaved", 2, 1)):
            for is_up in (False, True):
                if found == (width / 2, row_stride, step * stride, is_up * up_start * stride):
                    return _Half(steps.source(first, last_dim=True), layout, is_up)
    raise OnlyTheGemms(_NOT_HALVES)


def _with_number(steps: Steps, node: Any, name: str) -> tuple[Any, float] | None:
    """Returns the operands of a sum or a product of a tensor and a number."""
    if name_of(node) != name or "alpha" in node.kwargs:
        return None
    first, second = source_of(node), argument(node, 1, "other")
    for tensor, other in ((first, second), (second, first)):
        if number(other) is not None:
            return steps.origin(tensor, node, last_dim=True), number(other)
    return None


def _clamped(steps: Steps, node: Any) -> tuple[Any, float, float]:
    """Returns what it clamps, and the limits. Without a clamp they are infinite."""
    if name_of(node) not in ("clamp", "clip"):
        return node, -math.inf, math.inf
    given = argument(node, 1, "min"), argument(node, 2, "max")
    low, high = (
        default if each is None else number(each)
        for each, default in zip(given, (-math.inf, math.inf), strict=True)
    )
    return steps.source(node, last_dim=True), low, high


def _factors(steps: Steps, node: Any) -> list[Any]:
    if name_of(node) != "mul":
        return [node]
    return [factor for each in steps.both_operands(node) for factor in _factors(steps, each)]


def _function(steps: Steps, factors: list[Any]) -> tuple[str, float, Any] | None:
    """Returns its name, alpha and argument, if those factors are a known function."""
    if len(factors) == 2:
        for gate, sigmoid in (factors, factors[::-1]):
            if name_of(sigmoid) == "sigmoid":
                scaled = steps.source(sigmoid, last_dim=True)
                inner, alpha = _with_number(steps, scaled, "mul") or (scaled, 1.0)
                return ("silu", alpha, gate) if inner is gate else None
        return None
    node, name = factors[0], name_of(factors[0])
    if len(factors) > 1 or not name:
        return None
    source = steps.source(node, last_dim=True)
    if name == "gelu":
        return "gelu_tanh" if argument(node, 1, "approximate") == "tanh" else "gelu", 1.0, source
    is_square = name == "square" or (name == "pow" and number(argument(node, 1, "exponent")) == 2)
    if is_square and name_of(source) == "relu":
        return "relu2", 1.0, steps.source(source, last_dim=True)
    return ("silu", 1.0, source) if name == "silu" else None


def read_activation(steps: Steps, result: fx.Node) -> tuple[Activation, Any]:
    """Returns it, and the node that gives all its inputs."""
    factors = _factors(steps, result)
    if (ungated := _function(steps, factors)) and ungated[1] == 1:
        return Activation(ungated[0], "ungated", SILU), ungated[2]
    for place, shifted in enumerate(factors if len(factors) > 1 else ()):
        if found := _function(steps, factors[:place] + factors[place + 1 :]):
            function, alpha, clamped_gate = found
            clamped_up, up_offset = _with_number(steps, shifted, "add") or (shifted, 0.0)
            (gate, floor, limit), (up, *up_limits) = (
                _clamped(steps, each) for each in (clamped_gate, clamped_up)
            )
            if not (limit and limit > 0 and floor == -math.inf and up_limits == [-limit, limit]):
                break
            of_gate, of_up = _half(steps, gate), _half(steps, up)
            if of_gate.is_up or of_up != of_gate._replace(is_up=True):
                raise OnlyTheGemms("its gate is not the first half of one GEMM's result")
            constants = float(alpha), float(limit), float(up_offset)
            return Activation(function, of_gate.layout, constants), of_gate.whole
    raise OnlyTheGemms(_UNKNOWN)
