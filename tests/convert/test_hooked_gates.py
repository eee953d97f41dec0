"""Gated MLPs inside checkpoints, and under offloading hooks."""

import contextlib
import copy

import pytest
import torch
from architectures import run_step
from comparison import assert_same_step, copy_and_convert, get_last_step
from fine_tuning import (
    assert_same_bfloat16_step,
    create_loss_function,
    create_model,
    observe_all_modules,
)
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import activations_cuda as ac

pytestmark = [pytest.mark.usefixtures("hooked_gates"), pytest.mark.cpu]

EVENT = "gates with a one-kernel backward"


def create_mlps():
    stock = create_model().model.layers[0].mlp.double()
    return copy_and_convert(stock), stock


def create_input():
    return torch.linspace(-2, 2, 5 * 32, dtype=torch.float64).view(5, 32).requires_grad_()


@pytest.mark.parametrize("name", ["llama", "gemma2", "phi3", "qwen3"])
@pytest.mark.parametrize("offload", [False, True])
def test_step_matches_stock(name, offload, kernels):
    stock = create_model(name, checkpointing=None if offload else False)
    loss = create_loss_function(save_on_cpu if offload else contextlib.nullcontext)
    assert_same_step(ours := copy_and_convert(stock), stock, loss)
    assert get_last_step(ours)[EVENT] == 1


def test_step_under_autocast_matches_stock(kernels):
    stock = create_model(checkpointing=False)
    assert_same_bfloat16_step(copy_and_convert(stock), stock)


def test_checkpoint_inside_offloading_hooks_matches_stock(kernels):
    stock = create_model(checkpointing=False)
    assert_same_step(copy_and_convert(stock), stock, create_loss_function(save_on_cpu))


def test_hooks_pack_one_hidden_tensor_fewer():
    counts = []
    for mlp in create_mlps():
        shapes = []
        with saved_tensors_hooks(lambda x, s=shapes: s.append(x.shape) or x.detach(), lambda x: x):
            mlp(create_input())
        counts.append(shapes.count((5, 48)))
    assert counts == [3, 4]


@contextlib.contextmanager
def read_activation(mlp):
    with mlp.act_fn.register_forward_hook(lambda _, x, y: y.data.sum() and None):
        yield


@pytest.mark.parametrize(
    "context",
    [
        lambda _: observe_all_modules(),
        lambda _: ac.use_backend("reference"),
        lambda _: forward_ad.dual_level(),
        read_activation,
    ],
)
@pytest.mark.parametrize("changed_pass", ["forward", "backward"])
def test_context_may_differ_between_the_runs_of_a_checkpoint(context, changed_pass):
    results = []
    for mlp in create_mlps():
        with context(mlp) if changed_pass == "forward" else contextlib.nullcontext():
            y = checkpoint(mlp, x := create_input(), use_reentrant=False)
        with context(mlp) if changed_pass == "backward" else contextlib.nullcontext():
            results.append(torch.autograd.grad(y.square().sum(), [x, *mlp.parameters()]))
    torch.testing.assert_close(*results)


def test_tangent_and_repeated_and_second_gradients_match_stock():
    results = []
    for mlp in create_mlps():
        with forward_ad.dual_level(), save_on_cpu():
            x = create_input()
            tangent = forward_ad.unpack_dual(mlp(forward_ad.make_dual(x, x.detach()))).tangent
        loss = checkpoint(mlp, x, use_reentrant=False).square().sum()
        (first,) = torch.autograd.grad(loss, x, retain_graph=True)
        (again,) = torch.autograd.grad(loss, x, create_graph=True)
        second = torch.autograd.grad(again.square().sum(), [x, *mlp.parameters()])
        results.append([tangent, first, again, *second])
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_compiled_autograd_matches_stock():
    torch.compiler.reset()
    results = []
    for mlp in create_mlps():
        loss = checkpoint(mlp, create_input(), use_reentrant=False).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        results.append([p.grad for p in mlp.parameters()])
    torch.testing.assert_close(*results)


def test_instance_forward_of_a_kernel_library_runs(kernels):
    """Liger's patch and `use_kernels` both bind a `forward` on instances, at any time."""
    stock = create_model(checkpointing=False)
    ours = copy.deepcopy(stock)
    report = ac.convert(ours, tile_mlp=4)
    for model in (ours, stock):
        layer = model.model.layers[0]
        for module in (layer.mlp, layer.input_layernorm):
            module.forward = lambda x, module=module: 2 * type(module).forward(module, x)
    torch.testing.assert_close(run_step(ours), run_step(stock))
    assert "MLPs not tiled: its forward is replaced" in report.last_step
