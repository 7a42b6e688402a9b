"""Finds a program's tile in the table that ``plan.py`` makes.

A tile is ``V.groups`` scale groups of up to ``V.width`` elements, or a piece of one wide group. It
is held as runs of 16 elements, each in one thread. What differs between runs has shape (runs, 1).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Spacing(NamedTuple):
    """How a tile's groups lie, from its start."""

    pitch: Any  # from one group to the next
    group: Any  # the elements of a whole group that lie in this tile
    last: Any  # likewise for the last group of a row
    shortfall: Any  # by which that group is short
    shortfall_bytes: Any  # of its codes
    phase: Any  # a group lies `(index + phase) * inverse >> 20` rows after the tile's first
    inverse: Any
    left: Any  # elements until the end


class Tile(NamedTuple):
    """Where a tile starts takes 64 bits. Its runs lie within 32 bits of that, which is cheaper."""

    entry: Any  # its segment's row of the table
    start: Any  # its first element in the segment
    codes_at: Any  # its first byte of codes in the message
    first_group: Any
    spacing: Any
    # For each run.
    index: Any  # of its group in the tile
    column: Any  # of its first element in the group
    has_scale: Any  # whether it is the run that stores its group's scale


@triton.constexpr_function
def table_columns():
    """The table has a row for each segment."""
    places = "first_tile", "numel", "group", "codes_at", "scales_at", "start", "extent", "source"
    return *places, "shortfall", "shortfall_bytes", "per_row", "first_maximum", "key", "offset"


@triton.constexpr_function
def _column_of(name):
    return table_columns().index(name)


@triton.jit
def field(entry, NAME: tl.constexpr):
    return tl.load(entry + _column_of(NAME))


@triton.jit
def at_most(count, LIMIT: tl.constexpr):
    return tl.minimum(tl.maximum(count, 0), LIMIT).to(tl.int32)


@triton.jit
def _entry_of(table, entries, number):
    """Returns the last entry whose first tile is not after this one."""
    while entries > 1:
        half = entries >> 1
        middle = table + half * len(table_columns())
        if field(middle, "first_tile").to(tl.int32) <= number:
            table = middle
        entries -= half
    return table


@triton.jit
def tile_of(table, entries, number, V: tl.constexpr):
    entry = _entry_of(table, entries, number)
    number -= field(entry, "first_tile").to(tl.int32)
    whole = field(entry, "group") if V.family == "scaled" else tl.full((), V.width, tl.int64)
    shortfall = field(entry, "shortfall") if V.has_rows else tl.zeros((), tl.int64)
    if V.wide:
        tiles_in_group = tl.cdiv(whole, V.width).to(tl.int32)
        first_group = (number // tiles_in_group).to(tl.int64)
        first_column = (number % tiles_in_group).to(tl.int64) * V.width
        group = at_most(whole - first_column, V.width)
    else:
        first_group = number.to(tl.int64) * (1 if V.height else V.groups)
        first_column, group = tl.zeros((), tl.int64), whole.to(tl.int32)
    start = first_group * whole + first_column
    codes_at = first_group * _code_bytes(whole, V) + _code_bytes(first_column, V)
    pitch, last, shortfall_bytes, phase, inverse = group, group, 0, 0, 0
    if V.height:
        per_row = field(entry, "per_row").to(tl.int32)
        row, in_row = per_row * whole - shortfall, number % per_row
        start = number // per_row * V.height * row + in_row * whole
        codes_at, pitch = start, row.to(tl.int32)
        group = tl.minimum(whole, row - in_row * whole).to(tl.int32)
    elif shortfall != 0:
        per_row, missing_bytes = field(entry, "per_row"), field(entry, "shortfall_bytes")
        first_row = first_group // per_row
        start -= first_row * shortfall
        codes_at -= first_row * missing_bytes
        last = at_most(whole - shortfall - first_column, V.width)
        shortfall_bytes = missing_bytes.to(tl.int32)
        # To a tile, a row with more groups than it holds is like a row with just one more. That
        # keeps the numbers so small that a product can stand in for each run's division.
        period = at_most(per_row, V.groups + 1)
        phase = period - at_most((first_row + 1) * per_row - first_group, V.groups + 1)
        inverse = tl.cdiv(1 << 20, period)
    left = at_most(field(entry, "numel") - start, V.span)
    spacing = Spacing(
        pitch, group, last, shortfall.to(tl.int32), shortfall_bytes, phase, inverse, left
    )
    run = tl.arange(0, V.groups * V.width // 16)[:, None]
    index, column = run // (V.width // 16), run % (V.width // 16) * 16
    _, length = group_places(index, spacing, False, V)
    has_scale = (length > 0) & ((run if V.height else column + at_most(first_column, 1)) == 0)
    codes_at += field(entry, "codes_at")
    return Tile(entry, start, codes_at, first_group, spacing, index, column, has_scale)


@triton.jit
def cut_short(spacing, left):
    pitch, group, last, shortfall, shortfall_bytes, phase, inverse, _ = spacing
    return Spacing(pitch, group, last, shortfall, shortfall_bytes, phase, inverse, left)


@triton.jit
def has_whole_runs(spacing):
    """Returns whether each run is whole or empty, and starts at a multiple of 16 elements."""
    return (spacing.pitch | spacing.group | spacing.shortfall | spacing.left) & 15 == 0


@triton.jit
def group_places(index, spacing, OF_CODES: tl.constexpr, V: tl.constexpr):
    """Returns where these groups start in the tile, and how many elements each has.

    Values are counted in elements, and codes in bytes. A rotated group has all its codes.
    """
    at, code_at = index * spacing.pitch, index * _code_bytes(spacing.pitch, V)
    if V.height:
        length = tl.where(index < V.height, spacing.group, 0)
    elif V.has_rows:
        place = (index + spacing.phase) * spacing.inverse
        later_rows = place >> 20
        at -= later_rows * spacing.shortfall
        code_at -= later_rows * spacing.shortfall_bytes
        length = tl.where((place + spacing.inverse) >> 20 > later_rows, spacing.last, spacing.group)
    else:
        length = spacing.group
    length = tl.minimum(length, spacing.left - at)
    if OF_CODES and V.rotation >= 0:
        length = tl.where(length > 0, spacing.group, 0)
    return code_at if OF_CODES else at, length


@triton.jit
def run_counts(tile, V: tl.constexpr):
    """Returns how many of its group's values lie at or after the start of each run."""
    _, length = group_places(tile.index, tile.spacing, False, V)
    return length - tile.column


@triton.jit
def has_group(tile, is_wanted, V: tl.constexpr):
    return tl.where(is_wanted, run_counts(tile, V) + tile.column, 0) > 0


@triton.jit
def _code_bytes(count, V: tl.constexpr):
    if V.code_bits == 4:
        return (count + 1) >> 1
    else:
        return count * (V.code_bits // 8)


@triton.jit
def run_maxima(x):
    """Returns each run's largest magnitude as bits, which order NaN above Inf above all else."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)


@triton.jit
def group_maxima(x, V: tl.constexpr):
    """Returns for each run the bits of its group's largest magnitude."""
    of_runs = run_maxima(x)
    if V.height:
        return tl.max(of_runs) + tl.zeros_like(of_runs)
    else:
        in_groups = of_runs.reshape(V.groups, V.width // 16)
        return (
            tl.max(in_groups, 1, keep_dims=True)
            .broadcast_to(in_groups.shape)
            .reshape(x.shape[0], 1)
        )
