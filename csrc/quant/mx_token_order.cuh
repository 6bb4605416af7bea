// The order of K in which 16-bit tokens meet upcast weights (mx_weights.cuh).
//
// A chunk has 16 vectors of eight values, and block b is vectors 4 b to 4 b + 3. In the MMA's
// order, word b of vector 4 w + i is pair i of what was vector 4 b + w. So it holds these K:
//
//   vector  beside 8-bit weights              beside 4-bit weights
//   0       0 1  32 33  64 65  96 97          0 4  32 36  64 68  96 100
//   1       2 3  34 35  66 67  98 99          1 5  33 37  65 69  97 101
//   4       8 9  40 41  72 73  104 105        8 12 40 44  72 76  104 108
#pragma once

#include "common/fragment.cuh"

namespace ext::mx {

// Neighbours beside 8-bit weights, and values i and i + 4 beside 4-bit ones.
template <class Weights>
EXT_DEVICE u32 token_pair(const u32 (&vector)[4], int i) {
  if (Weights::kBits == 8) return vector[i];
  return permute(vector[i / 2], vector[2 + i / 2], i % 2 ? 0x7632 : 0x5410);
}

// The vector of a row that a lane loads, so as to get vector `place` from reorder_in_quad.
EXT_DEVICE int vector_to_reorder(u32 place) {
  return place / 16 * 16 + place % 4 * 4 + place / 4 % 4;
}

// For a whole warp, whose lanes have neighbouring places.
template <class Weights>
EXT_DEVICE void reorder_in_quad(u32 (&words)[4], const u32 (&vector)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = token_pair<Weights>(vector, i);
  transpose_quad(words, threadIdx.x % 4);
}

// For a whole warp: reorders eight rows in place. They lie in two swizzle atoms of 64 of K, and
// zeros stand for a second one that is not loaded.
template <class Weights>
EXT_DEVICE void reorder_tokens(u32 address, u32 atom_bytes, bool has_second) {
  const u32 row = threadIdx.x % 8, w = threadIdx.x % 32 / 8;
  const u32 line = address + row * 128 + row * 16;
  u32 vectors[4][4] = {};
#pragma unroll
  for (int b = 0; b < 4; ++b) {
    if (b < 2 || has_second)
      load_shared(vectors[b], (line ^ 16 * (b % 2 * 4 + w)) + b / 2 * atom_bytes);
  }
  __syncwarp();
  // One address serves all four stores, which keeps a warp within 32 registers.
  const u32 first = (line ^ w % 2 * 64) + w / 2 * atom_bytes;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 words[] = {token_pair<Weights>(vectors[0], i), token_pair<Weights>(vectors[1], i),
                         token_pair<Weights>(vectors[2], i), token_pair<Weights>(vectors[3], i)};
    store_shared(first ^ 16 * i, words);
  }
}

}  // namespace ext::mx
