"""Stands in for torchext.runtime.driver, so that CPU tensors take a GPU's way through an op."""

import contextlib
import random
import struct
from dataclasses import dataclass
from unittest import mock

import torch

from tests import kernels
from tests.sim import machine
from torchext.runtime import device as devices
from torchext.runtime import driver, verdicts
from torchext.runtime.compiler import KernelSource
from torchext.runtime.launch import IntArgument, Pointer, TensorMap, lay_out

CAPABILITIES = {"sm80": (8, 0), "sm90": (9, 0), "sm100": (10, 0), "sm103": (10, 3)}
COMPLETIONS = ("immediate", "late", "random")
_real_signature = driver.signature


@dataclass(frozen=True)
class Record:
    name: str
    ptx: str
    source: KernelSource
    instructions: int


class _Ready:
    def __init__(self, simulation, launch):
        self.simulation, self.launch = simulation, launch
        self.ptx = kernels.ptx(launch.kernel)

    def run(self, stream, addresses, ints, floats):
        simulation, launch = self.simulation, self.launch
        layout, used = lay_out(launch.parameter), set()
        for offset, slot in layout.slots:
            if isinstance(slot, Pointer | TensorMap):
                used.add(addresses[slot.slot])
                address = addresses[slot.slot] + slot.offset
            if isinstance(slot, TensorMap):
                shape = slot.sizes, slot.byte_strides, slot.box
                swizzle = 64 if slot.box[0] * slot.element_bytes == 64 else 128
                value = machine.tensor_map(address, slot.element_bytes, *shape, swizzle)
            elif isinstance(slot, Pointer):
                value = struct.pack("Q", address)
            elif isinstance(slot, IntArgument):
                value = struct.pack("q", ints[slot.slot])
            else:
                value = struct.pack("d", floats[slot.slot])
            layout.data[offset : offset + len(value)] = value
        assert launch.shared_bytes <= simulation.gpu.shared_bytes
        text = simulation.edit(launch.kernel.name, self.ptx)
        instructions = machine.run(
            text,
            launch.kernel.name,
            (launch.blocks,),
            launch.threads,
            launch.shared_bytes,
            [layout.data],
            [region for region in simulation.regions if region[0] in used],
            simulation.next_schedule(-(-launch.threads // 32)),
            lambda: kernels.ptx_with_source_lines(launch.kernel),
        )
        simulation.launches.append(Record(launch.kernel.name, text, launch.kernel, instructions))


class Simulation:
    def __init__(self, gpu, seed, completion, starved, edit):
        self.gpu, self.completion, self.starved, self.edit = gpu, completion, starved, edit
        self.random = random.Random(seed)
        self.counter = torch.zeros(1, dtype=torch.int32)
        self.launches, self.regions = [], []

    def next_schedule(self, warps):
        one = self.random.randrange(warps)
        group = range(one - one % 4, one - one % 4 + 4)
        starved = self.random.choice([(), (one,), group]) if self.starved is None else self.starved
        completion = self.completion or self.random.choice(COMPLETIONS)
        seed = self.random.getrandbits(64)
        return machine.Schedule(seed, completion, tuple(starved), self.gpu.multiprocessors)

    def gpu_of(self, device):
        return self.gpu if device.type == "cpu" else None

    # The driver's functions.

    def signature(self, tensors):
        """A call starts here, so the tensors of the one before are no longer within reach."""
        self.regions = [machine.region(t, writable=False) for t in tensors if t is not None]
        return _real_signature(tensors)

    def empty(self, shape, strides, dtype, device):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        tensor.untyped_storage().fill_(0xFF)
        self.regions.append(machine.region(tensor, writable=True))
        return tensor

    def work_counter(self, device, stream):
        assert not self.counter.any(), "a kernel did not leave the work counter at zero"
        self.regions.append(machine.region(self.counter, writable=True))
        return self.counter.data_ptr(), None

    def current_stream(self, device):
        return 0

    def prepare(self, launch, device):
        return _Ready(self, launch)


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
    multiprocessors=3,
    shared_bytes=None,
    edit=None,
):
    """Makes the CPU a GPU of that architecture.

    The seed orders the warps. For each launch it also chooses `completion` (one of COMPLETIONS)
    and `starved` (the warps that run only when no other can), unless they are given.
    `edit(name, ptx)` may change a kernel before it runs.
    """
    shared_bytes = shared_bytes or (99 if architecture == "sm80" else 227) * 1024
    gpu = devices.Gpu(
        f"a simulated {architecture}", CAPABILITIES[architecture], multiprocessors, shared_bytes
    )
    simulation = Simulation(gpu, seed, completion, starved, edit or (lambda name, ptx: ptx))
    names = ("signature", "empty", "work_counter", "current_stream", "prepare")
    with (
        mock.patch.multiple(driver, prepared={}, **{n: getattr(simulation, n) for n in names}),
        mock.patch.object(driver, "compile_ahead", lambda launches: None),  # PTX will do
        mock.patch.object(devices, "gpu_of", simulation.gpu_of),
        mock.patch.object(verdicts, "failures", Passes()),
    ):
        yield simulation
