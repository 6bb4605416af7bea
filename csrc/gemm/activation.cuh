// The activations that a grouped GEMM can apply to its results. Each gives its slope too.
#pragma once

#include "common/ptx.cuh"

namespace ext {

struct Sloped {
  float value, slope;
};

// x sigmoid(y), for a y whose slope is that.
EXT_DEVICE Sloped times_sigmoid(float x, float y, float y_slope) {
  const float sigmoid = flushed_reciprocal(1 + fast_exp2(-kLog2E * y));
  return {x * sigmoid, fmaf(x * sigmoid * (1 - sigmoid), y_slope, sigmoid)};
}

struct Silu {
  static EXT_DEVICE Sloped of(float x, float alpha) { return times_sigmoid(x, alpha * x, alpha); }
};

struct Gelu {
  static EXT_DEVICE Sloped of(float x, float) {
    const float cdf = 0.5f * erfcf(-0.70710678f * x);
    return {x * cdf, fmaf(x * 0.39894228f, fast_exp2(-0.5f * kLog2E * x * x), cdf)};
  }
};

struct GeluTanh {
  static EXT_DEVICE Sloped of(float x, float) {
    constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
    return times_sigmoid(x, x * fmaf(kCubic * x, x, kLinear), fmaf(3 * kCubic * x, x, kLinear));
  }
};

struct Relu2 {
  static EXT_DEVICE Sloped of(float x, float) {
    const float positive = x < 0 ? 0 : x;
    return {positive * positive, 2 * positive};
  }
};

// Of neighbouring columns (gate, up), after the bias. Without a limit, it is infinite.
struct SwiGlu {
  float alpha, limit, up_offset;

  // The comparisons let NaN through.
  template <class Function, bool Gated>
  EXT_DEVICE float with(float gate, float up) const {
    const float value = Function::of(gate > limit ? limit : gate, alpha).value;
    return Gated ? value * ((fabsf(up) > limit ? copysignf(limit, up) : up) + up_offset) : value;
  }

  EXT_DEVICE float operator()(float gate, float up) const { return with<Silu, true>(gate, up); }
};

}  // namespace ext
