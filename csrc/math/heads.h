// Entropy and divergences of a head's logits, as operations on the spans of math/rows.h.
//
// Tiles hold logits before their `Scaling::factor`, and so does a row's saved maximum. The factor
// multiplies the distance from that maximum, so its rounding costs a likely class nothing.
#pragma once

#include "math/rows.h"

namespace ac {

// The planes of kSaved. A divergence has a pair like the first two for each side.
enum HeadPlane { kMax, kLogSum, kEntropy, kTeacherMax = 2, kTeacherLogSum, kBaseline };

// Log-probabilities stop here, so that those of two -inf logits have a difference.
constexpr double kLowestLogProb = -1e30;

struct HeadBase : RowTraits {
  template <class S>
  static INLINE const Scaling<S>& get_scaling(const RowSettings<S>& settings, int slot) {
    return slot == kIn ? settings.scaling : settings.other_scaling;
  }

  STAGE void load_logits(Span& span, Tile& x, int slot) {
    const auto inner = get_scaling(span.settings, slot).inner;
    borrow(span, x, slot, -kInfinity, inner == 0);
    if (RARELY(inner != 0)) {
      span.each([&](int i) LAMBDA_INLINE { x[i] = TanhAndSlope<V>(x[i], inner).value; });
      span.clip(x, -kInfinity);
    }
  }

  // A function from an index into the tile to a log-probability. The row's maximum is in `plane`.
  STAGE auto log_probs(Span& span, const Tile& tile, int slot, int plane) {
    const auto x = contents(span, tile, slot);
    const V factor(get_scaling(span.settings, slot).factor);
    const V row_max = span.get(kSaved, plane), offset = -span.get(kSaved, plane + kLogSum);
    return [=](int i) LAMBDA_INLINE {
      return at_least(mul_add(x[i] - row_max, factor, offset), V(kLowestLogProb));
    };
  }

  // If `upstream` is zero, writes zeros to the row without reading it and returns true.
  STAGE bool write_zeros_if_unused(Span& span, Tile& tile, V upstream) {
    static_assert(Span::kRows == 1);
    if (!RARELY(Span::none(upstream != V(0)))) return false;
    span.store(tile, [](int) LAMBDA_INLINE { return V(0); });
    return true;
  }
};

// Sums: the rest, and sum(power * gap), where gap = score - max(score) and power = exp(gap).
struct Entropy : HeadBase {
  static constexpr int kSums = 2;
  static constexpr bool kWrites = false;

  STAGE void load(Span& span, Tile* tiles) { load_logits(span, tiles[0], kIn); }

  STAGE Summary<V, kSums> reduce(Span& span, Tile* tiles) {
    const auto x = contents(span, tiles[0], kIn);
    const V row_max = reduce_max(span, x), factor(span.settings.scaling.factor);
    const auto sums = span.sum([&](int i) LAMBDA_INLINE {
      const V gap = at_least((x[i] - row_max) * factor, V(kLowestLogProb));
      const V power = exp_negative(gap);
      const Sums<V, 2> term = rest_term(gap, power);
      return Sums<V, 3>{term[0], term[1], power * gap};
    });
    return {row_max, {get_rest(sums), sums[2]}};
  }

  template <class Span, class V>
  static INLINE Summary<V, kSums> merge(Span& span, const Summary<V, kSums>* parts, int64_t count) {
    const V row_max = span.max_over(count, [&](int64_t i) LAMBDA_INLINE { return parts[i].max; });
    const auto sums = span.sum_over(count, [&](int64_t i) LAMBDA_INLINE {
      const Sums<V, kSums> part = parts[i].sums;
      const V gap = (parts[i].max - row_max) * V(span.settings.scaling.factor);
      const V power = exp_negative(gap);
      const Sums<V, 2> term = span_term(part[0], gap, power);
      return Sums<V, 3>{term[0], term[1],
                        multiply_or_zero(mul_add(gap, part[0] + V(1), part[1]), power)};
    });
    return {row_max, {get_rest(sums), sums[2]}};
  }

  STAGE void finish(Span& span, const Summary<V, kSums>& row) {
    const V shift = log_sum(row.sums[0]);
    span.put(kSaved, kMax, row.max);
    span.put(kSaved, kLogSum, shift);
    span.put(kSaved, kEntropy, shift - quotient(row.sums[1], row.sums[0] + V(1)));
  }
};

// The gradient of a * logsumexp + b * entropy, which is p (a - b (log p + entropy)). kPerRow holds
// a and b.
struct EntropyBackward : HeadBase {
  static constexpr bool kReduces = false;

  STAGE void load(Span& span, Tile* tiles) { borrow(span, tiles[0], kIn, -kInfinity); }

  WRITE {
    const auto x = contents(span, tiles[0], kIn);
    const V factor(span.settings.scaling.factor);
    const auto inner = span.settings.scaling.inner;
    const V row_max = span.get(kSaved, kMax), offset = -span.get(kSaved, kLogSum);
    const V a = span.get(kPerRow, 0), b = span.get(kPerRow, 1), scale(span.settings.scale);
    const V slope = -b * scale, intercept = (a - b * span.get(kSaved, kEntropy)) * scale;
    if (write_zeros_if_unused(span, tiles[0], magnitude(a) + magnitude(b))) return;
    const auto gradient = [&](V logit) LAMBDA_INLINE {
      // Past -1e4 the probability is zero in every type, and the product stays finite.
      const V log_p = at_least(mul_add(logit - row_max, factor, offset), V(-1e4));
      return exp_negative(log_p) * mul_add(log_p, slope, intercept);
    };
    if (RARELY(inner != 0)) {
      span.store(tiles[0], [&](int i) LAMBDA_INLINE {
        const TanhAndSlope<V> tanh(x[i], inner);
        return gradient(tanh.value) * tanh.slope;
      });
    } else {
      span.store(tiles[0], [&](int i) LAMBDA_INLINE { return gradient(x[i]); });
    }
  }
};

struct DivergenceBase : HeadBase {
  static constexpr int kTiles = 2;

  STAGE void load(Span& span, Tile* tiles) {
    load_logits(span, tiles[0], kIn);
    load_logits(span, tiles[1], kOther);
  }
};

// KL(p || q) in one pass, for p in kIn and q in kOther. With beta = 0 the teacher is p, and
// otherwise the student. The summary's maximum is that of p.
struct KlDivergence : DivergenceBase {
  enum { kRestP, kMaxQ, kRestQ, kCross };  // The last is sum(exp(p's gap) * (p's gap - q's gap)).
  static constexpr int kSums = 4;
  static constexpr bool kWrites = false;

  STAGE Summary<V, kSums> reduce(Span& span, Tile* tiles) {
    const auto p = contents(span, tiles[0], kIn), q = contents(span, tiles[1], kOther);
    const V p_factor(span.settings.scaling.factor), q_factor(span.settings.other_scaling.factor);
    const V p_max = reduce_max(span, p), q_max = reduce_max(span, q);
    // Two loops, since five sums at once do not fit a CPU's registers. The first leaves its gaps.
    const V q_rest = get_rest(span.sum([&](int i) LAMBDA_INLINE {
      const V gap = tiles[1][i] = (q[i] - q_max) * q_factor;
      return rest_term(gap, exp_negative(gap));
    }));
    const auto sums = span.sum([&](int i) LAMBDA_INLINE {
      const V gap = (p[i] - p_max) * p_factor, power = exp_negative(gap);
      const Sums<V, 2> term = rest_term(gap, power);
      return Sums<V, 3>{term[0], term[1], multiply_or_zero(gap - tiles[1][i], power)};
    });
    return {p_max, {get_rest(sums), q_max, q_rest, sums[2]}};
  }

  template <class Span, class V>
  static INLINE Summary<V, kSums> merge(Span& span, const Summary<V, kSums>* parts, int64_t count) {
    const V p_factor(span.settings.scaling.factor), q_factor(span.settings.other_scaling.factor);
    const V p_max = span.max_over(count, [&](int64_t i) LAMBDA_INLINE { return parts[i].max; });
    const V q_max =
        span.max_over(count, [&](int64_t i) LAMBDA_INLINE { return parts[i].sums[kMaxQ]; });
    const auto sums = span.sum_over(count, [&](int64_t i) LAMBDA_INLINE {
      const Sums<V, kSums> part = parts[i].sums;
      const V p_gap = (parts[i].max - p_max) * p_factor, q_gap = (part[kMaxQ] - q_max) * q_factor;
      const V power = exp_negative(p_gap);
      const Sums<V, 2> p_term = span_term(part[kRestP], p_gap, power);
      const Sums<V, 2> q_term = span_term(part[kRestQ], q_gap, exp_negative(q_gap));
      const V cross = multiply_or_zero(
          part[kCross] + multiply_or_zero(p_gap - q_gap, part[kRestP] + V(1)), power);
      return Sums<V, 5>{p_term[0], p_term[1], q_term[0], q_term[1], cross};
    });
    return {p_max, {get_rest(sums), q_max, get_rest(Sums<V, 2>{sums[2], sums[3]}), sums[4]}};
  }

  STAGE void finish(Span& span, const Summary<V, kSums>& row) {
    const V p_shift = log_sum(row.sums[kRestP]), q_shift = log_sum(row.sums[kRestQ]);
    const V mean = quotient(row.sums[kCross], row.sums[kRestP] + V(1));
    const V divergence = at_least(mean + (q_shift - p_shift), V(0));
    const int p_plane = span.call.beta == 0 ? kTeacherMax : kMax, q_plane = kTeacherMax - p_plane;
    span.put(kSaved, p_plane, row.max);
    span.put(kSaved, p_plane + kLogSum, p_shift);
    span.put(kSaved, q_plane, row.sums[kMaxQ]);
    span.put(kSaved, q_plane + kLogSum, q_shift);
    span.put(kSaved, kBaseline, divergence);
    span.put(kPerRow, 0, divergence);
  }
};

// One class's terms in the mixture m of student and teacher. Everything is measured from the side
// that gives the class more probability, so no exponential overflows, and equal sides give zeros.
template <class V>
struct Mixture {
  V student, teacher;  // p log(p / m) of each.
  V student_probability;

  template <class S>
  INLINE Mixture(V log_student, V log_teacher, const RowSettings<S>& settings) {
    // A smaller share could overflow the quotient below.
    const V teacher_share = at_least(V(settings.teacher_share), V(1e-30));
    const V student_share(settings.student_share);
    const Mask<V> student_leads = log_student > log_teacher;
    const V distance = magnitude(log_student - log_teacher);
    const ExpAndExpm1<V> e(distance, -1);
    const V ratio = e.exp, shortfall = -e.expm1;
    const V lead_share = where(student_leads, student_share, teacher_share);
    const V trail_share = where(student_leads, teacher_share, student_share);
    const V log_lead =  // log(lead / m)
        log1p_positive(quotient(trail_share * shortfall, mul_add(trail_share, ratio, lead_share)));
    const V lead = exp_negative(at_least(log_student, log_teacher)), trail = lead * ratio;
    const V lead_term = lead * log_lead, trail_term = trail * (log_lead - distance);
    student = where(student_leads, lead_term, trail_term);
    teacher = where(student_leads, trail_term, lead_term);
    student_probability = where(student_leads, lead, trail);
  }
};

// For 0 < beta < 1, after KlDivergence has saved each side's maximum and log-sum. Sums: the
// student's and the teacher's KL divergence from the mixture.
struct MixtureDivergence : DivergenceBase {
  static constexpr int kSums = 2;
  static constexpr bool kWrites = false;

  STAGE Summary<V, kSums> reduce(Span& span, Tile* tiles) {
    const auto student = log_probs(span, tiles[0], kIn, kMax);
    const auto teacher = log_probs(span, tiles[1], kOther, kTeacherMax);
    const auto settings = span.settings;
    return {V(0), span.sum([&](int i) LAMBDA_INLINE {
              const Mixture<V> terms(student(i), teacher(i), settings);
              return Sums<V, kSums>{terms.student, terms.teacher};
            })};
  }

  template <class Span, class V>
  static INLINE Summary<V, kSums> merge(Span& span, const Summary<V, kSums>* parts, int64_t count) {
    return {V(0), span.sum_over(count, [&](int64_t i) LAMBDA_INLINE { return parts[i].sums; })};
  }

  STAGE void finish(Span& span, const Summary<V, kSums>& row) {
    const V student = row.sums[0] * V(span.settings.student_share);
    const V divergence = mul_add(row.sums[1], V(span.settings.teacher_share), student);
    span.put(kPerRow, 0, divergence);
    span.put(kPerRow, 1, row.sums[0]);
  }
};

// The student is in kIn. With s and t each side's probability, a score's gradient is
//
//   beta = 0    s - t
//   beta = 1    s (log(s / t) - baseline),                where baseline = KL(s || t)
//   between     s (log(s / m) - baseline) (1 - beta),     where baseline = KL(s || m)
struct DivergenceBackward : DivergenceBase {
  static constexpr bool kReduces = false;

  WRITE {
    const auto student = log_probs(span, tiles[0], kIn, kMax);
    const auto teacher = log_probs(span, tiles[1], kOther, kTeacherMax);
    const auto settings = span.settings;
    const V baseline = span.get(kSaved, kBaseline);
    Tile& dscores = tiles[1];
    if (write_zeros_if_unused(span, dscores, span.get(kPerRow, 0))) return;
    if (span.call.beta == 0) {
      // As a share of the larger, which keeps its digits where both are nearly 1.
      span.each([&](int i) LAMBDA_INLINE {
        const V log_s = student(i), log_t = teacher(i), gap = log_s - log_t;
        const V larger = exp_negative(at_least(log_s, log_t));
        dscores[i] = with_sign(larger * expm1_negative(magnitude(gap), -1), gap);
      });
    } else if (span.call.beta == 1) {
      span.each([&](int i) LAMBDA_INLINE {
        const V log_s = student(i);
        dscores[i] = exp_negative(log_s) * ((log_s - teacher(i)) - baseline);
      });
    } else {
      span.each([&](int i) LAMBDA_INLINE {
        const Mixture<V> terms(student(i), teacher(i), settings);
        dscores[i] = mul_add(terms.student_probability, -baseline, terms.student);
      });
    }
    if (RARELY(settings.scaling.inner != 0)) {
      // The cap's slope needs the logits, which their tile no longer holds.
      span.load(tiles[0], kIn, 0);
      span.each([&](int i) LAMBDA_INLINE {
        dscores[i] = dscores[i] * TanhAndSlope<V>(tiles[0][i], settings.scaling.inner).slope;
      });
    }
    // Read again, to leave the loops above another register.
    const V share(span.call.beta == 1 ? 1 : settings.student_share);
    const V factor = span.get(kPerRow, 0) * share * V(settings.scale);
    span.store(dscores, [&](int i) LAMBDA_INLINE { return dscores[i] * factor; });
  }
};

}  // namespace ac
