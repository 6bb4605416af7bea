// Writes attention's results from registers to global memory, using no shared memory.
#pragma once

#include "attention/block_iterator.cuh"
#include "common/fragment.cuh"
#include "common/predicated.cuh"

namespace ext {

// With Config::kSplit, `out` has fp32 values and `lse` SplitStats, for each split of a row.
struct AttentionOutput {
  RowOutput out;
  float *lse, *max_scores;  // [batch, heads, q_len], contiguous; null when they are not wanted
};

// Of one split of a row. The two are kept apart because finfo.min would absorb the sum's logarithm.
struct alignas(8) SplitStats {
  float largest, sum;  // of the scores, and of exp(score - largest)
};

// Stores lse and the like for a thread's rows, from q on. Returns the factors for their
// accumulators.
template <class Layout = Fragment<16>, class Config>
EXT_DEVICE RowPair store_totals(const AttentionOutput& output, const AttentionSizes& sizes,
                                const Extras<Config>& extras, QueryTile tile, StoredRows queries,
                                int q, RowTotals totals) {
#pragma unroll
  for (int row = 0; row < Layout::kRows * !Config::kSplit; ++row) {
    extras.finish_row(sizes, tile.batch, tile.head, totals.inverse_sum.of[row], totals.lse.of[row],
                      totals.row_max.of[row]);
  }
  // Two lanes of a quad take a row each.
  const int row = thread_index() % Layout::kLanes, position = q + 8 * row;
  const i64 first = Config::kPacked ? i64(tile.head) * sizes.q_len + queries.batch
                                    : (i64(tile.batch) * sizes.heads + tile.head) * sizes.q_len;
  const i64 at = first + position;
  if constexpr (Config::kSplit) {
    const int splits = u32(output.out.row_stride) / Config::kVDim;
    const SplitStats stats = {row ? totals.row_max.of[1] : totals.row_max.of[0],
                              row ? totals.sum.of[1] : totals.sum.of[0]};
    if (row < 2 && position < queries.end)
      reinterpret_cast<SplitStats*>(output.lse)[at * splits + queries.split] = stats;
  } else if (row < 2 && position < queries.end) {
    if (output.lse) output.lse[at] = row ? totals.lse.of[1] : totals.lse.of[0];
    if (Config::kMaxScores)
      output.max_scores[at] = row ? totals.row_max.of[1] : totals.row_max.of[0];
  }
  return totals.inverse_sum;
}

// As store_rows, for one split in fp32. `output` has its strides in floats.
template <bool Adds, int Dim, int RowDim, int Columns>
EXT_DEVICE void store_split_rows(const RowOutput& output, StoredRows rows, int head, int first_row,
                                 Fragment<Columns>& acc, RowPair factors, int first_column) {
  const RowTensor<float> splits = {reinterpret_cast<float*>(output.data), output.batch_stride,
                                   output.head_stride, output.row_stride};
  const int own_column = Fragment<Columns>::first_column();
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int position = first_row + Fragment<Columns>::row_offset(row);
    const int offset = (Adds ? 0 : rows.split * RowDim) + first_column + own_column;
    float* target = splits.row(rows.batch, head, position) + offset;
#pragma unroll
    for (int column = 0; column < Dim; column += 8) {
      const int left = position < rows.end ? Dim - column - own_column : 0;
      const float2 pair = {acc.at(row, column / 4) * factors.of[row],
                           acc.at(row, column / 4 + 1) * factors.of[row]};
      if constexpr (Adds && RowDim % 2 == 0 && kHasVectorAtomics) {
        add_to_global_if(left > 0, target + column, pair);
      } else if constexpr (Adds) {
        add_to_global_if(left > 0, target + column, pair.x);
        add_to_global_if(left > 1, target + column + 1, pair.y);
      } else if constexpr (RowDim % 2 == 0) {
        store_8_bytes_if(left > 0, target + column, pair);
      } else {
        if (left > 0) target[column] = pair.x;
        if (left > 1) target[column + 1] = pair.y;
      }
    }
  }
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

// Stores a tile's results, or a split's, from a column on.
template <class Config, class Element, int Dim, int RowDim = Dim, int Columns>
EXT_DEVICE void store_results(RowOutput output, StoredRows rows, int head, int first_row,
                              Fragment<Columns>& acc, RowPair factors, int column = 0) {
  if constexpr (Config::kSplit) {
    store_split_rows<Config::kAddsSplits, Dim, RowDim>(output, rows, head, first_row, acc, factors,
                                                       column);
  } else {
    output.data += column;
    store_rows<Element, Dim, RowDim>(output, rows, head, first_row, acc, factors);
  }
}

}  // namespace ext
