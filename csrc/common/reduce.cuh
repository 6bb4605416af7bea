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

template <int Count, int First, class At>
EXT_DEVICE float2 tree_sum_of_pairs(At at) {
  if constexpr (Count == 1) {
    return at(First);
  } else {
    constexpr int kLeft = kSerialReductions ? Count - 1 : Count / 2;
    const float2 left = tree_sum_of_pairs<kLeft, First>(at);
    const float2 right = tree_sum_of_pairs<Count - kLeft, First + kLeft>(at);
    return kSerialReductions ? float2{left.x + right.x + right.y, left.y} : add_pairs(left, right);
  }
}

// Here `at(i)` gives a pair of neighbours. It is called once for each i, in order.
template <int Pairs, class At>
EXT_DEVICE float tree_sum(At at) {
  const float2 sums = tree_sum_of_pairs<Pairs, 0>(at);
  return sums.x + sums.y;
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
