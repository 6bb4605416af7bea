// Divides an accumulator that is too wide for one warp's registers between two.
#pragma once

#include "common/fragment.cuh"

namespace ext {

template <int First, int Dim>
struct ColumnRange {
  static constexpr int kFirst = First, kDim = Dim, kColumns = round_up(Dim, 16);
};

// The first slice is the wider, and has whole swizzle atoms.
template <int Dim, int Slices>
struct ColumnSlices {
  static constexpr int kHalf = ceil_div(Dim, 128) * 64;
  static constexpr int kWidth = Slices == 1 || Dim < kHalf ? Dim : kHalf;

  using First = ColumnRange<0, kWidth>;
  using Second = ColumnRange<kWidth, Dim - kWidth>;
  using Accumulator = Fragment<First::kColumns>;

  // Calls visit(range, accumulators), with those cut to the slice's width.
  template <int Count, class Visit>
  static EXT_DEVICE void with_own(bool is_second, Accumulator (&acc)[Count], Visit visit) {
    if (Slices == 1 || !is_second) {
      visit(First(), acc);
    } else if constexpr (Second::kDim > 0) {
      static_assert(Count == 1);
      visit(Second(), reinterpret_cast<Fragment<Second::kColumns>(&)[1]>(acc));
    }
  }
};

}  // namespace ext
