#include "core/types.h"

#include <cfenv>
#include <map>
#include <vector>

namespace sim {
namespace {

constexpr Type kTypes[] = {
    {"pred", 'p', 1},
    {"b8", 'b', 8},
    {"b16", 'b', 16},
    {"b32", 'b', 32},
    {"b64", 'b', 64},
    {"u8", 'u', 8},
    {"u16", 'u', 16},
    {"u32", 'u', 32},
    {"u64", 'u', 64},
    {"s8", 's', 8},
    {"s16", 's', 16},
    {"s32", 's', 32},
    {"s64", 's', 64},
    {"f32", 'f', 32, 1, 8},
    {"f32x2", 'f', 32, 2, 8},
    {"f64", 'f', 64, 1, 11},
    {"f16", 'f', 16, 1, 5},
    {"f16x2", 'f', 16, 2, 5},
    {"bf16", 'f', 16, 1, 8},
    {"bf16x2", 'f', 16, 2, 8},
    {"e5m2", 'f', 8, 1, 5},
    {"e5m2x2", 'f', 8, 2, 5},
    {"e4m3", 'f', 8, 1, 4, false},
    {"e4m3x2", 'f', 8, 2, 4, false},
};

struct Fields {
  explicit Fields(const Type& type)
      : mantissa_bits(type.bits - 1 - type.exponent_bits),
        bias((1 << (type.exponent_bits - 1)) - 1),
        sign(1u << (type.bits - 1)),
        largest(type.has_infinity ? sign - (1u << mantissa_bits) - 1 : sign - 2) {}

  int mantissa_bits, bias;
  u32 sign, largest;  // `largest` is the last finite pattern
};

}  // namespace

const Type* find_type(std::string_view name) {
  const auto found = std::ranges::find(kTypes, name, &Type::name);
  return found == std::end(kTypes) ? nullptr : found;
}

double decode_float(u64 bits, const Type& type) {
  if (type.bits == 64) return std::bit_cast<double>(bits);
  if (type.bits == 32) return as_float(bits);
  const Fields fields(type);
  const u32 magnitude = bits & (fields.sign - 1), one = 1u << fields.mantissa_bits;
  const int exponent = magnitude >> fields.mantissa_bits;
  double value = std::ldexp(magnitude % one + (exponent ? one : 0),
                            std::max(exponent, 1) - fields.bias - fields.mantissa_bits);
  if (magnitude > fields.largest) {
    value = type.has_infinity && magnitude == fields.largest + 1 ? INFINITY : NAN;
  }
  return bits & fields.sign ? -value : value;
}

u64 encode_float(double value, const Type& type, bool saturate) {
  if (type.bits == 64) return bits_of(value);
  if (type.bits == 32) return bits_of(float(value));
  const Fields fields(type);
  if (value != value) return fields.sign - 1;
  const int unbiased = int(bits_of(value) >> 52 & 0x7ff) - 1023;
  const int exponent = std::clamp(unbiased, 1 - fields.bias, 512);
  const double scale = std::bit_cast<double>(u64(1023 + fields.mantissa_bits - exponent) << 52);
  // A mantissa that rounds up to the next power of two carries into the exponent.
  const double magnitude = std::abs(std::nearbyint(value * scale)) +
                           ((exponent + fields.bias - 1) << fields.mantissa_bits);
  const int mode =
      magnitude > fields.largest && std::isfinite(value) ? std::fegetround() : FE_TONEAREST;
  const bool rounds_inward = mode == FE_TOWARDZERO || mode == (value > 0 ? FE_DOWNWARD : FE_UPWARD);
  const u32 limit = fields.largest + !(saturate || rounds_inward);
  return (std::signbit(value) ? fields.sign : 0) | u32(std::min<double>(magnitude, limit));
}

const float* value_table(const Type& type) {
  static std::map<std::string_view, std::vector<float>> tables;
  std::vector<float>& table = tables[type.name];
  for (u32 bits = table.size(); bits < 1u << type.bits; ++bits) {
    table.push_back(type.is_float() ? decode_float(bits, type) : type.extend(bits));
  }
  return table.data();
}

Rounding::Rounding(int mode) : mode_(mode) {
  if (mode_ != FE_TONEAREST) std::fesetround(mode_);
}

Rounding::~Rounding() {
  if (mode_ != FE_TONEAREST) std::fesetround(FE_TONEAREST);
}

}  // namespace sim
