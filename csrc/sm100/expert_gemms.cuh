// The two GEMMs of an expert layer that have its activation as their epilogue: the first of the
// forward, and the first of the backward. They are grouped_gemm.cuh's, and compute what
// moe/activation.cuh does, but from sums that are not rounded first.
#pragma once

#include "common/predicated.cuh"
#include "moe/activation.cuh"
#include "sm100/grouped_gemm.cuh"

namespace ext::sm100 {

template <class Config>
struct ActivationEpilogue {
  u16* inputs;  // the activation's, with Config::kKeepsInputs: [rows, columns], in B's order

  EXT_DEVICE void store(const GroupedProblem<Config>& problem, const GroupedTile& tile, int down,
                        int across, WholeRow<32>& acc) const {
    const ResultColumn<Config> own(problem, tile, down, across);
    own.add_bias(acc);
    if constexpr (Config::kKeepsInputs) {
      u16* target = inputs + own.first_row() * problem.columns + problem.stored_column(own.column);
      acc.for_each([&](float sum, int, int row) {
        store_if(row < own.rows(), target + i64(row) * problem.columns,
                 rounded_bits<typename Config::Out>(sum));
      });
    }
    own.store(acc, [&](float gate, float up) {
      return moe::GateAndUp<Config>{{gate}, {up}}.activate(0, problem.swiglu);
    });
  }
};

template <class Config>
struct ActivatedGemm {
  using Gemm = GroupedGemm<Config, ActivationEpilogue<Config>>;
  using Params = typename Gemm::Params;

  static EXT_DEVICE void run(const Params& params) { Gemm::run(params); }
};

// The sums are the results' gradient, as it would be with a router's weight of 1. The problem's
// `out` gets the weighted results.
template <class Config>
struct ActivationBackwardEpilogue {
  using Element = typename Config::Element;
  using Inputs = moe::GateAndUp<Config>;
  static constexpr int kHeldRows = 16;  // whose loads are under way together

  const Element* inputs;
  u16* d_inputs;  // both are contiguous
  moe::ByChoice<typename Config::Weight> weights;
  const int* choice_of;
  float* d_weight_terms;  // [each 32 columns, rows]

  EXT_DEVICE void store(const GroupedProblem<Config>& problem, const GroupedTile& tile, int down,
                        int across, WholeRow<32>& acc) const {
    const ResultColumn<Config> own(problem, tile, down, across);
    const u32 count = problem.schedule.groups.rows;
    const float lanes_weight = weights.at(min(choice_of[own.lanes_row()], count - 1));
    const int width = problem.columns, input_width = (1 + Config::kGated) * width;
    const int to_up = Config::kInterleaved ? 1 : width;
    const i64 first_gate = own.first_row() * input_width + Inputs::place(own.column, width, 0);
    const Element* gate = inputs + first_gate;
    u16* d_gate = d_inputs + first_gate;
    u16* weighted = reinterpret_cast<u16*>(problem.out) + own.first_row() * width + own.column;
#pragma unroll
    for (int first = 0; first < 32; first += kHeldRows) {
      Inputs held[kHeldRows] = {};
#pragma unroll
      for (int i = 0; i < kHeldRows; ++i, gate += input_width) {
        if (first + i < own.rows()) held[i].gate[0] = gate[0];
        if (Config::kGated && first + i < own.rows()) held[i].up[0] = gate[to_up];
      }
#pragma unroll
      for (int i = 0; i < kHeldRows; ++i, d_gate += input_width, weighted += width) {
        const bool exists = first + i < own.rows();
        float& d_result = acc.values[first + i];
        const float weight = __shfl_sync(kAllLanes, lanes_weight, first + i);
        const float result = held[i].activate(0, problem.swiglu), factor = weight * d_result;
        store_if(exists, weighted, rounded_bits<Element>(weight * result));
        store_if(exists, d_gate, rounded_bits<Element>(held[i].gate[0] * factor));
        if (Config::kGated)
          store_if(exists, d_gate + to_up, rounded_bits<Element>(held[i].up[0] * factor));
        d_result = exists ? d_result * result : 0;
      }
    }
    const float term = sum_over_lanes(acc);
    if (down + thread_index() % 32 < tile.rows)
      d_weight_terms[i64(own.column / 32) * count + own.lanes_row()] = term;
  }

  // Lane i gets the sum of every lane's value i. Each round halves what a lane holds.
  static EXT_DEVICE float sum_over_lanes(WholeRow<32>& terms) {
#pragma unroll
    for (int half = 16; half > 0; half /= 2) {
      const bool keeps_upper = thread_index() & half;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const float lower = terms.values[i], upper = terms.values[i + half];
        terms.values[i] = (keeps_upper ? upper : lower) +
                          __shfl_xor_sync(kAllLanes, keeps_upper ? lower : upper, half);
      }
    }
    return terms.values[0];
  }
};

template <class Config>
struct ActivatedGemmBackward {
  using Gemm = GroupedGemm<Config, ActivationBackwardEpilogue<Config>>;
  using Params = typename Gemm::Params;

  static EXT_DEVICE void run(const Params& params) { Gemm::run(params); }
};

}  // namespace ext::sm100
