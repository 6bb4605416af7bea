// A warp's product of one chunk of MX weights with eight tokens at a time, on mma.sync.
//
// Both operands pass through registers here, so K may be in any order. Lane i of a quad takes the
// whole of block i, which needs one scale and few instructions to take apart.
#pragma once

#include "common/mx_weights.cuh"
#include "sm80/ptx.cuh"

namespace ext::sm80 {

template <class Format, int Rows, int Chunks, int Fragments>
class MxChunk : public mx::WeightsInBf16<Format, Rows, Chunks, Fragments> {
  using Base = mx::WeightsInBf16<Format, Rows, Chunks, Fragments>;

 public:
  using Base::Base;

  // The padding of the scales may hold anything.
  EXT_DEVICE void convert(const typename Base::Tile& tile,
                          const mx::ScaleTiles<Rows, Chunks>& tiles, int chunk, int blocks_left) {
    const int lane = threadIdx.x % 4;
    const u32 selector = lane < blocks_left ? 0x4440 + lane : 0x4444;
    u32 scales[2 * Fragments], any = 0;
#pragma unroll
    for (int j = 0; j < 2 * Fragments; ++j) {
      any |= scales[j] = permute(this->scale_word(tiles, j, chunk), 0, selector);
      const u32 factor = (min(scales[j], 127u) + Base::kOffset) * 0x00800080;
      u32 words[4];
#pragma unroll
      for (int pair = 0; pair < 16; ++pair) {
        constexpr int kPerWord = 16 / Format::kBits;
        const int word = pair / kPerWord;
        if (pair % (4 * kPerWord) == 0) {
          this->load(words, tile, j, chunk, lane * Format::kBits / 4 + word / 4);
        }
        at(j, pair) = multiply_halves<bf16>(bits(words[word % 4], pair % kPerWord, j), factor);
      }
    }
    if (!__any_sync(kAllLanes, any > 127)) return;
#pragma unroll
    for (int j = 0; j < 2 * Fragments; ++j) {
      const u32 factor = this->second_factor(j, scales[j]);
#pragma unroll
      for (int pair = 0; pair < 16; ++pair)
        at(j, pair) = multiply_halves<bf16>(at(j, pair), factor);
    }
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
      const auto pair = [&](int i) {
        if (Format::kBits == 8) return words[i];
        return permute(words[i / 2], words[2 + i / 2], i % 2 ? 0x7632 : 0x5410);
      };
#pragma unroll
      for (int i = 0; i < 2 * Fragments; ++i) {
        const int step = i / Fragments, f = i % Fragments;
        sm80::multiply<bf16>(sums[f] + token / 2, operands_[f][2 * piece + step], pair(2 * step),
                             pair(2 * step + 1));
      }
    }
  }

 private:
  EXT_DEVICE u32& at(int j, int pair) { return operands_[j / 2][pair / 2][pair % 2 * 2 + j % 2]; }

  // Pair i of a word: neighbours in 8 bits, and elements i and i + 4 in 4 bits.
  EXT_DEVICE u32 bits(u32 word, int i, int j) {
    if constexpr (Format::kBits == 8) {
      return this->placed(j, permute(word, 0, 0x9180 + 0x2222 * i));
    } else {
      const u32 signs = i < 2 ? word << 8 : word, sizes = i < 2 ? word << 2 : word >> 6;
      return select_bits(0x88008800, signs, sizes) << (i % 2 ? 0 : 4) & Base::kMask;
    }
  }

  u32 operands_[Fragments][8][4];
};

}  // namespace ext::sm80
