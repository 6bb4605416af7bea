// Merges attention results over disjoint sets of keys.
#pragma once

#include "common/store_rows.cuh"

namespace ext {

// Of one row. The two are kept apart because finfo.min would absorb the sum's logarithm.
struct alignas(8) PartWeight {
  float largest, sum;  // of the scores, and of exp(score - largest)
};

struct MergedColumn {
  PartWeight weight;
  float value;
};

// part(i) gives one column of part i's normalised result.
template <class Part>
EXT_DEVICE MergedColumn merge(int parts, Part part) {
  float largest = -infinity(), sum = 0.f, value = 0.f;
#pragma unroll 8
  for (int i = 0; i < parts; ++i) {
    const MergedColumn one = part(i);
    const float larger = fmaxf(largest, one.weight.largest);
    const float finite = larger == -infinity() ? 0.f : larger;
    const float factor = fast_exp2((largest - finite) * kLog2E);
    const float weight = one.weight.sum * fast_exp2((one.weight.largest - finite) * kLog2E);
    largest = larger, sum = fmaf(sum, factor, weight),
    value = fmaf(value, factor, weight * one.value);
  }
  return {{largest, sum}, sum == 0.f ? 0.f : value / sum};
}

// Where the parts of a row go: to a workspace, or straight to the output if there is one part.
template <class Config>
struct PartialResults {
  AttentionOutput output;
  AttentionSizes sizes;
  Extras<Config> extras;
  PartWeight* weights;  // [batch, heads, q_len, parts]
  float* values;        // [batch, heads, q_len, parts, dim]
  int parts;

  EXT_DEVICE void store_whole(int batch, int head, int q, int column, MergedColumn merged) const {
    float largest = merged.weight.largest, factor = 1.f;
    float lse = largest == infinity() ? largest : fmaf(fast_log2(merged.weight.sum), kLn2, largest);
    extras.finish_row(sizes, batch, head, factor, lse, largest);
    output.out.row(batch, head, q)[column] = Config::Element::pack(merged.value * factor, 0.f);
    const i64 row = (i64(batch) * sizes.heads + head) * sizes.q_len + q;
    if (column == 0 && output.lse) output.lse[row] = lse;
    if (column == 0 && output.max_scores) output.max_scores[row] = largest;
  }

  EXT_DEVICE void store(int batch, int head, int q, int column, int part,
                        MergedColumn merged) const {
    if (parts == 1) return store_whole(batch, head, q, column, merged);
    const i64 at = ((i64(batch) * sizes.heads + head) * sizes.q_len + q) * parts + part;
    values[at * Config::kVDim + column] = merged.value;
    if (column == 0) weights[at] = merged.weight;
  }
};

// A thread block takes 32 columns of one row. Its warps share the parts.
template <class Config>
struct MergeParts {
  using Params = PartialResults<Config>;
  static constexpr int kWarps = 8, kSlices = (Config::kVDim + 31) / 32;

  static EXT_DEVICE void run(const Params& p) {
    __shared__ MergedColumn by_warp[kWarps][32];
    const u32 row = blockIdx.x / kSlices, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int column = min(blockIdx.x % kSlices * 32 + lane, Config::kVDim - 1);
    by_warp[warp][lane] = merge((p.parts + kWarps - 1 - warp) / kWarps, [&](int i) {
      const i64 at = i64(row) * p.parts + i * kWarps + warp;
      return MergedColumn{p.weights[at], p.values[at * Config::kVDim + column]};
    });
    __syncthreads();
    if (warp > 0) return;
    const u32 flat_head = row / p.sizes.q_len;
    p.store_whole(flat_head / p.sizes.heads, flat_head % p.sizes.heads, row % p.sizes.q_len, column,
                  merge(kWarps, [&](int i) { return by_warp[i][lane]; }));
  }
};

}  // namespace ext
