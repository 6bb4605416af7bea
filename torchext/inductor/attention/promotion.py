"""Makes the term of an element-wise node, with eager PyTorch's conversions spelled out.

The types come from the node's example value and from `torch.result_type`.
"""

import functools
import inspect
import operator
from typing import Any

import torch
from torch import Tensor, fx

from torchext.attention.mods.operations import OPERATIONS
from torchext.attention.mods.program import COMPARISONS
from torchext.inductor.attention import terms
from torchext.inductor.attention.terms import SCORE, Term, cast, constant, make, number
from torchext.inductor.dynamo_graph import argument, example, is_in_place

_SYNONYMS = {"multiply": "mul", "subtract": "sub", "div": "truediv", "divide": "truediv"}
_SYNONYMS |= {"true_divide": "truediv", "floor_divide": "floordiv", "negative": "neg"}
_SYNONYMS |= {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "clip": "clamp"}
_SYNONYMS |= {"bitwise_not": "invert", "less": "lt", "less_equal": "le", "greater": "gt"}
_SYNONYMS |= {"greater_equal": "ge", "not_equal": "ne"}
_ON_BOOLEANS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_ON_BOOLEANS |= {name: name for name in ("and", "or", "xor", "invert", "where")}
# The parameters that are converted. Others, such as `alpha`, are settings.
_VALUES = ("input", "other", "exponent", "min", "max", "value")
_TESTS = ("isnan", "isinf", "isfinite")


def operation_of(node: fx.Node, name: str) -> str | None:
    """Returns the node's name among a mod's operations, or None if it is not element-wise."""
    name = _SYNONYMS.get(name, name)
    if name in ("min", "max") and isinstance(example(argument(node, 1, "other")), Tensor):
        return f"{name}imum"
    if name == "truediv" and node.kwargs.get("rounding_mode"):
        return "div"
    return name if name in OPERATIONS or name == "rsub" else None


def _working_type(node: fx.Node, name: str, values: list[Any]) -> torch.dtype:
    """Returns the type in which the operation is computed."""
    if name.startswith("logical_"):
        return torch.bool
    if name not in (*COMPARISONS, *_TESTS) and (not is_in_place(node) or name == "masked_fill"):
        return example(node).dtype
    first, *others = (1 if isinstance(x, torch.SymInt) else x for x in values)
    types = [torch.result_type(first, other) for other in others or [first]]
    work = functools.reduce(torch.promote_types, types)
    return torch.int64 if work == torch.bool and name in (*COMPARISONS, *_TESTS) else work


def _keeps_32_bits(node: fx.Node, name: str, parameter: str, value: Any) -> bool:
    """Whether PyTorch's 16-bit kernel takes that operand unrounded, as a scalar from the host."""
    is_tensor, on_cpu = isinstance(value, Tensor), example(node).device.type == "cpu"
    if is_tensor and (value.ndim or value.device.type != "cpu"):
        return False
    if name not in ("mul", "truediv", "floordiv", "div"):
        return name in ("add", "sub") and not on_cpu
    return parameter == "other" or not (on_cpu and is_tensor)


def _converted(operand: Any, dtype: torch.dtype, as_term: bool) -> Any:
    if isinstance(operand, Term):
        return cast(operand, dtype)
    if as_term:
        return constant(operand, dtype)
    # A 32-bit operation rounds a number itself.
    return float(operand) if dtype == torch.float32 else number(constant(operand, dtype))


def _quotient(node: fx.Node, work: torch.dtype, dividend: Any, divisor: Any) -> Term:
    """Divides as eager does: two forms multiply by a reciprocal, which shows in the last bit."""
    if node.target is operator.truediv and not isinstance(example(node.args[0]), Tensor):
        return make("mul", work, make("reciprocal", work, divisor), dividend)
    by_number = not isinstance(divisor, Term) and divisor
    if by_number and example(node).is_cuda and not dividend.reads(SCORE):
        return make("mul", work, dividend, 1 / divisor)
    return make("truediv", work, dividend, divisor)


def elementwise(node: fx.Node, name: str, operands: dict[fx.Node, Any]) -> Term | None:
    """Applies the node to a term or a number for each input. Returns None if it cannot."""
    args = list(node.args)
    if name == "rsub" and not node.kwargs:
        name, args = "sub", args[::-1]
    if name == "where" and node.op == "call_method":
        args[:2] = args[1::-1]
    try:
        bound = inspect.signature(OPERATIONS[name]).bind(None, *args, **node.kwargs)
    except (TypeError, KeyError):
        return None
    given = {key: x for key, x in list(bound.arguments.items())[1:] if x is not None}
    if "operands" in given:
        given = dict(zip(_VALUES, given["operands"], strict=False))
    found = {key: operands[x] if isinstance(x, fx.Node) else x for key, x in given.items()}
    values = {key: example(x) for key, x in given.items() if key in _VALUES}
    values = {key: found[key] if isinstance(x, torch.SymFloat) else x for key, x in values.items()}
    if not all(isinstance(x, Term | float | str) or _fits_64_bits(x) for x in found.values()):
        return None

    work = _working_type(node, name, list(values.values()))
    as_terms = name in ("where", "masked_fill") or work == torch.bool
    for key, value in values.items():
        is_wider = terms.is_short_float(work) and _keeps_32_bits(node, name, key, value)
        found[key] = _converted(found[key], torch.float32 if is_wider else work, as_terms)
    result = _operation(node, name, work, found)
    return result and cast(result, example(node).dtype)


def _fits_64_bits(x: Any) -> bool:
    return isinstance(x, int) and -(2**63) <= x < 2**63


def _operation(node: fx.Node, name: str, work: torch.dtype, found: dict[str, Any]) -> Term | None:
    if name == "masked_fill":
        return make("where", work, cast(found["mask"], torch.bool), found["value"], found["input"])
    if name == "where":
        condition = cast(found["condition"], torch.bool)
        return make("where", work, condition, found["input"], found["other"])
    found.pop("inplace", None)
    if name.startswith("clamp"):
        name, args = "clamp", [found.pop("input"), found.pop("min", None), found.pop("max", None)]
    else:
        args = [found.pop(key) for key in _VALUES if key in found]
    if work == torch.bool:
        name = _ON_BOOLEANS.get(name.removeprefix("logical_").replace("not", "invert"), "")
        if not name or found:
            return None
        return terms.negation(args[0]) if name == "invert" else make(name, work, *args)
    if name == "truediv":
        return _quotient(node, work, *args)
    return make(name, torch.bool if name in (*COMPARISONS, *_TESTS) else work, *args, **found)
