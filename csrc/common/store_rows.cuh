// Writes attention's results from registers to global memory, using no shared memory.
#pragma once

#include "common/block_walk.cuh"
#include "common/fragment.cuh"

namespace ext {

struct AttentionOutput {
  u16* out;    // rows are contiguous
  float* lse;  // [batch, heads, q_len], contiguous; null when it is not wanted
  i64 batch_stride, head_stride, row_stride;
};

// `q` is the first of the thread's two rows.
EXT_DEVICE void store_lse(const AttentionOutput& output, const AttentionSizes& sizes,
                          QueryTile tile, int q, RowPair lse) {
  // Two lanes of the quad take a row each.
  const int row = thread_index() % 4, position = q + 8 * row;
  float* head = output.lse + (i64(tile.batch) * sizes.heads + tile.head) * sizes.q_len;
  if (output.lse && row < 2 && position < sizes.q_len) head[position] = row ? lse.of[1] : lse.of[0];
}

// Stores the first Dim columns of the thread's two rows, each multiplied by its factor.
template <class Element, int Dim, int Columns>
EXT_DEVICE void store_rows(const AttentionOutput& output, const AttentionSizes& sizes,
                           QueryTile tile, int q, Fragment<Columns>& sums, RowPair factors) {
  const int quad_lane = thread_index() % 4;
  u16* head = output.out + tile.batch * output.batch_stride + tile.head * output.head_stride;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int position = q + Fragment<Columns>::row_offset(row);
    const bool exists = position < sizes.q_len;
    u16* target = head + position * output.row_stride;
#pragma unroll
    for (int first = 0; first < Dim; first += 32) {
      u32 words[4] = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (first + 8 * j >= Dim) continue;
        const int i = first / 4 + 2 * j;
        words[j] =
            Element::pack(sums.at(row, i) * factors.of[row], sums.at(row, i + 1) * factors.of[row]);
      }
      transpose_quad(words, quad_lane);
      const int column = first + 8 * quad_lane;
      if constexpr (Dim % 8 == 0) {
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
