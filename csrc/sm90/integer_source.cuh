// How the inputs of a persistent integer GEMM reach shared memory.
#pragma once

#include "common/strided.cuh"
#include "sm90/ptx.cuh"

namespace ext::sm90 {

// The map's dimensions are K, rows, limbs and batches.
template <int BatchDims>
struct IntegerSource {
  TensorMap map;
  BatchStrides<BatchDims> batch_steps;
  int box_rows, leaves_l2_first;
};

// For a whole warp: copies the scales and the bias of each of the kernel's tiles.
template <class Kernel, class Config>
EXT_DEVICE void stage_scales(const typename Kernel::Problem& problem,
                             typename Kernel::Shared& shared) {
  if constexpr (Config::kScaled) {
    u32 n = 0;
    Kernel::for_each_tile(problem, [&](const typename Kernel::Corner& tile) {
      shared.scale_pipeline.wait_empty(n);
      shared.scales[0].template fill<32>(problem, tile);
      shared.scale_pipeline.full(n++).arrive_as_warp();
    });
  }
}

}  // namespace ext::sm90
