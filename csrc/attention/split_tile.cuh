// The unit of work of paged decoding: Config::kTileRows rows of one sequence, and one split of
// their keys.
//
// The rows are the (token, head) pairs that share a KV head, token by token. With Config::kTopK
// each token has keys of its own, and so tiles of its own.
#pragma once

#include "attention/split_kv_combine.cuh"
#include "attention/tile_table.cuh"

namespace ext {

// Blocks have Config::kBlockKeys keys, and count from the first that the tile sees. A window may
// straddle one more than were counted, so the last split goes on to the end.
struct SplitEntry : TileEntry {
  u16 split, splits;
  int first_block, end_block;
  int evict_first;  // whether its keys should be the first to leave L2
};

using SplitTable = EntryTable<SplitEntry>;

template <class Config>
EXT_DEVICE int count_row_tiles(int tokens, int group) {
  constexpr int kRows = Config::kTileRows;
  return Config::kTopK ? tokens * ((group + kRows - 1) / kRows)
                       : (tokens * group + kRows - 1) / kRows;
}

template <class Config>
struct SplitTile {
  static constexpr int kRows = Config::kTileRows;

  SplitEntry entry;
  int group, kv_head, first_row, rows;

  // The tiles that read the same keys, and then the same pages, follow each other.
  EXT_DEVICE SplitTile(const SplitTable& table, const AttentionSizes& sizes, u32 index)
      : group(sizes.heads_per_kv_head) {
    const u32 kv_heads = u32(sizes.heads) / group;
    entry = table.at(index / kv_heads), kv_head = index % kv_heads;
    const u32 tile = entry.ordinal;
    if constexpr (Config::kTopK) {
      const u32 per_token = count_row_tiles<Config>(1, group), within = tile % per_token * kRows;
      first_row = tile / per_token * group + within, rows = min(group - within, kRows);
    } else {
      first_row = tile * kRows, rows = min(entry.queries.length * group - first_row, kRows);
    }
  }

  // Rows past the end repeat the last one.
  EXT_DEVICE u32 packed_row(int row) const { return first_row + min(row, rows - 1); }
  EXT_DEVICE int head(int row) const { return kv_head * group + packed_row(row) % group; }
  EXT_DEVICE int token(int row) const { return entry.queries.first + packed_row(row) / group; }

  EXT_DEVICE int position(int row) const {
    return entry.keys.length - entry.queries.length + packed_row(row) / group;
  }

  // Where the splits of a row lie in the workspace.
  EXT_DEVICE i64 first_split(int row) const {
    const i64 in_sequence = i64(kv_head) * entry.queries.length * group + packed_row(row);
    return entry.first_in_workspace + in_sequence * entry.splits;
  }
  EXT_DEVICE i64 own_split(int row) const { return first_split(row) + entry.split; }
};

// Each entry of the table stands for every KV head.
EXT_DEVICE u32 count_split_tiles(const SplitTable& table, const AttentionSizes& sizes) {
  return table.size() * (u32(sizes.heads) / sizes.heads_per_kv_head);
}

}  // namespace ext
