// The formats of weights whose scales are not MX's, and how their codes become pairs of bf16.
//
// A row has a scale in fp32, and kScaleWords more words for each 128 of K, which are swizzled as
// MX's are. A Block is 32 weights with their word. pair(codes, half, i) gives pair i of the eight
// in one half, as mx_token_order.cuh has them, from that half's 16 bytes or the block's.
#pragma once

#include "quant/mx_formats.cuh"

namespace ext::mx {

constexpr u32 kOnes = 0x3f803f80, kTimes128 = 0x43004300;  // as pairs of bf16

struct ScaledFormat {
  static constexpr bool kIsMx = false, kHasMantissas = false, kHasNanCodes = false;
  static constexpr float kRowFactor = 1;
};

struct Fp8Rows : ScaledFormat {
  static constexpr int kBits = 8, kScaleWords = 0;
  static constexpr bool kHasNanCodes = true;

  struct Block {
    u32 factor = (127 + kBf16Offset<E4M3>)*0x00800080;

    EXT_DEVICE void start(u32, int) {}
    EXT_DEVICE u32 pair(const u32 (&codes)[4], int, int i) const {
      return multiply_halves<bf16>(low_exponent_bits<E4M3>(codes[i / 2], i % 2), factor);
    }
  };
};

// A word is a scale in fp32, of at most 1 in magnitude. bf16 cannot hold a weight times that, so it
// takes only the exponent. The rest is left to the accumulators. Beside tokens in FP8, Hopper reads
// only the first two rows' scales of each 128 (sm90/block_scales.cuh).
struct Fp8Blocks : Fp8Rows {
  static constexpr int kScaleWords = 1;
  static constexpr bool kHasMantissas = true;

  struct Block : Fp8Rows::Block {
    float mantissa = 1;

    EXT_DEVICE void start(u32 word, int) {
      factor = (min(word >> 23 & 255, 127u) + kBf16Offset<E4M3>)*0x00800080;
      mantissa = __uint_as_float(word & 0x807fffff | 0x3f800000);
    }
  };
};

struct Int8Rows : ScaledFormat {
  static constexpr int kBits = 8, kScaleWords = 0;

  struct Block {
    EXT_DEVICE void start(u32, int) {}

    // 128 plus the low bits, less 128 or, with the sign bit, 256.
    EXT_DEVICE u32 pair(const u32 (&codes)[4], int, int i) const {
      const u32 bytes = permute(codes[i / 2], 0, 0x4140 + 0x0202 * (i % 2));
      return multiply_add_bf16(bytes & 0x007f007f | kTimes128, kOnes,
                               bytes & 0x00800080 | kTimes128 | 0x80008000);
    }
  };
};

// A word has the top 24 bits of a scale in fp32, and then the code of zero.
template <int ScaleWords>
struct Int4Codes : ScaledFormat {
  static constexpr int kBits = 4, kScaleWords = ScaleWords;

  // These two add 128 to the codes.
  static EXT_DEVICE u32 negated_zero(u32 word) {
    return (word & 15) * 0x00010001 | kTimes128 | 0x80008000;
  }

  static EXT_DEVICE u32 biased_pair(const u32 (&codes)[4], int half, int i) {
    return select_bits(0x000f000f, codes[2 * half + i / 4] >> 4 * (i % 4), kTimes128);
  }
};

// With OnlyBf16, a scale is the top 16 bits of its word, which spares an instruction for each pair.
template <int ScaleWords, bool OnlyBf16>
struct Int4 : Int4Codes<ScaleWords> {
  struct Block {
    u32 minus_zero, high, low;  // the scale is the sum of the last two

    EXT_DEVICE void start(u32 word, int) {
      const float rest = __uint_as_float(word & 0xffffff00) - __uint_as_float(word & 0xffff0000);
      minus_zero = Int4::negated_zero(word);
      high = permute(word, 0, 0x3232), low = permute(__float_as_uint(rest), 0, 0x3232);
    }

    EXT_DEVICE u32 pair(const u32 (&codes)[4], int half, int i) const {
      const u32 steps = multiply_add_bf16(Int4::biased_pair(codes, half, i), kOnes, minus_zero);
      return OnlyBf16 ? multiply_halves<bf16>(steps, high)
                      : multiply_add_bf16(steps, high, multiply_halves<bf16>(steps, low));
    }
  };
};

// With one scale for a chunk, its mantissa is left to the accumulators as in Fp8Blocks. One exact
// instruction then takes off the zero and applies the exponent.
struct Int4Chunks : Int4Codes<1> {
  static constexpr bool kHasMantissas = true;

  struct Block {
    u32 factor, minus_zero;
    float mantissa = 1;

    EXT_DEVICE void start(u32 word, int) {
      factor = permute(word & 0x7f800000, 0, 0x3232);
      minus_zero = multiply_halves<bf16>(negated_zero(word), factor);
      mantissa = __uint_as_float(select_bits(0x807fff00, word, 0x3f800000));
    }

    EXT_DEVICE u32 pair(const u32 (&codes)[4], int half, int i) const {
      return multiply_add_bf16(biased_pair(codes, half, i), factor, minus_zero);
    }
  };
};

// A word has four scales in e4m3, each for 16 weights. bf16 holds their products exactly.
struct Nvfp4 : ScaledFormat {
  static constexpr int kBits = 4, kScaleWords = 2;
  static constexpr float kRowFactor = 256;  // which the factors lack, so as to be finite

  struct Block {
    u32 factors;  // of both halves

    EXT_DEVICE void start(u32 word, int block) {
      factors = multiply_halves<bf16>(widen_e4m3<bf16>(word >> block % 2 * 16),
                                      (127 + kBf16Offset<E2M1> - 8) * 0x00800080);
    }

    EXT_DEVICE u32 pair(const u32 (&codes)[4], int half, int i) const {
      return multiply_halves<bf16>(low_exponent_bits<E2M1>(codes[2 * half + i / 4], i % 4),
                                   permute(factors, 0, half ? 0x3232 : 0x1010));
    }
  };
};

}  // namespace ext::mx
