"""The stand-ins that a mod is called with. Whatever it does with them is recorded."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.attention.mods.operations import OPERATIONS
from torchext.attention.mods.program import DTYPES, FLOATS
from torchext.attention.mods.recorder import Recorder, Ref, UnsupportedModError

MAX_VECTOR = 256


class Traced:
    """What a mod sees in place of a tensor."""

    __slots__ = ("recorder",)
    recorder: Recorder
    __array_ufunc__ = None  # a NumPy scalar on the left defers to our reflected operators
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = _function_name(function)
        if name in ("getitem", "index"):
            return _index(_find_recorder(args), *args)
        kwargs = kwargs or {}
        if name == "where" and function is Tensor.where:
            args = (args[1], args[0], *args[2:])
        elif name in _REFLECTED and not kwargs:
            name, args = name[1:], args[::-1]
        return _call(_find_recorder((*args, *kwargs.values())), name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in OPERATIONS and name not in _STRUCTURAL:
            raise UnsupportedModError(f"`{name}` is not supported")
        return functools.partial(_call, self.recorder, name, self)

    def __getitem__(self, key: Any) -> "Traced":
        return _index(self.recorder, self, key)

    def __bool__(self) -> bool:
        raise UnsupportedModError(
            "`if`, `and`, `or`, `not`, `min` and `max` need a tensor's value, which is not "
            "supported; use torch.where, &, |, ~, torch.minimum and torch.maximum"
        )

    def _to_number(self) -> Any:
        raise UnsupportedModError(
            "turning a tensor into a Python number (`int`, `float`, `math.*`, a list index) is not "
            "supported; use torch functions and tensors"
        )

    __int__ = __float__ = _to_number

    def where(self, condition: Any, other: Any) -> "Traced":
        return _call(self.recorder, "where", condition, self, other)

    @property
    def device(self) -> torch.device:
        return self.recorder.arguments.device


class Scalar(Traced):
    __slots__ = ("ref",)
    shape = torch.Size()
    ndim = 0

    def __init__(self, recorder: Recorder, ref: Ref) -> None:
        self.recorder = recorder
        self.ref = ref

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.ref.type]


class Vector(Traced):
    """A short 1-D value, held as its elements, so that work on it is unrolled."""

    __slots__ = ("refs",)

    def __init__(self, recorder: Recorder, refs: list[Ref]) -> None:
        self.recorder = recorder
        self.refs = refs


class View(Traced):
    """A captured tensor with some of its indices given. None marks one that is still open."""

    __slots__ = ("indices", "tensor")

    def __init__(self, recorder: Recorder, tensor: Tensor, indices: list[Any]) -> None:
        self.recorder = recorder
        self.tensor = tensor
        self.indices = indices

    def elements(self) -> list[Ref]:
        sizes = [n for n, i in zip(self.tensor.shape, self.indices, strict=True) if i is None]
        if len(sizes) != 1 or not 0 < sizes[0] <= MAX_VECTOR:
            raise UnsupportedModError(
                f"computing with a tensor of shape {sizes} is not supported; index it down to one "
                f"element, or to a vector of at most {MAX_VECTOR}"
            )
        recorder = self.recorder
        positions = [recorder.constant(i, "i64") for i in range(int(sizes[0]))]
        return [
            recorder.load(self.tensor, [position if i is None else i for i in self.indices])
            for position in positions
        ]


@functools.lru_cache(maxsize=512)
def _function_name(function: Any) -> str:
    schema = getattr(function, "_schema", None)
    qualified = schema.name if schema else getattr(function, "_qualified_op_name", None)
    if qualified:
        namespace, name = qualified.split("::")
        # approx::tanh is attention-gym's name for the hardware's tanh.
        return name.strip("_") if namespace == "aten" or qualified == "approx::tanh" else qualified
    name = function.__name__
    if not name.startswith("__"):
        return name
    name = name.strip("_")
    return name[1:] if name[0] == "i" and name[1:] in _BINARY else name


def _find_recorder(values: Sequence[Any]) -> Recorder:
    for value in values:
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, Traced):
                return item.recorder
    raise UnsupportedModError("deeply nested arguments are not supported")


def _operand(recorder: Recorder, value: Any) -> Any:
    """A Ref for a scalar and a Vector for a vector. Anything else is left as it is."""
    if type(value) is Scalar:
        return value.ref
    if isinstance(value, Tensor):
        if value.ndim == 0:
            return recorder.scalar_tensor(value)
        value = View(recorder, value, [None] * value.ndim)
    return Vector(recorder, value.elements()) if type(value) is View else value


def _call(recorder: Recorder, name: str, /, *args: Any, **kwargs: Any) -> Traced:
    operation = OPERATIONS.get(name) or _STRUCTURAL.get(name)
    if operation is None:
        raise UnsupportedModError(f"`{name}` is not supported")
    operands = [_operand(recorder, value) for value in args]
    keywords = {key: _operand(recorder, value) for key, value in kwargs.items()}
    lengths = {len(x.refs) for x in (*operands, *keywords.values()) if type(x) is Vector}
    try:
        if name in _STRUCTURAL:
            return _STRUCTURAL[name](recorder, *operands, **keywords)
        if not lengths:
            return Scalar(recorder, OPERATIONS[name](recorder, *operands, **keywords))
        if len(lengths - {1}) > 1:
            raise UnsupportedModError(f"`{name}` has vectors of lengths {sorted(lengths)}")

        def element(i: int) -> Ref:
            def pick(x: Any) -> Any:
                return x.refs[i % len(x.refs)] if type(x) is Vector else x

            picked = {key: pick(value) for key, value in keywords.items()}
            return OPERATIONS[name](recorder, *map(pick, operands), **picked)

        return Vector(recorder, [element(i) for i in range(max(lengths))])
    except (TypeError, KeyError, AttributeError) as error:
        raise UnsupportedModError(f"`{name}` is not supported with these arguments") from error


def _index(recorder: Recorder, source: Any, key: Any) -> Traced:
    keys = list(key) if isinstance(key, list | tuple) else [key]
    if isinstance(source, Tensor):
        tensor, indices = source, [None] * source.ndim
    elif type(source) is View:
        tensor, indices = source.tensor, source.indices.copy()
    elif type(source) is Vector and type(key) is int:
        return Scalar(recorder, source.refs[key])
    elif type(source) is Scalar and all(k is None or k is ... for k in keys):
        return source
    else:
        raise UnsupportedModError("indexing a computed value is not supported")
    open_dims = [dim for dim, index in enumerate(indices) if index is None]
    for at, k in enumerate(keys):
        if k is ...:
            keys[at : at + 1] = [slice(None)] * (len(open_dims) - len(keys) + 1)
            break
    if len(keys) > len(open_dims):
        raise IndexError(f"{len(keys)} indices for a tensor of {len(open_dims)} dimensions")
    for dim, k in zip(open_dims, keys, strict=False):
        if type(k) is Scalar:
            indices[dim] = k.ref
        elif k is None or (type(k) is slice and k != slice(None)):
            raise UnsupportedModError(f"the index {k} is not supported beside a computed index")
        elif type(k) is not slice:
            indices[dim] = _operand(recorder, k)
    if any(index is None for index in indices):
        return View(recorder, tensor, indices)
    return Scalar(recorder, recorder.load(tensor, indices))


def _elements(value: Any) -> list[Ref]:
    return value.refs if type(value) is Vector else [value]


def _reduction(code: str) -> Callable[..., Traced]:
    def reduce(r: Recorder, input: Any, dim: Any = None, keepdim: bool = False) -> Traced:
        refs = _elements(input)
        if code in ("and", "or"):
            refs = [r.cast(ref, "bool") for ref in refs]
        elif code == "add" and refs[0].type not in FLOATS:
            refs = [r.cast(ref, "i64") for ref in refs]
        return Scalar(r, functools.reduce(lambda a, b: r.arithmetic(code, a, b), refs))

    return reduce


def _extreme(code: str, pairwise: str) -> Callable[..., Traced]:
    def extreme(r: Recorder, input: Any, other: Any = None) -> Traced:
        if other is None:
            return _reduction(code)(r, input)
        if type(other) not in (Ref, Vector):
            raise UnsupportedModError(f"`{code}` along a dimension is not supported; use a{code}")
        return _call(r, pairwise, input, other)

    return extreme


def _dot(r: Recorder, input: Vector, other: Vector) -> Traced:
    return _call(r, "sum", _call(r, "mul", input, other))


def _reshape(r: Recorder, input: Any, *args: Any, **kwargs: Any) -> Traced:
    refs = _elements(input)
    if len(refs) > 1:
        raise UnsupportedModError("reshaping a vector is not supported")
    return Scalar(r, refs[0])


# Operations that are not applied element by element.
_STRUCTURAL: dict[str, Callable[..., Traced]] = {
    "sum": _reduction("add"),
    "any": _reduction("or"),
    "all": _reduction("and"),
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "max": _extreme("max", "maximum"),
    "min": _extreme("min", "minimum"),
    "dot": _dot,
    "squeeze": _reshape,
    "unsqueeze": _reshape,
}

_BINARY = {"add", "sub", "mul", "truediv", "floordiv", "mod", "pow"}
_BINARY |= {"and", "or", "xor", "lshift", "rshift"}
_REFLECTED = {f"r{name}" for name in (*_BINARY, "div")}


def single_value(recorder: Recorder, value: Any) -> Any:
    """The Ref or number for what a mod returned."""
    refs = _elements(_operand(recorder, value))
    if len(refs) > 1:
        raise UnsupportedModError(f"one value must be returned, not {len(refs)}")
    return refs[0]


def _operator(name: str, reflected: bool = False) -> Callable[..., Traced]:
    operation = OPERATIONS[name]

    def method(self: Traced, other: Any) -> Traced:
        recorder = self.recorder
        if type(self) is Scalar and type(other) in (Scalar, int, float):  # nearly always
            a, b = self.ref, other.ref if type(other) is Scalar else other
            ref = operation(recorder, b, a) if reflected else operation(recorder, a, b)
            return Scalar(recorder, ref)
        return _call(recorder, name, *((other, self) if reflected else (self, other)))

    return method


def _unary_operator(name: str) -> Callable[..., Traced]:
    return lambda self: _call(self.recorder, name, self)


for _name in (*_BINARY, "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Traced, f"__{_name}__", _operator(_name))
for _name in _BINARY:
    setattr(Traced, f"__r{_name}__", _operator(_name, reflected=True))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Traced, f"__{_name}__", _unary_operator(_name))
