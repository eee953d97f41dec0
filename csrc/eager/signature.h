// The cache key of a call: everything that the package's Python can read, except tensors' values.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/python_variable.h>

#include <bit>

namespace at::autocast {
// Its own header includes all of ATen.
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}  // namespace at::autocast

namespace ac {

using at::Tensor;
using Tensors = c10::SmallVector<Tensor, 8>;

// Each `add_` method returns false for a value that only the Python path supports.
class Signature {
 public:
  bool add_thread_state() {
    // Dispatch modes, `torch.func` and `torch.jit.trace` each include a key of their own.
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    if (!c10::default_included_set.has_all(keys.included_) ||
        at::impl::torch_function_mode_enabled() ||
        torch::autograd::ForwardADLevel::try_get_by_idx(0)) {
      return false;
    }
    // Autocast and inference mode are in the key sets.
    add_words(keys.included_.raw_repr(), keys.excluded_.raw_repr(), at::GradMode::is_enabled());
    if (!keys.excluded_.has_all(c10::autocast_dispatch_keyset)) {
      add_words(at::autocast::get_autocast_dtype(at::kCPU),
                at::autocast::get_autocast_dtype(at::kCUDA));
    }
    return true;
  }

  // Also appends `tensor` to `arguments`.
  bool add_tensor(const Tensor& tensor, Tensors& arguments) {
    const auto is_alias = [&](const Tensor& other) { return other.is_same(tensor); };
    const auto first_alias = std::ranges::find_if(arguments, is_alias) - arguments.begin();
    arguments.push_back(tensor);
    if (!tensor.defined()) return add_words(Kind::kNone);
    if (!is_plain(tensor)) return false;
    const bool requires_grad = tensor.requires_grad();
    add_words(Kind::kTensor, first_alias, tensor.key_set().raw_repr(), tensor.scalar_type(),
              tensor.device().index(), tensor.dim(), requires_grad);
    if (requires_grad) {
      add_words(tensor.is_view(), torch::autograd::can_mutate_inplace(tensor, true));
    }
    words_.append(tensor.sizes().begin(), tensor.sizes().end());
    words_.append(tensor.strides().begin(), tensor.strides().end());
    return true;
  }

  // A tensor or an immutable constant. A subclass of either could behave differently.
  bool add_object(PyObject* object, Tensors& arguments) {
    if (THPVariable_CheckExact(object)) return add_tensor(THPVariable_Unpack(object), arguments);
    if (object == Py_None) return add_words(Kind::kNone);
    if (PyBool_Check(object)) return add_words(Kind::kBool, object == Py_True);
    if (PyFloat_CheckExact(object)) {
      return add_words(Kind::kFloat, std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)));
    }
    if (PyLong_CheckExact(object)) {
      int overflow = 0;
      add_words(Kind::kInteger, PyLong_AsLongLongAndOverflow(object, &overflow));
      return overflow == 0;
    }
    if (PyUnicode_CheckExact(object) && PyUnicode_IS_ASCII(object)) {
      const size_t length = PyUnicode_GET_LENGTH(object);
      add_words(Kind::kString, length);
      const size_t start = words_.size();
      words_.resize(start + (length + 7) / 8, 0);
      std::memcpy(words_.data() + start, PyUnicode_DATA(object), length);
      return true;
    }
    return THPDtype_Check(object) &&
           add_words(Kind::kDtype, reinterpret_cast<THPDtype*>(object)->scalar_type);
  }

  bool add_words(auto... words) {
    size_t index = words_.size();
    words_.resize_for_overwrite(index + sizeof...(words));
    ((words_[index++] = static_cast<int64_t>(words)), ...);
    return true;
  }

  // Whether `tensor` is strided CPU or CUDA memory, with no wrapper and no lazy negation.
  static bool is_plain(const Tensor& tensor) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet kPlainKeys({Key::CPU, Key::CUDA, Key::AutogradCPU,
                                              Key::AutogradCUDA, Key::ADInplaceOrView,
                                              Key::AutocastCPU, Key::AutocastCUDA});
    return kPlainKeys.has_all(tensor.key_set());
  }

  bool operator==(const Signature& other) const { return words_ == other.words_; }

  struct Hash {
    size_t operator()(const Signature& signature) const {
      uint64_t hash = 0;
      for (const int64_t word : signature.words_) hash = std::rotl(hash, 7) * 9 + word;
      return hash;
    }
  };

 private:
  enum class Kind { kNone, kTensor, kBool, kInteger, kFloat, kString, kDtype };

  c10::SmallVector<int64_t, 40> words_;
};

}  // namespace ac
