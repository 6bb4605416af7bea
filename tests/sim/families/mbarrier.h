// An mbarrier, for the families whose instructions complete on one.
#pragma once

#include "core/machine.h"

namespace sim {

class Mbarrier {
 public:
  // Throws unless an mbarrier was initialised at that shared address.
  static Mbarrier& at(Warp& warp, u32 address);

  Mbarrier(u32 agent, i64 arrivals) : agent_(agent), expected_(arrivals), missing_(arrivals) {}

  void arrive(Warp& warp, i64 count);
  void arrive(const Clock& known, i64 count);
  void expect_bytes(i64 bytes) { bytes_ += bytes; }
  bool try_wait(Warp& warp, u32 parity) const;

  // The end of the current phase, which is also that of a copy that starts now.
  Event phase_end() const { return {agent_, phase_ + 1}; }
  void complete_bytes(Event copy_end, i64 bytes);

 private:
  void end_phase_if_complete();

  u32 agent_, phase_ = 0;
  i64 expected_, missing_, bytes_ = 0;
  Clock arrivals_, ended_;
};

}  // namespace sim
