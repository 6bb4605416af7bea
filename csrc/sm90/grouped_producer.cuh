// How a producer warp hands a grouped GEMM's tiles, and then their stages, to the other warps.
#pragma once

#include "gemm/grouped_scheduler.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tile.cuh"

namespace ext::sm90 {

// Each reader arrives on `empty` as a warp, when it is done with a tile. The last has no rows.
struct TilePipeline : Pipeline<2> {
  GroupedTile tiles[2];

  EXT_DEVICE const GroupedTile& await(u32 n) {
    wait_full(n);
    return tiles[stage(n)];
  }
};

// For a whole warp. One lane calls load(tile, step, n) for item n of `stage_pipeline`.
// With LoadsDirectly, the readers use ordinary loads, and not only the tensor cores.
template <bool LoadsDirectly, class Scheduler, int Stages, class StepsOf, class Load>
EXT_DEVICE void produce_tiles(Scheduler scheduler, TilePipeline& tile_pipeline,
                              Pipeline<Stages>& stage_pipeline, StepsOf steps_of, Load load) {
  for (u32 tiles = 0, n = 0;; ++tiles) {
    const GroupedTile tile = scheduler.next();
    tile_pipeline.wait_empty(tiles);
    if (elect_one()) tile_pipeline.tiles[tile_pipeline.stage(tiles)] = tile;
    tile_pipeline.full(tiles).arrive_as_warp();
    if (!tile.rows) return;
    // Claiming any earlier would take a tile from a CTA that is free sooner.
    const int steps = steps_of(tile);
    if (steps < 2) scheduler.claim();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++n) {
      if (step == steps - 2) scheduler.claim();
      stage_pipeline.wait_empty(n);
      if (LoadsDirectly) fence_async_proxy();
      if (elect_one()) load(tile, step, n);
    }
  }
}

}  // namespace ext::sm90
