// Split-K for a dense GEMM that has too few tiles to fill the GPU.
//
// Neighbouring CTAs take the same tiles, and each a part of K. They store their sums in fp32, as
// [splits, rows, columns], and sum_k_splits.cuh finishes the result.
#pragma once

#include "gemm/grouped_scheduler.cuh"

namespace ext {

// A part has whole steps of StepK, except at the end of K. It may be empty.
template <bool Active, int StepK>
struct SplitK {
  static constexpr int kSharingCtas = Active ? kOneForEachSplit : 1;

  template <class Problem>
  static EXT_DEVICE int first_step(const Problem& problem) {
    return Active ? index(problem.schedule) * steps(problem) : 0;
  }

  // Of this CTA's part.
  template <class Problem>
  static EXT_DEVICE int k_size(const Problem& problem) {
    if constexpr (!Active) return problem.k_size;
    return min(max(problem.k_size - first_step(problem) * StepK, 0), steps(problem) * StepK);
  }

  // Moves a tile to where this CTA stores it.
  static EXT_DEVICE GroupedTile stored(GroupedTile tile, const GroupedSchedule& schedule) {
    if constexpr (Active) tile.row += index(schedule) * schedule.groups.rows;
    return tile;
  }

 private:
  static EXT_DEVICE int index(const GroupedSchedule& schedule) {
    return blockIdx.x % schedule.splits;
  }

  template <class Problem>
  static EXT_DEVICE int steps(const Problem& problem) {
    return ceil_div(problem.k_size, problem.schedule.splits * StepK);
  }
};

}  // namespace ext
