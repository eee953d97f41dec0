"""The one kernel, which finds its tile and hands it to a body, and a body's access to memory.

Every tensor of a call is seen as the same matrix, whose rows and columns may each run over several
dimensions. A tile's `part` is its place along the columns. A program handles one tile, or else
sweeps twice through all those of a row. launch.py describes the arguments.
"""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

from .arithmetic import INTERPRETED, device

MAX_SWEPT_PARTS = tl.constexpr(32)

#: A pointer, its strides along the rows' dimensions, and its strides along the columns'.
Operand: TypeAlias = tl.tuple  # noqa: UP040 (Triton cannot read a `type` statement's alias.)


class Tile(NamedTuple):
    """One program's share of the matrix. Indices are `[rows, 1]` or `[1, columns]`."""

    #: The type in which to compute.
    dtype: Any
    row: Any
    row_count: Any
    row_coordinates: Any
    part: Any
    #: The tile's first column, and each column's distance from it.
    first: Any
    lane: Any
    column_count: Any
    column_coordinates: Any
    #: Which elements exist.
    live: Any
    #: Whether columns are counted from the 16-byte boundary at or before the row's start.
    skewed: Any
    #: Whether its program has already been through the whole row.
    revisited: Any


@device
def _get_coordinates(index: tl.tensor, count: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """`index` along each dimension, innermost first. The outermost needs no size."""
    coordinates = tl.tuple([])
    if len(sizes) > 0 and count.dtype == tl.int32:
        index = index.to(tl.uint32)  # Division is several times dearer in 64 bits.
    for dim in tl.static_range(len(sizes)):
        size = sizes[dim].to(index.dtype)
        coordinates += ((index % size).to(tl.int64),)
        index = index // size
    return coordinates + (index.to(tl.int64),)  # noqa: RUF005


@device
def _get_offset(coordinates: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = tl.full((1, 1), 0, tl.int64)
    for dim in tl.static_range(len(strides)):
        offset = offset + coordinates[dim] * strides[dim]
    return offset


@device
def offsets(operand: Operand, tile: Tile) -> tl.tensor:
    """Where each element of the tile lies in an operand."""
    start = _get_offset(tile.row_coordinates, operand[1])
    if tile.skewed and operand[2][0] != 0:
        start = start // 8 * 8
    return start + _get_offset(tile.column_coordinates, operand[2])


@device
def row_offsets(operand: Operand, tile: Tile) -> tl.tensor:
    """Where each row of the tile starts in an operand."""
    return tl.broadcast_to(_get_offset(tile.row_coordinates, operand[1]), tile.row.shape)


@device
def _read(pointers: tl.tensor, live: tl.tensor, tile: Tile) -> tl.tensor:
    """Floating-point elements arrive as `DTYPE`. Those that are not `live` hold anything."""
    values = tl.load(pointers, live, eviction_policy="evict_first" if tile.revisited else "")
    if INTERPRETED and values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32)
        values = (bits << 16).to(tl.float32, bitcast=True)
    if values.dtype.is_floating():
        values = values.to(tile.dtype)
    return values


@device
def _write(pointers: tl.tensor, values: tl.tensor, live: tl.tensor, tile: Tile) -> None:
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:
        # The interpreter would truncate. This rounds to nearest even, as a GPU does.
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        values = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, values, live, eviction_policy="evict_first" if tile.revisited else "")


@device
def _get_pointers(operand: Operand, tile: Tile) -> tl.tensor:
    return operand[0] + tl.broadcast_to(offsets(operand, tile), tile.live.shape)


@device
def load(operand: Operand, tile: Tile, shift: tl.tensor = 0) -> tl.tensor:
    return _read(_get_pointers(operand, tile) + shift, tile.live, tile)


@device
def store(operand: Operand, tile: Tile, values: tl.tensor) -> None:
    _write(_get_pointers(operand, tile), values, tile.live, tile)


@device
def load_row(operand: Operand, tile: Tile, shift: tl.tensor = 0) -> tl.tensor:
    """One element a row, `shift` elements past the row's start."""
    pointers = operand[0] + row_offsets(operand, tile) + shift
    return _read(pointers, tile.row < tile.row_count, tile)


@device
def gather(operand: Operand, tile: Tile, column: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Each row's element at its own `column`."""
    offset = row_offsets(operand, tile) + _get_offset((column,), operand[2])
    return _read(operand[0] + offset, live, tile)


@device
def store_row(operand: Operand, tile: Tile, values: tl.tensor, shift: tl.tensor = 0) -> None:
    _write(operand[0] + row_offsets(operand, tile) + shift, values, tile.row < tile.row_count, tile)


@device
def get_lane(column: tl.tensor, tile: Tile) -> tl.tensor:
    """Compares with `tile.lane` as `column` does with the tile's columns, but in 32 bits."""
    return tl.minimum(tl.maximum(column - tile.first, -1), tile.lane.shape[1]).to(tl.int32)


@device
def row_sum(values: tl.tensor, tile: Tile) -> tl.tensor:
    return tl.sum(tl.where(tile.live, values, 0.0), 1, keep_dims=True)


@device
def store_partial(partials: tl.tensor, tile: Tile, values: tl.tuple) -> None:
    """Record this tile's numbers for each row, in a `[parts, numbers, rows]` buffer."""
    for k in tl.static_range(len(values)):
        start = (tile.part * len(values) + k) * tile.row_count
        _write(partials + start + tile.row, values[k], tile.row < tile.row_count, tile)


@device
def load_partials(
    partials: tl.tensor, tile: Tile, k: tl.constexpr, NUMBERS: tl.constexpr, other: tl.constexpr
) -> tl.tensor:
    """For a revisited tile, the `k`th number that each part of its row stored, and then `other`."""
    part = tl.arange(0, MAX_SWEPT_PARTS)[None, :]
    pointers = partials + (part * NUMBERS + k) * tile.row_count + tile.row
    first = tile.first + (part - tile.part) * tile.lane.shape[1]
    return tl.load(pointers, first < tile.column_count, other)


@device
def load_total(totals: tl.tensor, tile: Tile, k: tl.constexpr) -> tl.tensor:
    """The `k`th number of each row, from a `[numbers, rows]` buffer."""
    return tl.load(totals + tile.row_count * k + tile.row, tile.row < tile.row_count)


@triton.jit(repr=lambda kernel: "activations" + kernel.constants["BODY"].__name__)
def each_tile(
    operands: tl.tuple,
    buffers: tl.tuple,
    integers: tl.tuple,
    numbers: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    inner_tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ORDER: tl.constexpr,
    EDGES: tl.constexpr,
    choices: tl.tuple,
    BODY: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if ORDER == "one row":
        band, first_part = program * 0, program
    elif ORDER == "along rows":
        band, first_part = program // inner_tiles, program % inner_tiles
    elif ORDER == "along columns":
        band, first_part = program % inner_tiles, program // inner_tiles
    else:
        band, first_part = program, program * 0
    row_count, column_count = rows[0].to(tl.int64), columns[0].to(tl.int64)
    row = band.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row_coordinates = _get_coordinates(row, rows[0], rows[1])
    lane = tl.arange(0, COLUMNS)[None, :]

    for sweep in tl.static_range(2 if ORDER == "swept" else 1):
        if sweep == 1:
            tl.debug_barrier()  # What one thread stored, all may now load.
        for step in range(inner_tiles if ORDER == "swept" else 1):
            # The second sweep goes backwards, since the end of the row is what L2 still holds.
            part = (first_part + (inner_tiles - 1 - step if sweep == 1 else step)).to(tl.int64)
            first = part * COLUMNS
            column_coordinates = _get_coordinates(first + lane, columns[0], columns[1])
            if EDGES == "skewed":
                first -= tl.reshape(_get_offset(row_coordinates, operands[0][1]), ()) % 8
            # Comparisons for each element are made in 32 bits.
            remaining = tl.minimum(column_count - first, COLUMNS).to(tl.int32)
            live = (row < row_count) & (lane < remaining)
            if EDGES == "skewed":
                live &= lane >= tl.maximum(-first, 0).to(tl.int32)

            # Accesses are wide only under a mask that the compiler knows to be uniform across them.
            for whole in tl.static_range(1 if EDGES == "masked" else 2):
                if EDGES == "masked" or ((first >= 0) & (remaining == COLUMNS)) == whole:
                    BODY(
                        Tile(
                            DTYPE,
                            row,
                            row_count,
                            row_coordinates,
                            part,
                            first,
                            lane,
                            column_count,
                            column_coordinates,
                            tl.full(live.shape, True, tl.int1) if whole else live,
                            EDGES == "skewed",
                            sweep == 1,
                        ),
                        *operands,
                        *buffers,
                        *[integer.to(tl.int64) for integer in integers],
                        *[tl.full((), number, DTYPE) for number in numbers],
                        *choices,
                    )
