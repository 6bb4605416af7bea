// Ampere's asynchronous copies from global to shared memory.
#include "core/decoder.h"
#include "core/groups.h"
#include "families/mbarrier.h"

namespace sim {
namespace {

struct CopyGroups : Groups {};

Action copy(Decoder& d) {
  const bool only_16 = d.take_one({"ca", "cg"}) == "cg";
  d.take_one({"shared", "shared::cta"}), d.require({"global"});
  d.take_any({"L2::64B", "L2::128B", "L2::256B"});
  const bool has_policy = d.take("L2::cache_hint");
  const Address target = d.address(), source = d.address();
  const u32 size = d.constant();
  d.check(size == 16 || (!only_16 && (size == 4 || size == 8)), "that size cannot be copied");
  // Registers have no types here, so only a negated predicate is known to ask for zeros.
  const Reg exists = d.next_kind() == 'n' ? d.in_predicate().first : kNoRegister;
  const Reg source_size = has_policy || d.has_operand() ? d.in() : kNoRegister;
  if (has_policy) d.in();
  return [=](Warp& warp, Lanes lanes) {
    CopyGroups& groups = warp.states.get<CopyGroups>();
    const Event end = groups.join(warp, lanes);
    std::vector<std::tuple<const u8*, u32, u8*>> copies;
    for_lanes(lanes, [&](int lane) {
      u32 bytes = source_size == kNoRegister ? size : warp[source_size][lane];
      if (exists != kNoRegister && !(warp[exists][lane] & 1)) bytes = 0;
      if (bytes > size) fail("out of bounds", "the source's size, ", bytes, ", is too large");
      const u8* from =
          bytes ? warp.global(source.of(warp, lane), bytes, size, Use::kRead) : nullptr;
      u8* to = warp.shared(target.of(warp, lane), size, size, Use::kWrite, Route::kDeferred, end);
      copies.emplace_back(from, bytes, to);
    });
    const auto task = warp.machine().defer(warp, [=] {
      for (const auto& [from, bytes, to] : copies) {
        std::fill(std::copy_n(from, bytes, to), to + size, 0);
      }
    });
    groups.add(task);
    warp.block.states.get<IncomingCopies>().add(task, warp.line);
  };
}

Action commit(Decoder&) {
  return [](Warp& warp, Lanes lanes) { warp.states.get<CopyGroups>().commit(lanes); };
}

template <bool All>
Action wait(Decoder& d) {
  return [left = All ? 0 : d.constant()](Warp& warp, Lanes lanes) {
    CopyGroups& groups = warp.states.get<CopyGroups>();
    if (All) groups.commit(lanes);
    groups.wait(warp, lanes, left);
  };
}

Action arrive(Decoder& d) {
  d.require({"noinc", "b64"}), d.take_one({"shared", "shared::cta"});
  return [address = d.address()](Warp& warp, Lanes lanes) {
    Mbarrier& barrier = Mbarrier::at(warp, uniform(warp, lanes, address.base) + address.offset);
    CopyGroups& groups = warp.states.get<CopyGroups>();
    const auto task = groups.when_finished(warp, lanes, [&barrier, lanes](const Clock& known) {
      barrier.arrive(known, std::popcount(lanes));
    });
    groups.add(task);
    warp.block.states.get<IncomingCopies>().add(task, warp.line);
  };
}

Action create_policy(Decoder& d) {
  d.require({"fractional", "b64"}), d.take_one({"L2::evict_first", "L2::evict_unchanged"}), d.out();
  return do_nothing();
}

const Family kCpAsync = {{"createpolicy", create_policy},      {"cp.async", copy},
                         {"cp.async.commit_group", commit},    {"cp.async.mbarrier.arrive", arrive},
                         {"cp.async.wait_group", wait<false>}, {"cp.async.wait_all", wait<true>}};

}  // namespace
}  // namespace sim
