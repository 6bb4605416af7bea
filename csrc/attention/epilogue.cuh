// Writes attention's results from registers to global memory, using no shared memory.
#pragma once

#include "attention/block_iterator.cuh"
#include "common/fragment.cuh"

namespace ext {

struct AttentionOutput {
  RowOutput out;
  float *lse, *max_scores;  // [batch, heads, q_len], contiguous; null when they are not wanted
};

// Stores lse and the like for a thread's rows, from q on. Returns the factors for their
// accumulators.
template <class Layout = Fragment<16>, class Config>
EXT_DEVICE RowPair store_totals(const AttentionOutput& output, const AttentionSizes& sizes,
                                const Extras<Config>& extras, QueryTile tile, StoredRows queries,
                                int q, RowTotals totals) {
#pragma unroll
  for (int row = 0; row < Layout::kRows; ++row) {
    extras.finish_row(sizes, tile.batch, tile.head, totals.inverse_sum.of[row], totals.lse.of[row],
                      totals.row_max.of[row]);
  }
  // Two lanes of a quad take a row each.
  const int row = thread_index() % Layout::kLanes, position = q + 8 * row;
  const i64 first = Config::kPacked ? i64(tile.head) * sizes.q_len + queries.batch
                                    : (i64(tile.batch) * sizes.heads + tile.head) * sizes.q_len;
  const i64 at = first + position;
  if (row < 2 && position < queries.end) {
    if (output.lse) output.lse[at] = row ? totals.lse.of[1] : totals.lse.of[0];
    if (Config::kMaxScores)
      output.max_scores[at] = row ? totals.row_max.of[1] : totals.row_max.of[0];
  }
  return totals.inverse_sum;
}

// Stores the first Dim columns of the thread's two rows, each multiplied by its factor. They may
// be a part of rows of RowDim columns.
template <class Element, int Dim, int RowDim = Dim, int Columns>
EXT_DEVICE void store_rows(const RowOutput& output, StoredRows rows, int head_index, int first_row,
                           Fragment<Columns>& acc, RowPair factors) {
  const int quad_lane = thread_index() % 4;
  u16* head = output.row(rows.batch, head_index, 0);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int position = first_row + Fragment<Columns>::row_offset(row);
    const bool exists = position < rows.end;
    u16* target = head + position * output.row_stride;
#pragma unroll
    for (int first = 0; first < Dim; first += 32) {
      u32 words[4] = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (first + 8 * j >= Dim) continue;
        const int i = first / 4 + 2 * j;
        words[j] =
            Element::pack(acc.at(row, i) * factors.of[row], acc.at(row, i + 1) * factors.of[row]);
      }
      transpose_quad(words, quad_lane);
      const int column = first + 8 * quad_lane;
      if constexpr (RowDim % 8 == 0) {
        store_16_bytes_if(exists && (first + 32 <= Dim || column < Dim), target + column, words);
      } else {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          if (exists && column + j < Dim) target[column + j] = words[j / 2] >> (j % 2 * 16);
        }
      }
    }
  }
}

}  // namespace ext
