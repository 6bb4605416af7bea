// Neighbouring values that are loaded and stored together, for kernels that memory bounds.
#pragma once

#include "common/ptx.cuh"

namespace ext {

template <class Value, int Count>
struct alignas(Count * sizeof(Value) < 16 ? Count * sizeof(Value) : 16) Vector {
  Value of[Count];
};

// A matrix whose rows are contiguous, and made of whole, aligned vectors.
template <class Value, int Count>
struct VectorRows {
  Value* data;
  i64 stride;

  EXT_DEVICE Vector<Value, Count>* row(i64 index) const {
    return reinterpret_cast<Vector<Value, Count>*>(data + index * stride);
  }
};

template <class Element, int Count>
EXT_DEVICE Vector<Element, Count> rounded_vector(const float (&values)[Count]) {
  Vector<Element, Count> vector;
  if constexpr (Count % 2 == 0 && sizeof(Element) == 2) {
    auto* pairs = reinterpret_cast<u32*>(&vector);
#pragma unroll
    for (int i = 0; i < Count; i += 2) pairs[i / 2] = Element::pack(values[i], values[i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) vector.of[i].bits = rounded_bits<Element>(values[i]);
  }
  return vector;
}

}  // namespace ext
