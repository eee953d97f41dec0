// Between rows in memory and registers that hold one column each.
//
// Shuffles within 16 bytes are the cheap ones, so a register is put together from 16-byte pieces of
// several rows, and only the squares inside those pieces are transposed.
#pragma once

#include "cpu/registers.h"

namespace ac::reg {

// The columns in a piece.
template <class S>
constexpr int kPiece = 16 / sizeof(S);

template <int kFirst, class R, int... kLane>
INLINE auto select_lanes(R a, R b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (kFirst + kLane)...);
}

// N lanes, from pieces that lie `row_pitch`.
template <int N, class S>
INLINE auto load_pieces(const S* from, int64_t row_pitch) {
  if constexpr (N == kPiece<S>) {
    return load<typename VectorOf<S, N>::type>(from);
  } else {
    const S* second = from + N / 2 / kPiece<S> * row_pitch;
    return select_lanes<0>(load_pieces<N / 2>(from, row_pitch),
                           load_pieces<N / 2>(second, row_pitch), Count<N>());
  }
}

template <int N, class S, class R>
INLINE void store_pieces(S* to, int64_t row_pitch, R r) {
  if constexpr (N == kPiece<S>) {
    store(to, r);
  } else {
    S* second = to + N / 2 / kPiece<S> * row_pitch;
    store_pieces<N / 2>(to, row_pitch, select_lanes<0>(r, r, Count<N / 2>()));
    store_pieces<N / 2>(second, row_pitch, select_lanes<N / 2>(r, r, Count<N / 2>()));
  }
}

// In each piece, lanes from the lower (0) or upper (1) halves of a and b, alternately.
template <int kHalf, int P, class R, int... kLane>
INLINE R interleave(R a, R b, std::integer_sequence<int, kLane...>) {
  constexpr int n = sizeof...(kLane);
  return __builtin_shufflevector(
      a, b, (kLane / P * P + kHalf * P / 2 + kLane % P / 2 + kLane % 2 * n)...);
}

template <class S>
INLINE void transpose_pieces(Of<S> (&square)[kPiece<S>]) {
  constexpr int P = kPiece<S>;
  UNROLL for (int round = 1; round < P; round *= 2) {
    Of<S> next[P];
    UNROLL for (int i = 0; i < P / 2; ++i) {
      next[2 * i] = interleave<0, P>(square[i], square[i + P / 2], Count<kLanes<S>>());
      next[2 * i + 1] = interleave<1, P>(square[i], square[i + P / 2], Count<kLanes<S>>());
    }
    UNROLL for (int i = 0; i < P; ++i) square[i] = next[i];
  }
}

// A piece's worth of columns, from as many rows as a register has lanes.
template <class S>
INLINE void load_columns(Of<S> (&columns)[kPiece<S>], const S* from, int64_t pitch) {
  UNROLL for (int i = 0; i < kPiece<S>; ++i) {
    columns[i] = load_pieces<kLanes<S>>(from + i * pitch, kPiece<S> * pitch);
  }
  transpose_pieces<S>(columns);
}

template <class S>
INLINE void store_columns(S* to, int64_t pitch, Of<S> (&columns)[kPiece<S>]) {
  transpose_pieces<S>(columns);
  UNROLL for (int i = 0; i < kPiece<S>; ++i) {
    store_pieces<kLanes<S>>(to + i * pitch, kPiece<S> * pitch, columns[i]);
  }
}

}  // namespace ac::reg
