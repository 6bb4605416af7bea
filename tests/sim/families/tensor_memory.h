// Blackwell's tensor memory, and what orders the accesses to it.
//
// An instruction takes effect at once. For the checks it runs until it is awaited, so every moment
// of completion is covered.
#pragma once

#include "core/decoder.h"
#include "core/rule.h"

namespace sim {

// A block's.
class TensorMemory : public FamilyState {
 public:
  static constexpr int kLanes = 128, kColumns = 512;

  struct Place {
    explicit Place(u32 address);
    int lane, column;
  };

  static TensorMemory& of(Warp& warp) { return warp.block.states.get<TensorMemory>(); }

  u32 allocate(Warp& warp, u32 columns);
  void free(Warp& warp, u32 address, u32 columns);
  void forbid_allocations() { largest_allowed_ = 0; }
  void check_finished() const override;

  // Checks an access that lasts until `end`. The lanes come in whole groups of 16.
  void record(Warp& warp, Place first, int lanes, int columns, Use use, Event end,
              const Clock& known);

  u32 cells[kLanes][kColumns];

 private:
  std::map<u32, u32> allocations_;  // their columns, by their first
  u32 largest_allowed_ = kColumns;
  SharedHistory history_{kLanes / 16 * kColumns,
                         "512 x lane / 16 + column of tensor memory =", /*fences_reads=*/true};
};

// What a warp's tcgen05 instructions may rely on. Barriers add to it only by way of the fences.
class TensorOrder : public FamilyState {
 public:
  static TensorOrder& of(Warp& warp);

  void fence_before_barrier(Warp& warp) const { warp.clock.join(awaited); }
  void fence_after_barrier(Warp& warp) { known.join(warp.clock); }

  Clock known, awaited;
};

}  // namespace sim
