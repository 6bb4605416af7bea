// Moves rows between the tokens' order and the experts'.
#pragma once

#include "common/groups.cuh"
#include "common/row_tokens.cuh"
#include "common/vector.cuh"
#include "moe/choices.cuh"

namespace ext::moe {

constexpr int kRowThreads = 128;

template <class Config>
using ElementRows = VectorRows<typename Config::Element, Config::kVector>;

// A thread's vector, among those of all rows.
struct VectorPlace {
  i64 row;
  int vector;

  EXT_DEVICE explicit VectorPlace(u32 vectors_per_row) {
    const u32 ctas_per_row = ceil_div(vectors_per_row, kRowThreads);
    row = blockIdx.x / ctas_per_row, vector = blockIdx.x % ctas_per_row * kRowThreads + threadIdx.x;
  }
};

// Sorts few choices and gathers their tokens in one launch: each warp counts those that precede
// its own.
template <class Config>
struct DispatchFew {
  struct Params {
    Choices<typename Config::Id> choices;
    Routes routes;
    ElementRows<Config> tokens, rows;
    int vectors;
  };

  template <class Counts>
  static EXT_DEVICE int count_choices(const Params& p, Counts counts) {
    int count = 0;
#pragma unroll 4
    for (int i = threadIdx.x % 32; i < p.choices.count; i += 32)
      count += counts(p.choices.key(i), i);
    return __reduce_add_sync(kAllLanes, count);
  }

  static EXT_DEVICE void run(const Params& p) {
    const VectorPlace place(p.vectors);
    const int choice = place.row, key = p.choices.key(choice);
    const auto* token = p.tokens.row(choice / p.choices.ids.top_k);
    const auto vector = token[min(place.vector, p.vectors - 1)];
    const int row = count_choices(
        p, [&](int other, int i) { return other < key || (other == key && i < choice); });
    if (place.vector < p.vectors) p.rows.row(row)[place.vector] = vector;
    if (place.vector == 0) p.routes.link(choice, row, key < p.choices.experts);
    constexpr int kWarps = kRowThreads / 32;
    for (int expert = blockIdx.x * kWarps + threadIdx.x / 32; expert < p.choices.experts;
         expert += gridDim.x * kWarps) {
      const int end = count_choices(p, [&](int other, int) { return other <= expert; });
      if (threadIdx.x % 32 == 0) p.routes.offs[expert] = end;
    }
  }
};

// A warp takes a vector for each lane, of kRows rows. The CTAs go down such a strip before the next,
// so that each token's part of it comes from DRAM once.
template <class Config>
struct GatherTokens {
  static constexpr int kRows = 8;

  struct Params {
    ElementRows<Config> tokens, rows;
    RowTokens of_rows;
    u32 vectors;
    Groups groups;  // it does nothing if the filter takes none of them
    GroupFilter filter;
  };

  static EXT_DEVICE void run(const Params& p) {
    if (p.filter.takes_none(p.groups)) return;
    const u32 count = p.of_rows.choices, lane = threadIdx.x % 32, down = ceil_div(count, kRows);
    const u64 items = u64(down) * ceil_div(p.vectors, 32);
    for (u64 item = u64(blockIdx.x) * (kRowThreads / 32) + threadIdx.x / 32; item < items;
         item += gridDim.x * (kRowThreads / 32)) {
      const u32 first = item % down * kRows, vector = item / down * 32 + lane;
      const u32 token = p.of_rows.at(min(first + lane % kRows, count - 1));
      Vector<typename Config::Element, Config::kVector> held[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        held[i] = p.tokens.row(__shfl_sync(kAllLanes, token, i))[min(vector, p.vectors - 1)];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (first + i < count && vector < p.vectors) p.rows.row(first + i)[vector] = held[i];
      }
    }
  }
};

// Each token sums its choices' rows in fp32, in their order.
template <class Config>
struct CombineRows {
  static constexpr int kVector = Config::kVector;

  struct Params {
    ElementRows<Config> rows, tokens;
    const int* row_of;
    ByChoice<typename Config::Weight> weights;  // without data, they are ones
    u32 count, vectors;
  };

  static EXT_DEVICE void run(const Params& p) {
    const VectorPlace place(p.vectors);
    if (place.vector >= p.vectors) return;
    const auto& [weights, token_stride, rank_stride, top_k] = p.weights;
    float sums[kVector] = {};
#pragma unroll 4
    for (u32 rank = 0; rank < top_k; ++rank) {
      const u32 row = p.row_of[place.row * top_k + rank];
      const bool exists = row < p.count;
      const auto vector = p.rows.row(exists ? row : 0)[place.vector];
      const float weight =
          weights ? float(weights[place.row * token_stride + rank * rank_stride]) : 1.f;
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        sums[i] = exists ? fmaf(weight, vector.of[i], sums[i]) : sums[i];
    }
    p.tokens.row(place.row)[place.vector] = rounded_vector<typename Config::Element>(sums);
  }
};

}  // namespace ext::moe
