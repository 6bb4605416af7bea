// The accumulators of all but the first of so many parts of K, on their way to that one.
#pragma once

#include "common/ptx.cuh"

namespace ext::sm90 {

// A part has so many Warps, and a thread up to Values.
template <int Parts, int Warps, int Values>
class PartialSums {
 public:
  // This lane's four, from `value` on.
  EXT_DEVICE float4& at(int part, int warp, int value) {
    return sums_[(((part - 1) * Warps + warp) * Values + value) * 8 + threadIdx.x % 32];
  }

  template <int Count>
  EXT_DEVICE void add_to(float (&sums)[Count], int warp) {
#pragma unroll
    for (int part = 1; part < Parts; ++part) {
#pragma unroll
      for (int i = 0; i < Count; i += 4) {
        const float4 theirs = at(part, warp, i);
        sums[i] += theirs.x, sums[i + 1] += theirs.y;
        sums[i + 2] += theirs.z, sums[i + 3] += theirs.w;
      }
    }
  }

 private:
  Buffers<float4, (Parts - 1) * Warps * Values * 8> sums_;
};

}  // namespace ext::sm90
