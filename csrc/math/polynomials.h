// Fitted by tools/fit_polynomials.py.
#pragma once

#include "math/lanes.h"

namespace ac {

template <class V, class... Rest>
INLINE V horner(V x, double lowest, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return V(lowest);
  } else {
    return mul_add(horner(x, rest...), x, V(lowest));
  }
}

// (2^r - 1) / r for |r| <= 1/2, fitted for the relative error of 2^r.
template <class V>
INLINE V exp2_polynomial(V x) {
  if constexpr (kSingle<V>) {
    return horner(x, 0.693146976, 0.240222427, 0.0555073644, 0.00967147159, 0.00132639341);
  } else {
    return horner(x, 0.69314718055994529, 0.2402265069591013, 0.05550410866482007,
                  0.0096181291075939923, 0.0013333558146777617, 0.00015403530457246248,
                  1.5252733490620681e-05, 1.3215435224060681e-06, 1.0178200510508428e-07,
                  7.0737922162560836e-09, 4.434641109274334e-10);
  }
}

// The same quotient, fitted for its own relative error.
template <class V>
INLINE V exp2m1_polynomial(V x) {
  if constexpr (kSingle<V>) {
    return horner(x, 0.693147188, 0.240226498, 0.0555035747, 0.00961823776, 0.00133907185,
                  0.000154036631);
  } else {
    return horner(x, 0.69314718055994529, 0.24022650695910097, 0.055504108664821229,
                  0.0096181291076070617, 0.0013333558146533875, 0.00015403530441488437,
                  1.525273369912716e-05, 1.3215442718688986e-06, 1.0178122135848358e-07,
                  7.0725628990516766e-09, 4.4454154023462568e-10);
  }
}

// log(1 + x) for 0 <= x <= 1. No term is negative.
template <class V>
INLINE V log1p_unit(V x) {
  if constexpr (kSingle<V>) {
    return quotient(x * horner(x, 0.999999981, 0.867157868, 0.12375128),
                    horner(x, 1, 1.36715591, 0.474028124, 0.0310907472));
  } else {
    return quotient(x * horner(x, 1, 2.4523401193417533, 2.170502174963346, 0.83926751139365374,
                               0.13519943552443833, 0.006825911817803205, 2.291090826097409e-05),
                    horner(x, 1, 2.9523401193417507, 3.3133389013011132, 1.7618235889233422,
                           0.4497499595000467, 0.048959728949145132, 0.0015737900910506855));
  }
}

// sin(pi r) / r as a function of r^2, for |r| <= 1/2.
template <class V>
INLINE V sin_pi_polynomial(V x) {
  if constexpr (kSingle<V>) {
    return horner(x, 3.14159264, -5.16770968, 2.5500697, -0.598242103, 0.0775605401);
  } else {
    return horner(x, 3.1415926535897931, -5.1677127800499694, 2.550164039877294,
                  -0.59926452931873841, 0.082145886569895438, -0.0073704304787860471,
                  0.00046629968888536004, -2.1903185703332727e-05, 7.6947302422215586e-07);
  }
}

// 2 cos(pi r) as a function of r^2, for |r| <= 1/2, fitted for its absolute error.
template <class V>
INLINE V double_cos_pi_polynomial(V x) {
  if constexpr (kSingle<V>) {
    return horner(x, 1.99999991, -9.86958571, 8.11682376, -2.66375991, 0.439392772);
  } else {
    return horner(x, 2, -9.8696044010893527, 8.1174242528329952, -2.6705255376869288,
                  0.47066126025961214, -0.051613777478673281, 0.0038591125670409468,
                  -0.00020913316111864281, 8.2991830497909805e-06);
  }
}

// P(Z > a) exp(a^2 / 2) for a standard normal Z and a <= 40. No term is negative.
template <class V>
INLINE V normal_tail_ratio(V a) {
  if constexpr (kSingle<V>) {
    return quotient(horner(a, 0.500000002, 0.435152245, 0.180679144, 0.0397131544, 0.00396569397),
                    horner(a, 1, 1.66818928, 1.19237796, 0.462686726, 0.0995520241, 0.00994042845));
  } else {
    return quotient(horner(a, 0.5, 0.75930351767085502, 0.57157056657899363, 0.2733327172611133,
                           0.090542642866388828, 0.021444001259621159, 0.0036285184852629243,
                           0.00042409409967250888, 3.1264358525997408e-05, 1.1209067637210628e-06),
                    horner(a, 1, 2.3164915961445742, 2.4914340129513759, 1.6422578899099445,
                           0.73679812107544074, 0.23589533504409854, 0.054809567733821125,
                           0.0091737151262058694, 0.0010658559585106386, 7.8368125062503003e-05,
                           2.8096965872058768e-06));
  }
}

}  // namespace ac
