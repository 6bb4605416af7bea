// Ampere's instructions: cp.async, ldmatrix and mma.sync.
#pragma once

#include "common/ptx.cuh"

namespace ext::sm80 {

// Unlike a size that varies, the condition costs no arithmetic on the address.
EXT_DEVICE void copy_16_bytes_or_zeros(u32 target, const void* source, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, !p; }" ::"r"(
          target),
      "l"(source), "r"(u32(exists))
      : "memory");
}

// Fills 16 bytes: the first `bytes` from the source, and the rest with zeros.
EXT_DEVICE void copy_16_bytes(u32 target, const void* source, u32 bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

EXT_DEVICE void copy_16_bytes(u32 target, const void* source, u32 bytes, CachePolicy policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(target),
      "l"(source), "r"(bytes), "l"(policy.bits)
      : "memory");
}

EXT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int GroupsLeftRunning>
EXT_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(GroupsLeftRunning) : "memory");
}

// Four 8 x 8 matrices. Lanes 8i to 8i + 7 give the addresses of the rows of words[i].
template <bool Transposed>
EXT_DEVICE void load_matrices(u32 (&words)[4], u32 address) {
#define EXT_LOAD(FORM)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(address)                                                             \
               : "memory")
  if constexpr (Transposed) {
    EXT_LOAD(".trans");
  } else {
    EXT_LOAD("");
  }
#undef EXT_LOAD
}

// Adds a 16 x 8 x 16 MMA to four accumulators.
template <class Element>
EXT_DEVICE void multiply(float* acc, const u32 (&a)[4], u32 b0, u32 b1) {
#define EXT_MULTIPLY(TYPE)                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE             \
      ".f32"                                                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (Element::kIsBfloat) {
    EXT_MULTIPLY("bf16");
  } else {
    EXT_MULTIPLY("f16");
  }
#undef EXT_MULTIPLY
}

// The same for 16 x 8 x 32 integers, each operand's being i8 or u8. The accumulators wrap.
template <class A, class B>
EXT_DEVICE void multiply_integers(u32* acc, const u32 (&a)[4], u32 b0, u32 b1) {
#define EXT_MULTIPLY(TYPES)                                              \
  asm("mma.sync.aligned.m16n8k32.row.col.s32" TYPES                      \
      ".s32"                                                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsSigned<A> && kIsSigned<B>) EXT_MULTIPLY(".s8.s8");
  if constexpr (kIsSigned<A> && !kIsSigned<B>) EXT_MULTIPLY(".s8.u8");
  if constexpr (!kIsSigned<A> && kIsSigned<B>) EXT_MULTIPLY(".u8.s8");
  if constexpr (!kIsSigned<A> && !kIsSigned<B>) EXT_MULTIPLY(".u8.u8");
#undef EXT_MULTIPLY
}

}  // namespace ext::sm80
