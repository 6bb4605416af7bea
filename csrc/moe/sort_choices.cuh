// A stable counting sort of many choices, in two launches. A CTA takes a tile of them in both.
#pragma once

#include "moe/choices.cuh"

namespace ext::moe {

constexpr int kSortWarps = 8, kChoicesPerWarp = 256, kSortThreads = 32 * kSortWarps;

EXT_DEVICE int own_choice(int round) {
  return (blockIdx.x * kSortWarps + threadIdx.x / 32) * kChoicesPerWarp + 32 * round +
         threadIdx.x % 32;
}

// Config::kKeys is above the number of experts.
template <class Config>
struct CountChoices {
  struct Params {
    Choices<typename Config::Id> choices;
    int* counts;  // [tiles, kKeys]
  };

  static EXT_DEVICE void run(const Params& p) {
    __shared__ int counts[Config::kKeys];
    for (int key = threadIdx.x; key < Config::kKeys; key += kSortThreads) counts[key] = 0;
    __syncthreads();
#pragma unroll
    for (int round = 0; round < kChoicesPerWarp / 32; ++round) {
      if (own_choice(round) < p.choices.count)
        atomicAdd(counts + p.choices.key(own_choice(round)), 1);
    }
    __syncthreads();
    for (int key = threadIdx.x; key < Config::kKeys; key += kSortThreads)
      p.counts[i64(blockIdx.x) * Config::kKeys + key] = counts[key];
  }
};

template <class Config>
struct SortChoices {
  static constexpr int kKeys = Config::kKeys, kRounds = kChoicesPerWarp / 32;

  struct Params {
    Choices<typename Config::Id> choices;
    const int* counts;
    Routes routes;
  };

  static EXT_DEVICE u32 lanes_with_the_same(int key) {
    u32 same = kAllLanes;
#pragma unroll
    for (int bit = 1; bit < 2 * kKeys; bit *= 2) {
      const u32 set = __ballot_sync(kAllLanes, key & bit);
      same &= key & bit ? set : ~set;
    }
    return same;
  }

  static EXT_DEVICE void run(const Params& p) {
    // First each warp's count of a key, and then the next row that it gives to one.
    __shared__ int of_warp[kSortWarps][kKeys], totals[kKeys], in_earlier_tiles[kKeys];
    const int lane = threadIdx.x % 32, experts = p.choices.experts;
    int* own = of_warp[threadIdx.x / 32];
    for (int key = lane; key <= experts; key += 32) own[key] = 0;
    __syncwarp();
    int keys[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const bool exists = own_choice(round) < p.choices.count;
      keys[round] = exists ? p.choices.key(own_choice(round)) : kKeys;
      if (exists) atomicAdd(own + keys[round], 1);
    }
    for (int key = threadIdx.x; key <= experts; key += kSortThreads) {
      int total = 0, earlier = 0;
#pragma unroll 8
      for (u32 tile = 0; tile < gridDim.x; ++tile) {
        const int count = p.counts[i64(tile) * kKeys + key];
        total += count, earlier += tile < blockIdx.x ? count : 0;
      }
      totals[key] = total, in_earlier_tiles[key] = earlier;
    }
    __syncthreads();
    for (int key = threadIdx.x; key <= experts; key += kSortThreads) {
      int row = 0;
      for (int lower = 0; lower < key; ++lower) row += totals[lower];
      if (blockIdx.x == 0 && key < experts) p.routes.offs[key] = row + totals[key];
      row += in_earlier_tiles[key];
#pragma unroll
      for (int warp = 0; warp < kSortWarps; ++warp) {
        const int count = of_warp[warp][key];
        of_warp[warp][key] = row, row += count;
      }
    }
    __syncthreads();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int key = keys[round];
      const u32 same = lanes_with_the_same(key);
      const int row = key < kKeys ? own[key] + __popc(same & ((1u << lane) - 1)) : 0;
      __syncwarp();
      if (key < kKeys) {
        p.routes.link(own_choice(round), row, key < experts);
        if (same >> lane == 1) own[key] = row + 1;
      }
      __syncwarp();
    }
  }
};

}  // namespace ext::moe
