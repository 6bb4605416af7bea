// What a grouped GEMM of plain operands is given on every generation, and how it stores. They
// have 16 bits, or they are e4m3 with row-wise scales: a factor for each row and column of the
// result.
//
// It is one of two things (grouped_scheduler.cuh):
//   M-grouped  out[rows of g] = A[rows of g] x B[g] + bias[g]
//   K-grouped  out[g] = A[rows of g]^T x B[rows of g], which is a weight gradient
// An operand is "transposed" if K is not its contiguous dimension.
#pragma once

#include "common/fragment.cuh"
#include "common/predicated.cuh"
#include "gemm/activation.cuh"
#include "gemm/grouped_scheduler.cuh"

namespace ext {

template <class Config>
struct GroupedProblem {
  using Out = typename Config::Out;
  static constexpr bool kKGrouped = Config::kKGrouped, kRowwise = Config::kRowwise;
  static constexpr int kPerOutput = Config::kGated ? 2 : 1;

  GroupedSchedule schedule;
  int columns, k_size;
  const typename Config::Bias* bias;
  i64 bias_strides[2];
  Out* out;
  SwiGlu swiglu;
  const float *row_factors, *column_factors;  // each group's columns are padded to 128

  EXT_DEVICE bool is_tail(const GroupedTile& tile) const {
    return tile.group.index == schedule.groups.count;
  }

  EXT_DEVICE int k_size_of(const GroupedTile& tile) const {
    return kKGrouped ? tile.group.size() : is_tail(tile) ? 0 : k_size;
  }

  // With kSplitGate, B has all its gate columns first, and TMA loads them in turn with up's.
  EXT_DEVICE int stored_column(int column) const {
    return Config::kSplitGate ? column / 2 + column % 2 * (columns / 2) : column;
  }

  // Among the rows of all results.
  EXT_DEVICE i64 first_line(const GroupedTile& tile) const {
    return i64(tile.group.index) * schedule.wgrad_rows + tile.row;
  }

  // Applies the factors and the bias to a warp's fragment, at that place in the tile.
  template <int Columns>
  EXT_DEVICE void complete(const GroupedTile& tile, int down, int across,
                           Fragment<Columns>& acc) const {
    if (is_tail(tile)) return;
    across += acc.first_column();
    if constexpr (kRowwise) {
      const auto of_row = [&](int r) {
        return __ldg(row_factors + first_line(tile) +
                     min(down + acc.first_row() + 8 * r, tile.rows - 1));
      };
      acc.scale_rows({of_row(0), of_row(1)});
      const u32 first = tile.group.index * round_up(columns, 128) + tile.column + across;
      const auto* pairs = reinterpret_cast<const float2*>(column_factors + first);
      acc.for_each([&](float& sum, int, int i) {
        const float2 pair = __ldg(pairs + i / 2 * 4);
        sum *= i % 2 ? pair.y : pair.x;
      });
    }
    if constexpr (Config::kBias) {
      const auto* own = bias + tile.group.index * bias_strides[0];
      acc.for_each([&](float& sum, int, int i) {
        const int column = min(tile.column + across + acc.column_offset(i), columns - 1);
        sum += float(own[stored_column(column) * bias_strides[1]]);
      });
    }
  }

  // With Config::kAligned, rows are whole vectors of 16 bytes.
  template <int Columns>
  EXT_DEVICE void store(const GroupedTile& tile, int down, int across,
                        Fragment<Columns>& acc) const {
    complete(tile, down, across, acc);
    const int quad_lane = thread_index() % 4;
    const int first = (tile.column + across) / kPerOutput, width = columns / kPerOutput;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = down + acc.first_row() + 8 * r, room = row < tile.rows ? width - first : 0;
      auto* target =
          reinterpret_cast<Unsigned<sizeof(Out)>*>(out + (first_line(tile) + row) * width + first);
      const auto output = [&](int i) {
        return Config::kGated ? swiglu(acc.at(r, 2 * i), acc.at(r, 2 * i + 1)) : acc.at(r, i);
      };
      if constexpr (Config::kAligned && sizeof(Out) == 2) {
#pragma unroll
        for (int column = 0; column < Columns / kPerOutput; column += 32) {
          u32 words[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            words[i] = Out::pack(output(column / 4 + 2 * i), output(column / 4 + 2 * i + 1));
          }
          transpose_quad(words, quad_lane);
          if (Config::kGated) separate_halves(words);
          store_16_bytes_if(column < room - 8 * quad_lane, target + 8 * quad_lane + column, words);
        }
      } else {
        const int own = 2 / kPerOutput * quad_lane;
#pragma unroll
        for (int i = 0; i < Columns / 4 / kPerOutput; ++i) {
          const int column = Config::kGated ? 4 * i : acc.column_offset(i);
          store_if(column < room - own, target + own + column, rounded_bits<Out>(output(i)));
        }
      }
    }
  }

  // The four low halves, and then the four high ones.
  static EXT_DEVICE void separate_halves(u32 (&words)[4]) {
    const u32 old[] = {words[0], words[1], words[2], words[3]};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words[i] = permute(old[i % 2 * 2], old[i % 2 * 2 + 1], i < 2 ? 0x5410 : 0x7632);
  }
};

}  // namespace ext
