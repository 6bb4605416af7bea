// Rounds rows of floats to int8, each by its own scale.
//
// kWarps warps share a row, and keep it in registers between finding its largest magnitude and
// rounding it. Only what does not fit there is read twice.
#pragma once

#include "common/predicated.cuh"
#include "common/strided.cuh"

namespace ext {

template <class Config>
struct QuantizeRows {
  using Element = typename Config::Element;
  static constexpr int kDims = Config::kBatchDims;
  static constexpr int kWarps = Config::kWarps, kRowThreads = 32 * kWarps;
  static constexpr int kRowsPerBlock = kWarps == 1 ? 4 : 1;
  static constexpr int kPerVector = 16 / sizeof(Element);
  static constexpr int kHeld = 4;  // vectors
  static constexpr int kStride = kRowThreads * kPerVector;

  // Each row counts as a batch. With Config::kAligned, rows are whole aligned vectors.
  struct Params {
    BatchShape<kDims> shape;
    Strided<const Element, kDims> x;
    Strided<const typename Config::Scale, kDims> given_scales;
    i8* q;
    float* scales;
    u32 rows;
    int columns;
  };

  struct Vector {
    u32 words[4];

    EXT_DEVICE float operator[](int i) const {
      if constexpr (kPerVector == 4) {
        return __uint_as_float(words[i]);
      } else {
        return half_at<Element>(words, i);
      }
    }

    // As bits, which order NaN above infinity.
    EXT_DEVICE u32 largest_magnitude() const {
      u32 largest = 0;
#pragma unroll
      for (int i = 0; i < kPerVector; ++i) largest = max(largest, __float_as_uint((*this)[i]) << 1);
      return largest >> 1;
    }
  };

  static EXT_DEVICE void run(const Params& params) {
    const u32 row = blockIdx.x * kRowsPerBlock + threadIdx.x / kRowThreads;
    if (row >= params.rows) return;
    const BatchIndex<kDims> index = params.shape.split(row);
    const Element* x = params.x.at(index, 0, 0);
    const int first = threadIdx.x % kRowThreads * kPerVector, rest = first + kHeld * kStride;
    Vector held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = load(params, x, first + i * kStride);

    float scale;
    if constexpr (Config::kGivenScales) {
      scale = *params.given_scales.at(index, 0, 0);
    } else {
      u32 largest = 0;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) largest = max(largest, held[i].largest_magnitude());
#pragma unroll 1
      for (int column = rest; column < params.columns; column += kStride) {
        largest = max(largest, load(params, x, column).largest_magnitude());
      }
      scale = __uint_as_float(largest_in_row(largest)) / 127;
    }
    if (first == 0) params.scales[row] = scale;

    i8* q = params.q + i64(row) * params.columns;
    // The last step of a division, with the reciprocal found once. It rounds as division does,
    // unless something on the way leaves the normal range.
    const bool is_ordinary = fabsf(scale) > 0x1p-60f && fabsf(scale) < 0x1p60f;
    if (is_ordinary) {
      const float reciprocal = 1 / scale;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        fence_operand(
            held[i].words);  // or the floats of the first pass would be kept, in twice the room
        store(params, q, first + i * kStride, held[i], [&](float value) {
          const float rough = value * reciprocal;
          return fabsf(rough) < 256 ? fmaf(fmaf(-rough, scale, value), reciprocal, rough) : rough;
        });
      }
    }
#pragma unroll 1
    for (int column = is_ordinary ? rest : first; column < params.columns; column += kStride) {
      store(params, q, column, load(params, x, column), [&](float value) { return value / scale; });
    }
  }

  static EXT_DEVICE u32 largest_in_row(u32 mine) {
    const u32 of_warp = __reduce_max_sync(kAllLanes, mine);
    if constexpr (kWarps == 1) return of_warp;
    __shared__ u32 of_warps[kWarps];
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    return __reduce_max_sync(kAllLanes, of_warps[threadIdx.x % kWarps]);
  }

  static EXT_DEVICE Vector load(const Params& params, const Element* x, int column) {
    Vector vector = {};
    if constexpr (Config::kAligned) {
      if (column < params.columns) load_16_bytes(vector.words, x + column);
    } else {
      const auto* bits = reinterpret_cast<const Unsigned<sizeof(Element)>*>(x);
#pragma unroll
      for (int i = 0; i < kPerVector; ++i) {
        const u32 value =
            load_if(column + i < params.columns, bits + (column + i) * params.x.column_stride, 0);
        vector.words[i * 4 / kPerVector] |= value << i * 8 * sizeof(Element) % 32;
      }
    }
    return vector;
  }

  template <class Divide>
  static EXT_DEVICE void store(const Params& params, i8* q, int column, const Vector& vector,
                               Divide divide) {
    Unsigned<kPerVector> bytes = 0;
#pragma unroll
    for (int i = 0; i < kPerVector; ++i) {
      const u8 rounded = round_to_i8(divide(vector[i]));
      if (!Config::kAligned && column + i < params.columns) q[column + i] = rounded;
      bytes |= decltype(bytes)(rounded) << 8 * i;
    }
    if (Config::kAligned && column < params.columns) {
      *reinterpret_cast<decltype(bytes)*>(q + column) = bytes;
    }
  }
};

}  // namespace ext
