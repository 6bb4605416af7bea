// Moves rows between the tokens' order and the experts'.
#pragma once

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
    const u32 ctas_per_row = (vectors_per_row + kRowThreads - 1) / kRowThreads;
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

// A warp takes a row.
template <class Config>
struct GatherTokens {
  struct Params {
    ElementRows<Config> tokens, rows;
    const int* choice_of;
    u32 count, top_k, vectors;
  };

  static EXT_DEVICE void run(const Params& p) {
    const u32 row = blockIdx.x * (kRowThreads / 32) + threadIdx.x / 32;
    if (row >= p.count) return;
    const auto* __restrict__ token = p.tokens.row(min(p.choice_of[row], p.count - 1) / p.top_k);
    auto* __restrict__ target = p.rows.row(row);
#pragma unroll 4
    for (u32 i = threadIdx.x % 32; i < p.vectors; i += 32) target[i] = token[i];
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
