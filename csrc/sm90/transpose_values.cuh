// Turns FP8 values from [keys, dim] into [dim, padded keys], with zeros beyond the valid keys.
// Of each 16 keys, word t holds 2t, 2t + 1, 2t + 8 and 2t + 9, as the weights do (fragment.cuh).
// A CTA takes 128 keys.
#pragma once

#include "attention/inputs.cuh"

namespace ext::sm90 {

template <class Config>
struct TransposeValues {
  static constexpr int kDim = Config::kVDim, kWords = ceil_div(kDim, 16) * 4;

  struct Params {
    RowTensor<const u8> v;  // with zeros up to a multiple of 16 columns
    u32* out;
    AttentionSizes sizes;
    Extras<Config> extras;
    int blocks_per_head;
  };

  static EXT_DEVICE void run(const Params& p) {
    __shared__ u32 rows[128][kWords + 1];
    const u32 flat_head = blockIdx.x / p.blocks_per_head, block = blockIdx.x % p.blocks_per_head;
    const u32 kv_heads = p.sizes.heads / p.sizes.heads_per_kv_head, batch = flat_head / kv_heads;
    const u8* source = p.v.row(batch, flat_head % kv_heads, 0);
    const int length = p.extras.sequence(p.sizes, batch).length;
    for (int i = threadIdx.x; i < 32 * kWords; i += 256) {
      const int row = i / (kWords / 4), vector = i % (kWords / 4), key = 128 * block + row;
      uint4 words = {};
      if (key < length)
        words = __ldg(reinterpret_cast<const uint4*>(source + key * p.v.row_stride) + vector);
      u32* target = rows[row] + 4 * vector;
      target[0] = words.x, target[1] = words.y, target[2] = words.z, target[3] = words.w;
    }
    __syncthreads();
    const int lane = threadIdx.x % 32, first = lane / 4 * 16 + lane % 4 * 2;
    for (int word = threadIdx.x / 32; word < kWords; word += 8) {
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) {
        const auto pair = [&](int key) {
          return __byte_perm(rows[key][word], rows[key + 1][word], 0x40 + 0x11 * byte);
        };
        const i64 row = i64(flat_head) * kDim + 4 * word + byte;
        if (4 * word + byte >= kDim) break;
        p.out[(row * p.blocks_per_head + block) * 32 + lane] =
            __byte_perm(pair(first), pair(first + 8), 0x5410);
      }
    }
  }
};

}  // namespace ext::sm90
