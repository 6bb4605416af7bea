// From Hopper on, a kernel's CTAs may start while the kernel before it in the stream still runs
// (programmatic dependent launch). That hides the time between two launches.
#pragma once

#include "common/ptx.cuh"

namespace ext {

// Returns once the previous kernel has finished and its writes are visible.
EXT_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every CTA has come here.
EXT_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

EXT_DEVICE void follow_previous_kernel() {
  await_previous_kernel();
  release_next_kernel();
}

// TMA would otherwise fetch one after the other, each on its first use.
template <int... Offsets>
EXT_DEVICE void prefetch_tensor_maps(const void* params) {
  [[maybe_unused]] const auto prefetch = [&](int offset) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(static_cast<const u8*>(params) + offset)
                 : "memory");
  };
  if (threadIdx.x == 0) (prefetch(Offsets), ...);
}

template <class Kernel, int... TensorMapOffsets>
EXT_DEVICE void run_after_previous(const typename Kernel::Params& params) {
  prefetch_tensor_maps<TensorMapOffsets...>(&params);
  follow_previous_kernel();
  Kernel::run(params);
}

// For a kernel that has something to do first, and then calls follow_previous_kernel itself.
template <class Kernel, int... TensorMapOffsets>
EXT_DEVICE void run_ahead_of_previous(const typename Kernel::Params& params) {
  prefetch_tensor_maps<TensorMapOffsets...>(&params);
  Kernel::run(params);
}

// For a kernel that shares only its inputs with the previous one, which has waited for those.
template <class Kernel, int... TensorMapOffsets>
EXT_DEVICE void run_beside_previous(const typename Kernel::Params& params) {
  release_next_kernel();
  prefetch_tensor_maps<TensorMapOffsets...>(&params);
  Kernel::run(params);
  if (blockIdx.x == 0) await_previous_kernel();  // the next one waits for this one alone
}

}  // namespace ext
