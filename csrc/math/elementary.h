// Exponentials and logarithms, over just the ranges that the formulas need.
#pragma once

#include "math/polynomials.h"

namespace ac {

constexpr double kLog2e = 1.4426950408889634074;
constexpr double kLn2 = 0.69314718055994530942;

// 2^(x * rate) = scale * 2^fraction, where x * rate <= 0 and |fraction| <= 1/2. The scale is zero
// below the normal range. Callers pass their constant factor as `rate`, which saves a rounding and
// shortens the chain of instructions that a CPU waits on.
template <class V>
struct PowerOfTwo {
  V scale, fraction;

  INLINE PowerOfTwo(V x, double rate) {
    constexpr double bias = kSingle<V> ? 127 : 1023;
    // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    const V magic((kSingle<V> ? 0x1.8p23 : 0x1.8p52) + bias), limit(-bias / rate);
    x = rate > 0 ? at_least(x, limit) : at_most(x, limit);
    const V rounded = mul_add(x, V(rate), magic);
    scale = shift_to_exponent(rounded);
    fraction = mul_add(x, V(rate), magic - rounded);
  }
};

// exp(x * rate) for x * rate <= 0.
template <class V>
INLINE V exp_negative(V x, double rate = 1) {
  if constexpr (Traits<V>::kHasExp2) {
    return hardware_exp2(x * V(rate * kLog2e));
  } else if constexpr (Traits<V>::kHasScale) {
    const V t = x * V(rate * kLog2e), r = fractional_part(t);
    return scale_by(mul_add(exp2_polynomial(r), r, V(1)), t - r);
  } else {
    const PowerOfTwo<V> p(x, rate * kLog2e);
    return mul_add(exp2_polynomial(p.fraction), p.scale * p.fraction, p.scale);
  }
}

// exp(-x) as a product, for any x. It is infinite where that overflows.
template <class V>
struct ExpOfNegated {
  V scale, factor;

  INLINE explicit ExpOfNegated(V x) {
    const PowerOfTwo<V> p(at_least(x, V((kSingle<V> ? -128 : -1024) * kLn2)), -kLog2e);
    scale = p.scale;
    factor = mul_add(exp2_polynomial(p.fraction), p.fraction, V(1));
  }
};

// exp(x * rate) and exp(x * rate) - 1, from one polynomial, for x * rate <= 0.
template <class V>
struct ExpAndExpm1 {
  V exp, expm1;

  INLINE ExpAndExpm1(V x, double rate) {
    const PowerOfTwo<V> p(x, rate * kLog2e);
    const V step = p.scale * p.fraction, polynomial = exp2m1_polynomial(p.fraction);
    exp = mul_add(step, polynomial, p.scale);
    expm1 = mul_add(step, polynomial, p.scale - V(1));
  }
};

template <class V>
INLINE V expm1_negative(V x, double rate) {
  return ExpAndExpm1<V>(x, rate).expm1;
}

// log(1 + x) for finite x >= 0.
template <class V>
INLINE V log1p_positive(V x) {
  const V k = exponent(x + V(1));
  const V shrink = PowerOfTwo<V>(k, -1).scale;
  return mul_add(k, V(kLn2), log1p_unit(mul_add(x, shrink, shrink - V(1))));
}

}  // namespace ac
