// A warp's MMAs with the keys and values of an e4m3 cache, which it widens in registers.
//
// Only fp16 is one instruction away from e4m3, so the queries and the probabilities are fp16 too.
// ldmatrix moves pairs of codes, and so gives a thread other dims than an MMA expects. The queries'
// dims are reordered to match, and the values' come out reordered.
#pragma once

#include "common/fp8.cuh"
#include "sm80/tile.cuh"

namespace ext::sm80 {

EXT_DEVICE uint2 widen_four(u32 codes) {
  uint2 halves;
  if constexpr (kHasFp8) {
    e4m3_to_halves(codes, halves.x, halves.y);
  } else {
    halves = {fp8_to_halves<4>(codes), fp8_to_halves<4>(codes >> 16)};
  }
  return halves;
}

// Prepares a row of queries in place, and returns the factor of its scores. The eight threads that
// copied the row do this. A bf16 row is scaled by a power of two, so that fp16 holds it exactly down
// to 2^-31 of its largest element.
template <class Element, int Dim>
EXT_DEVICE float prepare_queries(Tile<16, Dim>& q, int row) {
  constexpr int kAtoms = Tile<16, Dim>::kAtoms;
  const int vector = threadIdx.x % 8;
  u32 words[kAtoms][4];
#pragma unroll
  for (int atom = 0; atom < kAtoms; ++atom)
    load_shared(words[atom], q.vector_address(row, 8 * atom + vector));
  float factor = 1.f;
  if constexpr (Element::kIsBfloat) {
    u32 exponent = 15;
#pragma unroll
    for (int i = 0; i < 8 * kAtoms; ++i)
      exponent = max(exponent, words[i / 8][i / 2 % 4] >> (i % 2 * 16 + 7) & 255);
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2)
      exponent = max(exponent, __shfl_xor_sync(kAllLanes, exponent, distance));
    const float scale = __uint_as_float((268 - exponent) << 23);
    factor = __uint_as_float((exponent - 14) << 23);
#pragma unroll
    for (int i = 0; i < 4 * kAtoms; ++i) {
      u32& word = words[i / 4][i % 4];
      word = f16::pack(bf16{u16(word)} * scale, bf16{u16(word >> 16)} * scale);
    }
  }
  // Of each eight pairs of dims, the even ones come first.
  const bool is_odd = vector % 2;
#pragma unroll
  for (int atom = 0; atom < kAtoms; ++atom) {
    const u32(&own)[4] = words[atom];
    const u32 first = __shfl_xor_sync(kAllLanes, is_odd ? own[0] : own[1], 1);
    const u32 second = __shfl_xor_sync(kAllLanes, is_odd ? own[2] : own[3], 1);
    const u32 reordered[4] = {is_odd ? first : own[0], is_odd ? second : own[2],
                              is_odd ? own[1] : first, is_odd ? own[3] : second};
    store_shared(q.vector_address(row, 8 * atom + vector), reordered);
  }
  return factor;
}

// scores += prepared queries x keys^T.
template <int Keys, int Dim>
EXT_DEVICE void multiply_by_fp8_keys(Fragment<Keys>& scores, const Tile<16, Dim>& q,
                                     const Tile<Keys, Dim / 2>& k) {
  const u32 q_corner = q.template corner<true>(), k_corner = k.template corner<false>();
#pragma unroll
  for (int dim = 0; dim < Dim; dim += 32) {
    u32 left[2][4], codes[4];
    load_matrices<false>(left[0], q.at(q_corner, 0, dim));
    load_matrices<false>(left[1], q.at(q_corner, 0, dim + 16));
#pragma unroll
    for (int key = 0; key < Keys; key += 16) {
      load_matrices<false>(codes, k.at(k_corner, key, dim / 2));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 right = widen_four(codes[i]);
        multiply<f16>(scores.values + key / 2 + i / 2 * 4, left[i % 2], right.x, right.y);
      }
    }
  }
}

// acc += probs x values, from one of their columns on.
template <int Columns, int Keys, class Values>
EXT_DEVICE void accumulate_fp8_values(Fragment<Columns>& acc, const Operand<Keys>& probs,
                                      const Values& v, int first_column) {
  const u32 corner = v.template corner<true>();
#pragma unroll
  for (int key = 0; key < Keys; key += 16) {
#pragma unroll
    for (int column = 0; column < Columns; column += 32) {
      u32 codes[4];
      load_matrices<true>(codes, v.at(corner, key, u32(first_column + column) / 2));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 early = widen_four(permute(codes[2 * half], 0, 0x3120));
        const uint2 late = widen_four(permute(codes[2 * half + 1], 0, 0x3120));
        float* sums = acc.values + column / 2 + 8 * half;
        multiply<f16>(sums, probs.words[key / 16], early.x, late.x);
        multiply<f16>(sums + 4, probs.words[key / 16], early.y, late.y);
      }
    }
  }
}

// The column that element i of a thread's row of that accumulator stands for.
EXT_DEVICE int fp8_value_column(int i) {
  return i / 4 * 16 + threadIdx.x % 4 * 4 + i % 2 * 2 + i / 2 % 2;
}

}  // namespace ext::sm80
