// The ragged product with MX weights on Hopper.
//
// A tile is kRows of one expert's weights, by up to kTokens of its tokens. Consumers convert the
// weights in registers (mx_weights.cuh). The tokens are the MMA's N, and each multiple of kGranule
// has its own code, so that a short group costs no more than it must. There are three loops:
//   few      bf16 on mma.sync, where memory is the limit
//   widened  bf16 on wgmma
//   folded   e4m3 on wgmma. Its sums keep only 13 bits, so each stage's are added up in fp32
//
// Roles
//   consumers  kGroups warpgroups   16 x kFragments rows of weights a warp
//   loader     the warp after them  finds the tiles, and issues every load
//   orderers   three more warps     with kReorders, put the tokens in the weights' order of K
//
// Barrier      arrivals                            who waits
//   tile full    the loader                          consumers and orderers
//   tile empty   each of those warps                 the loader
//   stage full   the loader and TMA                  the orderers, or else the consumers
//   ordered      each orderer, after a proxy fence   the consumers
//   stage empty  each consumer warp                  the loader
//
// Shared memory is the struct Shared; mx/tiles.py chooses sizes that fit.
#pragma once

#include "common/mx_results.cuh"
#include "sm80/mx_chunk.cuh"
#include "sm90/mx_folded_weights.cuh"
#include "sm90/ragged_feed.cuh"

namespace ext::sm90 {

template <class Config>
struct MxProduct {
  using Format = typename Config::Format;
  using Problem = mx::ProductProblem<Config>;

  static constexpr int kWarps = 4 * Config::kGroups, kFragments = Config::kFragments;
  static constexpr int kRows = 16 * kFragments * kWarps, kBoxRows = kRows < 128 ? kRows : 128;
  static constexpr int kTokens = Config::kTokens, kGranule = Config::kGranule;
  static constexpr int kStages = Config::kStages, kChunks = Config::kChunks;
  static constexpr int kTerms = Config::kTerms;  // the tokens are a sum of so many matrices
  static constexpr int kPanelDepth = Config::kFast ? 128 : 64,
                       kPanels = 128 * kChunks / kPanelDepth;
  static constexpr int kLag = Config::kLag, kOrderers = Config::kReorders ? 3 : 0;

  using Weights = mx::WeightTile<Format, kRows, kChunks>;
  using Scales = mx::ScaleTiles<kRows, kChunks>;
  using Panel = Tile<kTokens, 64>;

  // Every map counts bytes. The tokens have one with boxes of a granule, and one with boxes of
  // four.
  struct Params {
    TensorMap weights, few_tokens, more_tokens;
    Problem problem;
  };

  struct Shared {
    Weights weights[kStages];
    Panel tokens[kStages * kPanels * kTerms];
    Scales scales[kStages];
    TileRing tile_ring;
    Ring<kStages> stage_ring;
    Barrier ordered[kStages];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (params.problem.order.is_empty()) return;
    if (warp == kWarps && elect_one()) {
      prefetch_tensor_map(params.weights);
      prefetch_tensor_map(params.few_tokens);
      shared.tile_ring.init(kWarps + kOrderers), shared.stage_ring.init(kWarps);
      for (int i = 0; i < kStages * Config::kReorders; ++i) shared.ordered[i].init(kOrderers);
      fence_barrier_init();
    }
    __syncthreads();
    if (warp >= kWarps) {
      if constexpr (Config::kConsumerRegisters > 0) shrink_registers<Config::kLoaderRegisters>();
      if (warp == kWarps) load(params, shared);
      if (Config::kReorders && warp > kWarps) reorder(params.problem, shared, warp - kWarps - 1);
    } else {
      if constexpr (Config::kConsumerRegisters > 0) grow_registers<Config::kConsumerRegisters>();
      Consumer{params.problem, shared, 16 * kFragments * warp}.run();
    }
  }

  static EXT_DEVICE int steps_of(const Problem& problem, const RaggedTile& tile) {
    return problem.is_tail(tile) ? 0 : ceil_div(problem.depth, 128 * kChunks);
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    feed</*LoadsDirectly=*/true>(
        RaggedTiles<kTokens, kGranule, kRows>(params.problem.order), shared.tile_ring,
        shared.stage_ring, [&](const RaggedTile& tile) { return steps_of(params.problem, tile); },
        [&](const RaggedTile& tile, int step, u32 n) {
          load_stage(params, shared, tile, step * kChunks, n);
        });
  }

  // Boxes that lie wholly outside are left out: TMA is slow to fill them.
  static EXT_DEVICE void load_stage(const Params& params, Shared& shared, const RaggedTile& tile,
                                    int chunk, u32 n) {
    const Problem& problem = params.problem;
    const u32 stage = shared.stage_ring.stage(n);
    Barrier& full = shared.stage_ring.full(n);
    const int depth_left = problem.depth - 128 * chunk;
    const int panels_left = Config::kReorders ? ceil_div(depth_left, 64)
                                              : ceil_div(depth_left, 128) * kPanels / kChunks;
    const int chunks = min(ceil_div(depth_left, 128), kChunks);
    u32 bytes = 0;
#pragma unroll
    for (int down = 0; down < kRows; down += kBoxRows) {
      const int row = tile.column + down;
      if (down && row >= problem.columns) break;
#pragma unroll
      for (int panel = 0; panel < Weights::kPanels; ++panel) {
        if (panel && panel * kChunks >= chunks * Weights::kPanels) break;
        tma_load(shared_address(shared.weights[stage].bytes[panel]) + down * Weights::kRowBytes,
                 params.weights, full, chunk * Weights::kChunkBytes + 128 * panel, row,
                 tile.group.index, 0);
        bytes += kBoxRows * Weights::kRowBytes;
      }
      bulk_load(shared.scales[stage].bytes[down / 128], problem.scales_of(tile, row, chunk),
                512 * chunks, full);
      bytes += 512 * chunks;
    }
#pragma unroll 1
    for (int down = 0; down < tile.rows;) {
      const bool takes_more = kTokens >= 4 * kGranule && tile.rows - down > 3 * kGranule;
      const int rows = takes_more ? 4 * kGranule : kGranule;
#pragma unroll
      for (int i = 0; i < kPanels * kTerms; ++i) {
        const int panel = i / kTerms;
        if (panel && panel >= panels_left) break;
        tma_load(shared.tokens[stage * kPanels * kTerms + i].address(0, down),
                 takes_more ? params.more_tokens : params.few_tokens, full,
                 128 * (chunk * kPanels / kChunks + panel), tile.row + down, i % kTerms, 0);
        bytes += 128 * rows;
      }
      down += rows;
    }
    full.arrive_expecting(bytes);
  }

  static EXT_DEVICE void reorder(const Problem& problem, Shared& shared, int warp) {
    for (u32 tiles = 0, n = 0;; ++tiles) {
      const RaggedTile& tile = shared.tile_ring.await(tiles);
      const int rows = tile.rows, steps = steps_of(problem, tile);
      if (!rows) return;
      shared.tile_ring.empty(tiles).arrive_as_warp();
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++n) {
        const u32 stage = shared.stage_ring.stage(n);
        shared.stage_ring.wait_full(n);
#pragma unroll 1
        for (int i = warp; i / kTerms * 8 < rows; i += kOrderers) {
          const Panel& first = shared.tokens[stage * kPanels * kTerms + i % kTerms];
          mx::reorder_tokens<Format>(first.address(0, i / kTerms * 8), kTerms * sizeof(Panel),
                                     128 * step + 64 < problem.depth);
        }
        fence_async_proxy();
        shared.ordered[stage].arrive_as_warp();
      }
    }
  }

  struct Consumer {
    const Problem& problem;
    Shared& shared;
    const int warp_row;
    u32 n = 0;

    EXT_DEVICE void run() {
      for (u32 tiles = 0;; ++tiles) {
        const RaggedTile& tile = shared.tile_ring.await(tiles);
        const int rows = __shfl_sync(kAllLanes, tile.rows, 0);
        if (!rows) return;
        const int group_row = warp_row / (64 * kFragments) * (64 * kFragments);
        const bool is_idle = tile.column + group_row >= problem.columns || !steps_of(problem, tile);
        if (__shfl_sync(kAllLanes, is_idle, 0)) {
          pass_over(tile);
        } else {
          with_tokens<kGranule>(tile, rows);
        }
        shared.tile_ring.empty(tiles).arrive_as_warp();
      }
    }

    EXT_DEVICE void await_stage() {
      if constexpr (Config::kReorders) {
        shared.ordered[n % kStages].wait(n / kStages & 1);
      } else {
        shared.stage_ring.wait_full(n);
      }
    }

    EXT_DEVICE void pass_over(const RaggedTile& tile) {
      problem.store_zeros(tile, warp_row);
#pragma unroll 1
      for (const u32 end = n + __shfl_sync(kAllLanes, steps_of(problem, tile), 0); n != end; ++n) {
        await_stage();
        shared.stage_ring.empty(n).arrive_as_warp();
      }
    }

    template <int N>
    EXT_DEVICE void with_tokens(const RaggedTile& tile, int rows) {
      if constexpr (N < kTokens) {
        if (rows > N) return with_tokens<N + kGranule>(tile, rows);
      }
      if constexpr (Config::kFast) {
        multiply_folded<N>(tile);
      } else if constexpr (Config::kFew) {
        multiply_few<N>(tile);
      } else {
        multiply_widened<N>(tile);
      }
    }

    // From a stage's first panel, in a descriptor's units.
    static EXT_DEVICE constexpr u32 offset(int panel, int term, int step) {
      return (panel * kTerms + term) * sizeof(Panel) / 16 + Panel::offset(0, 16 * step);
    }

    template <int N>
    EXT_DEVICE void multiply_few(const RaggedTile& tile) {
      sm80::MxChunk<Format, kRows, kChunks, kFragments> weights(tile.column, warp_row);
      float sums[kFragments][N / 2] = {};
      const u32 offset = weights.token_offset(kTerms * sizeof(Panel), false);
      int blocks_left = problem.depth / 32;
#pragma unroll 1
      do {
        const u32 stage = shared.stage_ring.stage(n);
        shared.stage_ring.wait_full(n);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          if (chunk && blocks_left <= 4 * chunk) break;
          weights.convert(shared.weights[stage], shared.scales[stage], chunk,
                          blocks_left - 4 * chunk);
#pragma unroll
          for (int i = 0; i < N / 8 * kTerms; ++i) {
            const Panel& first = shared.tokens[(stage * kPanels + 2 * chunk) * kTerms + i % kTerms];
            weights.multiply(sums, i / kTerms * 8, shared_address(&first) + offset);
          }
        }
        shared.stage_ring.empty(n++).arrive_as_warp();
      } while ((blocks_left -= 4 * kChunks) > 0);
      problem.store(RaggedTile(tile), warp_row, sums, [&](int j) { return weights.row_factor(j); });
    }

    // A unit is half a chunk of one fragment. With kLag, each is converted while the one before
    // runs.
    template <int N>
    EXT_DEVICE void multiply_widened(const RaggedTile& tile) {
      static_assert(kChunks == 1);
      mx::WidenedWeights<Format, kRows, 1, kFragments> weights(tile.column, warp_row);
      float sums[kFragments][N / 2] = {};
      u32 operands[1 + kLag][4][4];
      pin(sums);
      int blocks_left = problem.depth / 32;
#pragma unroll 1
      do {
        const u32 stage = shared.stage_ring.stage(n);
        const u32 tokens = Panel::descriptor(shared.tokens, stage * kPanels * kTerms);
        await_stage();
        weights.start_chunk(shared.scales[stage], 0, blocks_left);
#pragma unroll
        for (int unit = 0; unit < 2 * kFragments; ++unit) {
          const int f = unit / 2, half = unit % 2;
          auto& operand = operands[unit % (1 + kLag)];
          weights.convert(operand, shared.weights[stage], 0, half, f);
          if (weights.has_large()) weights.enlarge(operand, f);
          pin(operand);
          wgmma_fence();
#pragma unroll
          for (int i = 0; i < 4 * kTerms; ++i) {
            Wgmma<N>::template issue<bf16, false>(sums[f], operand[i % 4],
                                                  tokens + offset(half, i / 4, i % 4), true);
          }
          wgmma_commit();
          if (unit >= kLag && unit + 1 < 2 * kFragments) wgmma_wait<kLag>();
        }
        wgmma_wait<0>();
        shared.stage_ring.empty(n++).arrive_as_warp();
      } while ((blocks_left -= 4) > 0);
      pin(sums);
      problem.store(RaggedTile(tile), warp_row, sums, [&](int j) { return weights.row_factor(j); });
    }

    // A unit is a chunk of one fragment. While one warpgroup converts and adds, another multiplies.
    template <int N>
    EXT_DEVICE void multiply_folded(const RaggedTile& tile) {
      const mx::FoldedWeights<Format, kRows, kChunks, kFragments> weights(
          tile.column, warp_row, problem.weight_factors + problem.padded_row(tile, 0));
      float sums[kFragments][N / 2] = {}, partial[N / 2];
      int depth_left = problem.depth;
#pragma unroll 1
      do {
        const u32 stage = shared.stage_ring.stage(n);
        const u32 tokens = Panel::descriptor(shared.tokens, stage * kPanels);
        await_stage();
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          u32 operands[1 + kLag][4][4];
#pragma unroll
          for (int chunk = 0; chunk < kChunks; ++chunk) {
            if (chunk && depth_left <= 128 * chunk) {
              wgmma_wait<0>();
              break;
            }
            auto& operand = operands[chunk % (1 + kLag)];
            weights.convert(operand, shared.weights[stage], shared.scales[stage], chunk, f);
            pin(operand);
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              Wgmma<N>::template issue<e4m3, false>(partial, operand[i],
                                                    tokens + offset(chunk, 0, i), chunk + i > 0);
            }
            wgmma_commit();
            if (!kLag || chunk + 1 == kChunks) wgmma_wait<0>();
          }
          pin(partial);
#pragma unroll
          for (int i = 0; i < N / 2; ++i) sums[f][i] += partial[i];
        }
        shared.stage_ring.empty(n++).arrive_as_warp();
      } while ((depth_left -= 128 * kChunks) > 0);
      problem.store(RaggedTile(tile), warp_row, sums, [&](int j) { return weights.row_factor(j); });
    }
  };
};

}  // namespace ext::sm90
