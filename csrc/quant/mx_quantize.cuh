// Quantises rows to an MX format, or moves existing scales, into any layout of the scales. Both
// visit the padded rows, so that they write the padding's zeros too.
#pragma once

#include "quant/mx_rows.cuh"

namespace ext::mx {

// A lane takes eight values at a time, so that a quad has a block. A warp takes 128 values of the
// eight rows whose swizzled scales share a sector of memory: two neighbours, and every 32nd.
template <class Config>
struct Quantize {
  using Element = typename Config::Element;
  using Format = typename Config::Format;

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
    const int lane = threadIdx.x % 32, vectors = 4 * params.problem.blocks;
    rows.for_each_item(blockIdx.x, gridDim.x, [&](u32 octet, int tile) {
      const Row upper = rows.with_padded(octet / 16 * 128 + octet % 16 * 2);
      const Row first = upper.below(lane / 16);
      const int vector = 16 * tile + lane % 16, rows_left = vector < vectors ? first.rows_left : 0;
      const Element* x = params.x + first.index * params.row_stride + 8 * vector;
      auto* data = params.data + i64(first.index) * vectors + vector;
      EightOf<Element> held[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first.has_scales && 32 * i < rows_left) held[i].load(x + 32 * i * params.row_stride);
      }
      u32 own_scale = 0;  // lane i of a quad stores that of its row i
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (Config::kLayout == kRagged && 32 * i >= upper.rows_left) break;
        const u32 scale = scale_for<Format>(held[i].largest_in_block(), params.rounds_up);
        const auto codes = held[i].template encoded<Format>(scale);
        if (32 * i < rows_left) data[32ll * i * vectors] = codes;
        if (lane % 4 == i) own_scale = scale;
      }
      const i64 place = rows.place(first.below(lane % 4 * 32), vector / 4);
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
      const bool exists = row.has_scales && row.rows_left > 0 && block < blocks;
      const u8 scale = exists ? params.plain[i64(row.index) * blocks + block] : 0;
      if (const i64 place = rows.place(row, block); place >= 0) params.scales[place] = scale;
    });
  }
};

}  // namespace ext::mx
