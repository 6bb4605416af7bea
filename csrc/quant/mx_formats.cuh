// The elements of the MX formats, and their scales: one byte s, meaning 2^(s - 127), for each 32.
#pragma once

#include "common/fp8.cuh"

namespace ext::mx {

constexpr u32 kNanScale = 255;

EXT_DEVICE float scale_value(u32 scale) {
  return scale == kNanScale ? not_a_number() : __uint_as_float(scale ? scale << 23 : 1 << 22);
}

// The place of a scale in the 128 x 4 swizzle, where a row of tiles has `tiles` of 512 bytes.
EXT_DEVICE i64 swizzled(u32 row, u32 column, int tiles) {
  return (i64(row / 128) * tiles + column / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 +
         column % 4;
}

struct MxFormat {
  static constexpr bool kIsMx = true, kHasMantissas = false;
  static constexpr int kScaleWords = 1;  // of a row, for each 128 of K
};

// A format gives its largest value as 2^kMaxExponent x 1.kMaxFraction, and packs eight elements.
template <int ExponentBits>
struct Float8 : MxFormat {
  static constexpr int kBits = 8, kExponentBits = ExponentBits;
  static constexpr int kMaxExponent = ExponentBits == 4 ? 8 : 15;
  static constexpr u32 kMaxFraction = 0x600000;
  using Eight = u64;

  static EXT_DEVICE Eight encode(const float (&values)[8]) {
    Eight codes = 0;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      codes |= u64(round_to_fp8<ExponentBits>(values[i], values[i + 1])) << 8 * i;
    }
    return codes;
  }

  static EXT_DEVICE void decode(Eight codes, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const u32 halves = fp8_to_halves<ExponentBits>(codes >> 8 * i);
      values[i] = f16{u16(halves)}, values[i + 1] = f16{u16(halves >> 16)};
    }
  }
};

using E4M3 = Float8<4>;
using E5M2 = Float8<5>;

struct E2M1 : MxFormat {
  static constexpr int kBits = 4, kExponentBits = 2, kMaxExponent = 2;
  static constexpr u32 kMaxFraction = 0x400000;
  using Eight = u32;

  // Adding 2^22 times a value's power of two rounds it. Times 2^-126, it then has its code's bits.
  static EXT_DEVICE Eight encode(const float (&values)[8]) {
    u32 sizes = 0, signs = 0;
#pragma unroll
    for (int i = 7; i >= 0; --i) {
      const float size = fminf(fabsf(values[i]), 6);
      const float power = __uint_as_float(__float_as_uint(fmaxf(size, 1)) & 0x7f800000);
      const float rounded = fmaf(power, -0x1p22f, fmaf(power, 0x1p22f, size));
      sizes = __funnelshift_l(__float_as_uint(rounded * 0x1p-126f) << 6, sizes, 4);
      signs = __funnelshift_l(__float_as_uint(values[i]), signs, 4);
    }
    return sizes | signs & 0x88888888;
  }

  // From pairs of bf16, in half the instructions. A size's code is the least of 2 s, s + 2,
  // s / 2 + 4 and 7, and adding 128 rounds each to a whole number.
  static EXT_DEVICE Eight encode(const u32 (&pairs)[4]) {
    u32 sizes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sizes[i] = bounded_line(0x43074307, pairs[i], 0x40004000, 0x43004300);
      sizes[i] = bounded_line(sizes[i], pairs[i], 0x3f803f80, 0x43024302);
      sizes[i] = bounded_line(sizes[i], pairs[i], 0x3f003f00, 0x43044304);
    }
    u32 fours[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 signs = permute(pairs[2 * i], pairs[2 * i + 1], 0xfdb9);
      const u32 bytes = permute(sizes[2 * i], sizes[2 * i + 1], 0x6420) | signs & 0x08080808;
      fours[i] = bytes | bytes >> 4;
    }
    return permute(fours[0], fours[1], 0x6420);
  }

  static EXT_DEVICE void decode(Eight codes, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 code = codes >> 4 * i;
      values[i] = __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f;
    }
  }
};

// An element's bits go to the bottom of bf16's exponent and the top of its fraction, which makes it
// 2^-kBf16Offset times its value, subnormals included. The e2m1 code `s ee m`, for one, becomes
// `s 000000ee m000000`, with an offset of 126.
template <class Format>
constexpr u32 kBf16Offset = 128 - (1 << (Format::kExponentBits - 1));

// Of one pair in a word: neighbouring bytes, or nibbles i and i + 4.
template <class Format>
EXT_DEVICE u32 low_exponent_bits(u32 word, int pair) {
  constexpr u32 kTopBit = 128 << Format::kExponentBits;  // just above the element's exponent
  constexpr u32 kMask = (0x8000 + kTopBit - (kTopBit >> (Format::kBits - 1))) * 0x10001;
  if constexpr (Format::kBits == 8) {
    return permute(word, 0, 0x9180 + 0x2222 * pair) << Format::kExponentBits & kMask;
  } else {
    // One selection moves the signs of two pairs away from their other bits.
    const u32 signs = pair < 2 ? word << 8 : word, sizes = pair < 2 ? word << 2 : word >> 6;
    return select_bits(0x88008800, signs, sizes) << (pair % 2 ? 0 : 4) & kMask;
  }
}

// Only the codes that are not finite carry into a byte's top bit.
template <class Format>
EXT_DEVICE u32 mark_not_finite(u32 word) {
  return (word & 0x7f7f7f7f) + (Format::kExponentBits == 4 ? 0x01010101 : 0x04040404);
}

// `largest` has the bits of a block's largest magnitude, which order NaN above infinity.
template <class Format>
EXT_DEVICE u32 scale_for(u32 largest, bool rounds_up) {
  const int exponent = largest >> 23;
  const bool would_clip = rounds_up && (largest & 0x7fffff) > Format::kMaxFraction;
  return exponent == 255 ? kNanScale : max(exponent - Format::kMaxExponent + would_clip, 0);
}

EXT_DEVICE float inverse_value(u32 scale) {
  return scale == kNanScale ? not_a_number() : __uint_as_float((254 - scale) << 23);
}

template <class Format>
EXT_DEVICE typename Format::Eight encode(const float (&values)[8], u32 scale) {
  const float factor = inverse_value(scale);
  float scaled[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) scaled[i] = values[i] * factor;
  return Format::encode(scaled);
}

template <class Format>
EXT_DEVICE void decode(typename Format::Eight codes, u32 scale, float (&values)[8]) {
  Format::decode(codes, values);
  const float factor = scale_value(scale);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= factor;
}

EXT_DEVICE u32 largest_magnitude(const float (&values)[8]) {
  float largest = fabsf(values[0]);
#pragma unroll
  for (int i = 1; i < 8; ++i) largest = max_or_nan(largest, fabsf(values[i]));
  return __float_as_uint(largest) & 0x7fffffff;
}

// A row-wise scale is the maximum exponent of the row's blocks. Within this spread of scales, e4m3
// loses at most 2^-10 of a block's largest value, and e2m1 loses nothing.
template <class Format>
EXT_DEVICE bool is_out_of_range(u32 max_exponent, u32 min_exponent) {
  constexpr u32 kWidestSpread = Format::kBits == 4 ? 11 : 8;
  constexpr u32 kHighestExponent = 190;  // keeps the product of two scales finite
  return max_exponent > kHighestExponent || max_exponent > min_exponent + kWidestSpread;
}

// Four e4m3 values over 2^shift, rounded. The factor comes from requantize_factor(shift).
EXT_DEVICE u32 requantize(u32 codes, u32 factor) {
  u32 low, high;
  e4m3_to_halves(codes, low, high);
  return halves_to_e4m3(multiply_halves<f16>(low, factor), multiply_halves<f16>(high, factor));
}

// Only blocks of zeros are shifted by more than 14.
EXT_DEVICE u32 requantize_factor(u32 shift) { return (15 - min(shift, 14u)) * 0x04000400; }

}  // namespace ext::mx
