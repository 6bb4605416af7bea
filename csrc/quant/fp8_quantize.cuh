// Quantises tokens to e4m3, with a scale in fp32 for each 128 of K that takes the largest value there
// to the format's. The scales lie [K / 128, tokens], so that a tile's are neighbours.
#pragma once

#include "common/predicated.cuh"
#include "quant/mx_rows.cuh"

namespace ext::mx {

EXT_DEVICE float fp8_block_scale(float largest_magnitude) {
  constexpr float kLargestCode = 448;
  return max_or_nan(largest_magnitude * (1 / kLargestCode), 0x1p-126f);
}

// A CTA takes kBlocks blocks of each of kTokens tokens. Half a warp has one token.
template <class Config>
struct QuantizeFp8Blocks {
  using Element = typename Config::Element;
  static constexpr int kTokens = 16, kBlocks = 4;

  struct Params {
    const Element* x;
    i64 row_stride;
    u8* data;
    float* scales;
    int tokens, k_size, scale_stride;
  };

  static EXT_DEVICE void run(const Params& params) {
    const u32 strips = ceil_div(params.k_size, 128 * kBlocks);
    const int token = blockIdx.x / strips * kTokens + threadIdx.x / 16;
    const int first = blockIdx.x % strips * 128 * kBlocks + threadIdx.x % 16 * 8;
    const auto exists = [&](int k) { return token < params.tokens && k < params.k_size; };
    EightOf<Element> held[kBlocks] = {};
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int k = first + 128 * i;
      if (exists(k)) held[i].load(params.x + token * params.row_stride + k);
    }
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      u32 largest = held[i].largest_in_block();
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 4));
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 8));
      const float scale = fp8_block_scale(__uint_as_float(largest));
      const float inverse = 1 / scale;
      float values[8];
      held[i].unpack(values);
#pragma unroll
      for (float& value : values) value *= inverse;
      const int k = first + 128 * i;
      u8* target = params.data + i64(token) * params.k_size + k;
      store_if(exists(k), reinterpret_cast<u64*>(target), E4M3::encode(values));
      if (exists(k) && threadIdx.x % 16 == 0)
        params.scales[i64(k / 128) * params.scale_stride + token] = scale;
    }
  }
};

}  // namespace ext::mx
