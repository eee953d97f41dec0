"""What only a GPU can show: streams, graphs, devices, and no waiting for the host."""

import pytest
import torch
from harness.cases import CASE, LOOPS
from harness.process import run_python
from harness.tensors import assert_near, assert_same, each, randn, run

import activations_cuda as ac
import activations_cuda.functional as AF

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("backend")]

#: Wide rows and many rows bring in the kernels that need scratch memory.
each_shape = each("shape", [(8, 5, 64), (2, 70_002), (3000, 34)])


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@each_shape
@each("case", LOOPS)
def test_no_host_synchronization(case, shape):
    inputs = case.inputs(shape)
    expected = run(case.ours, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run(case.ours, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(actual, expected)


@each("case", LOOPS)
def test_kernels_run_on_the_current_stream(case):
    x, *others = case.inputs((8, 5, 64))
    expected, delayed_input, stream = (
        run(case.ours, x, *others),
        torch.zeros_like(x),
        torch.cuda.Stream(),
    )
    for delay in (0, 100_000_000):  # The first pass fills the stream's pool: allocating can wait.
        delayed_input.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(delay)  # A kernel on another stream would read the zeros.
            actual = run(case.ours, delayed_input.copy_(x), *others)
        torch.cuda.synchronize()
        assert_near(actual, expected)
        del actual


def capture_graph(step):
    """A graph of `step()`, and the tensors that each replay fills."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        results = step()
    return graph, results


@each_shape
@each("case", LOOPS)
def test_a_graph_replays_forward_and_backward(case, shape):
    inputs = case.inputs(shape)
    graph, results = capture_graph(lambda: run(case.ours, *inputs))
    for _ in range(2):
        for static, fresh in zip(inputs, case.inputs(shape), strict=True):
            static.copy_(fresh)
        graph.replay()
        assert_near(results, run(case.ours, *inputs))


def test_each_replay_draws_a_new_mask():
    x, masks = randn(64, 512), []
    graph, (y, dx) = capture_graph(
        lambda: run(lambda x: AF.bias_activation(x, activation="sigmoid", dropout=0.5), x)
    )
    for _ in range(2):
        graph.replay()
        assert_same(dx == 0, y == 0)
        masks.append(y == 0)
    assert 0.48 < (masks[0] == masks[1]).float().mean() < 0.52


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each("case", LOOPS)
def test_kernels_run_on_the_device_of_their_tensors(case):
    inputs = case.inputs()
    actual = run(case.ours, *(x.to("cuda:1") for x in inputs))
    assert torch.cuda.current_device() == 0
    assert_near(actual, [x.to("cuda:1") for x in run(case.ours, *inputs)])


@each("name", ["prelu", "swiglu", "bias_activation", "cross_entropy", "masked_softmax_additive"])
def test_an_operand_on_the_cpu_is_refused(name):
    x, other = CASE[name].inputs()
    with pytest.raises(RuntimeError, match=r"device.*cpu"):
        CASE[name].ours(x, other.cpu())


def test_a_raw_operator_refuses_an_operand_on_the_cpu(native_backend):
    x = randn(8)
    assert ac.backend_for(x) == "native"
    with pytest.raises((RuntimeError, ValueError)):
        torch.ops.activations_cuda.activate_backward(x.cpu(), x, "relu", 0.0, 0.0, 0.0)


def test_a_bad_label_is_a_device_side_assertion(backend):
    process = run_python(
        """
        AF.cross_entropy(torch.ones(2, 5, device="cuda"), torch.tensor([0, 5], device="cuda"))
        torch.cuda.synchronize()
        """,
        ACTIVATIONS_CUDA_BACKEND=backend,
    )
    assert "device-side assert" in process.stderr
