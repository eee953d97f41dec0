// Records the operators that a Python function calls, and replays them without Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "eager/signature.h"

namespace ac {

// A slot is the index of a tensor in a run: first the arguments, then each step's results.
using Slots = std::vector<int>;
constexpr int kNoSlot = -1;

inline Tensors gather_tensors(const Tensors& tensors, const Slots& slots) {
  Tensors gathered;
  for (const int slot : slots) gathered.push_back(slot == kNoSlot ? Tensor() : tensors[slot]);
  return gathered;
}

class Program {
 public:
  struct Step {
    // Appends its results to the tensors.
    std::function<void(Tensors&)> run;
    // The slots that no later step reads. Freeing them keeps the peak memory at most Python's.
    Slots freed;
  };

  // Returns nothing if a kernel failed to allocate. The stable ABI drops that error's type, so the
  // caller repeats the call in Python, which raises `torch.OutOfMemoryError`.
  std::optional<Tensors> run(Tensors tensors) const {
    try {
      for (const Step& step : steps) {
        step.run(tensors);
        for (const int slot : step.freed) tensors[slot].reset();
      }
    } catch (const std::bad_alloc&) {
      return std::nullopt;
    }
    return gather_tensors(tensors, results);
  }

  std::vector<Step> steps;
  Slots results;
};

// One call through the dispatcher.
struct OperatorCall {
  struct TensorArgument {
    size_t index;
    Slots slots;
    bool is_list;
  };

  void operator()(Tensors& tensors) const {
    torch::jit::Stack stack = constants;
    for (const auto& [index, slots, is_list] : tensor_arguments) {
      if (is_list) {
        stack[index] = at::TensorList(gather_tensors(tensors, slots));
      } else {
        stack[index] = tensors[slots[0]];
      }
    }
    const at::AutoGradMode grad_mode(is_grad_enabled);
    handle.callBoxed(stack);
    append_tensors(stack, tensors);
  }

  // Returns whether `values` holds only tensors and lists of them.
  static bool append_tensors(c10::ArrayRef<c10::IValue> values, Tensors& tensors) {
    for (const c10::IValue& value : values) {
      if (value.isTensor()) {
        tensors.push_back(value.toTensor());
      } else if (!value.isTensorList() || !append_tensors(value.toListRef(), tensors)) {
        return false;
      }
    }
    return true;
  }

  c10::OperatorHandle handle;
  bool is_grad_enabled;
  // Every argument, with None at the indices of `tensor_arguments`.
  torch::jit::Stack constants;
  std::vector<TensorArgument> tensor_arguments;
};

// While it exists, it observes this thread's outermost operator calls through the profiler's
// callbacks. Unlike a dispatch mode, those do not change what the observed code does.
//
// The recording is invalid if the code reads a tensor's value, uses a tensor of unknown origin, or
// enters an `autograd.Function`.
class Recorder {
 public:
  // Hides the operators that run during its lifetime from `recorder`.
  struct Pause {
    explicit Pause(Recorder& recorder) : recorder(recorder) { ++recorder.depth_; }
    ~Pause() { --recorder.depth_; }
    Recorder& recorder;
  };

  explicit Recorder(const Tensors& arguments) {
    for (const Tensor& tensor : arguments) add_slot(tensor);
    callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(on_enter, on_exit)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}));
    current = this;
  }

  ~Recorder() {
    current = nullptr;
    at::removeCallback(callback_);
  }

  static inline thread_local Recorder* current = nullptr;
  // How many of the recorded operators are kernels of this package, and how many of those ran in
  // an operation's forward.
  int kernel_count = 0, operation_kernel_count = 0;

  bool is_paused() const { return depth_ > 0; }
  void invalidate() { is_valid_ = false; }

  // The slots of `tensors`, which the next step reads.
  Slots read_slots(at::TensorList tensors) {
    Slots slots;
    for (const Tensor& tensor : tensors) {
      int slot = tensor.defined() ? int(slots_.size()) - 1 : kNoSlot;
      while (slot >= 0 &&
             slots_[slot].tensor._unsafe_get_target() != tensor.unsafeGetTensorImpl()) {
        --slot;
      }
      if (slot >= 0) slots_[slot].last_step = program_.steps.size();
      if (slot < 0 && tensor.defined()) invalidate();
      slots.push_back(slot);
    }
    return slots;
  }

  void add_step(std::function<void(Tensors&)> run) { program_.steps.push_back({std::move(run)}); }

  // Returns null if the recording is invalid.
  std::shared_ptr<const Program> finish(at::TensorList results) {
    program_.results = read_slots(results);
    if (!is_valid_) return nullptr;
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      const size_t last_step = slots_[slot].last_step;
      if (last_step < program_.steps.size()) program_.steps[last_step].freed.push_back(slot);
    }
    return std::make_shared<const Program>(std::move(program_));
  }

 private:
  struct Slot {
    // A weak reference frees the tensor's memory on time, and prevents the reuse of its address.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    size_t last_step;
  };

  void add_slot(const Tensor& tensor) {
    slots_.push_back({decltype(Slot::tensor)(tensor.getIntrusivePtr()), program_.steps.size()});
  }

  static std::unique_ptr<at::ObserverContext> on_enter(const at::RecordFunction& event) {
    if (current && current->depth_++ == 0) current->record_arguments(event);
    return nullptr;
  }

  static void on_exit(const at::RecordFunction& event, at::ObserverContext*) {
    if (current && --current->depth_ == 0 && current->is_valid_) current->record_results(event);
  }

  void record_arguments(const at::RecordFunction& event) {
    const auto name = event.operator_name();
    const auto handle = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    // `torch.tensor` fills its result outside the dispatcher, and then calls `lift_fresh`.
    if (!handle || name->name == "aten::lift_fresh") return invalidate();
    kernel_count += name->name.starts_with("activations_cuda::");
    call_ = OperatorCall{*handle, at::GradMode::is_enabled()};
    for (const c10::IValue& value : event.inputs()) {
      Tensors tensors;
      const bool is_tensors = OperatorCall::append_tensors(value, tensors);
      if (is_tensors && !(value.isTensor() && is_constant(tensors[0]))) {
        call_->tensor_arguments.push_back(
            {call_->constants.size(), read_slots(tensors), value.isList()});
        call_->constants.emplace_back();
      } else {
        if (value.isList() && !value.isIntList()) invalidate();
        call_->constants.push_back(value);
      }
    }
  }

  // An absent tensor, or a Python number that an operator received as a tensor.
  static bool is_constant(const Tensor& tensor) {
    return !tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number();
  }

  void record_results(const at::RecordFunction& event) {
    const c10::FunctionSchema& schema = call_->handle.schema();
    const auto& arguments = call_->tensor_arguments;
    Tensors results;
    if (event.outputs().size() != schema.returns().size()) return invalidate();  // It raised.
    if (!OperatorCall::append_tensors(event.outputs(), results)) {
      if (!arguments.empty()) invalidate();  // `item`, as opposed to `promote_types`.
      return;
    }
    if (results.size() == 1 && results[0].is_meta()) return;  // It only computes strides.
    if (!std::ranges::all_of(results, Signature::is_plain)) return invalidate();
    const bool is_identity = results.size() == 1 && !schema.is_mutable() && !arguments.empty() &&
                             !arguments[0].is_list &&
                             slots_[arguments[0].slots[0]].tensor._unsafe_get_target() ==
                                 results[0].unsafeGetTensorImpl();
    if (is_identity) return;  // Such as a cast to the same dtype.
    for (const Tensor& tensor : results) add_slot(tensor);
    add_step(std::move(*call_));
  }

  const at::RecordFunctionGuard enable_callbacks_;
  at::CallbackHandle callback_;
  int depth_ = 0;
  bool is_valid_ = true;
  std::vector<Slot> slots_;
  std::optional<OperatorCall> call_;
  Program program_;
};

// The program of each signature, or null if its recording was invalid.
class ProgramCache {
 public:
  using Entry = std::shared_ptr<const Program>;

  explicit ProgramCache(size_t capacity) : capacity_(capacity) {}

  std::optional<Entry> find(const Signature& signature) {
    const std::lock_guard lock(mutex_);
    const auto entry = entries_.find(signature);
    return entry == entries_.end() ? std::nullopt : std::optional(entry->second);
  }

  void insert(const Signature& signature, Entry program) {
    Entries evicted;  // Outlives the lock, because freeing a program may acquire the GIL.
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= capacity_) evicted.swap(entries_);
    entries_.try_emplace(signature, std::move(program));
  }

 private:
  using Entries = std::unordered_map<Signature, Entry, Signature::Hash>;

  const size_t capacity_;
  std::mutex mutex_;
  Entries entries_;
};

}  // namespace ac
