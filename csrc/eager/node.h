// The backward node of any operation. It replays the operation's Python backward.
#pragma once

#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "eager/program.h"

namespace ac {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

// A `shared_ptr` in torch 2.11, and an `intrusive_ptr` in 2.16.
using NodePointer = decltype(autograd::Edge::function);

template <class Node, class Pointer = NodePointer>
auto create_node() {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return std::shared_ptr<Node>(new Node, [](auto* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Node>();
  }
}

// None is an undefined tensor.
inline Tensors unpack_tensors(py::handle sequence) {
  Tensors tensors;
  for (const py::handle item : sequence) {
    tensors.push_back(item.is_none() ? Tensor() : item.cast<Tensor>());
  }
  return tensors;
}

inline py::tuple wrap_tensors(at::TensorList tensors) {
  py::tuple objects(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) objects[i] = py::cast(tensors[i]);
  return objects;
}

// An `EagerCall` of dispatch/eager.py. All the nodes of one signature share it.
class Operation {
 public:
  explicit Operation(py::object call)
      : name(call.attr("name").cast<std::string>()),
        is_in_place(call.attr("is_in_place").cast<bool>()),
        call_(call.release().ptr(), getPyInterpreter()) {}

  // `arguments` are the results' gradients, followed by the saved tensors.
  Tensors run_backward(const Tensors& arguments) {
    Signature signature;
    Tensors tensors;
    const auto add_tensor = [&](const Tensor& x) { return signature.add_tensor(x, tensors); };
    if (!at::GradMode::is_enabled() && !Recorder::current && signature.add_thread_state() &&
        std::ranges::all_of(arguments, add_tensor)) {
      const auto program = backward_programs_.find(signature);
      if (!program) {
        Recorder recorder(arguments);
        Tensors gradients = call_python("run_backward", arguments);
        backward_programs_.insert(signature, recorder.finish(gradients));
        return gradients;
      }
      if (*program) {
        if (auto gradients = (*program)->run(std::move(tensors))) return std::move(*gradients);
      }
    }
    return call_python("run_backward", arguments);
  }

  Tensors call_python(const char* method, const Tensors& arguments) const {
    const py::gil_scoped_acquire gil;
    try {
      return unpack_tensors(get_call().attr(method)(*wrap_tensors(arguments)));
    } catch (py::error_already_set& error) {
      error.restore();
      python_error persistent;  // The type that the engine carries between threads.
      persistent.persist();
      throw std::move(persistent);
    }
  }

  // Equal for operations whose backwards are the same function.
  std::string get_cache_key() const {
    const py::gil_scoped_acquire gil;
    return py::repr(get_call());
  }

  const std::string name;
  const bool is_in_place;

 private:
  py::handle get_call() const { return call_.ptr(getPyInterpreter()); }

  const c10::SafePyObject call_;
  // Gradients differ in their strides, and saved-tensor hooks may return any layout.
  ProgramCache backward_programs_{16};
};

class OperationBackward final : public autograd::Node {
 public:
  // Does autograd's part of a forward whose kernels have run.
  static void attach(const std::shared_ptr<Operation>& operation, const Tensors& inputs,
                     const Tensors& results, const Tensors& saved) {
    const Tensor& x = inputs[0];
    if (!autograd::compute_requires_grad(at::TensorList(inputs))) {
      if (operation->is_in_place && !x.is_inference()) autograd::impl::bump_version(x);
      return;
    }
    // The profiler pairs this event with the node's by their sequence number.
    RECORD_FUNCTION(operation->name, c10::ArrayRef<const c10::IValue>(),
                    at::sequence_number::peek());
    const auto node = create_node<OperationBackward>();
    node->operation_ = operation;
    node->set_next_edges(autograd::collect_next_edges(at::TensorList(inputs)));
    const bool overwrites_view = operation->is_in_place && x.is_view();
    for (const Tensor& result : results) {
      if (operation->is_in_place && result.is_same(x)) {
        autograd::impl::bump_version(x);
        autograd::rebase_history(x, node);
      } else {
        autograd::set_history(result, node);
      }
    }
    node->saved_.reserve(saved.size());
    for (const Tensor& tensor : saved) {
      const auto is_same = [&](const Tensor& result) { return result.is_same(tensor); };
      const bool is_result = std::ranges::any_of(results, is_same);
      node->saved_.emplace_back(tensor, is_result, is_result && overwrites_view);
    }
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
    autograd::fire_node_creation_hooks(overwrites_view ? x._base().grad_fn() : NodePointer(node));
#endif
  }

  std::string name() const override { return operation_->name + "Backward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (autograd::SavedVariable& variable : saved_) variable.reset_data();
  }

  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    args.collect(operation_->get_cache_key());
    args.collect(saved_, /*is_output=*/true);
  }

  // Compiled autograd traces the Python backward as a function of the defined tensors.
  variable_list apply_with_saved(const variable_list& gradients,
                                 compiled::SwapSavedVariables& swap) override {
    swap.before(saved_);
    std::vector<c10::IValue> defined;
    std::vector<bool> is_defined;
    for (const Tensor& tensor : append_saved({})) {
      is_defined.push_back(tensor.defined());
      if (tensor.defined()) defined.emplace_back(tensor);
    }
    const auto backward = [operation = operation_, is_defined, input_count = num_outputs()](
                              const variable_list& gradients,
                              const std::vector<c10::IValue>& saved) {
      if (!has_gradient(gradients)) return variable_list(input_count);
      Tensors arguments(gradients.begin(), gradients.end());
      auto next = saved.begin();
      for (const bool exists : is_defined)
        arguments.push_back(exists ? next++->toTensor() : Tensor());
      const Tensors results = operation->call_python("trace_backward", arguments);
      return variable_list(results.begin(), results.end());
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function =
        compiler->bind_function(swap.get_py_compiler(), name(), backward,
                                std::vector<at::TypePtr>(defined.size(), at::TensorType::get()),
                                /*is_custom_function=*/true, /*is_traceable=*/true);
    using Metadata = std::vector<std::optional<autograd::InputMetadata>>;
    variable_list results = compiler->call_function(
        swap.get_py_compiler(), "apply_functional", function, gradients, defined,
        compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
    swap.after(saved_);
    return results;
  }

 private:
  static bool has_gradient(const variable_list& gradients) {
    return std::ranges::any_of(gradients, [](const Tensor& x) { return x.defined(); });
  }

  Tensors append_saved(Tensors tensors) {
    const std::lock_guard lock(mutex_);
    const NodePointer self = getptr();
    for (const autograd::SavedVariable& variable : saved_) tensors.push_back(variable.unpack(self));
    return tensors;
  }

  variable_list apply(variable_list&& gradients) override {
    if (!has_gradient(gradients)) return variable_list(num_outputs());
    Tensors results = operation_->run_backward(append_saved({gradients.begin(), gradients.end()}));
    return {std::make_move_iterator(results.begin()), std::make_move_iterator(results.end())};
  }

  std::shared_ptr<Operation> operation_;
  std::vector<autograd::SavedVariable> saved_;
};

}  // namespace ac
