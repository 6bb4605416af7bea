// The M-grouped GEMM of MXFP8 tokens with MXFP8 or MXFP4 weights on Blackwell, in tiles of 128
// tokens by 256 columns. The tensor cores apply the scales, which reach them as they are stored:
// a tile of the swizzle goes to shared memory in one copy, and to TMEM in another.
//
// TMA gives each 16 nibbles 16 bytes, but only from rows of whole 128s. So a last half chunk of
// MXFP4 comes through a second map, as the upper half of the row's last 128.
//
// Roles
//   epilogue  warps 0 to 3  32 tokens each
//   producer  warp 4        finds the tiles, and issues every load
//   MMA warp  warp 5        one thread, which issues every MMA
//
// Pipeline  full: arrivals; who waits           empty: arrivals; who waits
//   tile    the producer; the others            each of their warps; the producer
//   stage   the producer and TMA; the MMA warp  its MMAs, when finished; the producer
//   acc     a tile's MMAs; the epilogue         each epilogue warp, past the overlap; the MMA warp
//
// TMEM columns
//   0 to 255    the accumulator of even tiles
//   224 to 479  that of odd tiles. The epilogue reads the overlap first, so the next tile can start
//   480 to 491  a chunk's scales: four columns for the tokens, and eight for the weights
#pragma once

#include "gemm/grouped_epilogue.cuh"
#include "sm100/tmem.cuh"
#include "sm90/grouped_producer.cuh"

namespace ext::sm100 {

template <class Config>
struct MxGemm {
  using Problem = GroupedProblem<Config>;
  using Tokens = typename Config::Tokens;
  using Weights = typename Config::Weights;
  static constexpr int kRows = 128, kColumns = 256, kStages = 4, kEpilogueWarps = 4, kBoxRows = 32;
  static constexpr u32 kOddAcc = 224, kTokenScales = 480, kWeightScales = 484;

  // Rows of tiles of the swizzle.
  struct Scales {
    const u8* data;
    u32 n_tiles, m_tiles;

    EXT_DEVICE const u8* at(u32 down, int chunk) const {
      return data + (i64(down) * n_tiles + chunk) * 512;
    }
  };

  struct Params {
    TensorMap tokens, weights, last_weights;
    Scales token_scales, weight_scales;
    Problem problem;
  };

  struct Shared {
    Tile<kRows, 64> tokens[kStages];
    Tile<kColumns, 64> weights[kStages];
    alignas(128) u8 scales[kStages][3][512];
    TilePipeline tile_pipeline;
    Pipeline<kStages> stage_pipeline;
    Pipeline<1> acc_pipeline;
    Tmem<512, kEpilogueWarps> tmem;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (warp == kEpilogueWarps && elect_one()) {
      prefetch_tensor_map(params.tokens);
      prefetch_tensor_map(params.weights);
      shared.tile_pipeline.init(kEpilogueWarps + 1), shared.stage_pipeline.init(1),
          shared.acc_pipeline.init(kEpilogueWarps);
      fence_barrier_init();
    }
    shared.tmem.allocate();
    __syncthreads();
    if (warp < kEpilogueWarps) store(params, shared, warp);
    if (warp == kEpilogueWarps) load(params, shared);
    if (warp > kEpilogueWarps && elect_one()) issue(params, shared);
  }

  // Groups come in order, and each has a row of tiles for every row of the tokens' scale tiles.
  static EXT_DEVICE u32 scale_row(const Params& params, const GroupedTile& tile) {
    return tile.group.first_unit / params.problem.schedule.column_tiles +
           (tile.row - tile.group.start) / kRows;
  }

  static EXT_DEVICE int chunks_of(const Params& params, const GroupedTile& tile) {
    const bool has_scales = scale_row(params, tile) < params.token_scales.m_tiles;
    return has_scales ? ceil_div(params.problem.k_size_of(tile), 128) : 0;
  }

  static EXT_DEVICE int halves_of(const Problem& problem, const GroupedTile& tile) {
    return problem.columns - tile.column > 128 ? 2 : 1;
  }

  static EXT_DEVICE bool is_shifted(const Problem& problem, int chunk) {
    return Weights::kBits == 4 && problem.k_size - 128 * chunk < 128;
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    produce_tiles</*LoadsDirectly=*/false>(
        GroupedTileScheduler<kRows, kRows, kColumns>(params.problem.schedule), shared.tile_pipeline,
        shared.stage_pipeline, [&](const GroupedTile& tile) { return chunks_of(params, tile); },
        [&](const GroupedTile& tile, int chunk, u32 n) {
          load_stage(params, shared, tile, chunk, n);
        });
  }

  static EXT_DEVICE void load_stage(const Params& params, Shared& shared, const GroupedTile& tile,
                                    int chunk, u32 n) {
    const Problem& problem = params.problem;
    const u32 stage = shared.stage_pipeline.stage(n);
    const int halves = halves_of(problem, tile), boxes = ceil_div(tile.rows, kBoxRows);
    Barrier& full = shared.stage_pipeline.full(n);
    // The barrier counts the weights' bytes as they are packed.
    full.arrive_expecting(halves * (128 * 16 * Weights::kBits + 512) + boxes * kBoxRows * 128 +
                          512);
    const bool shifted = is_shifted(problem, chunk);
    const u32 first_scales = tile.group.index * ceil_div(problem.columns, 128) + tile.column / 128;
    for (int half = 0; half < halves; ++half) {
      tma_load(shared.weights[stage].address(0, 128 * half),
               shifted ? params.last_weights : params.weights, full, shifted ? 0 : 128 * chunk,
               tile.column + 128 * half, tile.group.index, 0);
      bulk_load(shared.scales[stage][1 + half], params.weight_scales.at(first_scales + half, chunk),
                512, full);
    }
    for (int box = 0; box < boxes; ++box) {
      tma_load(shared.tokens[stage].address(0, kBoxRows * box), params.tokens, full, 128 * chunk,
               tile.row + kBoxRows * box, 0, 0);
    }
    bulk_load(shared.scales[stage][0], params.token_scales.at(scale_row(params, tile), chunk), 512,
              full);
  }

  static EXT_DEVICE void issue(const Params& params, Shared& shared) {
    const Problem& problem = params.problem;
    const u32 tmem = shared.tmem.first();
    for (u32 tiles = 0, accs = 0, n = 0;; ++tiles) {
      const GroupedTile tile = shared.tile_pipeline.await(tiles);
      if (!tile.rows) return await_last_commit(shared.acc_pipeline, accs);
      shared.tile_pipeline.empty(tiles).arrive();
      const int chunks = chunks_of(params, tile), halves = halves_of(problem, tile);
      if (!chunks) continue;
      shared.acc_pipeline.wait_empty(accs);
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk, ++n) {
        const u32 stage = shared.stage_pipeline.stage(n);
        const u64 tokens = with_contiguous_k(shared.tokens[stage].address(0, 0));
        const u64 weights = with_contiguous_k(shared.weights[stage].address(0, 0) +
                                              64 * is_shifted(problem, chunk));
        shared.stage_pipeline.wait_full(n);
        fence_after_barrier();
        copy_scales(tmem + kTokenScales, shared.scales[stage][0]);
        for (int half = 0; half < halves; ++half) {
          copy_scales(tmem + kWeightScales + 4 * half, shared.scales[stage][1 + half]);
        }
#pragma unroll
        for (int block = 0; block < 4; ++block) {
          if (32 * block >= problem.k_size - 128 * chunk) break;  // the scales' padding may be NaN
          mma_block_scaled(tmem + accs % 2 * kOddAcc, tokens + 2 * block, weights + 2 * block,
                           scaled_mma_descriptor<Tokens, Weights>(128 * halves, block),
                           tmem + kTokenScales, tmem + kWeightScales, chunk || block);
        }
        tcgen05_commit(shared.stage_pipeline.empty(n));
      }
      tcgen05_commit(shared.acc_pipeline.full(accs++));
    }
  }

  static EXT_DEVICE void store(const Params& params, Shared& shared, int warp) {
    const Problem& problem = params.problem;
    const u32 tmem = shared.tmem.own_lanes();
    for (u32 tiles = 0, accs = 0;; ++tiles) {
      const GroupedTile tile = shared.tile_pipeline.await(tiles);
      if (!tile.rows) break;
      shared.tile_pipeline.empty(tiles).arrive_as_warp();
      const bool has_acc = chunks_of(params, tile), is_odd = accs % 2;
      if (has_acc) shared.acc_pipeline.wait_full(accs);
      fence_after_barrier();
#pragma unroll 1
      for (int vector = 0; vector < kColumns / 64; ++vector) {
        const int across = 64 * (is_odd ? vector : kColumns / 64 - 1 - vector);
        const bool is_needed = 32 * warp < tile.rows && tile.column + across < problem.columns;
        Fragment<64> acc[2];
        if (has_acc && is_needed) {
          sm100::load(acc, tmem + is_odd * kOddAcc + across);
        } else {
          const float value = problem.is_tail(tile) ? 0 : not_a_number();
          for (auto& half : acc) half.for_each([&](float& sum, int, int) { sum = value; });
        }
        fence_before_barrier();
        shared.acc_pipeline.empty(accs).arrive_as_warp(has_acc && vector == 0);
        if (!is_needed) continue;
        problem.store(tile, 32 * warp, across, acc[0]);
        problem.store(tile, 32 * warp + 16, across, acc[1]);
      }
      accs += has_acc;
    }
    shared.tmem.free();
  }
};

}  // namespace ext::sm100
