// Each activation's value and slope, once for CUDA and every CPU instruction set. The constants
// a, b and c are those of the table in activations_cuda/ops/pointwise/catalog.py.
#pragma once

#include <string_view>
#include <type_traits>

#include "math/elementary.h"

namespace ac {

template <class V>
struct Constants {
  V a, b, c;
};

#define VALUE        \
  template <class V> \
  static INLINE V value(V x, [[maybe_unused]] const Constants<V>& k)
#define SLOPE        \
  template <class V> \
  static INLINE V slope([[maybe_unused]] V x, [[maybe_unused]] const Constants<V>& k)

// sigmoid(z) and its slope. Neither cancels in either tail.
template <class V>
struct Logistic {
  V value, slope;

  INLINE explicit Logistic(V z) {
    V upper, lower;  // sigmoid(z) and sigmoid(-z), in either order.
    if constexpr (Traits<V>::kHasExp2 || Traits<V>::kHasScale) {
      // The reciprocals of these devices need a finite argument.
      const V e = exp_negative(magnitude(z), -1);
      upper = reciprocal(e + V(1)), lower = e * upper;
      value = where(z > V(0), upper, lower);
    } else {
      const ExpOfNegated<V> e(z);
      value = upper = reciprocal(mul_add(e.factor, e.scale, V(1)));
      lower = at_most(e.factor * e.scale, V(kLargest<V>)) * upper;
    }
    slope = lower * upper;
  }
};

// A formula with two slopes says which one applies, so that backward can work from one bit.
template <class Self>
struct TwoSlopes {
  SLOPE { return Self::slope_if(Self::get_mask_bit(x, k), k); }
};

template <class F>
constexpr bool kTwoSlopes = std::is_base_of_v<TwoSlopes<F>, F>;

// A formula that is slower on a CPU than a table lookup: see cpu/table.h.
struct Tabulated {};

// A formula that only a backward uses.
struct SlopeOnly {};

struct Step {
  static constexpr const char* kName = "step";
  VALUE { return where(x > V(0), V(1), where(x <= V(0), V(0), x)); }
  SLOPE { return V(0); }
};

struct Sigmoid : Tabulated {
  static constexpr const char* kName = "sigmoid";
  VALUE { return Logistic<V>(x).value; }
  SLOPE { return Logistic<V>(x).slope; }
};

struct Tanh : Tabulated {
  static constexpr const char* kName = "tanh";
  VALUE {
    const V m = expm1_negative(magnitude(x), -2);
    return with_sign(quotient(m, m + V(2)), x);
  }
  SLOPE { return V(4) * Logistic<V>(x + x).slope; }
};

struct Relu {
  static constexpr const char* kName = "relu";
  VALUE { return at_least(x, V(0)); }
  SLOPE { return where(x > V(0), V(1), V(0)); }
};

// a: the slope below zero.
struct LeakyRelu : TwoSlopes<LeakyRelu> {
  static constexpr const char* kName = "leaky_relu";
  VALUE { return where(x <= V(0), multiply_or_zero(x, k.a), x); }
  template <class V>
  static INLINE Mask<V> get_mask_bit(V x, const Constants<V>&) {
    return x > V(0);
  }
  template <class V>
  static INLINE V slope_if(Mask<V> rising, const Constants<V>& k) {
    return where(rising, V(1), k.a);
  }
};

// a x above zero, else b (exp(c x) - 1), for c > 0: ELU, SELU and CELU.
struct Elu : Tabulated {
  static constexpr const char* kName = "elu";
  VALUE { return where(x > V(0), k.a * x, k.b * expm1_negative(magnitude(x) * k.c, -1)); }
  SLOPE { return where(x > V(0), k.a, (k.b * k.c) * exp_negative(magnitude(x) * k.c, -1)); }
};

// The slope of Elu where its value is x, for b >= 0.
struct EluFromOutput : SlopeOnly {
  static constexpr const char* kName = "elu_from_output";
  SLOPE { return where(x > V(0), k.a, k.c * (x + k.b)); }
};

// Beyond this, both forms of GELU are ReLU even in float64.
constexpr double kGeluSaturated = 40;

// x P(Z < x), from the smaller tail of the normal distribution, so that nothing cancels.
struct Gelu : Tabulated {
  static constexpr const char* kName = "gelu";

  // P(Z > distance) = bell * ratio.
  template <class V>
  struct Tail {
    V distance, bell, ratio;

    INLINE explicit Tail(V x) : distance(at_most(magnitude(x), V(kGeluSaturated))) {
      bell = exp_negative(distance * distance, -0.5);
      ratio = normal_tail_ratio(distance);
    }
  };

  VALUE {
    const Tail<V> tail(x);
    return mul_add(-tail.distance * tail.ratio, tail.bell, at_least(x, V(0)));
  }
  SLOPE {
    const Tail<V> tail(x);
    const V left = tail.bell * mul_add(tail.distance, V(-0.39894228040143267794), tail.ratio);
    return where(x > V(0), V(1) - left, left);
  }
};

// x (1 + tanh(u)) / 2 is x sigmoid(2 u).
struct GeluTanh : Tabulated {
  static constexpr const char* kName = "gelu_tanh";
  static constexpr double kLinear = 1.5957691216057307118;  // 2 sqrt(2 / pi)
  static constexpr double kCubic = 0.044715 * kLinear;

  template <class V>
  static INLINE Logistic<V> gate(V x) {
    return Logistic<V>(x * mul_add(x * x, V(kCubic), V(kLinear)));
  }

  VALUE { return at_least(x, V(-kGeluSaturated)) * gate(x).value; }
  SLOPE {
    const Logistic<V> s = gate(x);
    return s.value + multiply_or_zero(x * mul_add(x * x, V(3 * kCubic), V(kLinear)), s.slope);
  }
};

// x sigmoid(a x), for a != 0: SiLU and quick GELU too.
struct Swish : Tabulated {
  static constexpr const char* kName = "swish";
  VALUE { return multiply_or_zero(x, Logistic<V>(k.a * x).value); }
  SLOPE {
    const Logistic<V> s(k.a * x);
    return s.value + multiply_or_zero(k.a * x, s.slope);
  }
};

struct SquaredRelu {
  static constexpr const char* kName = "squared_relu";
  VALUE { return at_least(x, V(0)) * at_least(x, V(0)); }
  SLOPE { return V(2) * at_least(x, V(0)); }
};

// x clamped to [a, b]: ReLU6 too.
struct Hardtanh : TwoSlopes<Hardtanh> {
  static constexpr const char* kName = "hardtanh";
  VALUE { return at_most(at_least(x, k.a), k.b); }
  template <class V>
  static INLINE Mask<V> get_mask_bit(V x, const Constants<V>& k) {
    return (x > k.a) & (x < k.b);
  }
  template <class V>
  static INLINE V slope_if(Mask<V> rising, const Constants<V>&) {
    return where(rising, V(1), V(0));
  }
};

struct Hardsigmoid : TwoSlopes<Hardsigmoid> {
  static constexpr const char* kName = "hardsigmoid";
  VALUE { return at_most(at_least(x + V(3), V(0)), V(6)) * V(1.0 / 6); }
  template <class V>
  static INLINE Mask<V> get_mask_bit(V x, const Constants<V>&) {
    return magnitude(x) < V(3);
  }
  template <class V>
  static INLINE V slope_if(Mask<V> rising, const Constants<V>&) {
    return where(rising, V(1.0 / 6), V(0));
  }
};

struct Hardswish {
  static constexpr const char* kName = "hardswish";
  VALUE { return at_least(x, V(-3)) * Hardsigmoid::value(x, k); }
  SLOPE { return where(x <= V(-3), V(0), where(x < V(3), (x + V(1.5)) * V(1.0 / 3), V(1))); }
};

// a: beta. b: the threshold. c: 1 / beta.
struct Softplus : Tabulated {
  static constexpr const char* kName = "softplus";
  VALUE {
    const V z = k.a * x;
    const V excess = log1p_unit(exp_negative(magnitude(z), -1));
    const V linear = where(z > at_most(k.b, V(0)), x, V(0));
    return mul_add(where(z > k.b, V(0), excess), k.c, linear);
  }
  SLOPE { return where(k.a * x > k.b, V(1), Logistic<V>(k.a * x).value); }
};

// x tanh(softplus(x)). With exp(x) = u / v, that tanh is n / (n + 2 v^2), where n = u (u + 2 v).
struct Mish : Tabulated {
  static constexpr const char* kName = "mish";

  template <class V>
  struct Gate {
    V value, slope;

    INLINE explicit Gate(V x) {
      const V e = exp_negative(magnitude(x), -1);
      const V u = where(x > V(0), V(1), e), v = where(x > V(0), e, V(1));
      const V n = u * mul_add(v, V(2), u);
      const V inverse = reciprocal(mul_add(v + v, v, n));
      const V ratio = (v + v) * inverse;
      value = n * inverse;
      slope = ratio * ratio * (u * (u + v));
    }
  };

  VALUE { return multiply_or_zero(x, Gate<V>(x).value); }
  SLOPE {
    const Gate<V> gate(x);
    return gate.value + multiply_or_zero(x, gate.slope);
  }
};

// x above a, else b.
struct Threshold : TwoSlopes<Threshold> {
  static constexpr const char* kName = "threshold";
  VALUE { return where(x <= k.a, k.b, x); }
  template <class V>
  static INLINE Mask<V> get_mask_bit(V x, const Constants<V>& k) {
    return x > k.a;
  }
  template <class V>
  static INLINE V slope_if(Mask<V> rising, const Constants<V>&) {
    return where(rising, V(1), V(0));
  }
};

// Zero within a of zero, else x moved towards zero by b: hard and soft shrinkage.
struct Shrink : TwoSlopes<Shrink> {
  static constexpr const char* kName = "shrink";
  VALUE { return where(get_mask_bit(x, k), V(0), x - with_sign(k.b, x)); }
  // Its bit marks the flat part, so that an unset bit means the slope at -inf, as for the others.
  template <class V>
  static INLINE Mask<V> get_mask_bit(V x, const Constants<V>& k) {
    return magnitude(x) <= k.a;
  }
  template <class V>
  static INLINE V slope_if(Mask<V> flat, const Constants<V>&) {
    return where(flat, V(0), V(1));
  }
};

struct Softsign {
  static constexpr const char* kName = "softsign";
  VALUE {
    const V near = at_most(magnitude(x), V(1e18));
    return with_sign(quotient(near, near + V(1)), x);
  }
  SLOPE {
    const V inverse = reciprocal(at_most(magnitude(x), V(kLargest<V> / 4)) + V(1));
    return inverse * inverse;
  }
};

// x - tanh(x). Below 1 that cancels, so there it is (x cosh(x) - sinh(x)) / cosh(x), whose
// numerator is the sum of 2 n x^(2 n + 1) / (2 n + 1)!.
struct Tanhshrink : Tabulated {
  static constexpr const char* kName = "tanhshrink";

  template <class V>
  static INLINE V series(V square) {
    V tail(1.0 / 3991680);
    if constexpr (!kSingle<V>) {
      tail = horner(square, 1.0 / 3991680, 1.0 / 518918400, 1.0 / 93405312000, 1.0 / 22230464256000,
                    1.0 / 6758061133824000);
    }
    const V middle = mul_add(mul_add(tail, square, V(1.0 / 45360)), square, V(1.0 / 840));
    return mul_add(mul_add(middle, square, V(1.0 / 30)), square, V(1.0 / 3));
  }

  VALUE {
    const V size = magnitude(x), near = at_most(size, V(1)), square = near * near;
    const V e = exp_negative(size, -1), sech = (e + e) * reciprocal(mul_add(e, e, V(1)));
    const V far = mul_add(e, sech, size - V(1));
    return with_sign(where(size < V(1), near * square * series(square) * sech, far), x);
  }
  SLOPE {
    const V t = Tanh::value(x, k);
    return t * t;
  }
};

#undef VALUE
#undef SLOPE

template <class... Fs>
struct FormulaList {
  // Calls visitor(F{}) for the formula at this position in the list, if Op accepts it.
  template <class Op, class Visitor>
  static HOST_INLINE void visit(int position, Visitor& visitor) {
    int i = 0;
    (void)((i++ == position && (visit_if_accepted<Op, Fs>(visitor), true)) || ...);
  }

  CALLS_VISITOR
  template <class Op, class F, class Visitor>
  static HOST_INLINE void visit_if_accepted([[maybe_unused]] Visitor& visitor) {
    if constexpr (Op::template kAccepts<F>) visitor(F{});
  }

  // The position of the named formula, or -1.
  static int find(std::string_view name) {
    int i = 0;
    return ((++i, name == Fs::kName) || ...) ? i - 1 : -1;
  }
};

using Formulas = FormulaList<Gelu, Swish, GeluTanh, Relu, Sigmoid, Tanh, LeakyRelu, Elu,
                             SquaredRelu, Hardtanh, Hardsigmoid, Hardswish, Softplus, Mish, Step,
                             EluFromOutput, Threshold, Shrink, Softsign, Tanhshrink>;

}  // namespace ac
