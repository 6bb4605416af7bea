"""PyTorch's element-wise operations, by name, in terms of a program's ops.

Each takes a Recorder, and then PyTorch's own arguments, with a Ref for each tensor.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from torchext.attention.mods.program import COMPARISONS, FLOATS, FUNCTIONS, ROUNDINGS
from torchext.attention.mods.recorder import (
    Recorder,
    Ref,
    UnsupportedModError,
    is_number,
    type_of_dtype,
)
from torchext.runtime.ties import share_of_a_tie

Operation = Callable[..., Ref]
OPERATIONS: dict[str, Operation] = {}


def _named(*names: str) -> Callable[[Operation], Operation]:
    def register(operation: Operation) -> Operation:
        OPERATIONS.update(dict.fromkeys(names, operation))
        return operation

    return register


def _unary(code: str) -> Operation:
    return lambda r, input: r.arithmetic(code, input)


def _binary(code: str) -> Operation:
    return lambda r, input, other: r.arithmetic(code, input, other)


def _comparison(code: str) -> Operation:
    return lambda r, input, other: r.compare(code, input, other)


def _logical(code: str) -> Operation:
    return lambda r, *operands: r.arithmetic(code, *[r.cast(x, "bool") for x in operands])


def _on_floats_only(code: str) -> Operation:
    return lambda r, input: r.arithmetic(code, input) if input.type in FLOATS else input


def _sum(code: str) -> Operation:
    def operation(r: Recorder, input: Any, other: Any, *, alpha: Any = None) -> Ref:
        return r.arithmetic(code, input, other if alpha is None else _mul(r, other, alpha))

    return operation


def _conversion(type_name: str) -> Operation:
    return lambda r, input: r.cast(input, type_name)


def _filled(value: int) -> Operation:
    def operation(r: Recorder, input: Ref, size: Any = (), *, dtype: Any = None, **_: Any) -> Ref:
        if tuple(size) not in ((), (1,)):
            raise UnsupportedModError(f"a new tensor of size {tuple(size)} is not supported")
        return r.constant(value, type_of_dtype(dtype) if dtype else input.type)

    return operation


_mul = _binary("mul")
OPERATIONS |= {name: _unary(name) for name in (*FUNCTIONS, "neg", "abs")}
OPERATIONS |= {name: _on_floats_only(name) for name in (*ROUNDINGS, "detach")}
OPERATIONS |= {name: _comparison(name) for name in COMPARISONS}
OPERATIONS |= {f"logical_{code}": _logical(code) for code in ("and", "or", "xor", "not")}
for _names, _operation in {
    "add": _sum("add"),
    "sub subtract": _sum("sub"),
    "mul multiply": _mul,
    "truediv true_divide": _binary("div"),
    "floordiv floor_divide": _binary("floordiv"),
    "mod remainder": _binary("mod"),
    "fmod": _binary("fmod"),
    "minimum": _binary("min"),
    "maximum": _binary("max"),
    "and bitwise_and": _binary("and"),
    "or bitwise_or": _binary("or"),
    "xor bitwise_xor": _binary("xor"),
    "lshift bitwise_left_shift": _binary("shl"),
    "rshift bitwise_right_shift": _binary("shr"),
    "invert bitwise_not": _unary("not"),
    "negative": _unary("neg"),
    "absolute": _unary("abs"),
    "arctan": _unary("atan"),
    "not_equal": _comparison("ne"),
    "less": _comparison("lt"),
    "less_equal": _comparison("le"),
    "greater": _comparison("gt"),
    "greater_equal": _comparison("ge"),
    "bool": _conversion("bool"),
    "byte": _conversion("u8"),
    "char": _conversion("i8"),
    "short": _conversion("i16"),
    "int": _conversion("i32"),
    "long": _conversion("i64"),
    "float half bfloat16": _conversion("f32"),
    "double": _conversion("f64"),
    "new_zeros zeros_like": _filled(0),
    "new_ones ones_like": _filled(1),
}.items():
    _named(*_names.split())(_operation)


@_named("pos", "clone", "contiguous")
def _same(r: Recorder, input: Ref) -> Ref:
    return input


@_named("to", "type", "_to_copy")
def _to(r: Recorder, input: Ref, *args: Any, **kwargs: Any) -> Ref:
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, torch.dtype):
            return r.cast(input, type_of_dtype(argument))
        if isinstance(argument, Ref):
            return r.cast(input, argument.type)
        if isinstance(argument, str) and argument.startswith("torch."):
            raise UnsupportedModError(f"the type name {argument!r} is not supported")
    return input


_named("type_as")(_to)


@_named("full_like")
def _full_like(r: Recorder, input: Ref, fill_value: Any, *, dtype: Any = None, **_: Any) -> Ref:
    return r.cast(fill_value, type_of_dtype(dtype) if dtype else input.type)


@_named("new_full")
def _new_full(r: Recorder, input: Ref, size: Any, fill_value: Any, **kwargs: Any) -> Ref:
    return _full_like(r, OPERATIONS["new_zeros"](r, input, size, **kwargs), fill_value)


@_named("div", "divide")
def _div(r: Recorder, input: Any, other: Any, *, rounding_mode: str | None = None) -> Ref:
    if rounding_mode == "trunc" and r.common_type(input, other) in FLOATS:
        return r.arithmetic("trunc", r.arithmetic("div", input, other))
    code = {None: "div", "floor": "floordiv", "trunc": "truncdiv"}[rounding_mode]
    return r.arithmetic(code, input, other)


@_named("pow")
def _pow(r: Recorder, input: Any, exponent: Any) -> Ref:
    # A general power costs a hundred instructions, so these exponents are part of the program.
    if type(exponent) in (int, float) and exponent in (0.5, 2, 3, 4):
        base = r.cast(input, r.common_type(input, exponent))
        if exponent == 0.5:
            return r.arithmetic("sqrt", base)
        square = _mul(r, base, base)
        return square if exponent == 2 else _mul(r, square, base if exponent == 3 else square)
    return r.arithmetic("pow", input, exponent)


@_named("square")
def _square(r: Recorder, input: Ref) -> Ref:
    return _mul(r, input, input)


@_named("reciprocal")
def _reciprocal(r: Recorder, input: Ref) -> Ref:
    return r.arithmetic("div", r.constant(1, "f32"), input)


@_named("log10")
def _log10(r: Recorder, input: Ref) -> Ref:
    logarithm = r.arithmetic("log", input)
    return r.arithmetic("div", logarithm, r.constant(math.log(10), logarithm.type))


@_named("sign", "sgn")
def _sign(r: Recorder, input: Ref) -> Ref:
    zero = r.constant(0, input.type)
    above, below = (r.cast(r.compare(code, input, zero), input.type) for code in ("gt", "lt"))
    return r.arithmetic("sub", above, below)


@_named("isnan")
def _isnan(r: Recorder, input: Ref) -> Ref:
    return r.compare("ne", input, input)


@_named("isinf")
def _isinf(r: Recorder, input: Ref) -> Ref:
    return r.compare("eq", r.arithmetic("abs", input), math.inf)


@_named("isfinite")
def _isfinite(r: Recorder, input: Ref) -> Ref:
    return r.compare("lt", r.arithmetic("abs", input), math.inf)


@_named("where")
def _where(r: Recorder, condition: Any, input: Any, other: Any) -> Ref:
    return r.where(condition, input, other)


@_named("masked_fill")
def _masked_fill(r: Recorder, input: Ref, mask: Any, value: Any) -> Ref:
    return r.where(mask, r.cast(value, input.type), input)


def _bounded(r: Recorder, function: str, side: str, input: Ref, bound: Any) -> Ref:
    if bound is None:
        return input
    is_real = r.common_type(input, bound) in FLOATS
    share = share_of_a_tie(function, side, is_number(bound)) if is_real else 0.5
    if share == 0.5:
        return r.arithmetic("max" if side == "min" else "min", input, bound)
    return r.arithmetic(f"clamp_{side}", *((input, bound) if share else (bound, input)))


@_named("clamp", "clip")
def _clamp(r: Recorder, input: Ref, min: Any = None, max: Any = None) -> Ref:
    return _bounded(r, "clamp", "max", _bounded(r, "clamp", "min", input, min), max)


@_named("clamp_min")
def _clamp_min(r: Recorder, input: Ref, min: Any) -> Ref:
    return _bounded(r, "clamp_min", "min", input, min)


@_named("clamp_max")
def _clamp_max(r: Recorder, input: Ref, max: Any) -> Ref:
    return _bounded(r, "clamp_max", "max", input, max)


@_named("relu")
def _relu(r: Recorder, input: Ref, inplace: bool = False) -> Ref:
    code = "clamp_min" if input.type in FLOATS else "max"
    return r.arithmetic(code, r.constant(0, input.type), input)


@_named("leaky_relu")
def _leaky_relu(r: Recorder, input: Ref, negative_slope: Any = 0.01, inplace: bool = False) -> Ref:
    positive = r.compare("gt", input, r.constant(0, input.type))
    return r.where(positive, input, _mul(r, input, negative_slope))


@_named("silu")
def _silu(r: Recorder, input: Ref, inplace: bool = False) -> Ref:
    return _mul(r, input, r.arithmetic("sigmoid", input))


@_named("softplus")
def _softplus(r: Recorder, input: Ref, beta: Any = 1.0, threshold: Any = 20.0) -> Ref:
    scaled = _mul(r, input, beta)
    is_linear = r.compare("gt", scaled, threshold)
    # There the exponential may be infinite, and its partial times zero would be NaN.
    power = r.arithmetic("exp", r.where(is_linear, r.constant(0, scaled.type), scaled))
    return r.where(is_linear, input, r.arithmetic("div", r.arithmetic("log1p", power), beta))


@_named("gelu")
def _gelu(r: Recorder, input: Ref, approximate: str = "none") -> Ref:
    def times(x: Ref, factor: float) -> Ref:
        return _mul(r, x, r.constant(factor, input.type))

    if approximate == "tanh":
        cubic = r.arithmetic("add", input, times(_pow(r, input, 3), 0.044715))
        gate = r.arithmetic("tanh", times(cubic, math.sqrt(2 / math.pi)))
    else:
        gate = r.arithmetic("erf", times(input, math.sqrt(0.5)))
    return _mul(r, times(input, 0.5), r.arithmetic("add", gate, r.constant(1, input.type)))
