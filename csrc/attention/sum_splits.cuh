// Sums the splits of dK and dV in a fixed order, and rounds them.
#pragma once

#include "common/fragment.cuh"

namespace ext {

// A warp takes one key of one head.
template <class Config>
struct SumSplits {
  struct Params {
    const float *k_splits, *v_splits;  // [batch, heads, keys, splits, dim]
    RowOutput d_k, d_v;
    u32 rows, heads, keys, splits;
  };

  template <int Dim>
  static EXT_DEVICE void sum_row(const float* source, u32 splits, u16* target) {
    constexpr int kEach = ceil_div(Dim, 32);
    const int lane = threadIdx.x % 32;
    float sums[kEach] = {};
#pragma unroll 4
    for (u32 split = 0; split < splits; ++split) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) sums[i] += source[split * Dim + min(32 * i + lane, Dim - 1)];
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (32 * i + lane < Dim) target[32 * i + lane] = Config::Element::pack(sums[i], 0.f);
    }
  }

  static EXT_DEVICE void run(const Params& p) {
    const u32 row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    if (row >= p.rows) return;
    const int key = row % p.keys, head = row / p.keys % p.heads, batch = row / p.keys / p.heads;
    const i64 first = i64(row) * p.splits;
    sum_row<Config::kQkDim>(p.k_splits + first * Config::kQkDim, p.splits,
                            p.d_k.row(batch, head, key));
    sum_row<Config::kVDim>(p.v_splits + first * Config::kVDim, p.splits,
                           p.d_v.row(batch, head, key));
  }
};

}  // namespace ext
