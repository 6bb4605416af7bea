// PTX's types, and the error that ends a simulation.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <sstream>
#include <string>
#include <string_view>

namespace sim {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

// NaN in every floating-point type that has one.
constexpr u8 kPoison = 0xff;

using Lanes = u32;
constexpr Lanes kAllLanes = ~0u;

template <class Visit>
void for_lanes(Lanes lanes, Visit visit) {
  if (lanes == kAllLanes) {
    for (int lane = 0; lane < 32; ++lane) visit(lane);
  } else {
    for (; lanes; lanes &= lanes - 1) visit(std::countr_zero(lanes));
  }
}

// In `message`, Python replaces "<line N>" with that PTX line and its source line.
struct Fault {
  std::string kind, message;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const char* kind, Parts... parts) {
  throw Fault{kind, text(parts...)};
}

struct Type {
  std::string_view name;
  char kind;  // 'b'its, 'u'nsigned, 's'igned, 'f'loat or 'p'redicate
  int bits;   // of one element
  int count = 1;
  int exponent_bits = 0;
  bool has_infinity = true;

  int bytes() const { return bits * count / 8; }
  bool is_float() const { return kind == 'f'; }
  bool is_signed() const { return kind == 's'; }

  // A register's bits beyond the type are arbitrary, so every reader goes through this.
  i64 extend(u64 value) const {
    const int unused = 64 - bits * count;
    return is_signed() ? i64(value << unused) >> unused : i64(value << unused >> unused);
  }
};

const Type* find_type(std::string_view name);

// The lowest element of `bits`, of a floating-point type.
double decode_float(u64 bits, const Type& type);
// Rounds in the current mode. `saturate` gives the largest finite number instead of infinity.
u64 encode_float(double value, const Type& type, bool saturate = false);
// The value of each bit pattern of an 8-bit or 16-bit type.
const float* value_table(const Type& type);

inline float as_float(u64 bits) { return std::bit_cast<float>(u32(bits)); }
inline u64 bits_of(float value) { return value != value ? 0x7fffffff : std::bit_cast<u32>(value); }
inline u64 bits_of(double value) { return std::bit_cast<u64>(value); }

template <class T>
T flush_subnormal(T value) {
  return std::abs(value) < T(0x1p-126) ? std::copysign(T(0), value) : value;
}

// Holds one of <cfenv>'s rounding modes while it lives.
class Rounding {
 public:
  explicit Rounding(int mode);
  ~Rounding();

 private:
  const int mode_;
};

}  // namespace sim
