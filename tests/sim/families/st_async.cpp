// Stores into the shared memory of a cluster, whose bytes an mbarrier there counts.
#include "core/decoder.h"
#include "core/groups.h"
#include "families/mbarrier.h"

namespace sim {
namespace {

Action store(Decoder& d) {
  d.take("weak"), d.require({"shared::cluster", "mbarrier::complete_tx::bytes", "v4", "b32"});
  const Address target = d.address();
  const std::vector<Reg> values = d.ins(4);
  const Address done = d.address();
  return [=](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      const u32 to = target.of(warp, lane), barrier_address = done.of(warp, lane);
      if ((to ^ barrier_address) >> kRankShift) {
        fail("barrier misuse", "the mbarrier is not in the block that gets the store");
      }
      std::array<u32, 4> words;
      for (int i = 0; i < 4; ++i) words[i] = warp[values[i]][lane];
      Mbarrier& barrier = Mbarrier::at(warp, barrier_address);
      const Event end = barrier.phase_end();
      u8* place = warp.shared(to, sizeof(words), sizeof(words), Use::kWrite, Route::kDeferred, end);
      auto task = warp.machine().defer(warp, [=, &barrier] {
        std::memcpy(place, words.data(), sizeof(words));
        barrier.complete_bytes(end, sizeof(words));
      });
      warp.owner_of(to).states.get<IncomingCopies>().add(std::move(task), warp.line);
    });
  };
}

const Family kStAsync = {{"st.async", store}};

}  // namespace
}  // namespace sim
