// The M-grouped GEMM with MX weights on Hopper.
//
// A tile is kRows of one expert's weights, by up to kTokens of its tokens. Consumers convert the
// weights in registers (mx_weights.cuh). The tokens are the MMA's N, and each multiple of kAlignN
// has its own code, so that a short group costs no more than it must. There are three loops:
//   few       bf16 on mma.sync, where memory is the limit
//   upcast    bf16 on wgmma. With many tokens it keeps K's order. Else the tokens are reordered:
//             here with kReorders, or by an earlier launch
//   row-wise  e4m3 on wgmma. Its accumulator keeps only 13 bits, so each stage is added up in fp32
//
// Short MMAs leave the warps waiting on their own latencies. So that more of them share a tile, each
// of kSlices sets of warpgroups can take its own chunk of every stage (slice_sum.cuh).
// With few tiles, a cluster of kSummingCtas splits K (cluster_sum.cuh).
//
// Roles
//   consumers      kGroups warpgroups   16 x kFragments rows of weights a warp
//   producer       the warp after them  finds the tiles, and issues every load
//   permute warps  three more warps     with kReorders, put the tokens in the weights' order of K
//
// Barrier        arrivals                                who waits
//   tile full    the producer                            consumers and permute warps
//   tile empty   each of those warps                     the producer
//   stage full   the producer and TMA                    the permute warps, or else the consumers
//   ordered      each permute warp, after a proxy fence  the consumers
//   stage empty  each consumer warp                      the producer
//
// Shared memory is the struct Shared; gemm/kernels/mx_sm90.py chooses sizes that fit.
#pragma once

#include "gemm/mx_epilogue.cuh"
#include "gemm/split_k.cuh"
#include "sm80/mx_chunk.cuh"
#include "sm90/cluster_sum.cuh"
#include "sm90/grouped_producer.cuh"
#include "sm90/mx_rowwise_weights.cuh"
#include "sm90/slice_sum.cuh"

namespace ext::sm90 {

template <class Config>
struct MxGemm {
  using Format = typename Config::Format;
  using Problem = mx::GemmProblem<Config>;

  static constexpr int kWarps = 4 * Config::kGroups, kFragments = Config::kFragments;
  static constexpr int kSlices = Config::kSlices, kSliceWarps = kWarps / kSlices;
  static constexpr int kRows = 16 * kFragments * kSliceWarps, kBoxRows = kRows < 128 ? kRows : 128;
  static constexpr int kTokens = Config::kTokens, kAlignN = Config::kAlignN;
  static constexpr int kStages = Config::kStages, kChunks = Config::kChunks;
  static constexpr int kTokenParts =
      Config::kTokenParts;  // the tokens are a sum of so many matrices
  static constexpr int kAtomK = Config::kFast ? 128 : 64, kAtoms = 128 * kChunks / kAtomK;
  static constexpr int kLag = Config::kLag, kPermuteWarps = Config::kReorders ? 3 : 0;

  static_assert(!Config::kReorders || kChunks == 1, "the permute warps take one chunk a stage");

  using Weights = mx::WeightTile<Format, kRows, kChunks>;
  using Scales = mx::ScalesOf<Format, kRows, kChunks>;
  using Atom = Tile<kTokens, 64>;
  using Split = SplitK<Config::kSplitK, 128 * kChunks, (Config::kSummingCtas > 1)>;
  using Sum = ClusterSum<Config::kSummingCtas, kSliceWarps, kFragments * kTokens / 2>;
  using Scheduler = GroupedTileScheduler<kTokens, kAlignN, kRows, Split::kSharingCtas>;

  // Every map counts bytes. The tokens have one with boxes of kAlignN rows, and one of 4 x that.
  struct Params {
    TensorMap weights, few_tokens, more_tokens;
    Problem problem;
    int weights_leave_l2_first;
    int prefetched_bytes;  // of each row of a CTA's first tile
  };

  struct Shared {
    Weights weights[kStages];
    Atom tokens[kStages * kAtoms * kTokenParts];
    Scales scales[kStages];
    TilePipeline tile_pipeline;
    Pipeline<kStages> stage_pipeline;
    Barrier ordered[kStages];
    Sum sum;
    SliceSum<kSlices, kSliceWarps, kFragments * kTokens / 2> slice_sum;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (warp == kWarps && elect_one()) {
      shared.tile_pipeline.init(kWarps + kPermuteWarps), shared.stage_pipeline.init(kWarps);
      for (int i = 0; i < kStages * Config::kReorders; ++i) shared.ordered[i].init(kPermuteWarps);
      shared.sum.init(), shared.slice_sum.init();
      fence_barrier_init();
    }
    Config::kSummingCtas > 1 ? sync_cluster() : __syncthreads();
    if (warp == 0 && params.prefetched_bytes) prefetch(params);
    if (!start_roles<Config::kFollowsPrevious>(params.problem.schedule,
                                               /*is_producer=*/warp == kWarps))
      return;
    if (warp >= kWarps) {
      if constexpr (Config::kConsumerRegisters > 0) setmaxnreg_dec<Config::kProducerRegisters>();
      if (warp == kWarps) load(params, shared);
      if (Config::kReorders && warp > kWarps) reorder(params.problem, shared, warp - kWarps - 1);
    } else {
      if constexpr (Config::kConsumerRegisters > 0) setmaxnreg_inc<Config::kConsumerRegisters>();
      const int slice = kSlices > 1 ? warp / kSliceWarps : 0;
      Consumer{params.problem, shared, slice, 16 * kFragments * (warp - slice * kSliceWarps)}.run();
    }
  }

  static EXT_DEVICE int steps_of(const Problem& problem, const GroupedTile& tile) {
    return problem.is_tail(tile) ? 0 : ceil_div(Split::k_size(problem), 128 * kChunks);
  }

  // For one group with one tile of tokens: starts the weights on their way to L2, while the
  // previous kernel ends and the tile is found. That is safe whatever that kernel writes.
  static EXT_DEVICE void prefetch(const Params& params) {
    const Problem& problem = params.problem;
    const int column = blockIdx.x / problem.schedule.splits * kRows;
    const int first = Split::first_step(problem) * kChunks * Weights::kChunkBytes;
    const int bytes = min(params.prefetched_bytes, Split::k_size(problem) * Format::kBits / 8);
    if (!elect_one()) return;
    const CachePolicy policy(params.weights_leave_l2_first);
#pragma unroll 1
    for (int across = first; across < first + bytes; across += Weights::kRowBytes) {
#pragma unroll
      for (int row = column; row < column + kRows; row += kBoxRows) {
        if (row < problem.columns) tma_prefetch(params.weights, across, row, 0, 0, policy);
      }
    }
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    produce_tiles</*LoadsDirectly=*/true, Config::kFollowsPrevious>(
        Scheduler(params.problem.schedule), shared.tile_pipeline, shared.stage_pipeline,
        [&](const GroupedTile& tile) { return steps_of(params.problem, tile); },
        [&](const GroupedTile& tile, int step, u32 n) {
          load_stage(params, shared, tile, (Split::first_step(params.problem) + step) * kChunks, n);
        });
  }

  // Boxes that lie wholly outside are left out: TMA is slow to fill them.
  static EXT_DEVICE void load_stage(const Params& params, Shared& shared, const GroupedTile& tile,
                                    int chunk, u32 n) {
    const Problem& problem = params.problem;
    const u32 stage = shared.stage_pipeline.stage(n);
    Barrier& full = shared.stage_pipeline.full(n);
    const int k_left = problem.k_size - 128 * chunk;
    const int atoms_left =
        Config::kReorders ? ceil_div(k_left, 64) : ceil_div(k_left, 128) * kAtoms / kChunks;
    const int chunks = min(ceil_div(k_left, 128), kChunks);
    u32 bytes = 0;
#pragma unroll
    for (int down = 0; down < kRows; down += kBoxRows) {
      const int row = tile.column + down;
      if (down && row >= problem.columns) break;
#pragma unroll
      for (int atom = 0; atom < Weights::kAtoms; ++atom) {
        if (atom && atom * kChunks >= chunks * Weights::kAtoms) break;
        tma_load(shared_address(shared.weights[stage].bytes[atom]) + down * Weights::kRowBytes,
                 params.weights, full, chunk * Weights::kChunkBytes + 128 * atom, row,
                 tile.group.index, 0, CachePolicy(params.weights_leave_l2_first));
        bytes += kBoxRows * Weights::kRowBytes;
      }
      if constexpr (Format::kScaleWords > 0) {
        const u32 scale_bytes = 512 * Format::kScaleWords * chunks;
        bulk_load(shared.scales[stage].bytes[down / 128], problem.scales_of(tile, row, chunk),
                  scale_bytes, full);
        bytes += scale_bytes;
      }
    }
#pragma unroll 1
    for (int down = 0; down < tile.rows;) {
      const bool takes_more = kTokens >= 4 * kAlignN && tile.rows - down > 3 * kAlignN;
      const int rows = takes_more ? 4 * kAlignN : kAlignN;
#pragma unroll
      for (int i = 0; i < kAtoms * kTokenParts; ++i) {
        const int atom = i / kTokenParts;
        if (atom && atom >= atoms_left) break;
        tma_load(shared.tokens[stage * kAtoms * kTokenParts + i].address(0, down),
                 takes_more ? params.more_tokens : params.few_tokens, full,
                 128 * (chunk * kAtoms / kChunks + atom), tile.row + down, i % kTokenParts, 0);
        bytes += 128 * rows;
      }
      down += rows;
    }
    full.arrive_expecting(bytes);
  }

  static EXT_DEVICE void reorder(const Problem& problem, Shared& shared, int warp) {
    for (u32 tiles = 0, n = 0;; ++tiles) {
      const GroupedTile& tile = shared.tile_pipeline.await(tiles);
      const int rows = tile.rows, steps = steps_of(problem, tile);
      if (!rows) return;
      shared.tile_pipeline.empty(tiles).arrive_as_warp();
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++n) {
        const u32 stage = shared.stage_pipeline.stage(n);
        shared.stage_pipeline.wait_full(n);
#pragma unroll 1
        for (int i = warp; i / kTokenParts * 8 < rows; i += kPermuteWarps) {
          const Atom& first = shared.tokens[stage * kAtoms * kTokenParts + i % kTokenParts];
          mx::reorder_tokens<Format>(first.address(0, i / kTokenParts * 8),
                                     kTokenParts * sizeof(Atom),
                                     128 * step + 64 < Split::k_size(problem));
        }
        fence_async_proxy();
        shared.ordered[stage].arrive_as_warp();
      }
    }
  }

  struct Consumer {
    const Problem& problem;
    Shared& shared;
    const int slice, warp_row;
    u32 n = 0, sums_done = 0;

    EXT_DEVICE void run() {
      for (u32 tiles = 0;; ++tiles) {
        const GroupedTile& tile = shared.tile_pipeline.await(tiles);
        const int rows = __shfl_sync(kAllLanes, tile.rows, 0);
        if (!rows) return;
        const int group_row = warp_row / (64 * kFragments) * (64 * kFragments);
        const bool is_idle = tile.column + group_row >= problem.columns || !steps_of(problem, tile);
        if (__shfl_sync(kAllLanes, is_idle, 0)) {
          pass_over(tile);
        } else {
          with_tokens<kAlignN>(tile, rows);
        }
        shared.tile_pipeline.empty(tiles).arrive_as_warp();
      }
    }

    EXT_DEVICE GroupedTile stored(const GroupedTile& tile) const {
      return Split::stored(tile, problem.schedule);
    }

    EXT_DEVICE void await_stage() {
      if constexpr (Config::kReorders) {
        shared.ordered[n % kStages].wait(n / kStages & 1);
      } else {
        shared.stage_pipeline.wait_full(n);
      }
    }

    EXT_DEVICE void pass_stage() {
      await_stage();
      shared.stage_pipeline.empty(n++).arrive_as_warp();
    }

    EXT_DEVICE void pass_over(const GroupedTile& tile) {
      if (slice == 0 && Sum::is_first()) problem.store_zeros(stored(tile), warp_row);
#pragma unroll 1
      for (const u32 end = n + __shfl_sync(kAllLanes, steps_of(problem, tile), 0); n != end;)
        pass_stage();
    }

    template <int Values, class Upcast>
    EXT_DEVICE void finish(const GroupedTile& tile, float (&acc)[kFragments][Values],
                           const Upcast& weights) {
      if constexpr (Config::kSummingCtas > 1 || kSlices > 1) {
        auto& sums = reinterpret_cast<float (&)[kFragments * Values]>(acc);
#pragma unroll
        for (int i = 0; i < kFragments * Values; ++i)
          sums[i] *= weights.row_factor(i / Values * 2 + i / 2 % 2);
        const int warp = warp_row / (16 * kFragments);
        if constexpr (kSlices > 1) shared.slice_sum.add_to_first(sums, slice, warp, sums_done++);
        if (slice > 0) return;
        if constexpr (Config::kSummingCtas > 1) shared.sum.add_to_first(sums, warp);
        if (Sum::is_first()) problem.store(stored(tile), warp_row, acc, [](int) { return 1.f; });
      } else {
        problem.store(stored(tile), warp_row, acc, [&](int j) { return weights.row_factor(j); });
      }
    }

    template <int N>
    EXT_DEVICE void with_tokens(const GroupedTile& tile, int rows) {
      if constexpr (N < kTokens) {
        if (rows > N) return with_tokens<N + kAlignN>(tile, rows);
      }
      if constexpr (Config::kFast) {
        multiply_rowwise<N>(tile);
      } else if constexpr (Config::kFew) {
        multiply_few<N>(tile);
      } else {
        multiply_upcast<N>(tile);
      }
    }

    // From a stage's first swizzle atom, in a descriptor's units.
    static EXT_DEVICE constexpr u32 offset(int atom, int part, int step) {
      return (atom * kTokenParts + part) * sizeof(Atom) / 16 + Atom::offset(0, 16 * step);
    }

    template <int N>
    EXT_DEVICE void multiply_few(const GroupedTile& tile) {
      sm80::MxChunk<Format, kRows, kChunks, kFragments> weights(tile.column, warp_row);
      float acc[kFragments][N / 2] = {};
      const int tokens = tile.rows;
      const u32 offset = weights.token_offset(kTokenParts * sizeof(Atom), false);
      int blocks_left = Split::k_size(problem) / 32;
#pragma unroll 1
      do {
        const u32 stage = shared.stage_pipeline.stage(n);
        shared.stage_pipeline.wait_full(n);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          if (chunk && blocks_left <= 4 * chunk) break;
          weights.convert(shared.weights[stage], shared.scales[stage], chunk,
                          blocks_left - 4 * chunk, acc);
#pragma unroll
          for (int i = 0; i < N / 8 * kTokenParts; ++i) {
            const Atom& first =
                shared.tokens[(stage * kAtoms + 2 * chunk) * kTokenParts + i % kTokenParts];
            weights.multiply(acc, i / kTokenParts * 8, shared_address(&first) + offset, tokens);
          }
        }
        shared.stage_pipeline.empty(n++).arrive_as_warp();
      } while ((blocks_left -= 4 * kChunks) > 0);
      finish(tile, acc, weights);
    }

    // With kLag, the second half of a chunk is converted while the first is multiplied.
    template <int N>
    EXT_DEVICE void multiply_upcast(const GroupedTile& tile) {
      static_assert(kChunks == kSlices && kFragments == 1);
      mx::UpcastWeights<Format, kRows, kChunks, 1, Config::kKeepsOrder> weights(tile.column,
                                                                                warp_row);
      float acc[1][N / 2] = {};
      u32 operands[1 + kLag][4][4];
      fence_operand(acc);
      int blocks_left = Split::k_size(problem) / 32 - 4 * slice;
#pragma unroll 1
      for (; blocks_left > 0; blocks_left -= 4 * kSlices) {
        const u32 stage = shared.stage_pipeline.stage(n);
        const u32 tokens =
            Atom::descriptor(shared.tokens, (stage * kAtoms + 2 * slice) * kTokenParts);
        await_stage();
        weights.start_chunk(shared.scales[stage], slice, blocks_left);
        if constexpr (Format::kHasMantissas)
          fence_operand(acc), weights.rescale(acc), fence_operand(acc);
        const auto multiply_half = [&](int half) __attribute__((always_inline)) {
          auto& operand = operands[half * kLag];
          weights.convert(operand, shared.weights[stage], slice, half, 0);
          if (weights.has_large()) weights.enlarge(operand, half, 0);
          fence_operand(operand);
          wgmma_fence();
#pragma unroll
          for (int i = 0; i < 4 * kTokenParts; ++i) {
            Wgmma<N>::template issue<bf16, false>(acc[0], operand[i % 4],
                                                  tokens + offset(half, i / 4, i % 4), true);
          }
          wgmma_commit();
          if (!half && !kLag) wgmma_wait<0>();  // for the operand's registers
        };
        // NVRTC 12.6 would not unroll so large a loop, and would keep acc in local memory.
        multiply_half(0), multiply_half(1);
        wgmma_wait<0>();
        shared.stage_pipeline.empty(n++).arrive_as_warp();
      }
      if (blocks_left + 4 * slice > 0) pass_stage();  // the last, if K ends before this slice
      fence_operand(acc);
      finish(tile, acc, weights);
    }

    // A unit is a chunk of one fragment. While one warpgroup converts and adds, another multiplies.
    template <int N>
    EXT_DEVICE void multiply_rowwise(const GroupedTile& tile) {
      static_assert(!Config::kFast || !Config::kSplitK);
      const mx::RowwiseWeights<Format, kRows, kChunks, kFragments> weights(
          tile.column, warp_row, problem.weight_factors + problem.padded_row(tile, 0));
      float acc[kFragments][N / 2] = {}, partial[N / 2];
      int k_left = problem.k_size;
#pragma unroll 1
      do {
        const u32 stage = shared.stage_pipeline.stage(n);
        const u32 tokens = Atom::descriptor(shared.tokens, stage * kAtoms);
        await_stage();
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          u32 operands[1 + kLag][4][4];
#pragma unroll
          for (int chunk = 0; chunk < kChunks; ++chunk) {
            if (chunk && k_left <= 128 * chunk) {
              wgmma_wait<0>();
              break;
            }
            auto& operand = operands[chunk % (1 + kLag)];
            weights.convert(operand, shared.weights[stage], shared.scales[stage], chunk, f);
            fence_operand(operand);
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              Wgmma<N>::template issue<e4m3, false>(partial, operand[i],
                                                    tokens + offset(chunk, 0, i), chunk + i > 0);
            }
            wgmma_commit();
            if (!kLag || chunk + 1 == kChunks) wgmma_wait<0>();
          }
          fence_operand(partial);
#pragma unroll
          for (int i = 0; i < N / 2; ++i) acc[f][i] += partial[i];
        }
        shared.stage_pipeline.empty(n++).arrive_as_warp();
      } while ((k_left -= 128 * kChunks) > 0);
      problem.store(GroupedTile(tile), warp_row, acc, [&](int j) { return weights.row_factor(j); });
    }
  };
};

}  // namespace ext::sm90
