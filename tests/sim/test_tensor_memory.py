"""What the simulator reports about a kernel that misuses tensor memory."""

import pytest
import torch

from tests.sim import SimulationError, probes, simulate
from torchext.runtime.compiler import KernelSource
from torchext.runtime.params import Pointer

KERNEL = """
#include "sm100/tmem.cuh"
using namespace ext;
using namespace sm100;
struct Shared { Tile<128, 64> tile; Barrier done; Tmem<64, 4> memory; };
extern "C" __global__ void probe(float* out) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) shared.done.init(1);
  for (int i = threadIdx.x; i < 8192; i += 128) reinterpret_cast<u16*>(&shared.tile)[i] = 0x3f80;
  fence_async_proxy();
  shared.memory.allocate();
  __syncthreads();
  fence_after_barrier();
  if (threadIdx.x == 0) {
    const u64 ones = with_contiguous_k(shared.tile.address(0, 0));
    mma_ss<kHalves>(shared.memory.first(), ones, ones,
                    float_mma_descriptor<bf16>(32, false), false);
    tcgen05_commit(shared.done);
  }
  shared.done.wait(0); fence_after_barrier();
  WholeRow<32> row;
  load(row, shared.memory.own_lanes());
  out[threadIdx.x] = row.values[31];
  fence_before_barrier();
  shared.memory.free();
}"""
FAULTS = [
    ("shared.done.wait(0);", "", "unfinished (write|read): .* tensor memory"),
    ("wait(0); fence_after_barrier();", "wait(0);", "unfinished write: .* tensor memory"),
    ("fence_before_barrier();", "", "unfinished read: .*tcgen05.dealloc"),
    ("fence_async_proxy();", "", "missing proxy fence"),
    ("load(row, ", "load_row((u32*)row.values, ", "busy register"),
    ("own_lanes()", "first()", "out of bounds: .* cannot start at lane 0"),
    ("own_lanes()", "own_lanes() + 33", "out of bounds: .* not allocated"),
    ("shared.memory.free();", "", "bad allocation: .* without freeing"),
    ("shared.memory.free();", "free_columns<32>(0);", "bad allocation: .* no 32 columns"),
    ("memory.allocate();", "memory.allocate(), shared.memory.allocate();", "bad allocation"),
    ("(32, false)", "(24, false)", "bad descriptor"),
    ("ones, ones", "ones, ones ^ 1ull << 46", "bad descriptor"),
]


def run(code):
    with simulate("sm100"):
        source = KernelSource("probe", code, "sm_100a")
        return probes.launch(source, Pointer(1), torch.zeros(1), (128,), shared_bytes=17408)


def test_the_kernel_as_it_stands():
    assert (run(KERNEL) == 16).all()


def test_unwritten_cells_hold_nan():
    assert run(KERNEL.replace("own_lanes()", "own_lanes() + 32")).isnan().all()


@pytest.mark.parametrize(("right", "wrong", "report"), FAULTS)
def test_a_fault_is_reported(right, wrong, report):
    assert KERNEL.count(right) == 1
    with pytest.raises(SimulationError, match=report):
        run(KERNEL.replace(right, wrong))
