"""The proxies that a mod is called with. Whatever it does with them is recorded."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.attention.mods import mutation
from torchext.attention.mods.operations import OPERATIONS
from torchext.attention.mods.program import COMPARISONS, DTYPES, FLOATS, FUNCTIONS
from torchext.attention.mods.recorder import Recorder, Ref, UnsupportedModError
from torchext.runtime import torch_private

MAX_VECTOR = 256
_GETITEM = Tensor.__getitem__


class Traced:
    """What a mod sees in place of a tensor."""

    __slots__ = ("recorder",)
    recorder: Recorder
    __array_ufunc__ = None  # a NumPy scalar on the left defers to our reflected operators
    __hash__ = None  # type: ignore[assignment]  # a mod must not cache what it made of one

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is _GETITEM and (element := _quick_element(args[0], args[1])) is not None:
            return element
        name = _function_name(function)
        if name in FUNCTIONS and len(args) == 1 and type(args[0]) is Scalar and not kwargs:
            return _quick_function(name, args[0])
        if name in ("getitem", "index"):
            return _index(_find_recorder(args), *args)
        kwargs = kwargs or {}
        if function is torch.nn.functional.embedding and kwargs.get("max_norm") is None:
            return _index(_find_recorder(args), args[1], args[0])
        if name == "where" and function is Tensor.where:
            args = (args[1], args[0], *args[2:])
        elif name in _REFLECTED and not kwargs:
            name, args = name[1:], args[::-1]
        recorder = _find_recorder((*args, *kwargs.values()))
        if kwargs.get("inplace") or name.endswith("_"):
            return _call_in_place(recorder, name.removesuffix("_"), *args, **kwargs)
        return _call(recorder, name, *args, **kwargs)

    def __getitem__(self, key: Any) -> "Traced":
        return _index(self.recorder, self, key)

    def __bool__(self) -> bool:
        raise UnsupportedModError(
            "`if`, `and`, `or`, `not`, `min` and `max` need a tensor's value, which is not "
            "supported; use torch.where, &, |, ~, torch.minimum and torch.maximum"
        )

    def _to_number(self) -> Any:
        raise UnsupportedModError(
            "turning a tensor into a Python number (`int`, `float`, `math.*`) is not "
            "supported; use torch functions and tensors"
        )

    __int__ = __float__ = _to_number

    def where(self, condition: Any, other: Any) -> "Traced":
        return _call(self.recorder, "where", condition, self, other)

    @property
    def device(self) -> torch.device:
        return self.recorder.arguments.device


class Scalar(Traced):
    __slots__ = ("position", "ref")
    shape = torch.Size()
    ndim = 0

    def __init__(self, recorder: Recorder, ref: Ref) -> None:
        self.recorder = recorder
        self.ref = ref
        self.position = ref.position

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.ref.type]

    # PyTorch's and_masks and or_masks start with these.

    def new_ones(self, *args: Any, **kwargs: Any) -> "Scalar":
        return Scalar(
            self.recorder, OPERATIONS["new_ones"](self.recorder, self.ref, *args, **kwargs)
        )

    def new_zeros(self, *args: Any, **kwargs: Any) -> "Scalar":
        return Scalar(
            self.recorder, OPERATIONS["new_zeros"](self.recorder, self.ref, *args, **kwargs)
        )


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
    """Returns its name in OPERATIONS, with an underscore after it if it works in place."""
    if qualified := torch_private.qualified_name(function):
        namespace, name = qualified.split("::")
        # approx::tanh is attention-gym's name for the hardware's tanh.
        if namespace != "aten" and qualified != "approx::tanh":
            return qualified
    else:
        name = function.__name__
    if not name.startswith("__"):
        return name
    name = name.strip("_")
    return f"{name[1:]}_" if name[0] == "i" and name[1:] in _BINARY else name


def _find_recorder(values: Sequence[Any]) -> Recorder:
    for value in values:
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, Traced):
                return item.recorder
    raise UnsupportedModError("deeply nested arguments are not supported")


def _operand(recorder: Recorder, value: Any) -> Any:
    """Returns a Ref for a scalar and a Vector for a vector. Anything else is left as it is."""
    if isinstance(value, Scalar):
        return value.ref
    if isinstance(value, Tensor):
        if value.ndim == 0:
            return recorder.scalar_tensor(value)
        value = View(recorder, value, [None] * value.ndim)
    return Vector(recorder, value.elements()) if type(value) is View else value


def _call(recorder: Recorder, name: str, /, *args: Any, **kwargs: Any) -> Traced:
    result = _record(recorder, name, *args, **kwargs)
    if name in _MAY_ALIAS and args and isinstance(args[0], Traced):
        is_converted = type(args[0]) is type(result) is Scalar and args[0].dtype != result.dtype
        if not is_converted:
            mutation.note_alias(recorder, args[0], result)
    return result


def _call_in_place(
    recorder: Recorder, name: str, target: Any, /, *args: Any, **kwargs: Any
) -> Traced:
    if not isinstance(target, Traced):
        raise UnsupportedModError(f"`{name}_` changes a captured tensor, which is not supported")
    result = _record(recorder, name, target, *args, **kwargs)
    old_type = _elements(_operand(recorder, target))[0].type
    new = _elements(_operand(recorder, result))
    if not torch.can_cast(DTYPES[new[0].type], DTYPES[old_type]):
        return result  # PyTorch refuses this, so it can only mean a new value for the name
    new = [recorder.cast(ref, old_type) for ref in new]
    if type(target) is type(result) is Scalar:
        mutation.overwrite(recorder, target, ref=new[0], position=new[0].position)
    elif type(target) is Vector:
        mutation.overwrite(recorder, target, refs=new)
    else:
        mutation.retire(recorder, target)
        return Vector(recorder, new)
    return target


def _record(recorder: Recorder, name: str, /, *args: Any, **kwargs: Any) -> Traced:
    if name not in OPERATIONS and name not in _STRUCTURAL:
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


# The commonest operations leave shortcuts in the tree of prefixes. A shortcut is the prefix after
# the operation, its result, and the type as which its number, if any, joins the arguments.


def _learn(key: tuple[Any, ...], recorder: Recorder, operation: Any, *args: Any) -> Scalar:
    start, arguments = recorder.prefix, recorder.arguments
    ints, floats = len(arguments.ints), len(arguments.floats)
    result = operation(*args)
    taken_as = (
        int if len(arguments.ints) > ints else float if len(arguments.floats) > floats else None
    )
    start.shortcuts[key] = recorder.prefix, result, taken_as
    return result


def _quick_function(name: str, x: Scalar) -> Scalar:
    recorder, key = x.recorder, (name, x.position)
    if key not in recorder.prefix.shortcuts:
        return _learn(key, recorder, _call, recorder, name, x)
    recorder.prefix, result, _ = recorder.prefix.shortcuts[key]
    return result


def _quick_element(tensor: Tensor, index: Any) -> Scalar | None:
    """Records the usual gather, with a Scalar for each dimension. Returns None for any other."""
    positions: int | tuple[int, ...]
    if type(index) is Scalar and tensor.ndim == 1:
        recorder, positions = index.recorder, index.position
    elif type(index) is tuple and [*map(type, index)] == [Scalar] * tensor.ndim:
        recorder, positions = index[0].recorder, tuple([i.position for i in index])
    else:
        return None
    key = recorder.arguments.capture(tensor), tensor.dtype, positions
    shortcut = recorder.prefix.shortcuts.get(key)
    if shortcut is None:
        return _learn(key, recorder, _index, recorder, tensor, index)
    recorder.prefix, result, _ = shortcut
    return result


def _index(recorder: Recorder, source: Any, key: Any) -> Traced:
    indices: list[Any]
    keys = list(key) if isinstance(key, list | tuple) else [key]
    if isinstance(source, Tensor):
        tensor, indices = source, [None] * source.ndim
    elif type(source) is View:
        tensor, indices = source.tensor, source.indices.copy()
    elif type(source) is Vector and type(key) is int:
        element = Scalar(recorder, source.refs[key])
        mutation.note_alias(recorder, source, element)
        return element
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
    is_open = any(index is None for index in indices)
    part = (
        View(recorder, tensor, indices)
        if is_open
        else Scalar(recorder, recorder.load(tensor, indices))
    )
    if type(source) is View and not any(isinstance(k, Traced | Tensor) for k in keys):
        mutation.note_alias(recorder, source, part)
    return part


def _elements(value: Any) -> list[Ref]:
    return value.refs if type(value) is Vector else [value]


def _reduction(code: str) -> Callable[..., Traced]:
    def reduce(r: Recorder, input: Any, dim: Any = None, keepdim: bool = False) -> Traced:
        refs = _elements(input)
        if code in ("and", "or"):
            refs = [r.cast(ref, "bool") for ref in refs]
        elif code == "add" and refs[0].type not in FLOATS:
            refs = [r.cast(ref, "i64") for ref in refs]
        result = functools.reduce(lambda a, b: r.arithmetic(code, a, b), refs)
        if code in ("min", "max") and result.type in FLOATS and len(refs) > 2:
            result = _shared_among_ties(r, result, refs)
        return Scalar(r, result)

    return reduce


def _shared_among_ties(r: Recorder, extreme: Ref, refs: list[Ref]) -> Ref:
    """Keeps the value, and splits its gradient evenly, where pairs would halve it repeatedly."""

    def total(terms: list[Ref]) -> Ref:
        return functools.reduce(lambda a, b: r.arithmetic("add", a, b), terms)

    value, zero = r.arithmetic("detach", extreme), r.constant(0, extreme.type)
    ties = [r.compare("eq", ref, value) for ref in refs]
    # Each is zero, but has its element's gradient.
    parts = [r.arithmetic("sub", ref, value) for ref in refs]
    parts = [r.where(tie, part, zero) for tie, part in zip(ties, parts, strict=True)]
    mean = r.arithmetic("div", total(parts), total([r.cast(tie, extreme.type) for tie in ties]))
    return r.where(OPERATIONS["isfinite"](r, value), r.arithmetic("add", value, mean), extreme)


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

# In PyTorch their result may share its memory with their operand.
_MAY_ALIAS = {"to", "type", "type_as", "pos", "contiguous", "detach", "squeeze", "unsqueeze"}
_MAY_ALIAS |= {
    "bool",
    "byte",
    "char",
    "short",
    "int",
    "long",
    "float",
    "double",
    "half",
    "bfloat16",
}

_BINARY = {"add", "sub", "mul", "truediv", "floordiv", "mod", "pow"}
_BINARY |= {"and", "or", "xor", "lshift", "rshift"}
_REFLECTED = {f"r{name}" for name in (*_BINARY, "div")}


def single_value(recorder: Recorder, value: Any) -> Any:
    """Returns the Ref or number for what a mod returned."""
    refs = _elements(_operand(recorder, value))
    if len(refs) > 1:
        raise UnsupportedModError(f"one value must be returned, not {len(refs)}")
    return refs[0]


def _operator(name: str, reflected: bool = False) -> Callable[..., Traced]:
    """Makes an operator method for any proxy."""
    return lambda a, b: _call(a.recorder, name, *((b, a) if reflected else (a, b)))


def _quick_operator(name: str, reflected: bool = False) -> Callable[..., Traced]:
    """Makes one for a Scalar, with a shortcut if the other operand is a Scalar or a number."""
    general = _operator(name, reflected)

    def method(self: Scalar, other: Any) -> Traced:
        kind, recorder = type(other), self.recorder
        if kind is Scalar:
            key = general, self.position, other.position
        elif (kind is int or kind is float) and -(2**63) <= other < 2**63:
            key = general, self.position, kind
        else:
            return general(self, other)
        shortcut = recorder.prefix.shortcuts.get(key)
        if shortcut is None:
            return _learn(key, recorder, general, self, other)
        recorder.prefix, result, taken_as = shortcut
        if taken_as is int:
            recorder.arguments.ints.append(other)
        elif taken_as is float:
            recorder.arguments.floats.append(float(other))
        return result

    return method


def _method(name: str) -> Callable[..., Traced]:
    call, name = (_call_in_place, name[:-1]) if name.endswith("_") else (_call, name)
    return lambda self, *args, **kwargs: call(self.recorder, name, self, *args, **kwargs)


for _name in (*_BINARY, *COMPARISONS):
    for _reflected in (False, True)[: 1 + (_name in _BINARY)]:
        _dunder = f"__{'r' * _reflected}{_name}__"
        setattr(Traced, _dunder, _operator(_name, _reflected))
        if _name != "pow":  # whose ops depend on the exponent's value
            setattr(Scalar, _dunder, _quick_operator(_name, _reflected))
for _name in _BINARY:
    setattr(Traced, f"__i{_name}__", _method(f"{_name}_"))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Traced, f"__{_name}__", _method(_name))
# Every method of a tensor, so that an unsupported one is named as such. `__getattr__` would do too,
# but slows every attribute down.
for _name in dir(Tensor):
    if not _name.startswith("_") and not hasattr(Traced, _name):
        setattr(Traced, _name, _method(_name))
