// The order of a backward pass's work.
//
// A pass keeps a tile of rows resident and streams blocks of columns past it. With KeysStay the
// rows are keys and the columns are the queries of every head that shares them; otherwise the rows
// are queries. One whole warp runs this; its results are alike in all lanes.
#pragma once

#include "common/block_walk.cuh"

namespace ext {

struct alignas(16) BackwardStep {
  static constexpr u32 kNewHead = 32;  // the other flags are Step's
  static constexpr u32 kEmpty = 64;    // the only step of a tile that sees nothing

  u32 flags;
  int row_start, column_start;
  int batch, head, kv_head;
  KeyLimits limits;
};

// Sources of coverage, for tiles that lie within one of their blocks.
template <Coverage Everywhere>
struct SameCoverage {
  EXT_DEVICE Coverage at(int, int, int, int) const { return Everywhere; }
};

struct BlockCoverage {
  CoverageMap map;
  u32 q_block, kv_block;

  EXT_DEVICE Coverage at(int batch, int head, int q, int kv) const {
    return map.row(batch, head, q / q_block)[kv / kv_block];
  }
};

// The candidates of one tile, head by head and last to first. A KeyBlock's start is a column here.
template <int Columns, bool KeysStay, class Source>
struct ColumnBlocks {
  const Source& source;
  int batch, head, row_start, end, count;

  EXT_DEVICE KeyBlock at(int i) const {
    const int column = end - (i + 1) * Columns;
    return {column, KeysStay ? source.at(batch, head, column, row_start)
                             : source.at(batch, head, row_start, column)};
  }
};

// Calls publish(step) for every step of one tile.
template <int Rows, int Columns, bool KeysStay, class Source, class Publish>
EXT_DEVICE void walk_backward_tile(const AttentionSizes& sizes, KeyLimits limits,
                                   const Source& source, QueryTile tile, Publish publish) {
  const int group = KeysStay ? sizes.heads_per_kv_head : 1, start = tile.q_start;
  int first = 0, end = max(limits.end_for(min(start + Rows, sizes.q_len) - 1), 0);
  if (KeysStay) {
    first = max(start - limits.diagonal, 0);
    end = start < limits.length && first < sizes.q_len ? sizes.q_len : 0;
  }
  const int blocks = (end + Columns - 1) / Columns;
  // Each step waits for its successor, or for the lack of one, which makes it the last.
  BackwardStep waiting = {Step::kFirst | Step::kClipped | BackwardStep::kNewHead | BackwardStep::kEmpty,
                          start,
                          KeysStay ? sizes.q_len : sizes.keys.length,
                          tile.batch,
                          tile.head * group,
                          KeysStay ? tile.head : int(u32(tile.head) / sizes.heads_per_kv_head),
                          limits};
#pragma unroll 1
  for (int head = tile.head * group; head < (tile.head + 1) * group; ++head) {
    BlockWalk walk(ColumnBlocks<Columns, KeysStay, Source>{source, tile.batch, head, start,
                                                           blocks * Columns, blocks - first / Columns},
                   end);
    for (KeyBlock block; (block = walk.next()).coverage != kHidden;) {
      const bool is_first = waiting.flags & BackwardStep::kEmpty;
      if (!is_first) publish(waiting);
      const int q = KeysStay ? block.kv_start : start, kv = KeysStay ? start : block.kv_start;
      const bool clipped = q + (KeysStay ? Columns : Rows) > sizes.q_len ||
                           kv + (KeysStay ? Rows : Columns) > limits.end_for(q);
      waiting.flags = (is_first ? Step::kFirst : 0) | (clipped ? Step::kClipped : 0) |
                      (is_first || head != waiting.head ? BackwardStep::kNewHead : 0) |
                      (block.coverage == kPartial ? Step::kMasked : 0);
      waiting.column_start = block.kv_start;
      waiting.head = head;
    }
  }
  waiting.flags |= Step::kLast;
  publish(waiting);
}

// Under a causal mask the first keys have the most work, as the last queries do.
template <int Rows, bool KeysStay>
EXT_DEVICE QueryTile locate_backward_tile(const AttentionSizes& sizes, const TileOrder& order,
                                          u32 index) {
  QueryTile tile = order.locate<Rows>(index, KeysStay ? sizes.heads / sizes.heads_per_kv_head : sizes.heads);
  if (KeysStay) tile.q_start = (order.q_tiles - 1) * Rows - tile.q_start;
  return tile;
}

}  // namespace ext
