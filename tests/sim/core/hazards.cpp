#include "core/hazards.h"

namespace sim {
namespace {

void take_later(std::vector<u32>& times, const std::vector<u32>& others) {
  if (times.size() < others.size()) times.resize(others.size());
  for (size_t i = 0; i < others.size(); ++i) times[i] = std::max(times[i], others[i]);
}

bool writes(const Access& access) { return access.use != Use::kRead; }

bool may_overlap(const Access& earlier, const Access& later) {
  if (earlier.use == Use::kAtomic && later.use == Use::kAtomic) return true;
  return later.use == Use::kRewrite && writes(earlier) && earlier.route == Route::kDirect;
}

[[noreturn, gnu::noinline]] void report(const char* kind, const char* problem,
                                        const Access& earlier, const Access& later,
                                        const char* name, u32 address) {
  fail(kind, writes(later) ? "writes" : "reads", " ", name, " ", address, ", which warp ",
       earlier.warp, writes(earlier) ? " writes" : " reads", " at <line ", earlier.line, ">",
       problem);
}

void check(const Access& earlier, const Access& later, const Clock& clock, const char* name,
           u32 address, bool fences_reads) {
  const auto refuse = [&](const char* kind, const char* problem) {
    report(kind, problem, earlier, later, name, address);
  };
  if (!clock.has_seen(earlier.event)) {
    if (earlier.route == Route::kDirect) refuse("race", ", with no barrier between them");
    refuse(writes(earlier) ? "unfinished write" : "unfinished read",
           ", without waiting for that to finish");
  }
  const bool crosses = later.route == Route::kAsyncProxy && earlier.route != Route::kAsyncProxy;
  const bool needs_fence = writes(earlier) ? !writes(later) : fences_reads;
  if (crosses && needs_fence && !clock.has_fenced(earlier.event)) {
    refuse("missing proxy fence", ", with no fence.proxy.async between them");
  }
}

}  // namespace

void Clock::see(Event event) {
  if (seen_.size() <= event.agent) seen_.resize(event.agent + 1);
  seen_[event.agent] = std::max(seen_[event.agent], event.time);
}

void Clock::join(const Clock& other) {
  take_later(seen_, other.seen_);
  take_later(fenced_, other.fenced_);
}

void SharedHistory::record(u32 address, u32 size, const Access& access, const Clock& clock) {
  for (const u32 end = address + size; address < end; address = (address | 15) + 1) {
    const u16 bytes = ((1u << std::min(end - address, 16u)) - 1) << address % 16;
    Piece& piece = pieces_[address / 16];
    if (writes(access)) {
      for (std::vector<Entry>* entries : {&piece.reads, &piece.writes}) {
        for (Entry& entry : *entries) {
          if (!(entry.bytes & bytes)) continue;
          const bool ordered = !may_overlap(entry.access, access);
          if (ordered) check(entry.access, access, clock, name_, address, fences_reads_);
          // Whatever conflicts with a superseded access conflicts with this one too.
          const bool repeats = entry.access.event.agent == access.event.agent;
          if (ordered ? access.use != Use::kAtomic : repeats) entry.bytes &= ~bytes;
        }
        std::erase_if(*entries, [](const Entry& entry) { return !entry.bytes; });
      }
      piece.writes.push_back({access, bytes});
      continue;
    }
    for (const Entry& entry : piece.writes) {
      if (entry.bytes & bytes) check(entry.access, access, clock, name_, address, fences_reads_);
    }
    const auto repeated = std::ranges::find_if(piece.reads, [&](const Entry& entry) {
      return entry.access.event.agent == access.event.agent && entry.bytes == bytes;
    });
    (repeated == piece.reads.end() ? piece.reads.emplace_back() : *repeated) = {access, bytes};
  }
}

}  // namespace sim
