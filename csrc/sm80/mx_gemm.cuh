// The M-grouped GEMM with MX weights, on mma.sync.
//
// A tile is 128 rows of one expert's weights, by up to kTokens of its tokens. Each of the four
// warps upcasts 32 rows to bf16 in registers (mx_chunk.cuh). A stage holds one chunk, and comes by
// cp.async. CTAs are persistent; several share an SM, and hide each other's pauses.
#pragma once

#include "gemm/mx_epilogue.cuh"
#include "gemm/split_k.cuh"
#include "sm80/mx_chunk.cuh"
#include "sm80/tile.cuh"

namespace ext::sm80 {

template <class Config>
struct MxGemm {
  using Format = typename Config::Format;
  using Problem = mx::GemmProblem<Config>;

  static constexpr int kThreads = 128, kRows = 128, kFragments = Config::kFragments;
  static constexpr int kTokens = Config::kTokens, kStages = Config::kStages;
  static constexpr int kTokenParts =
      Config::kTokenParts;  // the tokens are a sum of so many matrices
  static_assert(kFragments == 2 && kTokens % 16 == 0);

  using Weights = mx::WeightTile<Format, kRows, 1>;
  using Atom = Tile<kTokens, 64>;
  using Split = SplitK<Config::kSplitK, 128>;

  // Strides count bytes.
  struct Params {
    const u8* weights;
    i64 expert_stride, weight_stride;
    const u8* tokens;
    i64 part_stride, token_stride;
    Problem problem;
  };

  struct Shared {
    Weights weights[kStages];
    Atom tokens[kStages][kTokenParts][2];
    mx::ScalesOf<Format, kRows, 1> scales[kStages];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    GroupedTileScheduler<kTokens, 16, kRows, Split::kSharingCtas> schedule(params.problem.schedule);
    for (GroupedTile tile; (tile = schedule.next()).rows; schedule.claim()) {
      if (params.problem.is_tail(tile)) {
        params.problem.store_zeros(Split::stored(tile, params.problem.schedule), warp_row());
      } else {
        multiply(params, dynamic_shared<Shared>(), tile);
      }
    }
  }

  static EXT_DEVICE int warp_row() { return threadIdx.x / 32 * 32; }

  // Beyond K it fills in zeros. Rows beyond the tile's only reach accumulators that are not stored.
  static EXT_DEVICE void load(const Params& params, Shared& shared, const GroupedTile& tile,
                              int chunk, u32 stage) {
    const Problem& problem = params.problem;
    const int k_left = Split::k_size(problem) - 128 * chunk;
    chunk += Split::first_step(problem);
    if (k_left > 0) {
      constexpr int kVectors = Weights::kRowBytes / 16, kApart = kThreads / kVectors;
      const int vector = threadIdx.x % kVectors, row = threadIdx.x / kVectors;
      const u8* source = params.weights + tile.group.index * params.expert_stride +
                         (tile.column + row) * params.weight_stride +
                         (chunk * kVectors + vector) * 16;
      const u32 target = shared_address(&shared.weights[stage]) + Weights::place(row, vector);
      const int rows_left =
          vector * (128 / kVectors) < k_left ? problem.columns - tile.column - row : 0;
#pragma unroll
      for (int down = 0; down < kRows; down += kApart) {
        copy_16_bytes(target + down * Weights::kRowBytes, source + down * params.weight_stride,
                      down < rows_left ? 16 : 0);
      }
      if (int(threadIdx.x) < 32 * Format::kScaleWords) {
        copy_16_bytes(shared_address(&shared.scales[stage]) + 16 * threadIdx.x,
                      problem.scales_of(tile, tile.column, chunk) + 16 * threadIdx.x, 16);
      }
      const int across = threadIdx.x % 16, token = threadIdx.x / 16;
      source = params.tokens + (tile.row + token) * params.token_stride + 256 * chunk + 16 * across;
#pragma unroll
      for (int i = 0; i < kTokenParts * kTokens / 8; ++i) {
        const int part = i % kTokenParts, down = i / kTokenParts * 8;
        if (token + down >= tile.rows) break;
        const u32 atom = shared_address(&shared.tokens[stage][part][across / 8]);
        copy_16_bytes(atom + (token + down) * 128 + (across % 8 ^ token ^ across / 8 * 2) * 16,
                      source + part * params.part_stride + down * params.token_stride,
                      8 * across < k_left ? 16 : 0);
      }
    }
    commit_copies();
  }

  static EXT_DEVICE void multiply(const Params& params, Shared& shared, const GroupedTile& tile) {
    const Problem& problem = params.problem;
#pragma unroll 1
    for (int chunk = 0; chunk < kStages - 1; ++chunk) load(params, shared, tile, chunk, chunk);
    MxChunk<Format, kRows, 1, kFragments> weights(tile.column, warp_row());
    float acc[kFragments][kTokens / 2] = {};
#pragma unroll 1
    for (u32 chunk = 0; 128 * chunk < Split::k_size(problem); ++chunk) {
      const u32 stage = chunk % kStages, ahead = chunk + kStages - 1;
      await_copies<kStages - 2>();
      __syncthreads();
      load(params, shared, tile, ahead, ahead % kStages);
      weights.convert(shared.weights[stage], shared.scales[stage], 0,
                      Split::k_size(problem) / 32 - 4 * chunk, acc);
      const u32 tokens =
          shared_address(shared.tokens[stage]) + weights.token_offset(sizeof(Atom), true);
#pragma unroll
      for (int token = 0; token < kTokens; token += 8) {
        if (token && token >= tile.rows) break;
#pragma unroll
        for (int part = 0; part < kTokenParts; ++part) {
          weights.multiply(acc, token, tokens + 2 * part * sizeof(Atom), /*end=*/token + 8);
        }
      }
    }
    __syncthreads();  // before the next tile's loads
    problem.store(Split::stored(tile, problem.schedule), warp_row(), acc,
                  [&](int j) { return weights.row_factor(j); });
  }
};

}  // namespace ext::sm80
