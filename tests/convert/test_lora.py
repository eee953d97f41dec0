"""peft's LoRA layers in a converted model."""

import contextlib
import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
from architectures import HIDDEN, TOKENS, WIDTH, compute_model_loss, run_step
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
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import activations_cuda as ac

pytestmark = [pytest.mark.usefixtures("kernels", "hooked_gates"), pytest.mark.cpu]

LAYER_COUNT = 7


class Residual(nn.Module):
    """It modifies the input of its layer, which stock does not save under autocast."""

    def __init__(self, activation):
        super().__init__()
        self.activation, self.linear, self.last = activation, nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        h = self.activation(x * 1)
        h += self.linear(h)
        return self.last(h)


def create_residual(activation=None):
    torch.manual_seed(0)
    return add_adapter(Residual(activation or nn.Identity()).bfloat16())


def compute_gradients(model, call=lambda model, x: model(x)):
    x = torch.linspace(-2, 2, 8 * 16).bfloat16().view(8, 16).requires_grad_()
    with enable_autocast():
        y = call(model, x)
    return y, *torch.autograd.grad(
        y.sum(), [x, *(p for p in model.parameters() if p.requires_grad)]
    )


def assert_close_in_bfloat16(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        assert a.dtype == e.dtype and (a - e).norm() <= 2**-6 * e.norm()


@pytest.mark.parametrize("checkpointing", [None, False, True])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_step_under_autocast_matches_stock(checkpointing, weights):
    stock = create_model(lora={}, checkpointing=checkpointing, dtype=weights)
    assert_same_bfloat16_step(ours := copy_and_convert(stock), stock)
    assert get_last_step(ours)["fused LoRA layers"] == LAYER_COUNT


@pytest.mark.parametrize("checkpointing", [None, False])
@pytest.mark.parametrize(("name", "dropout"), [("llama", 0.0), ("llama", 0.3), ("gpt2", 0.0)])
def test_float32_step_matches_stock(name, dropout, checkpointing):
    stock = create_model(name, {"lora_dropout": dropout}, checkpointing)
    ours = pickle.loads(pickle.dumps(copy_and_convert(stock))) if checkpointing is None else None
    assert_same_step(ours := ours or copy_and_convert(stock), stock)
    assert get_last_step(ours)["fused LoRA layers"] >= 4


def test_dropout_under_autocast_draws_the_mask_of_stock():
    stock = add_adapter(Residual(nn.Identity()).bfloat16(), lora_dropout=0.5)
    results = []
    for model in (copy_and_convert(stock), stock):
        torch.manual_seed(3)
        results.append([*compute_gradients(model), torch.rand(1)])
    assert_close_in_bfloat16(*results)


def test_input_is_not_widened():
    class Float32Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            y = func(*args, **kwargs or {})
            if getattr(y, "dtype", None) == torch.float32:
                shapes.add(tuple(y.shape))
            return y

    stock = create_residual()
    for model in (stock, copy_and_convert(stock)):
        shapes = set()
        with Float32Shapes():
            compute_gradients(model)
        assert ((8, 16) in shapes) == (model is stock)


@pytest.mark.parametrize("activation", [nn.Identity(), nn.SiLU()])
@pytest.mark.parametrize("kind", ["none", "full", "selective"])
def test_input_can_be_modified_after_the_layer(activation, kind):
    def call(model, x):
        def create_contexts():
            return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

        options = {"context_fn": create_contexts} if kind == "selective" else {}
        return model(x) if kind == "none" else checkpoint(model, x, use_reentrant=False, **options)

    stock = create_residual(activation)
    actual = compute_gradients(copy_and_convert(stock), call)
    assert_close_in_bfloat16(actual, compute_gradients(stock, call))


@pytest.mark.parametrize("frozen", ["lora_A", "lora_B", "nothing"])
@pytest.mark.parametrize("hooked_pass", ["forward", "backward"])
def test_hooks_may_differ_between_the_runs_of_a_checkpoint(hooked_pass, frozen):
    stock = create_model(lora={}, checkpointing=False)
    for name, parameter in stock.named_parameters():
        parameter.requires_grad &= frozen not in name
    ours = copy_and_convert(stock)
    context = observe_all_modules if hooked_pass == "forward" else contextlib.nullcontext
    loss = create_loss_function(context)(ours)
    with observe_all_modules() if hooked_pass == "backward" else contextlib.nullcontext():
        loss.backward()
    gradients = {name: p.grad for name, p in ours.named_parameters() if p.requires_grad}
    torch.testing.assert_close({"loss": loss, **gradients}, run_step(stock))


def test_second_run_of_a_checkpoint_skips_the_last_matmul():
    stock, counts = create_model(lora={}, checkpointing=False), []
    for model in (copy_and_convert(stock), stock):
        with MatmulCounter() as counter:
            run_step(model)
        counts.append(counter.product_count)
    assert counts[0] <= counts[1] - 2 * TOKENS * HIDDEN * WIDTH


def test_quantised_base_layer_is_called_and_its_result_not_modified():
    class Int8Linear(nn.Linear):
        def forward(self, x):
            self.output = F.linear(x, (self.weight * 127).to(torch.int8).to(x.dtype) / 127)
            self.copy = self.output.detach().clone()
            return self.output

    stock = add_adapter(nn.Sequential(Int8Linear(16, 16).bfloat16()), target_modules=["0"])
    ours = copy_and_convert(stock)
    assert_close_in_bfloat16(compute_gradients(ours), compute_gradients(stock))
    base = ours.base_model.model[0].base_layer
    assert torch.equal(base.output, base.copy) and get_last_step(ours)["fused LoRA layers"] == 1


def add_second_adapter(model):
    torch.manual_seed(4)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model.add_adapter("second", config)
    model.base_model.set_adapter(["default", "second"])


def hook_adapters(model):
    for name, module in model.named_modules():
        if name.endswith("lora_B.default"):
            module.register_forward_hook(lambda _, x, y: 2 * y)


@pytest.mark.parametrize(
    ("options", "edit", "reason"),
    [
        ({"use_dora": True}, id, "variant"),
        ({"lora_bias": True}, id, "bias"),
        ({}, add_second_adapter, "several"),
        ({}, hook_adapters, "hooked"),
        ({}, lambda model: model.merge_adapter(), "merged"),
        ({}, lambda model: model.base_model.disable_adapter_layers(), "disabled"),
    ],
)
def test_failed_precondition_runs_peft_and_is_reported(options, edit, reason):
    stock = create_model(lora=options)
    ours = copy.deepcopy(stock)
    report = ac.convert(ours)
    for model in (stock, ours):
        edit(model)
        model.get_input_embeddings().requires_grad_()
    torch.testing.assert_close(run_step(ours), run_step(stock))
    assert any("left to peft" in event and reason in event for event in report.last_step)


def test_float32_adapter_outside_autocast_keeps_its_precision():
    stock, x = create_residual(), torch.randn(8, 16).bfloat16()
    ours = copy_and_convert(stock)
    assert torch.equal(ours(x), stock(x))
    assert any("outside autocast" in event for event in get_last_step(ours))


def test_only_backward_may_run_under_autocast():
    stock, results = add_adapter(nn.Sequential(nn.Linear(16, 16)), target_modules=["0"]), []
    for model in (copy_and_convert(stock), stock):
        y = model(x := torch.ones(8, 16, requires_grad=True))
        with enable_autocast():
            results.append(torch.autograd.grad(y.sum(), x))
    assert_close_in_bfloat16(*results)


def test_inference_matches_stock():
    stock = create_model(lora={}).eval()
    with torch.inference_mode():
        torch.testing.assert_close(
            compute_model_loss(copy_and_convert(stock)), compute_model_loss(stock)
        )


def test_layer_with_another_forward_is_reported():
    model = add_adapter(nn.Sequential(nn.Embedding(4, 4)), target_modules=["0"])
    assert [row.detail[:5] for row in ac.convert(model).skipped] == ["LoRA:"]
