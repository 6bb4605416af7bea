// An operand of grouped_gemm.cuh in shared memory, and its loads.
#pragma once

#include "sm90/cluster.cuh"
#include "sm90/tile.cuh"

namespace ext::sm90 {

// Where a stage starts in its tensor. K counts in 16-bit units.
struct OperandCorner {
  int first, k, outer;
};

// It has Size rows or columns of the result, and 64 of K. A transposed operand lies as swizzle atoms
// of 64 of K by 64 of the other, and a box of several has a dimension for them. Large boxes matter:
// each takes the producer about 70 cycles, by which the stage is late.
template <int Size, int Box, bool Transposed, bool SplitGate = false>
struct GroupedOperand {
  using Stage = Tile<Transposed ? 64 : Size, Transposed ? Size : 64>;

  static EXT_DEVICE constexpr u32 offset(int first, int k) {
    return Transposed ? Stage::offset(k, first) : Stage::offset(first, k);
  }

  static EXT_DEVICE int4 coordinates(const OperandCorner& corner, int within) {
    const int first = corner.first + within;
    if (SplitGate) return {corner.k, 0, first >> 1, corner.outer};
    if (Transposed && Box > 64) return {0, corner.k, first >> 6, corner.outer};
    return {Transposed ? first : corner.k, Transposed ? corner.k : first, corner.outer, 0};
  }

  // In as many boxes as are needed. Returns their bytes. If the pair shares the operand, each CTA
  // loads every second box.
  static EXT_DEVICE u32 load(Stage& stage, const TensorMap& map, Barrier& done,
                             const OperandCorner& corner, int needed, CachePolicy policy,
                             bool is_shared = false) {
    u32 bytes = 0;
#pragma unroll
    for (int i = 0; i < Size && i < needed; i += Box, bytes += Box * 128) {
      const u32 target = stage.address(0, 0) + 16 * offset(i, 0);
      const auto [x, y, z, w] = coordinates(corner, i);
      if (!is_shared) {
        tma_load(target, map, done, x, y, z, w, policy);
      } else if (i / Box % 2 == blockIdx.x % 2) {
        tma_load_multicast(target, map, done, x, y, z, w, policy);
      }
    }
    return bytes;
  }
};

}  // namespace ext::sm90
