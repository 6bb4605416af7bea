"""What every op's plans are built with: slots, buffers and generated code."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from torchext.runtime.compiler import KernelSource, entry_point
from torchext.runtime.device import Gpu
from torchext.runtime.launch import COUNTER_SLOT, NULL, Buffer, Field, Launch, Plan, Pointer, i64
from torchext.runtime.specs import Spec, contiguous

# The members of a kernel's Config: types by their C++ names, and constants.
Config = dict[str, str | int | bool]

TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    **{getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
}

# Data that leaves L2 first spares what else is there, which saves about 3 microseconds. It also
# costs 5% of the bandwidth, so it pays up to this many bytes.
MOST_EVICTED_FIRST = 2**28


class Placed(NamedTuple):
    """A tensor, and the slot of its address."""

    slot: int
    spec: Spec
    offset: int = 0  # from that address, in bytes

    @property
    def strides(self) -> list[int]:
        """With zeros where it is broadcast."""
        return [0 if n == 1 else s for n, s in zip(self.spec.shape, self.spec.strides, strict=True)]

    def rows(self) -> Field:
        """A pointer, and the strides of the first three dimensions."""
        return (pointer(self), *i64(*self.strides[:3]))


def pointer(tensor: Placed | None) -> Field:
    return Pointer(tensor.slot, tensor.offset) if tensor else NULL


def _config_struct(members: Config) -> str:
    lines = [
        f"  using {name} = {value};"
        if isinstance(value, str)
        else f"  static constexpr {type(value).__name__} {name} = {str(value).lower()};"
        for name, value in members.items()
    ]
    return "\n".join(["struct Config {", *lines, "};", ""])


class PlanBuilder:
    def __init__(self, gpu: Gpu, inputs: Mapping[str, Spec | None]) -> None:
        present = [(name, tensor) for name, tensor in inputs.items() if tensor is not None]
        self.gpu, self.device, self.plan = gpu, present[0][1].device, Plan()
        self.inputs = {
            name: Placed(slot, t) for slot, (name, t) in enumerate(present, COUNTER_SLOT + 1)
        }

    def buffer(self, spec: Spec, zeroed: bool = False) -> Placed:
        self.plan.buffers.append(Buffer(spec.shape, spec.strides, spec.dtype, zeroed))
        return Placed(COUNTER_SLOT + len(self.inputs) + len(self.plan.buffers), spec)

    def workspace(self, shape: Sequence[int], dtype: torch.dtype, zeroed: bool = False) -> Placed:
        return self.buffer(contiguous(shape, dtype, self.device), zeroed)

    def launch(
        self,
        name: str,
        header: str,
        kernel: str,
        definitions: str,
        config: Config,
        parameter: Field,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        resident: int = 1,
    ) -> None:
        """`kernel` is a struct in `header`. It takes the Config, if there is one."""
        if config:
            definitions, kernel = definitions + _config_struct(config), f"{kernel}<Config>"
        code = f'#include "{header}"\nusing namespace ext;\n{definitions}'
        source = KernelSource(
            name, code + entry_point(name, kernel, threads, cluster, resident), self.gpu.target
        )
        self.plan.launches.append(Launch(source, blocks, threads, shared_bytes, parameter))
