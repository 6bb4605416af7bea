// After a pass with fused dQ: scales the fp32 accumulator, and rounds it.
#pragma once

#include "attention/dq_accumulator.cuh"
#include "attention/query_blocks.cuh"

namespace ext {

// A CTA takes 64 padded queries.
template <class Config>
struct BackwardPostprocess {
  static constexpr int kDim = Config::kDqAccDim;

  struct Params {
    float4* dq_acc;
    RowOutput d_q;
    typename Config::QueryBlocks blocks;
    float scale;
  };

  static EXT_DEVICE void run(const Params& p) {
    const QueryBlock block = p.blocks.template of_cta<64>();
    const int first = threadIdx.x / 32 * 16;
    if (first >= block.padded_rows) return;
    const float4* source = dq_acc_at<kDim>(p.dq_acc, block.first_padded + first, 0);
    Fragment<kDim> acc;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) {
      if (!kHasVectorAtomics) {
        acc.values[i] = __ldcs(&source->x + 32 * i + threadIdx.x % 32);
      } else if (i % 4 == 0) {
        *reinterpret_cast<float4*>(acc.values + i) = __ldcs(source + 8 * i + threadIdx.x % 32);
      }
    }
    store_rows<typename Config::Element, Config::kQkDim>(
        p.d_q, {block.batch, block.end}, block.head, block.first + first + acc.first_row(), acc,
        {p.scale, p.scale});
  }
};

}  // namespace ext
