// Grouped GEMMs of plain operands on Hopper (grouped_epilogue.cuh), in tiles of 128 x 256.
//
// In a K-grouped GEMM, TMA itself cuts a 16-bit operand off at a group's end. Its map starts `rows`
// rows before the tensor, and has a further dimension that also steps by rows. Coordinate `end` in
// that one makes row `end` of the tensor the first beyond the map, and so the first to be read as
// zero. With 100 rows and an end of 40, the map's rows 0 to 99 are then the tensor's -60 to 39.
// Row-wise FP8 operands have each group's part of K padded with zeros instead.
//
// M-grouped FP8 operands may have Config::BlockScales (block_scales.cuh), in place of row-wise ones.
//
// Roles
//   consumers  warpgroups 0 and 1  64 rows each
//   producer   warp 8              finds the tiles, and issues every load
//
// Pipeline  full: arrivals; who waits        empty: arrivals; who waits
//   tile    the producer; consumers          each consumer warp, having stored it; the producer
//   stage   the producer and TMA; consumers  each consumer warp; the producer
#pragma once

#include "gemm/grouped_epilogue.cuh"
#include "gemm/split_k.cuh"
#include "sm90/block_scales.cuh"
#include "sm90/grouped_producer.cuh"

namespace ext::sm90 {

template <class Config>
struct GroupedGemm {
  using Problem = GroupedProblem<Config>;
  using Scales = typename Config::BlockScales;
  static constexpr int kRows = 128, kColumns = 256, kStages = 4, kWarps = 8;
  static constexpr bool kKGrouped = Config::kKGrouped, kFp8 = sizeof(typename Config::Element) == 1;
  static constexpr bool kIsCut = kKGrouped && !kFp8;
  static constexpr int kStepK = kFp8 ? 128 : 64;

  using Split = SplitK<Config::kSplitK, kStepK>;

  // K counts in 16-bit units. A transposed operand lies as swizzle atoms of 64 of K by 64 of the
  // other.
  template <int Size, bool Transposed, bool SplitGate = false>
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
        const u32 target = stage.address(0, 0) + 16 * offset(i, 0);
        if constexpr (SplitGate) {
          tma_load(target, map, done, k, 0, (first + i) / 2, outer);
        } else {
          tma_load(target, map, done, Transposed ? first + i : k, Transposed ? k : first + i, outer,
                   0);
        }
      }
      return bytes;
    }
  };

  using OperandA = Operand<64, kIsCut>;
  using OperandB = Operand<kColumns, Config::kBIsTransposed, Config::kSplitGate>;

  struct Params {
    TensorMap a, b;
    Problem problem;
    typename Scales::Params scales;
  };

  struct Shared {
    typename OperandA::Stage a[2 * kStages];
    typename OperandB::Stage b[kStages];
    TilePipeline tile_pipeline;
    Pipeline<kStages> stage_pipeline;
    typename Scales::Stage scales[kStages];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (params.problem.schedule.is_empty()) return;
    if (warp == kWarps && elect_one()) {
      shared.tile_pipeline.init(kWarps), shared.stage_pipeline.init(kWarps);
      fence_barrier_init();
    }
    __syncthreads();
    if (warp >= kWarps) {
      setmaxnreg_dec<kFp8 ? 40 : 56>();
      if (warp == kWarps) load(params, shared);
    } else {
      setmaxnreg_inc<kFp8 ? 232 : 224>();
      consume(params, shared, warp);
    }
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    produce_tiles</*LoadsDirectly=*/Scales::kActive>(
        GroupedTileScheduler<kRows, 64, kColumns, Split::kSharingCtas>(params.problem.schedule),
        shared.tile_pipeline, shared.stage_pipeline,
        [&](const GroupedTile& tile) { return steps_of(params.problem, tile); },
        [&](const GroupedTile& tile, int step, u32 n) {
          load_stage(params, shared, tile, Split::first_step(params.problem) + step, n);
        });
  }

  static EXT_DEVICE int steps_of(const Problem& problem, const GroupedTile& tile) {
    if (Config::kSplitK && !problem.is_tail(tile)) return ceil_div(Split::k_size(problem), kStepK);
    return ceil_div(problem.k_size_of(tile), kStepK);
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
    u32 bytes =
        OperandB::load(shared.b[stage], params.b, full, tile.column, problem.columns - tile.column,
                       k, kKGrouped ? cut : tile.group.index);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bytes += OperandA::load(shared.a[2 * stage + half], params.a, full, tile.row + 64 * half,
                              tile.rows - 64 * half, k, cut);
    }
    if constexpr (Scales::kActive)
      bytes += shared.scales[stage].load(params.scales, tile, problem.columns, step, full);
    full.arrive_expecting(bytes);
  }

  static EXT_DEVICE void consume(const Params& params, Shared& shared, int warp) {
    const Problem& problem = params.problem;
    for (u32 tiles = 0, n = 0;; ++tiles) {
      const GroupedTile& tile = shared.tile_pipeline.await(tiles);
      const int rows = __shfl_sync(kAllLanes, tile.rows, 0);
      if (!rows) return;
      const u32 end = n + __shfl_sync(kAllLanes, steps_of(problem, tile), 0);
      if (warp / 4 * 64 < rows) {
        Fragment<kColumns> acc = {};
        if constexpr (kFp8) {
          const bool is_wide = __shfl_sync(kAllLanes, problem.columns - tile.column, 0) > 128;
          multiply_fp8(shared, acc, tile, warp, n, end, is_wide);
        } else {
          multiply(shared, acc, warp / 4, n, end);
        }
        if constexpr (Scales::kActive) {
          if (!problem.is_tail(tile))
            Scales::finish(params.scales, GroupedTile(tile), problem.columns, acc);
        }
        problem.store(Split::stored(tile, problem.schedule), 16 * warp, 0, acc);
      } else {
#pragma unroll 1
        for (; n != end; ++n) {
          shared.stage_pipeline.wait_full(n);
          shared.stage_pipeline.empty(n).arrive_as_warp();
        }
      }
      n = end;
      shared.tile_pipeline.empty(tiles).arrive_as_warp();
    }
  }

  static EXT_DEVICE void multiply(Shared& shared, Fragment<kColumns>& acc, int half, u32 first,
                                  u32 end) {
#pragma unroll 1
    for (u32 n = first; n != end; ++n) {
      const u32 stage = shared.stage_pipeline.stage(n);
      const u32 a = OperandA::Stage::descriptor(shared.a, 2 * stage + half);
      const u32 b = OperandB::Stage::descriptor(shared.b, stage);
      shared.stage_pipeline.wait_full(n);
      fence_operand(acc.values);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 64; k += 16) {
        Wgmma<kColumns>::template issue<typename Config::Element, Config::kBIsTransposed,
                                        kKGrouped>(acc.values, a + OperandA::offset(0, k),
                                                   b + OperandB::offset(0, k), true);
      }
      wgmma_commit();
      wgmma_wait<0>();
      fence_operand(acc.values);
      shared.stage_pipeline.empty(n).arrive_as_warp();
    }
  }

  // FP8 accumulators keep only 13 bits, so each stage's are added up in fp32. That leaves registers
  // for half of the columns at a time.
  static EXT_DEVICE void multiply_fp8(Shared& shared, Fragment<kColumns>& acc,
                                      const GroupedTile& tile, int warp, u32 first, u32 end,
                                      bool is_wide) {
    const int half = warp / 4;
    int token = 0;
    if constexpr (Scales::kActive) token = Scales::own_token(tile, warp);
    float partial[64];
#pragma unroll 1
    for (u32 n = first; n != end; ++n) {
      const u32 stage = shared.stage_pipeline.stage(n);
      const u32 a = OperandA::Stage::descriptor(shared.a, 2 * stage + half);
      const u32 b = OperandB::Stage::descriptor(shared.b, stage);
      shared.stage_pipeline.wait_full(n);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (side && !is_wide) break;
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 64; k += 16) {
          Wgmma<128>::issue<e4m3, false>(partial, a + OperandA::offset(0, k),
                                         b + OperandB::offset(128 * side, k), k > 0);
        }
        wgmma_commit();
        if constexpr (Scales::kActive) {
          const typename Scales::Promotion promotion(shared.scales[stage], token, side);
          wgmma_wait<0>();
          fence_operand(partial);
          promotion.add(acc.values + 64 * side, partial);
          shared.stage_pipeline.empty(n).arrive_as_warp(side || !is_wide);
        } else {
          wgmma_wait<0>();
          shared.stage_pipeline.empty(n).arrive_as_warp(side || !is_wide);
          fence_operand(partial);
#pragma unroll
          for (int i = 0; i < 64; ++i) acc.values[64 * side + i] += partial[i];
        }
      }
    }
  }
};

}  // namespace ext::sm90
