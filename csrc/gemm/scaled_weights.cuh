// UpcastWeights for the formats of quant/scaled_formats.cuh.
#pragma once

#include "gemm/mx_weights.cuh"
#include "quant/scaled_formats.cuh"

namespace ext::mx {

template <class Format, int Rows, int Chunks, int Fragments>
class UpcastWeights<Format, Rows, Chunks, Fragments, /*IsMx=*/false>
    : ThreadWeights<Format, Rows, Chunks, Fragments> {
  using Base = ThreadWeights<Format, Rows, Chunks, Fragments>;
  static constexpr int kCount = 2 * Fragments, kWords = Format::kScaleWords;

 public:
  using Operand = u32[4][4];

  EXT_DEVICE UpcastWeights(int tile_row, int warp_row) : Base(tile_row, warp_row) {}

  // The padding of the scales holds zeros.
  EXT_DEVICE void start_chunk(const ScalesOf<Format, Rows, Chunks>& tiles, int chunk, int) {
    const int lane = threadIdx.x % 4;
#pragma unroll
    for (int j = 0; j < kCount * (kWords > 0); ++j) {
      if constexpr (Format::kHasMantissas) ratios_[j] = blocks_[j].mantissa;
      blocks_[j].start(this->four_scales(tiles, j, kWords * chunk + lane * kWords / 4), lane);
      if constexpr (Format::kHasMantissas) ratios_[j] *= fast_reciprocal(blocks_[j].mantissa);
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
    const u32 lane = threadIdx.x % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int j = 2 * fragment + r;
      u32 codes[4];
      this->load(codes, tile, j, chunk, Format::kBits == 8 ? 2 * lane + half : lane);
#pragma unroll
      for (int pair = 0; pair < 8; ++pair) {
        if (Format::kHasNanCodes && pair % 2 == 0)
          marks_[j] |= mark_not_finite<E4M3>(codes[pair / 2]);
        operand[pair / 2][pair % 2 * 2 + r] = blocks_[j].pair(codes, half, pair);
      }
    }
  }

  static EXT_DEVICE constexpr bool has_large() { return false; }
  static EXT_DEVICE void enlarge(Operand&, int) {}

  // For a whole warp.
  EXT_DEVICE float row_factor(int j) const {
    float factor = Format::kRowFactor;
    if constexpr (Format::kHasMantissas) factor *= blocks_[j].mantissa;
    return Format::kHasNanCodes ? factor * nan_if_marked(marks_[j]) : factor;
  }

 private:
  typename Format::Block blocks_[kCount];
  float ratios_[kCount];
  u32 marks_[kCount] = {};
};

}  // namespace ext::mx
