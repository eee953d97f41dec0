// Runs the operations of math/rows.h over a layout of rows.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/softmax_pipeline.h"
#include "cpu/span_row_per_lane.h"
#include "cpu/span_row_per_register.h"
#include "cpu/span_single_row.h"
#include "cpu/streaming.h"
#include "cpu/threads.h"

namespace ac {
namespace {

// Short rows share a vector, and with it the work after each reduction. These widths were set by
// benchmarks/run.py, on softmax and cross-entropy.
//
// A row to a register, if the operands allow. A loss, with more work for each row, starts later. A
// backward, with less, stops sooner.
constexpr int64_t kRowPerRegisterMin = 48, kRowPerRegisterMinForLoss = 160,
                  kRowPerRegisterMax = 511, kRowPerRegisterMaxForBackward = 255;
// Otherwise a row to a lane.
constexpr int64_t kRowPerLaneLimit = 256;
// A dimension shorter than this wastes too many lanes to run across.
constexpr int64_t kMinLanes = 4;
// Groups that advance through the classes together, when those are an outer dimension. They then
// read 4 KiB of float32 at a time (benchmarks/run.py --op softmax_dim0).
constexpr int64_t kGroupsAcross = 32;

template <class Op, class Span>
class Worker {
 public:
  using Part = Summary<typename Span::V, Op::kSums>;

  Worker(const RowCall& call, bool streams) : span_(call), layout_(call.layout) {
    span_.streams = streams;
  }

  static int segment_columns(int64_t width) {
    const bool fits = width <= Span::kVectors * Span::kColumnsPerVector;
    return fits ? width : Span::kSegmentVectors * Span::kColumnsPerVector;
  }

  // A group is the rows that one span holds, all from one run of the layout.
  static int64_t groups_per_run(const Layout& layout) {
    return ceil_div(layout.size[0], Span::kRows);
  }

  void set_group(int64_t group) {
    if (group == group_) return;
    if (group == group_ + 1 && left_ > Span::kRows) {
      for (int slot = 0; slot < kSlots; ++slot)
        span_.row.of[slot] += Span::kRows * layout_.stride[0][slot];
      left_ -= Span::kRows;
    } else {
      const int64_t per_run = groups_per_run(layout_), first = group % per_run * Span::kRows;
      span_.row = Offsets(layout_, group / per_run * layout_.size[0] + first);
      left_ = layout_.size[0] - first;
    }
    group_ = group;
    span_.rows = std::min<int64_t>(left_, Span::kRows);
  }

  __attribute__((noinline)) Part reduce(int64_t segment) {
    load(segment);
    if constexpr (Op::kReduces) return Op::reduce(span_, tiles_);
    return {};
  }

  __attribute__((noinline)) Part merge(const Part* parts, int64_t count) {
    if constexpr (Op::kReduces) return Op::merge(span_, parts, count);
    return {};
  }

  __attribute__((noinline)) void finish(const Part& row) { Op::finish(span_, copy_summary(row)); }

  // From the tiles as `reduce` left them, or else as `load` did.
  template <bool kReduced>
  __attribute__((noinline)) void write(const Part& row) {
    if constexpr (Op::kWrites) Op::template write<kReduced>(span_, tiles_, copy_summary(row));
  }

  void rewrite(int64_t segment, const Part& row) {
    if constexpr (Op::kWrites) {
      load(segment);
      write<false>(row);
    }
  }

 private:
  static INLINE Part copy_summary(Part row) {
    row.max = Span::same_for_row(row.max);
    UNROLL for (auto& sum : row.sums.term) sum = Span::same_for_row(sum);
    return row;
  }

  __attribute__((noinline)) void load(int64_t segment) {
    const int64_t width = span_.call.width, columns = segment_columns(width);
    span_.set_columns(segment * columns, std::min(columns, width - segment * columns));
    Op::load(span_, tiles_);
  }

  Span span_;
  const Layout& layout_;
  int64_t group_ = -2, left_ = 0;
  typename Span::Tile tiles_[Op::kTiles];
};

// A range of groups whose rows take several segments. Each pass visits their spans in memory order:
// along each row in turn or, if classes are an outer dimension, across the groups.
template <class Op, class Span>
class SegmentedGroups {
  using Work = Worker<Op, Span>;
  using Part = typename Work::Part;

 public:
  SegmentedGroups(int64_t segments, bool is_across) : segments_(segments), is_across_(is_across) {}

  int64_t span_count() const { return count_ * segments_; }

  void set_range(int64_t first, int64_t count) {
    first_ = first, count_ = count;
    parts_.resize(Op::kReduces ? span_count() : 0);
    rows_.resize(count);
  }

  void reduce(Work& work, int64_t begin, int64_t end) {
    if constexpr (Op::kReduces) {
      for_each_span(work, begin, end, [&](int64_t group, int64_t segment) {
        parts_[group * segments_ + segment] = work.reduce(segment);
      });
    }
  }

  void merge(Work& work) {
    for (int64_t group = 0; Op::kReduces && group < count_; ++group) {
      work.set_group(first_ + group);
      rows_[group] = work.merge(&parts_[group * segments_], segments_);
      work.finish(rows_[group]);
    }
  }

  void write(Work& work, int64_t begin, int64_t end) const {
    if constexpr (Op::kWrites) {
      for_each_span(work, begin, end,
                    [&](int64_t group, int64_t segment) { work.rewrite(segment, rows_[group]); });
    }
  }

 private:
  template <class Body>
  void for_each_span(Work& work, int64_t begin, int64_t end, const Body& body) const {
    const int64_t inner_count = is_across_ ? count_ : segments_;
    int64_t outer = begin / inner_count, inner = begin % inner_count;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t group = is_across_ ? inner : outer;
      work.set_group(first_ + group);
      body(group, is_across_ ? outer : inner);
      if (++inner == inner_count) inner = 0, ++outer;
    }
  }

  const int64_t segments_;
  const bool is_across_;
  int64_t first_ = 0, count_ = 0;
  std::vector<Part> parts_, rows_;  // Of each span, and of each group.
};

template <class Op, class Span>
void run_spans(const RowCall& call, Runtime& runtime) {
  using Work = Worker<Op, Span>;
  const Layout& layout = call.layout;
  const int64_t groups = layout.count / layout.size[0] * Work::groups_per_run(layout);
  const int64_t segments = ceil_div(call.width, Work::segment_columns(call.width));
  const int64_t threads = get_part_count(layout.count * call.width, runtime);
  const bool streams = Op::kWrites && can_stream(call, threads);
  const bool is_across = Span::kRows > 1 && call.operands[kIn].step > 1;
  const auto run_in_parallel = [&](int64_t count, const auto& task) {
    run_parts(count, threads, runtime, [&](int64_t, int64_t begin, int64_t end) {
      Work work(call, streams);
      task(work, begin, end);
    });
  };

  if (segments == 1) {
    return run_in_parallel(groups, [&](Work& work, int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) {
        work.set_group(group);
        const auto row = work.reduce(0);
        work.finish(row);
        work.template write<Op::kReusesTiles>(row);
      }
    });
  }

  const int64_t batch_size = is_across ? std::min(kGroupsAcross, Work::groups_per_run(layout)) : 1;
  if (groups >= 8 * batch_size * threads || groups % (batch_size * threads) == 0 || threads == 1) {
    return run_in_parallel(groups, [&](Work& work, int64_t begin, int64_t end) {
      SegmentedGroups<Op, Span> batch(segments, is_across);
      for (int64_t first = begin; first < end; first += batch_size) {
        batch.set_range(first, std::min(batch_size, end - first));
        batch.reduce(work, 0, batch.span_count());
        batch.merge(work);
        batch.write(work, 0, batch.span_count());
      }
    });
  }

  // With few batches per thread, the threads divide spans instead.
  SegmentedGroups<Op, Span> all(segments, is_across);
  all.set_range(0, groups);
  if (Op::kReduces) {
    run_in_parallel(all.span_count(),
                    [&](Work& work, auto... range) { all.reduce(work, range...); });
    run_parts(1, 1, runtime, [&](auto...) {
      Work work(call, streams);
      all.merge(work);
    });
  }
  if (Op::kWrites) {
    run_in_parallel(all.span_count(),
                    [&](Work& work, auto... range) { all.write(work, range...); });
  }
}

template <class Op, class S, class Stored = S>
void run_single_rows(const RowCall& call, Runtime& runtime) {
  // The commonest calls in bfloat16 get loops that widen as they go.
  if constexpr (std::is_same_v<Stored, float> && Op::kBorrowsAll) {
    const bool plain = call.scale == 1 && call.softcap == 0;
    const auto is_half = [&](int slot) {
      const RowOperand& operand = call.operands[slot];
      return operand.data == nullptr || (operand.dtype == DType::kBFloat16 && operand.step == 1);
    };
    if (plain && is_half(kOut) && is_half(kIn) && is_half(kOther)) {
      return run_single_rows<Op, S, BFloat16>(call, runtime);
    }
  }
  run_spans<Op, SingleRow<S, Stored>>(call, runtime);
}

template <class Op, class S>
void run_oriented(const RowCall& call, bool is_backward, Runtime& runtime) {
  const Layout& layout = call.layout;
  const auto row_per_lane = [&](int dim) {
    RowCall transposed = call;
    transposed.layout.move(dim, 0);
    run_spans<Op, RowPerLane<S>>(transposed, runtime);
  };
  // Classes that are an outer dimension of either input.
  const int64_t step = call.operands[kIn].step;
  if (step > 1 && layout.stride[0][kIn] < step && layout.size[0] >= kMinLanes)
    return row_per_lane(0);
  for (int d = 0; d < layout.dims && call.operands[kOther].step > 1; ++d) {
    if (layout.stride[d][kOther] == 1 && layout.size[d] >= kMinLanes) return row_per_lane(d);
  }
  const bool is_medium_width =
      call.width >= (Op::kWrites ? kRowPerRegisterMin : kRowPerRegisterMinForLoss) &&
      call.width <= (is_backward ? kRowPerRegisterMaxForBackward : kRowPerRegisterMax);
  if (is_medium_width && layout.size[0] >= kMinLanes && RowPerRegister<S>::supports(call)) {
    return run_spans<Op, RowPerRegister<S>>(call, runtime);
  }
  const int longest = std::max_element(layout.size, layout.size + layout.dims) - layout.size;
  if (call.width >= kRowPerLaneLimit || layout.size[longest] < kMinLanes) {
    return run_single_rows<Op, S>(call, runtime);
  }
  row_per_lane(layout.size[0] < RowPerLane<S>::kRows / 2 ? longest : 0);
}

// The sum of contiguous numbers, in a tree whose shape depends only on their count.
template <class S>
double sum_contiguous(const S* values, int64_t count) {
  constexpr int kLanes = 8;
  const auto lanes = tree_sum(count / kLanes, [&](int64_t i) LAMBDA_INLINE {
    Sums<double, kLanes> terms;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) terms[lane] = values[i * kLanes + lane];
    return terms;
  });
  const double tail = std::accumulate(values + count / kLanes * kLanes, values + count, 0.0);
  return std::accumulate(lanes.term, lanes.term + kLanes, tail);
}

template <class S>
void total_losses(const RowCall& call) {
  const S* losses = static_cast<const S*>(call.operands[kPerRow].data);
  const int64_t rows = call.layout.count;
  const double denominator = call.total.mean ? sum_contiguous(losses + rows, rows) : 1;
  const S loss = sum_contiguous(losses, rows) / denominator;
  *static_cast<S*>(call.total.row_scale) = 1 / denominator;
  visit_dtype(call.total.dtype, [&]<class T>(T) {
    scatter<S>(static_cast<T*>(call.total.loss), 1, 1, RowLanes<S>(loss));
  });
}

}  // namespace

template <RowKernel kKernel>
void run_rows(const RowCall& call, Runtime& runtime) {
  constexpr bool kIsBackward =
      kKernel == RowKernel::kSoftmaxBackward || kKernel == RowKernel::kCrossEntropyBackward;
  if constexpr (kKernel == RowKernel::kSoftmax) {
    if (is_plain_softmax(call) && try_pipeline<SoftmaxPipeline>(call, runtime)) return;
  } else if constexpr (kKernel == RowKernel::kSoftmaxBackward) {
    if (try_pipeline<SoftmaxBackwardPipeline>(call, runtime)) return;
  }
  visit_variant<kKernel>(call, [&](auto op) {
    if (call.in_float64) return run_oriented<decltype(op), double>(call, kIsBackward, runtime);
    run_oriented<decltype(op), float>(call, kIsBackward, runtime);
  });
  if (kKernel == RowKernel::kCrossEntropy && call.total.loss != nullptr) {
    call.in_float64 ? total_losses<double>(call) : total_losses<float>(call);
  }
}

}  // namespace ac
