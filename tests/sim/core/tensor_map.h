// The simulator's own content for the 128 opaque bytes of a tiled tensor map.
#pragma once

#include <vector>

#include "core/types.h"

namespace sim {

struct TensorMap {
  static constexpr u64 kSignature = 0x70616d726f736e65;

  u64 signature, address;
  u32 rank, element_bytes, swizzle_bytes;  // 0 for no swizzle
  u32 pads_nibbles;  // each 16 take 16 bytes in shared memory, and count as elements of one byte
  u32 box[5];
  u32 last[5];  // the size less one
  u64 byte_strides[5];
};
static_assert(sizeof(TensorMap) <= 128);

// Throws for whatever cuTensorMapEncodeTiled refuses. Elements of 0 bytes are padded nibbles.
std::string encode_tensor_map(u64 address, u32 element_bytes, const std::vector<i64>& sizes,
                              const std::vector<i64>& byte_strides, const std::vector<i64>& box,
                              u32 swizzle_bytes);

// Within rows of `width` bytes, 16-byte pieces are permuted by the bits of the address above 128.
inline u32 swizzled(u32 address, u32 width) {
  return width ? address ^ (address >> 7 & (width / 16 - 1)) << 4 : address;
}

}  // namespace sim
