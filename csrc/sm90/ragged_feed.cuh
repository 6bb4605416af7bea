// How a loader warp hands a grouped product's tiles, and then their stages, to the other warps.
#pragma once

#include "common/ragged_tiles.cuh"
#include "sm90/tile.cuh"

namespace ext::sm90 {

// Each reader arrives on `empty` as a warp, when it is done with a tile. The last has no rows.
struct TileRing : Ring<2> {
  RaggedTile tiles[2];

  EXT_DEVICE const RaggedTile& await(u32 n) {
    wait_full(n);
    return tiles[stage(n)];
  }
};

// For a whole warp. One lane calls load(tile, step, n) for item n of `stage_ring`.
// With LoadsDirectly, the readers use ordinary loads, and not only the tensor cores.
template <bool LoadsDirectly, class Order, int Stages, class StepsOf, class Load>
EXT_DEVICE void feed(Order order, TileRing& tile_ring, Ring<Stages>& stage_ring, StepsOf steps_of,
                     Load load) {
  for (u32 tiles = 0, n = 0;; ++tiles) {
    const RaggedTile tile = order.next();
    tile_ring.wait_empty(tiles);
    if (elect_one()) tile_ring.tiles[tile_ring.stage(tiles)] = tile;
    tile_ring.full(tiles).arrive_as_warp();
    if (!tile.rows) return;
    // Claiming any earlier would take a tile from a block that is free sooner.
    const int steps = steps_of(tile);
    if (steps < 2) order.claim();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++n) {
      if (step == steps - 2) order.claim();
      stage_ring.wait_empty(n);
      if (LoadsDirectly) fence_async_proxy();
      if (elect_one()) load(tile, step, n);
    }
  }
}

}  // namespace ext::sm90
