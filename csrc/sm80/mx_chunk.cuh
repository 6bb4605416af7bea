// A warp's product of one chunk of MX weights with eight tokens at a time, on mma.sync.
//
// The tokens pass through registers here, which puts them in the weights' order for next to
// nothing.
#pragma once

#include "common/mx_token_order.cuh"
#include "common/mx_weights.cuh"
#include "sm80/ptx.cuh"

namespace ext::sm80 {

template <class Format, int Rows, int Chunks, int Fragments>
class MxChunk : public mx::WidenedWeights<Format, Rows, Chunks, Fragments> {
  using Base = mx::WidenedWeights<Format, Rows, Chunks, Fragments>;

 public:
  using Base::Base;

  EXT_DEVICE void convert(const mx::WeightTile<Format, Rows, Chunks>& tile,
                          const mx::ScaleTiles<Rows, Chunks>& tiles, int chunk, int blocks_left) {
    this->start_chunk(tiles, chunk, blocks_left);
#pragma unroll
    for (int i = 0; i < 2 * Fragments; ++i)
      Base::convert(operands_[i / 2][i % 2], tile, chunk, i % 2, i / 2);
    if (!this->has_large()) return;
#pragma unroll
    for (int i = 0; i < 2 * Fragments; ++i) this->enlarge(operands_[i / 2][i % 2], i / 2);
  }

  // Where this lane's values start, in two panels of 64 of K with the 128-byte swizzle. With
  // `skewed`, the second panel's pieces are also moved by two, which avoids bank conflicts.
  static EXT_DEVICE u32 token_offset(u32 panel_bytes, bool skewed) {
    const u32 token = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
    return lane / 2 * panel_bytes + token * 128 +
           (lane % 2 * 4 ^ token ^ (skewed ? lane & 2 : 0)) * 16;
  }

  template <int Values>
  EXT_DEVICE void multiply(float (&sums)[Fragments][Values], int token, u32 address) {
#pragma unroll
    for (int piece = 0; piece < 4; ++piece) {
      u32 words[4];
      load_shared(words, (address ^ 16 * piece) + 128 * token);
      const auto pair = [&](int i) { return mx::token_pair<Format>(words, i); };
#pragma unroll
      for (int i = 0; i < 2 * Fragments; ++i) {
        const int step = i / Fragments, f = i % Fragments;
        sm80::multiply<bf16>(sums[f] + token / 2, operands_[f][piece / 2][piece % 2 * 2 + step],
                             pair(2 * step), pair(2 * step + 1));
      }
    }
  }

 private:
  typename Base::Operand operands_[Fragments][2];
};

}  // namespace ext::sm80
