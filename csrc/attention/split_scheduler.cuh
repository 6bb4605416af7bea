// Cuts each tile's work into splits, where whole tiles would leave SMs idle or a long tail.
//
// A split takes a range of the tile's blocks and, in the backward, some of the heads that share its
// keys. It stores fp32 results, as [batch, heads, rows, splits, dim], for another kernel to combine.
// With Config::kAddsSplits it adds them to [batch, heads, rows, dim] instead, in any order.
#pragma once

#include "attention/tile_scheduler.cuh"

namespace ext {

template <class Tiles>
struct SplitScheduler {
  u32* counter;
  Tiles tiles;  // which counts each split of a head as a head
  u32 head_splits, block_splits;

  EXT_DEVICE u32 splits() const { return head_splits * block_splits; }
  EXT_DEVICE u32 count() const { return tiles.count(); }
  EXT_DEVICE bool has_tile_for_cta() const { return blockIdx.x < count(); }

  template <int Rows, bool ByKeys, class Config>
  EXT_DEVICE LocatedTile<Config> locate(u32 index, const AttentionSizes& sizes,
                                        const Extras<Config>& extras) const {
    auto located = tiles.template locate<Rows, ByKeys>(index, sizes, extras);
    const u32 split = u32(located.tile.head) % splits();
    located.tile.head = u32(located.tile.head) / splits();
    located.sequence.head_split = split % head_splits, located.sequence.head_splits = head_splits;
    located.sequence.block_split = split / head_splits;
    located.sequence.block_splits = block_splits;
    return located;
  }
};

}  // namespace ext
