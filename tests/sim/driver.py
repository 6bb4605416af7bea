"""Stands in for torchext.runtime.driver, so that CPU tensors take a GPU's way through an op."""

import contextlib
import random
from dataclasses import dataclass
from unittest import mock

import torch

from tests import kernels
from tests.sim import machine
from torchext.runtime import device as devices
from torchext.runtime import driver, self_check
from torchext.runtime.compiler import KernelSource
from torchext.runtime.params import Pointer, TensorMap

CAPABILITIES = {"sm80": (8, 0), "sm90": (9, 0), "sm100": (10, 0), "sm103": (10, 3)}
COMPLETIONS = ("immediate", "late", "random")
_real_signature = driver.signature


@dataclass(frozen=True)
class Record:
    name: str
    ptx: str
    source: KernelSource
    counts: object  # as in core/machine.h


_WRITTEN_ARGUMENTS = {"ext_append_kv": 2}  # how many of its op's first tensors a kernel may write


class _Ready:
    """A launch as the launcher has it: each call brings the values of its sizes."""

    def __init__(self, simulation, launch, tape):
        self.simulation, self.source, self.grid = simulation, launch.source, launch.grid
        self.ptx, self.params = kernels.ptx(launch.source), launch.params.compile(tape)
        self.ctas = tape.index(launch.grid.ctas)
        self.tensor_maps = {
            offset: (
                each.base.slot,
                each.element_bytes,
                [
                    [tape.index(size) for size in sizes]
                    for sizes in ([each.base.offset], each.sizes, each.byte_strides, each.box)
                ],
            )
            for offset, each in launch.params.tensor_maps.items()
        }
        leaves = [member.value for member in launch.params.members]
        pointers = [each.base if isinstance(each, TensorMap) else each for each in leaves]
        self.slots = {each.slot for each in pointers if isinstance(each, Pointer)}

    def run(self, stream, values, addresses, floats):
        simulation, source, grid = self.simulation, self.source, self.grid
        params = bytearray(self.params.filled(values, addresses, floats))
        value_at = memoryview(values).cast("q")
        for offset, (slot, element_bytes, indices) in self.tensor_maps.items():
            (start,), sizes, strides, box = ([value_at[i] for i in each] for each in indices)
            row_bytes = box[0] * element_bytes
            swizzle = 0 if row_bytes > 128 else 64 if row_bytes == 64 else 128
            params[offset : offset + 128] = machine.tensor_map(
                addresses[slot] + start, element_bytes, sizes, strides, box, swizzle
            )
        assert grid.shared_bytes <= simulation.gpu.shared_bytes
        text, used = simulation.edit(source.name, self.ptx), {addresses[n] for n in self.slots}
        written = simulation.arguments[: _WRITTEN_ARGUMENTS.get(source.name, 0)]
        regions = [machine.region(t, writable=True) for t in written if t is not None]
        regions += simulation.regions
        counts = machine.run(
            text,
            source.name,
            (value_at[self.ctas],),
            grid.threads,
            grid.shared_bytes,
            [params],
            [region for region in regions if region[0] in used],
            simulation.next_schedule(-(-grid.threads // 32)),
            lambda: kernels.ptx_with_source_lines(source),
        )
        simulation.launches.append(Record(source.name, text, source, counts))


class Simulation:
    def __init__(self, gpu, seed, completion, starved, edit):
        self.gpu, self.completion, self.starved, self.edit = gpu, completion, starved, edit
        self.random = random.Random(seed)
        self.counter = torch.zeros(1, dtype=torch.int32)
        self.launches, self.regions, self.arguments = [], [], []

    def next_schedule(self, warps):
        one = self.random.randrange(warps)
        group = range(one - one % 4, one - one % 4 + 4)
        starved = self.random.choice([(), (one,), group]) if self.starved is None else self.starved
        completion = self.completion or self.random.choice(COMPLETIONS)
        seed = self.random.getrandbits(64)
        return machine.Schedule(seed, completion, tuple(starved), self.gpu.sms)

    def gpu_of(self, device):
        return self.gpu if device.type == "cpu" else None

    # The driver's functions.

    def signature(self, tensors):
        """A call starts here, so the tensors of the one before are no longer within reach."""
        self.regions = [machine.region(t, writable=False) for t in tensors if t is not None]
        self.arguments = tensors
        return _real_signature(tensors)

    def empty(self, shape, strides, dtype, device):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        tensor.untyped_storage().fill_(0xFF)
        self.regions.append(machine.region(tensor, writable=True))
        return tensor

    def work_counter(self, device, stream):
        if self.counter.any():
            raise machine.SimulationError("work counter", "a kernel did not leave it at zero")
        self.regions.append(machine.region(self.counter, writable=True))
        return self.counter.data_ptr(), None

    def current_stream(self, device):
        return 0

    def launch_order(self, device):
        return 0, None

    def prepare(self, launch, tape, device):
        return _Ready(self, launch, tape)


class Passes(dict):
    """Every self-check counts as passed."""

    def __contains__(self, key):
        return True

    def __missing__(self, key):
        return ""


@contextlib.contextmanager
def simulate(
    architecture,
    seed=0,
    completion=None,
    starved=None,
    sms=3,
    shared_bytes=None,
    edit=None,
):
    """Makes the CPU a GPU of that architecture.

    The seed orders the warps. For each launch it also chooses `completion` (one of COMPLETIONS)
    and `starved` (the warps that run only when no other can), unless they are given.
    `edit(name, ptx)` may change a kernel before it runs.
    """
    shared_bytes = shared_bytes or (99 if architecture == "sm80" else 227) * 1024
    gpu = devices.Gpu(f"a simulated {architecture}", CAPABILITIES[architecture], sms, shared_bytes)
    simulation = Simulation(gpu, seed, completion, starved, edit or (lambda name, ptx: ptx))
    names = ("signature", "empty", "work_counter", "current_stream", "launch_order", "prepare")
    with (
        mock.patch.multiple(
            driver,
            selections=driver.new_selection_cache(),
            **{n: getattr(simulation, n) for n in names},
        ),
        mock.patch.object(driver, "compile_ahead", lambda launches: None),  # PTX will do
        mock.patch.object(devices, "gpu_of", simulation.gpu_of),
        mock.patch.object(self_check, "failures", Passes()),
    ):
        yield simulation
