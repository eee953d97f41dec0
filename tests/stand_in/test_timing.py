"""The benchmark's GPU timer and rivals. On the stand-in's clock, a launch takes a microsecond."""

import sys
import time

import pytest
import torch
from harness.stand_in import T4, cost
from harness.tensors import each

from benchmarks import report
from benchmarks.case import Case, K
from benchmarks.harness import measure
from benchmarks.record import Record
from benchmarks.rivals import RIVALS
from benchmarks.rivals.contender import Differentiable
from benchmarks.timing import device_seconds

pytestmark = pytest.mark.stand_in

CASE = Case("relu", (64, K), device="cuda")


@pytest.fixture(autouse=True)
def _small_cache():
    with torch.cuda.device(T4):
        yield


def measured(case, **rivals):
    return measure("headline", case, rivals, budget=0)


def test_device_time_leaves_out_the_host():
    def dawdling(x):
        time.sleep(0.002)
        return x.relu()

    figures = measured(CASE, slow=lambda case: Differentiable(case, dawdling)).figures["slow"]
    assert figures.seconds > 0.002
    assert figures.device_rounds == pytest.approx([2e-6] * len(figures.device_rounds), rel=1e-3)
    assert figures.device_rounds and not figures.synchronises


def test_a_head_start_that_ran_out_gives_no_time():
    x = torch.empty(8, device="cuda")
    assert device_seconds(lambda: (time.sleep(0.1), x.relu()), wall=1e-3) is None


def test_a_rival_that_synchronises_is_labelled():
    def waiting(x):
        x.sum().item()
        return x.relu()

    result = measured(CASE, ours=RIVALS["ours"], liger=lambda case: Differentiable(case, waiting))
    assert [name for name, figures in result.figures.items() if figures.synchronises] == ["liger"]
    assert result.figures["liger"].device_rounds == []
    text = report.markdown(Record("a machine", [], results=[result]))
    assert "x syncs" in text and "headline: device time" in text and "headline: wall time" in text


def test_buffers_rotate_past_the_cache():
    reads, writes = set(), set()

    def spy(x):
        y = x.relu()
        reads.add(x.data_ptr()), writes.add(y.data_ptr())
        return y

    measured(CASE, spy=lambda case: Differentiable(case, spy))
    cache = torch.cuda.get_device_properties().L2_cache_size
    assert min(len(reads), len(writes)) * CASE.nbytes >= 2 * cache


@each("op", ["sigmoid", "relu", "tanh", "relu6", "elu", "silu", "softmax", "log_softmax"])
def test_cudnn_needs_no_frontend(op):
    step = RIVALS["cudnn"](Case(op, (64, K), "bfloat16", device="cuda")).step
    kind = "Softmax" if "softmax" in op else "Activation"
    names = [launch.name for launch in cost(step).launches]
    assert names == [f"cudnn{kind}Forward", f"cudnn{kind}Backward"]


def test_a_rival_that_could_not_run_is_among_the_verdicts(monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    result = measured(CASE, **{name: RIVALS[name] for name in ("ours", "cudnn", "cudnn_graph")})
    verdicts = report.markdown(Record("a machine", [], results=[result])).partition("## Targets")[2]
    (row,) = [line for line in verdicts.splitlines() if "NOT RUN" in line]
    assert "cudnn_graph" in row and "pip install nvidia-cudnn-frontend" in row
