"""The C++ module: a replayed call runs no Python, and behaves as the Python path does."""

import contextlib
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness.cases import CASE, CASES, Case
from harness.memory import peak_bytes
from harness.tensors import assert_same, each, gradients, leaf, leaves, rand, randint, randn, run
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import activations_cuda as ac
import activations_cuda.functional as AF
from activations_cuda.diagnostics import installation
from activations_cuda.dispatch import call_cached, eager

pytestmark = pytest.mark.usefixtures("native_backend")


def create_in_place_case(name, select=lambda x: x):
    def call(function, x):
        y = x * 1
        function(select(y), inplace=True)
        return y

    label = f"{name}_in_place" + ("" if select(torch.ones(2)).numel() == 2 else "_on_view")
    return Case(label, partial(call, getattr(AF, name)), partial(call, getattr(F, name)))


def create_case(name, function, others=lambda x: ()):
    return Case(name, function, None, others)


UNCACHED = ("linear", "derivative", "token_log_probs", "distillation")
REPLAYED = [
    *[case for case in CASES if not any(word in case.name for word in UNCACHED)],
    *[create_in_place_case(name) for name in ("relu", "leaky_relu", "elu", "silu")],
    *[create_in_place_case(name, lambda x: x[1:]) for name in ("relu", "leaky_relu", "silu")],
    create_case("mask_transposed", lambda x: AF.relu6(x.mT)),
    create_case("snake_shared_parameter", AF.snake, lambda x: [rand(3) + 1]),
    create_case("dropout", partial(AF.bias_activation, activation="gelu", dropout=0.5)),
    create_case("sink", lambda x, sink: AF.masked_softmax(x, sink=sink), lambda x: [randn(2)]),
    create_case("soft_target_gradient", AF.cross_entropy, lambda x: [rand(*x.shape)]),
    create_case(
        "unbatched_loss", lambda x, y: AF.cross_entropy(x[0, 0], y), lambda x: [randint(4)]
    ),
    create_case(
        "weighted_binary_loss",
        lambda x, *others: AF.binary_cross_entropy_with_logits(
            x, *[other.detach() for other in others[:2]], pos_weight=others[2].detach()
        ),
        lambda x: [rand(*x.shape), rand(4), rand(3, 1)],
    ),
]
#: One case for each way of saving tensors.
NODE_CASES = [
    case
    for case in REPLAYED
    if case.name in ("gelu", "relu", "leaky_relu", "swiglu", "softmax", "cross_entropy", "sink")
    or case.name in ("elu_in_place", "leaky_relu_in_place", "relu_in_place_on_view")
]


def use_python_path():
    return mock.patch.object(eager, "module", None)


def list_python_calls(call):
    """The result of `call`, and the functions of any `operation.py` that it ran on this thread."""
    names = []

    def record(frame, event, _):
        if event == "call" and Path(frame.f_code.co_filename).name == "operation.py":
            names.append(frame.f_code.co_qualname)

    sys.setprofile(record)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return call(), names
    finally:
        sys.setprofile(None)


def assert_paths_agree(call):
    """Compares the Python path with a recording and a replay. Returns the replay's Python calls."""

    def call_seeded():
        torch.manual_seed(1)
        return call()

    with use_python_path():
        expected = call_seeded()
    assert_same(call_seeded(), expected)
    actual, python_calls = list_python_calls(call_seeded)
    assert_same(actual, expected)
    return python_calls


def test_module_is_built():
    assert eager.module is not None, eager.unavailable_reason
    assert "eager calls: C++" in installation.describe()


@each("case", REPLAYED)
@each("dtype", [torch.float32, torch.bfloat16])
def test_replay_runs_no_python_and_gives_the_same_bits(case, dtype):
    def create_inputs():
        return [x.to(dtype) if x.is_floating_point() else x for x in case.inputs()]

    run(case.ours, *(inputs := create_inputs()), upstream=case.upstream(inputs))
    inputs = create_inputs()  # A replay must not reuse the recording's values.
    upstream = case.upstream(inputs)
    assert assert_paths_agree(lambda: run(case.ours, *inputs, upstream=upstream)) == []
    assert assert_paths_agree(lambda: case.ours(*inputs)) == []


@each("case", NODE_CASES)
def test_double_backward(case):
    inputs = leaves(case.inputs())

    def differentiate_twice():
        y = case.ours(*inputs)
        first = gradients(y.square().sum(), inputs, None, create_graph=True)
        return gradients(sum(gradient.square().sum() for gradient in first), inputs, None)

    assert_paths_agree(differentiate_twice)


@each("case", NODE_CASES)
def test_batched_and_expanded_gradients(case):
    inputs = leaves(case.inputs())
    upstream = torch.stack([case.upstream(inputs) for _ in range(2)])
    assert_paths_agree(
        lambda: gradients(case.ours(*inputs), inputs, upstream, is_grads_batched=True)
    )
    assert_paths_agree(lambda: gradients(case.ours(*inputs).sum(), inputs, None))


@each("case", NODE_CASES)
def test_saved_tensor_hooks_see_the_same_tensors(case):
    inputs = case.inputs()

    def run_with_hooks():
        packed = []

        def pack(x):
            AF.tanh(torch.ones(2))  # The hook's own operators are not part of the recording.
            packed.append(x.detach().clone())
            return packed[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            return *run(case.ours, *inputs), *packed

    assert_paths_agree(run_with_hooks)


@each("case", NODE_CASES)
@each("use_reentrant", [False, True])
def test_checkpoint(case, use_reentrant):
    inputs = case.inputs()

    def run_checkpointed():
        variables = leaves(inputs)
        checkpoint(case.ours, *variables, use_reentrant=use_reentrant).square().sum().backward()
        return [x.grad for x in variables]

    assert_paths_agree(run_checkpointed)


@pytest.mark.slow
def test_compiled_autograd_has_one_graph():
    inputs = [case.inputs() for case in NODE_CASES]

    def run_step(context):
        variables = [leaves(tensors) for tensors in inputs]
        loss = sum(c.ours(*x).square().sum() for c, x in zip(NODE_CASES, variables, strict=True))
        with context:
            loss.backward()
        return [x.grad for tensors in variables for x in tensors]

    expected = run_step(contextlib.nullcontext())
    torch.compiler.reset()
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    for _ in range(2):
        actual = run_step(torch._dynamo.compiled_autograd._enable(compiler))
        torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_compiled_autograd_distinguishes_options():
    x = leaf(randn(5))
    compiler = torch.compile(backend="eager", fullgraph=True)
    for alpha in 1.0, 2.0:
        x.grad, y = None, AF.elu(x, alpha).sum()
        with torch._dynamo.compiled_autograd._enable(compiler):
            y.backward()
        torch.testing.assert_close(x.grad, run(partial(F.elu, alpha=alpha), x)[1])


def test_modified_saved_tensor_raises():
    for _ in range(2):
        x = leaf(randn(5)) * 1
        y = AF.gelu(x)
        with torch.no_grad():
            AF.relu(x, inplace=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_second_backward_requires_retain_graph():
    y = AF.gelu(leaf(randn(5))).sum()
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        y.backward()


@each("select", [lambda x: x, lambda x: x[:], lambda x: (x * 1).chunk(1)[0]])
def test_in_place_call_on_a_leaf_or_chunk_raises_before_writing(select):
    x = leaf(-rand(5))
    for allowed in x * 1, (x * 1)[:]:
        AF.relu(allowed, inplace=True)
    argument = select(x)
    with pytest.raises(RuntimeError, match=r"in-?place"):
        AF.relu(argument, inplace=True)
    assert (argument.detach() < 0).all()


@pytest.mark.cpu
def test_replay_checks_labels():
    x, target = randn(2, 3), torch.tensor([0, 1])
    AF.cross_entropy(x, target)
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        AF.cross_entropy(x, target + 2)


def test_signature_distinguishes_aliased_arguments_and_constants():
    x, up = randn(4, 6), randn(4, 6)
    assert_paths_agree(lambda: [*run(lambda x: AF.swiglu(x, x), x), *run(AF.swiglu, x, up)])
    assert_paths_agree(lambda: [AF.threshold(x, 0.5, value) for value in (1, 1.0, True, 2.0)])
    assert_paths_agree(lambda: [AF.gelu(x, approximate) for approximate in ("none", "tanh")])


def test_signature_distinguishes_autocast_and_grad_modes(device):
    x, weight = leaf(randn(4, 6)), leaf(rand(6))

    def run_in_each_mode():
        modes = [torch.autocast(device.type, dtype) for dtype in (torch.bfloat16, torch.float16)]
        results = []
        for mode in *modes, torch.no_grad(), torch.inference_mode(), contextlib.nullcontext():
            with mode:
                y = AF.prelu(x, weight)
            results += [y, y.requires_grad, y.is_inference()]
        return results

    assert assert_paths_agree(run_in_each_mode) == []


def test_use_backend_overrides_a_recording():
    x = leaf(randn(5))
    AF.relu(x)
    with ac.use_backend("reference"):
        assert AF.relu(x).grad_fn.name() == "ReluBackward0"
    assert AF.relu(x).grad_fn.name() == "ActivateSavingOutputBackward"


def test_modes_see_a_call_that_was_recorded_without_them():
    x, names = leaf(randn(5)), []

    def record(self, func, types, args=(), kwargs=None):
        names.append(func.__name__)
        return func(*args, **kwargs or {})

    run(AF.gelu, x)
    with type("Mode", (TorchFunctionMode,), {"__torch_function__": record})():
        AF.gelu(x)
    assert names == ["activate"]
    y = AF.gelu(x)
    with type("Mode", (TorchDispatchMode,), {"__torch_dispatch__": record})():
        AF.gelu(x), y.backward(torch.ones_like(y))
    assert {"activate.default", "activate_backward.default"} <= set(names)


def test_forward_ad_after_a_recording():
    x = randn(5)
    AF.tanh(x)
    with forward_ad.dual_level():
        y = AF.tanh(forward_ad.make_dual(x, torch.ones_like(x)))
        torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, 1 - x.tanh().square())


def test_profiler_sees_kernels_and_nodes():
    x = randn(3, 11)
    for _ in range(2):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            run(AF.mish, x)
        events = {event.name: event for event in profiler.events()}
        assert {"activations_cuda::activate", "activations_cuda::activate_backward"} <= set(events)
        assert events["Activate"].sequence_nr == events["ActivateBackward"].sequence_nr


def scale_by_item(x):
    return AF.gelu(x * x.sum().item())


def scale_by_new_tensor(x):
    return AF.gelu(x * torch.tensor(2.0))


OFFSETS = []


def add_global_tensor(x):
    return AF.gelu(x + OFFSETS[-1])


@each("function", [scale_by_item, scale_by_new_tensor, add_global_tensor])
def test_function_that_uses_values_outside_its_operators_is_not_replayed(function):
    counted = mock.Mock(wraps=function)
    for _ in range(2):
        OFFSETS[:] = [x := randn(5)]
        assert_same(call_cached(counted, x.clone()), function(x))
    assert counted.call_count == 2


@each("name", ["leaky_relu", "cross_entropy_capped", "masked_softmax_additive"])
def test_peak_memory_is_that_of_the_python_path(name):
    call = partial(run, CASE[name].ours, *CASE[name].inputs((8, 16, 34), torch.bfloat16))
    with use_python_path():
        expected = peak_bytes(call)
    assert max(peak_bytes(call), peak_bytes(call)) <= expected


def test_result_and_saved_input_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        for _ in range(2):
            x = leaf(randn(13)) * 1
            y = AF.softmax(AF.gelu(x), 0)
            storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, y)]
            del x, y
            assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()


def test_long_chain_of_nodes_is_freed_without_recursion():
    def build_and_free():
        y = leaf(randn(1))
        for _ in range(20_000):
            y = AF.relu(y)
        return y.grad_fn.name()

    previous_size = threading.stack_size(2**19)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(build_and_free)
    threading.stack_size(previous_size)
    assert future.result() == "ActivateSavingOutputBackward"


@pytest.mark.slow
def test_threads_replay_while_the_cache_is_evicted():
    x = randn(5000)

    def check_slopes(first):
        for slope in range(first, first + 1100):
            for _ in range(2):
                y, dx = run(partial(AF.leaky_relu, negative_slope=slope), x)
            assert (y.min(), dx.max()) == (x.min() * slope, slope)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_slopes, range(1, 4400, 1100)))


def test_calls_that_never_repeat_are_rarely_recorded():
    x, previous_interval = leaf(randn(3)), eager.module.set_recording_interval(16)
    try:
        nodes = [AF.softplus(x, 1.0, 100.0 + index).grad_fn for index in range(256 + 32)]
        repeated = [AF.softplus(x, 1.0, 99.0).grad_fn for _ in range(16)]
    finally:
        eager.module.set_recording_interval(previous_interval)
    assert sum(not isinstance(node, BackwardCFunction) for node in nodes[256:]) == 2
    assert not isinstance(repeated[-1], BackwardCFunction)


def test_module_for_another_torch_is_not_loaded(tmp_path):
    (tmp_path / "eager.torch-2.0.so").touch()
    module, reason = eager.load_module(tmp_path / eager.get_module_path().name)
    with mock.patch.multiple(eager, module=module, unavailable_reason=reason):
        text = installation.describe()
    assert "eager calls: Python" in text and "only eager.torch-2.0.so was built" in text
    assert "build_ext --inplace" in text or "pip install" in text


def test_corrupt_module_is_reported(tmp_path):
    (path := tmp_path / eager.get_module_path().name).touch()
    module, reason = eager.load_module(path)
    assert module is None and "does not load" in reason
