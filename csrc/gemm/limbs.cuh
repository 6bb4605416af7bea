// A GEMM of wide integers, as passes of 8-bit MMAs over K.
//
// A number is the sum of its limbs, limb i weighing 256^i. The highest limb in use is signed if the
// type is, and the others are not. Limbs i and j multiply into diagonal i + j, and diagonals beyond
// the result's width do not matter. They are taken from the highest down, shifting the accumulators
// by eight bits in between, so that one 32-bit accumulator is all that is live.
//
// In a 64-bit result, diagonals 7 to 4 may wrap and share the accumulator in that way. Diagonals 3
// to 0 have to be exact, so each is added to the result in memory, for every kExactK of K.
#pragma once

#include "common/ptx.cuh"

namespace ext {

constexpr int kHighestExactDiagonal = 3;
constexpr int kExactK = 8192;
static_assert((kHighestExactDiagonal + 1ll) * kExactK * 255 * 255 < 1ll << 31);

// What SplitLimbs found: a byte for each of its CTAs, with a bit for each limb that it needs.
struct LimbUse {
  static constexpr int kMostWords = 256;

  const u32* found;
  int words;

  // For a whole warp.
  template <class Value>
  EXT_DEVICE int count() const {
    if (sizeof(Value) == 1) return 1;
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < kMostWords; i += 32) bits |= found[min(i + threadIdx.x % 32, words - 1)];
    bits = __reduce_or_sync(kAllLanes, bits);
    return __popc(u8(bits | bits >> 8 | bits >> 16 | bits >> 24));
  }
};

struct LimbCounts {
  int a, b;
};

// A step is as much of K as a stage of shared memory holds.
struct Steps {
  int first, end;
};

struct Pass {
  int a_limb, b_limb;
  Steps steps;
  bool starts_diagonal, ends_diagonal;

  EXT_DEVICE int diagonal() const { return a_limb + b_limb; }
};

template <class Config, class Visit>
EXT_DEVICE void for_each_pass(LimbCounts limbs, Steps all, Visit visit) {
  constexpr int kDiagonals = sizeof(typename Config::Out);
  Steps steps = {all.first, all.first};
  do {
    steps.first = steps.end;
    steps.end = kDiagonals == 8 ? min(steps.end + kExactK / Config::kTileK, all.end) : all.end;
#pragma unroll 1
    for (int diagonal = min(limbs.a + limbs.b - 1, kDiagonals); diagonal--;) {
      const int first = max(diagonal - limbs.b + 1, 0), last = min(diagonal, limbs.a - 1);
#pragma unroll 1
      for (int i = first; i <= last; ++i)
        visit(Pass{i, diagonal - i, steps, i == first, i == last});
    }
  } while (steps.end < all.end);
}

// Calls visit with a value of the limb's type.
template <class Value, class Visit>
EXT_DEVICE void with_limb_type(bool is_highest, Visit visit) {
  if constexpr (!kIsSigned<Value>) {
    visit(u8());
  } else if constexpr (sizeof(Value) == 1) {
    visit(i8());
  } else {
    is_highest ? visit(i8()) : visit(u8());
  }
}

// Calls visit(a, b) with values of the types of a pass's limbs.
template <class Config, class Visit>
EXT_DEVICE void with_limb_types(LimbCounts limbs, const Pass& pass, Visit visit) {
  with_limb_type<typename Config::ElementA>(pass.a_limb == limbs.a - 1, [&](auto a) {
    with_limb_type<typename Config::ElementB>(pass.b_limb == limbs.b - 1,
                                              [&](auto b) { visit(a, b); });
  });
}

}  // namespace ext
