// After a pass with fused dQ: scales the fp32 accumulator, and rounds it.
#pragma once

#include "attention/dq_accumulator.cuh"

namespace ext {

// A CTA takes 64 padded queries.
template <class Config>
struct BackwardPostprocess {
  static constexpr int kDim = Config::kDqAccDim;

  struct Params {
    float4* dq_acc;
    RowOutput d_q;
    int heads, q_len, padded_q_len;
    float scale;
  };

  static EXT_DEVICE void run(const Params& p) {
    const u32 blocks_per_head = p.padded_q_len / 64, flat_head = blockIdx.x / blocks_per_head;
    const int first = threadIdx.x / 32 * 16;
    const float4* source = dq_acc_at<kDim>(p.dq_acc, i64(blockIdx.x) * 64 + first, 0);
    Fragment<kDim> acc;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) {
      if (!kHasVectorAtomics) {
        acc.values[i] = __ldcs(&source->x + 32 * i + threadIdx.x % 32);
      } else if (i % 4 == 0) {
        *reinterpret_cast<float4*>(acc.values + i) = __ldcs(source + 8 * i + threadIdx.x % 32);
      }
    }
    const int q = blockIdx.x % blocks_per_head * 64 + first + acc.first_row();
    store_rows<typename Config::Element, Config::kQkDim>(
        p.d_q, flat_head / p.heads, flat_head % p.heads, q, p.q_len, acc, {p.scale, p.scale});
  }
};

}  // namespace ext
