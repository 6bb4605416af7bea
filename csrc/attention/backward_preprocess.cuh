// Before the backward passes: writes each query's QueryStats, and clears its dQ and row maximum.
#pragma once

#include "attention/dq_accumulator.cuh"

namespace ext {

// A CTA takes 32 padded queries.
template <class Config>
struct BackwardPreprocess {
  using Element = typename Config::Element;

  struct Params {
    RowInput out, d_out;       // with zeros up to a multiple of 8 columns
    const float *lse, *d_lse;  // contiguous; d_lse may be null
    QueryStats* stats;
    float* row_maxima;
    u32* far_flag;
    float4* dq_acc;
    int heads, q_len, padded_q_len, dim, dq_acc_dim;
    float lse_scale;
  };

  static EXT_DEVICE void run(const Params& p) {
    const u32 blocks_per_head = p.padded_q_len / 32, flat_head = blockIdx.x / blocks_per_head;
    const int q = blockIdx.x % blocks_per_head * 32 + threadIdx.x / 8, part = threadIdx.x % 8;
    const int batch = flat_head / p.heads, head = flat_head % p.heads;
    const auto vector = [&](const RowInput& rows, int column) {
      const u16* row = rows.row(batch, head, q);
      return column < p.dim && q < p.q_len ? *reinterpret_cast<const uint4*>(row + column)
                                           : uint4{};
    };
    uint4 vectors[4][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      vectors[i][0] = vector(p.out, 64 * i + 8 * part),
      vectors[i][1] = vector(p.d_out, 64 * i + 8 * part);
    }
    const i64 at = i64(flat_head) * p.q_len + q;
    const float lse = q < p.q_len ? p.lse[at] : -infinity();
    const float d_lse = q < p.q_len && p.d_lse ? p.d_lse[at] : 0.f;
    for (int i = threadIdx.x; i < 8 * p.dq_acc_dim; i += 256) {
      p.dq_acc[i64(blockIdx.x) * 8 * p.dq_acc_dim + i] = {};
    }
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (64 * i >= p.dim) break;
      const auto* values = reinterpret_cast<const Element*>(vectors[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum = fmaf(values[j], values[8 + j], sum);
    }
    sum = quad_sum(sum);
    sum += __shfl_xor_sync(kAllLanes, sum, 4);
    if (part > 0) return;
    if (blockIdx.x == 0 && threadIdx.x == 0) *p.far_flag = 0;
    p.row_maxima[i64(flat_head) * p.padded_q_len + q] = 0.f;
    const bool sees_nothing = lse == -infinity();
    p.stats[i64(flat_head) * p.padded_q_len + q] =
        sees_nothing ? QueryStats{lse, 0.f} : QueryStats{-lse * p.lse_scale, d_lse - sum};
  }
};

}  // namespace ext
