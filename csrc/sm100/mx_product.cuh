// The ragged product of MXFP8 tokens with MXFP8 or MXFP4 weights on Blackwell, in tiles of 128
// tokens by 256 columns. The tensor cores apply the scales, which reach them as they are stored:
// a tile of the swizzle goes to shared memory in one copy, and to tensor memory in another.
//
// TMA gives each 16 nibbles 16 bytes, but only from rows of whole 128s. So a last half chunk of
// MXFP4 comes through a second map, as the upper half of the row's last 128.
//
// Roles
//   storers  warps 0 to 3  32 tokens each
//   loader   warp 4        finds the tiles, and issues every load
//   issuer   warp 5        one thread, which issues every product
//
// Ring     full: arrivals; who waits          empty: arrivals; who waits
//   tile   the loader; the others             each of their warps; the loader
//   stage  the loader and TMA; the issuer     its products, when finished; the loader
//   sums   a tile's products; the storers     each storer, past the overlap; the issuer
//
// Tensor memory
//   0 to 255    the sums of even tiles
//   224 to 479  those of odd tiles. The storers take the overlap first, and the next tile then
//   starts 480 to 491  a chunk's scales: four columns for the tokens, and eight for the weights
#pragma once

#include "common/grouped_results.cuh"
#include "sm100/tensor_memory.cuh"
#include "sm90/ragged_feed.cuh"

namespace ext::sm100 {

template <class Config>
struct MxProduct {
  using Problem = GroupedProblem<Config>;
  using Tokens = typename Config::Tokens;
  using Weights = typename Config::Weights;
  static constexpr int kRows = 128, kColumns = 256, kStages = 4, kStorers = 4, kBoxRows = 32;
  static constexpr u32 kOddSums = 224, kTokenScales = 480, kWeightScales = 484;

  // Rows of tiles of the swizzle.
  struct Scales {
    const u8* data;
    u32 tiles_across, tiles_down;

    EXT_DEVICE const u8* at(u32 down, int chunk) const {
      return data + (i64(down) * tiles_across + chunk) * 512;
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
    TileRing tile_ring;
    Ring<kStages> stage_ring;
    Ring<1> sums_ring;
    TensorMemory<512, kStorers> memory;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the launch has too little shared memory");

  static EXT_DEVICE void run(const Params& params) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();
    if (warp == kStorers && elect_one()) {
      prefetch_tensor_map(params.tokens);
      prefetch_tensor_map(params.weights);
      shared.tile_ring.init(kStorers + 1), shared.stage_ring.init(1),
          shared.sums_ring.init(kStorers);
      fence_barrier_init();
    }
    shared.memory.allocate();
    __syncthreads();
    if (warp < kStorers) store(params, shared, warp);
    if (warp == kStorers) load(params, shared);
    if (warp > kStorers && elect_one()) issue(params, shared);
  }

  // Groups come in order, and each has a row of tiles for every row of the tokens' scale tiles.
  static EXT_DEVICE u32 scale_row(const Params& params, const RaggedTile& tile) {
    return tile.group.first_unit / params.problem.order.column_tiles +
           (tile.row - tile.group.start) / kRows;
  }

  static EXT_DEVICE int chunks_of(const Params& params, const RaggedTile& tile) {
    const bool has_scales = scale_row(params, tile) < params.token_scales.tiles_down;
    return has_scales ? ceil_div(params.problem.depth_of(tile), 128) : 0;
  }

  static EXT_DEVICE int halves_of(const Problem& problem, const RaggedTile& tile) {
    return problem.columns - tile.column > 128 ? 2 : 1;
  }

  static EXT_DEVICE bool is_shifted(const Problem& problem, int chunk) {
    return Weights::kBits == 4 && problem.depth - 128 * chunk < 128;
  }

  static EXT_DEVICE void load(const Params& params, Shared& shared) {
    feed</*LoadsDirectly=*/false>(
        RaggedTiles<kRows, kRows, kColumns>(params.problem.order), shared.tile_ring,
        shared.stage_ring, [&](const RaggedTile& tile) { return chunks_of(params, tile); },
        [&](const RaggedTile& tile, int chunk, u32 n) {
          load_stage(params, shared, tile, chunk, n);
        });
  }

  static EXT_DEVICE void load_stage(const Params& params, Shared& shared, const RaggedTile& tile,
                                    int chunk, u32 n) {
    const Problem& problem = params.problem;
    const u32 stage = shared.stage_ring.stage(n);
    const int halves = halves_of(problem, tile), boxes = ceil_div(tile.rows, kBoxRows);
    Barrier& full = shared.stage_ring.full(n);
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
    const u32 memory = shared.memory.first();
    for (u32 tiles = 0, products = 0, n = 0;; ++tiles) {
      const RaggedTile tile = shared.tile_ring.await(tiles);
      if (!tile.rows) return await_last_commit(shared.sums_ring, products);
      shared.tile_ring.empty(tiles).arrive();
      const int chunks = chunks_of(params, tile), halves = halves_of(problem, tile);
      if (!chunks) continue;
      shared.sums_ring.wait_empty(products);
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk, ++n) {
        const u32 stage = shared.stage_ring.stage(n);
        const u64 tokens = with_contiguous_k(shared.tokens[stage].address(0, 0));
        const u64 weights = with_contiguous_k(shared.weights[stage].address(0, 0) +
                                              64 * is_shifted(problem, chunk));
        shared.stage_ring.wait_full(n);
        fence_after_barrier();
        copy_scales(memory + kTokenScales, shared.scales[stage][0]);
        for (int half = 0; half < halves; ++half) {
          copy_scales(memory + kWeightScales + 4 * half, shared.scales[stage][1 + half]);
        }
#pragma unroll
        for (int block = 0; block < 4; ++block) {
          if (32 * block >= problem.depth - 128 * chunk) break;  // the scales' padding may be NaN
          multiply_scaled(memory + products % 2 * kOddSums, tokens + 2 * block, weights + 2 * block,
                          scaled_product<Tokens, Weights>(128 * halves, block),
                          memory + kTokenScales, memory + kWeightScales, chunk || block);
        }
        arrive_when_finished(shared.stage_ring.empty(n));
      }
      arrive_when_finished(shared.sums_ring.full(products++));
    }
  }

  static EXT_DEVICE void store(const Params& params, Shared& shared, int warp) {
    const Problem& problem = params.problem;
    const u32 memory = shared.memory.own_lanes();
    for (u32 tiles = 0, products = 0;; ++tiles) {
      const RaggedTile tile = shared.tile_ring.await(tiles);
      if (!tile.rows) break;
      shared.tile_ring.empty(tiles).arrive_as_warp();
      const bool has_sums = chunks_of(params, tile), is_odd = products % 2;
      if (has_sums) shared.sums_ring.wait_full(products);
      fence_after_barrier();
#pragma unroll 1
      for (int piece = 0; piece < kColumns / 64; ++piece) {
        const int across = 64 * (is_odd ? piece : kColumns / 64 - 1 - piece);
        const bool is_needed = 32 * warp < tile.rows && tile.column + across < problem.columns;
        Fragment<64> sums[2];
        if (has_sums && is_needed) {
          sm100::load(sums, memory + is_odd * kOddSums + across);
        } else {
          const float value = problem.is_tail(tile) ? 0 : not_a_number();
          for (auto& half : sums) half.for_each([&](float& sum, int, int) { sum = value; });
        }
        fence_before_barrier();
        shared.sums_ring.empty(products).arrive_as_warp(has_sums && piece == 0);
        if (!is_needed) continue;
        problem.store(tile, 32 * warp, across, sums[0]);
        problem.store(tile, 32 * warp + 16, across, sums[1]);
      }
      products += has_sums;
    }
    shared.memory.free();
  }
};

}  // namespace ext::sm100
