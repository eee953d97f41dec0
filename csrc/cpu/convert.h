// Between the types that tensors hold and registers of the compute type, rounding to nearest even.
#pragma once

#include "cpu/registers.h"

namespace ac::reg {

using Shorts = Of<float, uint16_t>;

INLINE Words<float> load_shorts(const void* from) {
#if defined(__AVX512F__)
  return Words<float>(_mm512_cvtepu16_epi32(load<__m256i>(from)));
#elif defined(__AVX2__)
  return Words<float>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
#else
  return __builtin_convertvector(load<Shorts>(from), Words<float>);
#endif
}

INLINE Floats widen(const float* from) { return load<Floats>(from); }

INLINE Floats widen(const BFloat16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i to_upper_halves = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,
                                                    -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
  const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(from));
  return Floats(_mm256_shuffle_epi8(twice, to_upper_halves));
#else
  return Floats(load_shorts(from) << 16);
#endif
}

INLINE Floats widen(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  const Words<float> half = load_shorts(from), size = (half & 0x7FFF) << 13;
  const Words<float> normal = size + (size >= 31u << 23 ? 224u << 23 : 112u << 23);
  const Floats subnormal = Floats(size + (113u << 23)) - 0x1p-14f;
  return Floats((size < 1u << 23 ? Words<float>(subnormal) : normal) | (half & 0x8000) << 16);
#endif
}

INLINE Floats widen(const uint8_t* from) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#else
  return __builtin_convertvector(load<Of<float, uint8_t> >(from), Floats);
#endif
}

// Two registers at a time, which is what the packing instructions take.
INLINE void narrow(float* to, Floats first, Floats second) {
  store(to, first);
  store(to + kLanes<float>, second);
}

#if defined(__AVX512F__)
inline const bool kHasBFloat16 = (__builtin_cpu_init(), __builtin_cpu_supports("avx512bf16"));
#endif

template <int... kLane>
INLINE auto upper_shorts(Words<float> a, Words<float> b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(Of<uint16_t>(a), Of<uint16_t>(b), (2 * kLane + 1)...);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// Not const, or GCC 12 builds them from scalar registers on every turn of a loop.
inline __m256i short_ones = __m256i(Of<uint16_t>{} + 1);
inline __m256i short_halves = __m256i(Of<uint16_t>{} + 0x8000);
#endif

INLINE void narrow(BFloat16* to, Floats first, Floats second) {
#if defined(__AVX512F__)
  // In assembly, so that one library serves CPUs with and without this instruction. It would
  // flush the subnormals that ReLU passes on.
  constexpr int kSubnormal = 0x20;
  if (!RARELY(!kHasBFloat16 || !_kortestz_mask16_u8(_mm512_fpclass_ps_mask(first, kSubnormal),
                                                    _mm512_fpclass_ps_mask(second, kSubnormal)))) {
    __m512i packed;
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(packed) : "v"(first), "v"(second));
    return store(to, packed);
  }
#elif defined(__AVX2__)
  // In 16-bit lanes, so that each instruction serves both registers.
  const __m256i split = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i a = _mm256_shuffle_epi8(__m256i(first), split), one = short_ones;
  const __m256i b = _mm256_shuffle_epi8(__m256i(second), split);
  const __m256i low = _mm256_unpacklo_epi64(a, b), high = _mm256_unpackhi_epi64(a, b);
  const __m256i excess = _mm256_subs_epu16(low | (high & one), short_halves);
  // Saturation and the maximum stop a carry out of a NaN, of either sign.
  const __m256i rounded = _mm256_adds_epu16(high, _mm256_min_epu16(excess, one));
  return store(to, _mm256_permute4x64_epi64(_mm256_max_epi16(rounded, high), 0xD8));
#endif
  const auto round = [](Floats x) LAMBDA_INLINE {
    const Words<float> bits = Words<float>(x);
    return x != x ? ~Words<float>{} : bits + 0x7FFF + (bits >> 16 & 1);
  };
  store(to,
        upper_shorts(round(first), round(second), std::make_integer_sequence<int, kBytes / 2>()));
}

INLINE auto to_float16(Floats x) {
#if defined(__AVX512F__)
  return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return vcvt_f16_f32(x);
#else
  const Words<float> size = Words<float>(x) & 0x7FFFFFFF;
  const Words<float> subnormal = Words<float>(Floats(size) + 0.5f) - (126u << 23);
  const Words<float> normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const Words<float> special = size > 255u << 23 ? 0x7E00u : 0x7C00u;
  const Words<float> half = size >= 143u << 23 ? special : size < 113u << 23 ? subnormal : normal;
  return __builtin_convertvector(half | (Words<float>(x) >> 16 & 0x8000), Shorts);
#endif
}

template <class Half, int... kLane>
INLINE auto join_shorts(Half a, Half b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(Shorts(a), Shorts(b), kLane...);
}

// One store, since a load of a whole register would stall on two halves.
INLINE void narrow(Float16* to, Floats first, Floats second) {
  store(to, join_shorts(to_float16(first), to_float16(second), Count<kBytes / 2>()));
}

}  // namespace ac::reg
