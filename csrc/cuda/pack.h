// N neighbouring elements, which travel in 16-byte accesses when they can.
#pragma once

#include "math/lanes.h"

namespace ac {

template <class T>
constexpr int kPack = 16 / sizeof(T);

// The elements stay raw until `get`, so that a thread issues all its loads before it waits for one.
template <class T, int N>
struct Pack {
  static constexpr int kSize = sizeof(T), kBytes = N * kSize;
  static constexpr int kWords = (kBytes + 3) / 4, kAccess = minimum(kWords, 4);
  using Bits = std::conditional_t<kSize == 1, uint8_t, uint16_t>;

  uint32_t words[kWords];

  static INLINE Pack negative_infinity() {
    static_assert(N == 1);
    if constexpr (kSize == 2) {
      return {std::is_same_v<T, BFloat16> ? 0xFF80 : 0xFC00};
    } else {
      return bits_as<Pack>(T(-kInfinity));
    }
  }

  // Whether the pack at this address can go in wide accesses.
  static INLINE bool aligned(const T* at) {
    return kBytes >= 4 && uintptr_t(at) % (4 * kAccess) == 0;
  }

  template <bool kStreaming = false>
  INLINE void load(const T* from) {
    UNROLL for (int i = 0; i < kWords; i += kAccess) {
      load_words<kAccess, kStreaming>(words + i, from + 4 * i / kSize);
    }
  }

  template <bool kStreaming = false>
  INLINE void store(T* to) const {
    UNROLL for (int i = 0; i < kWords; i += kAccess) {
      store_words<kAccess, kStreaming>(to + 4 * i / kSize, words + i);
    }
  }

  // Element j, for j in [first, last), lies at address(j). The others load as zero.
  template <class Address>
  INLINE void gather(int first, int last, const Address& address) {
    UNROLL for (int i = 0; i < kWords; ++i) words[i] = 0;
    UNROLL for (int j = 0; j < N; ++j) {
      if (j < first || j >= last) continue;
      const T element = *address(j);
      if constexpr (kSize < 4) {
        words[j * kSize / 4] |= uint32_t(bits_as<Bits>(element)) << j * kSize % 4 * 8;
      } else {
        memcpy(words + j * kSize / 4, &element, kSize);
      }
    }
  }

  template <class Address>
  INLINE void scatter(int first, int last, const Address& address) const {
    UNROLL for (int j = 0; j < N; ++j) {
      if (j >= first && j < last) *address(j) = element(j);
    }
  }

  // Elements [first, last) of those that lie `stride` apart from `from`.
  INLINE void load(const T* from, int64_t stride, int first, int last) {
    if constexpr (N == 1) {
      gather(first, last, [&](int) LAMBDA_INLINE { return from; });
    } else if (RARELY(stride != 1 || first > 0 || last < N || !aligned(from))) {
      *this = load_elements(from, stride, first, last);
    } else {
      load(from);
    }
  }

  INLINE void store(T* to, int64_t stride, int first, int last) const {
    if constexpr (N == 1) {
      scatter(first, last, [&](int) LAMBDA_INLINE { return to; });
    } else if (RARELY(stride != 1 || first > 0 || last < N || !aligned(to))) {
      store_elements(*this, to, stride, first, last);
    } else {
      store(to);
    }
  }

  INLINE Compute<T> get(int j) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return bits_as<float>(j % 2 ? words[j / 2] & 0xFFFF0000 : words[j / 2] << 16);
    } else {
      return widen(element(j));
    }
  }

  template <class S>
  INLINE void set(const S* values) {
    if constexpr (kSize == 2) {
      UNROLL for (int j = 0; j < N; j += 2) {
        words[j / 2] = narrow_pair(T{}, values[j], values[minimum(j + 1, N - 1)]);
      }
    } else {
      UNROLL for (int j = 0; j < N; ++j) {
        const T value = values[j];
        memcpy(words + j * kSize / 4, &value, kSize);
      }
    }
  }

 private:
  // Out of line, or the compiler keeps each element's address in registers all through a kernel.
  static OUT_OF_LINE Pack load_elements(const T* from, int64_t stride, int first, int last) {
    Pack pack;
    pack.gather(first, last, [&](int j) LAMBDA_INLINE { return from + j * stride; });
    return pack;
  }

  static OUT_OF_LINE void store_elements(Pack pack, T* to, int64_t stride, int first, int last) {
    pack.scatter(first, last, [&](int j) LAMBDA_INLINE { return to + j * stride; });
  }

  INLINE T element(int j) const {
    if constexpr (kSize < 4) {
      return bits_as<T>(Bits(words[j * kSize / 4] >> j * kSize % 4 * 8));
    } else {
      T value;
      memcpy(&value, words + j * kSize / 4, kSize);
      return value;
    }
  }
};

}  // namespace ac
