"""Runs one launch of a PTX kernel on CPU tensors."""

import contextlib
import ctypes
import functools
import re
from dataclasses import dataclass
from pathlib import Path

from tests.sim import build, ptx

MOST_SHARED_BYTES = 227 * 1024


class SimulationError(AssertionError):
    """`annotate` improves the message. It is slow, and nobody reads a mutant's report."""

    def __init__(self, kind, message, annotate=str):
        super().__init__(kind, message)
        self.kind, self._annotated = kind, functools.cache(lambda: annotate(message))

    def __str__(self):
        return f"{self.kind}: {self._annotated()}"


@dataclass(frozen=True)
class Schedule:
    seed: int = 0
    completion: str = "random"  # of asynchronous copies; or "immediate", or "late"
    starved: tuple = ()  # warps of each block that run only when no other can
    resident_blocks: int = 3
    most_instructions: int = 2 * 10**9
    strict_order: bool = True


def region(tensor, writable):
    """From a tensor's first element to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size() * bool(tensor.numel()), writable


def tensor_map(address, element_bytes, sizes, byte_strides, box, swizzle_bytes):
    core = build.core()
    try:
        return core.encode_tensor_map(
            address, element_bytes, sizes, byte_strides, box, swizzle_bytes
        )
    except core.Fault as fault:
        raise SimulationError(*fault.args) from None


@functools.lru_cache(maxsize=32)
def _load(text, name):
    kernel = ptx.parse(text, name)
    registers = (
        kernel.registers,
        kernel.constants,
        kernel.shared_addresses,
        kernel.special_registers,
    )
    return kernel, build.core().Program(kernel.statements, *registers, kernel.sizes["local"])


def _with_lines(message, text, annotated):
    """`annotated` has the same statements as `text`, and their source lines."""
    lines, sources = text.splitlines(), {}
    with contextlib.suppress(ptx.UnknownPtx):
        pairs = zip(ptx.source_lines(text), ptx.source_lines(annotated), strict=False)
        sources = {line: chain for (line, _, _), (_, _, chain) in pairs}

    def describe(match):
        line = int(match[1])
        code = " ".join(lines[line - 1].split())
        code = code if len(code) < 200 else f"{code[:200]}..."
        places = [f"{Path(path).name}:{number}" for path, number in sources.get(line, ())]
        return f"PTX line {line} `{code}` ({' in '.join(places) or 'source unknown'})"

    return re.sub(r"<line (\d+)>", describe, message)


def _parameter_bytes(kernel, arguments):
    data = bytearray(kernel.sizes["param"])
    given, taken = [len(value) for value in arguments], [size for _, size in kernel.parameters]
    if given != taken:
        raise SimulationError("bad launch", f"parameters of {given} bytes, for {taken}")
    for (offset, size), value in zip(kernel.parameters, arguments, strict=True):
        data[offset : offset + size] = value
    return bytes(data)


def run(text, name, grid, threads, shared_bytes, arguments, regions, schedule, annotate=None):
    """`arguments` has each parameter's bytes. `annotate()` gives the PTX with source lines.

    Returns the Counts of core/machine.h.
    """
    core = build.core()
    try:
        kernel, program = _load(text, name)
        shared_end = kernel.shared_end + shared_bytes
        fits = shared_end - ptx.FIRST_SHARED_ADDRESS <= MOST_SHARED_BYTES
        if not fits or threads > kernel.most_threads or grid[0] % kernel.cluster_size or 0 in grid:
            problem = f"grid {grid}, {threads} threads, {shared_bytes} bytes of shared memory"
            raise SimulationError("bad launch", problem)
        tables = [(ctypes.addressof(table), len(table), False) for table in kernel.tables]
        launch = core.Launch(
            (*grid, 1, 1)[:3],
            threads,
            kernel.cluster_size,
            shared_end,
            _parameter_bytes(kernel, arguments),
            [core.Region(*extent) for extent in (*regions, *tables)],
        )
        order = core.Schedule(
            schedule.seed,
            core.Completion.__members__[schedule.completion],
            sum(1 << warp for warp in schedule.starved),
            schedule.resident_blocks,
            schedule.most_instructions,
            schedule.strict_order,
        )
        return core.run(program, launch, order)
    except core.Fault as fault:
        kind, message = fault.args
    except ptx.UnknownPtx as error:
        kind, message = "unknown instruction", str(error)
    raise SimulationError(
        kind, message, lambda plain: _with_lines(plain, text, annotate() if annotate else text)
    )
