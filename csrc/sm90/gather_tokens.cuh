// The A operand of an M-grouped GEMM, from tokens that are not in the experts' order. TMA cannot
// gather, so two warps copy it with cp.async, and never wait for their copies. A third sees them
// land, adds the tokens' scales if there are any, and makes the fence that wgmma needs.
#pragma once

#include "common/row_tokens.cuh"
#include "sm80/ptx.cuh"
#include "sm90/grouped_producer.cuh"

namespace ext::sm90 {

constexpr int kCopyWarps = 2, kGatherWarps = kCopyWarps + 1;

struct GatheredTokens {
  const u8* data;
  RowTokens of_rows;
  u32 row_bytes, row_stride;  // both are multiples of 16

  // Rows beyond the tile only reach sums that are not stored.
  EXT_DEVICE u32 of_row(const GroupedTile& tile, int row) const {
    return of_rows.at(tile.row + min(row, tile.rows - 1));
  }
};

// A copy warp's 64 rows of a tile.
//
// Beside running MMAs, a warp gets a dependent instruction through only every few tens of cycles.
// So each copy has a pointer of its own, and none waits for an address. Their arithmetic is in
// assembly, or the compilers would keep offsets, or halves that they have to move into a pair.
class CopiedRows {
 public:
  EXT_DEVICE CopiedRows(const GatheredTokens& source, const GroupedTile& tile, int first_row)
      : bytes_left_(first_row < tile.rows ? source.row_bytes - threadIdx.x % 8 * 16 : 0) {
    const u32 lane = threadIdx.x % 32;
    const u32 tokens[] = {source.of_row(tile, first_row + lane),
                          source.of_row(tile, first_row + 32 + lane)};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const u32 token = __shfl_sync(kAllLanes, tokens[i / 8], i % 8 * 4 + lane / 8);
      u64 own = reinterpret_cast<u64>(source.data + lane % 8 * 16);
      fence_operand(own);
      asm volatile("mad.wide.u32 %0, %1, %2, %3;"
                   : "=l"(next_[i])
                   : "r"(token), "r"(source.row_stride), "l"(own));
    }
  }

  // The next 128 bytes of each row, to a swizzle atom.
  EXT_DEVICE void copy(u32 atom) const {
    const u32 vector = threadIdx.x % 8, down = threadIdx.x % 32 / 8;
    const u32 first = atom + 128 * down + 16 * (vector ^ down);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      sm80::copy_16_bytes_or_zeros((first ^ i % 2 * 64) + 512 * i, next_[i], bytes_left_ > 0);
  }

  EXT_DEVICE void advance() {
    bytes_left_ -= 128;
#pragma unroll
    for (const u8*& pointer : next_) asm volatile("add.u64 %0, %0, 128;" : "+l"(pointer));
  }

 private:
  const u8* next_[16];
  int bytes_left_;
};

// The roles of the kGatherWarps in a GroupedGemm.
template <class Gemm>
struct GatherWarp {
  using Scales = typename Gemm::Scales;

  const typename Gemm::Params& params;
  typename Gemm::Shared& shared;
  const int warp;
  u32 n = 0;

  EXT_DEVICE void run() {
    for (u32 tiles = 0;; ++tiles) {
      const GroupedTile tile = shared.tile_pipeline.await(tiles);
      if (!__shfl_sync(kAllLanes, tile.rows, 0)) return;
      const int steps = __shfl_sync(kAllLanes, Gemm::steps_of(params.problem, tile), 0);
      shared.tile_pipeline.empty(tiles).arrive_as_warp();
      warp < kCopyWarps ? copy(tile, steps) : publish(tile, steps);
    }
  }

  EXT_DEVICE void copy(const GroupedTile& tile, int steps) {
    CopiedRows rows(params.gathered, tile, 64 * warp);
#pragma unroll 1
    for (const u32 end = n + steps; n != end; ++n) {
      const u32 stage = shared.stage_pipeline.stage(n);
      shared.stage_pipeline.wait_empty(n);
      rows.copy(shared.a[stage].address(0, 64 * warp));
      shared.landed[stage].arrive_after_copies();
      rows.advance();
    }
  }

  EXT_DEVICE void publish(const GroupedTile& tile, int steps) {
    constexpr int kScales = 4 * Scales::kActive;  // of a lane
    const u32 lane = threadIdx.x % 32;
    u32 tokens[4];
#pragma unroll
    for (int i = 0; i < kScales; ++i) tokens[i] = params.gathered.of_row(tile, 32 * i + lane);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++n) {
      const u32 stage = shared.stage_pipeline.stage(n);
      if constexpr (Scales::kActive) {
        float scales[kScales];
#pragma unroll
        for (int i = 0; i < kScales; ++i) scales[i] = params.scales.of_tokens_at(step)[tokens[i]];
        shared.stage_pipeline.wait_empty(n);
#pragma unroll
        for (int i = 0; i < kScales; ++i) shared.scales[stage].of_tokens[32 * i + lane] = scales[i];
      }
      shared.landed[stage].wait(n / Gemm::kStages & 1);
      fence_async_proxy();
      shared.stage_pipeline.full(n).arrive_as_warp();
    }
  }
};

}  // namespace ext::sm90
