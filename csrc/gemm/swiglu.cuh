// The activation that a grouped GEMM can apply to its results.
#pragma once

#include "common/ptx.cuh"

namespace ext {

// Of neighbouring columns (gate, up), after the bias. Without a limit, it is infinite.
struct SwiGlu {
  float alpha, limit, up_offset;

  // The comparisons let NaN through.
  EXT_DEVICE float operator()(float gate, float up) const {
    gate = gate > limit ? limit : gate;
    up = fabsf(up) > limit ? copysignf(limit, up) : up;
    return gate * fast_reciprocal(1 + fast_exp2(-alpha * kLog2E * gate)) * (up + up_offset);
  }
};

}  // namespace ext
