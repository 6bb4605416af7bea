// The epilogues that give Hopper's grouped GEMM an expert layer's activation, or its backward. They
// compute what moe/activation.cuh does.
#pragma once

#include "common/predicated.cuh"
#include "common/reduce.cuh"
#include "moe/activation.cuh"
#include "quant/fp8_quantize.cuh"
#include "sm80/ptx.cuh"
#include "sm90/grouped_epilogues.cuh"

namespace ext::sm90 {

// Gate and up alternate among the sums, however the weights are stored.
template <class Config>
struct ActivationSink : LoadsNothing {
  using Element = typename Config::Element;
  static constexpr int kPerStep = 2, kPerOutput = 1 + Config::kGated, kOutputs = 8 / kPerOutput;

  struct Params {
    u16* inputs;  // the activation's, with Config::kKeepsInputs: [rows, columns], in B's order
  };

  const GroupedProblem<Config>& problem;
  const Params& params;

  EXT_DEVICE ActivationSink(const GroupedProblem<Config>& problem, const Params& params, Shared&)
      : problem(problem), params(params) {}

  EXT_DEVICE void store(const VectorPlace& place, const u32 (&sums)[4]) const {
    const bool exists = place.has_row && place.column < problem.columns;
    if constexpr (Config::kKeepsInputs) keep(place, sums, exists);
    float results[kOutputs];
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      moe::GateAndUp<Config> pair = {{half_at<Element>(sums, kPerOutput * i)},
                                     {half_at<Element>(sums, kPerOutput * (i + 1) - 1)}};
      results[i] = pair.activate(0, problem.swiglu);
    }
    u32 words[4];
#pragma unroll
    for (int i = 0; i < kOutputs; i += 2) words[i / 2] = Element::pack(results[i], results[i + 1]);
    auto* target = problem.out + u64(place.line * problem.columns + place.column) / kPerOutput;
    if constexpr (Config::kGated) {
      store_pair_if(exists, reinterpret_cast<u32*>(target), words[0], words[1]);
    } else {
      store_16_bytes_if(exists, target, words);
    }
  }

  EXT_DEVICE void keep(const VectorPlace& place, const u32 (&sums)[4], bool exists) const {
    u16* row = params.inputs + place.line * problem.columns;
    if constexpr (Config::kSplitGate) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const u32 halves = side ? 0x7632 : 0x5410;
        store_pair_if(exists,
                      reinterpret_cast<u32*>(row + problem.stored_column(place.column + side)),
                      permute(sums[0], sums[1], halves), permute(sums[2], sums[3], halves));
      }
    } else {
      store_16_bytes_if(exists, row + place.column, sums);
    }
  }
};

// The sums are the results' gradient, as it would be with a router's weight of 1. The problem's
// `out` gets the weighted results. No load may hold up a step, so the activation's inputs come to L2
// with the tile, and to shared memory a step ahead.
template <class Config>
class ActivationBackwardSink {
  using Element = typename Config::Element;
  using Inputs = moe::GateAndUp<Config>;
  using Vectors = typename Inputs::Vectors;
  static constexpr int kSides = 1 + Config::kGated, kThreads = 2 * Config::kRows;

 public:
  static constexpr int kPerStep = 1;

  struct Params {
    const Vectors* inputs;
    Vectors* d_inputs;  // both are contiguous
    moe::ByChoice<typename Config::Weight> weights;
    const int* choice_of;
    float* d_weight_terms;  // [each 32 columns, rows]
  };

  struct Shared {
    Vectors inputs[2][kSides][kThreads];  // of the thread's two rows
  };

  EXT_DEVICE ActivationBackwardSink(const GroupedProblem<Config>& problem, const Params& params,
                                    Shared& shared)
      : problem_(problem), params_(params), shared_(shared) {}

  // Two lanes take a row.
  EXT_DEVICE void start(i64 line, int rows, int column) {
    const int row = thread_index() % 32 / 2, half = thread_index() % 2;
#pragma unroll
    for (int i = 0; i < Config::kColumns / 8; i += 8) {
      const int vector = column / 8 + i + (Config::kInterleaved ? 4 * half : 0);
      if (row < rows && vector < vectors())
        prefetch_to_l2(input(line + row, vector, Config::kInterleaved ? 0 : half % kSides));
    }
    const u32 count = problem_.schedule.groups.rows, own_row = min(u32(line) + row, count - 1);
    lanes_weight_ = params_.weights.at(min(params_.choice_of[own_row], count - 1));
  }

  EXT_DEVICE void fetch(const VectorPlace& place, bool is_wanted) const {
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      if (is_wanted && exists(place)) {
        sm80::copy_16_bytes(shared_address(&staged(place, side)),
                            input(place.line, place.column / 8, side), 16);
      }
    }
    sm80::commit_copies();
  }

  EXT_DEVICE void store(const VectorPlace& place, const u32 (&sums)[4]) const {
    const u32 row = place.line, vector = place.column / 8, count = problem_.schedule.groups.rows;
    const float weight = __shfl_sync(kAllLanes, float(lanes_weight_),
                                     2 * Fragment<16>::first_row() + 16 * place.own_row);
    sm80::await_copies<1>();
    Inputs values;
#pragma unroll
    for (int side = 0; side < kSides; ++side) values.take(side, staged(place, side));
    float weighted[8], term = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      term +=
          values.differentiate(i, problem_.swiglu, half_at<Element>(sums, i), weight, weighted[i]);
    term = quad_sum(exists(place) ? term : 0);
    float* terms = params_.d_weight_terms + u64(vector / 4) * count;
    store_if(place.has_row && vector % 4 == 0, reinterpret_cast<u32*>(terms + row),
             __float_as_uint(term));
    if (exists(place)) {
      const u64 first = u64(row) * vectors();
      values.store(params_.d_inputs + kSides * first, vector, vectors());
      reinterpret_cast<Vectors*>(problem_.out)[first + vector] = rounded_vector<Element>(weighted);
    }
  }

 private:
  EXT_DEVICE u32 vectors() const { return u32(problem_.columns) / 8; }

  EXT_DEVICE bool exists(const VectorPlace& place) const {
    return place.has_row && place.column < problem_.columns;
  }

  EXT_DEVICE Vectors& staged(const VectorPlace& place, int side) const {
    return shared_.inputs[place.own_row][side][thread_index()];
  }

  EXT_DEVICE const Vectors* input(u32 row, int vector, int side) const {
    return params_.inputs + u64(row) * (kSides * vectors()) +
           Inputs::place(vector, vectors(), side);
  }

  const GroupedProblem<Config>& problem_;
  const Params& params_;
  Shared& shared_;
  typename Config::Weight lanes_weight_;  // as it is loaded, so that nothing waits for it yet
};

// Leaves the activation's results as quant/fp8_quantize.cuh would, for the next FP8 GEMM.
template <class Config>
struct QuantizingEpilogue : StoresAtOnce {
  static constexpr int kPerOutput = 1 + Config::kGated;

  struct Params {
    u8* data;
    float* scales;
    int scale_stride;
  };

  const GroupedProblem<Config>& problem;
  const Params& params;

  EXT_DEVICE QuantizingEpilogue(const GroupedProblem<Config>& problem, const Params& params,
                                Shared&)
      : problem(problem), params(params) {}

  EXT_DEVICE void take(const GroupedTile& tile, int down, Fragment<256>& acc) const {
    problem.complete(tile, down, 0, acc);
#pragma unroll
    for (int block = 0; block < 2 / kPerOutput; ++block) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int row = down + acc.first_row() + 8 * r;
        const int first = tile.column / kPerOutput + 128 * block;
        store_block(tile.row + row, row < tile.rows, first,
                    [&](int i) { return acc.at(r, 32 * block + i); });
      }
    }
  }

  // A quad has the block's 128 results. sum(i) is the thread's sum i of their row.
  template <class Sum>
  EXT_DEVICE void store_block(int row, bool has_row, int first, Sum sum) const {
    const int quad_lane = thread_index() % 4, width = problem.columns / kPerOutput;
    float results[32], largest = 0;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      float largest_of_part = 0;
#pragma unroll
      for (int i = 8 * part; i < 8 * part + 8; ++i) {
        moe::GateAndUp<Config> pair = {{sum(kPerOutput * i)}, {sum(kPerOutput * (i + 1) - 1)}};
        results[i] = pair.activate(0, problem.swiglu);
        largest_of_part = max_or_nan(largest_of_part, fabsf(results[i]));
      }
      if (first + 32 * part < width) largest = max_or_nan(largest, largest_of_part);
    }
    largest = max_or_nan(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    largest = max_or_nan(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    const float scale = mx::fp8_block_scale(largest), inverse = flushed_reciprocal(scale);
    store_if(has_row && first < width && quad_lane == 0,
             reinterpret_cast<u32*>(params.scales + i64(first / 128) * params.scale_stride + row),
             __float_as_uint(scale));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* four = results + 16 * half + 4 * i;
        words[i] = e4m3::pack({four[0] * inverse, four[1] * inverse},
                              {four[2] * inverse, four[3] * inverse});
      }
      transpose_quad(words, quad_lane);
      put_in_order(words);
      const int column = first + 64 * half + 16 * quad_lane;
      store_16_bytes_if(has_row && column < width, params.data + i64(row) * width + column, words);
    }
  }

  // Word i is from lane i, whose results lie four apart if they are gated, and otherwise in pairs.
  static EXT_DEVICE void put_in_order(u32 (&words)[4]) {
    const u32 low = Config::kGated ? 0x5140 : 0x5410, high = Config::kGated ? 0x7362 : 0x7632;
    const u32 merged[] = {permute(words[0], words[1], low), permute(words[2], words[3], low),
                          permute(words[0], words[1], high), permute(words[2], words[3], high)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = Config::kGated
                     ? permute(merged[i / 2 * 2], merged[i / 2 * 2 + 1], i % 2 ? 0x7632 : 0x5410)
                     : merged[i];
    }
  }
};

template <class Config>
using ActivationEpilogue = DeferredEpilogue<Config, ActivationSink<Config>>;

template <class Config>
using ActivationBackwardEpilogue = DeferredEpilogue<Config, ActivationBackwardSink<Config>>;

}  // namespace ext::sm90
