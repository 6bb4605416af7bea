// Split-K for a GEMM that has too few tiles to fill the GPU.
//
// Neighbouring CTAs take the same tiles, and each a part of K. They store their sums in fp32, as
// [splits, rows, columns], and sum_k_splits.cuh finishes the result. Or they are a cluster, and add
// them up themselves (sm90/cluster_sum.cuh).
#pragma once

#include "gemm/grouped_scheduler.cuh"

namespace ext {

// A part has whole steps of StepK, except at the end of K. It is empty only if there are fewer steps than parts.
template <bool Active, int StepK, bool InCluster = false>
struct SplitK {
  static constexpr int kSharingCtas = Active ? kOneForEachSplit : 1;

  template <class Problem>
  static EXT_DEVICE int first_step(const Problem& problem) {
    return Active ? start_of(problem, index(problem.schedule)) : 0;
  }

  // Of this CTA's part.
  template <class Problem>
  static EXT_DEVICE int k_size(const Problem& problem) {
    if constexpr (!Active) return problem.k_size;
    const int end = start_of(problem, index(problem.schedule) + 1) * StepK;
    return min(end, problem.k_size) - first_step(problem) * StepK;
  }

  // Moves a tile to where this CTA stores it.
  static EXT_DEVICE GroupedTile stored(GroupedTile tile, const GroupedSchedule& schedule) {
    if constexpr (Active && !InCluster) tile.row += index(schedule) * schedule.groups.rows;
    return tile;
  }

 private:
  static EXT_DEVICE int index(const GroupedSchedule& schedule) {
    return blockIdx.x % schedule.splits;
  }

  template <class Problem>
  static EXT_DEVICE int start_of(const Problem& problem, int part) {
    return ceil_div(problem.k_size, StepK) * part / problem.schedule.splits;
  }
};

}  // namespace ext
