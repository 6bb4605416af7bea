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

  const Types& types;
  const int columns;
  float a[16][32], b[32][256];
};

}  // namespace sim
