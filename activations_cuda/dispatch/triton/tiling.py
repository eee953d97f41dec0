"""How a call's tensors become a matrix of tiles. A function of shapes and strides only."""

import functools
import math
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from .arithmetic import INTERPRETED
from .tiles import MAX_SWEPT_PARTS

#: Bytes of a tensor that a pointwise tile covers: two 16-byte accesses for each thread.
_POINTWISE_BYTES = 4096
#: Tiles of rows, in float32 numbers. A small one suits short rows and bodies that do not reduce.
#: A medium one spreads a reduction's cost. A large one is the most that registers hold.
SMALL, MEDIUM, LARGE = 2048, 4096, 16384
#: A plain softmax's forward holds one aligned row of this many. More would spill.
MAX_ROW_WIDTH = 32768
#: L2 holds about this many bytes of a row for each of the programs that run at once.
_CACHED_ROW_BYTES = 2**17
#: With fewer rows, one program to a row would leave multiprocessors idle.
_MANY_ROWS = 128
#: Rows of a tile when rows, not columns, are adjacent in memory: 128 bytes of a half type.
_ADJACENT_ROWS = 64
#: Partial results that one program merges for a row.
_FAN_IN = 64
#: The interpreter pays by the program, so its tiles grow to as many elements as this.
_INTERPRETED_TILE = 2**18 if INTERPRETED else 0

#: A tensor's shape and strides.
Layout = tuple[tuple[int, ...], tuple[int, ...]]


class Tiling(NamedTuple):
    shape: tuple[int, ...]
    #: The dimensions that the rows and the columns run over, innermost in memory first.
    row_dims: tuple[int, ...]
    column_dims: tuple[int, ...]
    #: The shape of a tile.
    rows: int
    columns: int
    warps: int
    #: How many tiles share a row.
    parts: int
    #: Whether rows, not columns, are adjacent in memory.
    transposed: bool = False
    #: Whether the parts leave room for a row to start up to 7 columns early, on a 16-byte boundary.
    skewable: bool = False
    #: Whether it moves enough data to repay a second kernel, for lengths that are multiples of 8.
    is_large: bool = True
    #: Whether one program goes through all the parts of a row, twice.
    swept: bool = False

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[dim] for dim in self.row_dims)

    @property
    def column_count(self) -> int:
        return math.prod(self.shape[dim] for dim in self.column_dims)

    def row_starts(self) -> "Tiling":
        """The same rows in the same order, for a body that handles a few numbers of each."""
        rows = _grow_tile(128, self.row_count, _INTERPRETED_TILE)
        return self._replace(rows=rows, columns=1, warps=4, parts=1, skewable=False)


def _power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def _cdiv(n: int, size: int) -> int:
    return -(-n // size)


def _grow_tile(size: int, count: int, limit: int) -> int:
    """A tile's side, grown as far as `limit` while two tiles are left to cover `count`."""
    return max(size, min(_power_of_two(count) // 2, limit))


def _sort_by_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[int]:
    dims = [dim for dim in reversed(range(len(shape))) if shape[dim] != 1]
    return sorted(dims, key=lambda dim: strides[dim] or math.inf)


def tile_pointwise(lead: Tensor) -> Tiling:
    """One row, which follows `lead` through memory."""
    return _tile_pointwise(lead.shape, lead.stride(), lead.element_size())


@functools.lru_cache(1024)
def _tile_pointwise(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Tiling:
    count = math.prod(shape)
    columns = _grow_tile(_POINTWISE_BYTES // itemsize, count, _INTERPRETED_TILE)
    return Tiling(
        shape, (), tuple(_sort_by_stride(shape, strides)), 1, columns, 4, _cdiv(count, columns)
    )


def tile_rows(lead: Tensor, dim: int, double: bool, capacity: int) -> Tiling:
    """Rows that run along `dim`, split into parts if a tile of `capacity` cannot hold them."""
    return _tile_reduction(lead.shape, lead.stride(), (range(lead.dim())[dim],), double, capacity)


def tile_whole_rows(tiling: Tiling, bytes_per_column: int, masked: bool = False) -> Tiling:
    """For float32 arithmetic on rows that are read twice: a program to each, so that L2 serves its
    second read. A tiling that would not gain is returned as it is."""
    width = tiling.column_count
    if tiling.parts == 1 or tiling.transposed or tiling.row_count < _MANY_ROWS:
        return tiling
    # Larger programs for larger rows, so that fewer of them wait in L2.
    warps = 8 if width * bytes_per_column <= _CACHED_ROW_BYTES else 16
    # Masks, ragged edges and two float32 operands each take registers from a thread's elements.
    columns = warps * 32 * (8 if width % 8 else 16 if masked or bytes_per_column > 4 else 2 * warps)
    parts = _cdiv(width + (7 if tiling.skewable else 0), columns)
    if width * bytes_per_column > 4 * _CACHED_ROW_BYTES or parts > MAX_SWEPT_PARTS.value:
        return tiling
    return tiling._replace(rows=1, columns=columns, warps=warps, parts=parts, swept=True)


def tile_partials(parts: Tensor) -> Tiling:
    """For a `[parts, rows]` matrix of partial results."""
    count, rows = parts.shape
    row_count = _grow_tile(SMALL // (2 * _FAN_IN), rows, _INTERPRETED_TILE // _FAN_IN)
    tile = row_count, _FAN_IN, 4, _cdiv(count, _FAN_IN)
    return Tiling(parts.shape, (1,), (0,), *tile, transposed=True, is_large=False)


def tile_sum(terms: Tensor) -> Tiling:
    """For a `[1, count]` matrix to be summed. The tile does not depend on the count."""
    return Tiling(
        terms.shape, (), (1,), 1, LARGE // 2, 8, _cdiv(terms.shape[1], LARGE // 2), is_large=False
    )


def tile_channels(lead: Tensor, dim: int | None, double: bool) -> Tiling:
    """A row for each index of `dim`, or just one. The tile does not depend on their length."""
    others = tuple(other for other in range(lead.dim()) if other != dim)
    return _tile_reduction(lead.shape, lead.stride(), others, double, 0)


@functools.lru_cache(1024)
def _tile_reduction(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    reduced: tuple[int, ...],
    double: bool,
    capacity: int,
) -> Tiling:
    dims = _sort_by_stride(shape, strides)
    row_dims = tuple(dim for dim in dims if dim not in reduced)
    column_dims = tuple(dim for dim in dims if dim in reduced)
    count = math.prod(shape[dim] for dim in row_dims)
    width = math.prod(shape[dim] for dim in column_dims)
    adjacent = dims[: dims.index(column_dims[0])] if column_dims else dims
    transposed = math.prod(shape[dim] for dim in adjacent) >= _ADJACENT_ROWS // 4

    words = 2 if double else 1
    rows, columns = _ADJACENT_ROWS if transposed else 1, max(_power_of_two(width), 8)
    whole = rows * columns * words <= capacity
    if whole:
        rows = max(rows, SMALL // (columns * words))
    else:
        columns = min(capacity or MEDIUM, MEDIUM) // (rows * words)
    warps = max(4, rows * columns * words // 1024)
    if not whole:
        columns = _grow_tile(columns, width, _INTERPRETED_TILE // rows)
    skewable = not whole and rows == 1 and capacity > 0 and width % 8 != 0
    if not skewable:
        rows = _grow_tile(rows, count, _INTERPRETED_TILE // columns)
    parts = 1 if whole else _cdiv(width + (7 if skewable else 0), columns)
    return Tiling(shape, row_dims, column_dims, rows, columns, warps, parts, transposed, skewable)


class Aligned(int):
    """A size or stride that the kernel knows to be a multiple of 8, which allows wide accesses."""


class Plan(NamedTuple):
    """The arguments of `each_tile` that follow from a tiling and its operands' layouts."""

    programs: int
    #: Each operand's strides along the rows and along the columns, or None if it is absent.
    strides: list[tuple[Any, Any] | None]
    #: From `rows` to `EDGES`.
    geometry: tuple[Any, ...]


def _broadcast_strides(layout: Layout | None, shape: tuple[int, ...]) -> list[int]:
    sizes, strides = layout or ((), ())
    missing = len(shape) - len(sizes)
    if missing < 0 or any(
        n not in (1, full) for n, full in zip(sizes, shape[missing:], strict=True)
    ):
        raise RuntimeError(f"a tensor of shape {list(sizes)} does not broadcast to {list(shape)}")
    return [0] * missing + [0 if n == 1 else s for n, s in zip(sizes, strides, strict=True)]


def _merge_dims(
    dims: tuple[int, ...], shape: tuple[int, ...], operands: list[list[int]]
) -> tuple[list[int], list[list[int]]]:
    """Sizes and each operand's strides, joining neighbours that all step through evenly."""
    sizes: list[int] = []
    merged_dims: list[int] = []
    for dim in dims:
        if merged_dims and all(
            strides[dim] == strides[merged_dims[-1]] * sizes[-1] for strides in operands
        ):
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
            merged_dims.append(dim)
    return sizes or [1], [[strides[dim] for dim in merged_dims] for strides in operands]


def plan_launch(tiling: Tiling, layouts: list[Layout | None]) -> Plan:
    """The first layout leads. Sizes of 1 broadcast."""
    operands = [_broadcast_strides(layout, tiling.shape) for layout in layouts]
    row_sizes, row_strides = _merge_dims(tiling.row_dims, tiling.shape, operands)
    column_sizes, column_strides = _merge_dims(tiling.column_dims, tiling.shape, operands)
    if not tiling.column_dims:  # Any stride will do, and this one is likely compiled already.
        column_strides = [[1] for _ in operands]
    transposed = tiling.transposed
    single = not tiling.row_dims and tiling.rows == 1
    flat = single and len(column_sizes) == 1
    adjacent = row_sizes[0] if transposed else column_sizes[0]
    aligned = tiling.is_large and not flat and tiling.columns > 1 and adjacent % 8 == 0
    skewed = tiling.skewable and all(
        (down, across) == (row_strides[0], [1]) or not any(across)
        for down, across in zip(row_strides, column_strides, strict=True)
    )
    edges = "branched" if flat else "skewed" if skewed and column_strides[0] == [1] else "masked"
    order = "one row" if single else "along columns" if transposed else "along rows"
    order = "swept" if tiling.swept else order
    bands = _cdiv(tiling.row_count, tiling.rows)

    def axis(sizes: list[int], innermost: bool) -> tuple[int, tuple[int, ...]]:
        size = Aligned if aligned and innermost else int
        return size(math.prod(sizes)), (size(sizes[0]), *sizes[1:])[:-1]

    def steps(strides: list[int]) -> tuple[Any, ...]:
        """Strides of 0 and 1 are compiled in."""
        return tuple(
            tl.constexpr(n) if n < 2 else Aligned(n) if aligned and n % 8 == 0 else n
            for n in strides
        )

    sizes = axis(row_sizes, transposed), axis(column_sizes, not transposed)
    constants = map(tl.constexpr, (tiling.rows, tiling.columns, order, edges))
    inner_tiles = bands if transposed else tiling.parts
    if INTERPRETED and tiling.swept:  # Triton 3.6's interpreter cannot loop up to an argument.
        inner_tiles = tl.constexpr(inner_tiles)
    return Plan(
        bands * (1 if tiling.swept else tiling.parts) if tiling.column_count else 0,
        [
            layout and (steps(down), steps(across))
            for layout, down, across in zip(layouts, row_strides, column_strides, strict=True)
        ],
        (*sizes, inner_tiles, *constants),
    )
