"""Converted models on the CUDA path: peak memory, launches, and no wait for the host."""

import argparse

import pytest
import torch
from harness.stand_in import cost
from harness.tensors import each
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import activations_cuda as ac
from activations_cuda.recognition import NORM_DTYPES
from benchmarks import models

pytestmark = pytest.mark.stand_in

OPTIONS = argparse.Namespace(dtype="bfloat16", device="cuda", quick=False)
SHARES = {"llama-8b": 0.50}
SHARES |= {n: w.target for n, w in models.WORKLOADS.items() if w.target and n not in SHARES}


def measure_costs(name, rows=None):
    workload = models.WORKLOADS[name]
    stock = models.build(workload, OPTIONS)
    batch = workload.batch(False, torch.bfloat16, "cuda", rows)
    rivals = [models.prepare(stock, workload, rival) for rival in ("stock", "ours")]
    return [cost(models.make_step(model, workload, "train", *batch)) for model in rivals]


@each("name", SHARES)
def test_a_step_meets_its_memory_target_and_adds_no_sync(name):
    stock, ours = measure_costs(name)
    assert ours.peak_bytes <= SHARES[name] * stock.peak_bytes
    assert len(ours.syncs) <= len(stock.syncs)
    assert ours.ours


@each(("name", "rows"), [("vit-s", 32), ("mobilenet-v2", 8), ("resnet-50", 32)])
def test_host_bound_step_has_the_launches_of_stock(name, rows):
    stock, ours = measure_costs(name, rows)
    assert ours.launches == stock.launches


def test_host_bound_step_fuses_rms_norms():
    stock, ours = measure_costs("llama-blocks", 8)
    assert len(ours.launches) < 0.7 * len(stock.launches) and not ours.ours
    assert ours.peak_bytes < 0.9 * stock.peak_bytes


def test_shorter_batch_needs_at_most_the_memory_budget_more():
    workload = models.WORKLOADS["llama-8b"]
    model = models.prepare(models.build(workload, OPTIONS), workload, "ours")
    ids, _ = workload.batch(False, torch.bfloat16, "cuda")
    steps = [
        models.make_step(model, workload, "train", ids[:, :n], ids[:, :n]) for n in (4088, 4096)
    ]
    shorter, longer = (cost(step).peak_bytes for step in steps)
    assert shorter <= longer + 0.03 * torch.cuda.get_device_properties(0).total_memory


@pytest.mark.slow
@each(
    ("name", "rival", "limit_mib"),
    [
        ("llama-1b-checkpointed", "ours", 6150),
        ("llama-1b-lora-checkpointed", "ours", 6150),
        ("llama-1b-checkpointed", "tiled", 4300),
        ("llama-1b-lora-checkpointed", "tiled", 4100),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable:FutureWarning")
def test_peak_of_a_checkpointed_step_at_32k_tokens(name, rival, limit_mib, monkeypatch):
    """The weights' gradients are allocated inside the step."""
    # It reads values, which are zeros here, and would then build a mask that a GPU does not.
    monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)
    workload = models.WORKLOADS[name]
    model = models.prepare(models.build(workload, OPTIONS), workload, rival)
    ids = torch.zeros(1, 2**15, dtype=torch.long, device="cuda")
    step = models.make_step(model, workload, "train", ids, ids)
    model.zero_grad()
    assert cost(lambda: (step(), model.zero_grad())).peak_bytes <= limit_mib * 2**20


@each("kind", [LlamaRMSNorm, GemmaRMSNorm])
@each("dtypes", NORM_DTYPES)
@each("use", ["inference", "frozen", "training"])
def test_a_fused_rms_norm_peaks_no_higher_than_the_layers_own_code(kind, dtypes, use):
    layer = kind(1024).to("cuda", dtypes[1]).requires_grad_(use == "training")
    x = torch.empty(4096, 1024, dtype=dtypes[0], device="cuda", requires_grad=use != "inference")

    def run_step():
        y = layer(x)
        return y.requires_grad and torch.autograd.grad(y, x, y)

    stock = cost(run_step)
    ac.convert(layer)
    ours = cost(run_step)
    assert ours.peak_bytes <= stock.peak_bytes + 16 * len(x)  # As docs/accuracy.md allows.
    assert len(ours.launches) < len(stock.launches)
