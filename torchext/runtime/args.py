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
from operator import attrgetter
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
        declaration = f"{self.type} {self.name}"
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


def _tuple_getter(arguments: Iterable[Argument]) -> Callable[[Any], tuple[Any, ...]]:
    names = [each.name for each in arguments]
    if len(names) > 1:
        return attrgetter(*names)
    return (lambda args: (getattr(args, names[0]),)) if names else lambda args: ()


class Signature:
    """The accessors of one kind of record. They are built once, since they run for each call."""

    def __init__(self, record: type[OpArgs[Any]]) -> None:
        self.arguments = [_argument(field) for field in dataclasses.fields(record)]  # type: ignore[arg-type]
        self.tensor_args = {each.name: each.tensor for each in self.arguments if each.tensor}
        self.unsaved = {name for name, tensor in self.tensor_args.items() if not tensor.saved}
        singles = [each for each in self.arguments if not each.is_list]
        self._lists = [each for each in self.arguments if each.is_list]
        self._single_tensors = [each.name for each in singles if each.tensor]
        self._tensor_lists = [each.name for each in self._lists if each.tensor]
        self._get_tensors = _tuple_getter(each for each in singles if each.tensor)
        self._get_scalars = _tuple_getter(each for each in singles if not each.tensor)
        self._get_lists = _tuple_getter(self._lists)
        self._no_lists = (None,) * len(self._lists)

    def __str__(self) -> str:
        return ", ".join(map(str, self.arguments))

    def tensors(self, args: OpArgs[Any]) -> list[Any]:
        """Returns the single tensors, some of which may be None, and then those of the lists."""
        found = list(self._get_tensors(args))
        for name in self._tensor_lists:
            found += getattr(args, name) or ()
        return found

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
        for each in self._lists:
            if each.at_run_time and "Int" in each.type and (given := getattr(args, each.name)):
                changes[each.name] = list(itertools.islice(remaining, len(given)))
        return args.replace(**changes)

    def unpack(self, args: OpArgs[Any]) -> tuple[list[Any], list[int], list[float], Any]:
        """Returns the tensors, the run-time integers and floats, and a key for everything else."""
        tensors, key, lists = (
            [*self._get_tensors(args)],
            self._get_scalars(args),
            self._get_lists(args),
        )
        ints: list[int] = []
        floats: list[float] = []
        if lists == self._no_lists:
            return tensors, ints, floats, key
        for argument, values in zip(self._lists, lists, strict=True):
            if values is None:
                key += (None,)
            elif argument.tensor:
                tensors += values
                key += (len(values),)
            elif argument.at_run_time:
                (ints if "Int" in argument.type else floats).extend(values)
                key += (len(values),)
            else:
                key += (tuple(values),)
        return tensors, ints, floats, key


signature_of: Callable[[Any], Signature] = functools.cache(Signature)
