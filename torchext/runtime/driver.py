"""Loads, allocates and launches on a real GPU. The simulator replaces these functions."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from torchext.runtime import _launcher, compiler, torch_private
from torchext.runtime.params import Pointer, pointer_patch
from torchext.runtime.plan import Launch, Plan
from torchext.runtime.sizes import Tape


def new_selection_cache() -> Callable[..., tuple[list[Any], dict[Any, Any]]]:
    """Makes a cache with a list of selections and a dict of bindings for each recent key."""
    return functools.lru_cache(maxsize=1024)(lambda *key: ([], {}))


selections = new_selection_cache()
_loaded: set[compiler.KernelSource] = set()


def compile_ahead(launches: Sequence[Launch]) -> None:
    for launch in launches:
        if launch.source not in _loaded:
            compiler.start_compiling(launch.source)


@functools.cache
def _load(source: compiler.KernelSource, shared_bytes: int, device: int) -> _launcher.Kernel:
    _loaded.add(source)
    return _launcher.Kernel(device, compiler.cubin(source), source.name, shared_bytes)


def prepare(launch: Launch, tape: Tape, device: int) -> _launcher.Launch:
    """Compiles and loads the kernel if need be. `run` then only fills in values and launches."""
    tensor_maps = [
        _launcher.TensorMap(
            place=pointer_patch(offset, each.base, tape),
            element_bytes=each.element_bytes,
            sizes=list(map(tape.index, each.sizes)),
            byte_strides=list(map(tape.index, each.byte_strides)),
            box=list(map(tape.index, each.box)),
            span=tape.index(each.span),
        )
        for offset, each in launch.params.tensor_maps.items()
    ]
    return _launcher.Launch(
        kernel=_load(launch.source, launch.grid.shared_bytes, device),
        ctas_value=tape.index(launch.grid.ctas),
        threads=launch.grid.threads,
        parameter=launch.params.compile(tape),
        tensor_maps=tensor_maps,
        starts_early=launch.starts_early,
    )


_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2  # CUDA's handles


def current_stream(device: int) -> int:
    """Returns the handle of the stream to launch on.

    PyTorch's allocator takes all threads' default streams for one, and would hand a workspace to
    another thread while a kernel still uses it. The legacy stream is ordered with all of them.
    """
    stream = torch_private.current_raw_stream(device)
    if stream == _PER_THREAD_STREAM and _launcher.stream_identity(device, stream) is not None:
        return _LEGACY_STREAM
    return stream


def launch_order(device: int) -> tuple[int, int | None]:
    """Names the current stream and its capture. Launches with equal names always run in order."""
    stream = current_stream(device)
    return stream, _launcher.capture_identity(device, stream)


def empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: int
) -> torch.Tensor:
    if torch_private.current_cuda_device() == device:  # Inductor's way, in half the time
        return torch_private.empty_strided_cuda(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


# Takes a list of tensors and Nones. Gives a key for their kinds, their sizes, and their addresses.
signature = _launcher.signature_function(torch_private.dlpack_exchange_api)


_COUNTERS_OF_A_STREAM = 4096
_spare_counters: dict[int, list[int]] = collections.defaultdict(list)  # by device
_stream_counters: dict[tuple[int, int], tuple[int, None]] = {}  # by device and stream identity


def _new_counter(device: int, stream: int) -> int:
    first = _launcher.allocate_counters(device, stream, _COUNTERS_OF_A_STREAM)
    _spare_counters[device] += range(first + 4, first + 4 * _COUNTERS_OF_A_STREAM, 4)
    return first


def work_counter(device: int, stream: int) -> tuple[int, torch.Tensor | None]:
    """Returns the address of a zeroed word, which the kernel must leave so, and any owner of it.

    Launches on one stream never overlap, so they share a word and need no clearing. A graph can
    be replayed on any stream, so a captured launch gets a word of its own: a spare one for good,
    or else one that the graph has to clear on each replay.
    """
    if (identity := _launcher.stream_identity(device, stream)) is not None:
        if not (known := _stream_counters.get((device, identity))):
            known = _stream_counters[device, identity] = _new_counter(device, stream), None
        return known
    try:
        return _spare_counters[device].pop(), None
    except IndexError:
        owner = torch.zeros(1, dtype=torch.int32, device=device)
        return owner.data_ptr(), owner


class ReadyPlan(NamedTuple):
    device: int
    launches: list[Callable[..., None]]  # each one's `run`
    buffers: list[tuple[torch.dtype, bool]]  # each one's type, and whether it is zeroed
    results: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]  # picks them from those
    uses_work_counter: bool
    names: list[str]


def _picker(indices: list[int]) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def make_ready(plan: Plan, tape: Tape) -> tuple[_launcher.Formulas, ReadyPlan]:
    """Loads a plan's kernels. The formulas give each buffer's shape and then its strides."""
    compile_ahead(plan.launches[1:])
    prepared = [(each, prepare(each, tape, plan.device.index)) for each in plan.launches]
    prepared = [(each, ready) for each, ready in prepared if each.grid.ctas > 0]
    ready = ReadyPlan(
        device=plan.device.index,
        launches=[ready.run for _, ready in prepared],
        buffers=[(buffer.meta.dtype, buffer.zeroed) for buffer in plan.buffers],
        results=_picker([Pointer.to(each).slot - plan.first_buffer_slot for each in plan.results]),
        uses_work_counter=any(each.params.uses_work_counter for each, _ in prepared),
        names=[each.source.name for each, _ in prepared],
    )
    layouts = [sizes for each in plan.buffers for sizes in (each.meta.shape, each.meta.strides)]
    return tape.compile(layouts), ready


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
    plan: ReadyPlan, bound: tuple[bytes, Sequence[Any]], inputs: list[int], floats: Sequence[float]
) -> Sequence[torch.Tensor]:
    """Allocates and launches, given the formulas' values and the inputs' addresses."""
    device, launches, wanted, results, uses_work_counter, names = plan
    for watcher in _watchers:
        watcher(names)
    values, layouts = bound
    stream = current_stream(device)
    counter, _counter_owner = work_counter(device, stream) if uses_work_counter else (0, None)
    addresses, buffers, at = [counter, *inputs], [], 0
    for dtype, zeroed in wanted:
        buffers.append(buffer := empty(layouts[at], layouts[at + 1], dtype, device))
        addresses.append((buffer.zero_() if zeroed else buffer).data_ptr())
        at += 2
    for launch in launches:
        launch(stream, values, addresses, floats)
    return results(buffers)
