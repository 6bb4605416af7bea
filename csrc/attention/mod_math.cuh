// What generated functors call: PyTorch's arithmetic where it differs from C++'s, and table reads.
// Nothing here traps or has undefined behaviour, since mods also run on rows and keys past the end.
#pragma once

#include "common/ptx.cuh"

namespace ext {

// Where a score lies. The kernel gives kv - q as one value plus a constant, so that scores on one
// diagonal share whatever depends on it alone, and no integer has to be converted for each score.
struct Position {
  i32 q, kv, distance;
  f32 real_distance;
  f32 streamed;  // the element of the functor's streamed table, if it has one
};

// What the index of a gather in a learned table depends on, beyond the batch and the head.
enum Reach { kByHead, kByRow, kByColumn, kByDistance, kByScore };

// A new score with its derivatives: by the scaled logit, and by each such gather.
template <int Learned>
struct Derivatives {
  f32 score, derivative;
  struct {
    f32 derivative;
    f32* gradient;
  } tables[Learned + 1];
};

template <class T, int Rank>
struct Table {
  const T* data;
  i64 sizes[Rank], strides[Rank];
};

template <class T>
struct Table<T, 0> {
  const T* data;
};

template <class T>
struct TableRow {
  using Element = T;
  const T* data;
  i64 size;
};

template <class T, int Rank>
EXT_DEVICE TableRow<T> last_dimension(const Table<T, Rank>& table, i64 offset) {
  return {table.data + offset, table.sizes[Rank - 1]};
}

template <class T>
EXT_DEVICE T read(const T* address) {
  return __ldg(address);
}
EXT_DEVICE bool read(const bool* address) { return __ldg(reinterpret_cast<const u8*>(address)); }
EXT_DEVICE float read(const bf16* address) { return bf16{__ldg(&address->bits)}; }
EXT_DEVICE float read(const f16* address) { return f16{__ldg(&address->bits)}; }

// NaN wins, as in torch.minimum and torch.maximum.
template <class T>
EXT_DEVICE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

template <class T>
EXT_DEVICE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

// A negative index counts from the end; one that is still outside is moved to the nearest element.
template <class T>
EXT_DEVICE T bound_index(T index, T size) {
  return minimum<T>(index < 0 ? maximum<T>(index + size, 0) : index, size - 1);
}

// Integer division by zero gives zero. Dividing by -1 is a negation, which may wrap.
template <class T>
EXT_DEVICE T trunc_div(T a, T b) {
  const T quotient = a / (b == 0 || b == -1 ? 1 : b);
  return b == 0 ? 0 : b == -1 ? T(0ull - u64(a)) : quotient;
}

template <class T>
EXT_DEVICE T trunc_mod(T a, T b) {
  return a % (b == 0 || b == -1 ? 1 : b);
}

template <class T>
EXT_DEVICE T floor_div(T a, T b) {
  const T rest = trunc_mod(a, b);
  return trunc_div(a, b) - (rest != 0 && (rest < 0) != (b < 0));
}

template <class T>
EXT_DEVICE T floor_mod(T a, T b) {
  const T rest = trunc_mod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
EXT_DEVICE T real_floor_mod(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// Python's a // b, which floor(a / b) misses when the quotient rounds up to a whole number.
template <class T>
EXT_DEVICE T real_floor_div(T a, T b) {
  if (b == 0) return a / b;
  const T rest = fmod(a, b);
  const T quotient = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
  const T whole = floor(quotient);
  return quotient - whole > T(0.5) ? whole + 1 : whole;
}

// A negative count, or one beyond the width, shifts everything out.
template <class T>
EXT_DEVICE T shift_left(T a, T count) {
  return u64(count) < 8 * sizeof(T) ? T(u64(a) << count) : 0;
}

template <class T>
EXT_DEVICE T shift_right(T a, T count) {
  return u64(count) < 8 * sizeof(T) ? a >> count : a < 0 ? -1 : 0;
}

EXT_DEVICE i64 int_pow(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 ? 1 : base == -1 ? 1 - 2 * (exponent & 1) : 0;
  u64 result = 1;
  for (u64 square = base; exponent; exponent >>= 1, square *= square) {
    if (exponent & 1) result *= square;
  }
  return result;
}

template <class Element>
EXT_DEVICE f32 rounded_to(f32 value) {
  return Element{rounded_bits<Element>(value)};
}

// A product that the compiler will not fuse with a sum, for values that are compared or rounded.
EXT_DEVICE f32 exact_mul(f32 a, f32 b) { return __fmul_rn(a, b); }
EXT_DEVICE f64 exact_mul(f64 a, f64 b) { return __dmul_rn(a, b); }

}  // namespace ext
