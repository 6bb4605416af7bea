// Lists the SplitTiles of paged decoding, and chooses how finely each sequence's keys are split.
//
// With fewer tiles than SMs, the splits fill whole waves. With more, none is longer than half of
// an SM's share, and the short ones that come last level out the end. The splits beyond each
// tile's first are then at most four for each SM, which bounds the table and the workspace.
#pragma once

#include "attention/sequence_sort.cuh"
#include "attention/split_tile.cuh"

namespace ext {

template <class Config>
struct MakeSplitTable {
  static constexpr int kMostWaves = Config::kTileRows > 16 ? 3 : 4;  // a tall split costs more

  struct Params {
    SequenceSort<Config> sort;
    int group, kv_heads, sms;
    int most_queries;      // longer sequences are left to another kernel
    int window, top_k;     // a tile sees no more keys than one of these, beyond its own
    int least_split_keys;  // fewer would not repay a split's start and its combining
    // If not zero, a sequence's splits depend on it alone, and only one of so few queries has any.
    int invariant_splits, invariant_queries;
  };

  static EXT_DEVICE int tiles_of(const Params& p, const TileEntry& entry) {
    const int tokens = entry.queries.length;
    return tokens > p.most_queries ? 0 : count_row_tiles<Config>(tokens, p.group);
  }

  static EXT_DEVICE int keys_of(const Params& p, const TileEntry& entry) {
    return Config::kTopK ? p.top_k : min(entry.keys.length, p.window + entry.queries.length);
  }

  static EXT_DEVICE float warp_sum(float x) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      x += __shfl_xor_sync(kAllLanes, x, distance);
    return x;
  }

  static EXT_DEVICE int choose_split_keys(const Params& p) {
    __shared__ float2 by_warp[32];
    float tiles = 0, keys = 0;
    p.sort.for_each_sequence([&](const TileEntry& entry, bool) {
      const float own = float(tiles_of(p, entry)) * p.kv_heads;
      tiles += own, keys += own * keys_of(p, entry);
    });
    const float2 of_warp = {warp_sum(tiles), warp_sum(keys)};
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = of_warp;
    __syncthreads();
    tiles = warp_sum(by_warp[threadIdx.x % 32].x), keys = warp_sum(by_warp[threadIdx.x % 32].y);
    const int waves = (kMostWaves * int(fminf(tiles, p.sms)) + p.sms - 1) / p.sms;
    const float further_splits = tiles < p.sms ? max(waves, 1) * p.sms - tiles : 2 * p.sms;
    const float length = fminf(keys / further_splits * 1.001f, 1 << 30);  // rounded upwards
    return max(int(length) + 1, p.least_split_keys);
  }

  static EXT_DEVICE void run(const Params& p) {
    __shared__ int workspace_rows;
    if (threadIdx.x == 0) workspace_rows = 0;
    const int split_keys = p.invariant_splits ? p.least_split_keys : choose_split_keys(p);
    const auto share_of = [&](TileEntry& entry, bool) {
      const int keys = keys_of(p, entry);
      entry.splits = max(keys - 1, 0) / split_keys + 1;
      if (p.invariant_splits) {
        const bool may_split = entry.queries.length <= p.invariant_queries;
        entry.splits = may_split ? min(entry.splits, p.invariant_splits) : 1;
      }
      return SequenceShare{tiles_of(p, entry) * entry.splits, keys / entry.splits};
    };
    p.sort.fill_table(share_of, [&](TileEntry& entry) {
      if (entry.splits == 1) return;
      const int rows = entry.queries.length * p.group * p.kv_heads * entry.splits;
      entry.first_in_workspace = atomicAdd(&workspace_rows, rows);
    });
  }
};

}  // namespace ext
