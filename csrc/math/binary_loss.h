// Binary cross-entropy of logits x against targets y. A channel's first parameter weighs its
// positive term. Each term has its own tail of the sigmoid, so a confident prediction keeps its
// digits.
#pragma once

#include "math/maps.h"

namespace ac {

// x, y -> loss, which is summed too. It uses no formula, and accepts one because a call names one.
struct BinaryLoss : MapTraits {
  static constexpr int kInputs = 2, kParameters = 1, kSums = 1;
  static constexpr bool kHasChannels = true, kHoistsParameters = true;
  template <class F>
  static constexpr bool kAccepts = std::is_same_v<F, Relu>;

  // The factor of the positive term. The constant a is zero if the call has no pos_weight.
  template <class V>
  static INLINE V get_positive_weight(const Element<V>& e, const MapSettings<V>& s) {
    return where(s.k.a != V(0), e.parameter[0], V(1)) * e.in[1];
  }

  template <class F, class V>
  static INLINE void apply(Element<V>& e, const MapSettings<V>& s) {
    const V x = e.in[0], positive = get_positive_weight(e, s), negative = V(1) - e.in[1];
    const V linear = multiply_or_zero(magnitude(x), where(x > V(0), negative, positive));
    const V excess = log1p_unit(exp_negative(magnitude(x), -1));
    e.summand[0] = e.out[0] = mul_add(excess, positive + negative, linear);
  }
};

// x, y, and with kWeighted a factor for each element -> dx. A channel's second parameter and the
// constant b are factors too, which unlike an input are never rounded to a half type.
template <bool kWeighted>
struct BinaryLossBackward : BinaryLoss {
  static constexpr int kInputs = 2 + kWeighted, kParameters = 2, kSums = 0;

  template <class F, class V>
  static INLINE void apply(Element<V>& e, const MapSettings<V>& s) {
    const V x = e.in[0], positive = get_positive_weight(e, s), negative = V(1) - e.in[1];
    const V tail = exp_negative(magnitude(x), -1), factor = e.parameter[1] * s.k.b;
    const V difference =
        where(x > V(0), mul_add(-positive, tail, negative), mul_add(negative, tail, -positive));
    e.out[0] = quotient(difference, tail + V(1)) * (kWeighted ? factor * e.in[2] : factor);
  }
};

}  // namespace ac
