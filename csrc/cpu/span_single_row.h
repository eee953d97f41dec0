// The Span whose lanes all run along one row.
#pragma once

#include <array>

#include "cpu/span.h"

namespace ac {

// It borrows contiguous operands whose dtype is Stored. Unless that is S, it supports no others.
template <class S, class Stored = S>
struct SingleRow : SpanBase<RowLanes<S>, 1> {
  using Base = SpanBase<RowLanes<S>, 1>;
  using Base::Base, Base::call, Base::row, Base::columns, Base::vectors, Base::own;
  using typename Base::Tile, typename Base::V;
  using VectorPrefetch = Prefetch<V::kLanes * sizeof(Stored)>;

  // Prefetches are divided among the compute loops, since no single loop hides their latency.
  INLINE void set_columns(int64_t first, int count) {
    this->begin = first, columns = count, vectors = ceil_div(count, V::kLanes);
    whole_ = count / V::kLanes;
    const auto prefetch_slot = [&](int slot, int64_t distance) LAMBDA_INLINE {
      const bool should_prefetch =
          call.operands[slot].step == 1 && !(slot == kOut && this->streams);
      return should_prefetch
                 ? this->template make_prefetch<VectorPrefetch>(slot, distance, V::kLanes)
                 : VectorPrefetch{};
    };
    const VectorPrefetch in = prefetch_slot(kIn, count);
    const bool has_other = call.operands[kOther].data != nullptr;
    while_storing_ = {in, prefetch_slot(has_other ? kOther : kOut, count)};
    if (count < call.width || call.operands[kOut].data == nullptr) {
      while_summing_ = {in, prefetch_slot(kOther, count)};
    } else {
      while_summing_ = {prefetch_slot(kOut, 0), has_other ? VectorPrefetch{} : in};
    }
  }

  static INLINE V same_for_row(V value) { return value.uniform(); }
  static INLINE bool none(const Mask<V>& mask) { return reg::to_bits<S>(mask.r[0]) == 0; }
  INLINE V column(int i) const { return V::iota() + V(i * V::kLanes); }
  INLINE bool may_hold(int i, V column) const {
    return RARELY(unsigned(int(column.r[0][0])) / V::kLanes == unsigned(i));
  }

  INLINE void clip(Tile& tile, S fill) const {
    tile[vectors - 1] = where(column(vectors - 1) < V(columns), tile[vectors - 1], V(fill));
  }

  __attribute__((noinline)) void load(Tile& tile, int slot, S fill) const {
    tile[vectors - 1] = V(fill);
    visit_operand(call.operands[slot], [&](auto* data) LAMBDA_INLINE {
      const int64_t step = call.operands[slot].step;
      S* to = reinterpret_cast<S*>(tile);
      step == 1 ? widen_run(to, this->start(data, slot), 1, columns)
                : widen_run(to, this->start(data, slot), step, columns);
    });
    if (columns < V::kLanes) clip(tile, fill);
  }

  friend INLINE void borrow(SingleRow& span, Tile& tile, int slot, double fill,
                            bool only_read = true) {
    const RowOperand& operand = span.call.operands[slot];
    Source& source = span.sources_[slot - kIn];
    if constexpr (std::is_same_v<Stored, S>) {
      if (!only_read || operand.dtype != kDType<S> || operand.step != 1) {
        source.own = source.of_partial = uintptr_t(tile);
        return span.load(tile, slot, fill);
      }
    }
    const Stored* first = span.start(static_cast<const Stored*>(operand.data), slot);
    source.own = uintptr_t(first);
    const int left = span.columns % V::kLanes;
    if (left == 0) return;
    Stored* partial = source.copy + V::kLanes - left;
    source.of_partial = uintptr_t(partial) - span.whole_ * V::kLanes * sizeof(Stored);
    V(fill).store(source.copy + V::kLanes);
    if (RARELY(span.whole_ == 0)) {
      std::copy_n(first, left, partial);
    } else {
      using Raw = Vec<float, sizeof(Stored) * V::kLanes / reg::kBytes>;
      Raw::load(reinterpret_cast<const float*>(first + span.columns - V::kLanes))
          .store(reinterpret_cast<float*>(source.copy));
    }
  }

  // Valid within the loops below, which move `origin` for a partial vector.
  struct Contents {
    const uintptr_t& origin;
    INLINE V operator[](int i) const {
      return V::load(reinterpret_cast<const Stored*>(origin) + int64_t(i) * V::kLanes);
    }
  };

  friend INLINE Contents contents(SingleRow& span, const Tile&, int slot) {
    return {span.sources_[slot - kIn].origin};
  }

  template <class Body>
  INLINE void each(const Body& body) {
    Base::each(bind_sources(body));
  }

  template <class Term>
  INLINE V max(const Term& term) {
    return Base::max(bind_sources(term));
  }

  template <class Term>
  INLINE auto sum(const Term& term) {
    const VectorPrefetch first = while_summing_[0], second = while_summing_[1];
    const auto vector = bind_sources(term);
    decltype(term(0)) sums;
    constexpr int kTerms = sizeof sums / sizeof(V);
    // A vector's registers share an accumulator, which leaves the rest for the formula. GCC would
    // keep a `Sums` of three or more in memory, and copy it at every step.
    const auto shared = tree_sum(vectors, [&](int i) LAMBDA_INLINE {
      first(i), second(i);
      const auto terms = vector(i);
      Vec<S, kTerms> folded;
      UNROLL for (int k = 0; k < kTerms; ++k) folded.r[k] = terms[k].fold_registers(kAdd).r[0];
      return folded;
    });
    const auto totals = shared.fold_each(kAdd);
    UNROLL for (int k = 0; k < kTerms; ++k) {
      UNROLL for (auto& lanes : sums[k].r) lanes = totals.r[k];
    }
    return sums;
  }

  template <class Value>
  INLINE void store(Tile&, const Value& value) {
    const RowOperand out = call.operands[kOut];
    const VectorPrefetch first = while_storing_[0], second = while_storing_[1];
    const bool streams = this->streams;
    const auto store_as = [&]<class T>(T) LAMBDA_INLINE {
      T* to = this->start(static_cast<T*>(out.data), kOut);
      const int direct = out.step == 1 ? whole_ : 0;
      each([&](int i) LAMBDA_INLINE {
        first(i), second(i);
        const V lanes = value(i);
        if constexpr (kDirect<S, T>) {
          if (!RARELY(i >= direct)) return lanes.store(to + int64_t(i) * V::kLanes, streams);
        }
        const int left = std::min(columns - i * V::kLanes, V::kLanes);
        scatter_part<S>(to + i * V::kLanes * out.step, out.step, left, lanes);
      });
    };
    if constexpr (std::is_same_v<Stored, S>) {
      visit_dtype(out.dtype, store_as);
    } else {
      store_as(Stored{});
    }
  }

  template <class Read>
  INLINE V per_row(const Read& read) const {
    return V(read(row));
  }

  INLINE V get(int slot, int plane) const { return V(*own(slot, plane)); }
  INLINE void put(int slot, int plane, V value) const { *own(slot, plane) = value.r[0][0]; }

 private:
  // Where vector 0 of an operand lies. A partial vector is read from a copy of the row's end that
  // is followed by fill, and `of_partial` is the origin that maps vector `whole_` to that copy.
  struct Source {
    uintptr_t origin = 0, own = 0, of_partial = 0;
    alignas(64) Stored copy[2 * V::kLanes];
  };

  // `body`, for one loop over the vectors in order.
  template <class Body>
  INLINE auto bind_sources(const Body& body) {
    UNROLL for (Source& source : sources_) source.origin = source.own;
    return [this, &body, whole = whole_](int i) LAMBDA_INLINE {
      if (RARELY(i == whole)) {
        UNROLL for (Source& source : sources_) source.origin = source.of_partial;
      }
      return body(i);
    };
  }

  int whole_ = 0;  // Vectors.
  std::array<VectorPrefetch, 2> while_summing_, while_storing_;
  Source sources_[2];  // Of kIn and kOther.
};

}  // namespace ac
