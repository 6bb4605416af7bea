// setp, on integers and floats.
#include "core/decoder.h"

namespace sim {
namespace {

// A comparison is the set of outcomes that it accepts.
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

int accepted_outcomes(Decoder& d) {
  const Words by_outcomes = {"lt",  "eq",  "le",  "gt",  "ne",  "ge",  "num",
                             "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"};
  return std::ranges::find(by_outcomes, d.take_one(by_outcomes)) - by_outcomes.begin() + 1;
}

template <class T>
int outcome(T a, T b) {
  return a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
}

Action setp(Decoder& d) {
  const int accepted = accepted_outcomes(d);
  const bool flushes = d.take("ftz");
  const Type type = d.type();
  d.check(type.count == 1 && (!flushes || type.name == "f32"), "that type is not modelled here");
  const Reg out = d.out(), a = d.in(), b = d.in();
  const auto comparing = [&](auto read) {
    const auto compare = [=](u64 a, u64 b) { return (outcome(read(a), read(b)) & accepted) != 0; };
    return each_lane(out, compare, a, b);
  };
  if (flushes) return comparing([](u64 x) { return flush_subnormal(as_float(x)); });
  if (type.is_float()) return comparing([=](u64 x) { return decode_float(x, type); });
  if (type.is_signed()) return comparing([=](u64 x) { return type.extend(x); });
  return comparing([=](u64 x) { return u64(type.extend(x)); });
}

const Family kCompare = {{"setp", setp}};

}  // namespace
}  // namespace sim
