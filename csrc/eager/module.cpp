// Eager calls without Python: the first call of each signature is recorded, and later calls replay
// it. activations_cuda/dispatch/eager.py loads this module.
#include "eager/node.h"

namespace ac {
namespace {

// An entry takes about 3 KiB with its backward. The cache is never destroyed, since it would
// outlive the interpreter.
ProgramCache& forward_programs = *new ProgramCache(4096);

// A CPU kernel on fewer elements takes a few microseconds, so it keeps the GIL.
constexpr int64_t kReleaseGilElementCount = 4096;

// A recording takes three times as long as a call in Python. In a program whose shapes never repeat
// it is wasted, so after the first misses only one in each interval is recorded.
constexpr int64_t kAlwaysRecordedMissCount = 256;
int64_t recording_interval = 16, miss_count = 0;

bool should_record_miss() {
  return ++miss_count <= kAlwaysRecordedMissCount || miss_count % recording_interval == 0;
}

// Returns the previous interval. Tests set it to 1, so that every first call is recorded.
int64_t set_recording_interval(int64_t interval) {
  TORCH_CHECK_VALUE(interval > 0, "interval must be positive, got ", interval);
  return std::exchange(recording_interval, interval);
}

PyObject* record_call(PyObject* function, PyObject* arguments, const Signature& signature,
                      const Tensors& tensors) {
  Recorder recorder(tensors);
  auto result = py::reinterpret_steal<py::object>(PyObject_Call(function, arguments, nullptr));
  if (!result) return nullptr;
  // A kernel outside any operation is the probe of a library, which only the first call runs.
  if (recorder.kernel_count != recorder.operation_kernel_count) return result.release().ptr();
  ProgramCache::Entry program;
  if (recorder.kernel_count > 0 && THPVariable_CheckExact(result.ptr())) {
    program = recorder.finish(THPVariable_Unpack(result.ptr()));
  }
  forward_programs.insert(signature, std::move(program));
  return result.release().ptr();
}

std::optional<Tensors> replay_call(const Program& program, Tensors tensors) {
  std::optional<py::gil_scoped_release> released_gil;
  if (!tensors[0].is_cpu() || tensors[0].numel() >= kReleaseGilElementCount) released_gil.emplace();
  try {
    return program.run(std::move(tensors));
  } catch (const std::out_of_range& error) {  // torch 2.11 would raise it as a RuntimeError.
    C10_THROW_ERROR(IndexError, error.what());
  }
}

// `call(function, arguments)` returns `function(*arguments)`. It is not bound by pybind11, whose
// argument parsing would be a tenth of a small call.
PyObject* call(PyObject*, PyObject* const* parameters, Py_ssize_t parameter_count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(parameter_count == 2 && PyTuple_Check(parameters[1]),
                   "call takes a function and a tuple of its arguments");
  PyObject *function = parameters[0], *arguments = parameters[1];
  Signature signature;
  Tensors tensors;
  signature.add_words(reinterpret_cast<intptr_t>(function));
  bool is_supported = !Recorder::current && signature.add_thread_state();
  for (Py_ssize_t i = 0; is_supported && i < PyTuple_GET_SIZE(arguments); ++i) {
    is_supported = signature.add_object(PyTuple_GET_ITEM(arguments, i), tensors);
  }
  if (is_supported && !tensors.empty()) {
    const auto program = forward_programs.find(signature);
    if (!program && should_record_miss()) {
      Py_INCREF(function);  // Its address is in the signature, so no other function may reuse it.
      return record_call(function, arguments, signature, tensors);
    }
    if (program && *program) {
      auto results = replay_call(**program, std::move(tensors));
      if (results) return THPVariable_Wrap(std::move(results->front()));
    }
  }
  return PyObject_Call(function, arguments, nullptr);
  END_HANDLE_TH_ERRORS
}

bool is_recording() { return Recorder::current && !Recorder::current->is_paused(); }

// Runs an `EagerCall` inside the function that is being recorded, and returns its results.
py::object record_operation(const py::object& eager_call, const py::tuple& input_objects) {
  TORCH_CHECK(is_recording(), "record_operation requires is_recording()");
  Recorder& recorder = *Recorder::current;
  py::tuple outputs;
  {
    const at::NoGradGuard no_grad;
    const int previous_count = recorder.kernel_count;
    outputs = eager_call.attr("run_forward")(*input_objects);
    recorder.operation_kernel_count += recorder.kernel_count - previous_count;
  }
  const Tensors inputs = unpack_tensors(input_objects), results = unpack_tensors(outputs[0]),
                saved = unpack_tensors(outputs[1]);
  const auto operation = std::make_shared<Operation>(eager_call);
  if (operation->is_in_place || autograd::compute_requires_grad(at::TensorList(inputs))) {
    recorder.add_step([operation, inputs = recorder.read_slots(inputs),
                       results = recorder.read_slots(results),
                       saved = recorder.read_slots(saved)](Tensors& tensors) {
      OperationBackward::attach(operation, gather_tensors(tensors, inputs),
                                gather_tensors(tensors, results), gather_tensors(tensors, saved));
    });
    const Recorder::Pause pause(recorder);  // Saved-tensor hooks run their own operators.
    OperationBackward::attach(operation, inputs, results, saved);
  }
  return outputs[0];
}

PyMethodDef methods[] = {
    {"call", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL, nullptr},
    {},
};

}  // namespace
}  // namespace ac

PYBIND11_MODULE(eager, module) {
  if (PyModule_AddFunctions(module.ptr(), ac::methods) < 0) throw py::error_already_set();
  module.def("is_recording", ac::is_recording);
  module.def("set_recording_interval", ac::set_recording_interval);
  module.def("record_operation", torch::wrap_pybind_function(ac::record_operation));
}
