"""`convert(tile_mlp=)`, and the `tile_size` of `MLP` and `GatedMLP`."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from architectures import compute_model_loss, run_step
from comparison import assert_same_step, copy_and_convert, get_last_step
from fine_tuning import (
    MatmulCounter,
    add_adapter,
    assert_same_bfloat16_step,
    create_loss_function,
    create_model,
    enable_autocast,
    observe_all_modules,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import activations_cuda as ac

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.cpu]


@pytest.mark.parametrize("name", ["llama", "gemma2", "phi3", "gpt_neox"])
@pytest.mark.parametrize(("lora", "checkpointing"), [(None, None), ({}, False), (None, True)])
def test_step_matches_stock(name, lora, checkpointing):
    stock = create_model(name, lora, checkpointing)
    assert_same_step(ours := copy_and_convert(stock, tile_mlp=4), stock)
    assert checkpointing or get_last_step(ours)["tiled MLPs"] == 1


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize(
    ("weights", "context"),
    [
        (torch.float32, enable_autocast),
        (torch.bfloat16, enable_autocast),
        (torch.bfloat16, contextlib.nullcontext),
    ],
)
def test_bfloat16_step_matches_stock(weights, context, lora):
    stock = create_model("llama", lora, False, weights)
    assert_same_bfloat16_step(ours := copy_and_convert(stock, tile_mlp=4), stock, context)
    assert get_last_step(ours)["tiled MLPs"] == 1


@pytest.mark.parametrize("lora", [None, {}])
def test_tiles_add_no_matmul_under_checkpointing(lora):
    stock, counts = create_model("llama", lora, False), []
    for model in (copy_and_convert(stock, tile_mlp=4), stock):
        with MatmulCounter() as counter:
            run_step(model)
        counts.append(counter.product_count)
    assert 0 < counts[0] <= counts[1]


def test_gradients_of_tiles_are_summed_in_float32():
    mlp = ac.GatedMLP(4, 8, bias=True, dtype=torch.bfloat16, tile_size=1)
    mlp(torch.ones(300, 4, dtype=torch.bfloat16)).sum().backward()
    assert (mlp.down_proj.bias.grad == 300).all()  # A sum in bfloat16 stops at 256.


@pytest.mark.parametrize("layer_class", [ac.MLP, ac.GatedMLP])
@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("shape", [(4,), (7, 4), (2, 3, 4), (0, 4)])
def test_layer_matches_untiled_layer(layer_class, has_adapter, shape):
    results = []
    for tile_size in (3, None):
        torch.manual_seed(0)
        mlp = layer_class(4, 8, 5, dtype=torch.float64, tile_size=tile_size)
        mlp = add_adapter(mlp) if has_adapter else mlp
        inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True)]
        inputs += [p for p in mlp.parameters() if p.requires_grad]
        inputs[1].register_hook(lambda gradient: gradient + 1)  # It must run once.
        y = mlp(inputs[0]).mul_(2)
        assert ("FillPlaceholder" in str(y.grad_fn.next_functions)) == bool(tile_size and len(y))
        first = torch.autograd.grad(y.square().sum(), inputs, retain_graph=True)
        (dx,) = torch.autograd.grad(y.square().sum(), inputs[0], create_graph=True)
        with torch.no_grad():
            inference = mlp(inputs[0])
        results.append([y, inference, *first, *torch.autograd.grad(dx.square().sum(), inputs)])
    torch.testing.assert_close(*results)


def test_layer_saves_no_hidden_tensor():
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), id):
        ac.GatedMLP(4, 8, tile_size=2)(torch.randn(6, 4))
    assert shapes == [(6, 4), (8, 4), (8, 4), (4, 8)]


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_input_of_frozen_mlp_can_be_modified(has_checkpoint):
    stock, results = create_model().model.layers[0].mlp.requires_grad_(False), []
    for mlp in (copy_and_convert(stock, tile_mlp=2), stock):

        def run_block(x, mlp=mlp):
            h = x * 1
            h += mlp(h)
            return h.sin()

        x = torch.linspace(-1, 1, 5 * 32).view(5, 32).requires_grad_()
        y = checkpoint(run_block, x, use_reentrant=False) if has_checkpoint else run_block(x)
        results.append(torch.autograd.grad(y.sum(), x))
    torch.testing.assert_close(*results)


def test_adapter_state_may_change_before_backward():
    def compute_loss(model):
        loss = compute_model_loss(model)
        for module in model.modules():
            if hasattr(module, "scaling") and hasattr(module, "base_layer"):
                module.scaling["default"] = 7.0
        return loss

    stock = create_model(lora={})
    ours = copy_and_convert(stock, tile_mlp=4)
    torch.testing.assert_close(run_step(ours, compute_loss), run_step(stock, compute_loss))


def test_hooks_of_only_the_forward_pass_prevent_tiles_in_both_runs():
    stock = create_model(checkpointing=False)
    ours = copy_and_convert(stock, tile_mlp=4)
    assert_same_step(ours, stock, create_loss_function(observe_all_modules))
    assert any(event.startswith("MLPs not tiled") for event in get_last_step(ours))


def test_adapter_with_dropout_is_not_tiled():
    stock = create_model(lora={"lora_dropout": 0.2}, checkpointing=False)
    assert_same_step(ours := copy_and_convert(stock, tile_mlp=4), stock)
    assert get_last_step(ours)["MLPs not tiled: an adapter has dropout"] == 1


class CustomMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 4)


@pytest.mark.parametrize(
    ("forward", "is_tiled"),
    [
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), True),
        (lambda m, x: m.c(m.a(x) * F.gelu(m.b(x), approximate="tanh")), True),
        (lambda m, x: m.c(F.relu(m.a(x))), True),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)) + x, False),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x).cumsum(0)), False),
        (lambda m, x: m.c(F.softmax(m.a(x), 0) * m.b(x)), False),
        (lambda m, x: (m.b(x), m.c(F.silu(m.a(x))))[1], False),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x) if m.training else F.silu(m.a(x))), False),
        (lambda m, x: m.c(F.dropout(F.silu(m.a(x)) * m.b(x), 0.0)), False),
    ],
)
def test_mlp_is_recognised_by_its_code(forward, is_tiled):
    stock, x = type("MLP", (CustomMLP,), {"forward": forward})(), torch.randn(5, 4)
    ours = copy.deepcopy(stock)
    report = ac.convert(ours, tile_mlp=2)
    torch.testing.assert_close(ours(x), stock(x))
    assert ("tiled MLPs" in report.last_step) == is_tiled == ("tile_mlp:" not in str(report))


def test_tiles_survive_pickling_and_converting_again():
    model = pickle.loads(pickle.dumps(copy_and_convert(create_model(), tile_mlp=4)))
    report = ac.convert(model)
    compute_model_loss(model)
    assert "in tiles of 4 tokens" in str(report) and report.last_step["tiled MLPs"] == 1


def test_layer_pickled_without_a_tile_size_runs():
    mlp = ac.MLP(4, 8)
    del mlp.tile_size
    assert pickle.loads(pickle.dumps(mlp))(torch.ones(4)).shape == (4,)


@pytest.mark.parametrize(("size", "error"), [(0, ValueError), (2.5, TypeError), ("8", TypeError)])
def test_invalid_tile_size_raises(size, error):
    with pytest.raises(error, match="tile_size must"):
        ac.MLP(4, 8, tile_size=size)
    with pytest.raises(error, match="tile_mlp must"):
        ac.convert(nn.Linear(2, 2), tile_mlp=size)
