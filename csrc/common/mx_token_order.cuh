// The order of K in which 16-bit tokens meet widened weights (mx_weights.cuh).
//
// A chunk has 16 pieces of eight values, and block b is pieces 4 b to 4 b + 3. In the MMA's order,
// word b of piece 4 w + i is pair i of what was piece 4 b + w.
#pragma once

#include "common/ptx.cuh"

namespace ext::mx {

// Neighbours beside 8-bit weights, and values i and i + 4 beside 4-bit ones.
template <class Weights>
EXT_DEVICE u32 token_pair(const u32 (&piece)[4], int i) {
  if (Weights::kBits == 8) return piece[i];
  return permute(piece[i / 2], piece[2 + i / 2], i % 2 ? 0x7632 : 0x5410);
}

// For a whole warp: reorders eight rows in place. They lie in two swizzled panels of 64 of K, and
// zeros stand for a second one that is not loaded.
template <class Weights>
EXT_DEVICE void reorder_tokens(u32 address, u32 panel_bytes, bool has_second) {
  const u32 row = threadIdx.x % 8, w = threadIdx.x % 32 / 8;
  const u32 line = address + row * 128 + row * 16;
  u32 pieces[4][4] = {};
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    if (b < 2 || has_second)
      load_shared(pieces[b], (line ^ 16 * (b % 2 * 4 + w)) + b / 2 * panel_bytes);
  }
  __syncwarp();
  // One address serves all four stores, which keeps a warp within 32 registers.
  const u32 first = (line ^ w % 2 * 64) + w / 2 * panel_bytes;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 words[] = {token_pair<Weights>(pieces[0], i), token_pair<Weights>(pieces[1], i),
                         token_pair<Weights>(pieces[2], i), token_pair<Weights>(pieces[3], i)};
    store_shared(first ^ 16 * i, words);
  }
}

}  // namespace ext::mx
