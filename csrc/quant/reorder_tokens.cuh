// Copies 16-bit tokens into the order of mx_token_order.cuh, and pads their rows to whole chunks.
#pragma once

#include "common/predicated.cuh"
#include "quant/mx_token_order.cuh"
#include "quant/scaled_formats.cuh"

namespace ext::mx {

// A thread takes one vector of eight values.
template <class Config>
struct ReorderTokens {
  struct Params {
    const bf16* x;
    i64 row_stride;
    bf16* out;
    u32 rows, vectors;  // of a row of x
  };

  static EXT_DEVICE void run(const Params& params) {
    const u32 width = round_up(params.vectors, 16);
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 row = index / width, source = vector_to_reorder(index % width);
    uint4 values = {};
    if (row < params.rows && source < params.vectors)
      values = __ldg(reinterpret_cast<const uint4*>(params.x + row * params.row_stride) + source);
    u32 words[4];
    reorder_in_quad<typename Config::Weights>(words, {values.x, values.y, values.z, values.w});
    store_16_bytes_if(row < params.rows, params.out + 8 * i64(index), words);
  }
};

}  // namespace ext::mx
