"""The benchmark runs, reports, and refuses to time a wrong result. Nothing here asserts a speed."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness.process import run_python
from torch import Tensor

from activations_cuda.ops.pointwise import catalog
from benchmarks import record, run, selection
from benchmarks.case import Case, Figures, M, Result
from benchmarks.harness import measure
from benchmarks.inputs import DISTRIBUTIONS, LAYOUTS
from benchmarks.memory import recording_cpu_bytes
from benchmarks.modes import MODES
from benchmarks.operations import OPERATIONS
from benchmarks.rivals import RIVALS, Rival, onnx_runtime
from benchmarks.rivals.contender import Differentiable
from benchmarks.suites import FLAGSHIPS, Job, Planner
from benchmarks.targets import compute_verdicts

PLANNER = Planner("cpu", 1, seed=0)
OURS = {name: RIVALS[name] for name in ("ours", "ours_layer")}


@pytest.fixture(autouse=True)
def heaps(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """The heaps that a run asks for. This process's own is left alone."""
    requested: list[str] = []
    monkeypatch.setattr(run, "configure_allocator", requested.append)
    return requested


def make_rival(function: Callable[..., Tensor]) -> Rival:
    return lambda case: Differentiable(case, function)


def assert_agree(cases: list[Case]) -> None:
    for case in cases:
        result = measure("test", case, OURS, budget=0)
        assert not result.rejected, case
        assert result.speedup("eager"), case


def test_every_activation_and_op_is_in_a_suite() -> None:
    assert {job.case.op for job in PLANNER.jobs()} == set(OPERATIONS) >= set(catalog.TABLE)


def test_every_op_agrees_with_eager() -> None:
    assert_agree(PLANNER.grid(OPERATIONS, [(1024, 32)], ["float32"]))


@pytest.mark.parametrize(
    "axis", [{"modes": MODES}, {"layouts": LAYOUTS}, {"distributions": DISTRIBUTIONS}]
)
def test_every_mode_layout_and_distribution_agrees_with_eager(axis: dict) -> None:
    assert_agree(PLANNER.grid(["silu", *FLAGSHIPS.values()], [(1024, 32)], ["float32"], **axis))


@pytest.mark.parametrize(
    ("op", "wrong", "reason"),
    [
        ("gelu", lambda x: F.gelu(x, approximate="tanh"), "the output is off"),
        ("gelu", lambda x: F.gelu(x).detach() + (x - x.detach()), "derivative 1 is off"),
        ("gelu", lambda x: F.gelu(x) * torch.nan, "the output is off"),
        ("gelu", lambda x: F.gelu(x).detach()[1:], "gave shapes"),
        ("gelu", lambda x: x.view(7), "RuntimeError"),
        ("bias_gelu_dropout", lambda x, bias: F.gelu(x + bias) / 0.9, "kept 100%"),
        ("bias_gelu_dropout", lambda x, bias: F.dropout(F.silu(x + bias), 0.1), "output is off"),
    ],
)
def test_a_wrong_rival_is_rejected(op: str, wrong: Callable[..., Tensor], reason: str) -> None:
    result = measure("test", Case(op, (64, 256)), {"wrong": make_rival(wrong)}, budget=0)
    assert reason in result.rejected["wrong"]
    assert list(result.figures) == ["eager"]


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="ONNX Runtime has no build for Python 3.15")
def test_onnx_runtime_agrees_with_eager() -> None:
    for case in PLANNER.grid(onnx_runtime.NODES, [[8, 33]], ["float32"], modes=["inference"]):
        result = measure("test", case, {"onnxruntime": RIVALS["onnxruntime"]}, budget=0)
        assert result.seconds("onnxruntime"), result


def test_default_heap_cases_go_first_and_each_case_is_saved_as_it_ends(
    tmp_path: Path, heaps: list[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    path, saved = tmp_path / "results.jsonl", []

    def spy(case: Case) -> Differentiable:
        saved.append(len(record.load([path]).results))
        return Differentiable(case, F.gelu)

    monkeypatch.setitem(RIVALS, "ours", spy)
    jobs = [Job("test", Case("gelu", (2, 8), heap=heap), ("ours",)) for heap in ("kept", "default")]
    run.run(jobs, 0, record.Record("a machine", []), path)
    assert heaps == ["default", "kept"] and saved == [0, 1]


def test_a_kept_heap_takes_no_page_faults() -> None:
    process = run_python(
        """
        import resource
        from benchmarks.timing import configure_allocator

        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            torch.ones(2**24)
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        configure_allocator("kept")
        assert min(faults() for _ in range(12)) < 16
        """
    )
    assert process.returncode == 0, process.stderr


def test_cudnn_is_judged_by_its_faster_api_on_device_times() -> None:
    times = {"eager": 4.0, "ours": 2.0, "cudnn": 3.0, "cudnn_graph": 1.0}
    figures = {name: Figures([9.0], [seconds]) for name, seconds in times.items()}
    result = Result("headline", Case("relu", (M, 16), device="cuda"), figures)
    reached = {verdict.target: verdict.reached for verdict in compute_verdicts([result], None)}
    assert reached == {"pointwise: speed / eager": 2, "pointwise: speed / cuDNN": 0.5}


def test_memory_is_counted_to_the_byte() -> None:
    case = Case("silu", (64, 256), seed=7)
    figures = measure("test", case, {"eager": RIVALS["eager"]}, budget=None).figures["eager"]
    assert (figures.saved_bytes, figures.peak_bytes) == (case.nbytes, 2 * case.nbytes)


def test_targets_take_the_geometric_mean_and_the_worst_case() -> None:
    results = [
        Result("gated", Case(op, (M, 1)), {"eager": Figures([eager]), "ours": Figures([1.0])})
        for op, eager in (("swiglu", 32.0), ("reglu", 0.5))
    ]
    mean, worst = compute_verdicts(results, None)
    assert mean.met and mean.reached == pytest.approx(4)
    assert not worst.met and worst.worst.startswith("reglu")


def test_the_seed_draws_the_odd_shapes() -> None:
    def shapes(seed: str) -> list[tuple[int, ...]]:
        options = selection.make_parser().parse_args(["--suite", "odd", "--seed", seed])
        return [job.case.shape for job in selection.select(options)]

    assert shapes("1") == shapes("1") != shapes("2")


def test_a_run_writes_a_table_json_and_a_plot(tmp_path: Path) -> None:
    options = "--device cpu --op gelu --size 8x33 --seconds 0 --rival ours copy cudnn"
    assert run.main([*options.split(), "--out", str(tmp_path)]) == 0
    table = (tmp_path / "results.md").read_text()
    assert "gelu 8x33 bfloat16" in table
    assert re.search(r"comparison with cudnn .* NOT RUN .* needs a GPU", table)
    stored = tmp_path / "results.jsonl"
    assert set(record.load([stored]).results[0].figures) == {"eager", "ours", "copy"}
    assert (tmp_path / "speed.png").stat().st_size

    assert run.main(["--report", str(stored), "--out", str(tmp_path / "again")]) == 0
    assert (tmp_path / "again" / "results.md").read_text() == table


def test_a_wrong_result_of_ours_fails_the_run(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(RIVALS, "ours", make_rival(F.relu))
    assert run.main(["--device", "cpu", "--op", "gelu", "--size", "64", "--out", str(tmp_path)])
    assert "Rejected" in (tmp_path / "results.md").read_text()


def test_freeing_older_memory_does_not_count_against_a_block() -> None:
    with recording_cpu_bytes():
        older = torch.empty(4096, dtype=torch.uint8)
    with recording_cpu_bytes() as held:
        del older
        torch.empty(64, dtype=torch.uint8)
    assert (min(held), max(held), held[-1]) == (0, 64, 0)
