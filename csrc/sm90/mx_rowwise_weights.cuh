// A thread's weights on the fast route (mx_requantize.cuh): e4m3, relative to their row-wise scale.
#pragma once

#include "gemm/mx_weights.cuh"
#include "sm80/ptx.cuh"

namespace ext::mx {

template <class Format, int Rows, int Chunks, int Fragments>
class RowwiseWeights : ThreadWeights<Format, Rows, Chunks, Fragments> {
  using Base = ThreadWeights<Format, Rows, Chunks, Fragments>;
  using Tile = typename Base::Tile;
  using Scales = ScaleTiles<Rows, Chunks>;
  using Quad = QuadRows<Fragments>;

 public:
  using Operand = u32[4][4];  // a chunk of one fragment

  // `factors` has the scale of each of the expert's rows.
  EXT_DEVICE RowwiseWeights(int tile_row, int warp_row, const float* factors)
      : Base(tile_row, warp_row) {
    const float* own = factors + tile_row + warp_row + Quad::first();
#pragma unroll
    for (int j = 0; j < Quad::kCount; ++j) {
      max_exponents_ |= __float_as_uint(__ldg(own + (j ^ Quad::twist()))) >> 23 << 8 * j;
    }
    const u32 quad = thread_index() % 8, matrix = thread_index() % 32 / 8;
    matrices_ =
        Tile::place(warp_row + Quad::first(quad) + (matrix % 2 ^ Quad::twist(quad)), matrix / 2);
  }

  EXT_DEVICE void convert(Operand& operand, const Tile& tile, const Scales& scales, int chunk,
                          int fragment) const {
    if constexpr (Format::kBits == 8) {
      from_bytes(operand, tile, scales, fragment);
    } else {
      from_nibbles(operand, tile, scales, chunk, fragment);
    }
  }

  EXT_DEVICE float row_factor(int j) const {
    return scale_value(max_exponent(j)) * (Format::kBits == 4 ? 1.f / 64 : 1.f);
  }

 private:
  // K keeps its order here, so a lane has some of each block.
  EXT_DEVICE void from_bytes(Operand& operand, const Tile& tile, const Scales& scales,
                             int fragment) const {
    static_assert(Chunks == 1);
    u32 shifts[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int j = 2 * fragment + r;
      shifts[r] = permute(max_exponents_, 0, 0x1111 * j) - this->four_scales(scales, j, 0);
    }
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const u32 address =
          (shared_address(&tile) + matrices_) ^ Tile::place(2 * fragment, 2 * block);
      sm80::load_matrices<false>(operand[block], address);
    }
    // Weights that mx_fold has prepared need nothing more.
    if (!__any_sync(kAllLanes, shifts[0] | shifts[1])) return;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      // Only zeros are shifted by more than 14, and any finite factor does for them.
      const u32 exponents = ~shifts[i % 2] << 2 & 0x3c3c3c3c;
      u32& word = operand[i / 4][i % 4];
      word = requantize(word, permute(exponents, 0, 0x0404 + 0x1010 * (i / 4)));
    }
  }

  // A table has the eight magnitudes, times 64 and over 2^shift.
  EXT_DEVICE void from_nibbles(Operand& operand, const Tile& tile, const Scales& scales, int chunk,
                               int fragment) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int j = 2 * fragment + r;
      const u32 shift = min(max_exponent(j) - this->own_scale(scales, j, chunk), 11u);
      const u32 low = 0x6c686000 - shift * 0x08080800, high = 0x7c787470 - shift * 0x08080808;
      u32 words[4];
      this->load(words, tile, j, chunk, threadIdx.x % 4);
#pragma unroll
      for (int w = 0; w < 8; ++w) {
        const u32 codes = words[w / 2], half = w % 2;
        const u32 sizes = permute(low, high, (codes & 0x77777777) >> 16 * half);
        const u32 signs = permute(codes << 4, codes, half ? 0x7362 : 0x5140);
        operand[w / 2][half * 2 + r] = sizes | signs & 0x80808080;
      }
    }
  }

  EXT_DEVICE u32 max_exponent(int j) const { return max_exponents_ >> 8 * j & 255; }

  u32 max_exponents_ = 0, matrices_;
};

}  // namespace ext::mx
