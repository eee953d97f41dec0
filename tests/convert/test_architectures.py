"""Converted models of every architecture have the loss and the gradients of their originals."""

import copy

import pytest
import torch
from architectures import ARCHITECTURES, compute_model_loss, run_steps
from comparison import assert_as_accurate, copy_and_convert, count_recomputed_activations, is_fused
from harness.heads import always_chunked  # noqa: F401
from harness.memory import live_bytes
from torch.utils.flop_counter import FlopCounterMode

import activations_cuda as ac

pytestmark = pytest.mark.usefixtures("kernels", "always_chunked")


@pytest.fixture(autouse=True)
def _repeatable_float32(monkeypatch):
    """By default cuDNN convolves in TF32, and sums in any order."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def test_at_least_55_architectures_are_covered():
    assert len(ARCHITECTURES) >= 55


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loss_and_every_gradient_match(name, device):
    torch.manual_seed(0)
    model = ARCHITECTURES[name]().train().to(device)
    wide = copy.deepcopy(model).double()
    if name == "qwen3_moe":  # The grouped matmul has no float64.
        wide.set_experts_implementation("eager")
    exact, stock = run_steps(wide), run_steps(model)
    has_head = hasattr(model, "generate") or "MaskedLM" in type(model).__name__
    for fuse_loss in (False, True) if has_head else (False,):
        report = ac.convert(model, fuse_loss=fuse_loss)
        assert_as_accurate(run_steps(model), stock, exact, torch.finfo(torch.float32).eps)
        assert report.saved_bytes > 0
        assert is_fused(model) == fuse_loss
    ac.revert(model)
    torch.testing.assert_close(run_steps(model), stock, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "bert", "test_resnet"])
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_half_precision_is_as_accurate_as_stock(name, precision, device):
    model = ARCHITECTURES[name]().train().to(device)
    if precision == "bfloat16":
        model = model.bfloat16()

    def loss(model, seed=1):
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
            return compute_model_loss(model, seed)

    exact, stock = run_steps(copy.deepcopy(model).double()), run_steps(model, loss)
    for fuse_loss in (False, True):
        ours = copy_and_convert(model, fuse_loss=fuse_loss)
        results = run_steps(ours, loss)
        assert_as_accurate(results, stock, exact, torch.finfo(torch.bfloat16).eps / 2)
        assert [value.dtype for value in results.values()] == [v.dtype for v in stock.values()]
        assert count_recomputed_activations(ours) >= 2


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "VisionTransformer", "test_efficientnet"])
def test_the_reported_saving_is_real_and_repeats_no_matmul(name):
    model, saved_sizes, flops = ARCHITECTURES[name]().train(), [], []
    for _ in range(2):
        saved_sizes.append(live_bytes(lambda: compute_model_loss(model)))
        with FlopCounterMode(display=False) as counter:
            compute_model_loss(model).backward()
        flops.append(counter.get_total_flops())
        report = ac.convert(model)
    compute_model_loss(model)
    assert saved_sizes[0] - saved_sizes[1] == pytest.approx(report.saved_bytes, rel=0.1)
    assert flops[0] == flops[1]
