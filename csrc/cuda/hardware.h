// Everything that the kernels ask of a GPU. tests/cuda_host/cuda/hardware.h stands in for this one
// file, so that the same kernels run on a CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cassert>
#include <stdexcept>
#include <string>

#include "core/storage.h"

#define INLINE __device__ __forceinline__
#define OUT_OF_LINE __device__ __noinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define SHARED __shared__
#define KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks)
#define PARAMETER __grid_constant__ const

#define RARELY(condition) __builtin_expect(bool(condition), false)

// Unlike assert, it holds under NDEBUG.
#define DEVICE_ASSERT(condition) \
  if (RARELY(!(condition))) __assert_fail(#condition, __FILE__, __LINE__, "activations_cuda")

#ifdef NDEBUG
extern "C" __host__ __device__ void __assert_fail(const char*, const char*, unsigned,
                                                  const char*) noexcept;
#endif

namespace ac {

INLINE int thread_index() { return threadIdx.x; }
INLINE int block_size() { return blockDim.x; }
INLINE uint32_t block_index() { return blockIdx.x; }
INLINE void barrier() { __syncthreads(); }

// The same value, which the compiler must assume is new.
INLINE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A pointer to global memory, moved on. The compiler would work each of a run of addresses out from
// its index, in five instructions and not two.
template <class T>
INLINE T* advanced(T* pointer, int64_t elements) {
  asm volatile("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(elements * int64_t(sizeof(T))));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Every thread of the warp must call it.
template <class T>
INLINE T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(0xFFFFFFFF, value, distance);
}

// One access of 4, 8 or 16 bytes, which must be aligned to its size.
template <int kWords>
using Access =
    std::conditional_t<kWords == 4, uint4, std::conditional_t<kWords == 2, uint2, unsigned>>;

// With kStreaming, the caches evict this memory before any other.
template <int kWords, bool kStreaming = false>
INLINE void load_words(uint32_t* words, const void* from) {
  const auto* source = static_cast<const Access<kWords>*>(from);
  const Access<kWords> access = kStreaming ? __ldcs(source) : *source;
  memcpy(words, &access, sizeof access);
}

template <int kWords, bool kStreaming = false>
INLINE void store_words(void* to, const uint32_t* words) {
  Access<kWords> access;
  memcpy(&access, words, sizeof access);
  auto* target = static_cast<Access<kWords>*>(to);
  kStreaming ? __stcs(target, access) : __stwb(target, access);
}

// Within 2 ulp. Subnormal results become zero.
INLINE float hardware_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 ulp.
INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#if __CUDA_ARCH__ >= 800
INLINE float at_least(float x, float low) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
  return x;
}

INLINE float at_most(float x, float high) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
  return x;
}
#endif

INLINE float widen(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }

// Two numbers rounded to the first argument's type, `low` in the low half.
INLINE uint32_t narrow_pair(Float16, float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

INLINE uint32_t narrow_pair(BFloat16, float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

inline int multiprocessors() {
  int device, count;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

template <class Arguments>
void launch(void (*kernel)(Arguments), int64_t blocks, int threads, void* stream,
            const Arguments& arguments) {
  if (blocks > INT32_MAX) throw std::runtime_error("the tensor needs more than 2**31 blocks");
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
  const cudaError_t status =
      cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(threads), pointers,
                       0, static_cast<cudaStream_t>(stream));
  if (status != cudaSuccess) cudaGetLastError();  // So that torch's next launch is not blamed.
  check(status);
}

}  // namespace ac
