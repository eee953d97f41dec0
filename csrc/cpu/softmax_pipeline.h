// Softmax and log-softmax of contiguous rows, which is nearly every call.
//
// A row needs several passes, and only one of them computes much. Taken in turn, as in cpu/rows.h,
// the others leave the arithmetic units idle. So here one loop makes each pass on a different row:
// it finds the next row's maximum, sums this row, and writes an earlier one.
#pragma once

#include <memory>

#include "cpu/span.h"
#include "cpu/streaming.h"
#include "cpu/threads.h"

namespace ac {
namespace {

// What forward and backward share. Sums and a row's own numbers take one register.
template <class In, class Out, class V>
struct RowPipeline {
  using Register = Vec<float, 1>;

  const RowCall& call;
  const bool streams;

  const In* input(int slot, int64_t row) const {
    return static_cast<const In*>(call.operands[slot].data) + row * call.layout.stride[0][slot];
  }

  Out* output(int64_t row) const {
    return static_cast<Out*>(call.operands[kOut].data) + row * call.layout.stride[0][kOut];
  }

  // For the pass that is the first to read a row.
  static INLINE V fetch(const In* from) {
    reg::prefetch<V::kLanes * sizeof(In)>(uintptr_t(from) + reg::kPrefetchBytes);
    return V::load(from);
  }

  static INLINE void store(Out* to, V lanes, bool streams) {
    if (!streams) reg::prefetch<V::kLanes * sizeof(Out)>(uintptr_t(to) + reg::kPrefetchBytes);
    lanes.store(to, streams);
  }

  // The sum of term(vector, its first column, clip) over a row, lane by lane. The last vector
  // overlaps the one before it, so that it is whole, and `clip` zeroes the lanes that it repeats.
  template <class Term>
  INLINE Register sum(const Term& term) const {
    const int64_t width = call.width, whole = uint64_t(width) / V::kLanes;
    const auto folded = [&](int64_t i, int64_t column, const auto& clip) LAMBDA_INLINE {
      return Register(term(i, column, clip).fold_registers(kAdd));
    };
    const Register total = tree_sum(whole, [&](int64_t i) LAMBDA_INLINE {
      return folded(i, i * V::kLanes, [](V lanes) LAMBDA_INLINE { return lanes; });
    });
    const int left = uint64_t(width) % V::kLanes;
    if (left == 0) return total;
    return total + folded(whole, width - V::kLanes, [&](V lanes) LAMBDA_INLINE {
             return where(V::iota() >= V(V::kLanes - left), lanes, V(0));
           });
  }
};

template <class In, class Out, bool kLog>
class SoftmaxPipeline {
  using V = Vec<float, 2>;
  using Rows = RowPipeline<In, Out, V>;
  using Register = typename Rows::Register;
  // How many rows the write trails the sum. A logarithm takes too long to wait for.
  static constexpr int kLag = kLog ? 2 : 1;

 public:
  static constexpr bool kExists = std::is_same_v<Out, In> || std::is_same_v<Out, float>;
  // Shorter rows are quicker side by side (benchmarks/run.py, softmax by width).
  static constexpr int kMinColumns = 512 / sizeof(In);

  SoftmaxPipeline(const RowCall& call, bool streams) : rows_{call, streams} {
    if constexpr (!kLog) powers_.reset(new V[ceil_div(call.width, V::kLanes)]);
  }

  void run(int64_t begin, int64_t end) {
    step<true, false, false>(begin, begin, begin);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t next = std::min(row + 1, end - 1);
      row < begin + kLag ? step<true, true, false>(next, row, row)
                         : step<true, true, true>(next, row, row - kLag);
    }
    for (int64_t row = std::max(end - kLag, begin); row < end; ++row) {
      step<false, false, true>(row, row, row);
    }
  }

 private:
  template <bool kFindsMax, bool kSums, bool kWrites>
  INLINE void step(int64_t next, int64_t summed, int64_t written) {
    const In *next_x = rows_.input(kIn, next), *x = rows_.input(kIn, summed);
    const In* written_x = rows_.input(kIn, written);
    Out* const y = rows_.output(written);
    V* const powers = powers_.get();
    const bool streams = rows_.streams;
    const V row_max(row_max_), written_max(get_summary(written).row_max);
    const V normalizer(get_summary(written).normalizer);
    Register next_max(-FLT_MAX);  // Finite, so that a row of nothing but -inf sums to zero.
    V leaders(0);                 // Each lane's largest term stays out of a log-softmax's sum.
    const Register total = rows_.sum([&](int64_t i, int64_t column, auto clip) LAMBDA_INLINE {
      if constexpr (kFindsMax) {
        const V logits = Rows::fetch(next_x + column);
        next_max = at_least(Register(logits.fold_registers(kLarger)), next_max);
      }
      if constexpr (kWrites && kLog) {
        Rows::store(y + column, (V::load(written_x + column) - written_max) - normalizer, streams);
      } else if constexpr (kWrites) {
        Rows::store(y + column, powers[i] * normalizer, streams);
      }
      if constexpr (!kSums) return V(0);
      const V power = exp_negative(V::load(x + column) - row_max);
      if constexpr (kLog) {
        const V term = at_most(clip(power), leaders);
        leaders = at_least(clip(power), leaders);
        return term;
      } else {
        powers[i] = power;
        return clip(power);
      }
    });
    if constexpr (kSums && kLog) {
      // The maximum's own 1 never enters the sum, so a confident row keeps its digits.
      const V ties = where(leaders == V(1), V(1), V(0));
      const Register others = total + Register((leaders - ties).fold_registers(kAdd));
      const Register rest = others.fold(kAdd) + (Register(ties.fold(kAdd)) - Register(1));
      get_summary(summed) = {row_max_, log_sum(rest)};
    } else if constexpr (kSums) {
      const Register all = total.fold(kAdd), if_empty(rows_.call.zero_empty ? 0 : NAN);
      get_summary(summed).normalizer = where(all == Register(0), if_empty, reciprocal(all));
    }
    row_max_ = next_max.fold(kLarger);
  }

  struct RowSummary {
    Register row_max{0};
    Register normalizer{0};  // The reciprocal of the row's sum, or with kLog its logarithm.
  };

  RowSummary& get_summary(int64_t row) { return unwritten_[uint64_t(row) % kLag]; }

  const Rows rows_;
  std::unique_ptr<V[]> powers_;  // The exponentials of the row that was summed last.
  Register row_max_{0};          // Of the row to sum next.
  RowSummary unwritten_[kLag];
};

template <class In, class Out, bool kLog>
class SoftmaxBackwardPipeline {
  using V = std::conditional_t<sizeof(In) == 2, RowLanes<float>, Vec<float, 2>>;
  using Rows = RowPipeline<In, Out, V>;
  using Register = typename Rows::Register;

 public:
  static constexpr bool kExists = std::is_same_v<In, Out> || std::is_same_v<In, float>;
  static constexpr int kMinColumns = 128 / sizeof(Out);

  SoftmaxBackwardPipeline(const RowCall& call, bool streams) : rows_{call, streams} {}

  void run(int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      step<true, false>(row, row);
      for (; row + 1 < end && is_ordinary(); ++row) step<true, true>(row + 1, row);
      if (RARELY(!is_ordinary())) step<true, false, true>(row, row);
      step<false, true, true>(row, row);
    }
  }

 private:
  // A probability of zero must turn an infinite dy into zero, which takes two more instructions for
  // each product. A row skips them if its total shows that no dy is infinite, and that
  // `dy - total` cannot overflow.
  bool is_ordinary() const { return kLog || std::abs(total_.r[0][0]) < 1e30f; }

  template <bool kSums, bool kWrites, bool kZeroesInfinities = false>
  INLINE void step(int64_t summed, int64_t written) {
    const In *next_y = rows_.input(kIn, summed), *next_dy = rows_.input(kOther, summed);
    const In *y = rows_.input(kIn, written), *dy = rows_.input(kOther, written);
    Out* const dx = rows_.output(written);
    const bool streams = rows_.streams;
    const V total(total_), scale(rows_.call.scale);
    const auto product = [](V gradient, V probability) LAMBDA_INLINE {
      return kZeroesInfinities ? multiply_or_zero(gradient, probability) : gradient * probability;
    };
    const Register sums = rows_.sum([&](int64_t, int64_t column, auto clip) LAMBDA_INLINE {
      if constexpr (kWrites) {
        const V upstream = V::load(dy + column);
        const V gradient = kLog ? mul_add(exp_negative(Rows::fetch(y + column)), -total, upstream)
                                : product(upstream - total, V::load(y + column));
        Rows::store(dx + column, scale * gradient, streams);
      }
      if constexpr (!kSums) return V(0);
      const V upstream = Rows::fetch(next_dy + column);
      return clip(kLog ? upstream : product(upstream, Rows::fetch(next_y + column)));
    });
    total_ = sums.fold(kAdd);
    if (float* totals = static_cast<float*>(rows_.call.operands[kSaved].data); kSums && totals) {
      totals[summed * rows_.call.layout.stride[0][kSaved]] = total_.r[0][0];
    }
  }

  const Rows rows_;
  Register total_{0};  // Of the row that was summed last.
};

// Whether a forward call has no mask, scale or sink.
inline bool is_plain_softmax(const RowCall& call) {
  return call.operands[kOther].data == nullptr && call.operands[kPerRow].data == nullptr &&
         !call.causal && call.scale == 1;
}

// A wider row's exponentials would not stay in the cache.
constexpr int64_t kMaxPipelinedWidth = 1 << 18;

// Runs the call and returns true if the pipeline supports its layout and dtypes.
template <template <class, class, bool> class Pipeline>
bool try_pipeline(const RowCall& call, Runtime& runtime) {
  const int64_t rows = call.layout.count, threads = get_part_count(rows * call.width, runtime);
  bool is_supported = call.layout.dims == 1 && !call.in_float64 && call.width <= kMaxPipelinedWidth;
  // Threads share the segments of a few wide rows.
  is_supported &= rows >= 4 * threads || call.width <= kTileBytes / int(sizeof(float));
  for (const int slot : {kOut, kIn, kOther}) {
    is_supported &= call.operands[slot].data == nullptr || call.operands[slot].step == 1;
  }
  if (!is_supported) return false;
  void (*run)(const RowCall&, bool, int64_t, int64_t) = nullptr;
  visit_dtype(call.operands[kIn].dtype, [&]<class In>(In) {
    visit_dtype(call.operands[kOut].dtype, [&]<class Out>(Out) {
      if constexpr (sizeof(In) <= 4 && sizeof(Out) <= 4 && Pipeline<In, Out, false>::kExists) {
        if (call.width < Pipeline<In, Out, false>::kMinColumns) return;
        run = [](const RowCall& call, bool streams, int64_t begin, int64_t end) {
          call.log ? Pipeline<In, Out, true>(call, streams).run(begin, end)
                   : Pipeline<In, Out, false>(call, streams).run(begin, end);
        };
      }
    });
  });
  if (run == nullptr) return false;
  const int64_t row_bytes = call.width * element_size(call.operands[kOut].dtype);
  const bool streams = row_bytes % reg::kBytes == 0 && can_stream(call, threads);
  run_parts(rows, std::min(threads, rows), runtime,
            [&](int64_t, int64_t begin, int64_t end) { run(call, streams, begin, end); });
  return true;
}

}  // namespace
}  // namespace ac
