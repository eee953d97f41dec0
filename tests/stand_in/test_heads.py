"""The heads on the real CUDA path, at the sizes of language models."""

from functools import partial

import pytest
import torch
from harness.heads import (
    CHUNKED_BY_HAND,
    HEAD,
    HEADS,
    SCALED_HEADS,
    SUPPORT_HEADS,
    steps,
    use_float32_logits,
)
from harness.stand_in import T4, cost
from harness.tensors import HALVES, each
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import activations_cuda as ac

pytestmark = pytest.mark.stand_in

MIB = 2**20
LLAMA_8B, SMOLLM = (8192, 4096, 128256), (4096, 576, 49152)
#: Tokens, features and classes.
SHAPES = [
    (1, 4096, 128256),
    (512, 1024, 128000),
    (512, 2048, 128256),
    (2048, 4096, 128256),
    (3000, 768, 50257),
    LLAMA_8B,
    (32768, 4096, 1000),
    (16384, 1024, 10),
]


def peaks(head, shape, dtype=torch.bfloat16, trainable="both", autocast=False, device="cuda"):
    """Ours and stock's."""
    ours, stock = (cost(step) for step in steps(head, shape, dtype, trainable, autocast, device))
    assert ours.syncs == []
    return ours.peak_bytes, stock.peak_bytes


@each("precision", ["float32", "bfloat16", "float16", "autocast"])
@each("head", [*HEADS, CHUNKED_BY_HAND[1]])
def test_the_peak_is_not_above_stocks(head, precision):
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    for shape in SHAPES:
        for trainable in ("both", "input", "weight", "nothing"):
            ours, stock = peaks(head, shape, dtype, trainable, precision == "autocast")
            # The allocator hands out a cached block whole if less than 1 MiB of it would be left.
            ids = shape[0] * (5 if "top_k" in head.name else 1)
            spare = 64 * ids + MIB + (trainable == "weight") * stock // 1000
            assert ours <= stock + spare, (shape, trainable, ours, stock)


@each("dtype", [torch.float32, torch.bfloat16])
@each("head", [SCALED_HEADS[0], *SUPPORT_HEADS])
def test_peak_memory_with_sampler_options(head, dtype):
    """A support of over a fifth of the classes may add 12 bytes an id: see docs/heads.md."""
    for shape in SHAPES:
        token_bytes = 64 + 12 * shape[2] * (head.name == "full_support")
        for trainable in ("both", "input"):
            ours, stock = peaks(head, shape, dtype, trainable)
            assert ours <= stock + token_bytes * shape[0] + MIB, (shape, trainable, ours, stock)


@each("name", ["cross_entropy", "log_probs_entropy", "forward_kl", "small_support"])
def test_peak_memory_with_float32_logits(name):
    for shape in SHAPES:
        for trainable in ("both", "input"):
            ours, stock = peaks(use_float32_logits(HEAD[name]), shape, trainable=trainable)
            assert ours <= stock + 64 * shape[0] + MIB, (shape, trainable, ours, stock)


class MatmulRecorder(TorchDispatchMode):
    """Records the dtypes of each matmul's factors and result."""

    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function.overloadpacket in (torch.ops.aten.addmm, torch.ops.aten.mm, torch.ops.aten.bmm):
            factors = [x for x in arguments if torch.is_tensor(x)][-2:]
            self.dtypes.append((*[x.dtype for x in factors], result.dtype))
        return result


@each("dtype", HALVES)
@each("name", ["cross_entropy", "log_probs", "small_support", "large_support"])
@each("token_count", [64, 4096])
def test_float32_logits_come_from_half_type_matmuls(token_count, name, dtype):
    x, weight = (torch.empty(n, 576, dtype=dtype, device="cuda") for n in (token_count, 49152))
    layer = [tensor.requires_grad_() for tensor in (x, weight, weight.new_empty(49152))]
    head = use_float32_logits(HEAD[name])
    with MatmulRecorder() as recorder:
        head.ours(*layer, *head.others(x, weight)).sum().backward()
    assert recorder.dtypes[0] == (dtype, dtype, torch.float32)
    assert {dtypes[:2] for dtypes in recorder.dtypes} == {(dtype, dtype)}


@each("name", ["cross_entropy", "log_probs", "small_support", "large_support"])
@each("device", ["cuda", T4])
def test_float32_input_with_half_type_weight(device, name):
    x = torch.empty(2048, 576, device=device, requires_grad=True)
    weight = torch.empty(49152, 576, dtype=torch.bfloat16, device=device, requires_grad=True)
    head = use_float32_logits(HEAD[name])
    others = head.others(x, weight)

    def run_step(function):
        torch.autograd.grad(function(x, weight, None, *others).sum(), [x, weight])

    with torch.cuda.device(x.device):
        ours, stock = (cost(partial(run_step, function)) for function in (head.ours, head.stock))
    assert ours.syncs == [] and ours.peak_bytes < stock.peak_bytes / 2


@each("head", [head for head in HEADS if head.sides == 1])
def test_an_8b_models_head_needs_little_beside_its_gradients(head):
    assert peaks(head, LLAMA_8B)[0] <= 1400 * MIB
    assert peaks(head, LLAMA_8B, trainable="input")[0] <= 400 * MIB


@each("trainable", ["both", "input"])
@each("dtype", [torch.float32, torch.bfloat16])
@each("name", ["log_probs", "log_probs_entropy", "forward_kl", "mixture_none"])
def test_a_small_models_head_needs_a_sixth_of_the_memory(name, dtype, trainable):
    ours, stock = peaks(HEAD[name], SMOLLM, dtype, trainable)
    assert ours <= stock / 6


@pytest.mark.parametrize(
    ("name", "shape", "trainable", "expected"),
    [
        ("cross_entropy", LLAMA_8B, "both", 4),
        ("cross_entropy", (2048, 4096, 128256), "both", 3),
        ("cross_entropy", (65536, 1024, 8192), "both", 3),
        ("cross_entropy_none", LLAMA_8B, "input", 2),
        ("log_probs_top_k", LLAMA_8B, "input", 2),
        ("log_probs_entropy", LLAMA_8B, "input", 3),
        ("log_probs_entropy", LLAMA_8B, "both", 4),
    ],
)
def test_matmuls(name, shape, trainable, expected):
    with FlopCounterMode(display=False) as counter:
        steps(HEAD[name], shape, torch.bfloat16, trainable, device="cuda")[0]()
    assert counter.get_total_flops() == expected * 2 * shape[0] * shape[1] * shape[2]


@each("dtype", HALVES)
@each("name", ["cross_entropy", "log_probs_entropy"])
@each("shape", [(16384, 256, 8192), (4096, 2048, 128256)])
def test_a_t4_sums_half_types_in_float32(shape, name, dtype):
    """Its cuBLAS has no float32 result for bfloat16 factors."""
    with torch.cuda.device(T4):
        ours, stock = peaks(HEAD[name], shape, dtype, device=T4)
    assert ours < stock * 0.7


@each("name", ["cross_entropy", "log_probs_entropy", "forward_kl"])
@each("shape", [(16384, 256, 8192), (4096, 2048, 32000)])
def test_float16_head_with_fp16_accumulation_allowed(shape, name):
    """With that flag, `addmm` rejects a float32 result for float16 factors."""
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        ours, stock = peaks(HEAD[name], shape, torch.float16)
        assert torch.backends.cuda.matmul.allow_fp16_accumulation
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert ours < stock


class Products(TorchDispatchMode):
    """Records the operands of each elementwise product."""

    def __init__(self):
        super().__init__()
        self.operands = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket in (torch.ops.aten.mul, torch.ops.aten.mul_):
            self.operands.append([x for x in arguments if torch.is_tensor(x)])
        return function(*arguments, **options or {})


@each("trainable", ["both", "input"])
@each("name", ["cross_entropy", "log_probs_top_k", "forward_kl"])
def test_the_upstream_gradient_is_never_rounded_to_a_half_type(name, trainable):
    """CUDA multiplies in the promoted type, and a 0-d float32 factor promotes nothing."""
    with Products() as products:
        steps(HEAD[name], SMOLLM, torch.bfloat16, trainable, device="cuda")[0]()
    scaled = [pair for pair in products.operands if pair[0].dtype == torch.bfloat16]
    assert scaled and {torch.result_type(*pair) for pair in scaled} == {torch.float32}


@each(
    "name",
    ["log_probs_top_k_capped", "log_probs_entropy", "forward_kl", "reverse_kl", "mixture_none"],
)
def test_triton_compiles_each_head(name):
    with ac.use_backend("triton"):
        step_cost = cost(
            steps(HEAD[name], (64, 64, 8200), torch.bfloat16, "input", device="cuda")[0], False
        )
    assert not step_cost.ours and any(
        launch.name.startswith("activations_") for launch in step_cost.launches
    )
