// Dequantises the weights of scaled_formats.cuh, with the GEMMs' own conversions. A thread takes a
// block of 32.
#pragma once

#include "common/vector.cuh"
#include "quant/scaled_formats.cuh"

namespace ext::mx {

template <class Config>
struct DequantizeWeights {
  using Format = typename Config::Format;
  using Element = typename Config::Element;
  static constexpr int kThreads = 128;

  struct Params {
    const u8* data;
    i64 expert_stride, row_stride;
    const u8* scales;
    const float* row_scale;   // [experts, rows]; may be null
    Vector<Element, 8>* out;  // with two parts, a second stack has what rounding left
    i64 blocks;
    u32 rows, blocks_per_row, scale_tiles;
  };

  static EXT_DEVICE void run(const Params& p) {
    const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x;
    if (index >= p.blocks) return;
    const u32 flat_row = index / p.blocks_per_row, column = index % p.blocks_per_row;
    const u32 expert = flat_row / p.rows, row = flat_row % p.rows;
    float factor = Format::kRowFactor * (p.row_scale ? p.row_scale[flat_row] : 1.f);
    typename Format::Block block;
    if constexpr (Format::kScaleWords > 0) {
      const u32 padded_row = expert * round_up(p.rows, 128) + row;
      const i64 at = swizzled(padded_row, column * Format::kScaleWords / 4 * 4, p.scale_tiles);
      block.start(*reinterpret_cast<const u32*>(p.scales + at), column);
    }
    if constexpr (Format::kHasMantissas) factor *= block.mantissa;
    const u8* source = p.data + expert * p.expert_stride + row * p.row_stride;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 codes[4];
      load_16_bytes(codes, source + 16 * (Format::kBits == 8 ? 2 * column + half : column));
      float values[2][8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const u32 pair = block.pair(codes, half, i);
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const bool is_nan =
              Format::kHasNanCodes && (codes[i / 2] >> 8 * (i % 2 * 2 + side) & 127) == 127;
          values[i / 4][Format::kBits == 8 ? i % 4 * 2 + side : i % 4 + 4 * side] =
              is_nan ? not_a_number() : bf16{u16(pair >> 16 * side)} * factor;
        }
      }
      store(p, 4 * index + 2 * half, values[0]), store(p, 4 * index + 2 * half + 1, values[1]);
    }
  }

  static EXT_DEVICE void store(const Params& p, i64 vector, float (&values)[8]) {
    const Vector<Element, 8> rounded = rounded_vector<Element>(values);
    p.out[vector] = rounded;
    if constexpr (Config::kParts == 2) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] -= float(rounded.of[i]);
      p.out[4 * p.blocks + vector] = rounded_vector<Element>(values);
    }
  }
};

}  // namespace ext::mx
