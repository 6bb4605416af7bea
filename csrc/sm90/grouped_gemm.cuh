// Grouped GEMMs of plain operands on Hopper (grouped_epilogue.cuh), in tiles of 128 x 256. Where
// those would be too few they are 64 x 128, or in FP8 128 x 128.
//
// In a K-grouped GEMM, TMA itself cuts a 16-bit operand off at a group's end. Its map starts `rows`
// rows before the tensor, and has a further dimension that also steps by rows. Coordinate `end` in
// that one makes row `end` of the tensor the first beyond the map, and so the first to be read as
// zero. With 100 rows and an end of 40, the map's rows 0 to 99 are then the tensor's -60 to 39.
// Row-wise FP8 operands have each group's part of K padded with zeros instead.
//
// M-grouped FP8 operands may have Config::BlockScales (block_scales.cuh), in place of row-wise ones.
//
// A cluster is one of two things:
//   kMulticast    a pair of tiles. If they are stacked, each CTA loads half of B, for both
//   kSummingCtas  one tile, whose K is split (cluster_sum.cuh)
//
// Roles
//   consumers     one or two warpgroups  64 rows each
//   producer      the warp after them    finds the tiles, and issues every TMA load
//   gather warps  three more warps       with kGathers, load A (gather_tokens.cuh)
//
// Barrier        arrivals                                 who waits
//   tile full    the producer                             consumers and gather warps
//   tile empty   each of those warps                      the producer
//   landed       each thread that copies A                the third gather warp
//   stage full   the producer, TMA, and that warp         consumers
//   stage empty  each consumer warp, of both in a pair    the producer and gather warps
#pragma once

#include "gemm/split_k.cuh"
#include "sm90/block_scales.cuh"
#include "sm90/cluster_sum.cuh"
#include "sm90/gather_tokens.cuh"
#include "sm90/grouped_epilogues.cuh"
#include "sm90/grouped_operand.cuh"

namespace ext::sm90 {

template <class Config, template <class> class EpilogueFor>
struct GroupedGemm {
  using Problem = GroupedProblem<Config>;
  using Scales = typename Config::BlockScales;
  using Epilogue = EpilogueFor<Config>;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kStages = Config::kStages, kWarps = kRows / 16;
  static constexpr bool kKGrouped = Config::kKGrouped, kFp8 = sizeof(typename Config::Element) == 1;
  static constexpr bool kIsCut = kKGrouped && !kFp8;
  static constexpr bool kMulticast = Config::kMulticast, kGathers = Config::kGathers;
  static constexpr int kStepK = kFp8 ? 128 : 64;
  static_assert(!kGathers || (kRows == 128 && !Config::kSplitK));

  using Split = SplitK<Config::kSplitK, kStepK, (Config::kSummingCtas > 1)>;
  using Sum = ClusterSum<Config::kSummingCtas, kWarps, kColumns / 2>;
  using OperandA = GroupedOperand<kRows, Config::kBoxOfA, kIsCut>;
  using OperandB =
      GroupedOperand<kColumns, Config::kBoxOfB, Config::kBIsTransposed, Config::kSplitGate>;

  struct Params {
    TensorMap a, b;
    Problem problem;
    typename Scales::Params scales;
    GatheredTokens gathered;
    int b_leaves_l2_first;
    typename Epilogue::Params epilogue;
  };

  struct Shared {
    typename OperandA::Stage a[kStages];
    typename OperandB::Stage b[kStages];
    typename Epilogue::Shared epilogue;
    TilePipeline tile_pipeline;
    Pipeline<kStages> stage_pipeline;
    Barrier landed[kStages];
    ClaimChannel claims;
    typename Scales::Stage scales[kStages];
    Sum sum;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (warp == kWarps && elect_one()) {
      shared.tile_pipeline.init(kWarps + kGathers * kGatherWarps);
      shared.stage_pipeline.init(kWarps * (1 + kMulticast), 1 + kGathers);
      for (int i = 0; i < kStages * kGathers; ++i) shared.landed[i].init(32 * kCopyWarps);
      if (kMulticast) shared.claims.pipeline.init(1);
      shared.sum.init();
      fence_barrier_init();
    }
    kMulticast || Config::kSummingCtas > 1 ? sync_cluster() : __syncthreads();
    if (!start_roles(params.problem.schedule, /*is_producer=*/warp == kWarps)) return;
    if (warp >= kWarps) {
      if constexpr (kWarps == 8) setmaxnreg_dec<kGathers ? 56 : 40>();
      if (warp == kWarps) load(params, shared);
      if constexpr (kGathers) {
        if (warp > kWarps) GatherWarp<GroupedGemm>{params, shared, warp - kWarps - 1}.run();
      }
    } else {
      if constexpr (kWarps == 8) setmaxnreg_inc<kGathers ? 224 : 232>();
      Consumer{params, shared, warp, {params.problem, params.epilogue, shared.epilogue}}.run();
    }
  }

  static EXT_DEVICE int steps_of(const Problem& problem, const GroupedTile& tile) {
    if (Config::kSplitK && !problem.is_tail(tile)) return ceil_div(Split::k_size(problem), kStepK);
    return ceil_div(problem.k_size_of(tile), kStepK);
  }

  static EXT_DEVICE auto scheduler(const GroupedSchedule& schedule, Shared& shared) {
    if constexpr (kMulticast) {
      return PairScheduler<kRows, 64, kColumns>(schedule, shared.claims);
    } else {
      return GroupedTileScheduler<kRows, 64, kColumns, Split::kSharingCtas>(schedule);
    }
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    const u32 end = produce_tiles</*LoadsDirectly=*/Scales::kActive>(
        scheduler(params.problem.schedule, shared), shared.tile_pipeline, shared.stage_pipeline,
        [&](const GroupedTile& tile) { return steps_of(params.problem, tile); },
        [&](const GroupedTile& tile, int step, u32 n) {
          load_stage(params, shared, tile, Split::first_step(params.problem) + step, n);
        });
    // The other CTA's last arrivals must land before this one exits.
    for (int i = 0; i < kStages * kMulticast; ++i) shared.stage_pipeline.wait_empty(end + i);
  }

  static EXT_DEVICE void load_stage(const Params& params, Shared& shared, const GroupedTile& tile,
                                    int step, u32 n) {
    const Problem& problem = params.problem;
    int k = 64 * step;
    if (kKGrouped)
      k += kFp8 ? tile.group.padded_start() / 2 : problem.schedule.groups.rows - tile.group.size();
    const int cut = kIsCut ? tile.group.end : 0;
    const u32 stage = shared.stage_pipeline.stage(n);
    Barrier& full = shared.stage_pipeline.full(n);
    u32 bytes = OperandB::load(shared.b[stage], params.b, full,
                               {tile.column, k, kKGrouped ? cut : tile.group.index},
                               problem.columns - tile.column, CachePolicy(params.b_leaves_l2_first),
                               kMulticast && tile.is_stacked);
    if constexpr (!kGathers) {
      bytes += OperandA::load(shared.a[stage], params.a, full, {tile.row, k, cut}, tile.rows,
                              CachePolicy(false));
    }
    if constexpr (Scales::kActive)
      bytes += shared.scales[stage].template load<kColumns / 128>(params.scales, tile,
                                                                  problem.columns, step, full);
    full.arrive_expecting(bytes);
  }

  struct Consumer {
    const Params& params;
    Shared& shared;
    const int warp;
    Epilogue epilogue;
    u32 n = 0;

    EXT_DEVICE void run() {
      const Problem& problem = params.problem;
      for (u32 tiles = 0;; ++tiles) {
        const GroupedTile& tile = shared.tile_pipeline.await(tiles);
        const int rows = __shfl_sync(kAllLanes, tile.rows, 0);
        if (!rows) break;
        const u32 end = n + __shfl_sync(kAllLanes, steps_of(problem, tile), 0);
        const int width = __shfl_sync(kAllLanes, problem.columns - tile.column, 0);
        if (warp / 4 * 64 < rows && (!kMulticast || width > 0)) {
          Fragment<kColumns> acc = {};
          if constexpr (kFp8) {
            if (n != end)
              width > 128 ? multiply_fp8<kColumns / 128>(acc, tile, end)
                          : multiply_fp8<1>(acc, tile, end);
          } else {
            multiply(acc, end, width);
          }
          if constexpr (Config::kSummingCtas > 1) shared.sum.add_to_first(acc.values, warp);
          if (Sum::is_first()) epilogue.take(Split::stored(tile, problem.schedule), 16 * warp, acc);
        } else {
#pragma unroll 1
          for (; n != end; ++n) shared.stage_pipeline.wait_full(n), release();
        }
        shared.tile_pipeline.empty(tiles).arrive_as_warp();
      }
      epilogue.drain();
    }

    EXT_DEVICE void release() {
      Barrier& empty = shared.stage_pipeline.empty(n);
      kMulticast ? arrive_in_both_ctas(empty, true) : empty.arrive_as_warp();
    }

    EXT_DEVICE u32 a_descriptor(u32 stage) const {
      return OperandA::Stage::descriptor(shared.a, stage) + warp / 4 * OperandA::offset(64, 0);
    }

    // The last columns take the narrowest MMA that covers them.
    template <int N = 64>
    EXT_DEVICE void multiply(Fragment<kColumns>& acc, u32 end, int width) {
      if constexpr (N < kColumns) {
        if (width > N) return multiply<2 * N>(acc, end, width);
      }
      auto& sums = reinterpret_cast<float (&)[N / 2]>(acc.values);
#pragma unroll 1
      for (; n != end; ++n) {
        const u32 stage = shared.stage_pipeline.stage(n);
        const u32 a = a_descriptor(stage), b = OperandB::Stage::descriptor(shared.b, stage);
        shared.stage_pipeline.wait_full(n);
        fence_operand(sums);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 64; k += 16) {
          Wgmma<N>::template issue<typename Config::Element, Config::kBIsTransposed, kKGrouped>(
              sums, a + OperandA::offset(0, k), b + OperandB::offset(0, k), true);
        }
        wgmma_commit();
        // An epilogue's part may outlast a step, so the warpgroups take turns at theirs.
        if (N == kColumns && (n + warp / 4) % 2) epilogue.advance();
        wgmma_wait<0>();
        fence_operand(sums);
        release();
      }
    }

    // FP8 accumulators keep only 13 bits, so each stage's are added up in fp32. That leaves
    // registers for half of the columns at a time.
    template <int Sides>
    EXT_DEVICE void multiply_fp8(Fragment<kColumns>& acc, const GroupedTile& tile, u32 end) {
      const Scales scales(params.scales, tile, params.problem.columns, warp);
      float partial[64];
      shared.stage_pipeline.wait_full(n);
      u32 a = a_descriptor(shared.stage_pipeline.stage(n));
      u32 b = OperandB::Stage::descriptor(shared.b, shared.stage_pipeline.stage(n));
      auto promotion = scales.promotion(shared.scales[shared.stage_pipeline.stage(n)]);
#pragma unroll 1
      for (; n != end; ++n) {
        const u32 stage = shared.stage_pipeline.stage(n);
#pragma unroll
        for (int side = 0; side < Sides; ++side) {
          wgmma_fence();
#pragma unroll
          for (int k = 0; k < 64; k += 16) {
            Wgmma<128>::issue<e4m3, false>(partial, a + OperandA::offset(0, k),
                                           b + OperandB::offset(128 * side, k), k > 0);
          }
          wgmma_commit();
          if (side == Sides - 1) {
            const int stages_on = stage == kStages - 1 ? 1 - kStages : 1;
            a += stages_on * int(sizeof(shared.a[0]) / 16);
            b += stages_on * int(sizeof(shared.b[0]) / 16);
            if (n + 1 != end) shared.stage_pipeline.wait_full(n + 1);
          }
          wgmma_wait<0>();
          fence_operand(partial);
          const auto own = promotion;
          if (side == Sides - 1) {
            // Scales that are read any later end up between the MMAs, and hold those up.
            promotion =
                scales.promotion(shared.scales[shared.stage_pipeline.stage(n + (n + 1 != end))]);
            release();
          }
          own.add(acc.values + 64 * side, partial, side);
          fence_operand(acc.values);
        }
      }
      scales.finish(params.scales, GroupedTile(tile), params.problem.columns, acc);
    }
  };
};

}  // namespace ext::sm90
