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
    mma_ss<kF16>(shared.memory.first(), ones, ones,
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


PAIR = """
#include "sm100/tmem.cuh"
#include "sm90/cluster.cuh"
using namespace ext;
using namespace sm100;
struct Shared { Tile<128, 64> tile; Barrier done; u32 tmem[2]; };
extern "C" __global__ __cluster_dims__(2) void probe(float* out) {
  Shared& shared = dynamic_shared<Shared>();
  const int rank = rank_in_pair();
  u32& tmem = shared.tmem[0];
  if (threadIdx.x == 0) shared.done.init(1);
  u16* values = reinterpret_cast<u16*>(&shared.tile);
  for (int i = threadIdx.x; i < 8192; i += 128) values[i] = rank ? 0x4000 : 0x3f80;
  fence_async_proxy();
  if (warp_index() == 0) allocate_columns<32, kPair>(tmem);
  sync_cluster<true>(); /* filled */
  fence_after_barrier();
  if (threadIdx.x == 0 && rank == 0) {
    const u32 descriptor = for_pair(float_mma_descriptor<bf16>(32, false));
    mma_ss<kF16, kPair>(tmem, k_major(shared.tile), k_major(shared.tile), descriptor, false);
    commit_to_pair(shared.done);
  }
  shared.done.wait(0); fence_after_barrier();
  WholeRow<32> row;
  load(row, tmem + (warp_index() << 21));
  if (threadIdx.x == 0) out[2 * rank] = row.values[15], out[2 * rank + 1] = row.values[16];
  fence_before_barrier();
  sync_cluster<true>(); /* read */
  fence_after_barrier();
  if (warp_index() == 0) free_columns<32, kPair>(tmem);
}"""
PAIR_FAULTS = [
    ("== 0 && rank == 0", "== 0 && rank == 1", "divergence: .* leader"),
    ("for_pair(float", "(float", "bad descriptor"),
    (
        "sync_cluster<true>(); /* filled */",
        "__syncthreads();",
        "race|out of bounds|misuse|bad alloc",
    ),
    ("sync_cluster<true>(); /* read */", "__syncthreads();", "unfinished read|out of bounds"),
    ("== 0) allocate", "== rank) allocate", "bad allocation: .* another warp"),
    ("shared.tmem[0]", "shared.tmem[rank]", "bad allocation: .* slot"),
    ("== 0) free", "== 0 && rank == 0) free", "bad allocation: .* without freeing"),
    ("__cluster_dims__(2)", "", "bad launch: .* pairs"),
    (
        "  sync_cluster<true>(); /* filled */",
        "if (warp_index() == 0) free_columns<32, kPair>(tmem);",
        "the peer has allocated",
    ),
]


def run_pair(code):
    with simulate("sm100"):
        source = KernelSource("probe", code, "sm_100a")
        return probes.launch(source, Pointer(1), torch.zeros(1), (4,), ctas=2, shared_bytes=17408)


def test_a_pair_as_it_stands():
    assert run_pair(PAIR).tolist() == [16, 32, 32, 64]


@pytest.mark.parametrize(("right", "wrong", "report"), PAIR_FAULTS)
def test_a_pairs_fault_is_reported(right, wrong, report):
    assert PAIR.count(right) == 1
    with pytest.raises(SimulationError, match=report):
        run_pair(PAIR.replace(right, wrong))
