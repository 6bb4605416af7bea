// The experts' activation, where no GEMM's epilogue has it, and its backward.
#pragma once

#include "gemm/activation.cuh"
#include "moe/move_rows.cuh"

namespace ext::moe {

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

  EXT_DEVICE void take(int side, const Vectors values) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) stored(side * kVector + i) = values.of[i];
  }

  EXT_DEVICE void load(const Vectors* row, int vector, int vectors) {
#pragma unroll
    for (int side = 0; side <= Config::kGated; ++side)
      take(side, row[place(vector, vectors, side)]);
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
    const bool clamps_gate = Config::kClamps && gate[i] > limit;
    const bool clamps_up = Config::kClamps && Config::kGated && fabsf(up[i]) > limit;
    const Sloped function = Config::Function::of(clamps_gate ? limit : gate[i], alpha);
    const float factor =
        Config::kGated ? (clamps_up ? copysignf(limit, up[i]) : up[i]) + up_offset : 1;
    gate[i] = clamps_gate ? 0 : function.slope * factor, up[i] = clamps_up ? 0 : function.value;
    return function.value * factor;
  }

  // Takes result i's gradient as it would be with a router's weight of 1, and leaves the inputs'
  // in their place. Returns its term of the weight's gradient.
  EXT_DEVICE float differentiate(int i, const SwiGlu& constants, float d_result, float weight,
                                 float& weighted_result) {
    const float result = activate(i, constants);
    gate[i] *= weight * d_result, up[i] *= weight * d_result, weighted_result = weight * result;
    return d_result * result;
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
      for (int i = 0; i < Config::kVector; ++i)
        d_weight += values.differentiate(i, p.constants, d_results.of[i], weight, weighted[i]);
      values.store(p.d_inputs.row(row), vector, p.vectors);
      p.weighted_results.row(row)[vector] = rounded_vector<typename Config::Element>(weighted);
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      d_weight += __shfl_xor_sync(kAllLanes, d_weight, distance);
    if (threadIdx.x % 32 == 0) p.d_weights[choice] = d_weight;
  }
};

// For a GEMM's epilogue, which leaves terms of the weights' gradient. A thread adds a row's, in their
// order.
struct SumWeightGradient {
  struct Params {
    const float* terms;
    const int* choice_of;
    float* d_weights;
    u32 count, terms_per_row;
  };

  static EXT_DEVICE void run(const Params& p) {
    const u32 row = blockIdx.x * kRowThreads + threadIdx.x;
    if (row >= p.count) return;
    float sum = 0;
#pragma unroll 8
    for (u32 i = 0; i < p.terms_per_row; ++i) sum += p.terms[i64(i) * p.count + row];
    p.d_weights[min(p.choice_of[row], p.count - 1)] = sum;
  }
};

}  // namespace ext::moe
