"""The project's speed and memory targets, and the figure that a run reached for each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Literal, NamedTuple

from .case import K, M, Result
from .modes import REFERENCE_MODES
from .operations import DENSE_OPS, OPERATIONS
from .suites import FLAGSHIPS, HEAD_FAMILIES, LANGUAGE_HEAD, LESS_COMMON, OUT_OF_CACHE

#: Each family's mean speed-up over eager on a CPU, on the shapes of real models.
CPU_MEANS = {"pointwise": 2.2, "softmax": 2, "cross_entropy": 3, "gated": 2.5, "bias_dropout": 5}

#: Each family's mean and lowest speed-up on seeded random shapes.
CPU_RANDOM_SHAPE_TARGETS = {
    "pointwise": (2.4, 1),
    "softmax": (2.1, 1.3),
    "cross_entropy": (3, 2),
    "gated": (2.5, 1),
}

#: Mean speed-ups of single functions, at 256K and 4M elements.
CPU_FUNCTION_MEANS = {"learned_snake": 5, "learned_xielu": 10, "binary_loss": 5, "logsigmoid": 4}

Figure = Callable[[Result], float | None]


class Verdict(NamedTuple):
    target: str
    sense: Literal[">=", "<="]
    bound: float
    reached: float
    cases: int
    #: The case that set the figure, unless it is a mean.
    worst: str

    @property
    def met(self) -> bool:
        return self.reached >= self.bound if self.sense == ">=" else self.reached <= self.bound


def _evaluate_target(
    target: str,
    results: Sequence[Result],
    figure: Figure,
    sense: Literal[">=", "<="],
    bound: float,
    mean: bool = False,
) -> Iterator[Verdict]:
    """The verdict on the worst case, or on the geometric mean. Nothing, if no case has a figure."""
    figures = [(value, str(r.case)) for r in results if (value := figure(r)) is not None]
    if figures:
        worst, case = min(figures) if sense == ">=" else max(figures)
        if mean:
            reached = geometric_mean(value for value, _ in figures)
            yield Verdict(f"{target}, mean", sense, bound, reached, len(figures), "")
        else:
            yield Verdict(target, sense, bound, worst, len(figures), case)


def _speed(*over: str, of: str = "ours") -> Figure:
    return lambda result: result.speedup(*over, of=of)


def _time(over: str, of: str = "ours") -> Figure:
    return lambda result: result.speedup(of, of=over)


def _share(field: str) -> Figure:
    def figure(result: Result) -> float | None:
        ours, eager = (getattr(result.figures.get(n), field, None) for n in ("ours", "eager"))
        return ours / eager if ours is not None and eager else None

    return figure


def _loss_memory(result: Result) -> float | None:
    """Peak memory over its budget: the gradient, 1% more, and 16 bytes a row."""
    case, ours = result.case, result.figures.get("ours")
    return ours and ours.peak_bytes / (1.01 * case.nbytes + 16 * case.elements / case.shape[1])


def _filter_family(results: Sequence[Result], family: str) -> list[Result]:
    return [result for result in results if OPERATIONS[result.case.op].family == family]


def _filter_suite(results: Sequence[Result], suite: str) -> list[Result]:
    return [result for result in results if result.suite == suite]


def _filter_ops(results: Sequence[Result], *ops: str) -> list[Result]:
    return [result for result in results if result.case.op in ops]


def _over_cudnn(result: Result) -> float | None:
    """Against the faster of cuDNN's two APIs."""
    apis = [name for name in ("cudnn", "cudnn_graph") if result.seconds(name)]
    return result.speedup(*apis) if apis else None


def _worst_round(result: Result) -> float | None:
    """Eager's slowest round over ours. A round that finds the heap trimmed is slow for either."""
    figures = result.figures
    return result.speedup("eager") and max(figures["eager"].rounds) / max(figures["ours"].rounds)


def _check_cpu_targets(results: Sequence[Result]) -> Iterator[Verdict]:
    large = [r for r in results if r.case.elements >= 256 * K and r.case.mode == "train"]
    kept, eager = [r for r in large if r.case.heap == "kept"], _speed("eager")
    for family, bound in CPU_MEANS.items():
        cases = _filter_family(kept, family)
        yield from _evaluate_target(
            f"{family}: speed / eager", _filter_suite(kept, family), eager, ">=", bound, True
        )
        yield from _evaluate_target(f"{family}: speed / eager", cases, eager, ">=", 1)
        uncached = [result for result in cases if result.case.nbytes >= OUT_OF_CACHE]
        best = _speed("eager", "compile")
        yield from _evaluate_target(
            f"{family}, large: speed / best of eager, compile", uncached, best, ">=", 2
        )
        yield from _evaluate_target(
            f"{family}, large: time / copy", uncached, _time("copy"), "<=", 1.3
        )
    for family, (mean_bound, lowest_bound) in CPU_RANDOM_SHAPE_TARGETS.items():
        cases = _filter_family(_filter_suite(kept, "random"), family)
        name = f"{family}, random shapes: speed / eager"
        yield from _evaluate_target(name, cases, eager, ">=", mean_bound, True)
        yield from _evaluate_target(name, cases, eager, ">=", lowest_bound)
    wide = [result for result in _filter_suite(kept, "softmax") if result.case.shape[-1] >= 128]
    yield from _evaluate_target("softmax from 128 wide: speed / eager", wide, eager, ">=", 1.3)
    for op, bound in CPU_FUNCTION_MEANS.items():
        yield from _evaluate_target(
            f"{op}: speed / eager", _filter_ops(kept, op), eager, ">=", bound, True
        )
    for name, cases in (
        ("learned", _filter_family(kept, "learned")),
        ("less common", _filter_ops(kept, *LESS_COMMON)),
    ):
        yield from _evaluate_target(f"{name}: speed / eager", cases, eager, ">=", 1)
        yield from _evaluate_target(
            f"{name}: speed / compile", cases, _speed("compile"), ">=", 1.5, True
        )
    faulting = [result for result in large if result.case.heap == "default"]
    yield from _evaluate_target("default heap: speed / eager", faulting, eager, ">=", 1, True)
    yield from _evaluate_target(
        "default heap: speed / eager, worst round", faulting, _worst_round, ">=", 1
    )
    for mean in (True, False):
        target = "forward: speed / ONNX Runtime"
        yield from _evaluate_target(target, results, _speed("onnxruntime"), ">=", 1, mean)
    tiny = [result for result in _filter_ops(results, "silu") if result.case.elements == 64]
    yield from _evaluate_target("64 elements: time / stock SiLU", tiny, _time("eager"), "<=", 3)
    transforms = [result for result in results if result.case.mode in REFERENCE_MODES]
    yield from _evaluate_target(
        "reference paths: time / eager", transforms, _time("eager"), "<=", 3
    )


def _check_gpu_targets(results: Sequence[Result]) -> Iterator[Verdict]:
    trained = [result for result in results if result.case.mode == "train"]
    large = [result.on_device() for result in trained if result.case.elements >= 15 * M]
    grids = [result for result in large if result.suite in (*FLAGSHIPS, "headline")]
    pointwise, losses = _filter_family(grids, "pointwise"), _filter_family(grids, "cross_entropy")
    wide = [r for r in _filter_family(grids, "softmax") + losses if r.case.shape[-1] >= 1024]
    heads = _filter_ops(large, "linear_cross_entropy")
    for name, cases, rival, bound in (
        ("pointwise", pointwise, "copy", 0.9),
        ("pointwise", pointwise, "eager", 1),
        ("rows from 1024 wide", wide, "copy", 0.85),
        ("cross_entropy", losses, "eager", 2),
        ("gated", _filter_family(grids, "gated"), "eager", 1.6),
        ("bias_dropout", _filter_family(grids, "bias_dropout"), "eager", 2),
        ("linear_cross_entropy", heads, "eager", 1),
    ):
        yield from _evaluate_target(f"{name}: speed / {rival}", cases, _speed(rival), ">=", bound)
    for family in (*FLAGSHIPS, "linear_cross_entropy"):
        cases = _filter_family(large, family)
        yield from _evaluate_target(f"{family}: speed / cuDNN", cases, _over_cudnn, ">=", 1)
        yield from _evaluate_target(f"{family}: speed / liger", cases, _speed("liger"), ">=", 1)
    small = [result for result in trained if 64 * K <= result.case.elements < 15 * M]
    yield from _evaluate_target(
        "64K to 15M elements: wall speed / eager", small, _speed("eager"), ">=", 1
    )
    yield from _evaluate_target(
        "Triton: time / our CUDA", large, _time("ours", of="ours_triton"), "<=", 1.1
    )
    yield from _evaluate_target(
        "Triton: speed / liger", large, _speed("liger", of="ours_triton"), ">=", 1
    )


def _check_memory_targets(results: Sequence[Result]) -> Iterator[Verdict]:
    losses = _filter_suite(results, "cross_entropy")
    yield from _evaluate_target(
        "cross_entropy: peak / (gradient + 1% + 16 B a row)", losses, _loss_memory, "<=", 1
    )
    pairs, saved = _filter_suite(results, "activation_linear"), _share("saved_bytes")
    smooth = _filter_ops(pairs, "gelu_linear", "silu_linear")
    yield from _evaluate_target(
        "activation_linear, GELU and SiLU: saved / eager", smooth, saved, "<=", 0.5
    )
    yield from _evaluate_target("activation_linear: saved / eager", pairs, saved, "<=", 1)
    yield from _evaluate_target("activation_linear: time / eager", pairs, _time("eager"), "<=", 1)


def _check_head_targets(results: Sequence[Result]) -> Iterator[Verdict]:
    eager = _speed("eager")
    for family in HEAD_FAMILIES:
        cases = _filter_family(_filter_suite(results, "heads"), family)
        yield from _evaluate_target(f"{family}: speed / eager", cases, eager, ">=", 3, True)
    heads = [r for r in results if [*r.case.shape] == LANGUAGE_HEAD and r.case.dtype == "float32"]
    yield from _evaluate_target(
        "linear heads: peak / eager", heads, _share("peak_bytes"), "<=", 1 / 6
    )
    frozen = [result for result in heads if result.case.op.endswith("frozen")]
    yield from _evaluate_target("linear heads, frozen: speed / eager", frozen, eager, ">=", 1)
    yield from _evaluate_target("linear heads: speed / eager", heads, eager, ">=", 0.85)
    loss = _filter_ops(heads, "linear_cross_entropy")
    yield from _evaluate_target("linear_cross_entropy: speed / eager", loss, eager, ">=", 1)
    for rival in ("torch_chunked", "trl"):
        yield from _evaluate_target(f"linear heads: speed / {rival}", heads, _speed(rival), ">=", 1)


def _compute_working_peak_ratio(result: Result) -> float | None:
    """Our peak over eager's, without the weight's dense gradient, which both must return."""
    case, (_, feature_count, class_count) = result.case, result.case.shape
    is_trained = "weight" in OPERATIONS[case.op].operands
    gradient_bytes = is_trained * class_count * feature_count * case.torch_dtype.itemsize
    ours, eager = (getattr(result.figures.get(n), "peak_bytes", None) for n in ("ours", "eager"))
    return (ours - gradient_bytes) / (eager - gradient_bytes) if ours and eager else None


def _check_support_targets(results: Sequence[Result]) -> Iterator[Verdict]:
    """Eager gathers the weight's rows for these ops."""
    cases = _filter_ops(results, *DENSE_OPS)
    seconds = {result.case: result.seconds("ours") for result in results}

    def compute_speedup_over_dense(result: Result) -> float | None:
        own, dense = (
            seconds[result.case],
            seconds.get(replace(result.case, op=DENSE_OPS[result.case.op])),
        )
        return dense / own if own and dense else None

    yield from _evaluate_target(
        "support: speed / our dense head", cases, compute_speedup_over_dense, ">=", 10
    )
    yield from _evaluate_target("support: speed / gather", cases, _speed("eager"), ">=", 1)
    yield from _evaluate_target(
        "support: peak / gather, both beyond the weight's gradient",
        cases,
        _compute_working_peak_ratio,
        "<=",
        0.25,
    )
    yield from _evaluate_target("support: speed / trl", cases, _speed("trl"), ">=", 1)


def _check_scaling_targets(results: Sequence[Result]) -> Iterator[Verdict]:
    scaled = [result for result in _filter_suite(results, "scaling") if "ours" in result.figures]
    smaller = {r.case.op: r for r in sorted(scaled, key=lambda r: -r.case.elements)}
    larger = [result for result in scaled if result is not smaller[result.case.op]]
    timed = [result for result in larger if result.seconds("ours")]

    def growth(measure: Figure) -> Figure:
        return lambda result: measure(result) / measure(smaller[result.case.op])

    def peak(result: Result) -> float:
        return result.figures["ours"].peak_bytes

    def logits_growth(result: Result) -> float:
        """The growth of the peak, as a share of the added tokens' logits."""
        base = smaller[result.case.op]
        added = (result.case.nbytes - base.case.nbytes) / result.case.shape[1]
        return (peak(result) - peak(base)) / added

    yield from _evaluate_target(
        "10x the size: time", timed, growth(lambda r: r.seconds("ours")), "<=", 10
    )
    yield from _evaluate_target("10x the size: peak memory", timed, growth(peak), "<=", 10)
    heads = _filter_ops(larger, "linear_cross_entropy")
    # What remains is each token's own gradient and loss.
    yield from _evaluate_target(
        "10x the tokens: added peak / added logits", heads, logits_growth, "<=", 0.01
    )


def compute_verdicts(results: Sequence[Result], import_seconds: float | None) -> list[Verdict]:
    """A verdict for each target that these results bear on."""
    all_verdicts = [
        *_check_cpu_targets([result for result in results if result.case.device == "cpu"]),
        *_check_gpu_targets([result for result in results if result.case.device == "cuda"]),
        *_check_memory_targets(results),
        *_check_head_targets(results),
        *_check_support_targets(results),
        *_check_scaling_targets(results),
    ]
    if import_seconds is not None:
        all_verdicts.append(
            Verdict("import: seconds beyond torch's", "<=", 0.1, import_seconds, 1, "")
        )
    return all_verdicts
