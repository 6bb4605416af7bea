// Integer GEMMs on sm_100: 8-bit operands, or the limbs of wider ones (limbs.cuh).
//
// A CTA is persistent. Each diagonal of a tile is summed in TMEM, in one of two
// places in turn, and the epilogue warps join the diagonals in registers.
//
// Roles
//   epilogue      one or two warpgroups  32 rows a warp. Two share the columns
//   producer      the warp after them    one thread, which issues every TMA load
//   MMA warp      the next               one thread, which issues every MMA
//   scale loader  the next               copies a tile's scales and bias to shared memory
//
// Pipeline   full: arrivals; who waits           empty: arrivals; who waits
//   operand  the producer and TMA; the MMA warp  its MMAs, when finished; the producer
//   acc      a diagonal's MMAs; the epilogue     each epilogue warp; the MMA warp
//   scale    the scale loader; the epilogue      each epilogue warp; the scale loader
#pragma once

#include "gemm/integer_accumulator.cuh"
#include "gemm/integer_epilogue.cuh"
#include "sm100/tmem.cuh"
#include "sm90/integer_source.cuh"

namespace ext::sm100 {

template <class Config>
struct IntegerGemm {
  using Problem = IntegerProblem<Config>;
  using Corner = typename Problem::Corner;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kStages = Config::kStages, kEpilogueWarps = Config::kEpilogueWarps;
  static constexpr int kOwnColumns = kColumns * 4 / kEpilogueWarps;
  static_assert(kRows == 128 && Config::kTileK == 128,
                "a tile has every lane, and a step one swizzle atom");
  using Accumulator = IntegerAccumulator<Config, 2, kOwnColumns>;

  struct Params {
    IntegerSource<Problem::kDims> a, b;
    Problem problem;
  };

  struct Shared {
    Tile<kRows, 64> a[kStages];
    Tile<kColumns, 64> b[kStages];
    Buffers<StagedScales<Config>, Config::kScaled> scales;
    Pipeline<kStages> operand_pipeline;
    Pipeline<2> acc_pipeline;
    Pipeline<1> scale_pipeline;
    Tmem<2 * kColumns, kEpilogueWarps> tmem;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (warp == kEpilogueWarps && elect_one()) {
      shared.operand_pipeline.init(1), shared.acc_pipeline.init(kEpilogueWarps),
          shared.scale_pipeline.init(kEpilogueWarps);
      fence_barrier_init();
    }
    shared.tmem.allocate();
    __syncthreads();
    if (warp < kEpilogueWarps) {
      if constexpr (kEpilogueWarps == 8) setmaxnreg_inc<224>();
      store(params.problem, shared, warp);
    } else {
      if constexpr (kEpilogueWarps == 8) setmaxnreg_dec<56>();
      if (warp == kEpilogueWarps) load(params, shared);
      if (warp == kEpilogueWarps + 1) issue(params.problem, shared);
      if (warp == kEpilogueWarps + 2) stage_scales<IntegerGemm, Config>(params.problem, shared);
    }
  }

  template <class Visit>
  static EXT_DEVICE void for_each_tile(const Problem& problem, Visit visit) {
    for (u32 tile = blockIdx.x; tile < problem.tiles; tile += gridDim.x) {
      visit(problem.template locate<kRows>(tile));
    }
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    const LimbCounts limbs = params.problem.limbs();
    if (!elect_one()) return;
    const CachePolicy a_policy(params.a.leaves_l2_first), b_policy(params.b.leaves_l2_first);
    u32 n = 0;
    for_each_tile(params.problem, [&](const Corner& tile) {
      const int a_batch = params.a.batch_steps.offset(tile.batch);
      const int b_batch = params.b.batch_steps.offset(tile.batch);
      for_each_pass<Config>(limbs, {0, params.problem.steps()}, [&](const Pass& pass) {
#pragma unroll 1
        for (int step = pass.steps.first; step < pass.steps.end; ++step, ++n) {
          const u32 stage = shared.operand_pipeline.stage(n);
          Barrier& full = shared.operand_pipeline.full(n);
          shared.operand_pipeline.wait_empty(n);
          full.arrive_expecting((params.a.box_rows + params.b.box_rows) * 128);
          tma_load(shared.a[stage].address(0, 0), params.a.map, full, 128 * step, tile.row,
                   pass.a_limb, a_batch, a_policy);
          tma_load(shared.b[stage].address(0, 0), params.b.map, full, 128 * step, tile.column,
                   pass.b_limb, b_batch, b_policy);
        }
      });
    });
  }

  static EXT_DEVICE void issue(const Problem& problem, Shared& shared) {
    const LimbCounts limbs = problem.limbs();
    if (!elect_one()) return;
    const u32 tmem = shared.tmem.first();
    u32 n = 0, diagonals = 0;
    for_each_tile(problem, [&](const Corner&) {
      for_each_pass<Config>(limbs, {0, problem.steps()}, [&](const Pass& pass) {
        u32 descriptor;
        with_limb_types<Config>(limbs, pass, [&](auto a, auto b) {
          descriptor = integer_mma_descriptor<decltype(a), decltype(b)>(kColumns);
        });
        if (pass.starts_diagonal) shared.acc_pipeline.wait_empty(diagonals);
#pragma unroll 1
        for (int step = pass.steps.first; step < pass.steps.end; ++step, ++n) {
          const u32 stage = shared.operand_pipeline.stage(n);
          const u64 a = with_contiguous_k(shared.a[stage].address(0, 0));
          const u64 b = with_contiguous_k(shared.b[stage].address(0, 0));
          const bool follows = !pass.starts_diagonal || step > pass.steps.first;
          shared.operand_pipeline.wait_full(n);
          fence_after_barrier();
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            mma_ss<kI8>(tmem + diagonals % 2 * kColumns, a + 2 * i, b + 2 * i, descriptor,
                        follows || i);
          }
          tcgen05_commit(shared.operand_pipeline.empty(n));
        }
        if (pass.ends_diagonal) tcgen05_commit(shared.acc_pipeline.full(diagonals++));
      });
    });
    await_last_commit(shared.acc_pipeline, diagonals);
  }

  static EXT_DEVICE void store(const Problem& problem, Shared& shared, int warp) {
    const LimbCounts limbs = problem.limbs();
    const int down = warp % 4 * 32, across = warp / 4 * kOwnColumns;
    const u32 tmem = shared.tmem.own_lanes() + across;
    u32 tiles = 0, diagonals = 0;
    for_each_tile(problem, [&](const Corner& tile) {
      Accumulator acc(problem, tile.moved(down, across));
      acc.join_passes(limbs, {0, problem.steps()}, [&](const Pass& pass) {
        if (!pass.ends_diagonal) return;
        shared.acc_pipeline.wait_full(diagonals);
        fence_after_barrier();
        add_diagonal(acc, tmem + diagonals % 2 * kColumns);
        hand_over(shared.acc_pipeline.empty(diagonals++));
      });
      if constexpr (Config::kScaled) {
        shared.scale_pipeline.wait_full(tiles);
        shared.scales[0].apply(acc.fragments[0], down, across);
        shared.scales[0].apply(acc.fragments[1], down + 16, across);
        shared.scale_pipeline.empty(tiles++).arrive_as_warp();
      }
      if constexpr (!Accumulator::kIsWide) acc.store();
    });
    shared.tmem.free();
  }

  static EXT_DEVICE void add_diagonal(Accumulator& acc, u32 address) {
    constexpr bool kHasLimbs =
        sizeof(typename Config::ElementA) + sizeof(typename Config::ElementB) > 2;
    if (!kHasLimbs && !Config::kInitial)
      return sm100::load(acc.fragments, address);  // they are zero
    constexpr int kChunkColumns = kOwnColumns < 32 ? kOwnColumns : 32;
#pragma unroll
    for (int first = 0; first < kOwnColumns; first += kChunkColumns) {
      Fragment<kChunkColumns, u32> vector[2];
      sm100::load(vector, address + first);
#pragma unroll
      for (int i = 0; i < kChunkColumns; ++i)
        acc.fragments[i % 2].values[(first + i) / 2] += vector[i % 2].values[i / 2];
    }
  }
};

}  // namespace ext::sm100
