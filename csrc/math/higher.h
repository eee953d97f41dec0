// Second and third derivatives, and the elementwise operations that apply them.
//
// They are closed forms, because differentiating a slope term by term cancels wherever the result
// crosses zero, as most do at x = 0. A formula need not have them: the reference is then used.
#pragma once

#include "math/maps.h"

namespace ac {

template <class V>
struct Higher {
  V second, third;
};

// The derivatives of sigmoid(z) are slope, slope * ratio2 and slope * ratio3.
template <class V>
struct LogisticRatios {
  V value, slope, ratio2, ratio3;

  INLINE explicit LogisticRatios(V z) {
    const ExpAndExpm1<V> e(magnitude(z), -1);
    const V tail = e.exp, upper = reciprocal(tail + V(1));
    value = where(z > V(0), upper, tail * upper);
    slope = tail * upper * upper;
    ratio2 = with_sign(e.expm1 * upper, -z);  // -tanh(z / 2)
    ratio3 = mul_add(slope, V(-6), V(1));
  }
};

template <class V>
INLINE V clamp_to(V x, double limit) {
  return at_most(at_least(x, V(-limit)), V(limit));
}

// Beyond this, exp(-x) is zero even in float64.
constexpr double kExpSaturated = 750;

#define HIGHER(Formula) \
  template <class V>    \
  INLINE Higher<V> higher(Formula, V x, [[maybe_unused]] const Constants<V>& k)

HIGHER(Sigmoid) {
  const LogisticRatios<V> s(x);
  return {s.slope * s.ratio2, s.slope * s.ratio3};
}

HIGHER(Tanh) {
  const LogisticRatios<V> s(x + x);
  return {V(8) * s.slope * s.ratio2, V(16) * s.slope * s.ratio3};
}

// The second derivative jumps at 0, where PyTorch takes zero.
HIGHER(Elu) {
  const V second = where(x >= V(0), V(0), Elu::slope(x, k) * k.c);
  return {second, second * k.c};
}

HIGHER(EluFromOutput) { return {where(x >= V(0), V(0), k.c), V(0)}; }

HIGHER(Gelu) {
  const V z = clamp_to(x, kGeluSaturated);
  const V density = V(0.39894228040143267794) * exp_negative(z * z, -0.5);
  return {density * mul_add(z, -z, V(2)), density * z * mul_add(z, z, V(-4))};
}

// x g(x), for g = sigmoid(u) and a cubic u.
HIGHER(GeluTanh) {
  constexpr double kLinear = GeluTanh::kLinear, kCubic = GeluTanh::kCubic;
  const V z = clamp_to(x, kGeluSaturated);
  const LogisticRatios<V> s(z * mul_add(z * z, V(kCubic), V(kLinear)));
  const V u1 = mul_add(z * z, V(3 * kCubic), V(kLinear)), u2 = V(6 * kCubic) * z;
  const V g2 = mul_add(s.ratio2 * u1, u1, u2);
  const V g3 = mul_add(u1, mul_add(s.ratio3 * u1, u1, V(3) * s.ratio2 * u2), V(6 * kCubic));
  return {s.slope * mul_add(z, g2, u1 + u1), s.slope * mul_add(z, g3, V(3) * g2)};
}

HIGHER(Swish) {
  const V z = clamp_to(k.a * x, kExpSaturated);
  const LogisticRatios<V> s(z);
  const V scaled = k.a * s.slope;
  return {scaled * mul_add(z, s.ratio2, V(2)),
          scaled * mul_add(z, s.ratio3, V(3) * s.ratio2) * k.a};
}

HIGHER(SquaredRelu) { return {where(x > V(0), V(2), V(0)), V(0)}; }

HIGHER(Hardswish) { return {where(magnitude(x) < V(3), V(1.0 / 3), V(0)), V(0)}; }

HIGHER(Softplus) {
  const LogisticRatios<V> s(k.a * x);
  const V second = where(k.a * x > k.b, V(0), k.a * s.slope);
  return {second, second * s.ratio2 * k.a};
}

// x g(x), where g'' = g' q.
HIGHER(Mish) {
  const V z = clamp_to(x, kExpSaturated);
  const Mish::Gate<V> g(z);
  const Logistic<V> s(z);
  const V rise = mul_add(g.value, V(2), V(1)), q = mul_add(rise, -s.value, V(1));
  const V dq = -mul_add(rise, s.slope, (g.slope + g.slope) * s.value);
  return {g.slope * mul_add(z, q, V(2)), g.slope * mul_add(z, mul_add(q, q, dq), V(3) * q)};
}

// The second derivative jumps at 0. Both are zero there, as in PyTorch.
HIGHER(Softsign) {
  const V inverse = reciprocal(at_most(magnitude(x), V(kLargest<V> / 4)) + V(1));
  const V cube =
      multiply_or_zero(inverse * inverse * inverse, where(magnitude(x) <= V(0), V(0), V(2)));
  return {with_sign(cube, -x), V(3) * cube * inverse};
}

HIGHER(Tanhshrink) {
  const Higher<V> of_tanh = higher(Tanh{}, x, k);
  return {-of_tanh.second, -of_tanh.third};
}

#undef HIGHER

// The first derivative, for a kernel that computes the second too. The overloads are spelt like
// `higher`, so that the compiler evaluates their exponential once.
template <class F, class V>
INLINE V shared_slope(F, V x, const Constants<V>& k) {
  return F::slope(x, k);
}

template <class V>
INLINE V shared_slope(Sigmoid, V x, const Constants<V>&) {
  return LogisticRatios<V>(x).slope;
}

template <class V>
INLINE V shared_slope(Tanh, V x, const Constants<V>&) {
  return V(4) * LogisticRatios<V>(x + x).slope;
}

template <class V>
INLINE V shared_slope(Swish, V x, const Constants<V>& k) {
  const V z = clamp_to(k.a * x, kExpSaturated);
  const LogisticRatios<V> s(z);
  return mul_add(z, s.slope, s.value);
}

template <int kOrder, class F, class V>
INLINE V derivative(V x, const Constants<V>& k) {
  if constexpr (kOrder == 1) return shared_slope(F{}, x, k);
  return kOrder == 2 ? higher(F{}, x, k).second : higher(F{}, x, k).third;
}

template <class F>
constexpr bool kHasHigher = requires(Constants<float> k) { higher(F{}, 0.0f, k); };

struct HigherTraits : MapTraits {
  static constexpr bool kNeedsFormula = true;  // A lookup table holds only values and slopes.
  template <class F>
  static constexpr bool kAccepts = kHasHigher<F>;
};

// dy, x -> dy times the derivative of this order
template <int kOrder>
struct HigherBackward : HigherTraits {
  static constexpr int kInputs = 2;
  template <class F, class V>
  static INLINE void apply(Element<V>& e, const MapSettings<V>& s) {
    e.out[0] = multiply_or_zero(e.in[0], derivative<kOrder, F>(e.in[1], s.k));
  }
};

// The backward of dy times the derivative of this order: its upstream gradient, dy, x -> ddy, dx
template <int kOrder>
struct DoubleBackward : HigherTraits {
  static constexpr int kInputs = 3, kOutputs = 2;
  template <class F, class V>
  static INLINE void apply(Element<V>& e, const MapSettings<V>& s) {
    e.out[0] = multiply_or_zero(e.in[0], derivative<kOrder, F>(e.in[2], s.k));
    e.out[1] = multiply_or_zero(e.in[0] * e.in[1], derivative<kOrder + 1, F>(e.in[2], s.k));
  }
};

}  // namespace ac
