// Moves a row's elements between tensors, of any dtype and stride, and vectors of the compute type.
#pragma once

#include "core/calls.h"
#include "cpu/lanes.h"
#include "cpu/strided.h"

namespace ac {

// Enough registers to hide an exponential's latency.
template <class S>
using RowLanes = Vec<S, (reg::kBytes == 64 ? 2 : 4)>;

// Whether vectors of S load and store T directly.
template <class S, class T>
constexpr bool kDirect = std::is_same_v<S, T> || (sizeof(S) == 4 && sizeof(T) < 4);

template <class Visitor>
INLINE void visit_operand(const RowOperand& operand, Visitor&& visitor) {
  if (operand.dtype == DType::kBool) return visitor(static_cast<uint8_t*>(operand.data));
  visit_dtype(operand.dtype,
              [&](auto t) LAMBDA_INLINE { visitor(static_cast<decltype(t)*>(operand.data)); });
}

// Copies up to kLimit bytes in two overlapping moves, which is quicker than a call of memcpy.
template <int kLimit>
INLINE void copy_short(void* to, const void* from, int bytes) {
  if constexpr (kLimit > 1) {
    constexpr int kHalf = kLimit / 2;
    if (bytes < kHalf) return copy_short<kHalf>(to, from, bytes);
    std::memcpy(to, from, kHalf);
    std::memcpy(static_cast<char*>(to) + bytes - kHalf,
                static_cast<const char*>(from) + bytes - kHalf, kHalf);
  }
}

// Up to a vector of elements that lie `stride` apart. The other lanes are zero.
template <class S, class T>
__attribute__((noinline)) RowLanes<S> gather_part(const T* from, int64_t stride, int count) {
  using V = RowLanes<S>;
  if constexpr (kDirect<S, T>) {
    if (stride == 0) return V(widen(*from));
#if defined(__AVX512F__)
    if constexpr (sizeof(T) > 1) {
      if (stride == 1) {
        __m512i parts[sizeof(T) * V::kLanes / 64];
        UNROLL for (int i = 0; i < int(sizeof parts / 64); ++i) {
          const int bytes = std::clamp<int>(count * sizeof(T) - 64 * i, 0, 64);
          parts[i] = _mm512_maskz_loadu_epi8(_bzhi_u64(-1, bytes), from + i * 64 / sizeof(T));
        }
        return V::load(reinterpret_cast<const T*>(parts));
      }
    }
#endif
    T lanes[V::kLanes] = {};
    copy_strided<WordOf<T>>(lanes, 1, from, stride, count);
    return V::load(lanes);
  } else {
    S lanes[V::kLanes] = {};
    for (int i = 0; i < count; ++i) lanes[i] = widen(from[i * stride]);
    return V::load(lanes);
  }
}

template <class S, class T>
__attribute__((noinline)) void scatter_part(T* to, int64_t stride, int count, RowLanes<S> values) {
  using V = RowLanes<S>;
  if constexpr (kDirect<S, T>) {
    alignas(64) T lanes[V::kLanes];
    values.store(lanes);
#if defined(__AVX512F__)
    if (stride == 1) {
      UNROLL for (int i = 0; i < int(sizeof lanes / 64); ++i) {
        const int bytes = std::clamp<int>(count * sizeof(T) - 64 * i, 0, 64),
                  at = i * 64 / sizeof(T);
        _mm512_mask_storeu_epi8(to + at, _bzhi_u64(-1, bytes), reg::load<__m512i>(lanes + at));
      }
      return;
    }
#endif
    if (stride == 1) return copy_short<sizeof lanes>(to, lanes, count * sizeof(T));
    copy_strided<WordOf<T>>(to, stride, lanes, 1, count);
  } else {
    S lanes[V::kLanes];
    values.store(lanes);
    Compute<T> others[RowLanes<float>::kLanes] = {};
    std::copy_n(lanes, count, others);
    for (int i = 0; i < count; i += RowLanes<Compute<T>>::kLanes) {
      using W = RowLanes<Compute<T>>;
      scatter_part<Compute<T>>(to + i * stride, stride, std::min(count - i, W::kLanes),
                               W::load(others + i));
    }
  }
}

template <class S, class T>
INLINE RowLanes<S> gather(const T* from, int64_t stride, int count) {
  if constexpr (kDirect<S, T>) {
    if (!RARELY(stride != 1 || count < RowLanes<S>::kLanes)) return RowLanes<S>::load(from);
  }
  return gather_part<S>(from, stride, count);
}

template <class S, class T>
INLINE void scatter(T* to, int64_t stride, int count, RowLanes<S> values) {
  if constexpr (kDirect<S, T>) {
    if (!RARELY(stride != 1 || count < RowLanes<S>::kLanes)) return values.store(to);
  }
  scatter_part<S>(to, stride, count, values);
}

// Calls body(first, length) on vectors that cover `count` elements. Where it can, the last overlaps
// the one before, so that it is whole too.
template <class S, class Body>
INLINE void for_each_vector_range(int count, const Body& body) {
  constexpr int kLanes = RowLanes<S>::kLanes;
  if (count < kLanes) return body(0, count);
  for (int first = 0; first < count - kLanes; first += kLanes) body(first, kLanes);
  body(count - kLanes, kLanes);
}

// If `count` is less than a vector, zeros make it up to one.
template <class S, class T>
INLINE void widen_run(S* to, const T* from, int64_t stride, int count) {
  for_each_vector_range<S>(count, [&](int at, int length) LAMBDA_INLINE {
    gather<S>(from + at * stride, stride, length).store(to + at);
  });
}

template <class S, class T>
INLINE void narrow_run(T* to, const S* from, int count) {
  for_each_vector_range<S>(count, [&](int at, int length) LAMBDA_INLINE {
    scatter<S>(to + at, 1, length, RowLanes<S>::load(from + at));
  });
}

// Prefetches one vector per iteration of a compute-bound loop.
template <int kBytes>
struct Prefetch {
  // By default it prefetches a line that is already cached, which is faster than a branch.
  alignas(64) static inline const char kNothing[kBytes] = {};
  uintptr_t start = uintptr_t(kNothing);
  int64_t step = 0;

  INLINE void operator()(int i) const { reg::prefetch<kBytes>(start + i * step); }
};

}  // namespace ac
