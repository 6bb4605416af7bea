// Hopper's instructions: mbarriers, TMA, register reallocation, and the ordering of wgmma.
#pragma once

#include "common/ptx.cuh"
#include "sm90/wgmma.cuh"

namespace ext::sm90 {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// True in one lane of a converged warp.
EXT_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

class Barrier {
 public:
  EXT_DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  EXT_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // One arrival that speaks for every lane of the warp. It is predicated: a branch costs more.
  EXT_DEVICE void arrive_as_warp(bool condition = true) {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address()),
        "r"(u32(condition && threadIdx.x % 32 == 0))
        : "memory");
  }

  // An arrival of this thread, once all its cp.async so far are complete.
  EXT_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  EXT_DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  EXT_DEVICE void expect(u32 bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity. On a new barrier, parity 1 has just ended.
  EXT_DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  EXT_DEVICE u32 address() const { return shared_address(this); }

 private:
  u64 state_;
};

// Makes initialised barriers visible to TMA.
EXT_DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

template <int Id, int Threads>
EXT_DEVICE void named_barrier_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(Id), "n"(Threads) : "memory");
}

// These choose between two named barriers by a predicate, which spares a register for the number.
template <int Id, int OtherId, int Threads>
EXT_DEVICE void named_barrier_sync(bool other) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @!p bar.sync %1, %3; @p bar.sync %2, %3; }" ::"r"(
          u32(other)),
      "n"(Id), "n"(OtherId), "n"(Threads)
      : "memory");
}

template <int Id, int OtherId, int Threads>
EXT_DEVICE void named_barrier_arrive(bool other) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @!p bar.arrive %1, %3; @p bar.arrive %2, %3; }" ::"r"(
          u32(other)),
      "n"(Id), "n"(OtherId), "n"(Threads)
      : "memory");
}

// Coordinates run innermost first. What lies outside the tensor is read as zero.
EXT_DEVICE void tma_load(u32 target, const TensorMap& map, Barrier& done, int x, int y, int z,
                         int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(target),
      "l"(&map), "r"(done.address()), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

EXT_DEVICE void tma_load(u32 target, const TensorMap& map, Barrier& done, int x, int y, int z,
                         int w, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(target),
      "l"(&map), "r"(done.address()), "r"(x), "r"(y), "r"(z), "r"(w), "l"(policy.bits)
      : "memory");
}

// What lies outside the tensor is left out.
EXT_DEVICE void tma_store(const TensorMap& map, u32 source, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&map),
      "r"(source), "r"(x), "r"(y), "r"(z)
      : "memory");
}

EXT_DEVICE void tma_prefetch(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

EXT_DEVICE void tma_prefetch(const TensorMap& map, int x, int y, int z, int w, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          &map),
      "r"(x), "r"(y), "r"(z), "r"(w), "l"(policy.bits)
      : "memory");
}

EXT_DEVICE void bulk_load(void* target, const void* source, u32 bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(done.address())
      : "memory");
}

// Adds floats in shared memory to those in global memory.
EXT_DEVICE void bulk_add(void* target, const void* source, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
}

EXT_DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int GroupsLeftRunning = 0>
EXT_DEVICE void bulk_wait_for_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(GroupsLeftRunning) : "memory");
}

// Orders TMA and wgmma after the loads and stores of shared memory that this thread knows of.
EXT_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four 8 x 8 matrices. Lanes 8i to 8i + 7 give the addresses of the rows of words[i].
EXT_DEVICE void store_matrices(u32 address, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

template <int Registers>
EXT_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
EXT_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// The compiler does not know that wgmma is asynchronous: fence its registers beside these.
EXT_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
EXT_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int GroupsLeftRunning>
EXT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(GroupsLeftRunning) : "memory");
}

}  // namespace ext::sm90
