// Quantises 16-bit matrices in blocks that run down their columns, as the gradients need.
//
// A thread takes 32 rows of two columns, and the four warps of a CTA take 128 rows.
#pragma once

#include "common/predicated.cuh"
#include "quant/mx_rows.cuh"

namespace ext::mx {

template <class Element, class Format>
class ColumnBlocks {
 public:
  // Rows from `rows` on count as zeros.
  EXT_DEVICE ColumnBlocks(const Element* first, i64 row_stride, int rows) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      words_[i] = load_if(i < rows, reinterpret_cast<const u32*>(first + i * row_stride), 0);
    }
  }

  // Returns the scale.
  EXT_DEVICE u32 encode_column(int side, bool rounds_up, typename Format::Eight (&codes)[4]) const {
    float values[4][8];
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      values[i / 8][i % 8] = Element{u16(words_[i] >> 16 * side)};
      if (i % 8 == 7) largest = max(largest, largest_magnitude(values[i / 8]));
    }
    const u32 scale = scale_for<Format>(largest, rounds_up);
#pragma unroll
    for (int i = 0; i < 4; ++i) codes[i] = encode<Format>(values[i], scale);
    return scale;
  }

 private:
  u32 words_[32];
};

// From [matrices, rows, columns] to data of [matrices, columns, rows], and its scales.
template <class Config>
struct QuantizeColumns {
  using Element = typename Config::Element;
  using Format = typename Config::Format;

  struct Params {
    const Element* x;
    i64 matrix_stride, row_stride;
    u8* data;
    u8* scales;
    u32 blocks, columns, tiles, n_tiles, rounds_up;
  };

  static EXT_DEVICE void run(const Params& params) {
    const u32 rest = blockIdx.x / params.n_tiles, matrix = rest / params.tiles;
    const u32 block = rest % params.tiles * 4 + threadIdx.x / 32;
    const u32 first = blockIdx.x % params.n_tiles * 64 + threadIdx.x % 32 * 2;
    const bool exists = block < params.blocks && first < params.columns;
    const ColumnBlocks<Element, Format> blocks(
        params.x + matrix * params.matrix_stride + 32 * block * params.row_stride + first,
        params.row_stride, 32 * exists);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      struct alignas(16) {
        typename Format::Eight codes[4];
      } encoded;
      const u32 scale = blocks.encode_column(side, params.rounds_up, encoded.codes);
      const i64 place = (i64(matrix) * params.columns + first + side) * params.blocks + block;
      if (exists) reinterpret_cast<decltype(encoded)*>(params.data)[place] = encoded;
      if constexpr (Config::kLayout == kStacked) {
        const u32 padded = matrix * params.n_tiles * 64 + first + side;
        params.scales[swizzled(padded, block, params.tiles)] = scale;
      } else if (exists) {
        params.scales[place] = scale;
      }
    }
  }
};

// To MXFP8 data of [columns, padded rows], and a swizzled matrix of scales for each group. Groups
// start on multiples of 128 there, and end with their last block.
template <class Config>
struct QuantizeGroupColumns {
  using Element = typename Config::Element;

  struct Params {
    Groups groups;
    const Element* x;
    i64 row_stride;
    u8* data;
    u8* scales;
    u32 columns, padded_rows, n_tiles, items;
  };

  static EXT_DEVICE void run(const Params& params) {
    const auto units = [](int, int size) { return ceil_div(size, 128); };
    GroupCursor<decltype(units)> cursor(params.groups, units);
#pragma unroll 1
    for (u32 item = blockIdx.x; item < params.items; item += gridDim.x) {
      const u32 unit = item / params.n_tiles;
      const u32 first = item % params.n_tiles * 64 + threadIdx.x % 32 * 2;
      const Group group = cursor.with_unit(unit);
      if (group.index >= params.groups.count) return;
      const u32 block = 4 * (unit - group.first_unit) + warp_index();
      const int row = group.start + 32 * block;
      const int rows = first < params.columns ? group.end - row : 0;
      const ColumnBlocks<Element, E4M3> blocks(params.x + row * params.row_stride + first,
                                               params.row_stride, rows);
      u8* scales = params.scales + i64(group.first_unit) * ceil_div(params.columns, 128) * 512;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        struct alignas(16) {
          E4M3::Eight codes[4];
        } encoded;
        const u32 scale = blocks.encode_column(side, true, encoded.codes);
        if (rows <= 0) continue;
        const i64 place =
            i64(first + side) * params.padded_rows + 128 * group.first_unit + 32 * block;
        *reinterpret_cast<decltype(encoded)*>(params.data + place) = encoded;
        scales[swizzled(first + side, block, units(0, group.size()))] = scale;
      }
    }
  }
};

// Gives the values that MXFP8 would hold, in bf16. Blocks start at each group's first row.
template <class Config>
struct RoundColumns {
  using Element = typename Config::Element;

  struct Params {
    Groups groups;
    const Element* x;
    i64 row_stride;
    bf16* out;
    u32 columns, n_tiles, items;
  };

  static EXT_DEVICE void run(const Params& params) {
    const auto units = [](int, int size) { return ceil_div(size, 32); };
    GroupCursor<decltype(units)> cursor(params.groups, units);
#pragma unroll 1
    for (u32 item = 4 * blockIdx.x + warp_index(); item < params.items; item += 4 * gridDim.x) {
      const u32 unit = item / params.n_tiles;
      const u32 column = item % params.n_tiles * 64 + threadIdx.x % 32 * 2;
      const Group group = cursor.with_unit(unit);
      if (group.index > params.groups.count) return;
      const int row = group.start + 32 * (unit - group.first_unit);
      const int rows = column < params.columns ? group.end - row : 0;
      const ColumnBlocks<Element, E4M3> blocks(params.x + row * params.row_stride + column,
                                               params.row_stride, rows);
      E4M3::Eight codes[2][4];
      const u32 scales[] = {blocks.encode_column(0, true, codes[0]),
                            blocks.encode_column(1, true, codes[1])};
      u32* out = reinterpret_cast<u32*>(params.out + i64(row) * params.columns + column);
      float values[2][8];
#pragma unroll
      for (int i = 0; i < 32; ++i, out += params.columns / 2) {
        if (i % 8 == 0) {
          decode<E4M3>(codes[0][i / 8], scales[0], values[0]);
          decode<E4M3>(codes[1][i / 8], scales[1], values[1]);
        }
        store_if(i < rows, out, bf16::pack(values[0][i % 8], values[1][i % 8]));
      }
    }
  }
};

}  // namespace ext::mx
