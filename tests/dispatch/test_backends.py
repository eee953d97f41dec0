"""Choosing a backend, and what falls back to the reference."""

import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from harness.cases import CASES
from harness.memory import peak_bytes
from harness.process import run_python
from harness.tensors import assert_near, each, gradients, leaves, randint, randn, run
from torch.profiler import ProfilerActivity, profile

import activations_cuda as ac
import activations_cuda.functional as AF


def raw_operators(call):
    """The names of the native kernels that `call()` runs."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        call()
    names = (event.name() for event in profiler.profiler.kineto_results.events())
    return {name for name in names if name.startswith("activations_cuda::")}


@each("case", [case for case in CASES if case.name != "derivative"])
def test_backward_uses_the_backend_of_forward_in_any_block(case, native_backend):
    inputs = leaves(case.inputs())

    def step():
        y = case.ours(*inputs)
        with ac.use_backend("reference"):
            gradients(y.sum(), inputs, None)

    backward = {"_backward" in name for name in raw_operators(step)}
    assert backward == ({False} if case.name == "step" else {False, True})
    with ac.use_backend("reference"):
        assert not raw_operators(step)


def test_blocks_nest_and_are_left_on_an_exception(backend):
    x = randn(1)
    with pytest.raises(KeyError), ac.use_backend("reference"):
        assert ac.backend_for(x) == "reference"
        raise KeyError
    assert ac.backend_for(x) == backend


def test_forced_backend_applies_to_other_threads():
    x, seen = randn(1), []
    with ac.use_backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(ac.backend_for(x)))
        thread.start()
        thread.join()
    assert seen == ["reference"]


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"name.*'cuda'"), ac.use_backend("cuda"):
        pass
    with pytest.raises(TypeError, match=r"tensor.*'cpu'"):
        ac.backend_for("cpu")


def test_backend_selection_by_tensor_type(backend):
    x = randn(2, 2)
    assert ac.backend_for(torch.nn.Parameter(x)) == backend
    for unusual in (x.long(), x.cfloat(), x.to("meta"), x.to_sparse()):
        assert ac.backend_for(unusual) == "reference"


def test_sparse_and_nested_tensors_work_as_in_stock(backend):
    x = randn(3, 4)
    assert_near(AF.relu(x.to_sparse()).to_dense(), x.relu())
    for layout in (torch.jagged, torch.strided):
        nested = torch.nested.nested_tensor([x, x[:2]], layout=layout)
        assert_near(AF.gelu(nested).unbind()[1], AF.gelu(x[:2]))
        assert_near(AF.softmax(nested, -1).unbind()[1], AF.softmax(x[:2], -1))


def test_the_environment_overrides_the_default():
    process = run_python(
        "print(ac.backend_for(torch.ones(1)))", ACTIVATIONS_CUDA_BACKEND="reference"
    )
    assert process.stdout.strip() == "reference", process.stderr


def test_a_misspelt_environment_variable_is_reported():
    process = run_python("", ACTIVATIONS_CUDA_BACKEND="fast")
    assert "ValueError: ACTIVATIONS_CUDA_BACKEND" in process.stderr and "'fast'" in process.stderr


def test_missing_library_warns_once_and_cannot_be_forced():
    process = run_python(
        """
        import pathlib, warnings
        ac.dispatch.native.get_library_path = lambda device_type: pathlib.Path("absent.so")
        warnings.simplefilter("always")
        print(AF.relu(torch.ones(())).item(), AF.softmax(torch.ones(()), 0).item())
        with ac.use_backend("native"):
            print("entered")
        """
    )
    assert process.stdout.split() == ["1.0", "1.0"]
    assert process.stderr.count("with its reference backend") == 1
    assert "RuntimeError: the 'native' backend is absent" in process.stderr


def test_by_default_a_frozen_output_layer_holds_its_logits_once():
    x, weight, target = randn(64, 256), randn(4096, 256), randint(4096, 64)
    peak = peak_bytes(lambda: run(lambda x: AF.linear_cross_entropy(x, weight, target), x))
    assert peak < 1.5 * 64 * 4096 * 4


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [16, 256, 257, 1024])
def test_by_default_a_fused_loss_never_needs_more_memory_than_stock(tokens):
    """Few tokens go unchunked, since a float32 gradient of the weight outweighs their logits."""
    x, weight = (randn(rows, 256, dtype=torch.bfloat16, scale=0.1) for rows in (tokens, 4096))
    target = randint(4096, tokens)

    def ours():
        loss = functools.partial(AF.linear_cross_entropy, target=target, dtype=torch.float32)
        return run(loss, x, weight)

    def stock():
        return run(lambda x, w: F.cross_entropy(F.linear(x, w).float(), target), x, weight)

    assert_near(ours(), stock())
    # Ours also keeps a copy of the input, with NaNs in its padding cleared, and their places.
    assert peak_bytes(ours) <= peak_bytes(stock) + 1.5 * x.nbytes


def test_overlapping_blocks_in_two_threads_restore_the_default():
    x, entered, may_leave = randn(1), threading.Event(), threading.Event()
    default = ac.backend_for(x)

    def second():
        with ac.use_backend("reference"):
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=second)
    with ac.use_backend("reference"):
        thread.start()
        entered.wait()
    still_open = ac.backend_for(x)
    may_leave.set()
    thread.join()
    assert (still_open, ac.backend_for(x)) == ("reference", default)
    assert default != "reference"
