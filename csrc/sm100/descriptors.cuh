// The descriptors of tcgen05's operands and MMAs. ptxas checks none of their bits.
#pragma once

#include "quant/mx_formats.cuh"

namespace ext::sm100 {

EXT_DEVICE constexpr u64 matrix_descriptor(u32 address, u32 leading_bytes, u32 stride_bytes,
                                           u64 swizzle) {
  const u64 high = stride_bytes >> 4 | 1 << 14 | swizzle << 29;
  return high << 32 | leading_bytes >> 4 << 16 | address >> 4 & 0x3fff;
}

// These two are for a Tile. Adding its offset() moves within it.
EXT_DEVICE constexpr u64 with_contiguous_k(u32 address) {
  return matrix_descriptor(address, 16, 1024, 2);
}

EXT_DEVICE constexpr u64 with_contiguous_n(u32 address, u32 atom_bytes) {
  return matrix_descriptor(address, atom_bytes, 1024, 2);
}

// One tile of the scales' 128 x 4 swizzle.
EXT_DEVICE constexpr u64 scale_tile(u32 address) { return matrix_descriptor(address, 0, 128, 0); }

enum Kind { kF16, kF8, kI8 };

template <class Element>
constexpr u32 kTypeCode = 0;  // f16, e4m3 and u8
template <>
constexpr u32 kTypeCode<bf16> = 1;
template <>
constexpr u32 kTypeCode<i8> = 1;
template <>
constexpr u32 kTypeCode<mx::E5M2> = 1;
template <>
constexpr u32 kTypeCode<mx::E2M1> = 5;

// Every MMA has 128 rows for each CTA, and 32 bytes of K.
template <class A, class B>
EXT_DEVICE constexpr u32 shape_and_types(u32 columns) {
  return kTypeCode<A> << 7 | kTypeCode<B> << 10 | columns / 8 << 17 | 128 / 16 << 24;
}

template <class Element>
EXT_DEVICE constexpr u32 float_mma_descriptor(u32 columns, bool has_contiguous_n,
                                              bool has_contiguous_m = false) {
  return shape_and_types<Element, Element>(columns) | 1 << 4 | has_contiguous_m << 15 |
         has_contiguous_n << 16;
}

template <class A, class B>
EXT_DEVICE constexpr u32 integer_mma_descriptor(u32 columns) {
  return shape_and_types<A, B>(columns) | 2 << 4;
}

// `block` chooses among the four scales in a TMEM column.
template <class A, class B>
EXT_DEVICE constexpr u32 scaled_mma_descriptor(u32 columns, u32 block) {
  return shape_and_types<A, B>(columns) | block << 4 | 1 << 23 | block << 29;
}

// Packed e2m1 has the code that e5m2 has in the other kinds.
EXT_DEVICE constexpr u32 packed_mma_descriptor(u32 columns, u32 first_block) {
  return scaled_mma_descriptor<mx::E5M2, mx::E5M2>(columns, first_block);
}

// Bit 23 is set only for scales in e8m0.
EXT_DEVICE constexpr u32 nvfp4_mma_descriptor(u32 columns) {
  return packed_mma_descriptor(columns, /*first_block=*/0) & ~(1 << 23);
}

EXT_DEVICE constexpr u32 for_pair(u32 descriptor) { return descriptor + (128 / 16 << 24); }

}  // namespace ext::sm100
