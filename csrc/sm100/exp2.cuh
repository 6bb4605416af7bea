// exp2 from a polynomial. sm_100's special function units take as long over a block's exponentials
// as the tensor cores over its MMAs, while its FMA units are half idle.
#pragma once

#include "sm100/ptx.cuh"

namespace ext::sm100 {

// For x up to 127. The relative error is below 3e-6, which lse's accuracy needs: a cubic's is 1e-4.
// Whole numbers are exact, x below -126.5 gives zero, and NaN gives NaN.
EXT_DEVICE float2 polynomial_exp2(float2 x) {
  // Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
  constexpr float kShifter = 0x1.8p23f + 127;
  // The minimax fit of (2^f - 1) / f, for the relative error of 2^f from -1/2 to 1/2.
  constexpr float kCoefficients[] = {0.693124175f, 0.240240991f, 0.0559064262f, 0.00958285294f};
  const auto both = [](float value) { return float2{value, value}; };
  const auto power_of_two = [](float shifted) {
    return __uint_as_float(__float_as_uint(shifted) << 23);
  };
  x = {max_or_nan(x.x, -127.f), max_or_nan(x.y, -127.f)};
  const float2 shifted = add(x, both(kShifter));
  const float2 fraction = add(x, fma(shifted, both(-1.f), both(kShifter)));
  float2 sum = both(kCoefficients[3]);
#pragma unroll
  for (int i = 2; i >= 0; --i) sum = fma(sum, fraction, both(kCoefficients[i]));
  // Adding to the exponent's bits instead would turn NaN into a number.
  return multiply(fma(sum, fraction, both(1.f)),
                  {power_of_two(shifted.x), power_of_two(shifted.y)});
}

}  // namespace ext::sm100
