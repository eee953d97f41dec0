// The types that tensors hold.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define HOST_INLINE __host__ __device__ __forceinline__
// A visitor is host code or device code, and nvcc must let either through.
#define CALLS_VISITOR _Pragma("nv_exec_check_disable")
#else
#define CALLS_VISITOR
#define HOST_INLINE inline __attribute__((always_inline))
#endif
#define LAMBDA_INLINE __attribute__((always_inline))

namespace ac {

enum class DType : int8_t { kFloat32, kBFloat16, kFloat16, kFloat64, kBool, kInt64, kOther };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// The type that arithmetic on T is done in.
template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr DType kDType = std::is_same_v<T, float>      ? DType::kFloat32
                         : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                         : std::is_same_v<T, Float16>  ? DType::kFloat16
                                                       : DType::kFloat64;

// Calls visitor(T{}) for a floating-point dtype.
CALLS_VISITOR
template <class Visitor>
HOST_INLINE void visit_dtype(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kFloat32) {
    visitor(float{});
  } else if (dtype == DType::kBFloat16) {
    visitor(BFloat16{});
  } else if (dtype == DType::kFloat16) {
    visitor(Float16{});
  } else {
    visitor(double{});
  }
}

HOST_INLINE constexpr int element_size(DType dtype) {
  if (dtype == DType::kFloat64 || dtype == DType::kInt64) return 8;
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  return dtype == DType::kFloat32 ? 4 : 1;
}

HOST_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
HOST_INLINE constexpr T minimum(T a, T b) {
  return b < a ? b : a;
}

}  // namespace ac
