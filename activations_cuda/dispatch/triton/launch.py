"""Running a body on every tile."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .arithmetic import INTERPRETED
from .compiler import Variable, compile_kernel, generalize_arguments, pointer
from .tiles import each_tile
from .tiling import Tiling, plan_launch

_INTERPRETED = INTERPRETED.value
_INTERPRETER = threading.Lock()


def launch(
    body: Any,
    tiling: Tiling,
    operands: Sequence[Tensor | None],
    *,
    double: bool,
    buffers: tuple[Tensor | None, ...] = (),
    integers: tuple[int, ...] = (),
    numbers: tuple[float, ...] = (),
    choices: tuple[Any, ...] = (),
    asserts: bool = False,
) -> None:
    """Call `body(tile, *operands, *buffers, *integers, *numbers, *choices)` for each tile.

    Args:
        operands: Tensors that broadcast to the tiling's shape, the first of them not None. One on
            the meta device has offsets but no memory, so it numbers the elements.
        double: Whether to compute in float64, not float32.
        buffers: These arrive as bare pointers.
        integers: These arrive as int64.
        numbers: These arrive in the compute type.
        choices: Flags and formulas, each combination of which is compiled.
        asserts: Whether `tl.device_assert` is live.
    """
    pointers, specs, copies = [], [], []
    for tensor in (*operands, *buffers):
        address = spec = None
        if tensor is not None:
            address = tensor.data_ptr()
            # PyTorch negates and zeroes lazily. The storage of lazy zeros is at address 0.
            is_zero = address == tensor.storage_offset() * tensor.itemsize and not tensor.is_meta
            if is_zero or tensor.is_neg():
                copies.append(tensor := tensor.clone())
                address = tensor.data_ptr()
            spec = tensor.shape, tensor.stride(), tensor.dtype, address % 16 == 0, tensor.device
        pointers.append(tensor if _INTERPRETED and address else address)
        specs.append(spec)
    counts = len(operands), len(integers), len(numbers)
    _prepare_launch(body, tiling, double, choices, asserts, counts, *specs)(
        pointers, integers, numbers
    )


@functools.lru_cache(1024)
def _prepare_launch(
    body: Any,
    tiling: Tiling,
    double: bool,
    choices: tuple[Any, ...],
    asserts: bool,
    counts: tuple[int, int, int],
    *specs: Any,
) -> Callable[..., None]:
    """The launch for these shapes, strides and types, as a function of pointers and scalars."""
    (operands, integers, numbers), device = counts, specs[0][-1]
    for *_, other in filter(None, specs):
        if other != device and other.type != "meta":
            raise RuntimeError(f"tensors must all be on {device}, got one on {other}")
    programs, strides, geometry = plan_launch(
        tiling, [spec and spec[:2] for spec in specs[:operands]]
    )
    dtype = tl.float64 if double else tl.float32
    fixed = (*geometry, tuple(map(tl.constexpr, choices)), body, dtype)

    def arguments(pointers: list[Any], *scalars: tuple[Any, ...]) -> tuple[Any, ...]:
        strided = [steps and (p, *steps) for p, steps in zip(pointers, strides, strict=False)]
        return tuple(strided), tuple(pointers[operands:]), *scalars, *fixed

    if _INTERPRETED or not programs:
        return lambda *values: _run_interpreter(programs, *arguments(*values)) if programs else None
    scalars = (Variable("i64"),) * integers, (Variable(str(dtype)),) * numbers
    types = generalize_arguments(
        arguments([spec and pointer(*spec[2:4]) for spec in specs], *scalars)
    )
    index = -1 if device.index is None else device.index
    # With no limit stated, ptxas spills a few of a loop's registers to fit in one more program.
    registers = 128 if tiling.swept else None
    with torch.cuda.device(index):
        kernel = compile_kernel(types, tiling.warps, registers, asserts, index)[programs, 1, 1]
    driver = triton.runtime.driver.active

    def run(*values: Any) -> None:
        if index == driver.get_current_device():
            return kernel(*arguments(*values), stream=driver.get_current_stream(index))
        with torch.cuda.device(index):
            return kernel(*arguments(*values))

    return run


def _run_interpreter(programs: int, *arguments: Any) -> None:
    # The interpreter keeps its state in globals, and NumPy warns of intended infinities.
    with _INTERPRETER, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        each_tile[(programs,)](*arguments)


def is_double(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float64


def allocate_partials(lead: Tensor, tiling: Tiling, numbers: int, double: bool) -> Tensor:
    """The buffer that `store_partial` fills."""
    dtype = torch.float64 if double else torch.float32
    return lead.new_empty((tiling.parts, numbers, tiling.row_count), dtype=dtype)


@contextlib.contextmanager
def summed_into(totals: Tensor, tiling: Tiling, double: bool) -> Iterator[Tensor]:
    """A buffer for `store_partial`, whose parts are summed into `[numbers, rows]` on leaving.

    With one part to a row it is `totals` itself, since it may then be as large as the input.
    """
    if tiling.parts == 1:
        yield totals
        return
    sums = allocate_partials(totals, tiling, len(totals), double)
    yield sums
    if totals.dtype == sums.dtype:
        torch.sum(sums, 0, out=totals)
    else:  # `out` would round each part before the sum.
        totals.copy_(sums.sum(0))


def create_index_operand(*shape: int) -> Tensor:
    """An operand whose offsets count the elements of `shape` in row-major order."""
    return torch.empty(shape, device="meta")
