// cvt, between integers and floats of every width.
#include <cfenv>

#include "core/decoder.h"

namespace sim {
namespace {

// Saturates. NaN gives zero, except that it gives the top bit alone in 64 bits.
u64 to_integer(double whole, const Type& to, const Type& from) {
  if (whole != whole) return to.bits == 64 || from.bits == 64 ? 1ull << (to.bits - 1) : 0;
  const double end = std::ldexp(1, to.bits - to.is_signed());
  if (whole >= end) return ~0ull >> (64 - to.bits + to.is_signed());
  return to.is_signed() ? u64(i64(std::max(whole, -end))) : u64(std::max(whole, 0.0));
}

u64 from_integer(u64 bits, const Type& from, const Type& to) {
  const auto convert = [&](auto value) {
    return to.bits == 32 ? bits_of(float(value)) : encode_float(double(value), to);
  };
  return from.is_signed() ? convert(from.extend(bits)) : convert(u64(from.extend(bits)));
}

Action between_floats(Decoder& d, const Type& to, const Type& from, bool to_whole) {
  const bool flushes = d.take("ftz"), to_unit = d.take("sat"), finite = d.take("satfinite");
  d.check(!flushes || from.name == "f32", ".ftz is modelled for f32 sources only");
  const auto element = [=](u64 bits) {
    double value = decode_float(bits, from);
    if (flushes) value = flush_subnormal(value);
    if (to_whole) value = std::nearbyint(value);
    if (to_unit) value = value > 0 ? std::min(value, 1.0) : 0;
    return encode_float(value, to, finite);
  };
  const Reg out = d.out(), a = d.in();
  if (to.count == 1) return each_lane(out, element, a);
  const auto pair = [=](u64 high, u64 low) { return element(high) << to.bits | element(low); };
  if (from.count == 1) return each_lane(out, pair, a, d.in());
  return each_lane(out, [=](u64 both) { return pair(both >> from.bits, both); }, a);
}

Action cvt(Decoder& d) {
  const int whole_mode = d.rounding({"rni", "rzi", "rmi", "rpi"});
  const Type to = d.type(), from = d.type();
  const int mode = std::max({whole_mode, to.is_float() ? d.rounding() : -1, FE_TONEAREST});
  d.check(from.count <= to.count, "it unpacks");
  Action action;
  if (to.is_float() && from.is_float()) {
    action = between_floats(d, to, from, whole_mode >= 0);
  } else {
    d.check(from.is_float() == (whole_mode >= 0), "a rounding to whole numbers is due");
    const bool flushes = from.name == "f32" && d.take("ftz");
    const auto convert = [=](u64 bits) -> u64 {
      if (to.is_float()) return from_integer(bits, from, to);
      if (!from.is_float()) return to.extend(from.extend(bits));
      const double value = decode_float(bits, from);
      return to.extend(
          to_integer(std::nearbyint(flushes ? flush_subnormal(value) : value), to, from));
    };
    const Reg out = d.out();
    action = each_lane(out, convert, d.in());
  }
  return [=](Warp& warp, Lanes lanes) {
    const Rounding rounding(mode);
    action(warp, lanes);
  };
}

const Family kConvert = {{"cvt", cvt}};

}  // namespace
}  // namespace sim
