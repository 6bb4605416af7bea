"""A kernel's `Params` struct, filled by name.

A dict is a struct, with the members in their C++ order, and a list is an array. The generated
source asserts each member's offset, size and kind, so a mismatch does not compile.

| Python                      | C++                             |
| int, bool                   | A 32-bit integer                |
| I64, U32                    | Those integers                  |
| float                       | float                           |
| FloatArgument               | double                          |
| TensorMeta, Pointer, None   | A pointer; None is null         |
| TensorMap                   | TensorMap                       |
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from torchext.runtime import _launcher
from torchext.runtime.sizes import Size, Tape, minimum, round_up
from torchext.runtime.tensor_meta import TensorMeta


class I64(NamedTuple):
    value: int


class U32(NamedTuple):
    value: int


class FloatArgument(NamedTuple):
    """One of the floats that each call brings."""

    slot: int


class Pointer(NamedTuple):
    slot: int  # among a call's addresses
    offset: int = 0  # in bytes

    @classmethod
    def to(cls, tensor: TensorMeta) -> "Pointer":
        assert tensor.slot is not None, "the tensor is neither an argument nor a buffer"
        return cls(tensor.slot, tensor.offset)


# A call's addresses are this zeroed word for a tile scheduler, its tensors, and then its buffers.
WORK_COUNTER = Pointer(0)
PADDED_NIBBLES = 0  # an element size: each 16 take 16 bytes in shared memory


@dataclass(frozen=True, kw_only=True)
class TensorMap:
    """A TMA descriptor. Rows of 64 or 128 bytes are swizzled. Dimensions run innermost first."""

    base: Pointer
    element_bytes: int
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of every dimension but the innermost
    box: tuple[int, ...]

    @property
    def span(self) -> int:
        """Counts the bytes that it spans. A small map needs NVIDIA's workaround on Blackwell."""
        is_nibbles = self.element_bytes == PADDED_NIBBLES
        row = self.sizes[0] // 2 if is_nibbles else self.sizes[0] * self.element_bytes
        outer = zip(self.sizes[1:], self.byte_strides, strict=True)
        span = row + sum((size - 1) * stride for size, stride in outer)
        return span + minimum(self.base.offset, 0)  # it may start before its tensor


Leaf: TypeAlias = int | float | I64 | U32 | FloatArgument | Pointer | TensorMeta | TensorMap | None
Value: TypeAlias = "Leaf | Mapping[str, Value] | Sequence[Value]"
Struct: TypeAlias = "dict[str, Value]"


@dataclass(frozen=True)
class Member:
    path: str  # such as "sizes.keys.length"
    offset: int
    size: int
    kind: str  # a MemberKind of csrc/common/params.cuh
    value: Leaf


def _size_and_kind(value: Leaf) -> tuple[int, str]:
    if isinstance(value, TensorMap):
        return 128, "kOther"
    if value is None or isinstance(value, Pointer):
        return 8, "kPointer"
    if isinstance(value, float | FloatArgument):
        return 4 if isinstance(value, float) else 8, "kFloat"
    return 8 if isinstance(value, I64) else 4, "kInteger"


@dataclass
class Layout:
    """A value as C++ lays it out."""

    size: int = 0
    alignment: int = 1
    members: list[Member] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # of each struct's and array's own members

    @property
    def uses_work_counter(self) -> bool:
        return any(member.value is WORK_COUNTER for member in self.members)

    @property
    def tensor_maps(self) -> dict[int, TensorMap]:
        """Each by its offset."""
        return {m.offset: m.value for m in self.members if isinstance(m.value, TensorMap)}

    def assertions(self) -> str:
        """Writes C++ that compiles only if `Params` has this layout."""
        lines = [
            f"EXT_CHECK_MEMBER({m.path}, {m.offset}, {m.size}, {m.kind});\n" for m in self.members
        ]
        # Offsets alone would miss a member that Python leaves out, where padding takes its place.
        lines.append("inline void python_names_every_member(const Params& params) {\n")
        for path, count in self.counts.items():
            names, whole = ", ".join(f"m{i}" for i in range(count)), f"params.{path}".rstrip(".")
            lines.append(f"  {{ [[maybe_unused]] const auto& [{names}] = {whole}; }}\n")
        message = "Python gives Params another size"
        return "".join(lines) + f'}}\nstatic_assert(sizeof(Params) == {self.size}, "{message}");\n'

    def compile(self, tape: Tape) -> _launcher.Parameter:
        """Writes the constants, and tells the launcher what each call has to fill in."""
        constants, floats, pointers = bytearray(self.size), [], []
        integers: list[_launcher.IntegerPatch] = []
        for member in self.members:
            offset, value = member.offset, member.value
            number = value.value if isinstance(value, I64 | U32) else value
            if isinstance(number, Size):
                integers.append(_launcher.IntegerPatch(offset, member.size, tape.index(number)))
            elif isinstance(value, Pointer):
                pointers.append(pointer_patch(offset, value, tape))
            elif isinstance(value, FloatArgument):
                floats.append(_launcher.FloatPatch(offset, value.slot))
            elif isinstance(number, int | float):
                code = {I64: "q", U32: "I", float: "f"}.get(type(value), "i")
                struct.pack_into(code, constants, offset, number)
        return _launcher.Parameter(bytes(constants), integers, floats, pointers)


def pointer_patch(offset: int, pointer: Pointer, tape: Tape) -> _launcher.PointerPatch:
    displacement = tape.index(pointer.offset)
    return _launcher.PointerPatch(offset, slot=pointer.slot, displacement_value=displacement)


def lay_out(value: Value, path: str = "") -> Layout:
    """Places each member as C++ does. An empty struct takes one byte."""
    if isinstance(value, dict):
        parts = {f"{path}.{name}" if path else name: each for name, each in value.items()}
    elif isinstance(value, list):
        parts = {f"{path}[{index}]": each for index, each in enumerate(value)}
    else:
        leaf = Pointer.to(value) if isinstance(value, TensorMeta) else value
        assert isinstance(leaf, Leaf | Size), f"{path} cannot be a {type(leaf).__name__}"
        size, kind = _size_and_kind(leaf)
        return Layout(size, min(size, 64), [Member(path, 0, size, kind, leaf)])
    whole = Layout(counts={path: len(parts)} if parts else {})
    for name, each in parts.items():
        part = lay_out(each, name)
        start = round_up(whole.size, part.alignment)
        whole.members += [replace(member, offset=start + member.offset) for member in part.members]
        whole.counts |= part.counts
        whole.size, whole.alignment = start + part.size, max(whole.alignment, part.alignment)
    whole.size = round_up(max(whole.size, 1), whole.alignment)
    return whole
