// The Span with a row in each lane: for classes in an outer dimension, and for the narrowest rows.
#pragma once

#include "cpu/span.h"
#include "cpu/transpose.h"

namespace ac {

template <class S>
struct RowPerLane : SpanBase<RowLanes<S>, RowLanes<S>::kLanes> {
  using Base = SpanBase<RowLanes<S>, RowLanes<S>::kLanes>;
  using Base::Base, Base::call, Base::rows, Base::pitch, Base::columns, Base::vectors, Base::own;
  static constexpr int kRows = Base::kRows;
  using typename Base::Tile, typename Base::V;

  INLINE void set_columns(int64_t first, int count) {
    this->begin = first, vectors = columns = count;
    UNROLL for (const int slot : {kOut, kIn, kOther}) {
      const int64_t step = call.operands[slot].step;
      // An unaligned vector shares its first cache line with the previous group's, and ends in one
      // more, so across groups the prefetch starts a line late.
      const int64_t skipped = pitch(slot) == 1 ? 63 / element_size(call.operands[slot].dtype) : 0;
      const int64_t distance = (slot == kOut ? 0 : kRows * pitch(slot)) + skipped;
      const int64_t stride = pitch(slot) == 1 ? step : step == 1 ? kRows : 0;
      this->prefetches[slot] = this->make_prefetch(slot, distance, stride);
    }
  }

  static INLINE V same_for_row(V value) { return value; }
  INLINE V column(int i) const { return V(i); }
  INLINE bool may_hold(int, V) const { return true; }
  INLINE void clip(Tile&, S) const {}

  __attribute__((noinline)) void load(Tile& tile, int slot, S) const {
    const int64_t step = call.operands[slot].step, row_pitch = pitch(slot);
    const int height = rows, width = columns;
    visit_operand(call.operands[slot], [&]<class T>(T* data) LAMBDA_INLINE {
      const T* from = this->start(data, slot);
      if (step != 1 || row_pitch <= 1) {
        // Lanes with no row may as well load what lies before the next column.
        const int lanes = row_pitch == 1 && step >= kRows - height ? kRows : height;
        for (int i = 0; i < width; ++i) {
          tile[i] = gather<S>(from + i * step, row_pitch, i + 1 < width ? lanes : height);
        }
        return;
      }
      if constexpr (std::is_same_v<T, S>) {
        if (height == kRows && width >= kPiece)
          return load_transposed(tile, from, row_pitch, width);
      }
      for (int first = 0; first < width; first += kStaged) {
        const int count = std::min(width - first, kStaged);
        alignas(64) S staged[kRows * (kStaged + 1)];
        if (row_pitch == width && count == width) {  // The rows lie end to end.
          widen_run(staged, from, 1, height * count);
        } else {
          for (int r = 0; r < height; ++r)
            widen_run(staged + r * count, from + r * row_pitch + first, 1, count);
        }
        if (height < kRows) std::fill(staged + height * count, staged + kRows * count, S(0));
        load_transposed(tile + first, staged, count, count);
      }
    });
  }

  template <class Value>
  INLINE void store(Tile& tile, const Value& value) const {
    const auto in = this->prefetches[kIn];
    this->each([&](int i) LAMBDA_INLINE { in(i), tile[i] = value(i); });
    store(tile);
  }

  template <class Read>
  INLINE V per_row(const Read& read) const {
    S lanes[kRows] = {};
    for (int lane = 0; lane < rows; ++lane) lanes[lane] = read(typename Base::Row{*this, lane});
    return V::load(lanes);
  }

  INLINE V get(int slot, int plane) const { return gather<S>(own(slot, plane), pitch(slot), rows); }
  INLINE void put(int slot, int plane, V value) const {
    scatter<S>(own(slot, plane), pitch(slot), rows, value);
  }

 private:
  static constexpr int kPiece = reg::kPiece<S>;
  // Rows that cannot be transposed where they lie pass through a buffer, so many columns at a time.
  static constexpr int kStaged = 128;

  __attribute__((noinline)) void store(const Tile& tile) const {
    const RowOperand& out = call.operands[kOut];
    const int64_t step = out.step, row_pitch = pitch(kOut);
    const int height = rows, width = columns;
    visit_dtype(out.dtype, [&]<class T>(T) LAMBDA_INLINE {
      T* to = this->start(static_cast<T*>(out.data), kOut);
      if (step != 1 || row_pitch <= 1) {
        for (int i = 0; i < width; ++i) scatter<S>(to + i * step, row_pitch, height, tile[i]);
        return;
      }
      if constexpr (std::is_same_v<T, S>) {
        if (height == kRows && width >= kPiece) return store_transposed(to, row_pitch, tile, width);
      }
      for (int first = 0; first < width; first += kStaged) {
        const int count = std::min(width - first, kStaged);
        alignas(64) S staged[kRows * (kStaged + 1)];
        if (count >= kPiece) {
          store_transposed(staged, count, tile + first, count);
        } else {
          for (int i = 0; i < count; ++i)
            copy_strided<WordOf<S>>(staged + i, count, tile + first + i, 1, kRows);
        }
        if (row_pitch == width && count == width) return narrow_run(to, staged, height * count);
        for (int r = 0; r < height; ++r)
          narrow_run(to + r * row_pitch + first, staged + r * count, count);
      }
    });
  }

  // Calls body(register, first column) on each piece. The last overlaps the one before.
  template <class Body>
  static INLINE void each_piece(int width, const Body& body) {
    for (int r = 0; r < kRows / V::kStep; ++r) {
      for (int first = 0; first < width - kPiece; first += kPiece) body(r, first);
      body(r, std::max(width - kPiece, 0));
    }
  }

  // If `width` is less than a piece, it reads and writes a whole one.
  __attribute__((noinline)) static void load_transposed(V* to, const S* from, int64_t row_pitch,
                                                        int width) {
    each_piece(width, [&](int r, int first) LAMBDA_INLINE {
      reg::Of<S> square[kPiece];
      reg::load_columns<S>(square, from + r * V::kStep * row_pitch + first, row_pitch);
      UNROLL for (int i = 0; i < kPiece; ++i) to[first + i].r[r] = square[i];
    });
  }

  __attribute__((noinline)) static void store_transposed(S* to, int64_t row_pitch, const V* from,
                                                         int width) {
    each_piece(width, [&](int r, int first) LAMBDA_INLINE {
      reg::Of<S> square[kPiece];
      UNROLL for (int i = 0; i < kPiece; ++i) square[i] = from[first + i].r[r];
      reg::store_columns<S>(to + r * V::kStep * row_pitch + first, row_pitch, square);
    });
  }
};

}  // namespace ac
