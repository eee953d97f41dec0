// The lanes of math/lanes.h in a CUDA thread: plain floats and doubles.
#pragma once

#include <cuda/hardware.h>

#include <cmath>
#include <cstring>

namespace ac {

constexpr int kWarp = 32;

template <class V>
struct Traits {
  using Scalar = V;
  using Mask = bool;
  static constexpr bool kHasExp2 = sizeof(V) == 4, kHasScale = false;
};

template <class To, class From>
INLINE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
INLINE V where(bool mask, V a, V b) {
  return mask ? a : b;
}
template <class V>
INLINE V at_least(V x, V low) {
  return low > x ? low : x;
}
template <class V>
INLINE V at_most(V x, V high) {
  return high < x ? high : x;
}
template <class V>
INLINE V mul_add(V a, V b, V c) {
  return std::fma(a, b, c);
}
template <class V>
INLINE V magnitude(V x) {
  return std::fabs(x);
}
template <class V>
INLINE V with_sign(V size, V x) {
  return std::copysign(size, x);
}

INLINE double reciprocal(double x) { return 1 / x; }
INLINE float quotient(float a, float b) { return a * reciprocal(b); }
INLINE double quotient(double a, double b) { return a / b; }
INLINE float shift_to_exponent(float x) { return bits_as<float>(bits_as<uint32_t>(x) << 23); }
INLINE double shift_to_exponent(double x) { return bits_as<double>(bits_as<uint64_t>(x) << 52); }
INLINE float exponent(float x) { return int(bits_as<uint32_t>(x) >> 23) - 127; }
INLINE double exponent(double x) { return int(bits_as<uint64_t>(x) >> 52) - 1023; }

INLINE float widen(BFloat16 x) { return bits_as<float>(uint32_t(x.bits) << 16); }
INLINE float widen(float x) { return x; }
INLINE double widen(double x) { return x; }
INLINE float widen(uint8_t x) { return x; }

}  // namespace ac
