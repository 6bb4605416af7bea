// Adds up the accumulators of a cluster that has split K (gemm/split_k.cuh), in its first CTA and in
// the order of the parts. A cluster has one tile at most.
#pragma once

#include "sm90/cluster.cuh"
#include "sm90/partial_sums.cuh"

namespace ext::sm90 {

// A thread of each of the Warps has up to Values.
template <int Ctas, int Warps, int Values>
class ClusterSum {
 public:
  static EXT_DEVICE bool is_first() { return blockIdx.x % Ctas == 0; }

  EXT_DEVICE void init() {
    if constexpr (Ctas > 1) {
      for (int warp = 0; warp < Warps; ++warp) received_[warp].init(1);
    }
  }

  template <int Count>
  EXT_DEVICE void add_to_first(float (&sums)[Count], int warp) {
    Barrier& received = received_[warp];
    if (!is_first()) {
#pragma unroll
      for (int i = 0; i < Count; i += 4) {
        const u32 words[] = {__float_as_uint(sums[i]), __float_as_uint(sums[i + 1]),
                             __float_as_uint(sums[i + 2]), __float_as_uint(sums[i + 3])};
        send_16_bytes(in_cta(0, shared_address(&parts_.at(blockIdx.x % Ctas, warp, i))), words,
                      in_cta(0, received.address()));
      }
      return;
    }
    if (elect_one()) received.arrive_expecting((Ctas - 1) * 32 * sizeof(sums));
    received.wait(0);
    parts_.add_to(sums, warp);
  }

 private:
  PartialSums<Ctas, Warps, Values> parts_;
  Buffers<Barrier, (Ctas > 1) * Warps> received_;
};

}  // namespace ext::sm90
