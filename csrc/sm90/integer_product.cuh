// Integer matrix products on Hopper: 8-bit operands, or the limbs of wider ones (limbs.cuh).
//
// A thread block is persistent. A cluster is one of two things:
//   kPaired  two tiles, one below the other. Each block loads half of `right`, for both.
//   kParts   one tile, whose K is split. The first block adds up the others' sums.
//
// Roles
//   loader     warp 0                  one thread, which issues every TMA load
//   stager     warp 1                  copies a tile's scales and bias to shared memory
//   consumers  warpgroups 1 and maybe 2  64 rows each
//
// Ring       full: arrivals; who waits       empty: arrivals; who waits
//   operand  the loader and TMA; consumers   each consumer warp of both paired blocks; the loader
//   scale    the stager; consumers           each consumer warp; the stager
//
// Every block ends a tile at the same moment, and L2 takes microseconds to absorb their results.
// So with kHolds a warp keeps its rounded results in registers, and hands them to TMA 64 columns at
// a time during the next tile.
//
// TMA is slow to fill rows outside a tensor. So a box has no more rows than its operand, and a tile
// at an edge moves back inside, writing some results a second time, unless it adds to memory.
//
// Shared memory is the struct Shared; integer/tiles.py chooses sizes that fit.
#pragma once

#include "common/integer_scales.cuh"
#include "common/integer_sums.cuh"
#include "sm90/cluster.cuh"
#include "sm90/integer_source.cuh"
#include "sm90/tile.cuh"
#include "sm90/wgmma_integer.cuh"

namespace ext::sm90 {

template <class Config>
struct IntegerProduct {
  using Problem = IntegerProblem<Config>;
  using Corner = typename Problem::Corner;

  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kWarps = kRows / 16;
  static constexpr int kStages = Config::kStages;
  static constexpr int kParts = Config::kParts, kSharers = Config::kPaired ? 2 : 1;
  static constexpr int kCluster = kParts * kSharers;
  static constexpr int kPanels = Config::kHolds ? kColumns / 64 : 0;
  static constexpr int kOutboxes = Config::kOutboxes;
  // Steps whose products are left running. ptxas would serialise those of several limb types.
  static constexpr int kLag = sizeof(typename Config::Left) + sizeof(typename Config::Right) == 2;
  static_assert(kParts == 1 || kSharers == 1, "a cluster shares either an operand or a tile");
  static_assert(kParts == 1 || sizeof(typename Config::Out) < 8, "wide sums are added in memory");

  // Tiles count in 16-bit units.
  using LeftTile = Tile<kRows, Config::kDepth / 2>;
  using RightTile = Tile<kColumns, Config::kDepth / 2>;
  using Sums = IntegerSums<Config, 1, kColumns>;

  struct Params {
    IntegerSource<Problem::kDims> left, right;
    Buffers<TensorMap, Config::kHolds> out;
    Problem problem;
  };

  struct Shared {
    LeftTile left[kStages];
    RightTile right[kStages];
    Buffers<Tile<16, 64>, kWarps * kOutboxes> outboxes;
    Buffers<uint4, (kParts > 1) * kRows * kColumns / 4> part;
    Buffers<StagedScales<Config>, Config::kScaled> scales;
    Ring<kStages> operand_ring;
    Ring<1> scale_ring;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (warp == 0 && elect_one()) {
      prefetch_tensor_map(params.left.map);
      prefetch_tensor_map(params.right.map);
      shared.operand_ring.init(kWarps * kSharers);
      shared.scale_ring.init(kWarps);
      fence_barrier_init();
    }
    Config::kPaired ? sync_cluster() : __syncthreads();
    if (warp < 4) {
      if constexpr (kWarps == 8) shrink_registers<40>();
      if (warp == 0) load(params, shared);
      if (warp == 1) stage_scales<IntegerProduct, Config>(params.problem, shared);
    } else {
      if constexpr (kWarps == 8) grow_registers<232>();
      Consumer{params, shared, warp - 4}.run();
    }
  }

  static EXT_DEVICE u32 rank() { return blockIdx.x % kCluster; }

  template <class Visit>
  static EXT_DEVICE void for_each_tile(const Problem& problem, Visit visit) {
    for (u32 tile = blockIdx.x / kCluster; tile < problem.tiles; tile += gridDim.x / kCluster) {
      Corner corner = problem.template locate<kRows * kSharers>(tile);
      corner.row += rank() % kSharers * kRows;
      if (!Sums::kIsWide) {
        corner.row = max(min(corner.row, problem.rows - kRows), 0);
        corner.column = max(min(corner.column, problem.columns - kColumns), 0);
      }
      visit(corner);
      if (kParts > 1) break;  // those launches have a cluster for each tile
    }
  }

  static EXT_DEVICE Steps steps_of_part(const Problem& problem) {
    const int part = rank() % kParts;
    return {problem.steps() * part / kParts, problem.steps() * (part + 1) / kParts};
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    const LimbCounts limbs = params.problem.limbs();
    if (!elect_one()) return;
    const CachePolicy left_policy(params.left.leaves_l2_first),
        right_policy(params.right.leaves_l2_first);
    const int right_share = rank() % kSharers * (kColumns / kSharers);
    u32 n = 0;
    bool is_backwards = false;  // so that a tile starts with what L2 has from the one before
    for_each_tile(params.problem, [&](const Corner& tile) {
      const int left_batch = params.left.batch_steps.offset(tile.batch);
      const int right_batch = params.right.batch_steps.offset(tile.batch);
      for_each_pass<Config>(limbs, steps_of_part(params.problem), [&](const Pass& pass) {
#pragma unroll 1
        for (int step = pass.steps.first; step < pass.steps.end; ++step, ++n) {
          const u32 stage = shared.operand_ring.stage(n);
          Barrier& full = shared.operand_ring.full(n);
          shared.operand_ring.wait_empty(n);
          full.arrive_expecting((params.left.box_rows + kSharers * params.right.box_rows) *
                                Config::kDepth);
#pragma unroll
          for (int panel = 0; panel < LeftTile::kPanels; ++panel) {
            const int k = (is_backwards ? pass.steps.end - 1 - (step - pass.steps.first) : step) *
                              Config::kDepth +
                          128 * panel;
            const u32 left = shared.left[stage].address(panel, 0);
            const u32 right = shared.right[stage].address(panel, right_share);
            tma_load(left, params.left.map, full, k, tile.row, pass.left_limb, left_batch,
                     left_policy);
            if constexpr (Config::kPaired) {
              tma_load_for_pair(right, params.right.map, full, k, tile.column + right_share,
                                pass.right_limb, right_batch, right_policy);
            } else {
              tma_load(right, params.right.map, full, k, tile.column, pass.right_limb, right_batch,
                       right_policy);
            }
          }
        }
      });
      is_backwards = !is_backwards;
    });
    // The other block's last arrivals must land before this one exits.
    for (int i = 0; i < kStages * Config::kPaired; ++i) shared.operand_ring.wait_empty(n + i);
  }

  struct Consumer {
    const Params& params;
    Shared& shared;
    const int warp;
    u32 n = 0, tiles = 0;
    Buffers<Operand<64>, kPanels> held;
    Corner held_at;

    EXT_DEVICE void run() {
      const Problem& problem = params.problem;
      const LimbCounts limbs = problem.limbs();
      for_each_tile(problem, [&](const Corner& tile) {
        const Corner corner = tile.moved(16 * warp, 0);
        Sums sums(problem, corner);
        sums.compute(limbs, steps_of_part(problem), [&](auto left, auto right, const Pass& pass) {
          multiply<decltype(left), decltype(right)>(sums, pass.steps.end - pass.steps.first);
        });
        if constexpr (kParts > 1) add_parts(sums.fragments[0].values);
        if (rank() % kParts == 0) finish(sums, corner);
      });
      if constexpr (Config::kHolds) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) send(panel);
        if (threadIdx.x % 32 == 0) bulk_wait_for_reads();
      }
      if (kCluster > 1) sync_cluster();  // the others may still reach into this block
    }

    template <class Left, class Right>
    EXT_DEVICE void multiply(Sums& sums, int steps) {
      auto& values = sums.fragments[0].values;
      const u32 first = n;
      __builtin_assume(steps > 0);
      pin(values);
#pragma unroll
      for (int stretch = 0; stretch <= kPanels; ++stretch) {
#pragma unroll 1
        for (const u32 end = first + steps * (stretch + 1) / (kPanels + 1); n != end; ++n) {
          const u32 stage = shared.operand_ring.stage(n);
          const u32 left =
              LeftTile::descriptor(shared.left, stage) + warp / 4 * LeftTile::offset(64, 0);
          const u32 right = RightTile::descriptor(shared.right, stage);
          shared.operand_ring.wait_full(n);
          wgmma_fence();
#pragma unroll
          for (int k = 0; k < Config::kDepth / 2; k += 16) {
            IntegerWgmma<kColumns>::template issue<Left, Right>(
                values, left + LeftTile::offset(0, k), right + RightTile::offset(0, k));
          }
          wgmma_commit();
          wgmma_wait<kLag>();
          release(n - kLag, !kLag || n != first);
        }
        if constexpr (Config::kHolds) {
          if (stretch < kPanels && tiles) send(stretch);
        }
      }
      wgmma_wait<0>();
      pin(values);
      release(n - 1, kLag);
    }

    EXT_DEVICE void release(u32 step, bool condition) {
      Barrier& empty = shared.operand_ring.empty(step);
      Config::kPaired ? arrive_in_pair(empty, condition) : empty.arrive_as_warp(condition);
    }

    EXT_DEVICE void add_parts(u32 (&values)[kColumns / 2]) {
      uint4* mine = shared.part.items + threadIdx.x - 128;
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 4) {
        mine[8 * kWarps * i] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
      }
      sync_cluster</*PublishesStores=*/true>();
      if (rank()) return;
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 4) {
#pragma unroll
        for (int part = 1; part < kParts; ++part) {
          const uint4 theirs = load_from_block(part, mine[8 * kWarps * i]);
          values[i] += theirs.x, values[i + 1] += theirs.y;
          values[i + 2] += theirs.z, values[i + 3] += theirs.w;
        }
      }
    }

    EXT_DEVICE void finish(Sums& sums, const Corner& corner) {
      if constexpr (Config::kScaled) {
        shared.scale_ring.wait_full(tiles);
        shared.scales[0].apply(sums.fragments[0], 16 * warp, 0);
        shared.scale_ring.empty(tiles).arrive_as_warp();
      }
      if constexpr (Config::kHolds) {
#pragma unroll
        for (int i = 0; i < kColumns / 4; ++i) {
          held[i / 16].at(i % 2, i % 16 / 2) = sums.halves(i % 2, i / 2);
        }
        held_at = corner;
      } else if constexpr (!Sums::kIsWide) {
        sums.store();
      }
      ++tiles;
    }

    EXT_DEVICE void send(int panel) {
      static_assert(kPanels % kOutboxes == 0, "the outboxes are used in turn");
      Tile<16, 64>& outbox = shared.outboxes[warp * kOutboxes + panel % kOutboxes];
      const bool sends = threadIdx.x % 32 == 0;
      if (sends) bulk_wait_for_reads<kOutboxes - 1>();
      __syncwarp();
      outbox.store(held[panel], 0);
      fence_async_proxy();
      __syncwarp();
      if (sends) {
        tma_store(params.out.items[0], outbox.address(0, 0), held_at.column + 64 * panel,
                  held_at.row, held_at.batch.flat);
        bulk_commit();
      }
    }
  };
};

}  // namespace ext::sm90
