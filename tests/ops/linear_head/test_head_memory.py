"""No head needs more memory than the stock code, at any shape, dtype or option."""

import pytest
import torch
from harness.heads import (
    CHUNKED_BY_HAND,
    HEAD,
    HEADS,
    SCALED_HEADS,
    SUPPORT_HEADS,
    small_chunks,  # noqa: F401
    steps,
    use_float32_logits,
)
from harness.memory import peak_bytes
from harness.tensors import each

import activations_cuda as ac

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("small_chunks")]

#: Tokens, features and classes: each the largest, and on either side of each change of schedule.
SHAPES = [(2, 64, 2048), (48, 128, 1024), (130, 64, 1024), (300, 128, 512), (1500, 96, 24)]


def check(head, shape, dtype, learns, autocast=False):
    ours, stock = (peak_bytes(step) for step in steps(head, shape, dtype, learns, autocast))
    # Each token has a few numbers of its own, and so has each of its ids.
    assert ours <= stock + 64 * shape[0] * (5 if "top_k" in head.name else 1) + 2**12, (
        learns,
        ours,
        stock,
    )


@each("shape", SHAPES)
@each("head", [*HEADS, *CHUNKED_BY_HAND])
def test_the_peak_is_not_above_stocks(head, shape):
    """Each dtype takes turns. tests/stand_in/test_heads.py has every combination."""
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    turn = SHAPES.index(shape) + len(head.name)
    for index, learns in enumerate(("both", "input", "weight", "nothing"), turn):
        dtype = dtypes[index % 3]
        check(head, shape, dtype, learns)


@each("shape", SHAPES)
@each("head", [SCALED_HEADS[0], *SUPPORT_HEADS])
def test_peak_memory_with_sampler_options(head, shape):
    """A support of over a fifth of the classes may add 12 bytes an id: see docs/heads.md."""
    id_count = shape[2] if head.name == "full_support" else 0
    for dtype, learns in [(torch.bfloat16, "both"), (torch.float32, "input")]:
        ours, stock = (peak_bytes(step) for step in steps(head, shape, dtype, learns))
        assert ours <= stock + (64 + 12 * id_count) * shape[0] + 2**12, (learns, ours, stock)


@each("shape", SHAPES)
@each("name", ["cross_entropy", "log_probs", "forward_kl"])
def test_peak_memory_with_float32_logits(name, shape):
    check(use_float32_logits(HEAD[name]), shape, torch.bfloat16, "both")


def test_small_support_memory_is_independent_of_class_count():
    peaks = [
        peak_bytes(steps(HEAD["small_support"], (64, 32, count), torch.float32, "input")[0])
        for count in (4096, 65536)
    ]
    assert peaks[0] == peaks[1]


@each("shape", SHAPES)
@each("name", ["cross_entropy", "log_probs_entropy", "forward_kl"])
def test_peak_memory_under_autocast(name, shape):
    for learns in ("both", "input"):
        check(HEAD[name], shape, torch.float32, learns, autocast=True)


@each("dtype", [torch.float32, torch.bfloat16])
@each("name", ["cross_entropy", "log_probs", "log_probs_entropy", "mixture_none"])
def test_a_device_without_kernels_gets_chunks_too(name, dtype):
    with ac.use_backend("reference"):
        ours, stock = (
            peak_bytes(step) for step in steps(HEAD[name], (512, 8, 1024), dtype, "both")
        )
        assert ours < stock / 3
        check(HEAD[name], (64, 128, 4096), dtype, "both")


@each("name", ["cross_entropy", "cross_entropy_none", "log_probs_top_k", "forward_kl"])
def test_ten_times_the_tokens_adds_no_logits(name):
    few, many = (
        peak_bytes(steps(HEAD[name], (tokens, 4, 2048), torch.float32, "both")[0])
        for tokens in (192, 1920)
    )
    # A chunk of classes grows with the tokens, until it has as many logits as a chunk of those.
    assert few <= many <= 1.5 * HEAD[name].sides * 64 * 2048 * 4 + 1920 * 300
