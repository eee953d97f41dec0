// What each elementwise kernel does to one element, generic in the formula F. A device's loop
// loads `in`, calls `apply` and stores `out`.
#pragma once

#include <string>

#include "core/calls.h"
#include "math/formulas.h"

namespace ac {

template <class V>
struct Element {
  V in[3], out[3];
  V parameter[kMaxParameters];  // Its channel's.
  Mask<V> bit;                  // The element's bit in a saved mask.
  V keep;                       // Dropout's factor: zero, or 1 / (1 - p).
  V summand[kMaxSums];          // Its contributions to its channel's sums.
};

// A call's settings, in the type that the arithmetic is done in.
template <class V>
struct MapSettings {
  Constants<V> k;
  V limit, up_offset;
  bool clamps;

  explicit MapSettings(const MapCall& call)
      : k{V(call.a), V(call.b), V(call.c)},
        limit(call.limit),
        up_offset(call.up_offset),
        clamps(call.limit != kInfinity) {}
};

// Parameter `k` of a channel, in a call on elements of type T.
template <class T>
INLINE Compute<T> parameter(const Parameters& all, int k, int64_t channel) {
  const int64_t offset = k * all.row_stride + channel * all.channel_stride;
  if (all.is_wide) return static_cast<const Compute<T>*>(all.data)[offset];
  return widen(static_cast<const T*>(all.data)[offset]);
}

struct MapTraits {
  using List = Formulas;
  static constexpr int kInputs = 1, kOutputs = 1;
  static constexpr int kArgument = 0;  // The input that the formula is applied to.
  static constexpr bool kWritesBit = false, kReadsBit = false, kDrops = false;
  static constexpr int kSums = 0;
  // Each channel has kParameters numbers, or if that is zero one number in the last input.
  static constexpr bool kHasChannels = false;
  static constexpr int kParameters = 0;
  template <class F>
  static constexpr bool kAccepts = !std::is_base_of_v<SlopeOnly, F>;
};

#define APPLY                 \
  template <class F, class V> \
  static INLINE void apply(Element<V>& e, const MapSettings<V>& s)

// x -> y
struct Activate : MapTraits {
  APPLY { e.out[0] = F::value(e.in[0], s.k); }
};

// dy, x -> dx
struct ActivateBackward : MapTraits {
  static constexpr int kInputs = 2, kArgument = 1;
  template <class F>
  static constexpr bool kAccepts = true;
  APPLY { e.out[0] = multiply_or_zero(e.in[0], F::slope(e.in[1], s.k)); }
};

// x -> y, bit
struct ActivateMasked : MapTraits {
  static constexpr bool kWritesBit = true;
  template <class F>
  static constexpr bool kAccepts = kTwoSlopes<F>;
  APPLY {
    e.out[0] = F::value(e.in[0], s.k);
    e.bit = F::get_mask_bit(e.in[0], s.k);
  }
};

// dy, bit -> dx
struct MaskBackward : MapTraits {
  static constexpr bool kReadsBit = true;
  template <class F>
  static constexpr bool kAccepts = kTwoSlopes<F>;
  APPLY { e.out[0] = multiply_or_zero(e.in[0], F::slope_if(e.bit, s.k)); }
};

template <class V>
INLINE void clamp_gate_and_up(V& gate, V& up, const MapSettings<V>& s) {
  if (RARELY(s.clamps)) {
    gate = at_most(gate, s.limit);
    up = at_most(at_least(up, -s.limit), s.limit);
  }
}

// gate, up -> y
struct Gated : MapTraits {
  static constexpr int kInputs = 2;
  APPLY {
    V gate = e.in[0], up = e.in[1];
    clamp_gate_and_up(gate, up, s);
    e.out[0] = F::value(gate, s.k) * (up + s.up_offset);
  }
};

// dy, gate, up -> dgate, dup, y
struct GatedBackward : MapTraits {
  static constexpr int kInputs = 3, kOutputs = 3, kArgument = 1;
  APPLY {
    V dy = e.in[0], gate = e.in[1], up = e.in[2];
    clamp_gate_and_up(gate, up, s);
    const V value = F::value(gate, s.k), factor = up + s.up_offset;
    e.out[0] = multiply_or_zero(dy * factor, F::slope(gate, s.k));
    e.out[1] = dy * value;
    e.out[2] = value * factor;
    if (RARELY(s.clamps)) {
      e.out[0] = where(e.in[1] >= s.limit, V(0), e.out[0]);
      e.out[1] = where(magnitude(e.in[2]) >= s.limit, V(0), e.out[1]);
    }
  }
};

// x, bias -> y
struct BiasActivate : MapTraits {
  static constexpr int kInputs = 2;
  static constexpr bool kDrops = true, kHasChannels = true;
  APPLY { e.out[0] = multiply_or_zero(F::value(e.in[0] + e.in[1], s.k), e.keep); }
};

// dy, x, bias -> dx, and the bias's gradient as a sum
struct BiasActivateBackward : BiasActivate {
  static constexpr int kInputs = 3;
  static constexpr int kSums = 1;
  APPLY {
    e.summand[0] = e.out[0] =
        multiply_or_zero(e.in[0], multiply_or_zero(F::slope(e.in[1] + e.in[2], s.k), e.keep));
  }
};

// x -> y, with a scale and a shift for each channel
struct AffineActivate : MapTraits {
  static constexpr bool kHasChannels = true;
  static constexpr int kParameters = 2;
  APPLY { e.out[0] = F::value(mul_add(e.in[0], e.parameter[0], e.parameter[1]), s.k); }
};

// x, residual -> y. A leaky ReLU of slope 1 is the identity.
struct AffineAddActivate : AffineActivate {
  static constexpr int kInputs = 2;
  template <class F>
  static constexpr bool kAccepts = std::is_same_v<F, Relu> || std::is_same_v<F, LeakyRelu>;
  APPLY { e.out[0] = F::value(mul_add(e.in[0], e.parameter[0], e.parameter[1]) + e.in[1], s.k); }
};

#undef APPLY

// Calls visitor(F{}) for the formula at this position, if Op accepts it.
template <class Op, class Visitor>
HOST_INLINE void visit_formula(int position, Visitor&& visitor) {
  Op::List::template visit<Op>(position, visitor);
}

template <class Op>
int find_formula(std::string_view name) {
  const int position = Op::List::find(name);
  bool accepted = false;
  visit_formula<Op>(position, [&](auto) { accepted = true; });
  if (!accepted) throw std::invalid_argument("this kernel has no formula " + std::string(name));
  return position;
}

}  // namespace ac
