// Turns FP8 values into bf16, which is exact, as contiguous [batch, heads, keys, dim]. Keys beyond
// the valid ones are left unwritten. A CTA takes 128 keys.
#pragma once

#include "attention/inputs.cuh"
#include "common/fp8.cuh"

namespace ext::sm90 {

template <class Config>
struct UpcastValues {
  static constexpr int kVectors = Config::kVDim / 8;  // of a row; each becomes 16 bytes
  static_assert(Config::kVDim % 16 == 0, "256 threads take whole rounds of vectors");

  struct Params {
    RowTensor<const u8> v;
    uint4* out;
    AttentionSizes sizes;
    Extras<Config> extras;
    int blocks_per_head;
  };

  static EXT_DEVICE u32 upcast(u16 codes) { return widen_e4m3<bf16>(codes); }

  static EXT_DEVICE void run(const Params& p) {
    const u32 flat_head = blockIdx.x / p.blocks_per_head;
    const u32 kv_heads = p.sizes.heads / p.sizes.heads_per_kv_head, batch = flat_head / kv_heads;
    const int first_key = blockIdx.x % p.blocks_per_head * 128;
    const int valid_vectors =
        min(p.extras.sequence(p.sizes, batch).length - first_key, 128) * kVectors;
    const u8* source = p.v.row(batch, flat_head % kv_heads, first_key);
    uint4* target = p.out + (i64(flat_head) * p.sizes.keys.length + first_key) * kVectors;
    uint2 codes[kVectors / 2] = {};
#pragma unroll
    for (int round = 0; round < kVectors / 2; ++round) {
      const int vector = 256 * round + threadIdx.x;
      const auto* row = reinterpret_cast<const uint2*>(source + vector / kVectors * p.v.row_stride);
      if (vector < valid_vectors) codes[round] = __ldg(row + vector % kVectors);
    }
#pragma unroll
    for (int round = 0; round < kVectors / 2; ++round) {
      const int vector = 256 * round + threadIdx.x;
      const auto [low, high] = codes[round];
      if (vector < valid_vectors)
        target[vector] = {upcast(low), upcast(low >> 16), upcast(high), upcast(high >> 16)};
    }
  }
};

}  // namespace ext::sm90
