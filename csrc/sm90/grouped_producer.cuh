// How a producer warp hands a grouped GEMM's tiles, and then their stages, to the other warps.
#pragma once

#include "common/launch.cuh"
#include "gemm/grouped_scheduler.cuh"
#include "sm90/cluster.cuh"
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

// How the first CTA of a pair tells the second what it has claimed for both.
struct alignas(16) ClaimChannel {
  u32 index[4];
  Pipeline<1> pipeline;  // full in the second CTA, and empty in the first
};

template <int Rows, int AlignN, int Columns>
class PairScheduler : GroupedTileScheduler<Rows, AlignN, Columns, 1, /*InPairs=*/true> {
  using Base = GroupedTileScheduler<Rows, AlignN, Columns, 1, /*InPairs=*/true>;

 public:
  EXT_DEVICE PairScheduler(const GroupedSchedule& schedule, ClaimChannel& channel)
      : Base(schedule), channel_(channel) {}

  EXT_DEVICE void claim() {
    if (is_first()) Base::claim();
  }

  EXT_DEVICE GroupedTile next() {
    if (tiles_) is_first() ? send(tiles_ - 1) : receive(tiles_ - 1);
    const GroupedTile tile = Base::next();
    // After the last index, the first CTA may be gone.
    arrive_remotely_as_warp(in_cta(0, channel_.pipeline.empty(0).address()),
                            !is_first() && tiles_ && tile.rows);
    ++tiles_;
    return tile;
  }

 private:
  static EXT_DEVICE bool is_first() { return blockIdx.x % 2 == 0; }

  EXT_DEVICE void send(u32 n) {
    channel_.pipeline.wait_empty(n);
    if (threadIdx.x % 32) return;
    send_16_bytes(in_cta(1, shared_address(channel_.index)), {this->index_ + 1},
                  in_cta(1, channel_.pipeline.full(n).address()));
  }

  EXT_DEVICE void receive(u32 n) {
    if (elect_one()) channel_.pipeline.full(n).arrive_expecting(sizeof(channel_.index));
    channel_.pipeline.wait_full(n);
    this->index_ = channel_.index[0];
  }

  ClaimChannel& channel_;
  u32 tiles_ = 0;
};

// Waits for the previous kernel, and says whether there is anything to do. With settled offsets the
// producer goes on, and waits once it has found its first tile.
template <bool FollowsPrevious = true>
EXT_DEVICE bool start_roles(const GroupedSchedule& schedule, bool is_producer) {
  if (FollowsPrevious && (!is_producer || !schedule.is_settled)) follow_previous_kernel();
  return !schedule.is_empty();
}

// For a whole warp. One lane calls load(tile, step, n) for item n of `stage_pipeline`.
// With LoadsDirectly, the readers use ordinary loads, and not only the tensor cores. Returns the
// number of items.
template <bool LoadsDirectly, bool FollowsPrevious = true, class Scheduler, int Stages,
          class StepsOf, class Load>
EXT_DEVICE u32 produce_tiles(Scheduler scheduler, TilePipeline& tile_pipeline,
                             Pipeline<Stages>& stage_pipeline, StepsOf steps_of, Load load) {
  for (u32 tiles = 0, n = 0;; ++tiles) {
    const GroupedTile tile = scheduler.next();
    if (FollowsPrevious && !tiles) follow_previous_kernel();
    tile_pipeline.wait_empty(tiles);
    if (elect_one()) tile_pipeline.tiles[tile_pipeline.stage(tiles)] = tile;
    tile_pipeline.full(tiles).arrive_as_warp();
    if (!tile.rows) return n;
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
