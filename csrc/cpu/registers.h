// One SIMD register, as a GCC and Clang vector type. Arithmetic, comparisons and shuffles are the
// compiler's; this file names the few instructions that it would not choose by itself.
#pragma once

#include <cstring>
#include <utility>

#include "core/storage.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE HOST_INLINE
#define UNROLL _Pragma("GCC unroll 16")
#define RARELY(condition) __builtin_expect(bool(condition), false)

namespace ac::reg {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

template <int N>
using Count = std::make_integer_sequence<int, N>;

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class S>
constexpr int kLanes = kBytes / sizeof(S);
// A register of S, or as many T.
template <class S, class T = S>
using Of = typename VectorOf<T, kLanes<S>>::type;
template <class S>
using Word = std::conditional_t<sizeof(S) == 4, uint32_t, uint64_t>;
template <class S>
using Words = Of<S, Word<S>>;
using Floats = Of<float>;
using Doubles = Of<double>;

template <class R>
INLINE R load(const void* from) {
  R r;
  std::memcpy(&r, from, sizeof r);
  return r;
}

template <class R>
INLINE void store(void* to, R r) {
  std::memcpy(to, &r, sizeof r);
}

// A store that bypasses the cache, and so does not read the line first. `to` must be aligned, and
// the thread must call `end_streaming` before another reads it.
INLINE void stream(void* to, Floats r) {
#if defined(__AVX512F__)
  _mm512_stream_ps(static_cast<float*>(to), r);
#elif defined(__AVX2__)
  _mm256_stream_ps(static_cast<float*>(to), r);
#elif defined(__SSE2__)
  _mm_stream_ps(static_cast<float*>(to), r);
#else
  store(to, r);
#endif
}

INLINE void end_streaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

template <class S>
INLINE Of<S> broadcast(S value) {
  return value - Of<S>{};
}

template <class S, class T = S>
INLINE Of<S, T> iota() {
  Of<S, T> lanes{};
  UNROLL for (int i = 0; i < kLanes<S>; ++i) lanes[i] = i;
  return lanes;
}

// Prefetches kLength bytes from `address`, which need not be valid.
template <int kLength>
INLINE void prefetch(uintptr_t address) {
  UNROLL for (int i = 0; i < kLength; i += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(address + i));
}

// The prefetch distance of a sequential stream (benchmarks/run.py, sizes outside the cache).
constexpr int kPrefetchBytes = 4096;

enum Comparison { kEqual = 0, kUnequal = 4, kLess = 17, kAtMost = 18 };  // As x86 numbers them.

#if defined(__AVX512F__)

template <class S>
using Mask = std::conditional_t<sizeof(S) == 4, __mmask16, __mmask8>;
template <Comparison kHow>
INLINE __mmask16 compare(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, kHow);
}
template <Comparison kHow>
INLINE __mmask8 compare(Doubles a, Doubles b) {
  return _mm512_cmp_pd_mask(a, b, kHow);
}
INLINE Floats where(__mmask16 m, Floats a, Floats b) { return _mm512_mask_mov_ps(b, m, a); }
INLINE Doubles where(__mmask8 m, Doubles a, Doubles b) { return _mm512_mask_mov_pd(b, m, a); }
template <class S>
INLINE uint32_t to_bits(Mask<S> m) {
  return m;
}
template <class S>
INLINE Mask<S> from_bits(uint64_t bits, int first) {
  return bits >> first;
}

INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Doubles mul_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
INLINE Floats at_least(Floats x, Floats low) { return _mm512_max_ps(low, x); }
INLINE Floats at_most(Floats x, Floats high) { return _mm512_min_ps(high, x); }
INLINE Floats reciprocal(Floats x) {
  const Floats estimate = _mm512_rcp14_ps(x);
  return mul_add(mul_add(-x, estimate, broadcast(1.0f)), estimate, estimate);
}
INLINE Floats quotient(Floats a, Floats b) { return a * reciprocal(b); }
// Both take infinities as an exponential needs, so it has no clamp.
INLINE Floats fractional_part(Floats x) { return _mm512_reduce_ps(x, _MM_FROUND_NO_EXC); }
INLINE Floats scale_by(Floats x, Floats exponent) { return _mm512_scalef_ps(x, exponent); }

#else

template <class S>
using Mask = decltype(Of<S>{} < Of<S>{});
template <Comparison kHow, class R>
INLINE auto compare(R a, R b) {
  return kHow == kEqual ? a == b : kHow == kUnequal ? a != b : kHow == kLess ? a < b : a <= b;
}
template <class M, class R>
INLINE R where(M m, R a, R b) {
  return m ? a : b;
}

template <class S>
INLINE uint32_t to_bits(Mask<S> m) {
#if defined(__AVX2__)
  return sizeof(S) == 4 ? _mm256_movemask_ps(__m256(m)) : _mm256_movemask_pd(__m256d(m));
#else
  const Words<S> weighted = Words<S>(m) & (1 << iota<S, Word<S>>());
  uint32_t bits = 0;
  UNROLL for (int i = 0; i < kLanes<S>; ++i) bits |= weighted[i];
  return bits;
#endif
}

// From bit `first` on. Shifting the weights lets a vector's registers share one broadcast.
template <class S>
INLINE Mask<S> from_bits(uint32_t bits, int first) {
  const Words<S> weights = 1 << (iota<S, Word<S>>() + first);
  return (weights & Word<S>(bits)) == weights;
}

#if defined(__AVX2__)
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Doubles mul_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
INLINE Floats at_least(Floats x, Floats low) { return _mm256_max_ps(low, x); }
INLINE Floats at_most(Floats x, Floats high) { return _mm256_min_ps(high, x); }
#elif defined(__aarch64__)
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Doubles mul_add(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
#else
template <class R>
INLINE R mul_add(R a, R b, R c) {
  return a * b + c;
}
#endif

#endif

template <class R>
INLINE R at_least(R x, R low) {
  return low > x ? low : x;
}
template <class R>
INLINE R at_most(R x, R high) {
  return high < x ? high : x;
}
template <class R>
INLINE R reciprocal(R x) {
  return 1 / x;
}

template <class R>
INLINE R quotient(R a, R b) {
  return a / b;
}

// Combines all lanes in a tree, and leaves the result in each.
template <int kDistance, class R, class Combine, int... kLane>
INLINE R fold(R r, Combine combine, std::integer_sequence<int, kLane...> lanes) {
  r = combine(r, __builtin_shufflevector(r, r, (kLane ^ kDistance)...));
  if constexpr (kDistance > 1) r = fold<kDistance / 2>(r, combine, lanes);
  return r;
}

}  // namespace ac::reg
