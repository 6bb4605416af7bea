"""A kernel launch as plain data.

A kernel takes one struct. A `Field` describes it: a tuple is a nested struct or an array, and the
leaves are either fixed numbers or slots, which index the lists that each call brings.
"""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch

from torchext.runtime.compiler import KernelSource


@dataclass(frozen=True)
class Fixed:
    format: str  # a code of the struct module
    value: float


@dataclass(frozen=True)
class Pointer:
    slot: int
    offset: int = 0  # in bytes


@dataclass(frozen=True)
class IntArgument:
    slot: int


@dataclass(frozen=True)
class FloatArgument:
    slot: int


PADDED_NIBBLES = 0  # each 16 take 16 bytes in shared memory


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor with swizzled rows of 64 or 128 bytes. Dimensions run innermost first."""

    slot: int
    element_bytes: int  # or PADDED_NIBBLES
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of every dimension but the innermost
    box: tuple[int, ...]
    offset: int = 0  # in bytes

    @property
    def is_small(self) -> bool:
        """Whether it spans under 128 KiB. Such a map needs NVIDIA's workaround on Blackwell."""
        row = self.sizes[0] * self.element_bytes or self.sizes[0] // 2
        outer = zip(self.sizes[1:], self.byte_strides, strict=True)
        return row + sum((size - 1) * stride for size, stride in outer) < 128 * 1024


Slot: TypeAlias = Pointer | IntArgument | FloatArgument | TensorMap
Field: TypeAlias = "Fixed | Slot | tuple[Field, ...]"

NULL = Fixed("q", 0)


def i32(*values: int) -> tuple[Fixed, ...]:
    return tuple(Fixed("i", value) for value in values)


def i64(*values: int) -> tuple[Fixed, ...]:
    return tuple(Fixed("q", value) for value in values)


def f32(value: float) -> Fixed:
    return Fixed("f", value)


@dataclass(frozen=True)
class Launch:
    kernel: KernelSource
    blocks: int
    threads: int
    shared_bytes: int
    parameter: Field

    def __post_init__(self) -> None:
        if self.blocks >= 2**31:
            raise ValueError(
                f"the tensors are too large: {self.kernel.name} would need {self.blocks} thread "
                "blocks, and a launch has fewer than 2**31"
            )


class Buffer(NamedTuple):
    """A result or a workspace, which is allocated for each call."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    zeroed: bool = False


# A call's addresses are a zeroed word for its kernels to count in, its inputs, then its buffers.
COUNTER_SLOT = 0


@dataclass
class Plan:
    launches: list[Launch] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    counts: bool = False  # a kernel uses the counter


@dataclass
class Layout:
    """A field as C lays it out, with each slot holding what is added to its value."""

    data: bytearray
    alignment: int
    slots: list[tuple[int, Slot]] = field(default_factory=list)  # with their byte offsets


def lay_out(item: Field) -> Layout:
    if isinstance(item, Fixed):
        data = struct.pack(item.format, item.value)
        return Layout(bytearray(data), len(data))
    if isinstance(item, TensorMap):
        return Layout(bytearray(struct.pack("q120x", item.offset)), 64, [(0, item)])
    if isinstance(item, Pointer):
        return Layout(bytearray(struct.pack("q", item.offset)), 8, [(0, item)])
    if not isinstance(item, tuple):
        return Layout(bytearray(8), 8, [(0, item)])
    if not item:
        return Layout(bytearray(1), 1)
    whole = Layout(bytearray(), 1)
    for member in map(lay_out, item):
        whole.data += bytes(-len(whole.data) % member.alignment)
        whole.slots += [(len(whole.data) + offset, slot) for offset, slot in member.slots]
        whole.data += member.data
        whole.alignment = max(whole.alignment, member.alignment)
    whole.data += bytes(-len(whole.data) % whole.alignment)
    return whole
