"""Single programs that a converted model must run as its unconverted copy does."""

import copy

import program_steps as steps
import pytest
import torch
import torch.nn.functional as F
from architectures import run_step
from comparison import copy_and_convert
from fuzzing import guard_case
from program_steps import ROWS, WIDTH
from test_random_programs import Program, Snake
from torch import nn

import activations_cuda as ac

pytestmark = pytest.mark.usefixtures("kernels")


class Block(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code, self.a, self.b = code, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.code(self, self.a(x))


@pytest.mark.parametrize("which", ["the activation's input", "its output", "a weight"])
def test_modifying_a_saved_tensor_still_raises(which):
    def code(m, z):
        h = F.silu(z)
        y = m.b(h)
        with torch.no_grad():
            {"the activation's input": z, "its output": h, "a weight": m.b.weight}[which].add_(1)
        return y

    for model in (Block(code), copy_and_convert(Block(code))):
        loss = model(torch.randn(ROWS, WIDTH)).sum()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_second_backward_needs_retain_graph():
    model = copy_and_convert(Block(lambda m, z: m.b(F.silu(z) * m.a(z))))
    loss = model(torch.randn(ROWS, WIDTH)).sum()
    first = torch.autograd.grad(loss, model.a.weight, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, model.a.weight), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_hook_on_a_layer_sees_this_batch_and_can_change_gradients():
    stock = nn.Sequential(nn.Linear(WIDTH, WIDTH), ac.SiLU(), Block(lambda m, z: F.silu(z) * z))
    results = []
    for model in (copy.deepcopy(stock), copy_and_convert(stock)):
        features = []
        model[1].register_forward_hook(lambda _, args, y, recorded=features: recorded.append(y))
        model[1].register_full_backward_hook(lambda _, dx, dy: (3 * dx[0],))
        for value in (1.0, 2.0):
            model(torch.full((ROWS, WIDTH), value)).sum().backward()
        results.append((features, model[0].weight.grad))
    torch.testing.assert_close(*results)


def test_the_encoder_fast_path_survives():
    layer = nn.TransformerEncoderLayer(8, 2, 12, activation=nn.GELU(), batch_first=True).eval()
    ours, x = copy_and_convert(layer), torch.randn(2, 3, 8)
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        y = ours(x)
    assert "aten::_transformer_encoder_layer_fwd" in {e.name for e in profile.function_events}
    torch.testing.assert_close(y, layer(x))


def add_after_unused_branch(m, a, b):
    h = m.linear(a)
    m.statistics.append(h.square().mean())
    h += m.linear(F.relu(h))
    return h


def add_squared_relu_in_place(m, a, b):
    h = m.linear(a)
    h += m.linear(m.squared_relu(h))
    return h


REGRESSIONS = {
    "stale view, custom Function": lambda m, a, b: steps.ReverseGradient.apply(
        steps.create_stale_view(m, a)
    ),
    "stale view, reentrant checkpoint": steps.REENTRANT_STEPS[1],
    "stale view, backward hook": lambda m, a, b: m.hooked(steps.create_stale_view(m, a)),
    "mark_dirty on a view": lambda m, a, b: steps.DoubleInPlace.apply(m.norm(a).view(ROWS, WIDTH)),
    "unused branch": add_after_unused_branch,
    "relu2": add_squared_relu_in_place,
    "modified logits": steps.edit_logits_after_loss,
    "transposed logsigmoid": lambda m, a, b: F.logsigmoid(a.T).T * b,
    "channels-last logsigmoid": lambda m, a, b: F.logsigmoid(
        a.view(2, 2, 4, WIDTH).permute(0, 3, 1, 2)
    ).reshape(ROWS, WIDTH),
    "apply_ and to_dlpack": steps.write_saved_tensor,
}


@pytest.mark.parametrize("name", REGRESSIONS)
def test_repeated_step_matches_stock(name):
    stock, x = Program(0), torch.randn(ROWS, WIDTH, dtype=torch.float64)
    stock.program = [(REGRESSIONS[name], 0, 0)] * 16  # Some steps draw their variant.
    stock.used_indices = range(17)
    with guard_case(0):
        torch.testing.assert_close(
            *[run_step(m, lambda m: m(x)[0].sum()) for m in (copy_and_convert(stock), stock)]
        )


def test_input_of_unused_branch_can_be_modified_after_forward():
    def code(m, z):
        m.statistic, m.hidden = z.square().mean(), z
        return m.b(F.relu(z))

    def compute_loss(model):
        loss = model(x).sum()
        model.hidden.detach().zero_()
        return loss

    stock, x = Block(code), torch.randn(ROWS, WIDTH)
    torch.testing.assert_close(
        run_step(copy_and_convert(stock), compute_loss), run_step(stock, compute_loss)
    )


@pytest.mark.parametrize("alpha_shape", [(4, 1), (1, 4, 1), (1, 1, 1), (1,)], ids=str)
@pytest.mark.parametrize("shape", [(2, 4, 6), (4, 4), (4, 6), (3, 4, 4, 6), (2, 1, 6)], ids=str)
def test_snake_broadcasts_as_its_own_code_does(alpha_shape, shape):
    stock, x = Snake(*alpha_shape).double(), torch.randn(shape, dtype=torch.float64)
    nn.init.uniform_(stock.alpha, 0.5, 2)
    ours = copy_and_convert(stock)
    torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(*[run_step(m, lambda m: m(x).sum()) for m in (ours, stock)])
