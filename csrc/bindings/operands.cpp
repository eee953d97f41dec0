#include "bindings/operands.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <new>

#include "cpu/pages.h"

namespace ac {
namespace {

int32_t get_dtype_code(DType dtype) {
  constexpr int32_t (*kCodes[])() = {aoti_torch_dtype_float32, aoti_torch_dtype_bfloat16,
                                     aoti_torch_dtype_float16, aoti_torch_dtype_float64,
                                     aoti_torch_dtype_uint8,   aoti_torch_dtype_int64};
  if (dtype == DType::kOther) throw std::invalid_argument("a result must be floating-point");
  return kCodes[int(dtype)]();
}

}  // namespace

DType to_dtype(ScalarType type) {
  switch (type) {
    case ScalarType::Float:
      return DType::kFloat32;
    case ScalarType::BFloat16:
      return DType::kBFloat16;
    case ScalarType::Half:
      return DType::kFloat16;
    case ScalarType::Double:
      return DType::kFloat64;
    case ScalarType::Bool:
    case ScalarType::Byte:
      return DType::kBool;
    case ScalarType::Long:
      return DType::kInt64;
    default:
      return DType::kOther;
  }
}

int64_t Operand::count() const {
  int64_t product = 1;
  for (const int64_t size : sizes) product *= size;
  return product;
}

std::string format_dtype(DType dtype) {
  constexpr const char* kNames[] = {"float32",
                                    "bfloat16",
                                    "float16",
                                    "float64",
                                    "bool or uint8",
                                    "int64",
                                    "an unsupported dtype"};
  return kNames[int(dtype)];
}

std::string format_shape(Shape shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void Operand::fail(const std::string& requirement) const {
  throw std::runtime_error(std::string(name) + " must " + requirement + ", got " +
                           format_dtype(dtype) + " of shape " + format_shape(sizes));
}

void Operand::require_vector(int64_t length) const {
  if (dims() == 1 && sizes[0] == length && (length < 2 || strides[0] == 1)) return;
  fail("be a contiguous vector of length " + std::to_string(length));
}

#ifdef USE_CUDA
Call::Call(const Tensor& anchor) : anchor_(anchor), guard_(anchor.get_device_index()) {}
#else
Call::Call(const Tensor& anchor) : anchor_(anchor) {}
#endif

Operand Call::input(const char* name, const Tensor& tensor) const {
  void* data = const_cast<void*>(tensor.const_data_ptr());
  const DType dtype = to_dtype(tensor.scalar_type());
  const Operand operand{name, data, dtype, tensor.sizes(), tensor.strides(), true};
#ifdef USE_CUDA
  operand.require(tensor.is_cuda() && tensor.get_device_index() == anchor_.get_device_index(),
                  "be on the same GPU as the other tensors");
#endif
  operand.require(data != nullptr || operand.count() == 0, "have allocated storage");
  return operand;
}

Operand Call::output(const char* name, const Tensor& tensor) const {
  tensor.mutable_data_ptr();  // Takes a copy-on-write tensor's copy.
  return input(name, tensor);
}

Result Call::result(const char* name, Tensor tensor) const {
  const Operand operand = output(name, tensor);
  if (!kOnCuda) populate(operand.data, operand.count() * element_size(operand.dtype), *this);
  return {operand, std::move(tensor)};
}

Result Call::empty_like(const char* name, const Tensor& tensor) const {
  const DType dtype = to_dtype(tensor.scalar_type());
  // `empty_like` looks its operator up by name, which takes as long as a small kernel.
  if (tensor.is_contiguous()) return empty_strided(name, tensor.sizes(), tensor.strides(), dtype);
  try {
    return result(name, torch::stable::empty_like(tensor));
  } catch (const std::runtime_error&) {
    throw std::bad_alloc();
  }
}

Result Call::empty(const char* name, Shape sizes, DType dtype) const {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (int d = int(sizes.size()) - 1; d > 0; --d) {
    strides[d - 1] = strides[d] * std::max<int64_t>(sizes[d], 1);
  }
  return empty_strided(name, sizes, strides, dtype);
}

Result Call::empty_strided(const char* name, Shape sizes, Shape strides, DType dtype) const {
  if (strides.size() != sizes.size()) throw std::invalid_argument("strides must match the shape");
  int32_t device_type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(anchor_.get(), &device_type));
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), get_dtype_code(dtype),
                               device_type, anchor_.get_device_index(), &handle) != TORCH_SUCCESS) {
    throw std::bad_alloc();
  }
  return result(name, Tensor(handle));
}

void* Call::scratch(int64_t bytes) {
  const Result memory = empty("scratch", {bytes}, DType::kBool);
  scratch_.push_back(memory.tensor());
  return memory.data;
}

void* Call::stream() {
  void* stream = nullptr;
#ifdef USE_CUDA
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(anchor_.get_device_index(), &stream));
#endif
  return stream;
}

int Call::threads() const { return torch::stable::get_num_threads(); }

void Call::parallel(int64_t parts, void (*task)(const void*, int64_t), const void* context) const {
  torch::stable::parallel_for(0, parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) task(context, part);
  });
}

}  // namespace ac
