"""The one list of cases, as named suites. Sizes keep a whole run to minutes on two cores."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .case import Case, K, M
from .inputs import DISTRIBUTIONS, LAYOUTS
from .modes import REFERENCE_MODES
from .operations import DENSE_OPS, FAMILIES, LINEAR_FAMILIES, OPERATIONS
from .rivals import onnx_runtime

#: An element count; a count and the last dimension; or a whole shape.
Size = int | tuple[int, int] | list[int]

COMMON_POINTWISE = (
    *("sigmoid", "tanh", "relu", "leaky_relu", "prelu"),
    *("elu", "gelu", "gelu_tanh", "silu"),
)
#: The less common functions of torch.nn, and attention sinks.
LESS_COMMON = (
    *("binary_loss", "logsigmoid", "softsign", "tanhshrink", "threshold"),
    *("hardshrink", "softshrink", "rrelu", "softmin", "softmax_sink"),
)
#: The families with a kernel that memory should bound, and an op that stands for each.
FLAGSHIPS = {
    "pointwise": "gelu",
    "softmax": "softmax",
    "cross_entropy": "cross_entropy",
    "gated": "swiglu",
    "bias_dropout": "bias_gelu_dropout",
}
#: The ops of each family in the suite of seeded random shapes.
RANDOM_SHAPE_OPS = {
    "pointwise": COMMON_POINTWISE,
    "softmax": ("softmax", "log_softmax", "softmax_dim0"),
    "cross_entropy": ("cross_entropy",),
    "gated": ("swiglu", "geglu", "reglu"),
}
_RANDOM_CASES_PER_FAMILY = 18
MAIN_DTYPES = ("float32", "bfloat16")
#: SmolLM2-135M's output layer, at 4096 tokens.
LANGUAGE_HEAD = [4096, 576, 49152]
#: The same features with Llama 3's classes, and few enough tokens for the dense heads on a CPU.
SAMPLER_HEAD = [512, 576, 128256]

#: The families of the heads' functions of logits.
HEAD_FAMILIES = ("token_log_probs", "distillation")

#: Bytes in one tensor from which a case is taken to be outside the cache.
OUT_OF_CACHE = 30 * M

#: Each family's shapes on a CPU, from real models. A GPU gets as many more rows as fill it.
MODEL_SHAPES = {
    # ViT-B on one image, BERT on 2 x 512 tokens, ResNet's first stage on 32 images, GPT-2 on 4096.
    "pointwise": ([197, 3072], [1024, 3072], [32, 64, 56, 56], [4096, 3072]),
    # Attention in BERT, ViT-B, BERT, GPT-2 and Llama; ImageNet's classes; two vocabularies.
    "softmax": (
        *([6144, 128], [9456, 197], [6144, 512], [12288, 1024], [2048, 4096]),
        *([512, 1000], [64, 32000], [32, 128256]),
    ),
    # ImageNet, ImageNet-21K, and the vocabularies of Llama 2, GPT-2, Llama 3 and Qwen.
    "cross_entropy": (
        *([512, 1000], [128, 21843], [128, 32000], [256, 50257], [64, 128256], [128, 151936]),
    ),
    # The MLPs of SmolLM2-135M, Qwen2.5-0.5B, Llama-3.2-1B and Llama-3-8B.
    "gated": ([256, 1536], [512, 4864], [512, 8192], [1024, 14336]),
    "bias_dropout": ([197, 3072], [1024, 3072], [4096, 3072]),
}
_CHANNELS = 32


class Job(NamedTuple):
    suite: str
    case: Case
    #: Besides eager, which every timed case has.
    rivals: tuple[str, ...]
    timed: bool = True


def _make_shape(op: str, size: Size, layout: str) -> tuple[int, ...]:
    operation = OPERATIONS[op]
    linear = operation.family in LINEAR_FAMILIES
    if isinstance(size, list):
        ranks = (3,) if linear else (4,) if operation.image else (2, 4)
        if len(size) not in ranks:
            raise ValueError(f"{op} needs {' or '.join(map(str, ranks))} dimensions, got {size}")
        return tuple(size)
    count, width = size if isinstance(size, tuple) else (size, min(size, 1024))
    rows = max(1, round(count / width))
    if linear:
        return (rows, width, 256) if operation.family == "activation_linear" else (rows, 256, width)
    if operation.image or layout == "channels_last":
        side = max(1, min(64, math.isqrt(count // _CHANNELS)))
        return max(1, round(count / (_CHANNELS * side * side))), _CHANNELS, side, side
    return rows, width


@dataclass(frozen=True)
class Planner:
    """Makes the cases for one machine and seed."""

    device: str
    all_threads: int
    seed: int

    def grid(
        self,
        ops: Iterable[str],
        sizes: Iterable[Size],
        dtypes: Iterable[str] = MAIN_DTYPES,
        *,
        layouts: Iterable[str] = ("contiguous",),
        modes: Iterable[str] = ("train",),
        distributions: Iterable[str] = ("normal",),
        threads: Iterable[int] | None = None,
    ) -> list[Case]:
        """Every combination that makes sense, on all threads unless told otherwise."""
        counts = dict.fromkeys(threads or [self.all_threads])
        axes = itertools.product(ops, sizes, dtypes, layouts, modes, distributions, counts)
        return [
            Case(
                op,
                _make_shape(op, size, layout),
                dtype,
                layout,
                mode,
                *rest,
                self.device,
                self.seed,
            )
            for op, size, dtype, layout, mode, *rest in axes
            if mode != "in_place" or OPERATIONS[op].in_place
        ]

    def list_default_rivals(self, case: Case) -> tuple[str, ...]:
        """The rivals that cost little to prepare."""
        family = OPERATIONS[case.op].family
        rivals = ["ours"]
        if self.device == "cuda":
            rivals += ["ours_triton", "cudnn", "cudnn_graph", "liger"]
        if family == "linear_cross_entropy":
            return (*rivals, "torch_chunked", "cut_cross_entropy", "trl")
        if family in ("linear_heads", "sampler_heads"):
            return (*rivals, "trl")
        if family in HEAD_FAMILIES:
            return tuple(rivals)
        if (self.device == "cuda" or case.nbytes >= OUT_OF_CACHE) and family not in LINEAR_FAMILIES:
            rivals.append("copy")
        return tuple(rivals)

    def _make_sweep(self, ops: Sequence[str]) -> list[Case]:
        """A family's target grid. On a CPU its cases take turns at one thread and all of them."""
        shapes = MODEL_SHAPES[OPERATIONS[ops[0]].family]
        if self.device == "cuda":
            widths = dict.fromkeys(shape[-1] for shape in shapes if len(shape) == 2)
            return self.grid(ops, itertools.product((16 * M, 128 * M), widths))
        axes = itertools.product(*map(enumerate, (ops, shapes, MAIN_DTYPES)))
        return [
            case
            for (i, op), (j, shape), (k, dtype) in axes
            for case in self.grid(
                [op], [shape], [dtype], threads=[self.all_threads if (i + j + k) % 2 else 1]
            )
        ]

    def _make_headline_jobs(self) -> list[Job]:
        """What a first few minutes on a GPU should show, the most telling first."""
        widths = {"softmax": 4096, "cross_entropy": 128256, "swiglu": 14336}
        ops = [*FLAGSHIPS.values(), "silu", "relu", "sigmoid", "tanh"]
        rounds = [(128 * M, "bfloat16"), (128 * M, "float32"), (16 * M, "bfloat16")]
        rounds += [(M, "bfloat16"), (64 * K, "bfloat16")]
        return [
            Job("headline", case, ("ours", "cudnn", "cudnn_graph", "copy"))
            for count, dtype in rounds
            for op in ops
            for case in self.grid([op], [(count, min(widths.get(op, 4096), count))], [dtype])
        ]

    def _make_cpu_jobs(self) -> list[Job]:
        """Large tensors on the heap that users get, and forward alone beside ONNX Runtime."""
        large = [
            replace(case, heap="default")
            for op in (*FLAGSHIPS.values(), "silu", "relu")
            for case in self.grid([op], [max(MODEL_SHAPES[OPERATIONS[op].family], key=math.prod)])
        ]
        # On one thread, since two pools of spinning threads would slow each other.
        forward = self.grid(
            onnx_runtime.NODES,
            [[512, 512], [1024, 3072], [4096, 3072]],
            ["float32"],
            modes=["inference"],
            threads=[1],
        )
        return [Job("default_heap", case, ("ours",)) for case in large] + [
            Job("onnxruntime", case, ("ours", "onnxruntime")) for case in forward
        ]

    def _draw_odd_shapes(self) -> Iterator[Case]:
        draw = random.Random(self.seed)
        for op in [*FLAGSHIPS.values(), "silu", "relu6", "log_softmax"] * 2:
            count, width = int(2 ** draw.uniform(18.2, 22)), int(2 ** draw.uniform(2, 16)) | 1
            rows = -(-count // width) | 1
            yield from self.grid([op], [[rows, width]], [draw.choice(MAIN_DTYPES)])

    def _draw_random_shapes(self) -> Iterator[Case]:
        """Shapes that no kernel was tuned to: 400K to 10M elements, in rows of 16 to 4096."""
        generator = random.Random(self.seed)

        def draw_log_uniform(low: int, high: int) -> int:
            return round(low * (high / low) ** generator.random())

        for ops in RANDOM_SHAPE_OPS.values():
            for op in itertools.islice(itertools.cycle(ops), _RANDOM_CASES_PER_FAMILY):
                size = draw_log_uniform(400_000, 10_000_000), draw_log_uniform(16, 4096)
                dtype = generator.choice(MAIN_DTYPES)
                threads = generator.choice([1, self.all_threads])
                yield from self.grid([op], [size], [dtype], threads=[threads])

    def _make_rival_cases(self) -> list[Case]:
        """For each family, float32 beyond the cache and bfloat16 within it."""
        small, large = (16 * M, 128 * M) if self.device == "cuda" else (M, 16 * M)
        plan = (
            ("gelu", large, "float32"),
            ("silu", small, "bfloat16"),
            ("softmax", large, "float32"),
            ("log_softmax", (small, 4096), "bfloat16"),
            ("cross_entropy", (small, 1000), "bfloat16"),
            ("cross_entropy", (large, 50257), "float32"),
            ("swiglu", large, "float32"),
            ("swiglu", small, "bfloat16"),
            ("bias_gelu_dropout", large, "float32"),
            ("bias_gelu_dropout", small, "bfloat16"),
        )
        return [case for op, size, dtype in plan for case in self.grid([op], [size], [dtype])]

    def jobs(self) -> list[Job]:
        """Every suite."""
        grid, gpu, single = self.grid, self.device == "cuda", ["float32"]
        flagships, medium = list(FLAGSHIPS.values()), 16 * M if gpu else M
        linear_dtypes = MAIN_DTYPES if gpu else single
        softmaxes, gates = ("softmax", "log_softmax"), ("swiglu", "geglu", "reglu")
        swept = {*COMMON_POINTWISE, *softmaxes, *gates, *flagships, *LESS_COMMON}
        others = [op for family in FLAGSHIPS for op in FAMILIES[family] if op not in swept]
        heads = [LANGUAGE_HEAD, [8192, 2048, 128256]] if gpu else [LANGUAGE_HEAD]
        sampler_heads = [[8192, 2048, 128256] if gpu else SAMPLER_HEAD]
        usual = {
            "pointwise": self._make_sweep(COMMON_POINTWISE),
            "softmax": self._make_sweep(softmaxes),
            "cross_entropy": self._make_sweep(["cross_entropy"]),
            "gated": self._make_sweep(gates),
            "bias_dropout": self._make_sweep(["bias_gelu_dropout"]),
            "activation_linear": grid(
                FAMILIES["activation_linear"], [[16384 if gpu else 2048, 1536, 384]], linear_dtypes
            ),
            "linear_cross_entropy": grid(FAMILIES["linear_cross_entropy"], heads, linear_dtypes),
            "linear_heads": grid(FAMILIES["linear_heads"], heads, linear_dtypes),
            "sampler_heads": grid(
                [*DENSE_OPS, *DENSE_OPS.values(), "linear_token_scales_frozen"],
                sampler_heads,
                linear_dtypes,
            )
            + grid(["linear_float32_logits_frozen"], sampler_heads, ["bfloat16"]),
            "heads": grid(
                [op for family in HEAD_FAMILIES for op in FAMILIES[family]],
                [[4096, 128256]] if gpu else [[256, 49152], [64, 151936]],
            ),
            "variants": grid(others, [medium])
            + grid(flagships, [medium], ["float16", "float64"])
            + grid([*softmaxes, "cross_entropy"], [(medium, 10)]),
            "small": grid(["silu", *flagships], [64, 4 * K, 32 * K, 256 * K], single, threads=[1])
            + grid(["silu"], [64], single, modes=["inference"], threads=[1]),
            "layouts": grid(flagships, [medium], single, layouts=LAYOUTS[1:]),
            "distributions": grid(
                [*flagships, "sigmoid", "silu"],
                [medium],
                single,
                distributions=[*DISTRIBUTIONS][1:],
            ),
            "modes": grid(flagships, [medium], modes=["inference"])
            + grid(
                ["relu", "gelu", "softmax"],
                [2 * medium, 5 * medium, 16 * medium],
                single,
                modes=["consumed"],
            )
            + grid(["relu", "relu6", "elu", "silu"], [medium], modes=["in_place"]),
            "transforms": grid([*flagships, "silu"], [medium], single, modes=REFERENCE_MODES),
            "random": list(self._draw_random_shapes()),
            "odd": list(self._draw_odd_shapes()),
        }
        jobs = [
            Job(suite, case, self.list_default_rivals(case))
            for suite, cases in usual.items()
            for case in cases
        ]
        for case in grid(flagships[:4], [10 * M, 100 * M], single):
            jobs.append(Job("scaling", case, ("ours",)))
        for case in grid(["linear_cross_entropy"], [[2048, 16, 32768], [20480, 16, 32768]], single):
            jobs.append(Job("scaling", case, ("ours",), timed=False))
        for case in grid(flagships, [64, medium], single):
            compiled = ["ours_compiled"] * (case.elements > 64 and case.op in ("gelu", "swiglu"))
            jobs.append(Job("entry_points", case, ("ours", "ours_layer", *compiled)))
        for case in grid(FAMILIES["learned"], [medium // 4, 4 * medium], threads=[1]):
            jobs.append(Job("learned", case, ("ours", "compile")))
        for case in grid(LESS_COMMON, [medium // 4, 4 * medium], threads=[1]):
            compiled = ["compile"] * (case.elements > medium and case.dtype == "float32")
            jobs.append(Job("less_common", case, ("ours", *compiled)))
        for case in self._make_rival_cases():
            jobs.append(Job("rivals", case, ("compile", *self.list_default_rivals(case))))
        return self._make_headline_jobs() + jobs if gpu else jobs + self._make_cpu_jobs()
