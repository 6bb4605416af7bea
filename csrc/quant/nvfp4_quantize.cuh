// Quantises ragged tokens to NVFP4: e2m1, with a swizzled scale in e4m3 for each 16, and a factor in
// fp32 for each token. The factor takes the token's largest value to that of the format.
#pragma once

#include "quant/mx_rows.cuh"

namespace ext::mx {

// A warp takes a token, which it reads twice. A lane takes eight values at a time.
template <class Config>
struct QuantizeNvfp4 {
  using Element = typename Config::Element;
  static constexpr float kLargestCode = 6, kLargestScale = 448;

  struct Params {
    RowsProblem problem;
    const Element* x;
    i64 row_stride;
    u32* data;
    u8* scales;
    float* factors;
  };

  static EXT_DEVICE void run(const Params& params) {
    Rows<kRagged> rows(params.problem);
    const int lane = threadIdx.x % 32, vectors = 2 * params.problem.blocks;
    rows.for_each_item(blockIdx.x, gridDim.x, [&](int index, int) {
      const Row row = rows.with_index(index);
      if (!row.has_scales) return;
      const auto read = [&](int vector, float (&values)[8]) {
        EightOf<Element> held = {};
        if (vector < vectors) held.load(params.x + index * params.row_stride + 8 * vector);
        held.unpack(values);
      };
      float values[8];
      u32 largest = 0;  // as bits, which order NaN above infinity
      for (int first = 0; first < vectors; first += 32) {
        read(first + lane, values);
        largest = max(largest, largest_magnitude(values));
      }
      largest = __reduce_max_sync(kAllLanes, largest);
      const float factor =
          max_or_nan(__uint_as_float(largest) / (kLargestCode * kLargestScale), 0x1p-126f);
      if (lane == 0) params.factors[index] = factor;
      for (int first = 0; first < vectors; first += 32) {
        const int vector = first + lane;
        read(vector, values);
        const u8 scale = to_codes(values, 1 / factor);
        if (vector >= vectors) continue;
        params.data[i64(index) * vectors + vector] = E2M1::encode(values);
        if (lane % 2 == 0) params.scales[rows.place(row, vector / 2)] = scale;
      }
    });
  }

  // For a whole warp, in which two lanes hold a block. Returns its scale, and divides by that.
  static EXT_DEVICE u8 to_codes(float (&values)[8], float inverse_factor) {
    const u32 own = largest_magnitude(values);
    const float largest = __uint_as_float(max(own, __shfl_xor_sync(kAllLanes, own, 1)));
    const u8 scale = round_to_fp8<4>(largest * inverse_factor * (1 / kLargestCode), 0);
    const float inverse_scale = scale ? 1 / float(f16{u16(fp8_to_halves<4>(scale))}) : 0;
#pragma unroll
    for (float& value : values) value = value * inverse_factor * inverse_scale;
    return scale;
  }
};

}  // namespace ext::mx
