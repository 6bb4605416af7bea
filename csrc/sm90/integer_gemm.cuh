// Integer GEMMs on Hopper: 8-bit operands, or the limbs of wider ones (limbs.cuh).
//
// A CTA is persistent. A cluster is one of two things:
//   kMulticast  two tiles, one below the other. Each CTA loads half of B, for both.
//   kSplitK     one tile, whose K is split. The first CTA adds up the others' accumulators.
//
// Roles
//   producer      warp 0                    one thread, which issues every TMA load
//   scale loader  warp 1                    copies a tile's scales and bias to shared memory
//   consumers     warpgroups 1 and maybe 2  64 rows each
//
// Pipeline   full: arrivals; who waits        empty: arrivals; who waits
//   operand  the producer and TMA; consumers  each consumer warp of the cluster; the producer
//   scale    the scale loader; consumers      each consumer warp; the scale loader
//
// Every CTA ends a tile at the same moment, and L2 takes microseconds to absorb their results.
// So with kDefersStore a warp keeps its rounded results in registers, and hands them to TMA 64
// columns at a time during the next tile.
//
// TMA is slow to fill rows outside a tensor. So a box has no more rows than its operand, and a tile
// at an edge moves back inside, writing some results a second time, unless it adds to memory.
//
// Shared memory is the struct Shared; gemm/kernels/integer_sm90.py chooses sizes that fit.
#pragma once

#include "gemm/integer_accumulator.cuh"
#include "gemm/integer_epilogue.cuh"
#include "sm90/cluster.cuh"
#include "sm90/integer_source.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tile.cuh"
#include "sm90/wgmma_integer.cuh"

namespace ext::sm90 {

template <class Config>
struct IntegerGemm {
  using Problem = IntegerProblem<Config>;
  using Corner = typename Problem::Corner;

  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kWarps = kRows / 16;
  static constexpr int kStages = Config::kStages;
  static constexpr int kSplitK = Config::kSplitK, kMulticastCtas = Config::kMulticast ? 2 : 1;
  static constexpr int kCluster = kSplitK * kMulticastCtas;
  static constexpr int kAtoms = Config::kDefersStore ? kColumns / 64 : 0;
  static constexpr int kStagingBuffers = Config::kStagingBuffers;
  // Steps whose MMAs are left running. ptxas would serialise those of several limb types.
  static constexpr int kLag =
      sizeof(typename Config::ElementA) + sizeof(typename Config::ElementB) == 2;
  static_assert(kSplitK == 1 || kMulticastCtas == 1,
                "a cluster shares either an operand or a tile");
  static_assert(kSplitK == 1 || sizeof(typename Config::Out) < 8,
                "64-bit results are added in memory");

  // Tiles count in 16-bit units.
  using TileA = Tile<kRows, Config::kTileK / 2>;
  using TileB = Tile<kColumns, Config::kTileK / 2>;
  using Accumulator = IntegerAccumulator<Config, 1, kColumns>;

  struct Params {
    IntegerSource<Problem::kDims> a, b;
    Buffers<TensorMap, Config::kDefersStore> out;
    Problem problem;
  };

  struct Shared {
    TileA a[kStages];
    TileB b[kStages];
    Buffers<Tile<16, 64>, kWarps * kStagingBuffers> staging_buffers;
    Buffers<uint4, (kSplitK > 1) * kRows * kColumns / 4> split;
    Buffers<StagedScales<Config>, Config::kScaled> scales;
    Pipeline<kStages> operand_pipeline;
    Pipeline<1> scale_pipeline;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (warp == 0 && elect_one()) {
      shared.operand_pipeline.init(kWarps * kMulticastCtas);
      shared.scale_pipeline.init(kWarps);
      fence_barrier_init();
    }
    Config::kMulticast ? sync_cluster() : __syncthreads();
    if (warp < 4) {
      if constexpr (kWarps == 8) setmaxnreg_dec<40>();
      if (warp == 0) load(params, shared);
      if (warp == 1) stage_scales<IntegerGemm, Config>(params.problem, shared);
    } else {
      if constexpr (kWarps == 8) setmaxnreg_inc<232>();
      Consumer{params, shared, warp - 4}.run();
    }
  }

  static EXT_DEVICE u32 rank() { return blockIdx.x % kCluster; }

  template <class Visit>
  static EXT_DEVICE void for_each_tile(const Problem& problem, Visit visit) {
    for (u32 tile = blockIdx.x / kCluster; tile < problem.tiles; tile += gridDim.x / kCluster) {
      Corner corner = problem.template locate<kRows * kMulticastCtas>(tile);
      corner.row += rank() % kMulticastCtas * kRows;
      if (!Accumulator::kIsWide) {
        corner.row = max(min(corner.row, problem.rows - kRows), 0);
        corner.column = max(min(corner.column, problem.columns - kColumns), 0);
      }
      visit(corner);
      if (kSplitK > 1) break;  // those launches have a cluster for each tile
    }
  }

  static EXT_DEVICE Steps steps_of_split(const Problem& problem) {
    const int split = rank() % kSplitK;
    return {problem.steps() * split / kSplitK, problem.steps() * (split + 1) / kSplitK};
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    const LimbCounts limbs = params.problem.limbs();
    if (!elect_one()) return;
    const CachePolicy a_policy(params.a.leaves_l2_first), b_policy(params.b.leaves_l2_first);
    const int b_share = rank() % kMulticastCtas * (kColumns / kMulticastCtas);
    u32 n = 0;
    bool is_backwards = false;  // so that a tile starts with what L2 has from the one before
    for_each_tile(params.problem, [&](const Corner& tile) {
      const int a_batch = params.a.batch_steps.offset(tile.batch);
      const int b_batch = params.b.batch_steps.offset(tile.batch);
      for_each_pass<Config>(limbs, steps_of_split(params.problem), [&](const Pass& pass) {
#pragma unroll 1
        for (int step = pass.steps.first; step < pass.steps.end; ++step, ++n) {
          const u32 stage = shared.operand_pipeline.stage(n);
          Barrier& full = shared.operand_pipeline.full(n);
          shared.operand_pipeline.wait_empty(n);
          full.arrive_expecting((params.a.box_rows + kMulticastCtas * params.b.box_rows) *
                                Config::kTileK);
#pragma unroll
          for (int atom = 0; atom < TileA::kAtoms; ++atom) {
            const int k = (is_backwards ? pass.steps.end - 1 - (step - pass.steps.first) : step) *
                              Config::kTileK +
                          128 * atom;
            const u32 a = shared.a[stage].address(atom, 0);
            const u32 b = shared.b[stage].address(atom, b_share);
            tma_load(a, params.a.map, full, k, tile.row, pass.a_limb, a_batch, a_policy);
            if constexpr (Config::kMulticast) {
              tma_load_multicast(b, params.b.map, full, k, tile.column + b_share, pass.b_limb,
                                 b_batch, b_policy);
            } else {
              tma_load(b, params.b.map, full, k, tile.column, pass.b_limb, b_batch, b_policy);
            }
          }
        }
      });
      is_backwards = !is_backwards;
    });
    // The other CTA's last arrivals must land before this one exits.
    for (int i = 0; i < kStages * Config::kMulticast; ++i)
      shared.operand_pipeline.wait_empty(n + i);
  }

  struct Consumer {
    const Params& params;
    Shared& shared;
    const int warp;
    u32 n = 0, tiles = 0;
    Buffers<Operand<64>, kAtoms> held;
    Corner held_at;

    EXT_DEVICE void run() {
      const Problem& problem = params.problem;
      const LimbCounts limbs = problem.limbs();
      for_each_tile(problem, [&](const Corner& tile) {
        const Corner corner = tile.moved(16 * warp, 0);
        Accumulator acc(problem, corner);
        acc.compute(limbs, steps_of_split(problem), [&](auto a, auto b, const Pass& pass) {
          multiply<decltype(a), decltype(b)>(acc, pass.steps.end - pass.steps.first);
        });
        if constexpr (kSplitK > 1) reduce_splits(acc.fragments[0].values);
        if (rank() % kSplitK == 0) finish(acc, corner);
      });
      if constexpr (Config::kDefersStore) {
#pragma unroll
        for (int atom = 0; atom < kAtoms; ++atom) send(atom);
        if (threadIdx.x % 32 == 0) bulk_wait_for_reads();
      }
      if (kCluster > 1) sync_cluster();  // the others may still reach into this CTA
    }

    template <class ElementA, class ElementB>
    EXT_DEVICE void multiply(Accumulator& acc, int steps) {
      auto& values = acc.fragments[0].values;
      const u32 first = n;
      __builtin_assume(steps > 0);
      fence_operand(values);
#pragma unroll
      for (int stretch = 0; stretch <= kAtoms; ++stretch) {
#pragma unroll 1
        for (const u32 end = first + steps * (stretch + 1) / (kAtoms + 1); n != end; ++n) {
          const u32 stage = shared.operand_pipeline.stage(n);
          const u32 a = TileA::descriptor(shared.a, stage) + warp / 4 * TileA::offset(64, 0);
          const u32 b = TileB::descriptor(shared.b, stage);
          shared.operand_pipeline.wait_full(n);
          wgmma_fence();
#pragma unroll
          for (int k = 0; k < Config::kTileK / 2; k += 16) {
            IntegerWgmma<kColumns>::template issue<ElementA, ElementB>(
                values, a + TileA::offset(0, k), b + TileB::offset(0, k));
          }
          wgmma_commit();
          wgmma_wait<kLag>();
          release(n - kLag, !kLag || n != first);
        }
        if constexpr (Config::kDefersStore) {
          if (stretch < kAtoms && tiles) send(stretch);
        }
      }
      wgmma_wait<0>();
      fence_operand(values);
      release(n - 1, kLag);
    }

    EXT_DEVICE void release(u32 step, bool condition) {
      Barrier& empty = shared.operand_pipeline.empty(step);
      Config::kMulticast ? arrive_in_both_ctas(empty, condition) : empty.arrive_as_warp(condition);
    }

    EXT_DEVICE void reduce_splits(u32 (&values)[kColumns / 2]) {
      uint4* mine = shared.split.items + threadIdx.x - 128;
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 4) {
        mine[8 * kWarps * i] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
      }
      sync_cluster</*PublishesStores=*/true>();
      if (rank()) return;
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 4) {
#pragma unroll
        for (int split = 1; split < kSplitK; ++split) {
          const uint4 theirs = load_from_cta(split, mine[8 * kWarps * i]);
          values[i] += theirs.x, values[i + 1] += theirs.y;
          values[i + 2] += theirs.z, values[i + 3] += theirs.w;
        }
      }
    }

    EXT_DEVICE void finish(Accumulator& acc, const Corner& corner) {
      if constexpr (Config::kScaled) {
        shared.scale_pipeline.wait_full(tiles);
        shared.scales[0].apply(acc.fragments[0], 16 * warp, 0);
        shared.scale_pipeline.empty(tiles).arrive_as_warp();
      }
      if constexpr (Config::kDefersStore) {
#pragma unroll
        for (int i = 0; i < kColumns / 4; ++i) {
          held[i / 16].at(i % 2, i % 16 / 2) = acc.halves(i % 2, i / 2);
        }
        held_at = corner;
      } else if constexpr (!Accumulator::kIsWide) {
        acc.store();
      }
      ++tiles;
    }

    EXT_DEVICE void send(int atom) {
      static_assert(kAtoms % kStagingBuffers == 0, "the outboxes are used in turn");
      Tile<16, 64>& staging =
          shared.staging_buffers[warp * kStagingBuffers + atom % kStagingBuffers];
      if (stage_for_tma<kStagingBuffers>(staging, held[atom])) {
        tma_store(params.out.items[0], staging.address(0, 0), held_at.column + 64 * atom,
                  held_at.row, held_at.batch.flat);
        bulk_commit();
      }
    }
  };
};

}  // namespace ext::sm90
