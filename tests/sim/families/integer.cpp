// Integer arithmetic and bit operations. Operands are extended to 64 bits by their type.
#include "core/decoder.h"

namespace sim {
namespace {

using u128 = unsigned __int128;
using i128 = __int128;

i128 widen(const Type& type, u64 value) {
  return type.is_signed() ? i128(type.extend(value)) : i128(u64(type.extend(value)));
}

// compute(type, sources...) gets the registers' raw bits.
template <size_t Sources, class Compute>
Action apply(Decoder& d, Compute compute) {
  if (d.is_on_floats()) return {};
  const Type type = d.type();
  const Reg out = d.out();
  std::array<Reg, Sources> sources;
  for (Reg& source : sources) source = d.in();
  const auto typed = [=](auto... values) { return u64(compute(type, values...)); };
  return std::apply([&](auto... regs) { return each_lane(out, typed, regs...); }, sources);
}

template <size_t Sources, class Compute>
Decode on(Compute compute) {
  return [=](Decoder& d) { return apply<Sources>(d, compute); };
}

template <bool Adds>
Action multiply(Decoder& d) {
  if (d.is_on_floats()) return {};
  const bool high = d.take_one({"lo", "hi", "wide"}) == "hi";
  return apply<2 + Adds>(d, [=](const Type& t, u64 a, u64 b, auto... c) {
    const u128 product = u128(widen(t, a)) * u128(widen(t, b));
    return (u64(high ? product >> t.bits : product) + ... + c);
  });
}

template <bool Largest>
Action extreme(Decoder& d) {
  if (d.is_on_floats()) return {};
  const bool relu = d.take("relu");
  return apply<2>(d, [=](const Type& t, u64 a, u64 b) {
    const u64 chosen = (widen(t, a) > widen(t, b)) == Largest ? a : b;
    return relu && widen(t, chosen) < 0 ? 0 : chosen;
  });
}

// The result for a zero divisor is not specified. The hardware gives all ones.
template <bool Remainder>
u64 divide(const Type& t, u64 a, u64 b) {
  if (!t.extend(b)) return ~0ull;
  return Remainder ? widen(t, a) % widen(t, b) : widen(t, a) / widen(t, b);
}

u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

u64 shift_right(const Type& t, u64 a, u32 count) { return widen(t, a) >> std::min(count, 64u); }

u64 extract_field(const Type& t, u64 a, u8 start, u8 length) {
  const u64 shifted = shift_right(t, a, start);
  const bool negative = t.is_signed() && length && shift_right(t, a, start + length - 1) & 1;
  return negative ? shifted | ~low_bits(length) : shifted & low_bits(length);
}

u64 insert_field(const Type&, u64 field, u64 base, u8 start, u8 length) {
  if (start >= 64) return base;
  const u64 mask = low_bits(length) << start;
  return (base & ~mask) | (field << start & mask);
}

u64 permute_bytes(const Type&, u64 a, u64 b, u64 selectors) {
  const u64 bytes = b << 32 | u32(a);
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const int8_t byte = bytes >> 8 * (selectors & 7);
    result |= u8(selectors & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return result;
}

u64 lookup3(const Type&, u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int i = 0; i < 8; ++i) {
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return result;
}

u64 reverse_bits(const Type& t, u64 a) {
  u64 result = 0;
  for (int i = 0; i < t.bits; ++i) result = result << 1 | (a >> i & 1);
  return result;
}

Action bfind(Decoder& d) {
  const bool as_shift = d.take("shiftamt");
  return apply<1>(d, [=](const Type& t, u64 a) {
    const i128 value = widen(t, a);
    const int top = int(std::bit_width(u64(value < 0 ? ~value : value))) - 1;
    return as_shift && top >= 0 ? t.bits - 1 - top : top;
  });
}

Action funnel_shift(Decoder& d) {
  const bool left = d.take_one({"l", "r"}) == "l", wraps = d.take_one({"wrap", "clamp"}) == "wrap";
  return apply<3>(d, [=](const Type&, u64 low, u64 high, u32 count) {
    count = wraps ? count % 32 : std::min(count, 32u);
    const u64 both = high << 32 | u32(low);
    return left ? both << count >> 32 : both >> count;
  });
}

const Family kInteger = {
    {"add", on<2>([](const Type&, u64 a, u64 b) { return a + b; })},
    {"sub", on<2>([](const Type&, u64 a, u64 b) { return a - b; })},
    {"neg", on<1>([](const Type&, u64 a) { return -a; })},
    {"abs", on<1>([](const Type& t, u64 a) { return t.extend(a) < 0 ? -a : a; })},
    {"min", extreme<false>},
    {"max", extreme<true>},
    {"mul", multiply<false>},
    {"mad", multiply<true>},
    {"div", on<2>(divide<false>)},
    {"rem", on<2>(divide<true>)},
    {"and", on<2>([](const Type&, u64 a, u64 b) { return a & b; })},
    {"or", on<2>([](const Type&, u64 a, u64 b) { return a | b; })},
    {"xor", on<2>([](const Type&, u64 a, u64 b) { return a ^ b; })},
    {"not", on<1>([](const Type&, u64 a) { return ~a; })},
    {"lop3", on<4>(lookup3)},
    {"shl", on<2>([](const Type&, u64 a, u32 count) { return count < 64 ? a << count : 0; })},
    {"shr", on<2>(shift_right)},
    {"shf", funnel_shift},
    {"bfe", on<3>(extract_field)},
    {"bfi", on<4>(insert_field)},
    {"prmt", on<3>(permute_bytes)},
    {"brev", on<1>(reverse_bits)},
    {"bfind", bfind},
    {"popc", on<1>([](const Type& t, u64 a) { return std::popcount(u64(t.extend(a))); })},
    {"clz", on<1>([](const Type& t, u64 a) { return t.bits - std::bit_width(u64(t.extend(a))); })},
};

}  // namespace
}  // namespace sim
