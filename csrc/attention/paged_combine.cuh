// Combines the splits of paged decoding. The entries of a tile's splits share that work.
#pragma once

#include "attention/merged_row.cuh"
#include "attention/page_table.cuh"

namespace ext {

template <class Config>
struct PagedCombine {
  using Row = MergedRow<Config>;

  static constexpr int kWarps = 8, kBatch = Row::kRounds > 1 ? 4 : 8;

  struct Params {
    SplitResults<Config> results;
    SplitTable table;
  };

  static EXT_DEVICE void run(const Params& p) {
    __shared__ float4 values[kWarps][Row::kVectors];
    __shared__ SplitStats stats[kWarps];
    const SplitResults<Config>& results = p.results;
    const u32 count = count_split_tiles(p.table, results.sizes), warp = threadIdx.x / 32;
    for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
      const SplitTile<Config> tile(p.table, results.sizes, index);
      const int split = tile.entry.split, splits = tile.entry.splits;
      if (splits == 1) continue;
      // A warp takes a row, unless the splits are so many that all warps had better share them.
      const bool is_shared = splits > kBatch && 2 * splits >= tile.rows;
      const int own = is_shared ? warp : 0, step = is_shared ? kWarps : 1;
      const int parts = is_shared ? (splits + kWarps - 1 - warp) / kWarps : splits;
#pragma unroll 1
      for (int row = is_shared ? split : split * kWarps + warp; row < tile.rows;
           row += is_shared ? splits : splits * kWarps) {
        const i64 first = tile.first_split(row) + own;
        Row merged = Row::template of<kBatch>(parts, [&](int i) {
          const i64 at = first + i * step;
          return typename Row::Part{results.stats + at, results.values + at * Row::kColumns};
        });
        if (is_shared) {
          merged.store_part(stats + warp, &values[warp][0].x);
          __syncthreads();
          merged = Row::template of<kBatch>(warp == 0 ? kWarps : 0, [&](int i) {
            return typename Row::Part{stats + i, &values[i][0].x};
          });
          __syncthreads();
        }
        if (own == 0) merged.store_whole(results, tile.head(row), tile.token(row));
      }
    }
  }
};

}  // namespace ext
