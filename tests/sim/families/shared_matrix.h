// Where a matrix lies in shared memory, as the descriptors of wgmma and tcgen05 give it.
#pragma once

#include "core/tensor_map.h"

namespace sim {

struct SharedMatrix {
  u32 start, leading, stride, width;

  // A descriptor's address or offset, in bytes.
  static u32 field(u64 bits, int first) { return (bits >> first & 0x3fff) << 4; }

  // Of 16 bytes: those from `byte` on in a row of M or N, with K contiguous.
  u32 along_k(int row, int byte) const {
    const u32 within = width ? row % 8 * width + byte : row % 8 * 16 + byte / 16 * leading;
    return swizzled(start + row / 8 * stride + within, width);
  }

  // Of 16 bytes: those from `byte` on for one k, with M or N contiguous.
  u32 across_k(int k, int byte) const {
    if (!width) return start + byte / 16 * stride + k / 8 * leading + k % 8 * 16;
    const u32 within = k % 8 * width + byte % width;
    return swizzled(start + byte / width * leading + k / 8 * stride + within, width);
  }
};

}  // namespace sim
