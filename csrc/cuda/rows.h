// Runs the operations of math/rows.h. cuda/tuning.h lists the regimes.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/row_span.h"

namespace ac {

template <class Op, class S>
struct RowPlan {
  RowCall call;
  RowSettings<S> settings;
  Teams teams;
  int segments;     // Spans to a row.
  int share;        // Spans to a block.
  uint32_t splits;  // Blocks to a row.
  // With one block to a row it does both. Split rows take a launch for each.
  bool reduces, completes;
  Summary<S, Op::kSums>* parts;  // [rows, part_count]
  int64_t part_count;
};

// A softmax's backward does so little arithmetic that it has room for two full tiles.
template <class Op>
constexpr bool kTwoFullTiles = Op::kTiles == 2 && Op::kBorrowsAll;

template <class Op, class S, int N>
constexpr int kRowPacks = [] {
  const bool full = kTwoFullTiles<Op> || (Op::kTiles == 1 && (Op::kReduces || sizeof(S) == 4));
  const int bytes = !full    ? tuning::kTileBytes / 2
                    : N == 1 ? tuning::kTileBytesRowPerLane
                             : tuning::kTileBytes;
  return bytes / sizeof(S) / N;
}();

template <class Op, int N>
constexpr int kLargestTeam = N == 1              ? tuning::kLargestTeamRowPerLane * kWarp
                             : kTwoFullTiles<Op> ? tuning::kLargestTeamOfFullTiles
                             : Op::kTiles == 1 && Op::kSums < 4 ? tuning::kLargestTeam
                                                                : tuning::kLargestTeamOfTwoTiles;

// Two blocks to an SM where the tiles leave room, so that an SM loads one row while it works on
// another.
template <class Op, class S, int N>
constexpr int kRowBlocks = Op::kTiles == 3 || sizeof(S) == 8 ? 1
                           : N == 1 && Op::kTiles == 1       ? 3
                                                             : 2;

// A block that reads its row twice may take the threads of two. See tuning::kWideRowBytes.
template <class Op, class S, int N>
constexpr int kWidening = Op::kReduces && Op::kWrites && N > 1 ? kRowBlocks<Op, S, N> : 1;

// The summary of spans [first, last). With several, each thread keeps a summary of its own, and the
// team synchronises only once. With one, `tiles` are left as Op::reduce leaves them.
template <class Op, class Rows, class S = typename Rows::V>
INLINE auto reduce_spans(Op, Rows& span, typename Rows::Tile* tiles, int first, int last,
                         bool whole) {
  Summary<S, Op::kSums> row{};
  span.is_thread_local = !whole;
  NO_UNROLL for (int segment = first;; ++segment) {
    span.set_segment(segment);
    Op::load(span, tiles);
    const Summary<S, Op::kSums> both[] = {row, Op::reduce(span, tiles)};
    WithinThread<Rows> thread{span.settings};
    row = segment == first ? both[1] : Op::merge(thread, both, 2);
    if (segment + 1 == last) break;
  }
  AcrossTeam<Rows> team{span, span.settings};
  return whole ? row : Op::merge(team, &row, 1);
}

// Plain cross-entropy writes nothing from its tile, so it may reorder it. Each logit is compared
// with the running maximum, and the smaller of the two stays in the tile. The tile then holds every
// logit but the row's largest, so its sum needs no test for ties, and spans need no merging.
template <class Rows, class S = typename Rows::V>
INLINE auto reduce_spans(CrossEntropy<false>, Rows& span, typename Rows::Tile* tiles, int first,
                         int last, bool) {
  using Op = CrossEntropy<false>;
  auto& x = tiles[0];
  S largest = -kInfinity, row_max, rest = 0;
  span.is_thread_local = true;
  NO_UNROLL for (int segment = first;; ++segment) {
    span.set_segment(segment);
    Op::load(span, tiles);
    const S before = largest;
    span.each([&](int i) LAMBDA_INLINE {
      const S logit = x[i];
      x[i] = at_most(logit, largest), largest = at_least(largest, logit);
    });
    row_max = at_least(largest, S(-kLargest<S>));
    const auto sum =
        span.sum([&](int i) LAMBDA_INLINE { return Sums<S, 1>{exp_negative(x[i] - row_max)}; });
    rest = mul_add(rest, exp_negative(before - row_max), sum[0]);
    if (segment + 1 == last) break;
  }
  // This adds zero, unless every logit was -inf or one was +inf.
  const Summary<S, 1> row{row_max, rest + (exp_negative(largest - row_max) - 1)};
  AcrossTeam<Rows> team{span, span.settings};
  return span.team_size() == 1 ? row : Op::merge(team, &row, 1);
}

template <class Op, class S, int N>
KERNEL((kLargestTeam<Op, N> * kWidening<Op, S, N>), (kRowBlocks<Op, S, N> / kWidening<Op, S, N>))
void row_kernel(PARAMETER RowPlan<Op, S> plan) {
  using Rows = Span<S, N, kRowPacks<Op, S, N>>;
  const bool whole = plan.segments == 1;
  uint32_t group = block_index(), split = 0;
  if (plan.splits > 1) split = group % plan.splits, group /= plan.splits;
  const int first = split * plan.share, last = first + minimum(plan.share, plan.segments - first);
  Rows span(plan.call, plan.settings, plan.teams, group);
  typename Rows::Tile tiles[Op::kTiles];
  Summary<S, Op::kSums> row{};

  if constexpr (Op::kReduces) {
    if (plan.reduces) {
      row = reduce_spans(Op{}, span, tiles, first, last, whole);
      if constexpr (Op::kWrites) {
        if (whole) {
          Op::template write<true>(span, tiles, row);
          if (span.is_leader()) Op::finish(span, row);
          return span.flush();
        }
      }
      if (!plan.completes) {
        if (span.is_leader()) plan.parts[span.index() * plan.part_count + split] = row;
        return;
      }
    } else {
      row = Op::merge(span, plan.parts + span.index() * plan.part_count, plan.part_count);
    }
    if (split == 0 && span.is_leader()) Op::finish(span, row);
  }
  if constexpr (Op::kWrites) {
    // Backwards, since the end of the row is what L2 still holds.
    span.streaming = Op::kReduces;
    NO_UNROLL for (int segment = last - 1; segment >= first; --segment) {
      span.set_segment(segment);
      Op::load(span, tiles);
      Op::template write<false>(span, tiles, row);
      if constexpr (!Op::kReduces) return span.flush();  // Such a block has one span.
    }
  }
}

template <class Op, class S>
struct TotalPlan {
  RowPlan<Op, S> rows;
  // Two planes of `count` numbers: losses, and shares of a mean's denominator.
  const S* terms;
  int64_t count;
  int blocks;
  S* partials;  // The same for the next launch, unless there is just one block.
};

// Sums the rows' losses, in an order that depends only on their count. If the rows were split and
// are not yet complete, it first completes them, one to a thread, which saves a launch.
template <class Op, class S>
KERNEL(tuning::kTotalThreads, 1)
void total_kernel(PARAMETER TotalPlan<Op, S> plan) {
  constexpr int kThreads = tuning::kTotalThreads;
  const RowPlan<Op, S>& rows = plan.rows;
  const int thread = thread_index();
  if (!rows.completes) {
    Span<S, 1, 1> span(rows.call, rows.settings, {1, kThreads, std::bit_width(kThreads - 1u)}, 0);
    const auto row = Op::merge(span, rows.parts + span.index() * rows.part_count, rows.part_count);
    if (span.is_leader()) Op::finish(span, row);
    barrier();  // Every row's loss is in.
  }

  Sums<double, 2> own{};
  const int64_t step = int64_t(plan.blocks) * kThreads;
  for (int64_t i = int64_t(block_index()) * kThreads + thread; i < plan.count; i += step) {
    own = own + Sums<double, 2>{plan.terms[i], plan.terms[plan.count + i]};
  }
  SHARED Sums<double, 2> sums[kThreads];
  sums[thread] = own;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    barrier();
    if (thread < half) sums[thread] = sums[thread] + sums[thread + half];
  }
  if (thread != 0) return;
  if (plan.blocks > 1) {
    UNROLL for (int k = 0; k < 2; ++k) plan.partials[k * plan.blocks + block_index()] = sums[0][k];
    return;
  }
  const LossTotal& total = rows.call.total;
  const double denominator = total.mean ? sums[0][1] : 1;
  const S loss = sums[0][0] / denominator;
  *static_cast<S*>(total.row_scale) = 1 / denominator;
  visit_dtype(total.dtype, [&](auto t) LAMBDA_INLINE {
    Pack<decltype(t), 1> pack;
    pack.set(&loss);
    pack.store(static_cast<decltype(t)*>(total.loss), 1, 0, 1);
  });
}

template <class Op, class S>
void launch_total(const RowPlan<Op, S>& rows, Runtime& runtime) {
  const auto* terms = static_cast<const S*>(rows.call.operands[kPerRow].data);
  TotalPlan<Op, S> plan{rows, terms, rows.call.layout.count, 1, nullptr};
  if (plan.count > tuning::kTotalRows) {
    plan.blocks = tuning::kTotalThreads;
    plan.partials = static_cast<S*>(runtime.scratch(2 * plan.blocks * sizeof(S)));
    launch(total_kernel<Op, S>, plan.blocks, tuning::kTotalThreads, runtime.stream(), plan);
    plan.terms = plan.partials, plan.count = plan.blocks, plan.blocks = 1;
  }
  launch(total_kernel<Op, S>, 1, tuning::kTotalThreads, runtime.stream(), plan);
}

// See Teams::staged_bytes.
inline int get_staged_bytes(const RowCall& call) {
  const RowOperand& out = call.operands[kOut];
  if (call.in_float64 || element_size(out.dtype) > 4 || call.width > tuning::kNarrowRow) return 0;
  int64_t expected = call.width;
  for (int d = 0; d < call.layout.dims; expected *= call.layout.size[d++]) {
    if (call.layout.stride[d][kOut] != expected) return 0;
  }
  return out.step == 1 && uintptr_t(out.data) % 16 == 0 ? call.width * element_size(out.dtype) : 0;
}

template <class Op, class S, int N>
void launch_rows(const RowCall& call, Runtime& runtime) {
  constexpr bool kRowPerLane = N == 1;
  constexpr int kPerThread = kRowPacks<Op, S, N> * N;
  const Layout& layout = call.layout;
  // A row that starts off a 16-byte boundary begins part of the way into its first pack.
  bool aligned = uintptr_t(call.operands[kIn].data) % 16 == 0;
  for (int d = 0; d < layout.dims; ++d) aligned &= layout.stride[d][kIn] % N == 0;
  const int64_t width = call.width + (aligned ? 0 : N - 1);

  const int64_t needed = ceil_div(width, kPerThread);
  const int largest = kRowPerLane ? tuning::kLargestTeamRowPerLane : kLargestTeam<Op, N>;
  int team = 1;
  while (team < needed && team < minimum(largest, kWarp)) team *= 2;
  if (!kRowPerLane && needed > kWarp) {
    team = ceil_div(needed, ceil_div(needed, largest) * kWarp) * kWarp;
  }
  if (kWidening<Op, S, N> > 1 && layout.count >= tuning::kFewRows * multiprocessors()) {
    int64_t bytes = width * element_size(call.operands[kIn].dtype);
    if (call.operands[kOther].data != nullptr)
      bytes += width * element_size(call.operands[kOther].dtype);
    if (bytes > tuning::kWideRowBytes) team = largest * kWidening<Op, S, N>;
  }
  const int64_t segments = ceil_div(needed, team);
  if (segments > INT32_MAX) throw std::runtime_error("a row needs more than 2**31 spans");
  int threads = team > kWarp ? team : tuning::kRowThreads;
  if (kRowPerLane) threads = std::max(threads, team * kWarp);
  const unsigned fastest = kRowPerLane ? threads / team : team;
  const Teams teams{team, threads / team, int(std::bit_width(fastest - 1)),
                    kRowPerLane && Op::kWrites && team == 1 ? get_staged_bytes(call) : 0};
  const int64_t groups = ceil_div(layout.count, teams.count);

  int64_t share = Op::kReduces ? minimum<int64_t>(segments, tuning::kMaxSpansPerThread) : 1;
  if (share > 1 && groups < tuning::kFewRows * multiprocessors()) {
    share = minimum(share, ceil_div(segments * groups, tuning::kSplitBlocks * multiprocessors()));
  }
  const int64_t splits = ceil_div(segments, share);
  RowPlan<Op, S> plan{call,
                      RowSettings<S>(call),
                      teams,
                      int(segments),
                      int(ceil_div(segments, splits)),
                      uint32_t(splits),
                      true,
                      true,
                      nullptr,
                      splits};
  const auto launch_row_kernel = [&] {
    launch(row_kernel<Op, S, N>, groups * plan.splits, threads, runtime.stream(), plan);
  };
  if (Op::kReduces && splits > 1) {
    plan.parts = static_cast<decltype(plan.parts)>(
        runtime.scratch(layout.count * splits * sizeof *plan.parts));
    plan.completes = false;
  }
  launch_row_kernel();
  const bool totals = call.total.loss != nullptr;
  if (!plan.completes && !(totals && layout.count <= tuning::kTotalThreads)) {
    plan.reduces = false, plan.completes = true;
    if (!Op::kWrites) plan.splits = 1;
    launch_row_kernel();
  }
  if constexpr (Op::kHasTotal) {
    if (totals) launch_total(plan, runtime);
  }
}

// Label smoothing and token statistics need no tile of masses, which would halve a block's reach
// and an SM's blocks. Calls visitor(Op{}), or the same for its variant without one.
template <class Op, class Visitor>
void visit_masses(const RowCall& call, const Visitor& visitor) {
  if constexpr (requires { typename Op::WithUniformMass; }) {
    if (call.operands[kOther].data == nullptr && call.operands[kWeight].data == nullptr) {
      return visitor(typename Op::WithUniformMass{});
    }
  }
  visitor(Op{});
}

template <RowKernel kKernel>
void run_rows(const RowCall& call, Runtime& runtime) {
  const RowOperand& in = call.operands[kIn];
  const bool outer = in.step > 1 && call.layout.count > 1 && call.layout.stride[0][kIn] < in.step;
  // Such rows would be all edge, with no whole pack.
  const bool narrow =
      call.width <= tuning::kNarrowRow && call.width * element_size(in.dtype) % 16 != 0;
  // The kernels that run along a row expect an input of their own compute type, or a half type.
  const bool row_per_lane = outer || narrow || call.in_float64 != (in.dtype == DType::kFloat64);
  visit_variant<kKernel>(call, [&](auto op) {
    using Op = decltype(op);
    if (call.in_float64) {
      return row_per_lane ? launch_rows<Op, double, 1>(call, runtime)
                          : launch_rows<Op, double, 2>(call, runtime);
    }
    if (row_per_lane) return launch_rows<Op, float, 1>(call, runtime);
    visit_masses<Op>(call, [&](auto variant) {
      element_size(in.dtype) == 2 ? launch_rows<decltype(variant), float, 8>(call, runtime)
                                  : launch_rows<decltype(variant), float, 4>(call, runtime);
    });
  });
}

}  // namespace ac
