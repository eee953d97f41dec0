// What the Spans of math/rows.h share on a CPU. They hold their tiles in cache, in the compute
// type.
#pragma once

#include "cpu/row_memory.h"
#include "math/rows.h"

namespace ac {

// The sum of term(i) for i below count, in a tree whose leaves are short loops.
template <class Term>
INLINE auto tree_sum(int64_t count, const Term& term) {
  constexpr int kLeaf = 16;
  decltype(term(0)) pending[48];
  int depth = 0;
  for (int64_t begin = 0, leaves = 1;; begin += kLeaf, ++leaves) {
    decltype(term(0)) sum{};
    const int64_t end = std::min(begin + kLeaf, count);
#pragma GCC unroll 1
    for (int64_t i = begin; i < end; ++i) sum = sum + term(i);
    const int joins = end == count ? depth : __builtin_ctzll(leaves);
    for (int i = 0; i < joins; ++i) sum = pending[--depth] + sum;
    if (end == count) return sum;
    pending[depth++] = sum;
  }
}

// A row that fits one tile is read once, which repays leaving L1. A longer one goes in segments
// that stay there (benchmarks/run.py, softmax by width).
constexpr int kTileBytes = 64 << 10, kSegmentBytes = 8 << 10;

template <class Lanes, int kRowCount>
struct SpanBase {
  using V = Lanes;
  using S = Scalar<V>;
  static constexpr int kRows = kRowCount, kColumnsPerVector = V::kLanes / kRows;
  static constexpr int kVectors = kTileBytes / sizeof(V),
                       kSegmentVectors = kSegmentBytes / sizeof(V);
  using Tile = V[kVectors];

  const RowCall& call;
  const RowSettings<S> settings;
  Offsets row;        // The span's first row.
  int64_t begin = 0;  // Its first column.
  int rows = 0, columns = 0, vectors = 0;
  bool streams = false;  // Whether whole vectors of the result may bypass the cache.
  Prefetch<sizeof(V)> prefetches[kOther + 1];  // By slot.

  // One of the span's rows, as `per_row` shows it.
  struct Row {
    const SpanBase& span;
    int index;
    INLINE int64_t offset(int slot) const {
      return span.row.offset(slot) + index * span.pitch(slot);
    }
  };

  explicit SpanBase(const RowCall& call) : call(call), settings(call), row(call.layout, 0) {}

  INLINE int64_t pitch(int slot) const { return call.layout.stride[0][slot]; }

  template <class Body>
  INLINE void each(const Body& body) const {
    for (int i = 0, n = vectors; i < n; ++i) body(i);
  }

  template <class Term>
  INLINE V max_over(int64_t count, const Term& term) const {
    V maximum = term(0);
    for (int64_t i = 1; i < count; ++i) maximum = at_least(term(i), maximum);
    return maximum;
  }

  template <class Term>
  INLINE auto sum_over(int64_t count, const Term& term) const {
    return tree_sum(count, term);
  }

  template <class Term>
  INLINE V max(const Term& term) const {
    return fold_rows(max_over(vectors, term), kLarger);
  }

  template <class Term>
  INLINE auto sum(const Term& term) const {
    const Prefetch<sizeof(V)> out = prefetches[kOut], in = prefetches[kIn],
                              other = prefetches[kOther];
    auto sums = tree_sum(vectors, [&](int i) LAMBDA_INLINE {
      out(i), in(i), other(i);
      return term(i);
    });
    if constexpr (kColumnsPerVector > 1) {
      UNROLL for (V& sum : sums.term) sum = fold_rows(sum, kAdd);
    }
    return sums;
  }

  // Combines the lanes that belong to each row.
  template <class Combine>
  static INLINE V fold_rows(V lanes, Combine combine) {
    if constexpr (kColumnsPerVector == 1) return lanes;
    return kRows == 1 ? lanes.fold(combine) : lanes.fold_each(combine);
  }

  template <class T>
  INLINE T* start(T* data, int slot) const {
    return data + row.offset(slot) + begin * call.operands[slot].step;
  }

  // One of the first row's own numbers.
  INLINE S* own(int slot, int plane) const {
    const RowOperand& operand = call.operands[slot];
    return static_cast<S*>(operand.data) + row.offset(slot) + plane * operand.step;
  }

  // Prefetches vector i from `distance + i * step` elements past the span's start.
  template <class Result = Prefetch<sizeof(V)>>
  INLINE Result make_prefetch(int slot, int64_t distance, int64_t step) const {
    const RowOperand& operand = call.operands[slot];
    if (operand.data == nullptr) return {};
    const int64_t size = element_size(operand.dtype),
                  first = row.offset(slot) + begin * operand.step;
    return {uintptr_t(operand.data) + (first + distance) * size, step * size};
  }
};

}  // namespace ac
