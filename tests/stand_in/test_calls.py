"""Every function, forward and backward, through the real CUDA library's host half."""

import pytest
import torch
from harness.cases import CASE, CASES, LOOPS
from harness.stand_in import T4, cost
from harness.tensors import each, run

import activations_cuda as ac
import activations_cuda.functional as AF
from activations_cuda.ops.pointwise import catalog

pytestmark = pytest.mark.stand_in

#: A small call, an 8B Llama's MLP, its logits, and rows that are split over blocks.
SMALL, HIDDEN, LOGITS, FEW_ROWS = (8, 5, 64), (8192, 14336), (4096, 128256), (2, 70_002)

#: The most launches at language-model sizes, where that is not one each way.
LAUNCHES = {
    "log_softmax_first": 4,  # Blocks share a column of 8192.
    # Three kernels, and PyTorch's that stack the parameters and round their gradients.
    "prelu": 3,
    "learned_swish": 4,
    "learned_snake": 7,
    "learned_dynamic_tanh": 8,
    "learned_xielu": 15,
    "derivative": 3,
    "masked_softmax_additive": 10,
    "cross_entropy": 3,
    "cross_entropy_capped": 3,
    "cross_entropy_soft": 4,
    "bias_activation": 3,
    "activation_linear": 7,
    "activation_linear_gated": 5,
    "binary_loss": 7,
    "token_log_probs": 63,
    "distillation_loss": 8,
    "linear_cross_entropy": 10,
    "linear_cross_entropy_capped": 10,
    "linear_token_log_probs": 71,
    "linear_distillation_loss": 17,
}
#: The most memory, in units of the first input, where that is well under stock's.
PEAKS = {
    "cross_entropy": 1,
    "cross_entropy_capped": 1,
    "cross_entropy_soft": 1,
    "softmax": 2,
    "masked_softmax_causal": 2,
    "swiglu": 3,
    "geglu_packed": 1.5,
    "swiglu_gpt_oss": 1.5,
    "bias_activation": 2,
    "activation_linear_gated": 3,
}


def count_extra_bytes(name, row_count, column_count):
    """What a case allocates beyond stock's peak. It is zero for all but these."""
    if name in catalog.TABLE and catalog.TABLE[name].saves == "mask":
        # One bit for each element. It replaces the input, which this test's caller keeps alive.
        return row_count * column_count // 8
    if name == "log_softmax_first":
        return 16 * column_count  # The partial sums of the blocks that share a column.
    if name.startswith(("linear_cross_entropy", "linear_token_log_probs")):
        return row_count  # A boolean for each token: whether it is ignored.
    return 0


def steps(case, shape, dtype=torch.bfloat16, device="cuda:0"):
    """Forward and backward of ours and of stock's, on tensors that were never on the host."""
    with torch.cuda.device(device), torch.device(device):
        inputs = case.inputs(shape, dtype)
        upstream = case.upstream(inputs)
    assert ac.backend_for(inputs[0]) == "native"
    return [lambda f=f: run(f, *inputs, upstream=upstream) for f in (case.ours, case.stock)]


def test_the_stand_in_sees_launches_syncs_and_memory(device):
    x = torch.empty(2**28, device=device)
    step_cost = cost(lambda: AF.relu(x)[0].item())
    assert len(step_cost.ours) == 1 and step_cost.launches[1].name == "cudaMemcpyAsync"
    assert step_cost.syncs == ["cudaStreamSynchronize"] and step_cost.peak_bytes == x.nbytes


@each("shape", [SMALL, HIDDEN, LOGITS, FEW_ROWS])
@each("case", CASES)
def test_all_work_goes_to_the_current_stream_of_the_inputs_device_without_a_sync(case, shape):
    stream = torch.cuda.Stream("cuda:1")
    ours, _ = steps(case, shape, device="cuda:1")
    with torch.cuda.stream(stream), torch.cuda.device(0):
        step_cost = cost(torch.autograd.set_multithreading_enabled(True)(ours))
    assert {(launch.device, launch.stream) for launch in step_cost.launches} == {
        (1, stream.cuda_stream)
    }
    assert step_cost.syncs == []


@each("shape", [HIDDEN, LOGITS])
@each("case", CASES)
def test_launches(case, shape):
    step_cost = cost(steps(case, shape)[0])
    assert len(step_cost.launches) <= LAUNCHES.get(case.name, 2), step_cost.launches
    assert step_cost.ours


@each("shape", [HIDDEN, LOGITS])
@each("case", CASES)
def test_peak_memory_is_at_most_stocks_plus_listed_bytes(case, shape):
    ours, stock = (cost(step).peak_bytes for step in steps(case, shape))
    assert ours <= stock + count_extra_bytes(case.name, *shape)
    if case.name in PEAKS:
        input_bytes = 2 * shape[0] * shape[1]
        limit = (PEAKS[case.name] + 0.01) * input_bytes  # 1% for statistics and partial sums.
        if "linear" in case.name:  # Recent releases of torch allocate cuBLAS's workspace per call.
            matrix = torch.empty(8, 8, dtype=torch.bfloat16, device="cuda")
            limit += cost(lambda: matrix @ matrix).peak_bytes
        assert ours <= limit


@each("kernels", ["native", "triton"])
@each("shape", [(4, 2**21), (24, 2**19), (100, 70_002), (2, 2**19, 4)])
@each("name", ["bias_activation", "prelu", "learned_snake", "learned_dynamic_tanh", "binary_loss"])
def test_peak_memory_with_few_rows_and_many_channels(name, shape, kernels):
    both = steps(CASE[name], shape)
    with ac.use_backend(kernels):
        ours, stock = (cost(step).peak_bytes for step in both)
    assert ours <= stock


@each("kernels", ["native", "triton"])
@each("shape", [(1, 2**23), FEW_ROWS])
@each("name", ["bias_activation", "prelu"])
def test_peak_memory_with_a_row_or_two(name, shape, kernels):
    both = steps(CASE[name], shape)
    with ac.use_backend(kernels):
        ours, stock = (cost(step).peak_bytes for step in both)
    assert ours <= stock


@each("case", LOOPS)
def test_a_step_can_be_captured_in_a_graph(case):
    ours, _ = steps(case, FEW_ROWS)
    expected = cost(ours).ours
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        captured, stream = cost(ours, warm_up=False).ours, torch.cuda.current_stream().cuda_stream
    assert captured == [launch._replace(stream=stream) for launch in expected]


@each("dtype", [torch.float16, torch.float32])
@each("case", LOOPS)
def test_kernels_launch_on_a_t4(case, dtype):
    step_cost = cost(steps(case, SMALL, dtype, T4)[0])
    assert step_cost.ours and {launch.device for launch in step_cost.launches} == {T4.index}


@each("name", ["gelu", "swiglu", "softmax", "cross_entropy"])
def test_triton_compiles_and_launches_on_the_inputs_device(name):
    stream = torch.cuda.Stream("cuda:1")
    ours, _ = steps(CASE[name], (64, 512), device="cuda:1")
    with ac.use_backend("triton"), torch.cuda.stream(stream), torch.cuda.device(0):
        step_cost = cost(ours)
    assert {(launch.device, launch.stream) for launch in step_cost.launches} == {
        (1, stream.cuda_stream)
    }
    assert not step_cost.ours and not step_cost.syncs
    assert sum(launch.name.startswith("activations_") for launch in step_cost.launches) >= 2
