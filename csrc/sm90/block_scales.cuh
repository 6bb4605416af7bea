// What grouped_gemm.cuh multiplies each 128 of K by, as it adds FP8 sums up in fp32.
//
// A policy has Params, and a Stage that the producer loads beside the operands. A consumer makes
// one for each tile, and asks it for a Promotion of each stage.
#pragma once

#include "common/fragment.cuh"
#include "gemm/grouped_scheduler.cuh"
#include "sm90/ptx.cuh"

namespace ext::sm90 {

struct NoBlockScales {
  static constexpr bool kActive = false;

  struct Params {};
  struct Stage {};

  struct Promotion {
    static EXT_DEVICE void add(float* sums, const float (&partial)[64], int side) {
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[i] += partial[i];
    }
  };

  EXT_DEVICE NoBlockScales(const Params&, const GroupedTile&, int, int) {}

  static EXT_DEVICE Promotion promotion(const Stage&) { return {}; }
  template <int Columns>
  static EXT_DEVICE void finish(const Params&, const GroupedTile&, int, Fragment<Columns>&) {}
};

// Tokens have the scales of quant/fp8_quantize.cuh, and weights those of quant/scaled_formats.cuh.
// With OfBlocks, the even rows of each 128 have the same ones, and so have the odd: they may be a
// gate's and its up's. Otherwise each row has one scale.
template <bool OfBlocks, bool OfRows, bool Gathered>
class Fp8BlockScales {
 public:
  static constexpr bool kActive = true;
  // A tile's tokens start anywhere, and a copy at a multiple of 16 bytes.
  static constexpr int kCopiedTokens = 128 + 4;

  struct Params {
    const float* of_tokens;  // can be read for kCopiedTokens beyond any token
    const float* of_weights;
    const float* of_weight_rows;
    int token_stride, k_blocks;

    EXT_DEVICE const float* of_tokens_at(int step) const {
      return of_tokens + i64(step) * token_stride;
    }
  };

  struct alignas(16) Stage {
    float of_tokens[kCopiedTokens];
    float4 of_weights[2][2];  // [side][row], as the swizzle has them

    // Returns the bytes.
    template <int Sides>
    EXT_DEVICE u32 load(const Params& params, const GroupedTile& tile, int columns, int step,
                        Barrier& done) {
      u32 bytes = Gathered ? 0 : sizeof(of_tokens);
      if (!Gathered)
        bulk_load(of_tokens, params.of_tokens_at(step) + tile.row / 4 * 4, bytes, done);
      const i64 first = i64(tile.group.index) * ceil_div(columns, 128) + tile.column / 128;
#pragma unroll
      for (int side = 0; side < Sides * OfBlocks; ++side) {
        if (tile.column + 128 * side >= columns) break;
        const float* weights = params.of_weights + ((first + side) * params.k_blocks + step) * 128;
        bulk_load(of_weights[side], weights, sizeof(of_weights[side]), done);
        bytes += sizeof(of_weights[side]);
      }
      return bytes;
    }
  };

  struct Promotion {
    float factors[2]
                 [4];  // for each side and each of the thread's rows, an even and an odd column's

    EXT_DEVICE void add(float* sums, const float (&partial)[64], int side) const {
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[i] = fmaf(partial[i], factors[side][i % 4], sums[i]);
    }
  };

  EXT_DEVICE Fp8BlockScales(const Params& params, const GroupedTile& tile, int columns, int warp)
      : token_((Gathered ? 0 : tile.row % 4) + 16 * warp + Fragment<128>::first_row()) {
#pragma unroll
    for (int i = 0; i < 4 * (OfBlocks && OfRows); ++i) {
      const int column = min(tile.column + i / 2 * 128 + i % 2, columns - 1);
      of_rows_[i / 2][i % 2] =
          __ldg(params.of_weight_rows + i64(tile.group.index) * columns + column);
    }
  }

  EXT_DEVICE Promotion promotion(const Stage& stage) const {
    Promotion promotion;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int side = i / 4, row = i / 2 % 2, column = i % 2;
      const float of_weights =
          OfBlocks ? stage.of_weights[side][column].x * of_rows_[side][column] : 1;
      promotion.factors[side][i % 4] = stage.of_tokens[token_ + 8 * row] * of_weights;
    }
    return promotion;
  }

  template <int Columns>
  static EXT_DEVICE void finish(const Params& params, const GroupedTile& tile, int columns,
                                Fragment<Columns>& acc) {
    if (OfBlocks || !OfRows) return;
    const int first = tile.column + acc.first_column(), room = columns - first;
    const float* own = params.of_weight_rows + (i64(tile.group.index) * columns + first);
    acc.for_each([&](float& sum, int, int i) {
      sum *= acc.column_offset(i) < room ? __ldg(own + acc.column_offset(i)) : 0.f;
    });
  }

 private:
  const int token_;  // the place of the thread's first in a Stage
  float of_rows_[2][2] = {{1, 1}, {1, 1}};
};

}  // namespace ext::sm90
