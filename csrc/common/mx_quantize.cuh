// Quantises rows to an MX format, or moves existing scales, into any layout of the scales. Both
// walk the padded rows, so that they write the padding's zeros too.
#pragma once

#include "common/mx_rows.cuh"

namespace ext::mx {

// A lane takes eight values at a time, so that a quad has a block.
template <class Config>
struct Quantize {
  using Element = typename Config::Element;
  using Format = typename Config::Format;
  static constexpr int kPieces = 4;  // of a lane, in a segment

  struct Params {
    RowsProblem problem;
    const Element* x;
    i64 row_stride;
    typename Format::Eight* data;
    u8* scales;
    int rounds_up;
  };

  static EXT_DEVICE void run(const Params& params) {
    Rows<Config::kLayout> rows(params.problem);
    const int lane = threadIdx.x % 32, pieces = 4 * params.problem.blocks;
    rows.for_each_item(blockIdx.x, gridDim.x, [&](u32 padded, int segment) {
      const Row row = rows.with_padded(padded);
      const int first = segment * 32 * kPieces + lane;
      const Element* x = params.x + row.index * params.row_stride + 8 * first;
      auto* data = params.data + i64(row.index) * pieces + first;
      EightOf<Element> held[kPieces] = {};
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (row.has_scales && first + 32 * i < pieces) held[i].load(x + 256 * i);
      }
      u32 own_scale = 0;  // lane i of a quad stores that of its piece i
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        float values[8];
        held[i].unpack(values);
        u32 largest = largest_magnitude(values);
        largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 1));
        largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 2));
        const u32 scale = scale_for<Format>(largest, params.rounds_up);
        const auto codes = encode<Format>(values, scale);
        if (row.index >= 0 && first + 32 * i < pieces) data[32 * i] = codes;
        if (lane % 4 == i) own_scale = scale;
      }
      const i64 place = rows.place(row, first / 4 + lane % 4 * 8);
      if (place >= 0) params.scales[place] = own_scale;
    });
  }
};

// A lane takes one scale.
template <class Config>
struct Swizzle {
  struct Params {
    RowsProblem problem;
    const u8* plain;
    u8* scales;
  };

  static EXT_DEVICE void run(const Params& params) {
    Rows<Config::kLayout> rows(params.problem);
    rows.for_each_item(blockIdx.x, gridDim.x, [&](u32 padded, int segment) {
      const Row row = rows.with_padded(padded);
      const int block = 32 * segment + threadIdx.x % 32, blocks = params.problem.blocks;
      const bool exists = row.has_scales && block < blocks;
      const u8 scale = exists ? params.plain[i64(row.index) * blocks + block] : 0;
      if (const i64 place = rows.place(row, block); place >= 0) params.scales[place] = scale;
    });
  }
};

}  // namespace ext::mx
