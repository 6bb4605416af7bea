#include "families/mbarrier.h"

#include "core/decoder.h"

namespace sim {
namespace {

struct Mbarriers : FamilyState {
  std::map<u32, Mbarrier> by_address;
};

std::map<u32, Mbarrier>& touch(Warp& warp, u32 address, Use use) {
  warp.shared(address, 8, 8, use, Route::kDirect, warp.now);
  return warp.owner_of(address).states.get<Mbarriers>().by_address;
}

void take_common_modifiers(Decoder& d) {
  d.take_any({"release", "acquire", "relaxed"}), d.take_any({"cta", "cluster"});
  d.check(d.space() == Space::kShared, "only shared addresses are modelled");
  d.type({"b64"});
}

Action init(Decoder& d) {
  take_common_modifiers(d);
  const Address address = d.address();
  const Reg count = d.in();
  return [=](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      const u32 at = address.of(warp, lane), arrivals = warp[count][lane];
      if (arrivals - 1 >= (1 << 20) - 1) fail("barrier misuse", "a count of ", arrivals);
      const Mbarrier barrier(warp.block.cluster.new_agent(), arrivals);
      touch(warp, at, Use::kWrite).insert_or_assign(within_block(at), barrier);
    });
  };
}

Action inval(Decoder& d) {
  take_common_modifiers(d);
  return [address = d.address()](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      const u32 at = address.of(warp, lane);
      touch(warp, at, Use::kWrite).erase(within_block(at));
    });
  };
}

Action arrive(Decoder& d) {
  const bool expects = d.take("expect_tx");
  take_common_modifiers(d);
  const Reg state = d.out();
  const Address address = d.address();
  const Reg amount = expects || d.has_operand() ? d.in() : kNoRegister;
  return [=](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      Mbarrier& barrier = Mbarrier::at(warp, address.of(warp, lane));
      const u32 value = amount == kNoRegister ? 1 : warp[amount][lane];
      if (expects) barrier.expect_bytes(value);
      barrier.arrive(warp, expects ? 1 : value);
      warp[state][lane] = ~0ull;  // only waits by parity are modelled
    });
  };
}

Action expect(Decoder& d) {
  take_common_modifiers(d);
  const Address address = d.address();
  return [=, bytes = d.in()](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      Mbarrier::at(warp, address.of(warp, lane)).expect_bytes(u32(warp[bytes][lane]));
    });
  };
}

// The instruction may block, so here it does, until it can give true.
Action try_wait(Decoder& d) {
  d.require({"parity"});
  take_common_modifiers(d);
  const Reg done = d.out();
  const Address address = d.address();
  const Reg parity = d.in();
  if (d.has_operand()) d.in();  // a time limit
  return [=](Warp& warp, Lanes lanes) {
    const u32 at = uniform(warp, lanes, address.base) + address.offset;
    if (!Mbarrier::at(warp, at).try_wait(warp, uniform(warp, lanes, parity) & 1)) {
      return warp.wait_for("the mbarrier at shared address", at);
    }
    for_lanes(lanes, [&](int lane) { warp[done][lane] = 1; });
  };
}

// It pairs with a relaxed cluster barrier, which orders everything here.
Action fence_init(Decoder& d) {
  d.require({"release", "cluster"});
  return do_nothing();
}

const Family kMbarrier = {{"mbarrier.init", init},         {"mbarrier.inval", inval},
                          {"mbarrier.arrive", arrive},     {"mbarrier.expect_tx", expect},
                          {"mbarrier.try_wait", try_wait}, {"fence.mbarrier_init", fence_init}};

}  // namespace

Mbarrier& Mbarrier::at(Warp& warp, u32 address) {
  auto& barriers = touch(warp, address, Use::kAtomic);
  const auto found = barriers.find(within_block(address));
  if (found == barriers.end()) fail("barrier misuse", "no mbarrier is initialised at ", address);
  return found->second;
}

void Mbarrier::arrive(Warp& warp, i64 count) {
  arrive(warp.clock, count);
  warp.tick();
}

void Mbarrier::arrive(const Clock& known, i64 count) {
  if (count > missing_) fail("barrier misuse", "more arrivals than the mbarrier expects");
  missing_ -= count;
  arrivals_.join(known);
  end_phase_if_complete();
}

void Mbarrier::complete_bytes(Event copy_end, i64 bytes) {
  if (copy_end != phase_end()) fail("barrier misuse", "its mbarrier's phase ended before the copy");
  bytes_ -= bytes;
  end_phase_if_complete();
}

void Mbarrier::end_phase_if_complete() {
  if (missing_ || bytes_) return;
  ended_ = arrivals_;
  ended_.see(phase_end());
  ++phase_, missing_ = expected_;
}

bool Mbarrier::try_wait(Warp& warp, u32 parity) const {
  if (phase_ % 2 == parity) return false;
  warp.clock.join(ended_);
  return true;
}

}  // namespace sim
