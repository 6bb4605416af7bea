// A CTA's TMEM, and a warp's share of it in registers.
#pragma once

#include "common/reduce.cuh"
#include "sm100/ptx.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tile.cuh"

namespace ext::sm100 {

// It lies in shared memory. The first Warps warps are the last to use the columns.
template <int Columns, int Warps>
class Tmem {
 public:
  // For the whole block, before a __syncthreads.
  EXT_DEVICE void allocate() {
    if (warp_index() == 0) allocate_columns<Columns>(first_);
  }

  EXT_DEVICE u32 first() const { return first_; }
  EXT_DEVICE u32 own_lanes() const { return first_ + (warp_index() % 4 << 21); }

  // For each of those warps, which has fenced its last access.
  EXT_DEVICE void free() {
    named_barrier_sync<1, 32 * Warps>();
    if (warp_index()) return;
    fence_after_barrier();
    free_columns<Columns>(first_);
  }

 private:
  u32 first_;
};

// Starts to load the upper or the lower 16 of a warp's lanes.
template <int Columns, class Value>
EXT_DEVICE void start_loading(Fragment<Columns, Value>& fragment, u32 address, int half) {
#pragma unroll
  for (int column = 0; column < Columns; column += 16) {
    load_fragment_vector(reinterpret_cast<u32*>(fragment.values + column / 2),
                         address + (half << 20) + column);
  }
}

template <int Columns>
EXT_DEVICE void load(Fragment<Columns>& fragment, u32 address, int half = 0) {
  start_loading(fragment, address, half);
  await_loads();
  fence_operand(fragment.values);
}

// Starts to store 16 lanes as the A operand of an MMA. The registers are already in its order.
template <int Columns>
EXT_DEVICE void start_storing(const Operand<Columns>& operand, u32 address) {
  store_operand_vector<Columns / 2>(address, operand.words[0]);
}

// Both halves.
template <int Columns, class Value>
EXT_DEVICE void load(Fragment<Columns, Value> (&fragments)[2], u32 address) {
  start_loading(fragments[0], address, 0), start_loading(fragments[1], address, 1);
  await_loads();
  fence_operand(fragments[0].values), fence_operand(fragments[1].values);
}

template <int Columns>
EXT_DEVICE void load(WholeRow<Columns>& row, u32 address) {
#pragma unroll
  for (int column = 0; column < Columns; column += 32) {
    load_row(reinterpret_cast<u32*>(row.values + column), address + column);
  }
  await_loads();
  fence_operand(row.values);
}

// Returns the extreme of the row, or of its magnitudes. NaN is ignored, unless it is to be kept.
template <Extreme Which, bool Absolute = false, bool KeepsNan = false, class Layout>
EXT_DEVICE float load_and_reduce(Layout& row, u32 address) {
  static_assert(Layout::kLanes == 1,
                "tcgen05.ld.red cannot reduce a row that is spread over threads");
  constexpr int kChunks = Layout::kPerRow / 32;
  float extremes[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    load_row_and_extreme<Which, Absolute, KeepsNan>(row.values + 32 * i, extremes[i],
                                                    address + 32 * i);
  }
  await_loads();
  fence_operand(row.values), fence_operand(extremes);
  constexpr float kSign = Which == kLargest ? 1 : -1;
  if constexpr (!KeepsNan)
    return kSign * tree_max<kChunks>([&](int i) { return kSign * extremes[i]; });
  float largest = kSign * extremes[0];
#pragma unroll
  for (int i = 1; i < kChunks; ++i) largest = max_or_nan(largest, kSign * extremes[i]);
  return kSign * largest;
}

// The descriptors of a Tile whose rows are those of M or N, and of one whose rows are K's.
template <int Rows, int Columns>
EXT_DEVICE u64 k_major(const Tile<Rows, Columns>& tile) {
  return with_contiguous_k(tile.address(0, 0));
}

template <int Rows, int Columns>
EXT_DEVICE u64 mn_major(const Tile<Rows, Columns>& tile) {
  return with_contiguous_n(tile.address(0, 0), tile.kAtoms > 1 ? tile.kAtomBytes : 0);
}

// For a whole warp, whose loads and stores have been awaited.
EXT_DEVICE void hand_over(Barrier& barrier) {
  fence_before_barrier();
  barrier.arrive_as_warp();
}

// The thread that issued `count` items' MMAs stays until they have finished.
template <int Stages>
EXT_DEVICE void await_last_commit(Pipeline<Stages>& acc_pipeline, u32 count) {
  if (count) acc_pipeline.wait_full(count - 1);
}

}  // namespace ext::sm100
