"""What is particular to the Triton backend. The shared suite holds its results to the contract."""

import importlib
import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import checks, row_shapes
from harness.activations import BY_NAME, VARIANTS, Variant
from harness.cases import LOOPS
from harness.tensors import assert_near, assert_same, each, leaf, randn, run, sweep

import activations_cuda as ac
import activations_cuda.functional as AF
from activations_cuda.dispatch import kernels
from activations_cuda.ops.bias_activation.reference import compute_keep_mask
from activations_cuda.ops.parametric.catalog import MEMBERS
from activations_cuda.ops.pointwise.formulas import FORMULAS
from activations_cuda.ops.pointwise.higher_formulas import HIGHER

ROOT = Path(__file__).parents[2]


def python(source, **environment):
    """Runs in a fresh process, since Triton decides whether to interpret as it is imported."""
    ignored = ("TRITON_INTERPRET", "ACTIVATIONS_CUDA_BACKEND")
    inherited = {key: value for key, value in os.environ.items() if key not in ignored}
    preamble = "import sys, pytest, torch, activations_cuda as ac\nAF = ac.functional\n"
    result = subprocess.run(
        [sys.executable, "-c", preamble + textwrap.dedent(source)],
        cwd=ROOT,
        env=inherited | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def test_triton_is_imported_only_once_chosen():
    python(
        """
        x = torch.ones(3, requires_grad=True)
        AF.gelu(x).sum().backward()
        assert ac.backend_for(x) != "triton" and "triton" not in sys.modules
        with ac.use_backend("triton"):
            assert ac.backend_for(x) == "triton" and "triton" in sys.modules
        """,
        TRITON_INTERPRET="1",
    )


def test_triton_is_unavailable_on_a_cpu_without_the_interpreter():
    python(
        """
        with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"), ac.use_backend("triton"):
            pass
        ac.dispatch.native.get_unavailable_reason = lambda device: "It was not built."
        with pytest.warns(UserWarning, match="reference backend"):
            assert ac.backend_for(torch.ones(1)) == "reference"
        """,
        CUDA_VISIBLE_DEVICES="",
    )


@pytest.mark.slow
def test_a_new_length_or_constant_compiles_nothing():
    python(
        """
        sys.path.insert(0, "tools")
        import check_triton as check

        ac.dispatch.backends._resolve_backend = lambda chosen, device: "triton"

        def same_kernels(call, *inputs):
            kernel_sets = []
            for x in inputs:
                with check.compiling(90) as kernels:
                    call(x)
                kernel_sets.append(set(kernels))
            assert kernel_sets[0] and all(kernels == kernel_sets[0] for kernels in kernel_sets)

        def shaped(*shapes):
            return [torch.empty(shape) for shape in shapes]

        same_kernels(AF.relu, *shaped(1, 2, 16, 17, 4096, (3, 5, 7), 2**20 + 1))
        same_kernels(check.masked, *shaped(1, 8, 33, 2**16))
        same_kernels(AF.swiglu, *shaped((2, 16), (16, 48), (3, 7, 2000), (1001, 4096)))
        same_kernels(
            lambda x: check.bias_activate(x, "relu"), *shaped((2, 16), (64, 24), (3, 333, 768))
        )
        same_kernels(check.softmax, *shaped((2, 65), (16, 100), (1001, 127)))
        same_kernels(check.cross_entropy, *shaped((2, 32000), (16, 128256), (3, 2**19)))
        same_kernels(
            lambda slope: AF.leaky_relu(torch.empty(9, dtype=torch.float64), slope),
            *(0.0, 1.0, 0.01, -16.0, 1e-30),
        )
        """
    )


@pytest.mark.kernel
class TestInterpreted:
    __test__ = os.environ.get("TRITON_INTERPRET") == "1"

    @pytest.fixture(autouse=True)
    def triton(self):
        with ac.use_backend("triton"):
            for name in ("tiles", "tiling"):
                importlib.import_module(f"activations_cuda.dispatch.triton.{name}")
            yield ac.dispatch.triton

    @pytest.fixture
    def gpu_tiles(self, triton, monkeypatch):
        """Tiles keep the size that they have on a GPU, however large the tensor."""
        caches = triton.tiling._tile_pointwise, triton.tiling._tile_reduction
        monkeypatch.setattr(triton.tiling, "_INTERPRETED_TILE", 0)
        for cache in caches:
            cache.cache_clear()
        yield
        for cache in caches:
            cache.cache_clear()

    @pytest.fixture
    def gpu_arithmetic(self, monkeypatch):
        """Fused multiply-adds, and the worst error that PTX allows its approximate instructions."""
        from triton.runtime.interpreter import TensorHandle, interpreter_builder

        def replace(name, exact, ulps=0, flushes=False):
            original = getattr(interpreter_builder, name)

            def instruction(*operands):
                if operands[0].data.dtype != np.float32:
                    return original(*operands)
                wide = exact(*(operand.data.astype(np.float64) for operand in operands))
                result = approximate(wide, ulps)
                if flushes:
                    result[abs(result) < np.finfo(np.float32).tiny] = 0
                return TensorHandle(result, operands[0].dtype.scalar)

            monkeypatch.setattr(interpreter_builder, name, instruction)

        def approximate(exact, ulps):
            """The farthest float32 within `ulps`, on a side that a hash of the value picks."""
            nearest = exact.astype(np.float32)
            if not ulps:
                return nearest
            side = np.where(nearest.view(np.uint32) * np.uint32(0x9E3779B1) >> 31, 1, -1)
            moved = (exact + side * (ulps - 0.5) * np.spacing(nearest)).astype(np.float32)
            return np.where(np.isfinite(nearest) & (nearest != exact), moved, nearest)

        def exp(x):
            return np.exp2(np.float32(x * np.float32(np.log2(np.e))).astype(np.float64))

        replace("create_fma", lambda x, y, z: x * y + z)
        replace("create_exp2", np.exp2, ulps=2, flushes=True)
        replace("create_exp", exp, ulps=2)
        replace("create_fdiv", np.divide, ulps=1, flushes=True)

    @each("name", vars(kernels))
    def test_kernel_has_a_triton_launcher(self, name):
        declaration = getattr(kernels, name).__wrapped__
        family = declaration.__module__.rpartition(".")[0]
        launcher = getattr(importlib.import_module(f"{family}.triton"), name)
        # A launcher takes the results, and then the declaration's parameters.
        inspect.signature(launcher).bind("results", *inspect.signature(declaration).parameters)

    def test_triton_has_every_formula(self):
        from activations_cuda.ops.parametric import triton as parametric
        from activations_cuda.ops.pointwise import triton_formulas, triton_higher

        assert triton_formulas.FORMULAS.keys() == FORMULAS.keys()
        assert triton_higher.HIGHER.keys() == HIGHER.keys()
        assert parametric.FORMULAS.keys() == MEMBERS.keys()

    @each("case", LOOPS)
    def test_a_backward_uses_the_backend_of_its_forward(self, case, triton, monkeypatch):
        x, *others = case.inputs()
        x = leaf(x)
        y = case.ours(x, *others)
        expected = torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)
        launches, kernel = [], triton.tiles.each_tile
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda *_, **__: launches.append(1)])
        with ac.use_backend("reference"):
            assert_same(torch.autograd.grad(y, x, torch.ones_like(y)), expected)
        # The gradient of `step` is zero, and so needs no kernel unless it has a surrogate.
        assert bool(launches) == (case.name != "step")

    @each("variant", [*VARIANTS, Variant("swish", (1e-3,)), Variant("softplus", (1e-4, 20.0))])
    def test_formulas_survive_approximate_instructions(self, variant, gpu_arithmetic):
        tail = torch.linspace(-1.1e5, -8e4, 300)
        x = torch.cat([sweep(torch.float32, 5000), randn(15_000), tail, tail * 10])
        checks.check_pointwise(variant, x)

    @each("shape", [(19, 5), (5, 301), (2, 20_001)])
    def test_rows_survive_approximate_instructions(self, shape, gpu_arithmetic, gpu_tiles):
        x = row_shapes.logits(shape, torch.float32)
        checks.check_softmax(x, 1, log=False)
        checks.check_softmax(x, 1, log=True)
        checks.check_cross_entropy(x, row_shapes.labels(x), reduction="none")
        checks.check_cross_entropy(x, row_shapes.labels(x), label_smoothing=0.1, z_loss=0.01)

    @each("shape", [(300, 20), (9, 4097), (2, 16391), (2, 130, 70), (1, 4200, 16)])
    def test_rows_in_tiles_of_gpu_size(self, shape, gpu_tiles):
        x = row_shapes.logits(shape, torch.float32)
        checks.check_softmax(x, 1, log=True)
        checks.check_cross_entropy(x, row_shapes.labels(x), label_smoothing=0.1)

    @each("width, dtype", [(16391, torch.float32), (32776, torch.bfloat16)])
    def test_rows_that_one_program_sweeps_twice(self, width, dtype, triton, monkeypatch):
        monkeypatch.setattr(triton.tiling, "_MANY_ROWS", 1)
        launches, kernel = [], triton.tiles.each_tile
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda *_, **__: launches.append(1)])
        x = row_shapes.logits((3, width), dtype)
        x[1, :9000], x[2, ::5000] = -torch.inf, 50
        checks.check_softmax(x, 1, log=False)
        assert len(launches) == 2
        x[1] = 0
        checks.check_softmax(x, 1, log=True)
        keeps, sink = randn(3, width) > 0, randn(1)[0]
        keeps[0] = False
        actual = run(lambda x: AF.masked_softmax(x, keeps, sink=sink), x)
        monkeypatch.setattr(triton.tiling, "_MANY_ROWS", 4)
        assert_near(actual, run(lambda x: AF.masked_softmax(x, keeps, sink=sink), x))

    @each("shape", [(130, 72), (4100, 3)])
    def test_channels_in_tiles_of_gpu_size(self, shape, gpu_tiles):
        checks.check_bias_activation(BY_NAME["gelu"], randn(*shape), randn(shape[-1]))

    def test_an_operand_broadcast_along_skewed_rows(self):
        x, upstream = randn(3, 16391), randn(3, 1).expand(3, 16391)
        actual = run(lambda x: AF.log_softmax(x, 1), x, upstream=upstream)
        assert_near(actual, run(lambda x: AF.log_softmax(x, 1), x, upstream=upstream.contiguous()))

    def test_offsets_and_indices_pass_32_bits(self, triton, monkeypatch):
        """Runs only the last tile of a tensor that repeats one short row."""
        from triton.runtime.interpreter import interpreter_builder

        x = randn(1000).expand(2**32 // 1000 + 2**10, 1000)
        y = torch.zeros(1000).expand_as(x)
        tiles = triton.tiling.tile_pointwise(y)
        index = interpreter_builder.create_get_program_id

        def last_program(axis):
            interpreter_builder.grid_idx = (tiles.parts - 1, 0, 0)
            return index(axis)

        monkeypatch.setattr(interpreter_builder, "create_get_program_id", last_program)
        monkeypatch.setattr(triton.tiling, "tile_pointwise", lambda lead: tiles._replace(parts=1))
        relu = ac.ops.pointwise.catalog.Formula("relu")
        launchers = importlib.import_module("activations_cuda.ops.bias_activation.triton")
        launchers.bias_activate(y, x, torch.zeros(1000), torch.tensor(5), relu, 0.5)
        keeps = compute_keep_mask((1000,), torch.tensor(5 + x.numel() - 1000), 0.5)
        assert_same(y[0], x[0].relu() * keeps * 2)

    def test_kernels_check_what_they_index_by(self):
        x, constants = torch.ones(4, 5), (0.0, 0.0, 0.0)
        with pytest.raises(RuntimeError, match=r"shape \[4, 3\]"):
            kernels.activate_backward("triton", x[:, :3], x, "relu", *constants)
        with pytest.raises(RuntimeError, match="mask must be 3"):
            short = torch.ones(2, dtype=torch.uint8)
            kernels.mask_backward("triton", x, short, [5, 1], "leaky_relu", *constants)
        with pytest.raises(RuntimeError, match="1 or 5 slopes"):
            kernels.prelu("triton", x, torch.ones(4))
        with pytest.raises(RuntimeError, match="saved must hold 3"):
            labels, options = torch.zeros(4, dtype=torch.int64), (-100, 0.0, 1.0, 0.0, 0.0)
            kernels.cross_entropy_backward(
                "triton", x[0, :4], None, x[:2, :4], x, labels, None, *options
            )
