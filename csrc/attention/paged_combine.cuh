// Combines the splits of paged decoding. The entries of a tile's splits share that work.
#pragma once

#include "attention/page_table.cuh"
#include "attention/split_tile.cuh"

namespace ext {

template <class Config>
struct PagedCombine {
  static constexpr int kThreads = 256, kVDim = Config::kVDim;

  struct Params {
    SplitResults<Config> results;
    TileTable table;
  };

  static EXT_DEVICE void run(const Params& p) {
    const AttentionSizes& sizes = p.results.sizes;
    const u32 count = p.table.size() * (u32(sizes.heads) / sizes.heads_per_kv_head);
    for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
      const SplitTile<Config> tile(p.table, sizes, index);
      const int splits = tile.entry.splits;
      if (splits == 1) continue;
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
};

}  // namespace ext
