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
  } else if constexpr (kHasPackedArithmetic && Count % 2 == 0) {
    return fmaxf(tree_max<Count - 1, First>(at), at(First + Count - 1));
  } else {
    // Parts of odd length take only three-input steps.
    constexpr int kThird = kHasPackedArithmetic ? Count / 3 | 1 : Count / 3;
    return max3(tree_max<kThird, First>(at), tree_max<kThird, First + kThird>(at),
                tree_max<Count - 2 * kThird, First + 2 * kThird>(at));
  }
}

template <int Count, int First = 0, class At>
EXT_DEVICE auto tree_add(At at) {
  if constexpr (Count == 1) {
    return at(First);
  } else {
    const auto left = tree_add<Count / 2, First>(at);
    return add(left, tree_add<Count - Count / 2, First + Count / 2>(at));
  }
}

// Here `at(i)` gives a pair of neighbours. It is called once for each i, in order.
template <int Pairs, class At>
EXT_DEVICE float tree_sum(At at) {
  const auto both = [](float2 pair) { return pair.x + pair.y; };
  if constexpr (kSerialReductions) {
    float sum = both(at(0));
#pragma unroll
    for (int i = 1; i < Pairs; ++i) {
      const float2 pair = at(i);
      sum = sum + pair.x + pair.y;
    }
    return sum;
  } else if constexpr (kHasPackedArithmetic) {
    return both(tree_add<Pairs>(at));
  } else {
    // Neighbours first: two separate trees would keep half of the values waiting in registers.
    return tree_add<Pairs>([&](int i) { return both(at(i)); });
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
