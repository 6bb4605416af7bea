"""A plan: the launches and the buffers of a call, as plain data. Making one touches no GPU."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torchext.runtime import compiler
from torchext.runtime.compiler import KernelSource
from torchext.runtime.device import Gpu
from torchext.runtime.kernel import Config, Grid, Kernel
from torchext.runtime.params import Layout, lay_out
from torchext.runtime.tensor_meta import TensorMeta, contiguous


class Launch(NamedTuple):
    source: KernelSource
    grid: Grid
    params: Layout
    starts_early: bool = False  # the kernel itself then waits for the one before it


class Buffer(NamedTuple):
    """A result or a workspace, which is allocated for each call."""

    meta: TensorMeta
    zeroed: bool


def _config_struct(config: Config) -> str:
    def declaration(name: str, value: str | int | bool) -> str:
        if isinstance(value, str):
            return f"  using {name} = {value};\n"
        kind = "bool" if isinstance(value, bool) else "int"
        return f"  static constexpr {kind} {name} = {str(value).lower()};\n"

    return f"struct Config {{\n{''.join(declaration(*each) for each in config.items())}}};\n"


def _source(kernel: Kernel, grid: Grid, params: Layout, target: str) -> KernelSource:
    config = kernel.config()
    if grid.shared_bytes:
        config = config | {"kSharedBytes": grid.shared_bytes}
    cluster = f" __cluster_dims__({grid.cluster})" if grid.cluster > 1 else ""
    run = "run_ahead_of_previous" if kernel.runs_ahead else "run_after_previous"
    if kernel.is_independent():
        run = "run_beside_previous"
    run += f"<Kernel{''.join(f', {offset}' for offset in params.tensor_maps)}>"
    code = (
        f'#include "common/launch.cuh"\n#include "common/params.cuh"\n'
        f'#include "{kernel.header}"\nusing namespace ext;\n'
        f"{kernel.definitions()}{_config_struct(config)}"
        f"using Kernel = {kernel.instantiation()};\nusing Params = Kernel::Params;\n"
        f"{params.assertions()}"
        'extern "C" __global__ void '
        f"__launch_bounds__({grid.threads}, {grid.ctas_per_sm}){cluster}\n"
        f"{kernel.symbol()}(const __grid_constant__ Params params) {{ {run}(params); }}\n"
    )
    launch = {"threads": grid.threads, "cluster": grid.cluster, "ctas_per_sm": grid.ctas_per_sm}
    return KernelSource(
        name=kernel.symbol(),
        code=code,
        target=target,
        line_info=compiler.dump_folder() is not None,
        config=json.dumps(launch | config, indent=1, default=int),
    )


@dataclass
class Plan:
    gpu: Gpu
    device: torch.device
    first_buffer_slot: int
    launches: list[Launch] = field(default_factory=list)
    kernels: list[type[Kernel]] = field(default_factory=list)  # of those launches
    buffers: list[Buffer] = field(default_factory=list)
    results: Sequence[TensorMeta] = ()  # among the buffers
    is_host_bound: bool = False  # so that one more launch costs ten microseconds or more

    def buffer(self, meta: TensorMeta, zeroed: bool = False) -> TensorMeta:
        """Has each call allocate such a tensor."""
        placed = meta._replace(slot=self.first_buffer_slot + len(self.buffers))
        self.buffers.append(Buffer(placed, zeroed))
        return placed

    def workspace(
        self, shape: Sequence[int], dtype: torch.dtype, zeroed: bool = False
    ) -> TensorMeta:
        return self.buffer(contiguous(shape, dtype, self.device), zeroed)

    def launch(self, kernel: Kernel) -> None:
        """Appends a launch. One without CTAs is only compiled."""
        assert self.gpu.generation in kernel.gpus, f"{self.gpu.name} lacks {kernel.name}"
        grid, params = kernel.grid(), lay_out(kernel.params())
        if grid.ctas >= 2**31:
            raise ValueError(
                f"the tensors are too large: {kernel.name} would need {grid.ctas} CTAs, and a "
                "launch has fewer than 2**31"
            )
        source = _source(kernel, grid, params, self.gpu.target)
        self.launches.append(Launch(source, grid, params, self.gpu.has_dependent_launch))
        self.kernels.append(type(kernel))
