// Activations with parameters for each channel. A member reads kParameters of them, in the order of
// the table in activations_cuda/ops/parametric/catalog.py, and has gradients for the first
// kLearned.
#pragma once

#include "math/maps.h"

namespace ac {

// The derivatives with respect to the input, and to each learned parameter.
template <class V>
struct Gradient {
  V input, parameter[kMaxParameters];
};

#define VALUE        \
  template <class V> \
  static INLINE V value(V x, const V* p)
#define GRADIENT     \
  template <class V> \
  static INLINE Gradient<V> gradient(V x, const V* p)

// weight
struct Prelu {
  static constexpr const char* kName = "prelu";
  static constexpr int kParameters = 1, kLearned = 1;
  VALUE { return LeakyRelu::value(x, {p[0], p[0], p[0]}); }
  GRADIENT { return {where(x > V(0), V(1), p[0]), {at_most(x, V(0))}}; }
};

// alpha, beta
struct Snake {
  static constexpr const char* kName = "snake";
  static constexpr int kParameters = 2, kLearned = 2;
  static constexpr bool kNeverFlat = true;

  // sin(alpha x), up to its sign.
  template <class V>
  struct Sine {
    V square;  // Of alpha x / pi less the nearest integer.
    // False only if x is not finite, or is so large that its rounding alone moves the phase by half
    // a turn. The sine is then taken as zero.
    Mask<V> resolved;
    V value, inverse;  // The latter is 1 / beta, or NaN if alpha is.

    INLINE Sine(V x, const V* p) {
      const V rate = p[0] * V(0.31830988618379067154), magic(kSingle<V> ? 0x1.8p23 : 0x1.8p52);
      const V r = mul_add(x, rate, magic - mul_add(x, rate, magic));
      square = r * r;
      resolved = square <= V(0.25);
      value = where(resolved, r * sin_pi_polynomial(square), V(0));
      inverse = reciprocal(mul_add(p[0], V(0), p[1] + V(1e-9)));
    }
  };

  VALUE {
    const Sine<V> sine(x, p);
    return mul_add(sine.value, sine.value * sine.inverse, x);
  }
  GRADIENT {
    const Sine<V> sine(x, p);
    const V ratio = sine.value * sine.inverse;
    const V wave = ratio * where(sine.resolved, double_cos_pi_polynomial(sine.square), V(0));
    return {mul_add(p[0], wave, V(1)), {where(sine.resolved, x, V(0)) * wave, -ratio * ratio}};
  }
};

// alpha_p, alpha_n, beta, eps
struct Xielu {
  static constexpr const char* kName = "xielu";
  static constexpr int kParameters = 4, kLearned = 2;

  template <class V>
  static INLINE V negative_branch(V x, V eps) {
    return expm1_negative(magnitude(at_most(x, eps)), -1);
  }

  VALUE {
    const V below = mul_add(p[1], negative_branch(x, p[3]), multiply_or_zero(x, p[2] - p[1]));
    return where(x > V(0), multiply_or_zero(x, multiply_or_zero(x, p[0]) + p[2]), below);
  }
  GRADIENT {
    const V m = negative_branch(x, p[3]), rising = at_least(x, V(0));
    // torch.minimum gives half of the gradient to each side of a tie.
    const V share = where(x < p[3], V(1), where(x > p[3], V(0), V(0.5)));
    const V below = mul_add(p[1], mul_add(share, m, share - V(1)), p[2]);
    return {where(x > V(0), multiply_or_zero(x, p[0] + p[0]) + p[2], below),
            {rising * rising, where(x > V(0), V(0), m - x)}};
  }
};

// alpha, weight, bias
struct DynamicTanh {
  static constexpr const char* kName = "dynamic_tanh";
  static constexpr int kParameters = 3, kLearned = 3;
  VALUE { return mul_add(p[1], Tanh::value(multiply_or_zero(x, p[0]), {x, x, x}), p[2]); }
  GRADIENT {
    const V z = multiply_or_zero(x, p[0]), slope = p[1] * Tanh::slope(z, {x, x, x});
    return {p[0] * slope, {multiply_or_zero(x, slope), Tanh::value(z, {x, x, x}), V(1)}};
  }
};

// beta
struct LearnedSwish {
  static constexpr const char* kName = "swish";
  static constexpr int kParameters = 1, kLearned = 1;
  VALUE { return multiply_or_zero(x, Logistic<V>(multiply_or_zero(x, p[0])).value); }
  GRADIENT {
    const V z = multiply_or_zero(x, p[0]);
    const Logistic<V> s(z);
    return {s.value + multiply_or_zero(z, s.slope),
            {multiply_or_zero(x, multiply_or_zero(x, s.slope))}};
  }
};

#undef VALUE
#undef GRADIENT

using LearnedFormulas = FormulaList<Prelu, Snake, Xielu, DynamicTanh, LearnedSwish>;

// x -> y
template <class Member>
struct Learned : MapTraits {
  using List = FormulaList<Member>;
  static constexpr bool kHasChannels = true, kHoistsParameters = true;
  static constexpr int kParameters = Member::kParameters;
  template <class F>
  static constexpr bool kAccepts = std::is_same_v<F, Member>;
  template <class F, class V>
  static INLINE void apply(Element<V>& e, const MapSettings<V>&) {
    e.out[0] = Member::value(e.in[0], e.parameter);
  }
};

// dy, x -> dx, and each learned parameter's gradient as a sum
template <class Member>
struct LearnedBackward : Learned<Member> {
  static constexpr int kInputs = 2, kSums = Member::kLearned;
  template <class F, class V>
  static INLINE void apply(Element<V>& e, const MapSettings<V>&) {
    const Gradient<V> gradient = Member::gradient(e.in[1], e.parameter);
    // A flat region gives zero even for an infinite dy. That takes two more instructions.
    const auto chain = [&](V slope) LAMBDA_INLINE {
      if constexpr (requires { Member::kNeverFlat; }) {
        return e.in[0] * slope;
      } else {
        return multiply_or_zero(e.in[0], slope);
      }
    };
    e.out[0] = chain(gradient.input);
    UNROLL for (int k = 0; k < kSums; ++k) e.summand[k] = chain(gradient.parameter[k]);
  }
};

// Runs Op<Member> for the member that the call names.
template <template <class> class Op>
void run_member(const MapCall& call, Runtime& runtime) {
  auto run = [&]<class Member>(Member) {
    if (call.parameters.count != Member::kParameters ||
        (call.sums != nullptr && call.sum_count != Member::kLearned)) {
      throw std::invalid_argument("parameters must have a row for each of this formula's");
    }
    run_map<Op<Member>>(call, runtime);
  };
  const int position = LearnedFormulas::find(call.formula);
  if (position < 0) throw std::invalid_argument("no learned formula " + std::string(call.formula));
  LearnedFormulas::visit<MapTraits>(position, run);
}

}  // namespace ac
