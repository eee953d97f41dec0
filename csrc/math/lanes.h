// Everything in math/ is generic in a type V of lanes: a scalar in a CUDA thread, a SIMD vector on
// a CPU. Beside arithmetic and comparisons, each device gives V:
//
//   Traits<V>                 Scalar, Mask, and which shortcuts to 2^x the hardware has
//   where(mask, a, b)
//   mul_add(a, b, c)          the only fused arithmetic: contraction is off, so that a result
//                             never depends on which copy of a loop computed it
//   at_least(x, low), at_most(x, high)    both keep a NaN in x
//   magnitude(x), with_sign(magnitude, x)
//   reciprocal(x)             to an ulp, for normal x
//   quotient(a, b)            a / b, or a * reciprocal(b) where that is quicker
//   exponent(x)               floor(log2(x)), for normal positive x
//   shift_to_exponent(x)      the low bits of x, moved into the exponent field
#pragma once

#include <cfloat>
#include <cmath>

#ifdef AC_CUDA
#include "cuda/lanes.h"
#else
#include "cpu/lanes.h"
#endif

namespace ac {

template <class V>
using Scalar = typename Traits<V>::Scalar;
template <class V>
using Mask = typename Traits<V>::Mask;
template <class V>
constexpr bool kSingle = sizeof(Scalar<V>) == 4;
template <class V>
constexpr double kLargest = kSingle<V> ? FLT_MAX : DBL_MAX;

constexpr double kInfinity = INFINITY;

// x * factor, except that the result is zero if `factor` is zero, even for an infinite x.
template <class V>
INLINE V multiply_or_zero(V x, V factor) {
  return where(factor != V(0), x * factor, V(0));
}

}  // namespace ac
