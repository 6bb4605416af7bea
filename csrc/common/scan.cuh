// Prefix scans, for operations of which zero is the identity.
#pragma once

#include "common/ptx.cuh"

namespace ext {

template <class T, class Operation>
EXT_DEVICE T warp_inclusive_scan(T x, Operation operation) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, x, distance);
    if (threadIdx.x % 32 >= distance) x = operation(earlier, x);
  }
  return x;
}

// The first warps of a CTA, whose others have exited.
struct FirstWarps {
  u32 count;

  EXT_DEVICE bool has_this_one() const { return threadIdx.x < 32 * count; }
  EXT_DEVICE void sync() const { asm volatile("bar.sync 0, %0;" ::"r"(32 * count) : "memory"); }

  // Continues from `total`, which then includes these threads' values.
  template <class T, class Operation>
  EXT_DEVICE T exclusive_scan(T x, T& total, Operation operation) const {
    __shared__ T by_warp[32];
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    x = warp_inclusive_scan(x, operation);
    if (lane == 31) by_warp[warp] = x;
    sync();
    const T of_warps = warp_inclusive_scan(lane < count ? by_warp[lane] : T(), operation);
    sync();  // before this scan's next use
    const T before_warp = __shfl_sync(kAllLanes, of_warps, (warp + 31) % 32);
    const T before_lane = __shfl_up_sync(kAllLanes, x, 1);
    const T before =
        operation(total, operation(warp ? before_warp : T(), lane ? before_lane : T()));
    total = operation(total, __shfl_sync(kAllLanes, of_warps, 31));
    return before;
  }
};

}  // namespace ext
