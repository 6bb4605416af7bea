// Prepares the fast route, in which every row of both operands has one scale: its largest, the top.
//
// It folds the tokens' rows, finds the weights' tops, and marks each group in which a row's scales
// lie too far apart. Beside e2m1 weights, each 128 bytes of a folded row have word w of block b at
// place 4 w + b: a thread of the product then holds whole blocks of the weights.
#pragma once

#include "common/fragment.cuh"
#include "common/mx_rows.cuh"
#include "common/predicated.cuh"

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
struct Fold {
  using Weights = typename Config::Format;
  static constexpr int kThreads = 256, kPieces = 4, kScaleWords = 8;
  static constexpr bool kReorders = Weights::kBits == 4;

  struct Params {
    RowsProblem tokens;
    const u8* data;
    i64 row_stride;
    const u8* scales;
    u8* folded;  // its rows are padded with zeros to a multiple of 128
    float* token_factors;
    const u8* weights;
    i64 expert_stride, weight_stride;
    const u8* weight_scales;
    float* weight_factors;  // [experts, padded rows]
    Marks* marks;
    u32 columns, weight_tiles, weight_blocks;
  };

  static EXT_DEVICE void run(const Params& params) {
    if (blockIdx.x < params.weight_blocks) return scan_weights(params);
    Rows<kRagged> rows(params.tokens);
    rows.for_each_item(blockIdx.x - params.weight_blocks, gridDim.x - params.weight_blocks,
                       [&](int index, int) { fold_row(params, rows, rows.with_index(index)); });
  }

  static EXT_DEVICE void fold_row(const Params& params, const Rows<kRagged>& rows, const Row& row) {
    if (!row.has_scales) return;
    const int lane = threadIdx.x % 32, blocks = params.tokens.blocks;
    const u8* data = params.data + row.index * params.row_stride;
    for (int block = 4 * lane; block < blocks; block += 128) prefetch_to_l2(data + 32 * block);
    u32 top = 0, bottom = kNanScale;
#pragma unroll 4
    for (int block = lane; block < blocks; block += 32) {
      const u32 scale = rows.scale(params.scales, row, block);
      top = max(top, scale), bottom = min(bottom, scale);
    }
    if (bottom == 0) {
      bottom = kNanScale;
      for (int block = lane; block < blocks; block += 32) {
        bottom =
            min(bottom, unless_zeros<E4M3>(rows.scale(params.scales, row, block), data, block));
      }
    }
    top = __reduce_max_sync(kAllLanes, top);
    if (would_damage<E4M3>(top, bottom)) params.marks[row.group].would_be_damaged = 1;
    if (lane == 0) params.token_factors[row.index] = scale_value(top);

    const int padded_blocks = ceil_div(blocks, 4) * 4;
    u8* folded = params.folded + i64(row.index) * padded_blocks * 32 + 16 * lane;
#pragma unroll 1
    for (int start = 0; start < blocks; start += 16 * kPieces) {
      u32 words[kPieces][4] = {}, scales[kPieces];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const int piece = kReorders ? lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2 : lane;
        const int block = start + 16 * i + piece / 2;
        if (block < blocks) load_16_bytes(words[i], data + 32 * block + piece % 2 * 16);
        scales[i] = rows.scale(params.scales, row, block);
      }
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const u32 factor = folding_factor(top - scales[i]);
#pragma unroll
        for (int w = 0; w < 4; ++w) words[i][w] = fold(words[i][w], factor);
        if (kReorders) transpose_quad(words[i], lane % 4);
        const int first = start + 16 * i;
        store_16_bytes_if(first + lane / 2 < padded_blocks, folded + 32 * first, words[i]);
      }
    }
  }

  // A thread takes a row, such that the 128 of a tile read it in order.
  static EXT_DEVICE void scan_weights(const Params& params) {
    const u32 height = ceil_div(params.columns, 128) * 128, blocks = params.tokens.blocks;
    const u32 thread = blockIdx.x * kThreads + threadIdx.x;
    const u32 padded = thread / 128 * 128 + thread % 4 * 32 + thread % 128 / 4;
    const u32 expert = padded / height, row = padded % height;
    if (expert >= params.tokens.groups.count) return;
    const u8* scales = params.weight_scales + swizzled(padded, 0, params.weight_tiles);
    const u32 last_word = 0x3210 & 0xffff >> 4 * (-blocks % 4);
    u32 top = 0, bottom = ~0u;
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
        top = max(max(max(top, four), four << 8), max(four << 16, four << 24));
        bottom = min(min(min(bottom, four), four << 8), min(four << 16, four << 24));
      }
    }
    top >>= 24, bottom >>= 24;
    params.weight_factors[padded] = scale_value(top);
    const bool exists = row < params.columns;
    if (Config::kMarksUnfolded && __any_sync(kAllLanes, exists && top != bottom)) {
      params.marks[expert].has_unfolded_weights = 1;
    }
    if (!exists || !would_damage<Weights>(top, bottom)) return;
    const u8* data = params.weights + expert * params.expert_stride + row * params.weight_stride;
    bottom = kNanScale;
#pragma unroll 1
    for (u32 block = 0; block < blocks; ++block) {
      bottom = min(bottom, unless_zeros<Weights>(scales[block / 4 * 512 + block % 4], data, block));
    }
    if (would_damage<Weights>(top, bottom)) params.marks[expert].would_be_damaged = 1;
  }
};

}  // namespace ext::mx
