"""Encodes deltas in Triton. See [Note: the delta code].

A block's code is first written to a slot of its own, since its place in the message depends on all
the blocks before it. A dense block, whose gaps have no low bits, is coded element by element from
registers. A sparse one is coded change by change, so that its cost follows its changes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from float8comm.codec import delta_reference
from float8comm.codec.delta_reference import INTEGERS, MANTISSA_BITS
from float8comm.codec.segment import ALIGNMENT, ceil_div
from float8comm.codec.triton.deltas import (
    BLOCK,
    ESCAPE,
    block_span,
    count_ones,
    exponents_of,
    gap_width_of,
    log2,
    move_widths,
    one_for_each_lane,
    one_warp,
    sums_before,
    words_for,
)
from float8comm.codec.triton.memory import even_and_odd
from float8comm.codec.triton.plan import compiler_options

# A sparse block's notes, in 16-bit units: a bit for each element, and then its changes' places.
PLACES_AT = tl.constexpr(delta_reference.BLOCK // 16)
NOTES = tl.constexpr(PLACES_AT.value + ceil_div(delta_reference.BLOCK // 3, 16) * 16)


def encode_delta(values: Tensor, base: Tensor, out: Tensor) -> None:
    numel, words = len(base), out.view(torch.int32)
    grid = (blocks := ceil_div(numel, delta_reference.BLOCK),)
    if values.data_ptr() % ALIGNMENT:
        values = values.clone()  # which costs less than narrow loads would
    new, old = (x.view(INTEGERS[x.itemsize]) for x in (values, base))
    slots = new.new_empty((blocks, delta_reference.BLOCK))
    notes = new.new_empty((blocks, NOTES.value), dtype=torch.int16)
    arguments = new, old, slots, notes, words, numel, MANTISSA_BITS[base.dtype]
    with torch.cuda.device_of(base):
        encode_dense[grid](*arguments, **compiler_options(8, 128))  # so an SM holds two blocks
        encode_sparse[grid](*arguments, **one_warp())
        words[:blocks].cumsum_(0)
        join_codes[grid](new, slots, words, numel, **one_warp())


@triton.jit
def _load_block(start, length):
    at = tl.arange(0, BLOCK)
    # A mask would make a whole block's loads narrow.
    return tl.load(start + at) if length == BLOCK else tl.load(start + at, at < length, other=0)


@triton.jit
def _moves_of(new, old):
    """An unchanged element's is 0, like that of a step of -1."""
    step = (new - old).to(tl.int32)
    return tl.maximum(((step << 1) ^ (step >> 31)).to(tl.uint32), 1) - 1


@triton.jit
def _level_terms(moves, exponents):
    """Returns what each move adds to the level: to a count in 13 bits, and to a sum above."""
    halves = (moves >> 1).to(tl.int32)
    return tl.where(halves != 0, (log2(halves) + exponents) * 8192 + 1, 0)


@triton.jit
def _level_of(terms):
    far, total = tl.sum(terms & 8191), tl.sum(terms >> 13)
    return tl.minimum((total + 3 * far // 2) // tl.maximum(far, 1), 255)


@triton.jit
def _rice_codes(moves, exponents, level, is_change, BITS: tl.constexpr):
    """Returns each change's two unary ones and their span, and its low bits and their width."""
    usual = move_widths(level, exponents, BITS).to(tl.uint32)
    zeros = tl.minimum(moves >> usual, ESCAPE)
    is_escaped = zeros == ESCAPE
    lows = tl.where(is_escaped, moves, moves - (zeros << usual))
    widths = tl.where(is_change, tl.where(is_escaped, BITS, usual), 0).to(tl.int32)
    return tl.where(is_change, 1 | 2 << zeros, 0), zeros.to(tl.int32) + 2, lows, widths


@triton.jit
def _paired(fields, widths):
    low, high = even_and_odd(fields)
    low_width, high_width = even_and_odd(widths)
    return low | high << low_width.to(fields.dtype), low_width + high_width


@triton.jit
def _merged(fields, widths, WIDEST: tl.constexpr):
    """Joins neighbouring fields, in twos or in fours, so that there are fewer to put."""
    if WIDEST <= 16:
        fields, widths = _paired(fields, widths)
    return _paired(fields.to(tl.uint64), widths)


@triton.jit
def _start_code(slot, changes, level, moves_at, words, TILE: tl.constexpr):
    """Writes the header and zeros the rest, since fields share words and are added to them."""
    code, header = slot.to(tl.pointer_type(tl.int32)), changes - 1 | level << 12 | moves_at << 20
    for first in range(0, words, TILE):
        index = first + tl.arange(0, TILE)
        tl.store(code + index, tl.where(index == 0, header, 0))
    tl.debug_barrier()


@triton.jit
def _put(slot, positions, fields):
    to, shift = slot.to(tl.pointer_type(tl.uint64)) + (positions >> 6), positions & 63
    fields, shift = fields.to(tl.uint64), shift.to(tl.uint64)
    low, high = fields << shift, fields >> 1 >> (shift ^ 63)
    tl.atomic_or(to, low, low != 0, sem="relaxed", scope="cta")
    tl.atomic_or(to + 1, high, high != 0, sem="relaxed", scope="cta")


@triton.jit
def _positions(first_bit, widths):
    """Returns where the even and the odd fields start. A thread holds one of each."""
    even_width, odd_width = even_and_odd(widths)
    odd_at = first_bit + tl.cumsum(even_width + odd_width, 0) - odd_width
    return odd_at - even_width, odd_at


@triton.jit
def _put_pairs(slot, positions, fields):
    even, odd = even_and_odd(fields)
    _put(slot, positions[0], even)
    _put(slot, positions[1], odd)


@triton.jit(do_not_specialize=["numel"])
def encode_dense(values, base, slots, notes, sizes, numel, MANTISSA: tl.constexpr):
    """Codes a dense block. A sparse one gets notes, and minus its changes for a size."""
    BITS: tl.constexpr = base.dtype.element_ty.primitive_bitwidth
    block, byte = tl.program_id(0), tl.arange(0, BLOCK // 8)
    first, length = block_span(block, numel)
    new, old = _load_block(values + first, length), _load_block(base + first, length)
    is_change = new != old
    changed = tl.sum(is_change.reshape(BLOCK // 8, 8).to(tl.int32) << tl.arange(0, 8)[None, :], 1)
    changes = tl.sum(count_ones(changed))
    if 3 * changes <= length:  # so the gaps have low bits, or there are none
        own_notes = (notes + block.to(tl.int64) * NOTES).to(tl.pointer_type(tl.uint8))
        if changes > 0:
            tl.store(own_notes + byte, changed.to(tl.uint8))
        tl.store(sizes + block, -changes)
        return

    moves, exponents = _moves_of(new, old), exponents_of(old, BITS, MANTISSA)
    level = _level_of(tl.sum(_level_terms(moves, exponents).reshape(BLOCK // 8, 8), 1))
    ones, spans, lows, widths = _rice_codes(moves, exponents, level, is_change, BITS)
    ones, spans = _merged(ones, tl.where(is_change, spans, 1), ESCAPE + 2)
    lows, widths = _merged(lows, widths, BITS)
    unary_end, move_bits = 32 + tl.sum(spans), tl.sum(widths)
    unchanged_at_end = BLOCK - 1 - tl.max(tl.where(changed != 0, 8 * byte + log2(changed), 0))
    moves_at = words_for(unary_end - unchanged_at_end)
    words, whole_words = moves_at + words_for(move_bits), words_for(length * BITS)
    tl.store(sizes + block, tl.minimum(words, whole_words))
    if words < whole_words:
        ones_at, lows_at = _positions(32, spans), _positions(32 * moves_at, widths)
        _start_code(slots + first, changes, level, moves_at, words, 256)
        _put_pairs(slots + first, ones_at, ones)
        _put_pairs(slots + first, lows_at, lows)


@triton.jit
def _list_places(changed, places, LANES: tl.constexpr):
    """Writes the place of each bit that is set."""
    listed = 0
    for first in range(0, BLOCK // 32, LANES):
        index = first + tl.arange(0, LANES)
        unlisted = tl.load(changed + index)
        counts = count_ones(unlisted)
        to, listed = sums_before(counts, listed)
        for done in range(tl.max(counts)):
            lowest = unlisted & -unlisted
            place = 32 * index + log2(lowest.to(tl.uint32))
            tl.store(places + to + done, place.to(tl.int16), done < counts)
            unlisted ^= lowest
    tl.debug_barrier()


@triton.jit
def _listed(values, base, places, index, changes, MANTISSA: tl.constexpr):
    """Returns the gaps, moves and exponents of these changes. Those past the last are zero."""
    exists = index < changes
    at = tl.load(places + index, exists, other=0).to(tl.int32)
    previous = tl.load(places + index - 1, exists & (index > 0), other=-1).to(tl.int32)
    new, old = tl.load(values + at, exists, other=0), tl.load(base + at, exists, other=0)
    return (
        at - previous - 1,
        _moves_of(new, old),
        exponents_of(old, old.dtype.primitive_bitwidth, MANTISSA),
    )


@triton.jit(do_not_specialize=["numel"])
def encode_sparse(
    values, base, slots, notes, sizes, numel, MANTISSA: tl.constexpr, LANES: tl.constexpr
):
    """Lists a block's changes, and reads them three times: for the level, the size and the code."""
    BITS: tl.constexpr = base.dtype.element_ty.primitive_bitwidth
    block, lanes = tl.program_id(0), one_for_each_lane(0, LANES)
    changes = -tl.load(sizes + block)
    if changes <= 0:
        return
    first, length = block_span(block, numel)
    values, base, notes = values + first, base + first, notes + block.to(tl.int64) * NOTES
    places, gap_width = notes + PLACES_AT, gap_width_of(changes, length)
    _list_places(notes.to(tl.pointer_type(tl.int32)), places, LANES)

    terms = tl.zeros_like(lanes)
    for start in range(0, changes, LANES):
        _, moves, exponents = _listed(values, base, places, start + lanes, changes, MANTISSA)
        terms += _level_terms(moves, exponents)
    level = _level_of(terms)

    unary_bits, move_bits = tl.zeros_like(lanes), tl.zeros_like(lanes)
    for start in range(0, changes, LANES):
        exists = start + lanes < changes
        gaps, moves, exponents = _listed(values, base, places, start + lanes, changes, MANTISSA)
        _, spans, _, widths = _rice_codes(moves, exponents, level, exists, BITS)
        unary_bits += tl.where(exists, (gaps >> gap_width) + spans, 0)
        move_bits += widths
    next_one = 32 + changes * gap_width
    moves_at = words_for(next_one + tl.sum(unary_bits))
    words, whole_words = moves_at + words_for(tl.sum(move_bits)), words_for(length * BITS)
    tl.store(sizes + block, tl.minimum(words, whole_words))
    if words >= whole_words:
        return

    _start_code(slots + first, changes, level, moves_at, words, LANES)
    next_low = 32 * moves_at
    for start in range(0, changes, LANES):
        exists = start + lanes < changes
        gaps, moves, exponents = _listed(values, base, places, start + lanes, changes, MANTISSA)
        ones, spans, lows, widths = _rice_codes(moves, exponents, level, exists, BITS)
        gaps_at, next_one = sums_before((gaps >> gap_width) + spans, next_one)
        lows_at, next_low = sums_before(widths, next_low)
        _put(slots + first, 32 + (start + lanes) * gap_width, gaps & (1 << gap_width) - 1)
        _put(slots + first, gaps_at + (gaps >> gap_width), ones)
        _put(slots + first, lows_at, lows)


@triton.jit(do_not_specialize=["numel"])
def join_codes(values, slots, message, numel, LANES: tl.constexpr):
    """Copies a block's code to its place in the message, or its elements if they are no longer."""
    BITS: tl.constexpr = values.dtype.element_ty.primitive_bitwidth
    block = tl.program_id(0)
    first, length = block_span(block, numel)
    start = tl.load(message + block - 1, block > 0, other=0)
    words, code = tl.load(message + block) - start, message + tl.num_programs(0) + start
    room, is_whole = words * (32 // BITS), words == words_for(length * BITS)
    source, count = tl.where(is_whole, values, slots) + first, tl.minimum(room, length)
    for tile_at in range(0, room, 8 * LANES):
        at = one_for_each_lane(tile_at, 8 * LANES)
        tl.store(code.to(values.dtype) + at, tl.load(source + at, at < count, other=0), at < room)
