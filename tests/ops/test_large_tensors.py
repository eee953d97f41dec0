"""A CPU writes large results past its cache, into pages that it asks for in bulk."""

import pytest
import torch
from harness import checks
from harness.cases import CASE
from harness.layouts import contiguous, off_boundary
from harness.row_shapes import logits
from harness.tensors import each, run

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("native_backend")]

#: Enough for an L3 of 64 MiB, and for huge pages.
BYTES = 33 * 2**20


@each("layout", [contiguous, off_boundary])
@pytest.mark.parametrize(
    ("name", "width"), [("leaky_relu", 1001), ("geglu_packed", 1032), ("geglu_packed", 1030)]
)
@each("dtype", [torch.float32, torch.bfloat16])
def test_large_elementwise_result_equals_chunked_result(name, width, dtype, layout):
    check(CASE[name], width, dtype, layout)


@each("width", [1040, 1001, 20_016])
@each("name", ["softmax", "log_softmax", "cross_entropy_capped"])
@each("dtype", [torch.float32, torch.bfloat16])
def test_large_row_result_equals_chunked_result(name, width, dtype):
    check(CASE[name], width, dtype, contiguous)


def check(case, width, dtype, layout):
    rows = 8 * torch.get_num_threads()  # With fewer, threads would share each wide row.
    few = case.inputs((rows, width), dtype)
    upstream = case.upstream(few)
    copies = BYTES // few[0].nbytes + 1
    many = [layout(torch.cat([x] * copies)) for x in (*few, upstream)]
    actual = run(case.ours, *many[:-1], upstream=many[-1])
    for whole, part in zip(actual, run(case.ours, *few, upstream=upstream), strict=True):
        assert torch.equal(whole.unflatten(0, (copies, rows)), part.expand(copies, *part.shape))


@each("dtype", [torch.float32, torch.bfloat16])
@each("width", [16_385, 50_257, 2**18, 2**18 + 1])
def test_a_wide_softmax_that_keeps_its_exponentials(width, dtype):
    checks.check_softmax(logits((4 * torch.get_num_threads(), width), dtype), 1, log=False)
