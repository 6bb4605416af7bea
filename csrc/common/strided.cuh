// Stacks of matrices with any strides, and with any number of batch dimensions.
#pragma once

#include "common/ptx.cuh"

namespace ext {

template <int Dims>
struct BatchIndex {
  u32 flat, of[Dims];
};

template <int Dims>
struct BatchShape {
  u32 sizes[Dims];  // outermost first

  EXT_DEVICE BatchIndex<Dims> split(u32 flat) const {
    BatchIndex<Dims> index = {flat};
#pragma unroll
    for (int dim = Dims - 1; dim > 0; --dim) index.of[dim] = flat % sizes[dim], flat /= sizes[dim];
    index.of[0] = flat;
    return index;
  }
};

template <int Dims>
struct BatchStrides {
  i64 of[Dims];

  EXT_DEVICE i64 offset(const BatchIndex<Dims>& batch) const {
    i64 sum = 0;
#pragma unroll
    for (int dim = 0; dim < Dims; ++dim) sum += batch.of[dim] * of[dim];
    return sum;
  }
};

// Strides count elements, and are zero where the tensor is broadcast.
template <class Value, int Dims>
struct Strided {
  Value* data;
  BatchStrides<Dims> batch_strides;
  i64 row_stride, column_stride;

  EXT_DEVICE Value* at(const BatchIndex<Dims>& batch, int row, int column) const {
    return data + batch_strides.offset(batch) + row * row_stride + column * column_stride;
  }
};

}  // namespace ext
