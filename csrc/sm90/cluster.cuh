// What the CTAs of a cluster do together.
#pragma once

#include "common/predicated.cuh"
#include "sm90/ptx.cuh"

namespace ext::sm90 {

// Of all threads that have not ended. Publishing their stores costs a fence over the whole GPU.
template <bool PublishesStores = false>
EXT_DEVICE void sync_cluster() {
  if constexpr (PublishesStores) {
    asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
  } else {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of another CTA.
EXT_DEVICE u32 in_cta(u32 rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

EXT_DEVICE uint4 load_from_cta(u32 rank, const uint4& place) {
  uint4 words;
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(in_cta(rank, shared_address(&place)))
               : "memory");
  return words;
}

// These take a barrier's address from in_cta.
EXT_DEVICE void arrive_remotely_if(bool condition, u32 barrier) {
  asm volatile(EXT_GUARDED(1, "mbarrier.arrive.shared::cluster.b64 _, [%0]")
               :
               : "r"(barrier), "r"(u32(condition))
               : "memory");
}

EXT_DEVICE void arrive_remotely_as_warp(u32 barrier, bool condition) {
  __syncwarp();
  arrive_remotely_if(condition && threadIdx.x % 32 == 0, barrier);
}

EXT_DEVICE void arrive_remotely_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
               "r"(bytes)
               : "memory");
}

// One arrival in each of two CTAs, which speaks for every lane of the warp.
EXT_DEVICE void arrive_in_both_ctas(Barrier& barrier, bool condition) {
  const u32 lane = threadIdx.x % 32;
  __syncwarp();
  const u32 own = in_cta(lane % 2, barrier.address());
  arrive_remotely_if(condition && lane < 2, own);
}

// Stores in another CTA, and counts the bytes on a barrier there. Both addresses are from in_cta.
EXT_DEVICE void send_16_bytes(u32 target, const u32 (&words)[4], u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(target),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(barrier)
      : "memory");
}

// As tma_load, to the same place and barrier in both blocks of a pair.
EXT_DEVICE void tma_load_multicast(u32 target, const TensorMap& map, Barrier& done, int x, int y,
                                   int z, int w, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7, %8;" ::"r"(
          target),
      "l"(&map), "r"(done.address()), "r"(x), "r"(y), "r"(z), "r"(w), "h"(u16(3)), "l"(policy.bits)
      : "memory");
}

}  // namespace ext::sm90
