// Finds accesses to shared memory that nothing orders, whichever schedule happened to run.
//
// An agent is a warp, or a source of asynchronous accesses, such as a warp's wgmmas. Each access
// is stamped with an event of its agent. A clock says which events its holder has waited for, and
// barriers pass clocks on. Two accesses conflict unless the later one's clock has seen the earlier.
#pragma once

#include <vector>

#include "core/types.h"

namespace sim {

struct Event {
  u32 agent = 0, time = 0;
  bool operator==(const Event&) const = default;
};

class Clock {
 public:
  bool has_seen(Event event) const { return at(seen_, event.agent) >= event.time; }
  // Whether a proxy fence lies between the event and now.
  bool has_fenced(Event event) const { return at(fenced_, event.agent) >= event.time; }

  void see(Event event);
  void fence() { fenced_ = seen_; }
  void join(const Clock& other);

 private:
  static u32 at(const std::vector<u32>& times, u32 agent) {
    return agent < times.size() ? times[agent] : 0;
  }

  std::vector<u32> seen_, fenced_;
};

// A store of the value that is there already is kRewrite. Compilers emit those from many warps.
enum class Use : u8 { kRead, kWrite, kRewrite, kAtomic };

// cp.async is asynchronous, but only TMA and wgmma go through the asynchronous proxy.
enum class Route : u8 { kDirect, kDeferred, kAsyncProxy };

struct Access {
  Event event;  // that marks its end
  int line;
  u16 warp;
  Use use;
  Route route;
};

class SharedHistory {
 public:
  // `name` stands before an address in a report. With `fences_reads`, the asynchronous proxy may
  // overwrite what was read in the ordinary way only after a proxy fence.
  SharedHistory(u32 bytes, const char* name, bool fences_reads)
      : name_(name), fences_reads_(fences_reads), pieces_((bytes + 15) / 16) {}

  // Throws if the access conflicts with an earlier one. `clock` is that of the issuing warp.
  void record(u32 address, u32 size, const Access& access, const Clock& clock);

 private:
  struct Entry {
    Access access;
    u16 bytes;  // a bit for each byte of the piece
  };

  // Of 16 bytes. Atomic accesses count as writes.
  struct Piece {
    std::vector<Entry> reads, writes;
  };

  const char* name_;
  bool fences_reads_;
  std::vector<Piece> pieces_;
};

}  // namespace sim
