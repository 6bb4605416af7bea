// What grouped_gemm.cuh multiplies each 128 of K by, as it adds FP8 sums up in fp32.
//
// A policy has Params, a Stage that the producer loads beside the operands, and a Promotion for each
// 128 columns, which reads the scales while the MMAs run.
#pragma once

#include "common/fragment.cuh"
#include "gemm/grouped_scheduler.cuh"
#include "sm90/ptx.cuh"

namespace ext::sm90 {

struct NoBlockScales {
  static constexpr bool kActive = false;

  struct Params {};
  struct Stage {};
};

// Tokens have the scales of quant/fp8_quantize.cuh. Weights have those of quant/scaled_formats.cuh:
// with OfWeights one for each row and 128 of K, and with OfWeightRows one for each row.
template <bool OfWeights, bool OfWeightRows>
struct Fp8BlockScales {
  static constexpr bool kActive = true;
  // A tile's tokens start anywhere, and a copy at a multiple of 16 bytes.
  static constexpr int kCopiedTokens = 128 + 4;

  struct Params {
    const float* of_tokens;  // can be read for kCopiedTokens beyond any token
    const float* of_weights;
    const float* of_weight_rows;
    int token_stride, k_blocks;
  };

  struct alignas(16) Stage {
    float of_tokens[kCopiedTokens];
    float4 of_weights[2][OfWeights ? 32 : 1];  // [side][row % 32] has rows 32 apart

    // Returns the bytes.
    EXT_DEVICE u32 load(const Params& params, const GroupedTile& tile, int columns, int step,
                        Barrier& done) {
      const float* tokens = params.of_tokens + i64(step) * params.token_stride + tile.row / 4 * 4;
      bulk_load(of_tokens, tokens, sizeof(of_tokens), done);
      u32 bytes = sizeof(of_tokens);
      const i64 first = i64(tile.group.index) * ceil_div(columns, 128) + tile.column / 128;
#pragma unroll
      for (int side = 0; side < 2 * OfWeights; ++side) {
        if (tile.column + 128 * side >= columns) break;
        const float* weights = params.of_weights + ((first + side) * params.k_blocks + step) * 128;
        bulk_load(of_weights[side], weights, sizeof(of_weights[side]), done);
        bytes += sizeof(of_weights[side]);
      }
      return bytes;
    }
  };

  // The place of the thread's first token in a Stage.
  static EXT_DEVICE int own_token(const GroupedTile& tile, int warp) {
    return tile.row % 4 + 16 * warp + Fragment<128>::first_row();
  }

  // For a whole warp. A checkpoint's 128 rows have one scale, which leaves one FMA for each sum.
  class Promotion {
   public:
    EXT_DEVICE Promotion(const Stage& stage, int token, int side)
        : weights_(stage.of_weights[side]),
          factors_{{stage.of_tokens[token], stage.of_tokens[token + 8]}} {
      if constexpr (OfWeights) {
        const float first = weights_[0].x;
        const float4 own = weights_[thread_index() % 32];
        is_uniform_ = __all_sync(
            kAllLanes, own.x == first && own.y == first && own.z == first && own.w == first);
        if (is_uniform_) factors_.of[0] *= first, factors_.of[1] *= first;
      }
    }

    EXT_DEVICE void add(float* sums, float (&partial)[64]) const {
      if (!is_uniform_) scale_columns(partial);
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[i] = fmaf(partial[i], factors_.of[i / 2 % 2], sums[i]);
    }

   private:
    EXT_DEVICE void scale_columns(float (&partial)[64]) const {
      auto& fragment = reinterpret_cast<Fragment<128>&>(partial);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float4 vector = weights_[fragment.first_column() + fragment.column_offset(i)];
        const float scales[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (int j = 0; j < 4; ++j)
          fragment.at(0, 8 * j + i) *= scales[j], fragment.at(1, 8 * j + i) *= scales[j];
      }
    }

    const float4* weights_;
    RowPair factors_;
    bool is_uniform_ = true;
  };

  template <int Columns>
  static EXT_DEVICE void finish(const Params& params, const GroupedTile& tile, int columns,
                                Fragment<Columns>& acc) {
    const int first = tile.column + acc.first_column(), room = columns - first;
    const float* own = params.of_weight_rows + (i64(tile.group.index) * columns + first);
    acc.for_each([&](float& sum, int, int i) {
      if (OfWeightRows)
        sum *= acc.column_offset(i) < room ? __ldg(own + acc.column_offset(i)) : 0.f;
    });
  }
};

}  // namespace ext::sm90
