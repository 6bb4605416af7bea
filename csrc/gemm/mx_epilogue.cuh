// What a GEMM with MX weights is given on every generation, and how it stores its accumulators.
#pragma once

#include "common/predicated.cuh"
#include "gemm/activation.cuh"
#include "gemm/grouped_scheduler.cuh"
#include "gemm/scaled_weights.cuh"

namespace ext::mx {

template <class Config>
struct GemmProblem {
  using Out = typename Config::Out;
  static constexpr int kFragments = Config::kFragments;
  using Quad = QuadRows<kFragments>;
  static constexpr int kPerOutput = Config::kGated ? 2 : 1, kOutputs = Quad::kCount / kPerOutput;

  GroupedSchedule schedule;
  int columns, k_size;
  const u8* weight_scales;
  int scale_tiles;
  const typename Config::Bias* bias;
  i64 bias_strides[2];
  Out* out;
  SwiGlu swiglu;
  // Both on the fast route. With kRowScale, the second is [experts, columns].
  const float *token_factors, *weight_factors;

  EXT_DEVICE bool is_tail(const GroupedTile& tile) const {
    return tile.group.index == schedule.groups.count;
  }

  // Among the rows of all experts' scales.
  EXT_DEVICE u32 padded_row(const GroupedTile& tile, int row) const {
    return tile.group.index * round_up(columns, 128) + row;
  }

  EXT_DEVICE const u8* scales_of(const GroupedTile& tile, int row, int chunk) const {
    return weight_scales +
           (i64(padded_row(tile, row) / 128) * scale_tiles + chunk * Config::Format::kScaleWords) *
               512;
  }

  // row_factor(j) is for the quad's row j.
  template <int Values, class RowFactor>
  EXT_DEVICE void store(const GroupedTile& tile, int warp_row,
                        const float (&acc)[kFragments][Values], RowFactor row_factor) const {
    const int first = tile.column + warp_row + Quad::first(), token = thread_index() % 4 * 2;
    const u32 twist = Quad::twist();
    float factors[Quad::kCount], biases[Quad::kCount] = {};
#pragma unroll
    for (int j = 0; j < Quad::kCount; ++j) {
      factors[j] = row_factor(j);
      const int column = min(first + int(j ^ twist), columns - 1);
      if constexpr (Config::kRowScale)
        factors[j] *= __ldg(weight_factors + tile.group.index * columns + column);
      if constexpr (Config::kBias) {
        biases[j] = bias[tile.group.index * bias_strides[0] + column * bias_strides[1]];
      }
    }
    float of_tokens[Values / 2];
#pragma unroll
    for (int i = 0; i < Values / 2 * Config::kFast; ++i) {
      of_tokens[i] =
          __ldg(token_factors + tile.row + min(token + i / 2 * 8 + i % 2, tile.rows - 1));
    }
    const int width = columns / kPerOutput, room = width - first / kPerOutput;
    Out* target = out + i64(tile.row + token) * width + first / kPerOutput;
#pragma unroll
    for (int i = Values / 2 - 1; i >= 0; --i) {  // upwards, ptxas spills some addresses
      const int down = i / 2 * 8 + i % 2;
      float values[Quad::kCount];
#pragma unroll
      for (int j = 0; j < Quad::kCount; ++j) {
        const float factor = Config::kFast ? factors[j] * of_tokens[i] : factors[j];
        values[j] = fmaf(acc[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2], factor, biases[j]);
      }
#pragma unroll
      for (int j = 0; j < kOutputs * Config::kActivated; ++j) {
        const float first = values[kPerOutput * j], last = values[kPerOutput * (j + 1) - 1];
        values[j] = swiglu.with<typename Config::Function, Config::kGated>(
            twist % 2 ? last : first, twist % 2 ? first : last);
      }
      store_outputs(target + i64(down) * width, token + down < tile.rows ? room : 0, values,
                    twist / kPerOutput);
    }
  }

  // For a whole warp, which takes its own columns.
  EXT_DEVICE void store_zeros(const GroupedTile& tile, int warp_row) const {
    const int width = columns / kPerOutput,
              first = (tile.column + warp_row + Quad::first()) / kPerOutput;
    const float zeros[Quad::kCount] = {};
#pragma unroll 1
    for (int down = threadIdx.x % 4; down < tile.rows; down += 4) {
      store_outputs(out + i64(tile.row + down) * width + first, width - first, zeros, 0);
    }
  }

  // Value j is output j ^ twist. With Config::kAligned, a row has a multiple of kOutputs.
  static EXT_DEVICE void store_outputs(Out* target, int room, const float (&values)[Quad::kCount],
                                       u32 twist) {
    if constexpr (sizeof(Out) == 2 && Config::kAligned && kOutputs > 1) {
      const u32 selector = 0x3210 ^ 0x2222 * twist, low = Out::pack(values[0], values[1]);
      u32* words = reinterpret_cast<u32*>(target);
      if constexpr (kOutputs == 2) {
        store_if(room > 0, words, permute(low, 0, selector));
      } else {
        const u32 high = Out::pack(values[2], values[3]);
        store_pair_if(room > 0, words, permute(low, high, selector), permute(high, low, selector));
      }
    } else {
      auto* bits = reinterpret_cast<Unsigned<sizeof(Out)>*>(target);
#pragma unroll
      for (int j = 0; j < kOutputs; ++j) {
        store_if(int(j ^ twist) < room, bits + (j ^ twist), rounded_bits<Out>(values[j]));
      }
    }
  }
};

}  // namespace ext::mx
