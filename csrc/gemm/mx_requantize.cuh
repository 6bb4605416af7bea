// Requantises MX operands to row-wise scales for `fast=True`. A row's scale is its maximum
// exponent.
//
// It rewrites the tokens' rows, finds the weights' maximum exponents, and flags each group in which
// a row's scales lie too far apart. Beside e2m1 weights, each 128 bytes of a token's row have word
// w of block b at place 4 w + b: a thread of the GEMM then holds whole blocks of the weights.
#pragma once

#include "common/fragment.cuh"
#include "common/predicated.cuh"
#include "quant/mx_rows.cuh"

namespace ext::mx {

// The least scale that matters. Byte 0 is what a block of zeros has.
template <class Format>
EXT_DEVICE u32 unless_zeros(u32 scale, const u8* row, int block) {
  if (scale) return scale;
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < Format::kBits; ++i) {
    bits |= reinterpret_cast<const u32*>(row)[block * Format::kBits + i];
  }
  return bits & (Format::kBits == 4 ? 0x77777777 : 0x7f7f7f7f) ? 0 : kNanScale;
}

template <class Config>
struct Requantize {
  using Weights = typename Config::Format;
  static constexpr int kThreads = 256, kVectors = 4, kScaleWords = 8;
  static constexpr bool kReorders = Weights::kBits == 4;

  struct Params {
    RowsProblem tokens;
    const u8* data;
    i64 row_stride;
    const u8* scales;
    u8* requantized;  // its rows are padded with zeros to a multiple of 128
    float* token_factors;
    const u8* weights;
    i64 expert_stride, weight_stride;
    const u8* weight_scales;
    float* weight_factors;  // [experts, padded rows]
    GroupFlags* flags;
    u32 columns, weight_tiles, weight_ctas;
  };

  static EXT_DEVICE void run(const Params& params) {
    if (blockIdx.x < params.weight_ctas) return scan_weights(params);
    Rows<kRagged> rows(params.tokens);
    rows.for_each_item(
        blockIdx.x - params.weight_ctas, gridDim.x - params.weight_ctas,
        [&](int index, int) { requantize_row(params, rows, rows.with_index(index)); });
  }

  static EXT_DEVICE void requantize_row(const Params& params, const Rows<kRagged>& rows,
                                        const Row& row) {
    if (!row.has_scales) return;
    const int lane = threadIdx.x % 32, blocks = params.tokens.blocks;
    const u8* data = params.data + row.index * params.row_stride;
    for (int block = 4 * lane; block < blocks; block += 128) prefetch_to_l2(data + 32 * block);
    u32 max_exponent = 0, min_exponent = kNanScale;
#pragma unroll 4
    for (int block = lane; block < blocks; block += 32) {
      const u32 scale = rows.scale(params.scales, row, block);
      max_exponent = max(max_exponent, scale), min_exponent = min(min_exponent, scale);
    }
    if (min_exponent == 0) {
      min_exponent = kNanScale;
      for (int block = lane; block < blocks; block += 32) {
        min_exponent = min(min_exponent,
                           unless_zeros<E4M3>(rows.scale(params.scales, row, block), data, block));
      }
    }
    max_exponent = __reduce_max_sync(kAllLanes, max_exponent);
    if (is_out_of_range<E4M3>(max_exponent, min_exponent))
      params.flags[row.group].exceeds_range = 1;
    if (lane == 0) params.token_factors[row.index] = scale_value(max_exponent);

    const int padded_blocks = round_up(blocks, 4);
    u8* requantized = params.requantized + i64(row.index) * padded_blocks * 32 + 16 * lane;
#pragma unroll 1
    for (int start = 0; start < blocks; start += 16 * kVectors) {
      u32 words[kVectors][4] = {}, scales[kVectors];
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const int vector = kReorders ? lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2 : lane;
        const int block = start + 16 * i + vector / 2;
        if (block < blocks) load_16_bytes(words[i], data + 32 * block + vector % 2 * 16);
        scales[i] = rows.scale(params.scales, row, block);
      }
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const u32 factor = requantize_factor(max_exponent - scales[i]);
#pragma unroll
        for (int w = 0; w < 4; ++w) words[i][w] = requantize(words[i][w], factor);
        if (kReorders) transpose_quad(words[i], lane % 4);
        const int first = start + 16 * i;
        store_16_bytes_if(first + lane / 2 < padded_blocks, requantized + 32 * first, words[i]);
      }
    }
  }

  // A thread takes a row, such that the 128 of a tile read it in order.
  static EXT_DEVICE void scan_weights(const Params& params) {
    const u32 height = round_up(params.columns, 128), blocks = params.tokens.blocks;
    const u32 thread = blockIdx.x * kThreads + threadIdx.x;
    const u32 padded = thread / 128 * 128 + thread % 4 * 32 + thread % 128 / 4;
    const u32 expert = padded / height, row = padded % height;
    if (expert >= params.tokens.groups.count) return;
    const u8* scales = params.weight_scales + swizzled(padded, 0, params.weight_tiles);
    const u32 last_word = 0x3210 & 0xffff >> 4 * (-blocks % 4);
    u32 max_exponent = 0, min_exponent = ~0u;
#pragma unroll 1
    for (u32 start = 0; start < blocks; start += 4 * kScaleWords) {
      u32 words[kScaleWords];
#pragma unroll
      for (int i = 0; i < kScaleWords; ++i) {
        const u32 tile = min(start / 4 + i, (blocks - 1) / 4);
        words[i] = load_if(true, reinterpret_cast<const u32*>(scales + 512 * tile), 0);
      }
#pragma unroll
      for (int i = 0; i < kScaleWords; ++i) {
        // Padding is replaced by copies of a real scale. Then only the top bytes count.
        const u32 four = permute(words[i], 0, start + 4 * i + 4 < blocks ? 0x3210 : last_word);
        max_exponent = max(max(max(max_exponent, four), four << 8), max(four << 16, four << 24));
        min_exponent = min(min(min(min_exponent, four), four << 8), min(four << 16, four << 24));
      }
    }
    max_exponent >>= 24, min_exponent >>= 24;
    params.weight_factors[padded] = scale_value(max_exponent);
    const bool exists = row < params.columns;
    if (Config::kFlagsBlockScales &&
        __any_sync(kAllLanes, exists && max_exponent != min_exponent)) {
      params.flags[expert].has_block_scales = 1;
    }
    if (!exists || !is_out_of_range<Weights>(max_exponent, min_exponent)) return;
    const u8* data = params.weights + expert * params.expert_stride + row * params.weight_stride;
    min_exponent = kNanScale;
#pragma unroll 1
    for (u32 block = 0; block < blocks; ++block) {
      min_exponent = min(min_exponent,
                         unless_zeros<Weights>(scales[block / 4 * 512 + block % 4], data, block));
    }
    if (is_out_of_range<Weights>(max_exponent, min_exponent))
      params.flags[expert].exceeds_range = 1;
  }
};

}  // namespace ext::mx
