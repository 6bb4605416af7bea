// What a grouped product of 16-bit operands is given on every generation, and how it stores.
//
// It is one of two things (ragged_tiles.cuh):
//   ragged rows   out[rows of g] = left[rows of g] x right[g] + bias[g]
//   ragged depth  out[g] = left[rows of g]^T x right[rows of g]
// An operand is "transposed" if K is not its contiguous dimension.
#pragma once

#include "common/fragment.cuh"
#include "common/predicated.cuh"
#include "common/ragged_tiles.cuh"

namespace ext {

template <class Config>
struct GroupedProblem {
  using Out = typename Config::Out;
  static constexpr bool kRaggedDepth = Config::kRaggedDepth;

  RaggedOrder order;
  int columns, depth;
  const typename Config::Bias* bias;
  i64 bias_strides[2];
  Out* out;

  EXT_DEVICE bool is_tail(const RaggedTile& tile) const {
    return tile.group.index == order.groups.count;
  }

  EXT_DEVICE int depth_of(const RaggedTile& tile) const {
    return kRaggedDepth ? tile.group.size() : is_tail(tile) ? 0 : depth;
  }

  // A warp's fragment, at that place in the tile. With Config::kAligned, rows are whole pieces.
  template <int Columns>
  EXT_DEVICE void store(const RaggedTile& tile, int down, int across,
                        Fragment<Columns>& sums) const {
    const int quad_lane = thread_index() % 4, first = tile.column + across;
    if constexpr (Config::kBias) {
      if (!is_tail(tile)) {
        const auto* own = bias + tile.group.index * bias_strides[0];
        sums.for_each([&](float& sum, int, int i) {
          const int column = min(first + 2 * quad_lane + sums.column_offset(i), columns - 1);
          sum += float(own[column * bias_strides[1]]);
        });
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = down + sums.first_row() + 8 * r;
      const i64 line = i64(tile.group.index) * order.rows_of_each + tile.row + row;
      auto* target = reinterpret_cast<Unsigned<sizeof(Out)>*>(out + line * columns + first);
      const int room = row < tile.rows ? columns - first : 0;
      if constexpr (Config::kAligned && sizeof(Out) == 2) {
#pragma unroll
        for (int column = 0; column < Columns; column += 32) {
          u32 words[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            words[i] =
                Out::pack(sums.at(r, column / 4 + 2 * i), sums.at(r, column / 4 + 2 * i + 1));
          }
          transpose_quad(words, quad_lane);
          store_16_bytes_if(column < room - 8 * quad_lane, target + 8 * quad_lane + column, words);
        }
      } else {
#pragma unroll
        for (int i = 0; i < Columns / 4; ++i) {
          store_if(sums.column_offset(i) < room - 2 * quad_lane,
                   target + 2 * quad_lane + sums.column_offset(i),
                   rounded_bits<Out>(sums.at(r, i)));
        }
      }
    }
  }
};

}  // namespace ext
