// Tiles whose rows are a few queries of several heads, which share their keys.
//
// Each warp has 16 queries of one head. If the heads do not fill a group's last tile, its spare
// warps compute something and store nothing.
#pragma once

#include "attention/tile_scheduler.cuh"

namespace ext {

// Whether the tile's head number `place` exists, or its warps are spare.
EXT_DEVICE bool has_packed_head(const AttentionSizes& sizes, QueryTile tile, u32 place) {
  const u32 group = sizes.heads_per_kv_head;
  return tile.head % group + place < group;
}

// Gives each tile its first head.
template <class Tiles, int Heads>
struct HeadPackScheduler {
  u32* counter;
  Tiles tiles;  // which counts each pack of heads as a head

  EXT_DEVICE u32 count() const { return tiles.count(); }
  EXT_DEVICE bool has_tile_for_cta() const { return tiles.has_tile_for_cta(); }

  template <int Rows, bool ByKeys, class Config>
  EXT_DEVICE LocatedTile<Config> locate(u32 index, const AttentionSizes& sizes,
                                        const Extras<Config>& extras) const {
    auto located = tiles.template locate<Rows, ByKeys>(index, sizes, extras);
    const u32 group = sizes.heads_per_kv_head, packs = ceil_div(group, Heads);
    const u32 pack = located.tile.head;
    located.tile.head = pack / packs * group + pack % packs * Heads;
    return located;
  }
};

}  // namespace ext
