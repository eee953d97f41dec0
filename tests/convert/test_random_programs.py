"""Random programs of views, edits, norms, casts, hooks, Functions, checkpoints and unused branches.

A converted module must match its unconverted copy in values, dtypes, gradients and errors.
"""

import contextlib
import copy
import random

import peft
import program_steps as steps
import pytest
import torch
from fuzzing import guard_case, is_version_error, parametrize_seeds
from program_steps import ROWS, WIDTH
from torch import nn
from transformers.activations import ReLUSquaredActivation

import activations_cuda as ac

pytestmark = pytest.mark.usefixtures("kernels", "hooked_gates")

STEP_COUNT = 7


class Snake(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(shape))

    def forward(self, x):
        return x + (self.alpha + 1e-9).reciprocal() * torch.sin(self.alpha * x).pow(2)


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, WIDTH + 2), nn.Linear(WIDTH, WIDTH + 2)
        self.down, self.activation = nn.Linear(WIDTH + 2, WIDTH), nn.SiLU()

    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


def create_lora_layer(base, dropout):
    config = peft.LoraConfig(r=2, lora_alpha=3, lora_dropout=dropout)
    options = {"r": 2, "lora_alpha": 3, "lora_dropout": dropout}
    return peft.tuners.lora.Linear(base.requires_grad_(False), "default", config=config, **options)


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.rng = rng = random.Random(seed)
        self.events, self.intermediates, self.statistics = [], [], []
        self.mode = rng.choice(["first order", "second order", "reentrant", "edits", "edits"])
        choices = steps.VALID_STEPS
        if self.mode == "reentrant":
            choices = [step for step in choices if step not in steps.AUTOGRAD_GRAD_STEPS]
            choices += 3 * steps.REENTRANT_STEPS
        elif self.mode == "edits":
            choices = [step for step in choices if step not in steps.UNVERSIONED_STEPS]
            choices += 2 * steps.IN_PLACE_STEPS + 6 * [steps.store_statistic]
        self.has_saved_tensor_hooks = self.mode != "reentrant" and rng.random() < 0.3
        if self.has_saved_tensor_hooks:
            choices = choices + 8 * steps.GATE_STEPS
        self.program = [
            (rng.choice(choices), max(index - rng.choice([0, 0, 1]), 0), rng.randint(0, index))
            for index in range(STEP_COUNT)
        ]
        #: The results that the loss uses. The others may be unused branches.
        self.used_indices = [0, *rng.sample(range(1, STEP_COUNT + 1), rng.choice([1, 3, 7]))]
        #: The results that the caller modifies between forward and backward.
        edit_count = rng.randint(0, 1) if self.mode == "edits" else 0
        self.edited_indices = rng.sample(range(STEP_COUNT + 1), edit_count)
        self.first, self.linear = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.batch_norm = nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.activation, self.drop, self.tanhshrink = nn.GELU(), nn.Dropout(), nn.Tanhshrink()
        self.block = nn.Sequential(nn.SiLU(), nn.Dropout(0.3), nn.Linear(WIDTH, WIDTH))
        self.hooked, self.squared_relu = nn.Linear(WIDTH, WIDTH), ReLUSquaredActivation()
        self.hooked.register_full_backward_hook(lambda _, dx, dy: (2 * dx[0],))
        module_names = {getattr(step, "module_name", None) for step, _, _ in self.program}
        if "adapted" in module_names:
            self.adapted = create_lora_layer(nn.Linear(WIDTH, WIDTH), rng.choice([0.0, 0.3]))
        self.mlp, self.tile_mlp = GatedMLP(), "mlp" in module_names and rng.choice([False, 5])
        for name in rng.sample(["gate", "up", "down"], rng.randint(0, 3) * ("mlp" in module_names)):
            setattr(self.mlp, name, create_lora_layer(getattr(self.mlp, name), 0.0))
        # With children of these shapes, the whole program is converted as a gated MLP is.
        self.gate, self.up, self.down = self.mlp.gate, self.mlp.up, self.mlp.down
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)
        self.snake = Snake(WIDTH, 1).requires_grad_(rng.random() < 0.5)
        self.double()

    def forward(self, x):
        results = [self.first(x)]
        for step, a, b in self.program:
            results.append(step(self, results[a], results[b]))
        y = sum(self.linear(results[index] + 0).tanh() for index in self.used_indices)
        self.events.append([(r.dtype, r.shape, r.requires_grad) for r in results])
        return y, [results[index] for index in self.edited_indices]


def run_step(model, context=contextlib.nullcontext):
    """The tensors that one training step gives the caller, or its error."""
    torch.manual_seed(1)
    x = torch.randn(ROWS, WIDTH, dtype=torch.float64, requires_grad=True)
    try:
        with context():
            y, edited = model(x)
        for tensor in edited:
            tensor.detach().add_(1)
        loss, inner = y.square().sum(), ()
        if model.mode == "second order":
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        if model.intermediates:
            options = {"retain_graph": True, "materialize_grads": True}
            inner = torch.autograd.grad(loss, model.intermediates, **options)
        loss.backward()
    except RuntimeError as error:
        return error
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return [y, loss, x.grad, *inner, *gradients, *model.buffers(), torch.rand(1)]


def clone_saved_tensors():
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)


def check_program(seed):
    torch.manual_seed(seed)
    stock = Program(seed)
    ours, reference = copy.deepcopy(stock), copy.deepcopy(stock)
    ac.convert(ours, tile_mlp=ours.tile_mlp)
    context = clone_saved_tensors if ours.has_saved_tensor_hooks else contextlib.nullcontext
    expected, actual = run_step(stock, context), run_step(ours, context)
    if isinstance(expected, Exception):
        if isinstance(actual, Exception):
            assert type(actual) is type(expected)
            return
        # We may save a mask or a copy instead of a modified tensor. The gradient must be right.
        assert is_version_error(expected), expected
        stock, expected = reference, run_step(reference, clone_saved_tensors)
        if isinstance(expected, Exception):  # `torch.func` refuses to run under those hooks.
            assert "saved tensor hooks" in str(expected), expected
            return
    if isinstance(actual, Exception):
        raise actual
    assert (ours.events, ours.rng.random()) == (stock.events, stock.rng.random())
    # Stock's second derivative of mish overflows to NaN. Ours must be finite there.
    expected = [
        torch.where(e.isnan(), a.nan_to_num(), e) if e.is_floating_point() else e
        for a, e in zip(actual, expected, strict=True)
    ]
    magnitude = max(x.abs().max().item() for x in expected)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6 * magnitude)  # Float32 casts.


@parametrize_seeds(300)
def test_random_program_matches_stock(seeds):
    for seed in seeds:
        with guard_case(seed):
            check_program(seed)
