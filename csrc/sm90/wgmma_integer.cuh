// wgmma.mma_async for 8-bit integers, with both operands in shared memory. The accumulators wrap.
#pragma once

#include "sm90/wgmma.cuh"

namespace ext::sm90 {

// acc += a * b, where the elements of each operand are i8 or u8.
template <int N>
struct IntegerWgmma;

// clang-format off
#undef EXT_ACC
#define EXT_ACC(i) "+r"(acc[i])

#define EXT_ISSUE_INTEGERS(N, TYPES, A, B, HIGH)                                                 \
  asm volatile("{ .reg .b64 a, b; mov.b64 a, {%" #A ", %" #HIGH "};"                             \
               "  mov.b64 b, {%" #B ", %" #HIGH "};"                                             \
               "  wgmma.mma_async.sync.aligned.m64n" #N "k32.s32" TYPES                          \
               "  {" EXT_SLOTS_##N "}, a, b, 1; }"                                               \
               : EXT_ACC_##N                                                                    \
               : "r"(a), "r"(b), "n"(kDescriptorHigh))

#define EXT_INTEGER_WGMMA(N, ...)                                                                \
  template <>                                                                                    \
  struct IntegerWgmma<N> {                                                                       \
    template <class A, class B>                                                                  \
    static EXT_DEVICE void issue(u32 (&acc)[N / 2], u32 a, u32 b) {                             \
      if constexpr (kIsSigned<A> && kIsSigned<B>) EXT_ISSUE_INTEGERS(N, ".s8.s8", __VA_ARGS__);  \
      else if constexpr (kIsSigned<A>) EXT_ISSUE_INTEGERS(N, ".s8.u8", __VA_ARGS__);             \
      else if constexpr (kIsSigned<B>) EXT_ISSUE_INTEGERS(N, ".u8.s8", __VA_ARGS__);             \
      else EXT_ISSUE_INTEGERS(N, ".u8.u8", __VA_ARGS__);                                         \
    }                                                                                            \
  };

EXT_INTEGER_WGMMA(16, 8, 9, 10)
EXT_INTEGER_WGMMA(32, 16, 17, 18)
EXT_INTEGER_WGMMA(64, 32, 33, 34)
EXT_INTEGER_WGMMA(128, 64, 65, 66)
EXT_INTEGER_WGMMA(256, 128, 129, 130)

#undef EXT_ACC
#define EXT_ACC(i) "+f"(acc[i])
// clang-format on

}  // namespace ext::sm90
