// A warp merges the results of one row over disjoint sets of keys, in one pass.
#pragma once

#include "attention/split_tile.cuh"

namespace ext {

// A lane has four adjacent columns of every 128.
template <class Config>
class MergedRow {
 public:
  static constexpr int kVectors = ceil_div(Config::kVDim, 4), kRounds = ceil_div(kVectors, 32);
  static constexpr int kColumns = 4 * kVectors;  // in the workspace

  struct Part {
    const SplitStats* stats;
    const float* values;  // normalised, and aligned to 16 bytes
  };

  // Loads `Batch` parts at a time.
  template <int Batch, class PartOf>
  static EXT_DEVICE MergedRow of(int parts, PartOf part_of) {
    MergedRow row;
#pragma unroll 1
    for (int first = 0; first < parts; first += Batch) {
      SplitStats stats[Batch];
      float4 values[Batch][kRounds];
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const Part part = part_of(first + i);
        const bool exists = first + i < parts;
        stats[i] = exists ? *part.stats : SplitStats{-infinity(), 0.f};
#pragma unroll
        for (int r = 0; r < kRounds; ++r) {
          const auto* source = reinterpret_cast<const float4*>(part.values) + vector(r);
          values[i][r] = exists && vector(r) < kVectors ? *source : float4{};
        }
      }
      row.add(stats, values);
    }
    return row;
  }

  EXT_DEVICE void store_part(SplitStats* stats, float* values) const {
    if (threadIdx.x % 32 == 0) *stats = stats_;
#pragma unroll
    for (int r = 0; r < kRounds; ++r)
      if (vector(r) < kVectors) reinterpret_cast<float4*>(values)[vector(r)] = scaled(r, inverse());
  }

  EXT_DEVICE void store_split(const SplitResults<Config>& results, i64 at) const {
    store_part(results.stats + at, results.values + at * kColumns);
  }

  EXT_DEVICE void store_whole(const SplitResults<Config>& results, int head, int token) const {
    using Element = typename Config::Element;
    const float factor = results.finish_row(0, head, token, stats_, threadIdx.x % 32 == 0);
    u16* target = results.output.out.row(0, head, token);
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      const float4 four = scaled(r, inverse() * factor);
      const u32 pairs[2] = {Element::pack(four.x, four.y), Element::pack(four.z, four.w)};
      if constexpr (Config::kVDim % 4 == 0) {
        if (vector(r) < kVectors)
          reinterpret_cast<uint2*>(target)[vector(r)] = {pairs[0], pairs[1]};
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (4 * vector(r) + i < Config::kVDim)
            target[4 * vector(r) + i] = pairs[i / 2] >> i % 2 * 16;
      }
    }
  }

 private:
  static EXT_DEVICE int vector(int round) { return 32 * round + threadIdx.x % 32; }

  EXT_DEVICE float inverse() const { return stats_.sum == 0.f ? 0.f : 1.f / stats_.sum; }

  EXT_DEVICE float4 scaled(int round, float factor) const {
    const float4 sum = sums_[round];
    return {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
  }

  template <int Batch>
  EXT_DEVICE void add(const SplitStats (&stats)[Batch], const float4 (&values)[Batch][kRounds]) {
    const float largest =
        fmaxf(stats_.largest, tree_max<Batch>([&](int i) { return stats[i].largest; }));
    const float finite = largest == -infinity() ? 0.f : largest;
    const float factor = fast_exp2((stats_.largest - finite) * kLog2E);
    stats_ = {largest, stats_.sum * factor};
#pragma unroll
    for (int r = 0; r < kRounds; ++r) sums_[r] = scaled(r, factor);
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const float weight = stats[i].sum * fast_exp2((stats[i].largest - finite) * kLog2E);
      stats_.sum += weight;
#pragma unroll
      for (int r = 0; r < kRounds; ++r) {
        const float4 part = values[i][r], sum = sums_[r];
        sums_[r] = {fmaf(weight, part.x, sum.x), fmaf(weight, part.y, sum.y),
                    fmaf(weight, part.z, sum.z), fmaf(weight, part.w, sum.w)};
      }
    }
  }

  SplitStats stats_ = {-infinity(), 0.f};
  float4 sums_[kRounds] = {};  // not normalised
};

}  // namespace ext
