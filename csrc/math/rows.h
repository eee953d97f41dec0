// The softmaxes and cross-entropy, once for every device and regime.
//
// A device cuts each row into spans, each small enough to hold in registers or in L1, and runs:
//
//   one span a row:   load, reduce, finish, write
//   several:          load and reduce each; merge; finish; then load and write each
//
// A Span gives `load`, `clip` and `store` on its Tiles; `each`, `max` and `sum` over the lanes of a
// tile; `max_over` and `sum_over` for merging; and `per_row`, `get` and `put` for a row's own
// numbers. Every reduction's result reaches all the lanes of its row.
//
// `borrow` is a load that lets a Span leave an operand where it lies, if the last argument says
// that it will only be read. `contents` reads it from either location.
#pragma once

#include "core/calls.h"
#include "math/formulas.h"

namespace ac {

template <class V, int N>
struct Sums {
  V term[N];

  INLINE V& operator[](int i) { return term[i]; }
  INLINE const V& operator[](int i) const { return term[i]; }
  friend INLINE Sums operator+(Sums a, const Sums& b) {
    UNROLL for (int i = 0; i < N; ++i) a[i] = a[i] + b[i];
    return a;
  }
};

// The maximum and the sums of a span, or of a whole row.
template <class V, int N>
struct Summary {
  V max;
  Sums<V, N> sums;
};

// A logit x has the score factor * x, or with a soft cap factor * tanh(inner * x).
template <class S>
struct Scaling {
  S factor, inner;  // `inner` is zero without a cap.

  Scaling(double scale, double softcap)
      : factor(softcap != 0 ? softcap : scale), inner(softcap != 0 ? scale / softcap : 0) {}
};

// A call's settings, in the type that the arithmetic is done in.
template <class S>
struct RowSettings {
  S scale, softcap, z_loss;
  S hard, uniform;  // Label smoothing: the target's own share, and each class's.
  Scaling<S> scaling, other_scaling;
  S teacher_share, student_share;  // Of a divergence's mixture.

  explicit RowSettings(const RowCall& call)
      : scale(call.scale),
        softcap(call.softcap),
        z_loss(call.z_loss),
        hard(1 - call.label_smoothing),
        uniform(call.label_smoothing / call.width),
        scaling(call.scale, call.softcap),
        other_scaling(call.other_scale, call.other_softcap),
        teacher_share(call.beta),
        student_share(1 - call.beta) {}
};

// The element in one column of the row at `offset`.
template <class S>
INLINE S read(const RowOperand& operand, int64_t offset, int64_t column) {
  S value;
  visit_dtype(operand.dtype, [&](auto t) LAMBDA_INLINE {
    value = widen(static_cast<const decltype(t)*>(operand.data)[offset + column * operand.step]);
  });
  return value;
}

// For a Span that always loads.
template <class Span>
INLINE void borrow(Span& span, typename Span::Tile& tile, int slot, double fill, bool = true) {
  span.load(tile, slot, fill);
}

// kIn and kOther, which have one dtype, with zeros for fill.
template <class Span>
INLINE void borrow_both(Span& span, typename Span::Tile* tiles) {
  borrow(span, tiles[0], kIn, 0);
  borrow(span, tiles[1], kOther, 0);
}

template <class Span>
INLINE const auto* contents(Span&, const typename Span::Tile& tile, int) {
  return tile;
}

#define STAGE                                                                         \
  template <class Span, class V = typename Span::V, class Tile = typename Span::Tile> \
  static INLINE

// `kReduced` says whether the tiles are as `reduce` left them, or as `load` did.
#define WRITE                                                      \
  template <bool kReduced, class Span, class V = typename Span::V, \
            class Tile = typename Span::Tile>                      \
  static INLINE void write(Span& span, Tile* tiles, [[maybe_unused]] const Summary<V, 1>& row)

struct RowTraits {
  static constexpr int kTiles = 1, kSums = 1;
  static constexpr bool kReduces = true, kWrites = true;
  static constexpr bool kHasTotal = false;  // Whether a call may ask for a LossTotal.
  // Whether, with no scale or soft cap, it only reads its inputs and only through `contents`.
  static constexpr bool kBorrowsAll = false;
  // Whether `write` gains from what `reduce` left in the tiles. If not, one copy of it is compiled.
  static constexpr bool kReusesTiles = false;
  STAGE void finish(Span&, const Summary<V, 1>&) {}
};

// The largest logit, kept finite so that a span of nothing but -inf sums to zero, not NaN.
template <class Span, class Contents>
INLINE auto reduce_max(Span& span, const Contents& x) {
  using V = typename Span::V;
  return at_least(span.max([&](int i) LAMBDA_INLINE { return x[i]; }), V(-kLargest<V>));
}

// `rest` is sum(exp(x - row_max)) - 1. The leader's 1 never enters the sum, so a confident row
// keeps its digits. A term is {exp(gap), 0}, or {0, 1} where it ties with the row_max.
template <class V>
INLINE Sums<V, 2> rest_term(V gap, V power) {
  const V tie = where(gap == V(0), V(1), V(0));
  return {power - tie, tie};
}

template <class V, int N>
INLINE V get_rest(const Sums<V, N>& terms) {
  return terms[0] + (terms[1] - V(1));
}

// The term that a whole span adds to the row's rest.
template <class V>
INLINE Sums<V, 2> span_term(V rest, V gap, V power) {
  return {where(gap == V(0), rest, (rest + V(1)) * power), where(gap == V(0), V(1), V(0))};
}

// log(sum(exp(x - row_max))): NaN for a row of nothing but -inf.
template <class V>
INLINE V log_sum(V rest) {
  return where(rest >= V(0), log1p_positive(at_least(rest, V(0))), V(NAN));
}

template <bool kLog, bool kMasked>
struct Softmax : RowTraits {
  static constexpr int kTiles = kMasked ? 2 : 1;
  static constexpr bool kBorrowsAll = !kMasked, kReusesTiles = !kLog;

  STAGE void load(Span& span, Tile* tiles) {
    Tile& x = tiles[0];
    const V hidden(-kInfinity);
    borrow(span, x, kIn, -kInfinity, !kMasked);
    if constexpr (kMasked) {
      const RowCall& call = span.call;
      const V scale(span.settings.scale);
      if (call.operands[kOther].data == nullptr) {
        span.each([&](int i) LAMBDA_INLINE { x[i] = x[i] * scale; });
      } else {
        Tile& mask = tiles[1];
        span.load(mask, kOther, 0);
        if (call.operands[kOther].dtype == DType::kBool) {
          span.each([&](int i)
                        LAMBDA_INLINE { x[i] = where(mask[i] != V(0), x[i] * scale, hidden); });
        } else {
          span.each([&](int i) LAMBDA_INLINE { x[i] = x[i] * scale + mask[i]; });
        }
      }
      if (call.causal) {
        const V last = span.per_row([&](const auto& row) LAMBDA_INLINE {
          return row.offset(kIndex) + call.diagonal - span.begin;
        });
        span.each([&](int i) LAMBDA_INLINE { x[i] = where(span.column(i) > last, hidden, x[i]); });
      }
      span.clip(x, -kInfinity);
    }
  }

  STAGE Summary<V, 1> reduce(Span& span, Tile* tiles) {
    const auto x = contents(span, tiles[0], kIn);
    const V row_max = reduce_max(span, x);
    if constexpr (kLog) {
      return {row_max, get_rest(span.sum([&](int i) LAMBDA_INLINE {
                const V gap = x[i] - row_max;
                return rest_term(gap, exp_negative(gap));
              }))};
    } else {
      const auto total = span.sum([&](int i) LAMBDA_INLINE {
        return Sums<V, 1>{tiles[0][i] = exp_negative(x[i] - row_max)};
      });
      return {row_max, total[0] - V(1)};
    }
  }

  template <class Span, class V>
  static INLINE Summary<V, 1> merge(Span& span, const Summary<V, 1>* parts, int64_t count) {
    const V row_max = span.max_over(count, [&](int64_t i) LAMBDA_INLINE { return parts[i].max; });
    return {row_max, get_rest(span.sum_over(count, [&](int64_t i) LAMBDA_INLINE {
              const V gap = parts[i].max - row_max;
              return span_term(parts[i].sums[0], gap, exp_negative(gap));
            }))};
  }

  // A sink is a logit that joins the sum, and takes no output. This is how far the row is above it.
  STAGE V lead_over_sink(Span& span, const Summary<V, 1>& row) {
    const V lead = (row.max - span.get(kPerRow, 0)) + log1p_positive(at_least(row.sums[0], V(0)));
    return where(row.sums[0] == V(-1), V(-kInfinity), lead);
  }

  STAGE void finish([[maybe_unused]] Span& span, [[maybe_unused]] const Summary<V, 1>& row) {
    if constexpr (kMasked) {
      if (span.call.operands[kPerRow].data == nullptr) return;
      span.put(kSaved, 0, Logistic<V>(-lead_over_sink(span, row)).value);
    }
  }

  WRITE {
    const auto x = contents(span, tiles[0], kIn);
    if constexpr (kLog) {
      const V row_max = row.max, shift = log_sum(row.sums[0]);
      span.store(tiles[0], [&](int i) LAMBDA_INLINE { return (x[i] - row_max) - shift; });
    } else {
      const V total = row.sums[0] + V(1);
      V factor = where(total == V(0), V(span.call.zero_empty ? 0 : NAN), reciprocal(total));
      if constexpr (kMasked) {
        if (span.call.operands[kPerRow].data != nullptr) {
          factor = factor * Logistic<V>(lead_over_sink(span, row)).value;
        }
      }
      span.store(tiles[0], [&](int i) LAMBDA_INLINE {
        return (kReduced ? tiles[0][i] : exp_negative(x[i] - row.max)) * factor;
      });
    }
  }
};

template <bool kLog>
struct SoftmaxBackward : RowTraits {
  static constexpr int kTiles = 2;
  static constexpr bool kBorrowsAll = true;

  STAGE void load(Span& span, Tile* tiles) { borrow_both(span, tiles); }

  STAGE Summary<V, 1> reduce(Span& span, Tile* tiles) {
    const auto y = contents(span, tiles[0], kIn), dy = contents(span, tiles[1], kOther);
    return {V(0), span.sum([&](int i) LAMBDA_INLINE {
              return Sums<V, 1>{kLog ? dy[i] : multiply_or_zero(dy[i], y[i])};
            })};
  }

  template <class Span, class V>
  static INLINE Summary<V, 1> merge(Span& span, const Summary<V, 1>* parts, int64_t count) {
    return {V(0), span.sum_over(count, [&](int64_t i) LAMBDA_INLINE { return parts[i].sums; })};
  }

  // A sink's gradient needs the row's total.
  STAGE void finish(Span& span, const Summary<V, 1>& row) {
    if (!kLog && span.call.operands[kSaved].data != nullptr) span.put(kSaved, 0, row.sums[0]);
  }

  WRITE {
    const auto y = contents(span, tiles[0], kIn), dy = contents(span, tiles[1], kOther);
    const V total = row.sums[0], scale(span.settings.scale);
    span.store(tiles[0], [&](int i) LAMBDA_INLINE {
      return scale * (kLog ? mul_add(exp_negative(y[i]), -total, dy[i])
                           : multiply_or_zero(dy[i] - total, y[i]));
    });
  }
};

// cap * tanh(rate * logit), and the derivative of tanh there, both from one exponential.
template <class V>
struct TanhAndSlope {
  V value, slope;

  INLINE TanhAndSlope(V logit, Scalar<V> rate, Scalar<V> cap = 1) {
    if constexpr (Traits<V>::kHasExp2) {
      // The hardware's 2^u is one instruction, but 1 - 2 / (2^u + 1) cancels near zero. There a
      // polynomial takes over, which tools/fit_polynomials.py fits.
      constexpr float kSeries[] = {0.346573562f, -0.013875566f, 0.00066545079f, -3.12485334e-05f,
                                   1.10838678e-06f};
      const V u = logit * V(rate * Scalar<V>(2 * kLog2e)), power = hardware_exp2(u);
      const V inverse = reciprocal(mul_add(power, V(0.5), V(0.5)));
      V series(cap * kSeries[4]);
      UNROLL for (int k = 3; k >= 0; --k) series = mul_add(series, u * u, V(cap * kSeries[k]));
      value = where(magnitude(u) < V(1.75), u * series, mul_add(inverse, V(-cap), V(cap)));
      slope = at_most(power, V(kLargest<V>)) * inverse * inverse;
    } else {
      const V x = logit * V(rate);
      const ExpAndExpm1<V> e(magnitude(x), -2);
      const V inverse = reciprocal(e.expm1 + V(2));
      value = V(cap) * with_sign(e.expm1 * inverse, x);
      slope = (V(4) * e.exp) * (inverse * inverse);
    }
  }
};

// What cross-entropy's forward and backward share. With kSoft, every class has a mass: its weight
// times its smoothed probability, the one-hot part aside. With kUniform it is the same for all, and
// takes no tile.
template <bool kSoft, bool kUniform>
struct CrossEntropyBase : RowTraits {
  static constexpr int kTiles = kSoft && !kUniform ? 3 : 1;
  static constexpr bool kBorrowsAll = !kSoft;

  template <class V, class S>
  static INLINE V capped(V logit, const RowSettings<S>& s) {
    return TanhAndSlope<V>(logit, s.scaling.inner, s.softcap).value;
  }

  STAGE void load_masses(Span& span, Tile* tiles) {
    Tile &mass = tiles[1], &weight = tiles[2];
    const V uniform(span.settings.uniform), hard(span.settings.hard);
    if (span.call.operands[kOther].data != nullptr) {
      span.load(mass, kOther, 0);
      span.each([&](int i) LAMBDA_INLINE { mass[i] = mul_add(mass[i], hard, uniform); });
    } else {
      span.each([&](int i) LAMBDA_INLINE { mass[i] = uniform; });
    }
    if (span.call.operands[kWeight].data != nullptr) {
      span.load(weight, kWeight, 0);
      span.each([&](int i) LAMBDA_INLINE { mass[i] = mass[i] * weight[i]; });
    }
    span.clip(mass, 0);
  }

  // A row's class index, or -1 if its target holds probabilities.
  template <class Row>
  static INLINE int64_t get_label(const RowCall& call, const Row& row) {
    const auto* labels = static_cast<const int64_t*>(call.operands[kIndex].data);
    return kSoft && labels == nullptr ? -1 : labels[row.offset(kIndex)];
  }

  STAGE Mask<V> counted(Span& span) {
    const RowCall& call = span.call;
    return V(0) != span.per_row([&](const auto& row) LAMBDA_INLINE {
      return call.operands[kIndex].data == nullptr || get_label(call, row) != call.ignore_index;
    });
  }
};

// Sums: the rest; with kSoft also sum(mass), sum(mass * distance) and sum(power * distance), where
// distance = row_max - x. No term is negative, so nothing cancels.
template <bool kSoft, bool kUniform = false>
struct CrossEntropy : CrossEntropyBase<kSoft, kUniform> {
  using Base = CrossEntropyBase<kSoft, kUniform>;
  using WithUniformMass = CrossEntropy<kSoft, kSoft>;
  static constexpr int kSums = kSoft ? 4 : 1;
  static constexpr bool kWrites = false, kHasTotal = true;

  STAGE void load(Span& span, Tile* tiles) {
    Tile& x = tiles[0];
    const auto s = span.settings;
    borrow(span, x, kIn, -kInfinity, s.softcap == 0 && s.scale == 1);
    if constexpr (kSoft && !kUniform) Base::load_masses(span, tiles);
    if (RARELY(s.softcap != 0)) {
      span.each([&](int i) LAMBDA_INLINE { x[i] = Base::capped(x[i], s); });
      span.clip(x, -kInfinity);
    } else if (RARELY(s.scale != 1)) {
      span.each([&](int i) LAMBDA_INLINE { x[i] = x[i] * V(s.scale); });
    }
  }

  STAGE Summary<V, kSums> reduce(Span& span, Tile* tiles) {
    const auto x = contents(span, tiles[0], kIn);
    const V row_max = reduce_max(span, x);
    const auto terms = [&](int i, bool is_in_row = true) LAMBDA_INLINE {
      const V gap = x[i] - row_max, power = exp_negative(gap);
      const Sums<V, 2> term = rest_term(gap, power);
      if constexpr (kSoft) {
        const V mass = kUniform ? V(is_in_row ? span.settings.uniform : 0) : tiles[1][i];
        return Sums<V, 5>{term[0], term[1], mass, multiply_or_zero(-gap, mass),
                          at_most(-gap, V(kLargest<V>)) * power};
      } else {
        return term;
      }
    };
    if constexpr (kUniform) {
      return summarize(row_max, span.sum_with_bounds(terms));
    } else {
      return summarize(row_max, span.sum(terms));
    }
  }

  template <class Span, class V>
  static INLINE Summary<V, kSums> merge(Span& span, const Summary<V, kSums>* parts, int64_t count) {
    const V row_max = span.max_over(count, [&](int64_t i) LAMBDA_INLINE { return parts[i].max; });
    return summarize(row_max, span.sum_over(count, [&](int64_t i) LAMBDA_INLINE {
      const Sums<V, kSums> part = parts[i].sums;
      const V gap = parts[i].max - row_max, power = exp_negative(gap);
      const Sums<V, 2> term = span_term(part[0], gap, power);
      if constexpr (kSoft) {
        return Sums<V, 5>{term[0], term[1], part[1], part[2] + multiply_or_zero(-gap, part[1]),
                          multiply_or_zero(part[3] - gap * (part[0] + V(1)), power)};
      } else {
        return term;
      }
    }));
  }

  STAGE void finish(Span& span, const Summary<V, kSums>& row) {
    using S = Scalar<V>;
    const RowCall& call = span.call;
    const auto& s = span.settings;
    const V rest = row.sums[0], shift = log_sum(rest), inverse = reciprocal(rest + V(1));
    V loss(0), share(1), dlogsumexp(0);  // `dlogsumexp` is the coefficient of p in the gradient.
    if constexpr (kSoft) {
      loss = mul_add(row.sums[1], shift, row.sums[2]);
      dlogsumexp = row.sums[1];
    }
    if (RARELY(s.z_loss != 0)) {
      const V logsumexp = row.max + shift;
      loss = mul_add(V(s.z_loss) * logsumexp, logsumexp, loss);
      dlogsumexp = mul_add(V(2 * s.z_loss), logsumexp, dlogsumexp);
    }
    // Before the assertion below, after which a GPU would load the label again.
    const Mask<V> counted = Base::counted(span);
    V on_target(0);
    if (!kSoft || call.operands[kIndex].data != nullptr) {
      const auto at_label = [&](int slot) LAMBDA_INLINE {
        return span.per_row([&](const auto& r) LAMBDA_INLINE {
          const int64_t label = Base::get_label(call, r);
          const bool inside = label >= 0 && label < call.width;
          DEVICE_ASSERT(inside || label == call.ignore_index);
          return read<S>(call.operands[slot], r.offset(slot), inside ? label : 0);
        });
      };
      const V logit = at_label(kIn);
      const V gap =
          (RARELY(s.softcap != 0) ? Base::capped(logit, s) : logit * V(s.scale)) - row.max;
      if (call.operands[kWeight].data != nullptr) share = at_label(kWeight);
      const V hard = share * V(s.hard), nll = shift - gap;
      loss = loss + multiply_or_zero(nll, hard);
      on_target =
          mul_add(hard, expm1_negative(nll, -1), dlogsumexp * (exp_negative(gap) * inverse));
      dlogsumexp = dlogsumexp + hard;
    }
    span.put(kPerRow, 0, where(counted, loss, V(0)));
    span.put(kPerRow, 1, where(counted, share, V(0)));
    span.put(kSaved, 0, row.max);
    span.put(kSaved, 1, where(rest >= V(0), dlogsumexp * inverse, V(NAN)));
    span.put(kSaved, 2, on_target);
    if constexpr (kSoft) {
      if (call.detailed) {
        span.put(kPerRow, 2, shift);
        span.put(kPerRow, 3, mul_add(row.sums[3], inverse, shift));
      }
    }
  }

 private:
  template <class V, int N>
  static INLINE Summary<V, kSums> summarize(V row_max, const Sums<V, N>& terms) {
    Summary<V, kSums> summary{row_max, get_rest(terms)};
    UNROLL for (int i = 1; i < kSums; ++i) summary.sums[i] = terms[i + 1];
    return summary;
  }
};

template <bool kSoft, bool kUniform = false>
struct CrossEntropyBackward : CrossEntropyBase<kSoft, kUniform> {
  using Base = CrossEntropyBase<kSoft, kUniform>;
  using WithUniformMass = CrossEntropyBackward<kSoft, kSoft>;
  static constexpr bool kReduces = false;

  STAGE void load(Span& span, Tile* tiles) {
    const auto s = span.settings;
    const bool scales = RARELY(s.softcap == 0 && s.scale != 1);
    borrow(span, tiles[0], kIn, -kInfinity, !scales);
    if constexpr (kSoft && !kUniform) Base::load_masses(span, tiles);
    if (scales) span.each([&](int i) LAMBDA_INLINE { tiles[0][i] = tiles[0][i] * V(s.scale); });
  }

  // The upstream gradient of each row's loss, times the scale of its logits.
  STAGE V get_upstream(Span& span) {
    using S = Scalar<V>;
    const RowOperand& dloss = span.call.operands[kPerRow];
    const auto* row_scale = static_cast<const S*>(span.call.total.row_scale);
    const S scale = span.settings.scale * (row_scale == nullptr ? S(1) : *row_scale);
    if (span.call.scalar_upstream) return V(read<S>(dloss, 0, 0) * scale);
    if (dloss.dtype == kDType<S>) return span.get(kPerRow, 0) * V(scale);
    return V(scale) * span.per_row([&](const auto& row) LAMBDA_INLINE {
      return read<S>(dloss, row.offset(kPerRow), 0);
    });
  }

  WRITE {
    const auto x = contents(span, tiles[0], kIn);
    const RowCall& call = span.call;
    const auto s = span.settings;
    const V upstream = get_upstream(span), row_max = span.get(kSaved, 0);
    // Without masses to subtract, the upstream gradient can go into the row's own numbers.
    const V early = kSoft ? V(1) : upstream;
    const V factor = span.get(kSaved, 1) * early, on_target = span.get(kSaved, 2) * early;
    const V target = span.per_row([&](const auto& row) LAMBDA_INLINE {
      const int64_t label = Base::get_label(call, row);
      return label >= 0 && label < call.width ? label - span.begin : INT32_MIN;
    });
    const Mask<V> counted = Base::counted(span);
    const auto gradient = [&](int i, V score) LAMBDA_INLINE {
      V dscore = exp_negative(score - row_max) * factor;
      if (span.may_hold(i, target)) dscore = where(span.column(i) == target, on_target, dscore);
      if constexpr (kUniform) {
        dscore = (dscore - V(s.uniform)) * upstream;
      } else if constexpr (kSoft) {
        dscore = (dscore - tiles[1][i]) * upstream;
      }
      return dscore;
    };
    const auto if_counted = [&](V dlogit) LAMBDA_INLINE {
      return Span::kRows == 1 ? dlogit : where(counted, dlogit, V(0));
    };
    if constexpr (Span::kRows == 1) {
      if (RARELY(Span::none(counted)))
        return span.store(tiles[0], [](int) LAMBDA_INLINE { return V(0); });
    }
    if (RARELY(s.softcap != 0)) {
      span.store(tiles[0], [&](int i) LAMBDA_INLINE {
        const TanhAndSlope<V> tanh(x[i], s.scaling.inner, s.softcap);
        return if_counted(gradient(i, tanh.value) * tanh.slope);
      });
    } else {
      span.store(tiles[0], [&](int i) LAMBDA_INLINE { return if_counted(gradient(i, x[i])); });
    }
  }
};

// Calls visitor(Op{}) for the variant of the kernel that a call needs.
template <RowKernel kKernel, class Visitor>
void visit_variant(const RowCall& call, Visitor&& visitor) {
  const bool other = call.operands[kOther].data != nullptr;
  const bool soft = other || call.label_smoothing != 0 || call.detailed;
  if constexpr (kKernel == RowKernel::kSoftmax) {
    if (call.log) return visitor(Softmax<true, false>{});
    const bool has_sink = call.operands[kPerRow].data != nullptr;
    if (other || call.causal || call.scale != 1 || has_sink) return visitor(Softmax<false, true>{});
    return visitor(Softmax<false, false>{});
  } else if constexpr (kKernel == RowKernel::kSoftmaxBackward) {
    return call.log ? visitor(SoftmaxBackward<true>{}) : visitor(SoftmaxBackward<false>{});
  } else if constexpr (kKernel == RowKernel::kCrossEntropy) {
    return soft ? visitor(CrossEntropy<true>{}) : visitor(CrossEntropy<false>{});
  } else {
    return soft ? visitor(CrossEntropyBackward<true>{}) : visitor(CrossEntropyBackward<false>{});
  }
}

}  // namespace ac
