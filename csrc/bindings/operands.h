// From torch's stable ABI to the torch-free calls of core/calls.h. Whatever a kernel indexes by is
// checked here, so that no call from Python can reach out of bounds.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "core/calls.h"

#ifdef USE_CUDA
#define AC_LIBRARY_IMPL(m) STABLE_TORCH_LIBRARY_IMPL(activations_cuda, CUDA, m)
#else
#define AC_LIBRARY_IMPL(m) STABLE_TORCH_LIBRARY_IMPL(activations_cuda, CPU, m)
#endif
#define AC_OPERATOR(m, name) m.impl(#name, TORCH_BOX(&name))

namespace ac {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

// Whether the kernels are those of cuda/. With only AC_CUDA, tests run them on a CPU.
#if defined(USE_CUDA) || defined(AC_CUDA)
constexpr bool kOnCuda = true;
#else
constexpr bool kOnCuda = false;
#endif

DType to_dtype(ScalarType type);
std::string format_dtype(DType dtype);
std::string format_shape(Shape shape);

// A checked argument. An absent optional one is false.
struct Operand {
  const char* name;
  void* data = nullptr;
  DType dtype = DType::kOther;
  Shape sizes, strides;
  bool present = false;

  explicit operator bool() const { return present; }
  int dims() const { return sizes.size(); }
  int64_t count() const;
  bool is_floating() const { return dtype <= DType::kFloat64; }
  DType compute_dtype() const { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

  void require(bool condition, const char* requirement) const {
    if (!condition) fail(requirement);
  }
  [[noreturn]] void fail(const std::string& requirement) const;
  void require_shape(Shape expected) const {
    if (!sizes.equals(expected)) fail("have shape " + format_shape(expected));
  }
  void require_dtype(DType expected) const {
    if (dtype != expected) fail("have dtype " + format_dtype(expected));
  }
  void require_vector(int64_t length) const;
};

// A result that a call allocated.
struct Result : Operand {
  MaybeTensor owner;

  const Tensor& tensor() const { return *owner; }
};

// One call's view of torch. On a GPU it holds the device of `anchor` current.
class Call final : public Runtime {
 public:
  explicit Call(const Tensor& anchor);

  Operand input(const char* name, const Tensor& tensor) const;
  Operand input(const char* name, const MaybeTensor& t) const {
    return t ? input(name, *t) : Operand{name};
  }
  // An argument that the kernel overwrites.
  Operand output(const char* name, const Tensor& tensor) const;

  // New tensors on the call's device: as `torch.empty_like` lays one out, contiguous, or strided.
  // The stable ABI drops an error's type, so a failure is a std::bad_alloc, from which
  // kernels/operators.py raises torch's own error.
  Result empty_like(const char* name, const Tensor& tensor) const;
  Result empty(const char* name, Shape sizes, DType dtype) const;
  Result empty_strided(const char* name, Shape sizes, Shape strides, DType dtype) const;

  void* scratch(int64_t bytes) override;
  void* stream() override;
  int threads() const override;
  void parallel(int64_t parts, void (*task)(const void*, int64_t),
                const void* context) const override;

 private:
  Result result(const char* name, Tensor tensor) const;

  const Tensor& anchor_;
  std::vector<Tensor> scratch_;
#ifdef USE_CUDA
  torch::stable::accelerator::DeviceGuard guard_;
#endif
};

}  // namespace ac
