// wgmma.mma_async for 64 x N MMAs over 32 bytes of K. Inline assembly names every
// accumulator register, so each N is spelled out.
#pragma once

#include "common/ptx.cuh"

namespace ext::sm90 {

// Operands in shared memory are given by the low word of their descriptor. The high word is always
// this one: groups of eight rows lie 1,024 bytes apart, with the 128-byte swizzle.
constexpr u32 kDescriptorHigh = (1024 >> 4) | (1u << 30);

// acc = a * b + (accumulate ? acc : 0). K is contiguous in an operand, unless that is
// transposed, which FP8 does not allow.
template <int N>
struct Wgmma;

// clang-format off
#define EXT_ACC(i) "+f"(acc[i])
#define EXT_FOUR_ACC(i) EXT_ACC(i), EXT_ACC(i + 1), EXT_ACC(i + 2), EXT_ACC(i + 3)
#define EXT_EIGHT(i) EXT_FOUR_ACC(i), EXT_FOUR_ACC(i + 4)
#define EXT_ACC_8 EXT_FOUR_ACC(0)
#define EXT_ACC_16 EXT_EIGHT(0)
#define EXT_ACC_32 EXT_ACC_16, EXT_EIGHT(8)
#define EXT_ACC_48 EXT_ACC_32, EXT_EIGHT(16)
#define EXT_ACC_64 EXT_ACC_48, EXT_EIGHT(24)
#define EXT_ACC_80 EXT_ACC_64, EXT_EIGHT(32)
#define EXT_ACC_96 EXT_ACC_80, EXT_EIGHT(40)
#define EXT_ACC_112 EXT_ACC_96, EXT_EIGHT(48)
#define EXT_ACC_128 EXT_ACC_112, EXT_EIGHT(56)
#define EXT_ACC_136 EXT_ACC_128, EXT_FOUR_ACC(64)
#define EXT_ACC_144 EXT_ACC_128, EXT_EIGHT(64)
#define EXT_ACC_160 EXT_ACC_144, EXT_EIGHT(72)
#define EXT_ACC_176 EXT_ACC_160, EXT_EIGHT(80)
#define EXT_ACC_192 EXT_ACC_176, EXT_EIGHT(88)
#define EXT_ACC_208 EXT_ACC_192, EXT_EIGHT(96)
#define EXT_ACC_224 EXT_ACC_208, EXT_EIGHT(104)
#define EXT_ACC_240 EXT_ACC_224, EXT_EIGHT(112)
#define EXT_ACC_256 EXT_ACC_240, EXT_EIGHT(120)

#define EXT_SLOTS_8 "%0, %1, %2, %3"
#define EXT_SLOTS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define EXT_SLOTS_32 EXT_SLOTS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define EXT_SLOTS_48 EXT_SLOTS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define EXT_SLOTS_64 EXT_SLOTS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define EXT_SLOTS_80 EXT_SLOTS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define EXT_SLOTS_96 EXT_SLOTS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define EXT_SLOTS_112 EXT_SLOTS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define EXT_SLOTS_128 EXT_SLOTS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define EXT_SLOTS_136 EXT_SLOTS_128 ", %64, %65, %66, %67"
#define EXT_SLOTS_144 EXT_SLOTS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define EXT_SLOTS_160 EXT_SLOTS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define EXT_SLOTS_176 EXT_SLOTS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define EXT_SLOTS_192 EXT_SLOTS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define EXT_SLOTS_208 EXT_SLOTS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define EXT_SLOTS_224 EXT_SLOTS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define EXT_SLOTS_240 EXT_SLOTS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define EXT_SLOTS_256 EXT_SLOTS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

// B to A3 are the numbers of the operands that follow the accumulators.
#define EXT_ISSUE(N, TYPES, LAYOUTS, B, HIGH, ACCUMULATE, MAKE_A, A, ...)                        \
  asm volatile("{ .reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %" #ACCUMULATE ", 0;"             \
               "  mov.b64 b, {%" #B ", %" #HIGH "};" MAKE_A                                      \
               "  wgmma.mma_async.sync.aligned.m64n" #N TYPES                                    \
               "  {" EXT_SLOTS_##N "}, " A ", b, p, 1, 1" LAYOUTS "; }"                          \
               : EXT_ACC_##N                                                                    \
               : "r"(b), "n"(kDescriptorHigh), "r"(u32(accumulate)), "n"(int(TransposeB)),       \
                 __VA_ARGS__)

#define EXT_ISSUE_ANY_TYPE(N, LAYOUTS, ...)                                                      \
  if constexpr (sizeof(Element) == 1) EXT_ISSUE(N, "k32.f32.e4m3.e4m3", "", __VA_ARGS__);        \
  else if constexpr (Element::kIsBfloat) EXT_ISSUE(N, "k16.f32.bf16.bf16", LAYOUTS, __VA_ARGS__);\
  else EXT_ISSUE(N, "k16.f32.f16.f16", LAYOUTS, __VA_ARGS__)

#define EXT_WGMMA(N, B, HIGH, ACCUMULATE, TRANSPOSE, A0, A1, A2, A3)                             \
  template <>                                                                                    \
  struct Wgmma<N> {                                                                              \
    template <class Element, bool TransposeB, bool TransposeA = false>                           \
    static EXT_DEVICE void issue(float (&acc)[N / 2], u32 a, u32 b, bool accumulate) {          \
      EXT_ISSUE_ANY_TYPE(N, ", %" #A1 ", %" #TRANSPOSE, B, HIGH, ACCUMULATE,                     \
                         "mov.b64 a, {%" #A0 ", %" #HIGH "};", "a", "r"(a), "n"(int(TransposeA))); \
    }                                                                                            \
    template <class Element, bool TransposeB>                                                    \
    static EXT_DEVICE void issue(float (&acc)[N / 2], const u32 (&a)[4], u32 b,                 \
                                 bool accumulate) {                                              \
      EXT_ISSUE_ANY_TYPE(N, ", %" #TRANSPOSE, B, HIGH, ACCUMULATE, "",                           \
                         "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}",                             \
                         "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                            \
    }                                                                                            \
  };

EXT_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11)
EXT_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
EXT_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
EXT_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
EXT_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
EXT_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
EXT_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
EXT_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
EXT_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
EXT_WGMMA(136, 68, 69, 70, 71, 72, 73, 74, 75)
EXT_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
EXT_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
EXT_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
EXT_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
EXT_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
EXT_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
EXT_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127)
EXT_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on

}  // namespace ext::sm90
