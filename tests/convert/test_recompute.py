"""What a converted step saves for backward, in hidden tensors, and what it recomputes."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from comparison import copy_and_convert, get_last_step
from harness.memory import live_bytes, peak_bytes
from torch import nn

import activations_cuda as ac
from activations_cuda.conversion.recompute import dropout

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.cpu]

ROWS, WIDTH = 1024, 32
ROW_NUMBERS = torch.arange(ROWS) % 7


class Block(nn.Module):
    """`code` is given the results of two linear layers, and a third consumes its own."""

    def __init__(self, code):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(1, WIDTH), nn.Linear(1, WIDTH), nn.Linear(WIDTH, 1)
        self.code, self.batch_norm = code, nn.BatchNorm1d(WIDTH)
        self.weight = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return self.c(self.code(self, self.a(x), self.b(x))).square().sum()


def rms_norm(m, x, _):
    wide = x.double()
    return m.weight * (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)


def eval_norm(m, x, _):
    return F.relu(F.batch_norm(x, m.weight.detach(), m.weight.detach().exp(), m.weight))


#: Code, and how many tensors of the hidden size stock saves and we save.
CASES = {
    "bare function": (lambda m, a, b: F.gelu(a), 2, 1),
    "in place": (lambda m, a, b: F.silu(a, inplace=True), 2, 1),
    "our function": (lambda m, a, b: ac.functional.mish(a), 2, 1),
    "relu": (lambda m, a, b: F.relu(a), 1, 1),
    "relu6": (lambda m, a, b: F.relu6(a), 2, 1),
    "gate": (lambda m, a, b: F.silu(a) * b, 4, 2),
    "gate in place": (lambda m, a, b: F.silu(a).mul_(b), 4, 2),
    "relu gate": (lambda m, a, b: F.relu(a) * b, 3, 2),
    "sigmoid gate": (lambda m, a, b: a.sigmoid() * b, 3, 2),
    "dropout": (lambda m, a, b: F.dropout(F.gelu(a), 0.1), 3, 1),
    "dropout in place": (lambda m, a, b: F.dropout(F.gelu(a), 0.1, inplace=True), 3, 1),
    "layer norm": (lambda m, a, b: F.layer_norm(a, (WIDTH,), m.weight, m.weight), 2, 1),
    "group norm": (lambda m, a, b: F.silu(F.group_norm(a, 1, m.weight)), 3, 1),
    "widened RMS norm": (rms_norm, 4, 1),
    "batch norm": (lambda m, a, b: m.batch_norm(a), 2, 1),
    "batch norm, relu": (lambda m, a, b: F.relu(m.batch_norm(a), inplace=True), 2, 1),
    "batch norm, relu6": (lambda m, a, b: F.relu6(m.batch_norm(a), inplace=True), 3, 1),
    "batch norm, our relu": (lambda m, a, b: ac.functional.relu(m.batch_norm(a)), 2, 1),
    "batch norm, silu": (lambda m, a, b: F.silu(m.batch_norm(a), inplace=True), 3, 1),
    "batch norm in evaluation": (eval_norm, 2, 1),
    "residual": (lambda m, a, b: F.relu(m.batch_norm(a) + F.relu(b)), 3, 2),
    "gathered rows": (lambda m, a, b: F.gelu(a)[ROW_NUMBERS], 2, 1),
}


def compute_gradients(model, x):
    torch.manual_seed(0)
    return torch.autograd.grad(model(x), [*model.parameters()], allow_unused=True)


@pytest.mark.parametrize("name", CASES)
def test_saved_tensor_count(name):
    code, *expected = CASES[name]
    stock, x = Block(code), torch.randn(ROWS, 1)
    ours = copy_and_convert(stock)
    saved_sizes = [live_bytes(lambda m=m: m(x)) / (ROWS * WIDTH * 4) for m in (stock, ours)]
    assert saved_sizes == pytest.approx(expected, abs=0.25)
    assert peak_bytes(lambda: compute_gradients(ours, x)) <= 1.02 * peak_bytes(
        lambda: compute_gradients(stock, x)
    )
    stock, ours, x = stock.double(), ours.double(), x.double()
    torch.testing.assert_close(compute_gradients(ours, x), compute_gradients(stock, x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    "name", ["gate", "dropout", "batch norm, silu", "batch norm, relu", "layer norm"]
)
def test_saved_tensor_count_without_kernels(name):
    code, _, expected = CASES[name]
    stock, x = Block(code).double(), torch.randn(ROWS, 1, dtype=torch.float64)
    ours = copy_and_convert(stock)
    with ac.use_backend("reference"):
        saved_sizes = live_bytes(lambda: ours(x)) / (ROWS * WIDTH * 8)
        torch.testing.assert_close(compute_gradients(ours, x), compute_gradients(stock, x))
    assert saved_sizes == pytest.approx(expected, abs=0.25)


def test_autocast_copy_is_not_saved():
    stock, x = Block(lambda m, a, b: F.gelu(a.float())), torch.randn(ROWS, 1)
    with torch.autocast("cpu"):
        saved_sizes = [
            live_bytes(lambda m=m: m(x)) / (ROWS * WIDTH * 2)
            for m in (stock, copy_and_convert(stock))
        ]
    assert saved_sizes == pytest.approx([3, 1], abs=0.25)


def test_float32_stream_saves_only_its_half_type_terms():
    def blocks(m, a, b):
        stream, total = a.float(), 0
        for term in (b, b.neg(), a):
            total = total + F.layer_norm(stream, (WIDTH,))
            stream = stream + term
        return total + F.layer_norm(stream, (WIDTH,))

    stock, x = Block(blocks), torch.randn(ROWS, 1)
    ours = copy_and_convert(stock)
    with torch.autocast("cpu"):
        saved_sizes = [live_bytes(lambda m=m: m(x)) / (ROWS * WIDTH * 2) for m in (stock, ours)]
        torch.testing.assert_close(
            compute_gradients(ours, x), compute_gradients(stock, x), rtol=0, atol=0
        )
        loss, expected = ours(x), compute_gradients(stock, x)
    assert saved_sizes == pytest.approx([9, 5], abs=0.6)
    for _ in range(2):  # The first backward replaces each term with its sum.
        actual = torch.autograd.grad(
            loss, [*ours.parameters()], retain_graph=True, allow_unused=True
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_casts_of_one_input_share_its_recomputation():
    def three(m, a, b):
        h = F.layer_norm(a.float(), (WIDTH,))
        return sum(F.linear(h, m.weight.diag() * k) for k in (1, 2, 3))

    stock, x, actual = Block(three), torch.randn(ROWS, 1), []
    for model in (stock, copy_and_convert(stock)):
        with torch.autocast("cpu"):
            loss = model(x)
        with torch.autograd.profiler.profile() as profile:
            actual.append(torch.autograd.grad(loss, model.weight))
    torch.testing.assert_close(*actual, rtol=0, atol=0)
    assert [event.name for event in profile.function_events].count("aten::layer_norm") == 1


def test_prelu_is_recomputed_under_the_autocast_of_its_call():
    stock, x = Block(lambda m, a, b: F.prelu(a, m.weight)), torch.randn(ROWS, 1)
    ours, actual = copy_and_convert(stock), []
    for model in (ours, stock):
        with torch.autocast("cpu"):
            loss = model(x)
        actual.append(torch.autograd.grad(loss, [model.c.weight, model.weight]))
    torch.testing.assert_close(*actual, rtol=0, atol=0)
    assert get_last_step(ours)["activations"] == 1


@pytest.mark.parametrize("function", [F.relu, F.relu6, F.silu])
def test_an_activation_overwrites_a_norms_output_with_no_copy(function):
    ours = copy_and_convert(Block(lambda m, a, b: function(m.batch_norm(a), inplace=True)))
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        ours(torch.randn(ROWS, 1))
    large = [e.name for e in profile.function_events if [ROWS, WIDTH] in e.input_shapes]
    assert "aten::batch_norm" in large
    assert {"aten::clone", "activations_cuda::affine_activate_"}.isdisjoint(large)


def test_backward_frees_saved_tensors_and_caches():
    ours, x = copy_and_convert(Block(CASES["widened RMS norm"][0])), torch.randn(ROWS, 1)

    def run(**options):
        loss = ours(x)
        loss.backward(**options)
        return loss

    run()
    gc.disable()
    try:
        assert live_bytes(run) < 1000
        assert live_bytes(lambda: run(retain_graph=True, inputs=[ours.c.weight])) <= live_bytes(
            lambda: ours(x)
        )
    finally:
        gc.enable()


def test_recomputation_depth_is_bounded():
    def chain(m, a, b):
        for _ in range(600):
            a = F.silu(a) * 1.0
        return a

    stock = Block(chain).double()
    x = torch.randn(8, 1, dtype=torch.float64)
    torch.testing.assert_close(
        compute_gradients(copy_and_convert(stock), x), compute_gradients(stock, x)
    )


@pytest.mark.parametrize("is_hooked", [False, True])
def test_gate_backward_is_one_kernel_unless_its_activation_is_hooked(is_hooked):
    def gate(m, a, b):
        h = F.silu(a)
        if is_hooked:
            h.retain_grad()
        return h * b

    ours = copy_and_convert(Block(gate))
    loss = ours(torch.randn(ROWS, 1))
    with torch.autograd.profiler.profile() as profile:
        loss.backward()
    ran = [e.name.split("::")[1] for e in profile.function_events if "activations_cuda" in e.name]
    assert ran == [
        "gated",
        *(["activate", "activate_backward"] if is_hooked else ["gated_backward"]),
    ]
    assert get_last_step(ours)["gates with a one-kernel backward"] == (not is_hooked)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(8, 8), (3, 7), (1, 1), (5, 200)])
def test_a_dropout_mask_survives_packing(shape, dtype, backend):
    keeps = (torch.rand(shape) < 0.5).T
    mask = keeps if dtype == torch.bool else keeps.to(dtype).div_(1 - 0.3)
    backend, layout = ac.backend_for(mask), (mask.shape, mask.stride(), 0)
    bits = dropout.pack_mask(mask.clone(), backend)
    assert bits.nbytes == -(-mask.numel() // 8)
    assert torch.equal(dropout.unpack_mask(bits, backend, 0.3, dtype, layout), mask)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_gets_its_input_back_in_its_layout(layout):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU6(True), nn.Conv2d(8, 8, 3, groups=8)
    stock = nn.Sequential(*layers, nn.Flatten(0)).double()
    ours, x = copy_and_convert(stock), torch.randn(2, 3, 9, 9).double().to(memory_format=layout)
    actual = [compute_gradients(nn.Sequential(copy.copy(m), Total()), x) for m in (ours, stock)]
    torch.testing.assert_close(*actual)
    assert get_last_step(ours)["activations"] == 1


class Total(nn.Module):
    def forward(self, x):
        return x.sin().sum()
