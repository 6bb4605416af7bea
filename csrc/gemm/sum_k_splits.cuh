// Adds up the parts of split_k.cuh in their order, and applies the GEMM's epilogue.
#pragma once

#include "common/groups.cuh"
#include "common/predicated.cuh"
#include "gemm/activation.cuh"

namespace ext {

// A thread takes one element of the result.
template <class Config>
struct SumKSplits {
  using Out = typename Config::Out;
  static constexpr int kPerOutput = Config::kGated ? 2 : 1;

  struct Params {
    const float* parts;
    const int* end;  // of the one group's rows
    const typename Config::Bias* bias;
    i64 bias_stride;
    Out* out;
    SwiGlu swiglu;
    u32 rows, columns, splits;
  };

  static EXT_DEVICE void run(const Params& p) {
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x, first = index * kPerOutput;
    if (first >= p.rows * p.columns) return;
    float sums[kPerOutput] = {};
#pragma unroll
    for (int i = 0; i < kPerOutput; ++i) {
#pragma unroll 4
      for (u32 split = 0; split < p.splits; ++split)
        sums[i] += p.parts[split * p.rows * p.columns + first + i];
      if constexpr (Config::kBias) {
        if (int(first / p.columns) < *p.end)
          sums[i] += float(p.bias[(first % p.columns + i) * p.bias_stride]);
      }
    }
    const float result = Config::kActivated
                             ? p.swiglu.template with<typename Config::Function, Config::kGated>(
                                   sums[0], sums[kPerOutput - 1])
                             : sums[0];
    reinterpret_cast<Unsigned<sizeof(Out)>*>(p.out)[index] = rounded_bits<Out>(result);
  }
};

}  // namespace ext
