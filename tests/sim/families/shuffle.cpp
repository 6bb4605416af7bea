// What the lanes of a warp do together: shuffles, votes, reductions and elections.
#include "core/decoder.h"

namespace sim {
namespace {

void take_members(Decoder& d) { d.instruction.members = d.in(); }

void broadcast(Warp& warp, Lanes lanes, Reg out, u64 value) {
  for_lanes(lanes, [&](int lane) { warp[out][lane] = value; });
}

Action shfl(Decoder& d) {
  const char mode = d.take_one({"up", "down", "bfly", "idx"})[0];
  d.type({"b32"});
  const auto outs = d.out_pair();
  const Reg value = d.in(), amount = d.in(), limits = d.in();
  take_members(d);
  return [=](Warp& warp, Lanes lanes) {
    const std::array<u64, 32> values = warp.registers[value];
    for_lanes(lanes, [&](int lane) {
      const int b = warp[amount][lane] & 31, segment = warp[limits][lane] >> 8 & 31;
      const int bound = (lane & segment) | (warp[limits][lane] & 31 & ~segment);
      const int source = mode == 'u'   ? lane - b
                         : mode == 'd' ? lane + b
                         : mode == 'b' ? lane ^ b
                                       : (lane & segment) | (b & ~segment);
      const bool in_range = mode == 'u' ? source >= bound : source <= bound;
      const int from = in_range ? source : lane;
      warp[outs.first][lane] = lanes >> from & 1 ? values[from] : ~0ull;
      warp[outs.second][lane] = in_range;
    });
  };
}

Action vote(Decoder& d) {
  const std::string_view mode = d.take_one({"any", "all", "ballot"});
  d.type({mode == "ballot" ? "b32" : "pred"});
  const Reg out = d.out();
  const auto voter = d.in_predicate();
  take_members(d);
  return [=](Warp& warp, Lanes lanes) {
    Lanes yes = 0;
    for_lanes(lanes,
              [&](int lane) { yes |= ((warp[voter.first][lane] & 1) ^ voter.second) << lane; });
    broadcast(warp, lanes, out, mode == "ballot" ? yes : mode == "any" ? yes != 0 : yes == lanes);
  };
}

Action redux(Decoder& d) {
  const std::string_view mode = d.take_one({"add", "min", "max", "or"});
  const Type type = d.type({"u32", "s32", "b32"});
  const Reg out = d.out(), value = d.in();
  take_members(d);
  return [=](Warp& warp, Lanes lanes) {
    i64 total = type.extend(warp[value][std::countr_zero(lanes)]);
    for_lanes(lanes & (lanes - 1), [&](int lane) {
      const i64 x = type.extend(warp[value][lane]);
      total = mode == "add"  ? total + x
              : mode == "or" ? total | x
                             : (mode == "min" ? std::min(total, x) : std::max(total, x));
    });
    broadcast(warp, lanes, out, total);
  };
}

Action elect(Decoder& d) {
  const auto outs = d.out_pair();
  take_members(d);
  return [=](Warp& warp, Lanes lanes) {
    const int leader = std::countr_zero(lanes);
    broadcast(warp, lanes, outs.first, leader);
    for_lanes(lanes, [&](int lane) { warp[outs.second][lane] = lane == leader; });
  };
}

Action sync_warp(Decoder& d) {
  take_members(d);
  return do_nothing();
}

const Family kShuffle = {{"shfl.sync", shfl},
                         {"vote.sync", vote},
                         {"redux.sync", redux},
                         {"elect.sync", elect},
                         {"bar.warp.sync", sync_warp}};

}  // namespace
}  // namespace sim
