"""Finds a program's tile in the table that ``plan.py`` makes, and loads and stores it.

A tile is ``V.groups`` scale groups of up to ``V.width`` elements, or a piece of one wide group. It
is held as runs of 16 elements, each in one thread. What differs between runs has shape (runs, 1).
Its values or codes move as 32-bit words, with a row for each run.

Sizes and addresses come with the batch, so no kernel is compiled for them. Each access checks them
as it runs, and all of a tile takes the same branch.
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
        # keeps the numbers so small that a product can replace each run's division.
        period = at_most(per_row, V.groups + 1)
        phase = period - at_most((first_row + 1) * per_row - first_group, V.groups + 1)
        inverse = tl.cdiv(1 << 20, period)
    left = at_most(field(entry, "numel") - start, V.span)
    spacing = Spacing(
        pitch, group, last, shortfall.to(tl.int32), shortfall_bytes, phase, inverse, left
    )
    run = tl.arange(0, V.groups * V.width // 16)[:, None]
    index, column = run // (V.width // 16), run % (V.width // 16) * 16
    _, length = group_spans(index, spacing, False, V)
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
def group_spans(index, spacing, OF_CODES: tl.constexpr, V: tl.constexpr):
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
    _, length = group_spans(tile.index, tile.spacing, False, V)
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


@triton.jit
def address_of(pointer):
    return pointer.to(tl.int64)


@triton.jit
def pointer_to(address, TYPE: tl.constexpr):
    return address.to(tl.pointer_type(TYPE))


@triton.jit
def interleaved(even, odd):
    return tl.join(even, odd).reshape(even.shape[0], 2 * even.shape[1])


@triton.jit
def even_and_odd(x):
    return x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2).split()


@triton.jit
def load_tile(
    address, is_wanted, tile, spacing,
    BITS: tl.constexpr, OF_CODES: tl.constexpr, ALIGNED: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    """Loads codes or values of so many ``BITS``, with zeros where a run has none.

    ``ALIGNED`` is what ``is_aligned`` gives, or ``None`` if the caller does not know.
    """
    at, length = group_spans(tile.index, spacing, OF_CODES, V)
    length = tl.where(is_wanted, length, 0)
    at = at * (1 if OF_CODES else BITS // 8) + tile.column // 16 * (2 * BITS)
    if is_aligned(address, spacing, BITS) if ALIGNED is None else ALIGNED:
        words = _load_aligned(address, at, tile.column < length, BITS // 2)
    else:
        nbytes = (tl.maximum(length - tile.column, 0) * BITS + 7) >> 3
        words = _load_shifted(address, at, nbytes, BITS // 2)
    return words


@triton.jit
def store_tile(
    address, words, spacing, BITS: tl.constexpr, OF_CODES: tl.constexpr, V: tl.constexpr
):
    words = words.reshape(V.groups, V.width * BITS // 32)
    _store_groups(address, words, 0, spacing, BITS, OF_CODES, V)


@triton.jit
def _store_groups(
    address, words, FIRST: tl.constexpr, spacing,
    BITS: tl.constexpr, OF_CODES: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    # Triton deals the words out anew, so that neighbouring threads store next to each other. That
    # goes through shared memory, of which MI300 has 64 KiB, so a large block goes in halves.
    GROUPS: tl.constexpr = words.shape[0]
    index, SIZE = FIRST + tl.arange(0, GROUPS)[:, None], 1 if OF_CODES else BITS // 8
    if words.numel > 8192 and GROUPS > 1:
        upper, lower = words.reshape(2, GROUPS // 2, words.shape[1]).permute(1, 2, 0).split()
        _store_groups(address, upper, FIRST, spacing, BITS, OF_CODES, V)
        _store_groups(address, lower, FIRST + GROUPS // 2, spacing, BITS, OF_CODES, V)
    elif is_aligned(address, spacing, BITS):
        # Each branch finds its own offsets, or every tile would pay for those of both.
        at, length = group_spans(index, spacing, OF_CODES, V)
        columns = tl.arange(0, words.shape[1])[None, :]
        first = _aligned_words(address, at * SIZE, min(BITS // 2, 4))
        tl.store(first + columns, words, columns < (length >> 4) * (BITS // 2))
    else:
        at, length = group_spans(index, spacing, OF_CODES, V)
        _store_singly(address, at * SIZE, length, words, BITS)


@triton.jit
def is_aligned(address, spacing, BITS: tl.constexpr):
    return (address.to(tl.int32) & min(2 * BITS - 1, 15) == 0) & has_whole_runs(spacing)


@triton.jit
def _aligned_words(address, at, WORDS: tl.constexpr):
    """Rounds both down to a vector of so many words, in a way that the compiler can see."""
    first = tl.multiple_of((address & -4 * WORDS).to(tl.pointer_type(tl.int32)), 4 * WORDS)
    return first + (at >> (WORDS // 2 + 2)) * WORDS


@triton.jit
def _store_singly(address, at, length, words, BITS: tl.constexpr):
    if BITS == 32:
        pieces = words
    elif BITS == 16:
        pieces = interleaved(words, words >> 16).to(tl.int16)
    else:
        halves = interleaved(words, words >> 16)
        pieces = interleaved(halves, halves >> 8).to(tl.int8)
    columns = tl.arange(0, pieces.shape[1])[None, :]
    first = pointer_to(address, pieces.dtype) + (at >> (BITS // 16))
    tl.store(first + columns, pieces, columns < ((length + 1) >> 1 if BITS == 4 else length))


@triton.jit
def _concatenated(first, second):
    return tl.join(first, second).permute(0, 2, 1).reshape(first.shape[0], 2 * first.shape[1])


@triton.jit
def _load_aligned(address, at, mask, WORDS: tl.constexpr):
    # Triton would spread one load of more than 16 bytes over several threads.
    if WORDS > 4:
        return _concatenated(
            _load_aligned(address, at, mask, WORDS // 2),
            _load_aligned(address + 2 * WORDS, at, mask, WORDS // 2),
        )
    else:
        pointers = _aligned_words(address, at, WORDS) + tl.arange(0, WORDS)[None, :]
        return tl.load(pointers, mask, other=0)


@triton.jit
def _load_shifted(address, at, nbytes, WORDS: tl.constexpr):
    """Reads the aligned 16 bytes on each side of a vector, and shifts them together in registers.

    FSDP2 packs shards with no padding, so one bias of 25 elements misaligns all that follow it.
    """
    if WORDS > 4:
        return _concatenated(
            _load_shifted(address, at, nbytes, WORDS // 2),
            _load_shifted(address, at + 2 * WORDS, nbytes - 2 * WORDS, WORDS // 2),
        )
    else:
        at += address.to(tl.int32) & 15
        shift = at & 15
        # Only vectors that hold some of the run are read, so none is outside the allocation.
        a, b, c, d = _columns(_load_aligned(address, at, nbytes > 0, 4))
        has_more = (nbytes > 0) & (shift > 0) & (tl.minimum(nbytes, 16) + shift > 16)
        e, f, g, h = _columns(_load_aligned(address + 16, at, has_more, 4))
        by_two, by_one, bits = (shift & 8) != 0, (shift & 4) != 0, (shift & 3) * 8
        a, b, c = tl.where(by_two, c, a), tl.where(by_two, d, b), tl.where(by_two, e, c)
        d, e, f = tl.where(by_two, f, d), tl.where(by_two, g, e), tl.where(by_two, h, f)
        a, b, c = tl.where(by_one, b, a), tl.where(by_one, c, b), tl.where(by_one, d, c)
        d, e = tl.where(by_one, e, d), tl.where(by_one, f, e)
        words = interleaved(_funnel(a, b, bits), _funnel(b, c, bits))
        if WORDS == 4:
            words = _concatenated(words, interleaved(_funnel(c, d, bits), _funnel(d, e, bits)))
        kept = tl.maximum(nbytes - 4 * tl.arange(0, WORDS)[None, :], 0)
        return tl.where(kept < 4, words & ~(-1 << (8 * (kept & 3))), words)


@triton.jit
def _columns(vectors):
    even, odd = even_and_odd(vectors)
    first, third = even_and_odd(even)
    second, fourth = even_and_odd(odd)
    return first, second, third, fourth


@triton.jit
def _funnel(low, high, bits):
    both = high.to(tl.uint32).to(tl.uint64) << 32 | low.to(tl.uint32).to(tl.uint64)
    return (both >> bits.to(tl.uint64)).to(tl.int32)
