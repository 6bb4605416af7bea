"""Readies launches on a real GPU."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchext.runtime import _launcher, compiler
from torchext.runtime.launch import (
    Buffer,
    FloatArgument,
    IntArgument,
    Launch,
    Plan,
    Pointer,
    TensorMap,
    lay_out,
)

Ready = _launcher.Launch

# What the ops have checked or readied, by all that it depends on.
prepared: dict[tuple[Any, ...], Any] = {}
_MOST_PREPARED = 4096


_loaded: set[compiler.KernelSource] = set()


def compile_ahead(launches: Sequence[Launch]) -> None:
    for launch in launches:
        if launch.kernel not in _loaded:
            compiler.start_compiling(launch.kernel)


@functools.cache
def _load(source: compiler.KernelSource, shared_bytes: int, device: int) -> _launcher.Kernel:
    _loaded.add(source)
    return _launcher.Kernel(device, compiler.cubin(source), source.name, shared_bytes)


def prepare(launch: Launch, device: int) -> Ready:
    """Compiles and loads the kernel if need be. `run` then only fills the slots and launches."""
    layout = lay_out(launch.parameter)

    def patches(kind: type) -> list[tuple[int, int]]:
        return [(offset, slot.slot) for offset, slot in layout.slots if type(slot) is kind]

    tensor_maps = [
        _launcher.TensorMap(
            (offset, m.slot), m.element_bytes, m.sizes, m.byte_strides, m.box, m.is_small
        )
        for offset, m in layout.slots
        if isinstance(m, TensorMap)
    ]
    return Ready(
        _load(launch.kernel, launch.shared_bytes, device),
        launch.blocks,
        launch.threads,
        bytes(layout.data),
        patches(Pointer),
        patches(IntArgument),
        patches(FloatArgument),
        tensor_maps,
    )


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: int
) -> torch.Tensor:
    if torch._C._cuda_getDevice() == device:  # Inductor's way, in half the time
        return torch._C._dynamo.guards._empty_strided_cuda(shape, strides, dtype)  # type: ignore[attr-defined]
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


# Takes a list of tensors and Nones. Gives a key for all that a plan depends on, and the addresses.
signature = functools.partial(_launcher.signature, vars(torch.Tensor)["__dlpack_c_exchange_api__"])


_COUNTERS_OF_A_STREAM = 4096
_spare_counters: dict[int, list[int]] = collections.defaultdict(list)  # by device


_stream_counters: dict[tuple[int, int], int] = {}  # by device and the stream's identity


def _new_counter(device: int, stream: int) -> int:
    first = _launcher.allocate_counters(device, stream, _COUNTERS_OF_A_STREAM)
    _spare_counters[device] += range(first + 4, first + 4 * _COUNTERS_OF_A_STREAM, 4)
    return first


def work_counter(device: int, stream: int) -> tuple[int, torch.Tensor | None]:
    """The address of a zeroed word, which the kernel must leave zeroed, and its owner if any.

    Launches on one stream never overlap, so they share a word and need no clearing. A graph can
    be replayed on any stream, so a captured launch gets a word of its own: a spare one for good,
    or else one that the graph has to clear on each replay.
    """
    if (identity := _launcher.stream_identity(device, stream)) is not None:
        if (device, identity) not in _stream_counters:
            _stream_counters[device, identity] = _new_counter(device, stream)
        return _stream_counters[device, identity], None
    try:
        return _spare_counters[device].pop(), None
    except IndexError:
        owner = torch.zeros(1, dtype=torch.int32, device=device)
        return owner.data_ptr(), owner


class ReadyPlan(NamedTuple):
    device: int
    launches: list[Ready]
    buffers: list[Buffer]
    counts: bool
    names: list[str]


def remember(key: tuple[Any, ...], plan: Plan, device: int) -> ReadyPlan:
    if len(prepared) >= _MOST_PREPARED:
        prepared.clear()
    compile_ahead(plan.launches[1:])
    compiled = [(prepare(launch, device), launch.blocks) for launch in plan.launches]
    launches = [launch for launch, blocks in compiled if blocks]
    names = [launch.kernel.name for launch in plan.launches if launch.blocks]
    ready = prepared[key] = ReadyPlan(device, launches, plan.buffers, plan.counts, names)
    return ready


_watchers: list[Callable[[list[str]], None]] = []


@contextlib.contextmanager
def before_launches(watcher: Callable[[list[str]], None]) -> Iterator[None]:
    """Calls it with the names of the kernels, already compiled, that any thread is to launch."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()


@contextlib.contextmanager
def watching() -> Iterator[list[str]]:
    """Collects the names of the kernels that any thread launches."""
    names: list[str] = []
    with before_launches(names.extend):
        yield names


def run(
    plan: ReadyPlan, inputs: list[int], ints: Sequence[int], floats: Sequence[float]
) -> list[torch.Tensor]:
    """Takes the inputs' addresses. Returns the buffers."""
    device, launches, wanted, counts, names = plan
    for watcher in _watchers:
        watcher(names)
    stream = current_stream(device)
    counter, _counter_owner = work_counter(device, stream) if counts else (0, None)
    addresses, buffers = [counter, *inputs], []
    for shape, strides, dtype, zeroed in wanted:
        buffers.append(buffer := empty(shape, strides, dtype, device))
        addresses.append((buffer.zero_() if zeroed else buffer).data_ptr())
    for launch in launches:
        launch.run(stream, addresses, ints, floats)
    return buffers
