// Blackwell's instructions: TMEM, and the MMAs that live in it. Barriers and TMA are
// Hopper's. An address in TMEM is lane << 16 | column, and a lane holds a row.
#pragma once

#include "sm100/descriptors.cuh"
#include "sm90/ptx.cuh"

namespace ext::sm100 {

using namespace sm90;

constexpr bool kHasLoadReduce = __CUDA_ARCH__ == 1030;

EXT_DEVICE float2 fma(float2 a, float2 b, float2 c) {
  asm("{ .reg .b64 a, b, c; mov.b64 a, {%0, %1}; mov.b64 b, {%2, %3}; mov.b64 c, {%4, %5};"
      "  fma.rn.f32x2 a, a, b, c; mov.b64 {%0, %1}, a; }"
      : "+f"(a.x), "+f"(a.y)
      : "f"(b.x), "f"(b.y), "f"(c.x), "f"(c.y));
  return a;
}

EXT_DEVICE float2 multiply(float2 a, float2 b) {
  asm("{ .reg .b64 a, b; mov.b64 a, {%0, %1}; mov.b64 b, {%2, %3};"
      "  mul.rn.f32x2 a, a, b; mov.b64 {%0, %1}, a; }"
      : "+f"(a.x), "+f"(a.y)
      : "f"(b.x), "f"(b.y));
  return a;
}

// These order what follows in this file around a barrier. They do not wait.
EXT_DEVICE void fence_before_barrier() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
EXT_DEVICE void fence_after_barrier() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// The CTAs that an instruction spans. A kernel keeps to one kind.
enum CtaGroup { kAlone = 1, kPair = 2 };

EXT_DEVICE int rank_in_pair() { return blockIdx.x % 2; }

// For a whole warp, of each CTA in the group. The address arrives in shared memory.
template <int Columns, CtaGroup Ctas = kAlone>
EXT_DEVICE void allocate_columns(u32& address) {
  static_assert(Columns >= 32 && Columns <= 512 && (Columns & Columns - 1) == 0,
                "TMEM comes in powers of two, from 32 to 512 columns");
  asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(
                   shared_address(&address)),
               "n"(Columns), "n"(int(Ctas))
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(int(Ctas)));
}

template <int Columns, CtaGroup Ctas = kAlone>
EXT_DEVICE void free_columns(u32 address) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address),
               "n"(Columns), "n"(int(Ctas))
               : "memory");
}

// As tma_load into this CTA, but the barrier may be the peer's.
EXT_DEVICE void tma_load_for_pair(u32 target, const TensorMap& map, u32 barrier, int x, int y,
                                  int z, int w = 0) {
  asm volatile(
      "cp.async.bulk.tensor.4d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// clang-format off
#define EXT_FOUR(HOW, i) HOW(words[i]), HOW(words[i + 1]), HOW(words[i + 2]), HOW(words[i + 3])
#define EXT_WORDS_8(HOW) EXT_FOUR(HOW, 0), EXT_FOUR(HOW, 4)
#define EXT_WORDS_16(HOW) EXT_WORDS_8(HOW), EXT_FOUR(HOW, 8), EXT_FOUR(HOW, 12)
#define EXT_WORDS_32(HOW) EXT_WORDS_16(HOW), EXT_FOUR(HOW, 16), EXT_FOUR(HOW, 20), \
                          EXT_FOUR(HOW, 24), EXT_FOUR(HOW, 28)

// Loads and stores are for a whole warp, which reaches only the 32 lanes from 32 x (warp % 4) on.
// This gives thread t 32 columns of lane t.
EXT_DEVICE void load_row(u32* words, u32 address) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x32.b32 {" EXT_SLOTS_64 "}, [%32];"
               : EXT_WORDS_32("=r") : "r"(address) : "memory");
}

// 16 columns of 16 lanes, as in a Fragment.
EXT_DEVICE void load_fragment_vector(u32* words, u32 address) {
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {" EXT_SLOTS_16 "}, [%8];"
               : EXT_WORDS_8("=r") : "r"(address) : "memory");
}

template <int Columns>
EXT_DEVICE void store_row(u32 address, const u32* words) {
  static_assert(Columns == 16 || Columns == 32);
  if constexpr (Columns == 16) {
    asm volatile("tcgen05.st.sync.aligned.32x32b.x16.b32 [%16], {" EXT_SLOTS_32 "};"
                 :: EXT_WORDS_16("r"), "r"(address) : "memory");
  } else {
    asm volatile("tcgen05.st.sync.aligned.32x32b.x32.b32 [%32], {" EXT_SLOTS_64 "};"
                 :: EXT_WORDS_32("r"), "r"(address) : "memory");
  }
}

// So many columns of 16 lanes, from an Operand of twice as many values a row.
template <int Columns>
EXT_DEVICE void store_operand_vector(u32 address, const u32* words) {
  static_assert(Columns == 16 || Columns == 32);
  if constexpr (Columns == 16) {
    asm volatile("tcgen05.st.sync.aligned.16x128b.x4.b32 [%8], {" EXT_SLOTS_16 "};"
                 :: EXT_WORDS_8("r"), "r"(address) : "memory");
  } else {
    asm volatile("tcgen05.st.sync.aligned.16x128b.x8.b32 [%16], {" EXT_SLOTS_32 "};"
                 :: EXT_WORDS_16("r"), "r"(address) : "memory");
  }
}

enum Extreme { kLeast, kLargest };

#define EXT_LOAD_REDUCE(HOW)                                                                  \
  asm volatile("tcgen05.ld.red.sync.aligned.32x32b.x32" HOW ".f32 {" EXT_SLOTS_64 "}, %32, [%33];" \
               : EXT_WORDS_32("=f"), "=f"(extreme) : "r"(address) : "memory")
#define EXT_LOAD_EXTREME(HOW)                                       \
  if constexpr (Absolute && KeepsNan) EXT_LOAD_REDUCE(HOW ".abs.NaN"); \
  else if constexpr (Absolute) EXT_LOAD_REDUCE(HOW ".abs");         \
  else if constexpr (KeepsNan) EXT_LOAD_REDUCE(HOW ".NaN");         \
  else EXT_LOAD_REDUCE(HOW)

// As load_row, and it finds their extreme on the way. Only sm_103 has it.
template <Extreme Which, bool Absolute, bool KeepsNan>
EXT_DEVICE void load_row_and_extreme(float* words, float& extreme, u32 address) {
  if constexpr (Which == kLargest) { EXT_LOAD_EXTREME(".max"); } else { EXT_LOAD_EXTREME(".min"); }
}

// The compiler does not know that loads are asynchronous: fence their registers after this.
EXT_DEVICE void await_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
EXT_DEVICE void await_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// One thread issues what follows, a pair's leader for both, and it runs in that thread's order.

#define EXT_MMA(KIND, LEFT, CONSTRAINT)                                                   \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0;"                                    \
               "  tcgen05.mma.cta_group::%5.kind::" KIND " [%0], " LEFT ", %2, %3, p; }"  \
               :: "r"(acc), CONSTRAINT(a), "l"(b), "r"(descriptor), "r"(u32(accumulates)), \
                  "n"(int(Ctas))                                                          \
               : "memory")

// `a` and `b` are descriptors of shared memory.
template <Kind Of, CtaGroup Ctas = kAlone>
EXT_DEVICE void mma_ss(u32 acc, u64 a, u64 b, u32 descriptor, bool accumulates) {
  if constexpr (Of == kF16) EXT_MMA("f16", "%1", "l");
  if constexpr (Of == kF8) EXT_MMA("f8f6f4", "%1", "l");
  if constexpr (Of == kI8) EXT_MMA("i8", "%1", "l");
}

// `a` is eight columns of TMEM.
template <Kind Of>
EXT_DEVICE void mma_ts(u32 acc, u32 a, u64 b, u32 descriptor, bool accumulates) {
  static_assert(Of != kI8);
  constexpr CtaGroup Ctas = kAlone;
  if constexpr (Of == kF16) EXT_MMA("f16", "[%1]", "r");
  if constexpr (Of == kF8) EXT_MMA("f8f6f4", "[%1]", "r");
}

#define EXT_SCALED_MMA(KIND)                                                                     \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %6, 0;"                                           \
               "  tcgen05.mma.cta_group::2.kind::" KIND " [%0], %1, %2, %3, [%4], [%5], p; }"    \
               :: "r"(acc), "l"(a), "l"(b), "r"(descriptor), "r"(a_scales), "r"(b_scales),       \
                  "r"(u32(accumulates))                                                          \
               : "memory")

// For a pair. Its 32 bytes of K are one block; or else both operands are packed e2m1, in two blocks
// with scales in e8m0, or in four with scales in e4m3.
template <int Blocks>
EXT_DEVICE void mma_block_scaled(u32 acc, u64 a, u64 b, u32 descriptor, u32 a_scales, u32 b_scales,
                                 bool accumulates) {
  if constexpr (Blocks == 1) EXT_SCALED_MMA("mxf8f6f4.block_scale");
  if constexpr (Blocks == 2) EXT_SCALED_MMA("mxf4.block_scale.scale_vec::2X");
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9  // knows only this name for .block16
  if constexpr (Blocks == 4) EXT_SCALED_MMA("mxf4nvf4.block_scale.scale_vec::4X");
#else
  if constexpr (Blocks == 4) EXT_SCALED_MMA("mxf4nvf4.block_scale.block16");
#endif
}
// clang-format on

// In each CTA, from a tile of the 128 x 4 swizzle to four columns, as mma_block_scaled reads them.
EXT_DEVICE void copy_scales_in_pair(u32 address, const void* tile) {
  asm volatile("tcgen05.cp.cta_group::2.32x128b.warpx4 [%0], %1;" ::"r"(address),
               "l"(scale_tile(shared_address(tile)))
               : "memory");
}

// Arrives once this thread's MMAs and copies have all finished.
EXT_DEVICE void tcgen05_commit(Barrier& barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
                   barrier.address())
               : "memory");
}

// The same, at that barrier in both CTAs.
EXT_DEVICE void commit_to_pair(Barrier& barrier) {
  asm volatile(
      "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
      " [%0], %1;" ::"r"(barrier.address()),
      "h"(u16(3))
      : "memory");
}

}  // namespace ext::sm100
