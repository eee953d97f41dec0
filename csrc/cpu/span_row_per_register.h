// The Span with a row in each register: for rows so short that one alone would spend its time
// waiting on its own reductions.
//
// Nothing is loaded or stored in part. A row's last register overlaps the one before it, with the
// repeated lanes clipped, and a span with too few rows repeats its last.
#pragma once

#include <array>

#include "cpu/span.h"

namespace ac {

template <class S>
struct RowPerRegister : SpanBase<Vec<S, 4>, 4> {
  using Base = SpanBase<Vec<S, 4>, 4>;
  using Base::Base, Base::call, Base::rows, Base::pitch, Base::columns, Base::vectors, Base::own;
  static constexpr int kRows = Base::kRows;
  using typename Base::Tile, typename Base::V;
  static constexpr int kStep = V::kStep;

  // For a width between one register and one tile.
  static bool supports(const RowCall& call) {
    bool plain = true;
    for (const int slot : {kOut, kIn, kOther, kWeight}) {
      const RowOperand& operand = call.operands[slot];
      if (operand.data == nullptr) continue;
      visit_operand(operand, [&]<class T>(T*) { plain &= kDirect<S, T> && operand.step == 1; });
    }
    return plain;
  }

  INLINE void set_columns(int64_t, int count) {
    columns = count, vectors = ceil_div(count, kStep);
    UNROLL for (const int slot : {kOut, kIn, kOther}) {
      const int64_t distance =
          std::max<int64_t>(kRows * pitch(slot), reg::kPrefetchBytes / sizeof(S));
      this->prefetches[slot] = this->make_prefetch(slot, distance, V::kLanes);
    }
  }

  static INLINE V same_for_row(V value) { return value; }
  INLINE V column(int i) const { return V::iota().uniform() + V(first_column(i)); }
  INLINE bool may_hold(int, V) const { return true; }

  INLINE void clip(Tile& tile, S fill) const {
    const int last = vectors - 1;
    tile[last] = where(column(last) < V(last * kStep), V(fill), tile[last]);
  }

  __attribute__((noinline)) void load(Tile& tile, int slot, S fill) const {
    visit_operand(call.operands[slot], [&]<class T>(T* data) LAMBDA_INLINE {
      if constexpr (kDirect<S, T>) {
        const std::array from = starts(data, slot);
        for_each_vector([&](int i, int at) LAMBDA_INLINE {
          UNROLL for (int r = 0; r < kRows; ++r) tile[i].r[r] = Vec<S, 1>::load(from[r] + at).r[0];
        });
      }
    });
    clip(tile, fill);
  }

  template <class Value>
  INLINE void store(Tile&, const Value& value) const {
    const auto in = this->prefetches[kIn];
    const RowOperand& out = call.operands[kOut];
    visit_dtype(out.dtype, [&]<class T>(T) LAMBDA_INLINE {
      if constexpr (kDirect<S, T>) {
        const std::array to = starts(static_cast<T*>(out.data), kOut);
        for_each_vector([&](int i, int at) LAMBDA_INLINE {
          in(i);
          alignas(64) T lanes[V::kLanes];
          value(i).store(lanes);
          using Part = reg::Of<S, WordOf<T>>;
          UNROLL for (int r = 0; r < kRows; ++r)
              reg::store(to[r] + at, reg::load<Part>(lanes + r * kStep));
        });
      }
    });
  }

  template <class Read>
  INLINE V per_row(const Read& read) const {
    V values;
    UNROLL for (int r = 0; r < kRows; ++r) values.r[r] =
        reg::broadcast(S(read(typename Base::Row{*this, clamp_row(r)})));
    return values;
  }

  INLINE V get(int slot, int plane) const {
    return per_row([&](const auto& row)
                       LAMBDA_INLINE { return own(slot, plane)[row.index * pitch(slot)]; });
  }

  INLINE void put(int slot, int plane, V value) const {
    UNROLL for (int r = 0; r < kRows; ++r) own(slot, plane)[clamp_row(r) * pitch(slot)] =
        value.r[r][0];
  }

 private:
  INLINE int clamp_row(int r) const { return std::min(r, rows - 1); }
  INLINE int first_column(int i) const { return std::min(i * kStep, columns - kStep); }

  template <class T>
  INLINE std::array<T*, kRows> starts(T* data, int slot) const {
    std::array<T*, kRows> addresses;
    UNROLL for (int r = 0; r < kRows; ++r) addresses[r] =
        this->start(data, slot) + clamp_row(r) * pitch(slot);
    return addresses;
  }

  // Calls body(vector, its first column). The last goes first, so that the one before overwrites
  // its repeated lanes.
  template <class Body>
  INLINE void for_each_vector(const Body& body) const {
    const int last = vectors - 1;
    for (int next = 0, i = last, at = columns - kStep; next <= last; i = next++, at = i * kStep)
      body(i, at);
  }
};

}  // namespace ac
