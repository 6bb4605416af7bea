// Which queries a CTA takes in the small kernels around the backward's passes.
#pragma once

#include "attention/tile_table.cuh"

namespace ext {

// Its queries are rows of a tensor's batch entry. Those from `end` on are padding.
struct QueryBlock {
  int batch, head, first, end;
  int padded_rows;   // how many have a place in the workspaces; zero for a spare CTA
  i64 first_padded;  // that place
};

struct DenseQueryBlocks {
  int heads, q_len, padded_q_len;

  template <int Rows>
  EXT_DEVICE QueryBlock of_cta() const {
    const u32 blocks_per_head = padded_q_len / Rows, flat_head = blockIdx.x / blocks_per_head;
    const int first = blockIdx.x % blocks_per_head * Rows;
    return {int(flat_head / heads), int(flat_head % heads), first, q_len, Rows,
            i64(blockIdx.x) * Rows};
  }
};

struct PackedQueryBlocks {
  static constexpr int kTileRows = 64;  // in the table

  int heads, q_len, padded_q_len;
  TileTable table;

  template <int Rows>
  EXT_DEVICE QueryBlock of_cta() const {
    constexpr int kBlocksPerTile = kTileRows / Rows;
    const u32 tile = blockIdx.x / kBlocksPerTile;
    if (tile / heads >= table.size()) return {};
    const TileEntry entry = table.at(tile / heads);
    const auto [first, length] = entry.queries;
    const int head = tile % heads;
    const int within = entry.ordinal * kTileRows + blockIdx.x % kBlocksPerTile * Rows;
    const int padded_length = (length + kQueryPadding - 1) / kQueryPadding * kQueryPadding;
    return {0,
            head,
            first + within,
            first + length,
            min(max(padded_length - within, 0), Rows),
            i64(head) * padded_q_len + entry.first_in_workspace + within};
  }
};

}  // namespace ext
