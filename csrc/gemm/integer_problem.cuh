// What the integer GEMMs of every generation are given, and the order of their tiles.
//
// They compute A x B^T, where K is contiguous in both. With kSwapped, A is the op's b and
// B its a, and every other tensor is given transposed.
#pragma once

#include "common/strided.cuh"
#include "gemm/limbs.cuh"

namespace ext {

template <class Config>
struct IntegerProblem {
  static constexpr int kDims = Config::kBatchDims;
  template <class Value>
  using Input = Strided<const Value, kDims>;

  // The corner of a tile, or of a warp's share of one.
  struct Corner {
    BatchIndex<kDims> batch;
    int row, column;

    EXT_DEVICE Corner moved(int down, int across) const {
      return {batch, row + down, column + across};
    }
  };

  BatchShape<kDims> batches;
  int rows, columns, k_size;
  u32 tiles, row_tiles, column_tiles, swizzle_group;
  LimbUse a_use, b_use;
  Strided<typename Config::Out, kDims> out;
  Input<typename Config::Out> initial;
  Input<typename Config::AScale> a_scale;
  Input<typename Config::BScale> b_scale;
  Input<typename Config::Bias> bias;
  Input<typename Config::ZeroPoint> a_zero_point;
  Input<i32> b_sums;

  // Rasterisation: tiles run along M for one swizzle group, and then along N, so that those in
  // flight share their operands.
  template <int Rows>
  EXT_DEVICE Corner locate(u32 tile) const {
    const u32 per_batch = row_tiles * column_tiles, in_batch = tile % per_batch;
    const u32 first = in_batch / (swizzle_group * column_tiles) * swizzle_group;
    const u32 height = min(swizzle_group, row_tiles - first),
              in_swizzle_group = in_batch - first * column_tiles;
    return {batches.split(tile / per_batch), int(first + in_swizzle_group % height) * Rows,
            int(in_swizzle_group / height) * Config::kColumns};
  }

  EXT_DEVICE int steps() const { return (k_size - 1) / Config::kTileK + 1; }

  // For a whole warp.
  EXT_DEVICE LimbCounts limbs() const {
    return {a_use.count<typename Config::ElementA>(), b_use.count<typename Config::ElementB>()};
  }
};

}  // namespace ext
