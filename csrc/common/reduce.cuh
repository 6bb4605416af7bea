// Reductions over the values that one thread holds, as trees: a chain of N operations has a
// latency of N, a tree of log N. `at(i)` gives element i; all indices are compile-time constants.
// Defining EXT_SERIAL_REDUCTIONS makes them chains, so that a benchmark can show the difference.
#pragma once

#include "common/ptx.cuh"

namespace ext {

#ifdef EXT_SERIAL_REDUCTIONS
constexpr bool kSerialReductions = true;
#else
constexpr bool kSerialReductions = false;
#endif

// NaN is ignored, as by fmaxf.
template <int Count, int First = 0, class At>
EXT_DEVICE float tree_max(At at) {
  if constexpr (Count == 1) {
    return at(First);
  } else if constexpr (Count == 2 || kSerialReductions) {
    return fmaxf(tree_max<Count - 1, First>(at), at(First + Count - 1));
  } else {
    constexpr int kThird = Count / 3;
    return max3(tree_max<kThird, First>(at), tree_max<kThird, First + kThird>(at),
                tree_max<Count - 2 * kThird, First + 2 * kThird>(at));
  }
}

template <int Pairs, int First, class At>
EXT_DEVICE float2 tree_sum_of_pairs(At at) {
  if constexpr (Pairs == 1) {
    return {at(First), at(First + 1)};
  } else {
    constexpr int kHalf = Pairs / 2;
    return add_pairs(tree_sum_of_pairs<kHalf, First>(at),
                     tree_sum_of_pairs<Pairs - kHalf, First + 2 * kHalf>(at));
  }
}

template <int Count, class At>
EXT_DEVICE float tree_sum(At at) {
  static_assert(Count % 2 == 0, "sums are taken two neighbouring values at a time");
  if constexpr (kSerialReductions) {
    float sum = at(0);
#pragma unroll
    for (int i = 1; i < Count; ++i) sum += at(i);
    return sum;
  } else {
    const float2 sums = tree_sum_of_pairs<Count / 2, 0>(at);
    return sums.x + sums.y;
  }
}

// The four neighbouring lanes that share a row of an accumulator are a quad.
EXT_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

EXT_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

}  // namespace ext
