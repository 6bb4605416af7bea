// Split-KV: combines attention results over disjoint sets of keys.
#pragma once

#include "attention/epilogue.cuh"

namespace ext {

struct CombinedColumn {
  SplitStats stats;
  float value;
};

// split(i) gives one column of split i's normalised result.
template <class Split>
EXT_DEVICE CombinedColumn combine(int splits, Split split) {
  float largest = -infinity(), sum = 0.f, value = 0.f;
#pragma unroll 8
  for (int i = 0; i < splits; ++i) {
    const CombinedColumn one = split(i);
    const float larger = fmaxf(largest, one.stats.largest);
    const float finite = larger == -infinity() ? 0.f : larger;
    const float factor = fast_exp2((largest - finite) * kLog2E);
    const float weight = one.stats.sum * fast_exp2((one.stats.largest - finite) * kLog2E);
    largest = larger, sum = fmaf(sum, factor, weight),
    value = fmaf(value, factor, weight * one.value);
  }
  return {{largest, sum}, sum == 0.f ? 0.f : value / sum};
}

// Where the splits of a row go: to a workspace, or straight to the output if there is one split.
template <class Config>
struct SplitResults {
  AttentionOutput output;
  AttentionSizes sizes;
  Extras<Config> extras;
  SplitStats* stats;  // [batch, heads, q_len, splits]
  float* values;      // [batch, heads, q_len, splits, dim]
  int splits;

  // Returns the factor for the row's normalised values.
  EXT_DEVICE float finish_row(int batch, int head, int q, SplitStats whole, bool stores) const {
    float largest = whole.largest, factor = 1.f;
    float lse = largest == infinity() ? largest : fmaf(fast_log2(whole.sum), kLn2, largest);
    extras.finish_row(sizes, batch, head, factor, lse, largest);
    const i64 row = (i64(batch) * sizes.heads + head) * sizes.q_len + q;
    if (stores && output.lse) output.lse[row] = lse;
    if (stores && output.max_scores) output.max_scores[row] = largest;
    return factor;
  }

  EXT_DEVICE void store_whole(int batch, int head, int q, int column,
                              CombinedColumn combined) const {
    const float factor = finish_row(batch, head, q, combined.stats, column == 0);
    output.out.row(batch, head, q)[column] = Config::Element::pack(combined.value * factor, 0.f);
  }

  EXT_DEVICE void store(int batch, int head, int q, int column, int split,
                        CombinedColumn combined) const {
    if (splits == 1) return store_whole(batch, head, q, column, combined);
    const i64 at = ((i64(batch) * sizes.heads + head) * sizes.q_len + q) * splits + split;
    values[at * Config::kVDim + column] = combined.value;
    if (column == 0) stats[at] = combined.stats;
  }
};

// A CTA takes 32 columns of one row. Its warps share the splits.
template <class Config>
struct SplitKvCombine {
  using Params = SplitResults<Config>;
  static constexpr int kWarps = 8, kSlices = ceil_div(Config::kVDim, 32);

  static EXT_DEVICE void run(const Params& p) {
    __shared__ CombinedColumn by_warp[kWarps][32];
    const u32 row = blockIdx.x / kSlices, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int column = min(blockIdx.x % kSlices * 32 + lane, Config::kVDim - 1);
    by_warp[warp][lane] = combine((p.splits + kWarps - 1 - warp) / kWarps, [&](int i) {
      const i64 at = i64(row) * p.splits + i * kWarps + warp;
      return CombinedColumn{p.stats[at], p.values[at * Config::kVDim + column]};
    });
    __syncthreads();
    if (warp > 0) return;
    const u32 flat_head = row / p.sizes.q_len;
    p.store_whole(flat_head / p.sizes.heads, flat_head % p.sizes.heads, row % p.sizes.q_len, column,
                  combine(kWarps, [&](int i) { return by_warp[i][lane]; }));
  }
};

// For many rows with few splits: a thread takes one column of one row.
template <class Config>
struct TileSplitCombine {
  struct Params {
    SplitResults<Config> results;
    u32 elements;
  };

  static EXT_DEVICE void run(const Params& params) {
    const SplitResults<Config>& p = params.results;
    const u32 element = blockIdx.x * blockDim.x + threadIdx.x;
    if (element >= params.elements) return;
    const u32 row = element / Config::kVDim, column = element % Config::kVDim;
    const CombinedColumn combined = combine(p.splits, [&](int i) {
      const i64 at = i64(row) * p.splits + i;
      return CombinedColumn{p.stats[at], p.values[at * Config::kVDim + column]};
    });
    const u32 flat_head = row / p.sizes.q_len;
    p.store_whole(flat_head / p.sizes.heads, flat_head % p.sizes.heads, row % p.sizes.q_len, column,
                  combined);
  }
};

}  // namespace ext
