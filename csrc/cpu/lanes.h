// The lanes of math/lanes.h on a CPU: a few registers, so that a formula's long chain of dependent
// instructions always has others beside it.
#pragma once

#include <bit>

#include "cpu/convert.h"

#define DEVICE_ASSERT(condition) static_cast<void>(0)  // The bindings validate CPU inputs.

namespace ac {

// Each operation is a pack expansion over the registers `i`. GCC unrolls loops so late that vectors
// would stay in memory through most of its passes, which then take five times as long.
#define EACH_REGISTER(Result, ...) return Result(std::in_place, (__VA_ARGS__)...)

template <class S, int N, class = reg::Count<N>>
struct VecMask;

template <class S, int N, int... i>
struct VecMask<S, N, std::integer_sequence<int, i...>> {
  reg::Mask<S> r[N];

  VecMask() = default;
  INLINE VecMask(std::in_place_t, auto... registers) : r{reg::Mask<S>(registers)...} {}

  friend INLINE VecMask operator&(VecMask a, VecMask b) { EACH_REGISTER(VecMask, a.r[i] & b.r[i]); }

  static INLINE VecMask load(const uint8_t* from) {
    uint64_t bits = 0;
    std::memcpy(&bits, from, N * reg::kLanes<S> / 8);
    EACH_REGISTER(VecMask, reg::from_bits<S>(bits, i * reg::kLanes<S>));
  }

  INLINE void store(uint8_t* to) const {
    const uint64_t bits = ((uint64_t(reg::to_bits<S>(r[i])) << i * reg::kLanes<S>) | ...);
    std::memcpy(to, &bits, N * reg::kLanes<S> / 8);
  }
};

template <class S, int N, class = reg::Count<N>>
struct Vec;

template <class S, int N, int... i>
struct Vec<S, N, std::integer_sequence<int, i...>> {
  using Register = reg::Of<S>;
  using Words = reg::Words<S>;
  using Mask = VecMask<S, N>;
  static constexpr int kStep = reg::kLanes<S>, kLanes = N * kStep;
  static constexpr int kFraction = sizeof(S) == 4 ? 23 : 52;
  static constexpr reg::Word<S> kSign = reg::Word<S>(1) << (8 * sizeof(S) - 1);

  Register r[N];

  Vec() = default;
  INLINE Vec(std::in_place_t, auto... registers) : r{registers...} {}
  // GCC would copy the whole struct through the stack, 16 bytes at a time.
  INLINE Vec(const Vec& other) : r{other.r[i]...} {}
  INLINE Vec& operator=(const Vec& other) {
    ((r[i] = other.r[i]), ...);
    return *this;
  }
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  INLINE explicit Vec(Number value) {
    const Register lanes = reg::broadcast(S(value));
    ((r[i] = lanes), ...);
  }

  // From a vector of another length, whose registers are all equal.
  template <int M, class Indices>
  INLINE explicit Vec(const Vec<S, M, Indices>& other) : r{(void(i), other.r[0])...} {}

  static INLINE Vec iota() { EACH_REGISTER(Vec, reg::iota<S>() + S(i * kStep)); }

  // T is S, or for float any narrower type.
  template <class T>
  static INLINE Vec load(const T* from) {
    if constexpr (std::is_same_v<T, S>) {
      EACH_REGISTER(Vec, reg::load<Register>(from + i * kStep));
    } else {
      EACH_REGISTER(Vec, reg::widen(from + i * kStep));
    }
  }

  template <class T>
  INLINE void store(T* to) const {
    if constexpr (std::is_same_v<T, S>) {
      (reg::store(to + i * kStep, r[i]), ...);
    } else {
      ((i % 2 == 0 ? reg::narrow(to + i * kStep, r[i], r[i | 1]) : void()), ...);
    }
  }

  // If it `streams`, `to` must be aligned to a register.
  template <class T>
  INLINE void store(T* to, bool streams) const {
    using Bits = Vec<float, kLanes * sizeof(T) / reg::kBytes>;
    float bytes[Bits::kLanes];
    store(reinterpret_cast<T*>(bytes));
    const Bits bits = Bits::load(bytes);
    streams ? bits.stream(reinterpret_cast<float*>(to)) : bits.store(reinterpret_cast<float*>(to));
  }

  INLINE void stream(float* to) const { (reg::stream(to + i * kStep, r[i]), ...); }

  // The same, for a vector whose registers are all equal: the compiler then keeps only one.
  INLINE Vec uniform() const { EACH_REGISTER(Vec, (void(i), r[0])); }

  // Combines the lanes within each register, and gives them all the result.
  template <class Combine>
  INLINE Vec fold_each(Combine combine) const {
    EACH_REGISTER(Vec, reg::fold<kStep / 2>(r[i], combine, reg::Count<kStep>()));
  }

  // Combines the registers, and gives them all the result.
  template <class Combine>
  INLINE Vec fold_registers(Combine combine) const {
    const Register all = tree<0, 1>(combine);
    EACH_REGISTER(Vec, (void(i), all));
  }

  template <class Combine>
  INLINE Vec fold(Combine combine) const {
    return fold_registers(combine).fold_each(combine);
  }

  friend INLINE Vec operator+(Vec a, Vec b) { EACH_REGISTER(Vec, a.r[i] + b.r[i]); }
  friend INLINE Vec operator-(Vec a, Vec b) { EACH_REGISTER(Vec, a.r[i] - b.r[i]); }
  friend INLINE Vec operator*(Vec a, Vec b) { EACH_REGISTER(Vec, a.r[i] * b.r[i]); }
  friend INLINE Vec operator-(Vec a) { EACH_REGISTER(Vec, -a.r[i]); }
  friend INLINE Mask operator==(Vec a, Vec b) { return compare<reg::kEqual>(a, b); }
  friend INLINE Mask operator!=(Vec a, Vec b) { return compare<reg::kUnequal>(a, b); }
  friend INLINE Mask operator<(Vec a, Vec b) { return compare<reg::kLess>(a, b); }
  friend INLINE Mask operator<=(Vec a, Vec b) { return compare<reg::kAtMost>(a, b); }
  friend INLINE Mask operator>(Vec a, Vec b) { return b < a; }
  friend INLINE Mask operator>=(Vec a, Vec b) { return b <= a; }

  friend INLINE Vec where(Mask m, Vec a, Vec b) {
    EACH_REGISTER(Vec, reg::where(m.r[i], a.r[i], b.r[i]));
  }
  friend INLINE Vec mul_add(Vec a, Vec b, Vec c) {
    EACH_REGISTER(Vec, reg::mul_add(a.r[i], b.r[i], c.r[i]));
  }
  friend INLINE Vec at_least(Vec x, Vec low) {
    EACH_REGISTER(Vec, reg::at_least(x.r[i], low.r[i]));
  }
  friend INLINE Vec at_most(Vec x, Vec high) {
    EACH_REGISTER(Vec, reg::at_most(x.r[i], high.r[i]));
  }
  friend INLINE Vec reciprocal(Vec x) { EACH_REGISTER(Vec, reg::reciprocal(x.r[i])); }
  friend INLINE Vec quotient(Vec a, Vec b) { EACH_REGISTER(Vec, reg::quotient(a.r[i], b.r[i])); }
  friend INLINE Vec magnitude(Vec x) { EACH_REGISTER(Vec, Register(Words(x.r[i]) & ~kSign)); }
  friend INLINE Vec with_sign(Vec size, Vec x) {
    EACH_REGISTER(Vec, Register((Words(size.r[i]) & ~kSign) | (Words(x.r[i]) & kSign)));
  }
  friend INLINE Vec shift_to_exponent(Vec x) {
    EACH_REGISTER(Vec, Register(Words(x.r[i]) << kFraction));
  }
  friend INLINE Vec exponent(Vec x) {
    const Register unit = reg::broadcast(S(reg::Word<S>(1) << kFraction));  // Its last bit is 1.
    const S bias = sizeof(S) == 4 ? 127 : 1023;
    EACH_REGISTER(Vec, Register(Words(x.r[i]) >> kFraction | Words(unit)) - (unit + bias));
  }
#if defined(__AVX512F__)
  friend INLINE Vec fractional_part(Vec x) { EACH_REGISTER(Vec, reg::fractional_part(x.r[i])); }
  friend INLINE Vec scale_by(Vec x, Vec e) { EACH_REGISTER(Vec, reg::scale_by(x.r[i], e.r[i])); }
#endif

  template <reg::Comparison kHow>
  static INLINE Mask compare(Vec a, Vec b) {
    EACH_REGISTER(Mask, reg::compare<kHow>(a.r[i], b.r[i]));
  }

 private:
  // Combines registers kFirst, kFirst + kStride and so on.
  template <int kFirst, int kStride, class Combine>
  INLINE Register tree(Combine combine) const {
    if constexpr (kStride >= N) {
      return r[kFirst];
    } else {
      return combine(tree<kFirst, 2 * kStride>(combine),
                     tree<kFirst + kStride, 2 * kStride>(combine));
    }
  }
};

#undef EACH_REGISTER

// What a fold combines with.
constexpr auto kAdd = [](auto a, auto b) LAMBDA_INLINE { return a + b; };
constexpr auto kLarger = [](auto a, auto b) LAMBDA_INLINE { return reg::at_least(a, b); };

template <class V>
struct Traits;

// `Indices` is a parameter because Clang 14 cannot deduce through its default.
template <class S, int N, class Indices>
struct Traits<Vec<S, N, Indices>> {
  using Scalar = S;
  using Mask = VecMask<S, N>;
  static constexpr bool kHasExp2 = false, kHasScale = reg::kBytes == 64 && sizeof(S) == 4;
};

template <class T>
INLINE Compute<T> widen(T value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return value;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return std::bit_cast<float>(uint32_t(value.bits) << 16);
  } else {
    const reg::Shorts lanes = reg::Shorts{} + value.bits;
    return reg::widen(reinterpret_cast<const T*>(&lanes))[0];
  }
}

}  // namespace ac
