// Loads and stores that a condition guards. Written as C++, each would be a branch, and hundreds of
// those are slow to compile and to run.
#pragma once

#include "common/ptx.cuh"

namespace ext {

// clang-format off
#define EXT_GUARDED(SLOT, INSTRUCTION) "{ .reg .pred p; setp.ne.b32 p, %" #SLOT ", 0; @p " INSTRUCTION "; }"

#define EXT_PREDICATED(BITS, WORD, CONSTRAINT)                                                   \
  EXT_DEVICE u##BITS load_if(bool condition, const u##BITS* source, u##BITS otherwise) {         \
    WORD value = otherwise;                                                                      \
    asm volatile(EXT_GUARDED(1, "ld.global.u" #BITS " %0, [%2]")                                 \
                 : "+" CONSTRAINT(value) : "r"(u32(condition)), "l"(source));                    \
    return value;                                                                                \
  }                                                                                              \
  EXT_DEVICE void store_if(bool condition, u##BITS* target, u##BITS value) {                     \
    asm volatile(EXT_GUARDED(0, "st.global.u" #BITS " [%1], %2")                                 \
                 :: "r"(u32(condition)), "l"(target), CONSTRAINT(WORD(value)));                  \
  }                                                                                              \
  EXT_DEVICE void store_pair_if(bool condition, u##BITS* target, u##BITS low, u##BITS high) {    \
    asm volatile(EXT_GUARDED(0, "st.global.v2.u" #BITS " [%1], {%2, %3}")                        \
                 :: "r"(u32(condition)), "l"(target), CONSTRAINT(WORD(low)),                     \
                    CONSTRAINT(WORD(high)));                                                     \
  }

EXT_PREDICATED(8, u16, "h")
EXT_PREDICATED(16, u16, "h")
EXT_PREDICATED(32, u32, "r")
EXT_PREDICATED(64, u64, "l")
// clang-format on

EXT_DEVICE void load_pair_if(bool condition, const u64* source, u64& low, u64& high) {
  asm volatile(EXT_GUARDED(2, "ld.global.v2.u64 {%0, %1}, [%3]")
               : "+l"(low), "+l"(high)
               : "r"(u32(condition)), "l"(source));
}

EXT_DEVICE void load_shared_if(bool condition, u32 (&words)[4], u32 address) {
  asm volatile(EXT_GUARDED(5, "ld.shared.v4.b32 {%0, %1, %2, %3}, [%4]")
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "r"(address), "r"(u32(condition)));
}

// Left to itself, the compiler may also split such a store into four.
EXT_DEVICE void store_16_bytes_if(bool condition, void* target, const u32 (&words)[4]) {
  asm volatile(EXT_GUARDED(0, "st.global.v4.b32 [%1], {%2, %3, %4, %5}")
               :
               : "r"(u32(condition)), "l"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3]));
}

EXT_DEVICE void store_8_bytes_if(bool condition, float* target, float2 values) {
  asm volatile(EXT_GUARDED(0, "st.global.v2.f32 [%1], {%2, %3}")
               :
               : "r"(u32(condition)), "l"(target), "f"(values.x), "f"(values.y));
}

EXT_DEVICE void add_to_global_if(bool condition, float* target, float value) {
  asm volatile(EXT_GUARDED(0, "red.global.add.f32 [%1], %2")
               :
               : "r"(u32(condition)), "l"(target), "f"(value));
}

// Only with kHasVectorAtomics.
EXT_DEVICE void add_to_global_if(bool condition, float* target, float2 values) {
  asm volatile(EXT_GUARDED(0, "red.global.add.v2.f32 [%1], {%2, %3}")
               :
               : "r"(u32(condition)), "l"(target), "f"(values.x), "f"(values.y));
}

}  // namespace ext
