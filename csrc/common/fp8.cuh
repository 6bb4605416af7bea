// Conversions of pairs of 8-bit floats, with 4 or 5 bits of exponent. Chips before sm_89 have no
// instructions for them.
#pragma once

#include "common/ptx.cuh"

namespace ext {

constexpr bool kHasFp8 = __CUDA_ARCH__ >= 890;

// To the nearest even. It saturates, and NaN gives 0x7f.
template <int ExponentBits>
EXT_DEVICE u32 round_to_fp8_by_bits(float value) {
  constexpr int kFractionBits = 7 - ExponentBits, kDropped = 23 - kFractionBits;
  constexpr u32 kLeastNormal = (129 - (1 << (ExponentBits - 1))) << 23;
  const float size = fminf(fabsf(value), ExponentBits == 4 ? 448 : 57344);
  const u32 power = max(__float_as_uint(size) & 0x7f800000, kLeastNormal);
  const u32 steps = __float_as_uint(size + __uint_as_float(power + (kDropped << 23))) & 31;
  const u32 code = steps + ((power - kLeastNormal) >> kDropped);
  return value != value ? 0x7f : code | __float_as_uint(value) >> 31 << 7;
}

template <int ExponentBits>
EXT_DEVICE u16 round_to_fp8(float low, float high) {
  u16 codes;
  if constexpr (!kHasFp8) {
    codes = round_to_fp8_by_bits<ExponentBits>(low) | round_to_fp8_by_bits<ExponentBits>(high) << 8;
  } else if constexpr (ExponentBits == 4) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  }
  return codes;
}

template <int ExponentBits>
EXT_DEVICE u32 fp8_to_halves(u16 codes) {
  u32 halves;
  if constexpr (ExponentBits == 5) {
    halves = permute(codes, 0, 0x1404);
  } else if constexpr (kHasFp8) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  } else {
    const u32 bits = permute(codes, 0, 0x9180) << 7 & 0xbf80bf80;
    const u32 not_numbers = ((bits + 0x00800080) >> 14 & 0x00010001) * 0x7fff;
    halves = multiply_halves<f16>(bits, 0x5c005c00) | not_numbers;
  }
  return halves;
}

// Exact in either 16-bit type.
template <class Element>
EXT_DEVICE u32 widen_e4m3(u16 codes) {
  const u32 halves = fp8_to_halves<4>(codes);
  return Element::kIsBfloat ? bf16::pack(f16{u16(halves)}, f16{u16(halves >> 16)}) : halves;
}

// Splitting the word here lets the conversion choose its half, which spares a shift.
EXT_DEVICE void e4m3_to_halves(u32 four, u32& low, u32& high) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low;"
      "  cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(low), "=r"(high)
      : "r"(four));
}

EXT_DEVICE u32 halves_to_e4m3(u32 low, u32 high) {
  u32 four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1;"
      "  cvt.rn.satfinite.e4m3x2.f16x2 high, %2; mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "r"(low), "r"(high));
  return four;
}

}  // namespace ext
