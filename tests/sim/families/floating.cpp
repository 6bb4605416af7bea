// Floating-point arithmetic, scalar and packed. Approximate instructions give exact results.
#include <cfenv>

#include "core/decoder.h"

namespace sim {
namespace {

// compute(sources...) takes floats or doubles. Narrow types go through double, and round once.
template <size_t Sources, class Compute>
Action apply(Decoder& d, Compute compute, bool rounds) {
  if (!d.is_on_floats()) return {};
  const int mode = rounds ? std::max(d.rounding(), FE_TONEAREST) : FE_TONEAREST;
  const bool flushes = d.take("ftz"), saturates = rounds && d.take("sat");
  const Type type = d.type({"f32", "f64", "f32x2", "f16", "f16x2", "bf16", "bf16x2"});
  d.check(!flushes || type.exponent_bits != 5, ".ftz is not modelled for f16");
  const Reg out = d.out();
  std::array<Reg, Sources> sources;
  for (Reg& source : sources) source = d.in();

  const auto element = [=](auto... values) {
    auto result =
        flushes ? flush_subnormal(compute(flush_subnormal(values)...)) : compute(values...);
    if (saturates) result = result > 0 ? std::min<decltype(result)>(result, 1) : 0;
    return result;
  };
  const auto single = [=](auto... bits) { return bits_of(element(as_float(bits)...)); };
  const auto general = [=](auto... bits) {
    u64 result = 0;
    for (int shift = 0; shift < type.bits * type.count; shift += type.bits) {
      result |= encode_float(element(decode_float(bits >> shift, type)...), type) << shift;
    }
    return result;
  };
  const Action action = std::apply(
      [&](auto... regs) {
        return type.name == "f32" ? each_lane(out, single, regs...)
                                  : each_lane(out, general, regs...);
      },
      sources);
  if (mode == FE_TONEAREST) return action;
  return [=](Warp& warp, Lanes lanes) {
    const Rounding rounding(mode);
    action(warp, lanes);
  };
}

template <size_t Sources, class Compute>
Decode rounded(Compute compute) {
  return [=](Decoder& d) { return apply<Sources>(d, compute, true); };
}

template <size_t Sources, class Compute>
Decode exact(Compute compute) {
  return [=](Decoder& d) { return apply<Sources>(d, compute, false); };
}

// With `Rounds`, a rounding mode may stand in place of .approx.
template <size_t Sources, bool Rounds = false, class Compute>
Decode approximate(Compute compute) {
  return [=](Decoder& d) {
    const bool approximates = !d.take_any({"approx", "full"}).empty();
    d.check(approximates || Rounds || !d.is_on_floats(), ".approx is due");
    return apply<Sources>(d, compute, !approximates);
  };
}

// For 16-bit types. An inexact sum gets an odd last bit, so that it is not then rounded as a tie.
double narrow_fma(double a, double b, double c) {
  const double product = a * b, sum = product + c, c_part = sum - product;
  const double lost = (product - (sum - c_part)) + (c - c_part);
  const bool moves = std::isfinite(sum) && lost != 0 && bits_of(sum) % 2 == 0;
  return moves ? std::nextafter(sum, lost * INFINITY) : sum;
}

Action fma(Decoder& d) {
  if (Decoder(d).type().bits == 16) {
    return apply<3>(
        d, [](auto a, auto b, auto c) -> decltype(a) { return narrow_fma(a, b, c); }, true);
  }
  return apply<3>(d, [](auto a, auto b, auto c) { return std::fma(a, b, c); }, true);
}

template <bool Largest>
Action extreme(Decoder& d) {
  const bool keeps_nan = d.take("NaN");
  const auto pick = [=](auto a, auto b) {
    if (a != a || b != b) return keeps_nan == (a != a) ? a : b;
    const bool a_is_less = a < b || (a == b && std::signbit(a));
    return a_is_less == Largest ? b : a;
  };
  if (d.operand_count() == 3) return apply<2>(d, pick, false);
  return apply<3>(d, [=](auto a, auto b, auto c) { return pick(pick(a, b), c); }, false);
}

const Family kFloating = {
    {"add", rounded<2>(std::plus())},
    {"sub", rounded<2>(std::minus())},
    {"mul", rounded<2>(std::multiplies())},
    {"fma", fma},
    {"neg", exact<1>(std::negate())},
    {"abs", exact<1>([](auto a) { return std::abs(a); })},
    {"copysign", exact<2>([](auto sign, auto size) { return std::copysign(size, sign); })},
    {"min", extreme<false>},
    {"max", extreme<true>},
    {"div", approximate<2, true>(std::divides())},
    {"rcp", approximate<1, true>([](auto a) { return 1 / a; })},
    {"sqrt", approximate<1, true>([](auto a) { return std::sqrt(a); })},
    {"rsqrt", approximate<1>([](auto a) { return 1 / std::sqrt(a); })},
    {"ex2", approximate<1>([](auto a) { return std::exp2(a); })},
    {"lg2", approximate<1>([](auto a) { return std::log2(a); })},
    {"sin", approximate<1>([](auto a) { return std::sin(a); })},
    {"cos", approximate<1>([](auto a) { return std::cos(a); })},
    {"tanh", approximate<1>([](auto a) { return std::tanh(a); })},
};

}  // namespace
}  // namespace sim
