"""What serves a GPU that the CUDA library cannot, and what a full GPU raises."""

import pytest
import torch
from harness.process import run_python
from harness.stand_in import cost
from harness.tensors import each

import activations_cuda.functional as AF

pytestmark = pytest.mark.stand_in


def served_and_warnings(setup, **environment):
    process = run_python(
        f"""
        import pathlib, warnings
        warnings.simplefilter("always")
        # Python aborts if it exits while autograd's device thread still frees Python objects.
        torch.autograd.set_multithreading_enabled(False)
        torch.cuda.init()
        {setup}
        x = torch.empty(4, 8, device="cuda", requires_grad=True)
        AF.softmax(AF.gelu(x), 1).sum().backward()
        print(ac.backend_for(x))
        """,
        **environment,
    )
    assert process.returncode == 0, process.stderr
    (warning,) = (line for line in process.stderr.splitlines() if "activations_cuda serves" in line)
    return process.stdout.strip(), warning


NO_LIBRARY = "ac.dispatch.native.get_library_path = lambda device_type: pathlib.Path('absent.so')"


def test_triton_is_selected_without_the_cuda_library():
    backend, warning = served_and_warnings(NO_LIBRARY)
    assert backend == "triton" and "was not built" in warning


def test_reference_is_selected_without_library_or_c_compiler(tmp_path):
    no_compiler = {"CC": str(tmp_path / "absent-cc"), "TRITON_CACHE_DIR": str(tmp_path)}
    backend, warning = served_and_warnings(NO_LIBRARY, **no_compiler)
    assert backend == "reference" and "absent-cc" in warning


def test_rocm_warning_says_untested():
    backend, warning = served_and_warnings(
        "torch.version.hip = '7.0'; "
        "ac.dispatch.backends._probe_triton = lambda device: 'It failed.'"
    )
    assert backend == "reference" and "ROCm" in warning and "tested" in warning


@each("function", [AF.gelu, AF.swiglu, lambda x: AF.softmax(x, 0)])
def test_a_full_gpu_raises_torchs_own_error(function, device):
    """Trainers catch it by type or by message, to find a batch size."""
    x = torch.empty(1, device=device).expand(2**40)
    torch.cuda.set_per_process_memory_fraction(0.5)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            function(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@each("reduction", ["mean", "sum", "none"])
@each("shape", [(4, 10), (2, 70_002), (128, 32_000), (8192, 128_256), (4, 21, 64, 64)])
def test_cross_entropy_takes_three_launches(shape, reduction, device):
    x = torch.empty(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
    target = torch.zeros_like(x[:, 0], dtype=torch.int64)
    upstream = torch.ones_like(AF.cross_entropy(x, target, reduction=reduction))

    def step():
        torch.autograd.grad(AF.cross_entropy(x, target, reduction=reduction), x, upstream)

    # Unreduced, a few long rows need a launch to merge their parts and another to round.
    is_split = reduction == "none" and shape[0] <= 128 and shape[1] > 12_288
    assert len(cost(step).launches) <= 3 + is_split
