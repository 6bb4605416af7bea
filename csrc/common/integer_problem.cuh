// What the integer products of every generation are given, and the order of their tiles.
//
// They compute left x right^T, where K is contiguous in both. With kSwapped, left is the op's b and
// right its a, and every other tensor is given transposed.
#pragma once

#include "common/limbs.cuh"
#include "common/strided.cuh"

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
  int rows, columns, depth;
  u32 tiles, row_tiles, column_tiles, band;
  LimbUse left_use, right_use;
  Strided<typename Config::Out, kDims> out;
  Input<typename Config::Out> initial;
  Input<typename Config::AScale> a_scale;
  Input<typename Config::BScale> b_scale;
  Input<typename Config::Bias> bias;
  Input<typename Config::ZeroPoint> a_zero_point;
  Input<i32> b_sums;

  // Tiles run down a band of rows, and then across, so that those in flight share their operands.
  template <int Rows>
  EXT_DEVICE Corner locate(u32 tile) const {
    const u32 per_batch = row_tiles * column_tiles, in_batch = tile % per_batch;
    const u32 first = in_batch / (band * column_tiles) * band;
    const u32 height = min(band, row_tiles - first), in_band = in_batch - first * column_tiles;
    return {batches.split(tile / per_batch), int(first + in_band % height) * Rows,
            int(in_band / height) * Config::kColumns};
  }

  EXT_DEVICE int steps() const { return (depth - 1) / Config::kDepth + 1; }

  // For a whole warp.
  EXT_DEVICE LimbCounts limbs() const {
    return {left_use.count<typename Config::Left>(), right_use.count<typename Config::Right>()};
  }
};

}  // namespace ext
