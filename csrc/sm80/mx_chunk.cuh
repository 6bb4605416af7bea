// A warp's MMA of one chunk of MX weights with eight tokens at a time, on mma.sync.
//
// The tokens pass through registers here, which puts them in the weights' order for next to
// nothing.
#pragma once

#include "common/predicated.cuh"
#include "gemm/scaled_weights.cuh"
#include "quant/mx_token_order.cuh"
#include "sm80/ptx.cuh"

namespace ext::sm80 {

template <class Format, int Rows, int Chunks, int Fragments>
class MxChunk : public mx::UpcastWeights<Format, Rows, Chunks, Fragments> {
  using Base = mx::UpcastWeights<Format, Rows, Chunks, Fragments>;

 public:
  using Base::Base;

  template <int Values>
  EXT_DEVICE void convert(const mx::WeightTile<Format, Rows, Chunks>& tile,
                          const mx::ScalesOf<Format, Rows, Chunks>& tiles, int chunk,
                          int blocks_left, float (&acc)[Fragments][Values]) {
    this->start_chunk(tiles, chunk, blocks_left);
    if constexpr (Format::kHasMantissas) this->rescale(acc);
#pragma unroll
    for (int i = 0; i < 2 * Fragments; ++i)
      Base::convert(operands_[i / 2][i % 2], tile, chunk, i % 2, i / 2);
    if (!this->has_large()) return;
#pragma unroll
    for (int i = 0; i < 2 * Fragments; ++i) this->enlarge(operands_[i / 2][i % 2], i % 2, i / 2);
  }

  // Where this lane's values start, in two swizzle atoms of 64 of K with the 128-byte swizzle. With
  // `skewed`, the second swizzle atom's vectors are also moved by two, which avoids bank conflicts.
  static EXT_DEVICE u32 token_offset(u32 atom_bytes, bool skewed) {
    const u32 token = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
    return lane / 2 * atom_bytes + token * 128 +
           (lane % 2 * 4 ^ token ^ (skewed ? lane & 2 : 0)) * 16;
  }

  // Lanes load nothing for tokens from `end` on, whose sums are not stored.
  template <int Values>
  EXT_DEVICE void multiply(float (&acc)[Fragments][Values], int token, u32 address, int end) {
#pragma unroll
    for (int vector = 0; vector < 4; ++vector) {
      u32(&words)[4] = tokens_[vector];
      load_shared_if(token + int(threadIdx.x % 32 / 4) < end, words,
                     (address ^ 16 * vector) + 128 * token);
      const auto pair = [&](int i) { return mx::token_pair<Format>(words, i); };
#pragma unroll
      for (int i = 0; i < 2 * Fragments; ++i) {
        const int step = i / Fragments, f = i % Fragments;
        sm80::multiply<bf16>(acc[f] + token / 2, operands_[f][vector / 2][vector % 2 * 2 + step],
                             pair(2 * step), pair(2 * step + 1));
      }
    }
  }

 private:
  typename Base::Operand operands_[Fragments][2];
  u32 tokens_[4][4] = {};
};

}  // namespace ext::sm80
