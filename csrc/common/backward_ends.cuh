// The small kernels before and after the backward passes, and the fp32 sums of dQ between them.
#pragma once

#include "common/score_gradients.cuh"
#include "common/store_rows.cuh"

namespace ext {

// Each 16 queries are stored as a warp holds them, so that its additions are contiguous:
// [Dim / 8][lane][4 floats], or [Dim / 2][lane] without vector atomics. `query` counts through
// batch entries and heads, and is a multiple of 16.
template <int Dim>
EXT_DEVICE float4* query_sums_at(float4* sums, i64 query, int column) {
  return sums + query * (Dim / 4) + column * 4;
}

template <int Columns>
EXT_DEVICE void add_query_sums(float4* target, const Fragment<Columns>& sums) {
  const int lane = thread_index() % 32;
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) {
    if constexpr (!kHasVectorAtomics) {
      add_to_global_if(true, &target->x + 32 * i + lane, sums.values[i]);
    } else if (i % 4 == 0) {
      add_to_global(target + 8 * i + lane, *reinterpret_cast<const float4*>(sums.values + i));
    }
  }
}

// These store the sums of a finished tile. `row` is the thread's first, within it.
template <class Config, class Sums>
EXT_DEVICE void store_value_gradient(const BackwardInputs<Config>& in, const BackwardStep& step,
                                     int row, const RowOutput& d_v, Sums& sums) {
  const float factor = Config::kDropout ? in.extras.keep_scale : 1.f;
  store_rows<typename Config::Element, Config::kVDim>(d_v, step.batch, step.kv_head,
                                                      step.row_start + row, in.sizes.keys.length,
                                                      sums, {factor, factor});
}

template <class Config, class Sums>
EXT_DEVICE void store_qk_gradient(const BackwardInputs<Config>& in, const BackwardStep& step,
                                  int row, const RowOutput& d_qk, Sums& sums) {
  const int head = Config::kKeysStay ? step.kv_head : step.head;
  const int length = Config::kKeysStay ? in.sizes.keys.length : in.sizes.q_len;
  store_rows<typename Config::Element, Config::kQkDim>(d_qk, step.batch, head, step.row_start + row,
                                                       length, sums, {in.scale, in.scale});
}

// Writes each query's QueryStats, and clears its sums and its reference.
// A thread block takes 32 padded queries.
template <class Config>
struct PrepareBackward {
  using Element = typename Config::Element;

  struct Params {
    RowInput out, d_out;       // with zeros up to a multiple of 8 columns
    const float *lse, *d_lse;  // contiguous; d_lse may be null
    QueryStats* stats;
    float* references;
    u32* far_flag;
    float4* sums;
    int heads, q_len, padded_q_len, dim, sums_dim;
    float lse_scale;
  };

  static EXT_DEVICE void run(const Params& p) {
    const u32 blocks_per_head = p.padded_q_len / 32, flat_head = blockIdx.x / blocks_per_head;
    const int q = blockIdx.x % blocks_per_head * 32 + threadIdx.x / 8, part = threadIdx.x % 8;
    const int batch = flat_head / p.heads, head = flat_head % p.heads;
    const auto piece = [&](const RowInput& rows, int column) {
      const u16* row = rows.row(batch, head, q);
      return column < p.dim && q < p.q_len ? *reinterpret_cast<const uint4*>(row + column)
                                           : uint4{};
    };
    uint4 pieces[4][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pieces[i][0] = piece(p.out, 64 * i + 8 * part),
      pieces[i][1] = piece(p.d_out, 64 * i + 8 * part);
    }
    const i64 at = i64(flat_head) * p.q_len + q;
    const float lse = q < p.q_len ? p.lse[at] : -infinity();
    const float d_lse = q < p.q_len && p.d_lse ? p.d_lse[at] : 0.f;
    for (int i = threadIdx.x; i < 8 * p.sums_dim; i += 256) {
      p.sums[i64(blockIdx.x) * 8 * p.sums_dim + i] = {};
    }
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (64 * i >= p.dim) break;
      const auto* values = reinterpret_cast<const Element*>(pieces[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum = fmaf(values[j], values[8 + j], sum);
    }
    sum = quad_sum(sum);
    sum += __shfl_xor_sync(kAllLanes, sum, 4);
    if (part > 0) return;
    if (blockIdx.x == 0 && threadIdx.x == 0) *p.far_flag = 0;
    p.references[i64(flat_head) * p.padded_q_len + q] = 0.f;
    const bool sees_nothing = lse == -infinity();
    p.stats[i64(flat_head) * p.padded_q_len + q] =
        sees_nothing ? QueryStats{lse, 0.f} : QueryStats{-lse * p.lse_scale, d_lse - sum};
  }
};

// Scales and rounds the sums. A thread block takes 64 padded queries.
template <class Config>
struct FinishQueryGradient {
  static constexpr int kDim = Config::kSumsDim;

  struct Params {
    float4* sums;
    RowOutput d_q;
    int heads, q_len, padded_q_len;
    float scale;
  };

  static EXT_DEVICE void run(const Params& p) {
    const u32 blocks_per_head = p.padded_q_len / 64, flat_head = blockIdx.x / blocks_per_head;
    const int first = threadIdx.x / 32 * 16;
    const float4* source = query_sums_at<kDim>(p.sums, i64(blockIdx.x) * 64 + first, 0);
    Fragment<kDim> sums;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) {
      if (!kHasVectorAtomics) {
        sums.values[i] = __ldcs(&source->x + 32 * i + threadIdx.x % 32);
      } else if (i % 4 == 0) {
        *reinterpret_cast<float4*>(sums.values + i) = __ldcs(source + 8 * i + threadIdx.x % 32);
      }
    }
    const int q = blockIdx.x % blocks_per_head * 64 + first + sums.first_row();
    store_rows<typename Config::Element, Config::kQkDim>(
        p.d_q, flat_head / p.heads, flat_head % p.heads, q, p.q_len, sums, {p.scale, p.scale});
  }
};

}  // namespace ext
