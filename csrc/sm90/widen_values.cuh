// Turns FP8 values into bf16, which is exact, as contiguous [batch, heads, keys, dim]. Keys beyond
// the valid ones are left unwritten. A thread block takes 128 keys.
#pragma once

#include "common/attention_inputs.cuh"
#include "common/fp8.cuh"

namespace ext::sm90 {

template <class Config>
struct WidenValues {
  static constexpr int kPieces = Config::kVDim / 8;  // of a row; each becomes 16 bytes
  static_assert(Config::kVDim % 16 == 0, "256 threads take whole rounds of pieces");

  struct Params {
    RowTensor<const u8> v;
    uint4* widened;
    AttentionSizes sizes;
    Extras<Config> extras;
    int blocks_per_head;
  };

  static EXT_DEVICE u32 widen(u16 codes) {
    const u32 halves = fp8_to_halves<4>(codes);
    return bf16::pack(f16{u16(halves)}, f16{u16(halves >> 16)});
  }

  static EXT_DEVICE void run(const Params& p) {
    const u32 flat_head = blockIdx.x / p.blocks_per_head;
    const u32 kv_heads = p.sizes.heads / p.sizes.heads_per_kv_head, batch = flat_head / kv_heads;
    const int first_key = blockIdx.x % p.blocks_per_head * 128;
    const int valid_pieces = min(p.extras.limits(p.sizes, batch).length - first_key, 128) * kPieces;
    const u8* source = p.v.row(batch, flat_head % kv_heads, first_key);
    uint4* target = p.widened + (i64(flat_head) * p.sizes.keys.length + first_key) * kPieces;
    uint2 codes[kPieces / 2] = {};
#pragma unroll
    for (int round = 0; round < kPieces / 2; ++round) {
      const int piece = 256 * round + threadIdx.x;
      const auto* row = reinterpret_cast<const uint2*>(source + piece / kPieces * p.v.row_stride);
      if (piece < valid_pieces) codes[round] = __ldg(row + piece % kPieces);
    }
#pragma unroll
    for (int round = 0; round < kPieces / 2; ++round) {
      const int piece = 256 * round + threadIdx.x;
      const auto [low, high] = codes[round];
      if (piece < valid_pieces)
        target[piece] = {widen(low), widen(low >> 16), widen(high), widen(high >> 16)};
    }
  }
};

}  // namespace ext::sm90
