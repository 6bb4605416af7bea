// Moves, selections and branches.
#include "core/decoder.h"

namespace sim {
namespace {

Action mov(Decoder& d) {
  const Type type = d.type();
  const std::vector<Reg> to = d.outs(), from = d.ins();
  const int parts = std::max(to.size(), from.size()), bits = type.bits * type.count / parts;
  d.check(to.size() == 1 || from.size() == 1, "it moves a vector to a vector");
  d.instruction.is_copy = parts == 1;
  if (parts == 1) return each_lane(to[0], std::identity(), from[0]);
  d.check(type.kind == 'b', "only bits are packed");
  const u64 mask = ~0ull >> (64 - bits);
  return [=](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      u64 whole = from.size() == 1 ? warp[from[0]][lane] : 0;
      if (from.size() == 1) {
        for (int i = 0; i < parts; ++i) warp[to[i]][lane] = whole >> i * bits & mask;
      } else {
        for (int i = 0; i < parts; ++i) whole |= (warp[from[i]][lane] & mask) << i * bits;
        warp[to[0]][lane] = whole;
      }
    });
  };
}

Action selp(Decoder& d) {
  d.type();
  const Reg out = d.out(), a = d.in(), b = d.in(), condition = d.in();
  return each_lane(out, [](u64 a, u64 b, u64 first) { return first & 1 ? a : b; }, a, b, condition);
}

Action bra(Decoder& d) {
  d.take("uni");
  return [target = d.label()](Warp& warp, Lanes lanes) { warp.jump(lanes, target); };
}

Action brx(Decoder& d) {
  d.take("uni");
  const Reg index = d.in();
  std::vector<int> targets;
  while (d.has_operand()) targets.push_back(d.label());
  return [=](Warp& warp, Lanes lanes) {
    const u64 chosen = uniform(warp, lanes, index);
    if (chosen >= targets.size()) fail("out of bounds", "there is no branch target ", chosen);
    warp.jump(lanes, targets[chosen]);
  };
}

Action leave(Decoder&) {
  return [](Warp& warp, Lanes lanes) { warp.alive &= ~lanes; };
}

Action trap(Decoder&) {
  return [](Warp&, Lanes) { fail("trap", "the kernel gave up"); };
}

Action nanosleep(Decoder& d) {
  d.type({"u32"}), d.in();
  return do_nothing();
}

// Launches run one after the other here.
Action griddepcontrol(Decoder& d) {
  d.check(d.take("wait") || d.take("launch_dependents"), "it has no action");
  return do_nothing();
}

const Family kControl = {
    {"mov", mov},     {"selp", selp},           {"bra", bra},
    {"brx.idx", brx}, {"ret", leave},           {"exit", leave},
    {"trap", trap},   {"nanosleep", nanosleep}, {"griddepcontrol", griddepcontrol}};

}  // namespace
}  // namespace sim
