// How the kernels that convert rows of MX data share them out, and where they find a row's scales.
#pragma once

#include "common/groups.cuh"
#include "common/predicated.cuh"
#include "quant/mx_formats.cuh"

namespace ext::mx {

// Plain scales are [rows, blocks]. Swizzled ones start each matrix of a stack, or each ragged
// group, on a multiple of 128 rows: their rows are "padded rows".
enum Layout { kPlain, kStacked, kRagged };

struct RowsProblem {
  Groups groups;  // `rows` always counts the data's rows
  int matrix_rows, blocks, tiles;
  u32 segments, items;  // a warp takes one segment of a row at a time
  i64 scale_bytes;
};

struct Row {
  int index;  // in the data
  u32 padded;
  int group;
  bool has_scales;  // the tail has none
  int rows_left;    // of its group or matrix, with itself; so not positive in the padding

  EXT_DEVICE Row below(int down) const {
    return {index + down, padded + down, group, has_scales, rows_left - down};
  }
};

// For a whole warp.
template <int Kind>
class Rows {
  struct PaddedRows {
    EXT_DEVICE u32 operator()(int, int size) const { return round_up(size, 128); }
  };

 public:
  EXT_DEVICE explicit Rows(const RowsProblem& problem)
      : problem_(problem), cursor_(problem.groups, {}) {}

  EXT_DEVICE Row with_index(int index) {
    if (Kind == kPlain) return {index, u32(index), 0, true};
    if (Kind == kStacked) {
      const u32 rows = problem_.matrix_rows;
      return {index, index / rows * round_up(rows, 128) + index % rows, 0, true};
    }
    const Group group = cursor_.with_row(index);
    return {index, group.first_unit + (index - group.start), group.index, is_real(group)};
  }

  EXT_DEVICE Row with_padded(u32 padded) {
    if (Kind == kPlain) return {int(padded), padded, 0, true, problem_.groups.rows - int(padded)};
    if (Kind == kStacked) {
      const u32 rows = problem_.matrix_rows, height = round_up(rows, 128);
      const int down = padded % height;
      return {int(padded / height * rows + down), padded, 0, true, int(rows) - down};
    }
    const Group group = cursor_.with_unit(padded);
    const int down = padded - group.first_unit;
    return {group.start + down, padded, group.index, is_real(group), group.size() - down};
  }

  // Negative if the scales have no such place.
  EXT_DEVICE i64 place(const Row& row, int block) const {
    if (Kind == kPlain)
      return block < problem_.blocks && row.index < problem_.groups.rows
                 ? i64(row.index) * problem_.blocks + block
                 : -1;
    const i64 at = swizzled(row.padded, block, problem_.tiles);
    return block < 4 * problem_.tiles && at < problem_.scale_bytes ? at : -1;
  }

  // Scales that are too few for their groups give NaN.
  EXT_DEVICE u32 scale(const u8* scales, const Row& row, int block) const {
    const i64 at = place(row, block);
    return at < 0 ? kNanScale : __ldg(scales + at);
  }

  // Calls visit(row number, segment) for this warp's items, in rising order.
  template <class Visit>
  EXT_DEVICE void for_each_item(u32 block, u32 blocks, Visit visit) const {
    const u32 warps = blockDim.x / 32;
#pragma unroll 1
    for (u32 item = block * warps + warp_index(); item < problem_.items; item += blocks * warps) {
      visit(item / problem_.segments, item % problem_.segments);
    }
  }

 private:
  EXT_DEVICE bool is_real(const Group& group) const { return group.index < problem_.groups.count; }

  const RowsProblem& problem_;
  GroupCursor<PaddedRows> cursor_;
};

// Eight floats of any type, as they lie in memory.
template <class Element>
struct alignas(16) EightOf {
  u32 words[2 * sizeof(Element)];

  EXT_DEVICE void load(const Element* source) {
#pragma unroll
    for (int i = 0; i < sizeof(Element) / 2; ++i) {
      load_16_bytes(reinterpret_cast<u32(&)[4]>(words[4 * i]), source + 4 * i);
    }
  }

  EXT_DEVICE void unpack(float (&values)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (sizeof(Element) == 4) {
        values[i] = __uint_as_float(words[i]);
      } else {
        values[i] = half_at<Element>(words, i);
      }
    }
  }

  // For a whole warp, in which each quad holds a block. As bits, which order NaN above infinity.
  EXT_DEVICE u32 largest_in_block() const {
    float values[8];
    if constexpr (sizeof(Element) == 4) {
      unpack(values);
    } else {
      const auto larger = larger_halves<Element>;
      const u32 pair = larger(larger(words[0], words[1]), larger(words[2], words[3]));
      values[0] = Element{u16(larger(pair, pair >> 16))};
    }
    u32 largest = sizeof(Element) == 4 ? largest_magnitude(values) : __float_as_uint(values[0]);
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    return max(largest, __shfl_xor_sync(kAllLanes, largest, 2));
  }

  template <class Format>
  EXT_DEVICE typename Format::Eight encoded(u32 scale) const {
    if constexpr (Format::kBits == 4 && sizeof(Element) == 2) {
      if constexpr (Element::kIsBfloat) {
        const u32 factor = permute(__float_as_uint(inverse_value(scale)), 0, 0x3232);
        u32 scaled[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) scaled[i] = multiply_halves<bf16>(words[i], factor);
        return Format::encode(scaled);
      }
    }
    float values[8];
    unpack(values);
    return encode<Format>(values, scale);
  }

  static EXT_DEVICE void store(Element* target, const float (&v)[8]) {
    if constexpr (sizeof(Element) == 4) {
      reinterpret_cast<float4*>(target)[0] = {v[0], v[1], v[2], v[3]};
      reinterpret_cast<float4*>(target)[1] = {v[4], v[5], v[6], v[7]};
    } else {
      const u32 words[] = {Element::pack(v[0], v[1]), Element::pack(v[2], v[3]),
                           Element::pack(v[4], v[5]), Element::pack(v[6], v[7])};
      store_16_bytes_if(true, target, words);
    }
  }
};

}  // namespace ext::mx
