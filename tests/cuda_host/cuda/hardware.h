// Stands in for csrc/cuda/hardware.h, so that the CUDA kernels run on a CPU under sanitizers.
// It enforces a GPU's launch limits and alignment, and its approximate instructions are as far off
// as the PTX manual allows.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <functional>

#include "core/storage.h"

#define INLINE inline
#define OUT_OF_LINE
#define UNROLL
#define NO_UNROLL
#define SHARED static
#define KERNEL(threads, blocks)
#define PARAMETER const
#define RARELY(condition) (condition)
#define DEVICE_ASSERT(condition) ((condition) ? void() : ac::host::fail("assertion " #condition))

namespace ac {
namespace host {

// Defined in fibers.cpp.
struct Position {
  int thread, threads;
  uint32_t block;
};
extern Position position;
[[noreturn]] void fail(const char* reason);
void run_grid(int64_t blocks, int threads, const std::function<void()>& kernel);
void barrier();
uint64_t exchange(uint64_t value, int distance);

// `exact` rounded, then moved by `ulps` in a direction that the input picks.
inline float perturb(double exact, float input, int ulps) {
  const float rounded = exact;
  if (!std::isnormal(rounded)) return std::fpclassify(rounded) == FP_SUBNORMAL ? 0 : rounded;
  if (rounded == exact) return rounded;
  const bool up = std::bit_cast<uint32_t>(input) * 0x9E3779B1u >> 31;
  return std::bit_cast<float>(std::bit_cast<int32_t>(rounded) + (up ? ulps : -ulps));
}

}  // namespace host

inline int thread_index() { return host::position.thread; }
inline int block_size() { return host::position.threads; }
inline uint32_t block_index() { return host::position.block; }
inline int opaque(int value) { return value; }
inline void barrier() { host::barrier(); }
inline int multiprocessors() { return 4; }  // So that small tests reach every regime.

template <class T>
T* advanced(T* pointer, int64_t elements) {
  return pointer + elements;
}

template <class T>
T shuffle_xor(T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = host::exchange(bits, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <int kWords, bool kStreaming = false>
void load_words(uint32_t* words, const void* from) {
  if (uintptr_t(from) % (4 * kWords) != 0) host::fail("misaligned load");
  for (int i = 0; i < kWords; ++i) words[i] = static_cast<const uint32_t*>(from)[i];
}

template <int kWords, bool kStreaming = false>
void store_words(void* to, const uint32_t* words) {
  if (uintptr_t(to) % (4 * kWords) != 0) host::fail("misaligned store");
  for (int i = 0; i < kWords; ++i) static_cast<uint32_t*>(to)[i] = words[i];
}

inline float hardware_exp2(float x) { return host::perturb(std::exp2(double(x)), x, 2); }

// Its bound is on the distance from the exact result, so it is one of the two nearest floats.
inline float reciprocal(float x) {
  const double exact = 1 / double(x);
  const float nearest = exact;
  if (!std::isnormal(nearest) || nearest == exact) return host::perturb(exact, x, 0);
  return std::nexttoward(nearest, exact);
}

inline float widen(Float16 x) { return std::bit_cast<_Float16>(x.bits); }

inline uint32_t narrow_pair(Float16, float low, float high) {
  return std::bit_cast<uint16_t>(_Float16(low)) | uint32_t(std::bit_cast<uint16_t>(_Float16(high)))
                                                      << 16;
}

inline uint32_t narrow_pair(BFloat16, float low, float high) {
  const auto round = [](float x) -> uint32_t {
    const uint32_t bits = std::bit_cast<uint32_t>(x);
    return std::isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

template <class Arguments>
void launch(void (*kernel)(Arguments), int64_t blocks, int threads, void*,
            const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096, "too large for a kernel's parameters");
  host::run_grid(blocks, threads, [&] { kernel(arguments); });
}

}  // namespace ac
