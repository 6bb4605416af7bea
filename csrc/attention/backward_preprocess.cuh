// Before the backward passes: writes each query's QueryStats, and clears what the passes add to.
#pragma once

#include "attention/dq_accumulator.cuh"
#include "attention/query_blocks.cuh"

namespace ext {

// A CTA takes 32 padded queries, of up to Config::kAtoms x 64 columns.
template <class Config>
struct BackwardPreprocess {
  using Element = typename Config::Element;

  struct Params {
    RowInput out, d_out;       // with zeros up to a multiple of 8 columns
    const float *lse, *d_lse;  // contiguous; d_lse may be null
    QueryStats* stats;
    float* row_maxima;
    BackwardControl* control;
    float4* dq_acc;
    float4* dkv_acc;  // that splits add to
    i64 dkv_vectors;
    int dq_acc_dim;
    float* deltas;  // like lse, for the sinks' gradient; may be null
    typename Config::QueryBlocks blocks;
    int dim;
    float lse_scale;
  };

  static EXT_DEVICE void run(const Params& p) {
    const QueryBlock block = p.blocks.template of_cta<32>();
    const int row = threadIdx.x / 8, part = threadIdx.x % 8, q = block.first + row;
    for (i64 i = blockIdx.x * 256ll + threadIdx.x; i < p.dkv_vectors; i += gridDim.x * 256ll)
      p.dkv_acc[i] = {};
    if (block.padded_rows == 0) return;
    const bool exists = q < block.end;
    const auto vector = [&](const RowInput& rows, int column) {
      const u16* source = rows.row(block.batch, block.head, q);
      return column < p.dim && exists ? *reinterpret_cast<const uint4*>(source + column) : uint4{};
    };
    uint4 vectors[Config::kAtoms][2];
#pragma unroll
    for (int i = 0; i < Config::kAtoms; ++i) {
      vectors[i][0] = vector(p.out, 64 * i + 8 * part),
      vectors[i][1] = vector(p.d_out, 64 * i + 8 * part);
    }
    const i64 at = (i64(block.batch) * p.blocks.heads + block.head) * p.blocks.q_len + q;
    const float lse = exists ? p.lse[at] : -infinity();
    const float d_lse = exists && p.d_lse ? p.d_lse[at] : 0.f;
    float4* dq_acc = p.dq_acc + block.first_padded / 4 * p.dq_acc_dim;
    for (int i = threadIdx.x; i < block.padded_rows / 4 * p.dq_acc_dim; i += 256) dq_acc[i] = {};
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < Config::kAtoms; ++i) {
      if (64 * i >= p.dim) break;
      const auto* values = reinterpret_cast<const Element*>(vectors[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum = fmaf(values[j], values[8 + j], sum);
    }
    sum = quad_sum(sum);
    sum += __shfl_xor_sync(kAllLanes, sum, 4);
    if (part > 0 || row >= block.padded_rows) return;
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      for (u32& counter : p.control->tile_counters) counter = 0;
      p.control->far_flag = 0;
    }
    p.row_maxima[block.first_padded + row] = 0.f;
    const bool sees_nothing = lse == -infinity();
    const QueryStats stats =
        sees_nothing ? QueryStats{lse, 0.f} : QueryStats{-lse * p.lse_scale, d_lse - sum};
    p.stats[block.first_padded + row] = stats;
    if (is_far<Element>(stats)) p.control->far_hint = BackwardControl::kMayBeFar;
    if (p.deltas && exists) p.deltas[at] = sees_nothing ? 0.f : sum - d_lse;
  }
};

}  // namespace ext
