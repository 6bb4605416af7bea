// Blackwell's tensor memory, and what orders the accesses to it.
//
// An instruction takes effect at once. For the checks it runs until it is awaited, so every moment
// of completion is covered.
#pragma once

#include <optional>

#include "core/decoder.h"
#include "core/rule.h"

namespace sim {

// Returns the number of blocks that an instruction is for.
inline int take_cta_group(Decoder& d) {
  return d.take_one({"cta_group::1", "cta_group::2"}).back() - '0';
}

// A block's.
class TensorMemory : public FamilyState {
 public:
  static constexpr int kLanes = 128, kColumns = 512;

  struct Place {
    explicit Place(u32 address);
    int lane, column;
  };

  static TensorMemory& of(Block& block) { return block.states.get<TensorMemory>(); }

  // With two sides, the same warp of the peer has to do the same, and the address goes to `slot`.
  void allocate(Warp& warp, u32 slot, u32 columns, int sides);
  void free(Warp& warp, u32 address, u32 columns, int sides);
  int sides() const { return sides_; }
  void forbid_allocations() { largest_allowed_ = 0; }
  void check_finished() const override;

  // Checks an access that lasts until `end`. The lanes come in whole groups of 16.
  void record(Warp& warp, Place first, int lanes, int columns, Use use, Event end,
              const Clock& known);

  u32 cells[kLanes][kColumns];

 private:
  // A pair makes only one allocation here.
  struct PairRequest {
    int warp;
    u32 slot, columns;
    Event made;
  };

  u32 place(const Warp& warp, u32 columns);
  void remember(Warp& warp, Place first, int lanes, int columns, Use use, Event end,
                const Clock& known);

  int sides_ = 1;
  std::optional<PairRequest> request_;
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
