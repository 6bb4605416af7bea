// The epilogue of a scaled GEMM: (sum - a_zero_point * b_sum) * a_scale * b_scale + bias.
#pragma once

#include "common/fragment.cuh"
#include "gemm/integer_problem.cuh"

namespace ext {

// A tile's share of those vectors, in shared memory.
template <class Config>
class StagedScales {
  using Problem = IntegerProblem<Config>;
  static constexpr bool kSwapped = Config::kSwapped;
  static constexpr int kOfA = kSwapped ? Config::kColumns : Config::kRows;
  static constexpr int kOfB = kSwapped ? Config::kRows : Config::kColumns;

 public:
  template <int Threads>
  EXT_DEVICE void fill(const Problem& problem, const typename Problem::Corner& tile) {
    const auto copy = [&](auto& target, const auto& vector, bool along_rows) {
      constexpr int kCount = sizeof(target) / 4;
      const int first = along_rows ? tile.row : tile.column;
      const int last = (along_rows ? problem.rows : problem.columns) - 1;
      const int thread = thread_index() % Threads;
      const i64 stride = along_rows ? vector.row_stride : vector.column_stride;
      const auto* source = vector.at(tile.batch, 0, 0);
#pragma unroll(Config::kZeroPoint ? 2 : 8)  // few registers, for a warp that only stages
      for (int start = 0; start < kCount; start += Threads) {
        const int i = start + thread;
        if (i < kCount) target[i] = source[min(first + i, last) * stride];
      }
    };
    copy(a_scales_, problem.a_scale, !kSwapped);
    copy(b_scales_, problem.b_scale, kSwapped);
    if constexpr (Config::kBias) copy(biases_.items, problem.bias, kSwapped);
    if constexpr (Config::kZeroPoint) {
      copy(zero_points_.items, problem.a_zero_point, !kSwapped);
      copy(b_sums_.items, problem.b_sums, kSwapped);
    }
  }

  // Replaces each sum by the bits of its float. The fragment starts at that place in the tile.
  template <int Columns>
  EXT_DEVICE void apply(Fragment<Columns, u32>& acc, int first_row, int first_column) {
    first_row += acc.first_row(), first_column += acc.first_column();
    __builtin_assume(first_column % 2 == 0);
    acc.for_each([&](u32& sum, int row, int i) {
      const int down = first_row + acc.row_offset(row);
      const int across = first_column + acc.column_offset(i);
      const int of_a = kSwapped ? across : down, of_b = kSwapped ? down : across;
      if constexpr (Config::kZeroPoint) sum -= zero_points_[of_a] * b_sums_[of_b];
      const float scaled = float(i32(sum)) * a_scales_[of_a];
      if constexpr (Config::kBias) {
        sum = __float_as_uint(fmaf(scaled, b_scales_[of_b], biases_[of_b]));
      } else {
        sum = __float_as_uint(scaled * b_scales_[of_b]);
      }
    });
  }

 private:
  alignas(8) float a_scales_[kOfA];
  alignas(8) float b_scales_[kOfB];
  alignas(8) Buffers<float, kOfB * Config::kBias> biases_;
  alignas(8) Buffers<u32, kOfA * Config::kZeroPoint> zero_points_;
  alignas(8) Buffers<u32, kOfB * Config::kZeroPoint> b_sums_;
};

}  // namespace ext
