// The experts' activation, where no GEMM's epilogue has it, and its backward.
#pragma once

#include "gemm/swiglu.cuh"
#include "moe/move_rows.cuh"

namespace ext::moe {

struct Sloped {
  float value, slope;
};

// x sigmoid(y), for a y whose slope is that.
EXT_DEVICE Sloped times_sigmoid(float x, float y, float y_slope) {
  const float sigmoid = fast_reciprocal(1 + fast_exp2(-kLog2E * y));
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

// The gate's and up's values for one vector of results. Without kGated there is only the first.
template <class Config>
struct GateAndUp {
  static constexpr int kVector = Config::kVector;
  using Vectors = Vector<typename Config::Element, kVector>;

  float gate[kVector], up[kVector];

  static EXT_DEVICE int place(int vector, int vectors, int side) {
    return Config::kInterleaved ? 2 * vector + side : vector + side * vectors;
  }

  // Of the two vectors' values as they are stored.
  EXT_DEVICE float& stored(int i) {
    return Config::kInterleaved ? (i % 2 ? up : gate)[i / 2]
                                : (i / kVector ? up : gate)[i % kVector];
  }

  EXT_DEVICE void load(const Vectors* row, int vector, int vectors) {
#pragma unroll
    for (int side = 0; side <= Config::kGated; ++side) {
      const Vectors values = row[place(vector, vectors, side)];
#pragma unroll
      for (int i = 0; i < kVector; ++i) stored(side * kVector + i) = values.of[i];
    }
  }

  EXT_DEVICE void store(Vectors* row, int vector, int vectors) {
#pragma unroll
    for (int side = 0; side <= Config::kGated; ++side) {
      float values[kVector];
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = stored(side * kVector + i);
      row[place(vector, vectors, side)] = rounded_vector<typename Config::Element>(values);
    }
  }

  // Returns result i, and leaves its slopes in place of its inputs. The comparisons let NaN through.
  EXT_DEVICE float activate(int i, const SwiGlu& constants) {
    const auto [alpha, limit, up_offset] = constants;
    const bool clamps_gate = gate[i] > limit, clamps_up = Config::kGated && fabsf(up[i]) > limit;
    const Sloped function = Config::Function::of(clamps_gate ? limit : gate[i], alpha);
    const float factor =
        Config::kGated ? (clamps_up ? copysignf(limit, up[i]) : up[i]) + up_offset : 1;
    gate[i] = clamps_gate ? 0 : function.slope * factor, up[i] = clamps_up ? 0 : function.value;
    return function.value * factor;
  }
};

template <class Config>
struct Activate {
  struct Params {
    ElementRows<Config> inputs, results;
    SwiGlu constants;
    int vectors;  // of a row of results
  };

  static EXT_DEVICE void run(const Params& p) {
    const VectorPlace place(p.vectors);
    if (place.vector >= p.vectors) return;
    GateAndUp<Config> inputs;
    inputs.load(p.inputs.row(place.row), place.vector, p.vectors);
    float results[Config::kVector];
#pragma unroll
    for (int i = 0; i < Config::kVector; ++i) results[i] = inputs.activate(i, p.constants);
    p.results.row(place.row)[place.vector] = rounded_vector<typename Config::Element>(results);
  }
};

// Takes the results' gradient as it would be with a router's weight of 1. Gives the inputs'
// gradient, the weighted results, and the weight's gradient. A warp takes a row.
template <class Config>
struct ActivateBackward {
  struct Params {
    ElementRows<Config> inputs, d_results, d_inputs, weighted_results;
    ByChoice<typename Config::Weight> weights;
    const int* choice_of;
    float* d_weights;
    SwiGlu constants;
    u32 count, vectors;
  };

  static EXT_DEVICE void run(const Params& p) {
    const u32 row = blockIdx.x * (kRowThreads / 32) + threadIdx.x / 32;
    if (row >= p.count) return;
    const u32 choice = min(p.choice_of[row], p.count - 1);
    const float weight = p.weights.at(choice);
    float d_weight = 0;
    for (u32 vector = threadIdx.x % 32; vector < p.vectors; vector += 32) {
      GateAndUp<Config> values;
      values.load(p.inputs.row(row), vector, p.vectors);
      const auto d_results = p.d_results.row(row)[vector];
      float weighted[Config::kVector];
#pragma unroll
      for (int i = 0; i < Config::kVector; ++i) {
        const float result = values.activate(i, p.constants), d_result = d_results.of[i];
        d_weight = fmaf(d_result, result, d_weight), weighted[i] = weight * result;
        values.gate[i] *= weight * d_result, values.up[i] *= weight * d_result;
      }
      values.store(p.d_inputs.row(row), vector, p.vectors);
      p.weighted_results.row(row)[vector] = rounded_vector<typename Config::Element>(weighted);
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      d_weight += __shfl_xor_sync(kAllLanes, d_weight, distance);
    if (threadIdx.x % 32 == 0) p.d_weights[choice] = d_weight;
  }
};

}  // namespace ext::moe
