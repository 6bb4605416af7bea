// Turns rows into what 16-bit tensor cores can multiply with MX weights, or dequantises them.
#pragma once

#include "common/fragment.cuh"
#include "common/predicated.cuh"
#include "quant/mx_rows.cuh"
#include "quant/mx_token_order.cuh"

namespace ext::mx {

// With Config::kReorders, rows are padded to whole chunks, in the order for Config::Weights.
template <class Config>
struct Dequantize {
  using Element = typename Config::Element;
  using Eight = typename Config::Format::Eight;
  static constexpr int kVectors = 8;  // of a lane, in a segment

  struct Params {
    RowsProblem problem;
    const u8* data;
    i64 row_stride;
    const u8* scales;
    Element* out;
    GroupFilter filter;
  };

  static EXT_DEVICE void run(const Params& params) {
    const int lane = threadIdx.x % 32, vectors = 4 * params.problem.blocks;
    if (params.filter.takes_none(params.problem.groups)) return;
    Rows<Config::kLayout> rows(params.problem);
    rows.for_each_item(blockIdx.x, gridDim.x, [&](int index, int segment) {
      const int place = segment * 32 * kVectors + lane;
      const int first = Config::kReorders ? vector_to_reorder(place) : place;
      const auto* data = reinterpret_cast<const Eight*>(params.data + index * params.row_stride);
      Eight codes[kVectors];
      u32 scales[kVectors];
#pragma unroll
      for (int i = 0; i < kVectors; ++i) codes[i] = __ldg(data + min(first + 32 * i, vectors - 1));
      const Row row = rows.with_index(index);
      if (!row.has_scales || !params.filter.takes(row.group)) return;
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        scales[i] = rows.scale(params.scales, row, first / 4 + 8 * i);
      const int width = Config::kReorders ? round_up(vectors, 16) : vectors;
      Element* out = params.out + 8 * (i64(index) * width + place);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        float values[8];
        decode<typename Config::Format>(codes[i], scales[i], values);
        if constexpr (Config::kReorders) {
          u32 vector[4], words[4];
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            vector[j] = first + 32 * i < vectors ? bf16::pack(values[2 * j], values[2 * j + 1]) : 0;
          }
          reorder_in_quad<typename Config::Weights>(words, vector);
          store_16_bytes_if(place + 32 * i < width, out + 256 * i, words);
        } else if (place + 32 * i < width) {
          EightOf<Element>::store(out + 256 * i, values);
        }
      }
    });
  }
};

// fp16 lacks the range for scaled weights, so each value becomes an exact sum of two in bf16.
struct SplitHiLo {
  struct Params {
    RowsProblem problem;
    const f16* x;
    i64 row_stride;
    bf16* parts;  // [2, rows, K]
  };

  static EXT_DEVICE void run(const Params& params) {
    const RowsProblem& problem = params.problem;
    Rows<kPlain>(problem).for_each_item(blockIdx.x, gridDim.x, [&](int index, int segment) {
      const int column = 8 * (32 * segment + threadIdx.x % 32), columns = 32 * problem.blocks;
      if (column >= columns) return;
      EightOf<f16> held;
      held.load(params.x + index * params.row_stride + column);
      float high[8], low[8];
      held.unpack(low);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        high[i] = __uint_as_float(bf16::pack(0, low[i]));
        low[i] = fabsf(high[i]) < infinity() ? low[i] - high[i] : 0;
      }
      bf16* target = params.parts + i64(index) * columns + column;
      EightOf<bf16>::store(target, high);
      EightOf<bf16>::store(target + i64(problem.groups.rows) * columns, low);
    });
  }
};

}  // namespace ext::mx
