// One warp's 16 x N product over 32 bytes of K, which mma.sync and wgmma share.
#pragma once

#include "core/decoder.h"

namespace sim {

// Sums of 32 products of 8-bit integers are exact in a float too.
struct Product {
  struct Types {
    Type sums, a, b;
    const float *a_values, *b_values;
    bool saturates;

    explicit Types(Decoder& d)
        : sums(d.type({"f32", "s32"})),
          a(d.type({"f16", "bf16", "e4m3", "e5m2", "s8", "u8"})),
          b(d.type({"f16", "bf16", "e4m3", "e5m2", "s8", "u8"})),
          a_values(value_table(a)),
          b_values(value_table(b)),
          saturates(!sums.is_float() && d.take("satfinite")) {}

    int depth() const { return 32 / a.bytes(); }
  };

  Product(const Types& types, int columns) : types(types), columns(columns) {}

  // Of a word of K-contiguous elements, whose first is at `byte` of its row.
  template <class Put>
  void unpack(u32 word, int byte, const float* values, Put put) const {
    const int size = types.a.bytes(), bits = types.a.bits;
    for (int i = 0; i < 4 / size; ++i)
      put(byte / size + i, values[word >> i * bits & ((1 << bits) - 1)]);
  }

  void load_a(Warp& warp, const std::vector<Reg>& registers) {
    for (int i = 0; i < 4; ++i) {
      for (int lane = 0; lane < 32; ++lane) {
        unpack(warp[registers[i]][lane], i / 2 * 16 + lane % 4 * 4, types.a_values,
               [&](int k, float value) { a[lane / 4 + i % 2 * 8][k] = value; });
      }
    }
  }

  // `previous` is null to start from zero.
  void finish(Warp& warp, const std::vector<Reg>& results, const Reg* previous) const {
    using Eight = float __attribute__((vector_size(32)));
    const int depth = types.depth();
    for (int block = 0; block < columns / 4; ++block) {  // of 8 x 8, and in two registers
      Eight sums[8] = {}, right;
      for (int k = 0; k < depth; ++k) {
        std::memcpy(&right, &b[k][block / 2 * 8], sizeof(right));
#pragma GCC unroll 8
        for (int row = 0; row < 8; ++row) sums[row] += a[block % 2 * 8 + row][k] * right;
      }
      const float* by_lane = reinterpret_cast<const float*>(sums);
      for (int i = 2 * block; i < 2 * block + 2; ++i) {
        std::array<u64, 32> values = {};
        if (previous) values = warp.registers[previous[i]];
        if (types.sums.is_float()) {
          for (int lane = 0; lane < 32; ++lane) {
            values[lane] = std::bit_cast<u32>(as_float(values[lane]) + by_lane[2 * lane + i % 2]);
          }
        } else {
          for (int lane = 0; lane < 32; ++lane) {
            const i64 sum = i32(values[lane]) + i64(by_lane[2 * lane + i % 2]);
            values[lane] = types.saturates ? std::clamp<i64>(sum, INT32_MIN, INT32_MAX) : sum;
          }
        }
        warp.registers[results[i]] = values;
      }
    }
  }

  // Hopper's FP8 wgmma. The 32 products, which are not normalised, and the previous sum are each
  // cut to 13 bits below the largest exponent among them. So is their total, below its own.
  void finish_truncating(Warp& warp, const std::vector<Reg>& results, const Reg* previous) const {
    constexpr int kKeptBits = 13, kNone = -1000;
    const auto exponent = [](float value, int least) {
      const int found = int(std::bit_cast<u32>(value) >> 23 & 255) - 127;
      return value == 0 ? kNone : std::max(found, least);
    };
    const auto least_of = [](const Type& type) { return 2 - (1 << (type.exponent_bits - 1)); };
    int b_exponents[32][256];
    for (int k = 0; k < 32; ++k) {
      for (int n = 0; n < columns; ++n) b_exponents[k][n] = exponent(b[k][n], least_of(types.b));
    }
    for (int row = 0; row < 16; ++row) {
      const auto place = [&](const Reg* registers, int n) -> u64& {
        return warp.registers[registers[n / 8 * 4 + row / 8 * 2 + n % 2]][row % 8 * 4 + n % 8 / 2];
      };
      float before[256], units[256], totals[256];
      int largest[256];
      for (int n = 0; n < columns; ++n) {
        before[n] = previous ? as_float(place(previous, n)) : 0;
        largest[n] = std::clamp(exponent(before[n], -126), -100, 127);
      }
      for (int k = 0; k < 32; ++k) {
        const int of_a = exponent(a[row][k], least_of(types.a));
        for (int n = 0; n < columns; ++n)
          largest[n] = std::max(largest[n], of_a + b_exponents[k][n]);
      }
      for (int n = 0; n < columns; ++n) {
        units[n] = as_float(u32(127 + kKeptBits - std::min(largest[n], 127)) << 23);
        totals[n] = std::trunc(before[n] * units[n]);
      }
      for (int k = 0; k < 32; ++k) {
        for (int n = 0; n < columns; ++n) totals[n] += std::trunc(a[row][k] * b[k][n] * units[n]);
      }
      for (int n = 0; n < columns; ++n) {
        place(results.data(), n) = bits_of(totals[n] / units[n]) & ~0u << (23 - kKeptBits);
      }
    }
  }

  const Types& types;
  const int columns;
  float a[16][32], b[32][256];
};

}  // namespace sim
