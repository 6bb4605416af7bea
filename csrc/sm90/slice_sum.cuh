// Sliced-K: several warps of a CTA take the same part of a tile, and each its own slice of K. This
// adds up their accumulators in the first, in the order of the slices.
#pragma once

#include "sm90/partial_sums.cuh"
#include "sm90/pipeline.cuh"

namespace ext::sm90 {

// A slice has so many Warps, and a thread up to Values.
template <int Slices, int Warps, int Values>
class SliceSum {
 public:
  EXT_DEVICE void init() {
    if constexpr (Slices > 1) {
      for (int warp = 0; warp < Warps; ++warp) pipelines_[warp].init(1, /*writers=*/Slices - 1);
    }
  }

  // For a warp's n-th sum.
  template <int Count>
  EXT_DEVICE void add_to_first(float (&sums)[Count], int slice, int warp, u32 n) {
    Pipeline<1>& pipeline = pipelines_[warp];
    if (slice > 0) {
      pipeline.wait_empty(n);
#pragma unroll
      for (int i = 0; i < Count; i += 4)
        parts_.at(slice, warp, i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      pipeline.full(n).arrive_as_warp();
      return;
    }
    pipeline.wait_full(n);
    parts_.add_to(sums, warp);
    pipeline.empty(n).arrive_as_warp();
  }

 private:
  PartialSums<Slices, Warps, Values> parts_;
  Buffers<Pipeline<1>, (Slices > 1) * Warps> pipelines_;
};

}  // namespace ext::sm90
