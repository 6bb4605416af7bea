// Combines the splits of paged decoding. The entries of a tile's splits share that work.
#pragma once

#include "attention/page_table.cuh"
#include "attention/split_tile.cuh"

namespace ext {

template <class Config>
struct PagedCombine {
  static constexpr int kWarps = 8, kThreads = 32 * kWarps, kVDim = Config::kVDim;

  struct Params {
    SplitResults<Config> results;
    TileTable table;
  };

  static EXT_DEVICE void run(const Params& p) {
    const AttentionSizes& sizes = p.results.sizes;
    const u32 count = count_split_tiles(p.table, sizes);
    for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
      const SplitTile<Config> tile(p.table, sizes, index);
      const int splits = tile.entry.splits;
      if (splits == 1) continue;
      if constexpr (Config::kTileRows > 16) {
        for (int row = tile.split * kWarps + threadIdx.x / 32; row < tile.rows;
             row += splits * kWarps)
          combine_row(p.results, tile, row);
      } else {
        for (int i = tile.split * kThreads + threadIdx.x; i < tile.rows * kVDim;
             i += splits * kThreads) {
          const int row = i / kVDim, column = i % kVDim;
          const i64 first = tile.first_split(row);
          const CombinedColumn whole = combine(splits, [&](int split) {
            return CombinedColumn{p.results.stats[first + split],
                                  p.results.values[(first + split) * kVDim + column]};
          });
          p.results.store_whole(0, tile.head(row), tile.token(row), column, whole);
        }
      }
    }
  }

  // A tall tile has too many columns for one at a time, so a warp takes a whole row.
  static EXT_DEVICE void combine_row(const SplitResults<Config>& results,
                                     const SplitTile<Config>& tile, int row) {
    constexpr int kVectors = kVDim / 4, kRounds = (kVectors + 31) / 32;
    const i64 first = tile.first_split(row);
    const int splits = tile.entry.splits, lane = threadIdx.x % 32;
    const SplitStats whole = combine(splits, [&](int split) {
                               return CombinedColumn{results.stats[first + split], 0.f};
                             }).stats;
    float sums[kRounds][4] = {};
#pragma unroll 2
    for (int split = 0; split < splits; ++split) {
      const SplitStats own = results.stats[first + split];
      const float share =
          own.sum == 0.f ? 0.f
                         : own.sum * fast_exp2((own.largest - whole.largest) * kLog2E) / whole.sum;
      const auto* source =
          reinterpret_cast<const float4*>(results.values + (first + split) * kVDim);
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const float4 part = 32 * i + lane < kVectors ? source[32 * i + lane] : float4{};
        sums[i][0] += share * part.x, sums[i][1] += share * part.y;
        sums[i][2] += share * part.z, sums[i][3] += share * part.w;
      }
    }
    const int head = tile.head(row), token = tile.token(row);
    float largest = whole.largest, factor = 1.f;
    float lse = largest == infinity() ? largest : fmaf(fast_log2(whole.sum), kLn2, largest);
    results.extras.finish_row(results.sizes, 0, head, factor, lse, largest);
    if (lane == 0) results.output.lse[i64(head) * results.sizes.q_len + token] = lse;
    auto* target = reinterpret_cast<uint2*>(results.output.out.row(0, head, token));
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const auto pair = [&](int j) {
        return Config::Element::pack(sums[i][j] * factor, sums[i][j + 1] * factor);
      };
      if (32 * i + lane < kVectors) target[32 * i + lane] = {pair(0), pair(2)};
    }
  }
};

}  // namespace ext
