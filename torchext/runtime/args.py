"""An op's arguments as one record, and all that follows from it.

A record is a dataclass that derives from `OpArgs`. Its fields are the schema's arguments, in order.
`T` is a `Tensor` in a call, and a `TensorMeta` in checks and plans:

    @dataclass(eq=False)
    class DotArgs(OpArgs[T]):
        a: Annotated[T, TensorArg("mk", gradient=True)]
        scale: float | None = None
"""

import dataclasses
import functools
import itertools
import json
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchext.runtime.tensor_meta import TensorMeta, meta_of

T = TypeVar("T", Tensor, TensorMeta)
Args = TypeVar("Args", bound="OpArgs[Any]")
SymInt = Annotated[int, "SymInt"]
# Marks a list of numbers whose values may change without a new plan.
AT_RUN_TIME = "at run time"
_SCHEMA_TYPES: dict[Any, str] = {
    T: "Tensor",  # type: ignore[misc]
    SymInt: "SymInt",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    torch.device: "Device",
}


class TensorArg(NamedTuple):
    """What every tensor argument declares."""

    # A letter for each of its last dimensions, by which DTensors are sharded alike. "." is never
    # split, and "*" stands for all leading dimensions. With a final "+" they are the first ones.
    dims: str
    gradient: bool = False
    saved: bool = True  # for the backward
    written: bool = False  # in place


class OpArgs(Generic[T]):
    def __iter__(self) -> Iterator[Any]:
        """Yields the values in the schema's order, so that `op(*args)` calls the op."""
        return iter(vars(self).values())

    def replace(self: Args, **changes: Any) -> Args:
        return type(self)(**(vars(self) | changes))

    def tensors(self) -> dict[str, T]:
        """Returns the tensors that are given, by name. A list's are named as in "captures[0]"."""
        values: dict[str, Any] = {}
        for name, value in vars(self).items():
            is_list = isinstance(value, list)
            values |= {f"{name}[{i}]": x for i, x in enumerate(value)} if is_list else {name: value}
        return {name: x for name, x in values.items() if isinstance(x, (Tensor, TensorMeta))}  # type: ignore[misc]

    def map_tensors(self, function: Callable[[T], Any]) -> Any:
        signature = signature_of(type(self))
        mapped = [None if each is None else function(each) for each in signature.tensors(self)]
        return signature.with_tensors(self, mapped)

    def described(self) -> Any:
        """Returns the same record with a TensorMeta for each tensor."""
        return self.map_tensors(meta_of)


class Argument(NamedTuple):
    name: str
    type: str  # as in a schema
    default: Any
    tensor: TensorArg | None
    at_run_time: bool

    @property
    def is_list(self) -> bool:
        return "[]" in self.type

    def __str__(self) -> str:
        kind = self.type
        if self.tensor and self.tensor.written:
            kind = kind.replace("Tensor", f"Tensor({self.name}!)")
        declaration = f"{kind} {self.name}"
        if self.default is dataclasses.MISSING:
            return declaration
        is_text = isinstance(self.default, str)
        return f"{declaration}={json.dumps(self.default) if is_text else self.default}"


def _schema_type(annotation: Any) -> str:
    if annotation in _SCHEMA_TYPES:
        return _SCHEMA_TYPES[annotation]
    inner = _schema_type(typing.get_args(annotation)[0])
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        return inner
    return f"{inner}[]" if origin is Sequence else f"{inner}?"


def _argument(field: dataclasses.Field[Any]) -> Argument:
    notes, kind = getattr(field.type, "__metadata__", ()), _schema_type(field.type)
    tensor = next((note for note in notes if isinstance(note, TensorArg)), None)
    if kind.startswith("Tensor") and tensor is None:
        raise TypeError(f"the tensor argument {field.name} needs a TensorArg")
    return Argument(field.name, kind, field.default, tensor, AT_RUN_TIME in notes)


def _function_of_args(expression: str) -> Callable[[Any], Any]:
    """Compiles an accessor, as dataclasses do. A loop over the fields would slow every call."""
    return eval(f"lambda args: {expression}")


def _key_entry(argument: Argument) -> str:
    value = f"args.{argument.name}"
    if not argument.is_list:
        return value
    if argument.tensor or argument.at_run_time:
        return f"len({value}) if {value} else 0"
    return f"None if {value} is None else tuple({value})"


class Signature:
    """The accessors of one kind of record."""

    # Returns the single tensors, some of which may be None, and then those of the lists.
    tensors: Callable[[OpArgs[Any]], list[Any]]
    # Returns those, the run-time integers and floats, and a key for everything else.
    unpack: Callable[[OpArgs[Any]], tuple[list[Any], list[int], list[float], tuple[Any, ...]]]

    def __init__(self, record: type[OpArgs[Any]]) -> None:
        self.arguments = [_argument(field) for field in dataclasses.fields(record)]  # type: ignore[arg-type]
        self.tensor_args = {each.name: each.tensor for each in self.arguments if each.tensor}
        self.unsaved = {name for name, tensor in self.tensor_args.items() if not tensor.saved}
        self.written = [name for name, tensor in self.tensor_args.items() if tensor.written]
        lists = [each for each in self.arguments if each.is_list]
        self._tensor_lists = [each.name for each in lists if each.tensor]
        self._single_tensors = [name for name in self.tensor_args if name not in self._tensor_lists]
        self._int_lists = [each.name for each in lists if each.at_run_time and "Int" in each.type]
        float_lists = [each.name for each in lists if each.at_run_time and "float" in each.type]

        def joined(lists: Sequence[str], singles: Sequence[str] = ()) -> str:
            """Leaves out the lists where all are empty, as they usually are."""
            few = [f"args.{name}" for name in singles]
            every = few + [f"*(args.{name} or ())" for name in lists]
            has_items = " or ".join(f"args.{name}" for name in lists) or "False"
            return f"([{', '.join(every)}] if {has_items} else [{', '.join(few)}])"

        tensors = joined(self._tensor_lists, self._single_tensors)
        numbers = f"{joined(self._int_lists)}, {joined(float_lists)}"
        settings = (each for each in self.arguments if each.name not in self._single_tensors)
        key = "".join(f"{_key_entry(each)}, " for each in settings)
        self.tensors = _function_of_args(tensors)
        self.unpack = _function_of_args(f"({tensors}, {numbers}, ({key}))")

    def __str__(self) -> str:
        return ", ".join(map(str, self.arguments))

    def tensor_names(self, args: OpArgs[Any]) -> list[str]:
        counts = {name: len(getattr(args, name) or ()) for name in self._tensor_lists}
        return self._single_tensors + [f"{n}[{i}]" for n in counts for i in range(counts[n])]

    def with_tensors(self, args: Args, tensors: Iterable[Any]) -> Args:
        """Replaces the tensors, which come in the order of `tensors`."""
        remaining = iter(tensors)
        changes = dict(zip(self._single_tensors, remaining, strict=False))
        for name in self._tensor_lists:
            if given := getattr(args, name):
                changes[name] = list(itertools.islice(remaining, len(given)))
        return args.replace(**changes)

    def with_ints(self, args: Args, ints: Iterable[int]) -> Args:
        """Replaces the run-time integers, which come in the order of `unpack`."""
        remaining, changes = iter(ints), {}
        for name in self._int_lists:
            if given := getattr(args, name):
                changes[name] = list(itertools.islice(remaining, len(given)))
        return args.replace(**changes)


signature_of: Callable[[Any], Signature] = functools.cache(Signature)
