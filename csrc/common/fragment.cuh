// One thread's share of a warp's 16 x Columns accumulator, as mma.sync and wgmma lay it out.
// Lane l holds rows l / 4 and l / 4 + 8 and, of every eight columns, 2 * (l % 4) and the next.
#pragma once

#include "common/ptx.cuh"

namespace ext {

// A [batch, heads, length, dim] tensor whose rows are contiguous.
template <class Value>
struct RowTensor {
  Value* data;
  i64 batch_stride, head_stride, row_stride;

  EXT_DEVICE Value* row(int batch, int head, int index) const {
    return data + batch * batch_stride + head * head_stride + index * row_stride;
  }
};

// The rows before `end` of one batch entry.
struct StoredRows {
  int batch, end;
  int split = 0;  // for the results of a split tile
};

using RowInput = RowTensor<const u16>;  // rows start at multiples of 16 bytes
using RowOutput = RowTensor<u16>;

// A value for each of the thread's two rows.
struct RowPair {
  float of[2];
};

// A fragment rounded to 16 bits: the A operand of another MMA, 16 columns a step.
template <int Columns>
struct Operand {
  u32 words[Columns / 16][4];

  // Elements 2 * pair and 2 * pair + 1 of this thread's row 0 or 1.
  EXT_DEVICE u32& at(int row, int pair) { return words[pair / 2][pair % 2 * 2 + row]; }
};

// In 8 bits, a word holds two pairs that lie 8 columns apart. The B operand's rows have to be
// in that order too.
template <class Element, int Columns>
using Rounded = Operand<Columns * sizeof(Element) / 2>;

// Takes the pairs of one row in order.
template <class Element>
class RowPacker {
 public:
  template <int Columns>
  EXT_DEVICE void put(Operand<Columns>& operand, int row, int pair, float2 values) {
    if constexpr (sizeof(Element) == 2) {
      operand.at(row, pair) = Element::pack(values.x, values.y);
    } else {
      if (pair % 2) operand.at(row, pair / 2) = Element::pack(held_, values);
      held_ = values;
    }
  }

 private:
  float2 held_;
};

template <int Columns, class Value = float>
struct Fragment {
  static_assert(Columns % 16 == 0, "an MMA takes 16 columns at a time");
  static constexpr int kRows = 2, kLanes = 4;  // of a thread, and that share a row
  static constexpr int kPerRow = Columns / kLanes;

  alignas(16) Value values[Columns / 2];

  // Element i of this thread's row 0 or 1.
  EXT_DEVICE Value& at(int row, int i) { return values[i / 2 * 4 + row * 2 + i % 2]; }

  static EXT_DEVICE int first_row() { return thread_index() % 32 / 4; }
  static EXT_DEVICE int first_column() { return thread_index() % 4 * 2; }
  static EXT_DEVICE constexpr int row_offset(int row) { return 8 * row; }
  static EXT_DEVICE constexpr int column_offset(int i) { return i / 2 * 8 + i % 2; }

  // Calls visit(value, row, i) for every element.
  template <class Visit>
  EXT_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPerRow; ++i) {
      visit(at(0, i), 0, i);
      visit(at(1, i), 1, i);
    }
  }

  EXT_DEVICE void scale_rows(RowPair factors) {
    for_each([&](float& value, int row, int) { value *= factors.of[row]; });
  }

  template <class Element>
  EXT_DEVICE void pack(Rounded<Element, Columns>& operand) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      RowPacker<Element> packer;
#pragma unroll
      for (int pair = 0; pair < Columns / 8; ++pair) {
        packer.put(operand, row, pair, {at(row, 2 * pair), at(row, 2 * pair + 1)});
      }
    }
  }
};

// The same interface for TMEM's layout, in which lane l of a warp has all of row l.
template <int Columns>
struct WholeRow {
  static constexpr int kRows = 1, kLanes = 1, kPerRow = Columns;

  float values[Columns];

  EXT_DEVICE float& at(int, int i) { return values[i]; }

  static EXT_DEVICE constexpr int first_column() { return 0; }
  static EXT_DEVICE constexpr int row_offset(int) { return 0; }
  static EXT_DEVICE constexpr int column_offset(int i) { return i; }

  template <class Visit>
  EXT_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < Columns; ++i) visit(values[i], 0, i);
  }

  EXT_DEVICE void scale_rows(RowPair factors) {
    for_each([&](float& value, int, int) { value *= factors.of[0]; });
  }
};

// Word j of lane i of a quad becomes word i of lane j. This converts between 32 columns of a row
// of an Operand and 16 contiguous bytes a lane.
EXT_DEVICE void transpose_quad(u32 (&words)[4], int quad_lane) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = quad_lane & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const int high = low + distance;
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[high], distance);
      words[low] = upper ? received : words[low];
      words[high] = upper ? words[high] : received;
    }
  }
}

}  // namespace ext
