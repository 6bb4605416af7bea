// Stands in for csrc/common/ptx.cuh, so that generated functors compile for the CPU.
#pragma once

#include <math.h>

#include <bit>

#define EXT_DEVICE inline

namespace ext {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

constexpr float kLog2E = M_LOG2E, kLn2 = M_LN2;

inline float infinity() { return INFINITY; }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_log2(float x) { return log2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_tanh(float x) { return tanhf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __longlong_as_double(u64 bits) { return std::bit_cast<double>(bits); }

template <class T>
T rsqrt(T x) {
  return 1 / sqrt(x);
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

struct bf16 {
  u16 bits;
  operator float() const { return std::bit_cast<float>(u32(bits) << 16); }
};

struct f16 {
  u16 bits;
  operator float() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                      : ldexpf(fraction, -24);
    return bits >> 15 ? -size : size;
  }
};

}  // namespace ext
