// UpcastWeights for the formats of quant/scaled_formats.cuh.
#pragma once

#include "gemm/mx_weights.cuh"
#include "quant/scaled_formats.cuh"

namespace ext::mx {

template <class Format, int Rows, int Chunks, int Fragments, bool KeepsOrder>
class UpcastWeights<Format, Rows, Chunks, Fragments, KeepsOrder, /*IsMx=*/false>
    : ThreadWeights<Format, Rows, Chunks, Fragments> {
  using Base = ThreadWeights<Format, Rows, Chunks, Fragments>;
  static constexpr int kCount = 2 * Fragments, kWords = Format::kScaleWords;
  static constexpr int kBlocks =
      KeepsOrder ? 4 : 1;  // of a row's chunk, that a lane has weights of

 public:
  using Operand = u32[4][4];

  EXT_DEVICE UpcastWeights(int tile_row, int warp_row) : Base(tile_row, warp_row) {}

  // The padding of the scales holds zeros.
  EXT_DEVICE void start_chunk(const ScalesOf<Format, Rows, Chunks>& tiles, int chunk, int) {
#pragma unroll
    for (int j = 0; j < kCount * (kWords > 0); ++j) {
      if constexpr (Format::kHasMantissas) ratios_[j] = blocks_[j][0].mantissa;
      u32 word;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const int block = KeepsOrder ? i : threadIdx.x % 4;
        if (i * kWords % 4 == 0)
          word = this->four_scales(tiles, j, kWords * chunk + block * kWords / 4);
        blocks_[j][i].start(word, block);
      }
      if constexpr (Format::kHasMantissas) ratios_[j] *= flushed_reciprocal(blocks_[j][0].mantissa);
    }
  }

  // Has the accumulators count in units of the new chunk's mantissa, so that they need no second
  // set for its partial sums.
  template <int Values>
  EXT_DEVICE void rescale(float (&acc)[Fragments][Values]) const {
#pragma unroll
    for (int i = 0; i < Fragments * Values * Format::kHasMantissas; ++i)
      acc[i / Values][i % Values] *= ratios_[i / Values * 2 + i / 2 % 2];
  }

  EXT_DEVICE void convert(Operand& operand, const typename Base::Tile& tile, int chunk, int half,
                          int fragment) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int j = 2 * fragment + r;
      u32 codes[4];
      this->template load_half<KeepsOrder>(codes, tile, j, chunk, half);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (Format::kHasNanCodes && i % 2 == 0) marks_[j] |= mark_not_finite<E4M3>(codes[i / 2]);
        operand[i / 2][i % 2 * 2 + r] =
            KeepsOrder ? blocks_[j][(2 * half + i / 4) % kBlocks].pair(codes, i / 2 % 2, i)
                       : blocks_[j][0].pair(codes, half, i);
      }
    }
  }

  static EXT_DEVICE constexpr bool has_large() { return false; }
  static EXT_DEVICE void enlarge(Operand&, int, int) {}

  // For a whole warp.
  EXT_DEVICE float row_factor(int j) const {
    float factor = Format::kRowFactor;
    if constexpr (Format::kHasMantissas) factor *= blocks_[j][0].mantissa;
    return Format::kHasNanCodes ? factor * nan_if_marked(marks_[j]) : factor;
  }

 private:
  typename Format::Block blocks_[kCount][kBlocks];
  float ratios_[kCount];
  u32 marks_[kCount] = {};
};

}  // namespace ext::mx
