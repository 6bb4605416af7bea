"""The record that describes a kernel: its header, GPUs, limits, config, parameters and examples."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from torchext.runtime.args import OpArgs
from torchext.runtime.device import GENERATIONS, Gpu
from torchext.runtime.params import Struct

# The members of a kernel's Config: types by their C++ names, and constants.
Config = dict[str, str | int | bool]

CPP_TYPES = {
    torch.bool: "bool",
    torch.float8_e4m3fn: "e4m3",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float64: "f64",
    **{getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
}

# Loading with L2's evict-first policy spares what else is there, which saves about 3 microseconds.
# It also costs 5% of the bandwidth, so it pays up to this many bytes.
MAX_EVICT_FIRST_BYTES = 2**28


class Grid(NamedTuple):
    ctas: int
    threads: int
    shared_bytes: int = 0  # the Config gets it as kSharedBytes
    cluster: int = 1
    ctas_per_sm: int = 1  # registers are capped so that these fit


class Example(NamedTuple):
    """A call, on CPU tensors, that reaches a kernel on each GPU that has it."""

    name: str
    op: str
    args: OpArgs
    tolerance: float = 0  # for each row, in proportion to its norm; zero asks for equal bits


TILES_PER_CTA = 3  # of an example, since a persistent CTA's pipelines run on from tile to tile
ROUNDED = 2**-8  # the error of a bf16 result

KERNELS: list[type["Kernel"]] = []


class Kernel(abc.ABC):
    """A subclass with a `name` is a kernel's record, and an instance is one launch of it."""

    name: ClassVar[str]
    summary: ClassVar[str]  # for the support table
    header: ClassVar[str]  # in csrc/
    struct: ClassVar[str]  # there, with `Params` and `run`; a template if there is a Config
    gpus: ClassVar[tuple[str, ...]] = GENERATIONS
    # For a kernel that has not run on hardware: the self-check that a GPU has to pass first.
    self_check: ClassVar[str | None] = None
    # Whether `run` starts while the previous launch may still run, and then waits for it itself.
    runs_ahead: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KERNELS.append(cls)

    @classmethod
    def limitation(cls, problem: Any) -> str | None:
        """Returns why the kernel cannot take a checked problem, or None."""
        return None

    @staticmethod
    @abc.abstractmethod
    def examples(sms: int) -> Iterator[Example]:
        """Yields calls for a GPU of so many SMs. The first is the most usual."""

    def symbol(self) -> str:
        """Returns the name that profilers show."""
        return self.name

    def is_independent(self) -> bool:
        """Says whether it may run beside the plan's previous launch (csrc/common/launch.cuh)."""
        return False

    def instantiation(self) -> str:
        """Returns the C++ type to run."""
        return f"{self.struct}<Config>" if self.config() else self.struct

    def definitions(self) -> str:
        """Returns generated C++ that the Config refers to."""
        return ""

    def config(self) -> Config:
        return {}

    @abc.abstractmethod
    def params(self) -> Struct: ...

    @abc.abstractmethod
    def grid(self) -> Grid: ...


_Kernel = TypeVar("_Kernel", bound=type[Kernel])


def first_kernel(kernels: Sequence[_Kernel], gpu: Gpu, problem: Any) -> _Kernel | None:
    """Returns the first kernel that the GPU has and that takes the problem, or None."""
    present = (kernel for kernel in kernels if gpu.generation in kernel.gpus)
    return next((kernel for kernel in present if kernel.limitation(problem) is None), None)


def choose_kernel(op: str, kernels: Sequence[_Kernel], gpu: Gpu, problem: Any) -> _Kernel:
    """As `first_kernel`, but raises with each kernel's reason if there is none."""
    if kernel := first_kernel(kernels, gpu, problem):
        return kernel
    reasons = [f"{k.name} {k.limitation(problem)}" for k in kernels if gpu.generation in k.gpus]
    raise NotImplementedError(
        f"ext::{op}: no kernel takes this call on {gpu.name}: {'; '.join(reasons)}"
    )
