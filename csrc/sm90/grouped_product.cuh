// Grouped products of plain operands on Hopper (grouped_results.cuh), in tiles of 128 x 256.
//
// With ragged depth, TMA itself cuts a 16-bit operand off at a group's end. Its map starts `rows`
// rows before the tensor, and has a further dimension that also steps by rows. Coordinate `end` in
// that one makes row `end` of the tensor the first beyond the map, and so the first to be read as
// zero. Folded operands have each group's part of K padded with zeros instead.
//
// Roles
//   consumers  warpgroups 0 and 1  64 rows each
//   loader     warp 8              finds the tiles, and issues every load
//
// Ring     full: arrivals; who waits          empty: arrivals; who waits
//   tile   the loader; consumers              each consumer warp, having stored it; the loader
//   stage  the loader and TMA; consumers      each consumer warp; the loader
#pragma once

#include "common/grouped_results.cuh"
#include "sm90/ragged_feed.cuh"

namespace ext::sm90 {

template <class Config>
struct GroupedProduct {
  using Problem = GroupedProblem<Config>;
  static constexpr int kRows = 128, kColumns = 256, kStages = 4, kWarps = 8;
  static constexpr bool kRaggedDepth = Config::kRaggedDepth, kFolded = Problem::kFolded;
  static constexpr bool kIsCut = kRaggedDepth && !kFolded;

  // K counts in 16-bit units. A transposed operand lies as panels of 64 of K by 64 of the other.
  template <int Size, bool Transposed>
  struct Operand {
    using Stage = Tile<Transposed ? 64 : Size, Transposed ? Size : 64>;

    static EXT_DEVICE constexpr u32 offset(int first, int k) {
      return Transposed ? Stage::offset(k, first) : Stage::offset(first, k);
    }

    // In boxes of 64, as many as are needed. Returns their bytes.
    static EXT_DEVICE u32 load(Stage& stage, const TensorMap& map, Barrier& done, int first,
                               int needed, int k, int outer) {
      u32 bytes = 0;
#pragma unroll
      for (int i = 0; i < Size && i < needed; i += 64, bytes += 64 * 128) {
        tma_load(stage.address(0, 0) + 16 * offset(i, 0), map, done, Transposed ? first + i : k,
                 Transposed ? k : first + i, outer, 0);
      }
      return bytes;
    }
  };

  using Left = Operand<64, kIsCut>;
  using Right = Operand<kColumns, Config::kRightIsTransposed>;

  struct Params {
    TensorMap left, right;
    Problem problem;
  };

  struct Shared {
    typename Left::Stage left[2 * kStages];
    typename Right::Stage right[kStages];
    TileRing tile_ring;
    Ring<kStages> stage_ring;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (params.problem.order.is_empty()) return;
    if (warp == kWarps && elect_one()) {
      prefetch_tensor_map(params.left);
      prefetch_tensor_map(params.right);
      shared.tile_ring.init(kWarps), shared.stage_ring.init(kWarps);
      fence_barrier_init();
    }
    __syncthreads();
    if (warp >= kWarps) {
      shrink_registers<kFolded ? 40 : 56>();
      if (warp == kWarps) load(params, shared);
    } else {
      grow_registers<kFolded ? 232 : 224>();
      consume(params.problem, shared, warp);
    }
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    feed</*LoadsDirectly=*/false>(
        RaggedTiles<kRows, 64, kColumns>(params.problem.order), shared.tile_ring, shared.stage_ring,
        [&](const RaggedTile& tile) { return steps_of(params.problem, tile); },
        [&](const RaggedTile& tile, int step, u32 n) {
          load_stage(params, shared, tile, step, n);
        });
  }

  static EXT_DEVICE int steps_of(const Problem& problem, const RaggedTile& tile) {
    return ceil_div(problem.depth_of(tile), kFolded ? 128 : 64);
  }

  static EXT_DEVICE void load_stage(const Params& params, Shared& shared, const RaggedTile& tile,
                                    int step, u32 n) {
    const Problem& problem = params.problem;
    int k = 64 * step;
    if (kRaggedDepth)
      k += kFolded ? tile.group.padded_start() / 2 : problem.order.groups.rows - tile.group.size();
    const int cut = kIsCut ? tile.group.end : 0;
    const u32 stage = shared.stage_ring.stage(n);
    Barrier& full = shared.stage_ring.full(n);
    u32 bytes =
        Right::load(shared.right[stage], params.right, full, tile.column,
                    problem.columns - tile.column, k, kRaggedDepth ? cut : tile.group.index);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bytes += Left::load(shared.left[2 * stage + half], params.left, full, tile.row + 64 * half,
                          tile.rows - 64 * half, k, cut);
    }
    full.arrive_expecting(bytes);
  }

  static EXT_DEVICE void consume(const Problem& problem, Shared& shared, int warp) {
    for (u32 tiles = 0, n = 0;; ++tiles) {
      const RaggedTile& tile = shared.tile_ring.await(tiles);
      const int rows = __shfl_sync(kAllLanes, tile.rows, 0);
      if (!rows) return;
      const u32 end = n + __shfl_sync(kAllLanes, steps_of(problem, tile), 0);
      if (warp / 4 * 64 < rows) {
        Fragment<kColumns> sums = {};
        if constexpr (kFolded) {
          const bool is_wide = __shfl_sync(kAllLanes, problem.columns - tile.column, 0) > 128;
          multiply_folded(shared, sums, warp / 4, n, end, is_wide);
        } else {
          multiply(shared, sums, warp / 4, n, end);
        }
        problem.store(RaggedTile(tile), 16 * warp, 0, sums);
      } else {
#pragma unroll 1
        for (; n != end; ++n) {
          shared.stage_ring.wait_full(n);
          shared.stage_ring.empty(n).arrive_as_warp();
        }
      }
      n = end;
      shared.tile_ring.empty(tiles).arrive_as_warp();
    }
  }

  static EXT_DEVICE void multiply(Shared& shared, Fragment<kColumns>& sums, int half, u32 first,
                                  u32 end) {
#pragma unroll 1
    for (u32 n = first; n != end; ++n) {
      const u32 stage = shared.stage_ring.stage(n);
      const u32 left = Left::Stage::descriptor(shared.left, 2 * stage + half);
      const u32 right = Right::Stage::descriptor(shared.right, stage);
      shared.stage_ring.wait_full(n);
      pin(sums.values);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 64; k += 16) {
        Wgmma<kColumns>::template issue<typename Config::Element, Config::kRightIsTransposed,
                                        kRaggedDepth>(sums.values, left + Left::offset(0, k),
                                                      right + Right::offset(0, k), true);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(sums.values);
      shared.stage_ring.empty(n).arrive_as_warp();
    }
  }

  // FP8 sums keep only 13 bits, so each stage's are added up in fp32. That leaves registers for
  // half of the columns at a time.
  static EXT_DEVICE void multiply_folded(Shared& shared, Fragment<kColumns>& sums, int half,
                                         u32 first, u32 end, bool is_wide) {
    float partial[64];
#pragma unroll 1
    for (u32 n = first; n != end; ++n) {
      const u32 stage = shared.stage_ring.stage(n);
      const u32 left = Left::Stage::descriptor(shared.left, 2 * stage + half);
      const u32 right = Right::Stage::descriptor(shared.right, stage);
      shared.stage_ring.wait_full(n);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (side && !is_wide) break;
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 64; k += 16) {
          Wgmma<128>::issue<e4m3, false>(partial, left + Left::offset(0, k),
                                         right + Right::offset(128 * side, k), k > 0);
        }
        wgmma_commit();
        wgmma_wait<0>();
        shared.stage_ring.empty(n).arrive_as_warp(side || !is_wide);
        pin(partial);
#pragma unroll
        for (int i = 0; i < 64; ++i) sums.values[64 * side + i] += partial[i];
      }
    }
  }
};

}  // namespace ext::sm90
