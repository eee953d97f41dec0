"""Plants plausible faults in a copy of the checkout, one at a time. The tests must catch each."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from checkout import copy_to


class Fault(NamedTuple):
    path: str
    original: str
    mutated: str
    #: The `make` target that should catch it.
    target: str = "test-native"


FAULTS = {
    "sigmoid-cancels": Fault(
        "csrc/math/formulas.h", "slope = lower * upper;", "slope = value * (V(1) - value);"
    ),
    "gelu-saturates-early": Fault(
        "csrc/math/formulas.h", "kGeluSaturated = 40;", "kGeluSaturated = 12;"
    ),
    "gelu-tanh-constant": Fault("csrc/math/formulas.h", "0.044715 *", "0.0447 *"),
    "flat-region-multiplies": Fault(
        "csrc/math/maps.h",
        "multiply_or_zero(e.in[0], F::slope_if(e.bit, s.k))",
        "e.in[0] * F::slope_if(e.bit, s.k)",
    ),
    "mask-tail-lost": Fault(
        "csrc/cpu/map_layout.cpp",
        "std::copy_n(tail_bits, ceil_div(count, 8), bits)",
        "std::copy_n(tail_bits, count / 8, bits)",
    ),
    "last-thread-not-summed": Fault(
        "csrc/cpu/map_layout.cpp", "part = 1; part < parts;", "part = 1; part + 1 < parts;"
    ),
    "table-ignores-constants": Fault(
        "csrc/cpu/table.h", "&constants, sizeof constants)", "&constants, sizeof(double))"
    ),
    "row-tail-not-clipped": Fault(
        "csrc/cpu/span_single_row.h",
        "column(vectors - 1) < V(columns)",
        "column(vectors - 1) <= V(columns)",
    ),
    "overlap-counted-twice": Fault("csrc/cpu/span_row_per_register.h", "    clip(tile, fill);", ""),
    "leader-enters-the-sum": Fault(
        "csrc/math/rows.h",
        "return terms[0] + (terms[1] - V(1));",
        "return (terms[0] + terms[1]) - V(1);",
    ),
    "causal-off-by-one": Fault(
        "csrc/math/rows.h", "span.column(i) > last", "span.column(i) >= last"
    ),
    "z-loss-gradient-halved": Fault("csrc/math/rows.h", "V(2 * s.z_loss)", "V(s.z_loss)"),
    "cuda-overrun": Fault(
        "csrc/cuda/map_linear.h",
        "if (!RARELY(count < kPack<T>)) return pack.load(from);",
        "if (!RARELY(count < 1)) return pack.load(from);",
        "test-cuda-host",
    ),
    "cuda-missing-barrier": Fault(
        "csrc/cuda/row_span.h",
        "barrier();  // The next fold may overwrite them.",
        "",
        "test-cuda-host",
    ),
    "cuda-divergent-barrier": Fault(
        "csrc/cuda/row_span.h",
        "const auto own = RARELY(!full_)",
        "if (!full_) return sum([&](int i) { return term(i, is_in_row(i)); });\n"
        "const auto own = RARELY(!full_)",
        "test-cuda-host",
    ),
    "cuda-32-bit-index": Fault(
        "csrc/cuda/map_linear.h",
        "((int64_t(block_index()) * kPacks + p)",
        "((block_index() * kPacks + p)",
        "test-cuda-host",
    ),
    "triton-ties-lost": Fault(
        "activations_cuda/dispatch/triton/summary.py", " + (ties - 1))", ")", "test-triton"
    ),
    "in-place-result-not-marked-dirty": Fault(
        "activations_cuda/dispatch/operation.py",
        "ctx.mark_dirty(inputs[0])",
        "pass",
        "test-eager-paths",
    ),
    "replay-ignores-strides": Fault(
        "csrc/eager/signature.h",
        "words_.append(tensor.strides().begin(), tensor.strides().end());",
        "",
        "test",
    ),
    "lazy-logits-share-the-weight": Fault(
        "activations_cuda/conversion/lazy_logits/weight.py",
        "self.tensor = weight.clone()",
        "self.tensor = weight.view_as(weight)",
        "test",
    ),
    "lazy-logits-ignore-in-place-writes": Fault(
        "activations_cuda/conversion/lazy_logits/tensor.py",
        "self.write_count != len(self.state.in_place_steps)",
        "False",
        "test",
    ),
    "weight-gradient-overwritten": Fault(
        "activations_cuda/ops/linear_head/chunks.py", "block if top else None", "None"
    ),
}


def find_failure(fault: Fault, tree: Path) -> str | None:
    """What stopped the tests, or None if they passed."""
    file = tree / fault.path
    source = file.read_text()
    file.write_text(source.replace(fault.original, fault.mutated))
    # AVX2 has every CPU path, the lookup tables included.
    environment = {"ACTIVATIONS_CUDA_LIBRARIES": "cpu_avx2,eager", "ATEN_CPU_CAPABILITY": "avx2"}
    try:
        process = subprocess.run(
            ["make", fault.target, f"VENV={sys.prefix}", "--old-file=pyproject.toml"],
            cwd=tree,
            env=os.environ | environment | {"PYTEST_ADDOPTS": "-x"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    finally:
        file.write_text(source)
    if process.returncode == 0:
        return None
    if cause := re.search(
        r"AddressSanitizer: \S+|CUDA host build: .*|(?<=^FAILED )\S+", process.stdout, re.MULTILINE
    ):
        return cause[0]
    raise RuntimeError(f"the tests did not run:\n{process.stdout[-3000:]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", nargs="+", choices=FAULTS, default=list(FAULTS))
    names, missed = parser.parse_args().fault, 0
    with tempfile.TemporaryDirectory() as directory:
        tree = copy_to(Path(directory))
        for name in names:
            cause = find_failure(FAULTS[name], tree)
            print(f"{name}: {f'caught by {cause}' if cause else 'MISSED'}", flush=True)
            missed += cause is None
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
