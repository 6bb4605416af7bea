"""Counts what Blackwell's kernels do, with no GPU: `python -m benchmarks.blackwell_model`.

Attention's counts come from the machine code, and the GEMMs' from the simulator. They leave out
latencies, bank conflicts and every wait, so they rank designs and give no speed.
"""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests import sass
from tests.attention.planning import empty_call, planned, planned_backward
from tests.gemm.grouped.accuracy import offsets, random_layer
from tests.planning import B200, B300
from tests.sass import Instruction
from tests.sim import simulate
from torchext.quant.standard import quantize_weight
from torchext.runtime import compiler
from torchext.runtime.plan import Launch, Plan

SHARED_BYTES_PER_CYCLE = 128
CYCLES_PER_COLUMN = 0.5  # of an MMA, in every kind
GEMM_KINDS = [(torch.bfloat16,) * 2, ("mxfp8", "mxfp8"), ("mxfp8", "mxfp4"), ("mxfp4", "mxfp4")]
SCALED_FORMATS = ["fp8_row", "fp8_block", "nvfp4"]
MMAS_PER_STEP = 5 * 8  # of 128 x 128 x 16
OPERAND_BYTES = 128 * 16 * 2
GRADIENT_WARPS, EPILOGUE_WARPS = 8, 4


def tensor_core_launch(plan: Plan) -> Launch:
    return next(each for each in plan.launches if each.source.name.startswith("ext_flex_attn"))


def _places(code: list[Instruction], pattern: str) -> list[int]:
    return [i for i, each in enumerate(code) if re.match(pattern, each.opcode)]


def _arrival_after(code: list[Instruction], place: int) -> int:
    return next(i for i in _places(code, r"SYNCS\.ARRIVE") if i > place)


def _shortest_with_loads(code: list[Instruction], end: int, loads: int) -> list[Instruction]:
    paths = (sass.shortest_path(code, start, end) for start in _places(code, "LDTM"))
    return min((path for path in paths if len(_places(path, "LDTM")) == loads), key=len)


def softmax_path(code: list[Instruction]) -> list[Instruction]:
    """Returns the shortest way from the load of a block's scores to handing on the last of P."""
    end = _arrival_after(code, _places(code, "STTM.*x16")[-1])
    return _shortest_with_loads(code, end, loads=4)


class ForwardCost(NamedTuple):
    """Of a thread's 128 scores."""

    early_hand_over: int  # the cycle of three quarters of P
    last_hand_over: int
    hardware_exponentials: int
    instructions: int


def forward_cost(code: list[Instruction]) -> ForwardCost:
    path = softmax_path(code)
    cycles = [0, *itertools.accumulate(each.stall for each in path)]
    early, last = (cycles[i] for i in _places(path, r"SYNCS\.ARRIVE"))
    return ForwardCost(early, last, len(_places(path, r"MUFU\.EX2")), len(path))


class BackwardCost(NamedTuple):
    """Of a step of 128 x 128 with all three gradients, in cycles of shared memory."""

    mma_operands: int
    d_scores: int
    dq: int  # written, and read by the bulk additions
    statistics: int  # lse and the row sums of O dO, which each warp reads for its columns
    instructions_per_score: float

    @property
    def tiles(self) -> int:
        return self.mma_operands + self.d_scores + self.dq


def _shared_cycles(path: list[Instruction], pattern: str) -> int:
    """A cycle moves one word for each lane."""
    words = {"": 1, ".64": 2, ".128": 4, ".16.M88.4": 4}
    return sum(words[re.sub(r"^\w+", "", path[i].opcode)] for i in _places(path, pattern))


def backward_cost(code: list[Instruction]) -> BackwardCost:
    # The first step's S comes before the loop, and the loop ends with the next tile's.
    mmas = _places(code, "UTCHMMA")
    step = sass.shortest_path(code, mmas[0], mmas[-9])
    operands = [step[i].operands[:2] for i in _places(step, "UTCHMMA")]
    assert len(operands) == MMAS_PER_STEP, "ptxas has laid the loop out in another order"
    in_shared = sum(each.startswith("gdesc") for pair in operands for each in pair)
    gradients = _shortest_with_loads(
        code, _arrival_after(code, _places(code, "STSM")[-1]), loads=16
    )
    epilogue = _shortest_with_loads(code, _places(code, "UBLKRED")[-1], loads=16)
    return BackwardCost(
        mma_operands=in_shared * OPERAND_BYTES // SHARED_BYTES_PER_CYCLE,
        d_scores=GRADIENT_WARPS * _shared_cycles(gradients, "STS"),
        dq=2 * EPILOGUE_WARPS * _shared_cycles(epilogue, "STS"),
        statistics=GRADIENT_WARPS * _shared_cycles(gradients, "LDS"),
        instructions_per_score=len(gradients) * 32 * GRADIENT_WARPS / 128**2,
    )


class GemmCost(NamedTuple):
    l2_bytes_per_cycle: float  # of an SM's tensor cores, on full tiles
    stages: int
    most_padding: int  # of a group, in rows; or along K, if the groups divide that


def _gemm_cost(multiply: Callable[[int], object], mma_columns_per_row: float) -> GemmCost:
    """`multiply` takes one group of so many rows."""
    sizes = 512, 1, 15, 113, 257, 529
    with simulate("sm100") as simulation:
        for size in sizes:
            multiply(size)
    launches = [each for each in simulation.launches if each.name.endswith("_gemm_sm100")]
    padded = [each.counts.mma_columns / mma_columns_per_row for each in launches]
    full = launches[0]
    return GemmCost(
        l2_bytes_per_cycle=full.counts.loaded_bytes / (full.counts.mma_columns * CYCLES_PER_COLUMN),
        stages=int(re.findall(r"kStages = (\d+)", full.source.code)[0]),
        most_padding=max(round(rows) - size for rows, size in zip(padded, sizes, strict=True)),
    )


def m_grouped_cost(x_kind: str | torch.dtype, w_kind: str | torch.dtype) -> GemmCost:
    k_size = 256
    k_per_mma = 16 if x_kind == torch.bfloat16 else 64 if x_kind == w_kind == "mxfp4" else 32
    return _gemm_cost(
        lambda size: random_layer("cpu", [size], 256, k_size, x_kind, w_kind).run(),
        mma_columns_per_row=2 * k_size / k_per_mma,
    )


def quantized_tokens_cost(format: str) -> GemmCost:
    """Rows past the group make even a short one's call one of many tokens."""
    k_size = 256
    data, name, scale, row_scale = quantize_weight(
        torch.ones(1, 1, 256, k_size), format
    ).for_gemms()
    x = torch.ones(1024, k_size, dtype=torch.bfloat16)
    weights = {"w": data.mT, "w_scale": scale, "format": name, "row_scale": row_scale}
    return _gemm_cost(
        lambda size: torch.ops.ext.ragged_matmul(
            x, offs=offsets([size]), **weights, quantize_x=True
        ),
        mma_columns_per_row=2 * k_size / (64 if format == "nvfp4" else 32),
    )


def k_grouped_cost(in_mxfp8: bool) -> GemmCost:
    def multiply(size: int) -> object:
        x = torch.ones(size, 256, dtype=torch.bfloat16)
        op = torch.ops.ext.mx_quantized_product if in_mxfp8 else torch.ops.ext.ragged_outer
        return op(x.T, x, offsets([size]))

    return _gemm_cost(multiply, mma_columns_per_row=2 * 256 / (32 if in_mxfp8 else 16))


def _machine_code(plan: Plan) -> list[Instruction]:
    return sass.disassemble(compiler.cubin(tensor_core_launch(plan).source))


if __name__ == "__main__":
    print(f"NVRTC {compiler.compiler_version()}, bf16, dim 128")
    for gpu in (B200, B300):
        print(gpu.target, forward_cost(_machine_code(planned(empty_call(), gpu))))
        print(gpu.target, backward_cost(_machine_code(planned_backward(empty_call(), gpu))))
    for x_kind, w_kind in GEMM_KINDS:
        print(f"M-grouped, {x_kind} x {w_kind}", m_grouped_cost(x_kind, w_kind))
    for format in SCALED_FORMATS:
        print(f"M-grouped, quantize_x, {format}", quantized_tokens_cost(format))
    print("K-grouped, bf16", k_grouped_cost(in_mxfp8=False))
    print("K-grouped, mxfp8", k_grouped_cost(in_mxfp8=True))
