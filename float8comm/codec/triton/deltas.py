"""The delta code in Triton. See [Note: the delta code].

A block's code is first written to a slot of its own, since its place in the message depends on all
the blocks before it. A dense block, whose gaps have no low bits, is coded element by element from
registers. A sparse one is coded change by change, so that its cost follows its changes.

[Note: decoding a block on a warp]
Each lane takes a word of the block's unary part. A change ends at its second one, so running counts
over the lanes tell each which of its bits belong to moves, and which element it starts at. At most
one change ends in each pair of bits, so a lane has 16 slots, and nothing is searched for. The slots
are tuples of tensors, which keeps them in their lane's registers. They cross between lanes only to
load and store the elements, where neighbouring lanes must touch neighbouring memory.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from float8comm.codec import delta_reference
from float8comm.codec.delta_reference import INTEGERS, MANTISSA_BITS
from float8comm.codec.segment import ALIGNMENT, ceil_div
from float8comm.codec.triton.conversions import bits_of, scrambled
from float8comm.codec.triton.plan import compiler_options
from float8comm.codec.triton.tiles import even_and_odd

BLOCK = tl.constexpr(delta_reference.BLOCK)
ESCAPE = tl.constexpr(delta_reference.ESCAPE)
CHECKSUM_STRIDE = tl.constexpr(delta_reference.CHECKSUM_STRIDE)
SLOTS = tl.constexpr(16)
# A sparse block's notes, in 16-bit units: a bit for each element, and then its changes' places.
PLACES_AT = tl.constexpr(delta_reference.BLOCK // 16)
NOTES = tl.constexpr(PLACES_AT.value + ceil_div(delta_reference.BLOCK // 3, 16) * 16)


def warp_width() -> int:
    """The kernels give the same bytes for any, and are fastest with the GPU's own."""
    return 64 if torch.version.hip else 32


def _one_warp() -> dict[str, Any]:
    return {"LANES": warp_width(), **compiler_options(1)}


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
        encode_sparse[grid](*arguments, **_one_warp())
        words[:blocks].cumsum_(0)
        join_codes[grid](new, slots, words, numel, **_one_warp())


def apply_deltas(messages: Tensor, bases: Tensor) -> None:
    (rows, numel), elements = bases.shape, bases.view(INTEGERS[bases.itemsize])
    sizes = messages.stride(0), elements.stride(0), messages.size(1), numel
    with torch.cuda.device_of(bases):
        apply_blocks[(rows * ceil_div(numel, delta_reference.BLOCK),)](
            messages, elements, *sizes, MANTISSA_BITS[bases.dtype], **_one_warp()
        )


def checksum(words: Tensor) -> Tensor:
    total = words.new_zeros(1)
    if count := len(words):
        with torch.cuda.device_of(words):
            grid = (ceil_div(count, delta_reference.BLOCK),)
            add_checksum[grid](words, total, count, **compiler_options(4))
    return total


@triton.jit
def _block_span(block, numel):
    """Returns a block's first element, and its length."""
    first = block.to(tl.int64) * BLOCK
    return first, tl.minimum(numel - first, BLOCK).to(tl.int32)


@triton.jit
def _words_for(bits):
    return (bits + 31) >> 5


@triton.jit
def _log2(x):
    return (bits_of(x.to(tl.float32)) >> 23) - 127


@triton.jit
def _gap_width_of(changes, length):
    return _log2(tl.maximum((length - changes) // changes, 1))


@triton.jit
def _exponents_of(elements, BITS: tl.constexpr, MANTISSA: tl.constexpr):
    return (elements.to(tl.int32) >> MANTISSA) & (2 ** (BITS - 1 - MANTISSA) - 1)


@triton.jit
def _move_widths(level, exponents, BITS: tl.constexpr):
    return tl.minimum(tl.maximum(level - exponents, 1), BITS - 1)


@triton.jit
def _one_for_each_lane(first, COUNT: tl.constexpr):
    """Counts from ``first``. Triton would give a lane neighbours, and then load them singly."""
    return tl.max_contiguous(first + tl.arange(0, COUNT), 1)


@triton.jit
def _sums_before(x, total):
    """Returns the sum of all that comes before each lane, from ``total``, and the new total."""
    return total + tl.cumsum(x, 0) - x, total + tl.sum(x)


@triton.jit
def _ones_in_pairs(x):
    return x - ((x >> 1) & 0x55555555)


@triton.jit
def _count_ones(x):
    x = _ones_in_pairs(x.to(tl.uint32))
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _shifted_in(high, low, count):
    """Shifts the top ``count % 32`` bits of ``low`` into ``high``, in one instruction."""
    count = count.to(tl.uint32) & 31
    return high.to(tl.uint32) << count | low >> 1 >> (count ^ 31)


@triton.jit
def _interleaved(slots):
    if len(slots) == 1:
        return slots[0]
    else:
        return tl.interleave(_interleaved(slots[::2]), _interleaved(slots[1::2]))


@triton.jit
def _in_slots(x, COUNT: tl.constexpr):
    """Undoes ``_interleaved``."""
    if COUNT == 1:
        return (x,)
    else:
        evens, odds = even_and_odd(x)
        evens, odds, slots = _in_slots(evens, COUNT // 2), _in_slots(odds, COUNT // 2), ()
        for slot in tl.static_range(COUNT // 2):
            slots += evens[slot], odds[slot]
        return slots


@triton.jit
def _total(slots):
    total = slots[0]
    for slot in tl.static_range(1, SLOTS):
        total += slots[slot]
    return total


@triton.jit
def _read_fields(code, words, first_bit, highs, widths, WIDEST: tl.constexpr):
    """Reads the low bits of each slot, which follow one another, and puts ``highs`` above them.

    It goes from the last to the first, so that it needs no word after a field's own.
    """
    last_bit, fields = first_bit + _total(widths) - 1, ()
    for slot in tl.static_range(SLOTS - 1, -1, -1):
        if (slot + 1) % (32 // WIDEST) == 0:
            word = code + tl.minimum((last_bit >> 5).to(tl.uint32), words.to(tl.uint32) - 1)
            unread = _shifted_in(tl.load(word), tl.load(word - 1).to(tl.uint32), ~last_bit)
        field = _shifted_in(highs[slot], unread, widths[slot])
        if WIDEST == 32:
            field = tl.where(widths[slot] == 32, unread, field)
        else:
            unread <<= widths[slot].to(tl.uint32)
        fields = (field.to(tl.int32),) + fields  # noqa: RUF005 (Triton has no starred tuples)
        last_bit -= widths[slot]
    return fields


@triton.jit
def _parse(ones, in_move, previous, place):
    """Returns for each slot whether a change ends there, its place, and its move's zeros.

    The places are right if gaps have no low bits. ``place`` is the last before this word.
    """
    ends = ones & in_move
    starts, move_zeros = _ones_in_pairs(~in_move << 1), _ones_in_pairs(in_move & ~ones)
    # A move that began in the previous word has at most ESCAPE zeros there.
    run = tl.where((in_move & 1) != 0, 15 - _log2((previous >> 16) & 0xFFFF), 0)
    are_changes, places, zeros = (), (), ()
    for slot in tl.static_range(SLOTS):
        is_change = ((ends >> 2 * slot) & 3) != 0
        place += (starts >> 2 * slot) & 3
        run += (move_zeros >> 2 * slot) & 3
        are_changes += (is_change,)
        places += (place,)
        zeros += (run,)
        run = tl.where(is_change, 0, run)
    return are_changes, places, zeros


@triton.jit
def _with_low_gaps(code, words, gap_width, rank, all_lows, are_changes, places):
    """Returns the real places, given how many changes and how many low gaps come before."""
    widths, highs, spread = (), (), ()
    for slot in tl.static_range(SLOTS):
        widths += (tl.where(are_changes[slot], gap_width, 0),)
        highs += (tl.zeros_like(rank),)
    lows = _read_fields(code, words, 32 + rank * gap_width, highs, widths, 16)
    offset, all_lows = _sums_before(_total(lows), all_lows)
    # A unary zero stands for 2**gap_width elements, and a change for one.
    excess = (1 << gap_width) - 1
    offset -= rank * excess
    for slot in tl.static_range(SLOTS):
        offset += lows[slot]
        spread += (tl.where(are_changes[slot], (places[slot] << gap_width) + offset, BLOCK),)
        offset -= tl.where(are_changes[slot], excess, 0)
    return spread, all_lows


@triton.jit
def _apply_moves(
    code, words, next_bit, level, base, length, are_changes, places, zeros, MANTISSA: tl.constexpr
):
    """Changes the elements, and returns the bit after their moves."""
    BITS: tl.constexpr = base.dtype.element_ty.primitive_bitwidth
    # A slot with no change reads some element of the block, and does not write it.
    at = base + tl.minimum(_interleaved(places).to(tl.uint32), length.to(tl.uint32) - 1)
    old = tl.load(at).to(tl.int32)
    olds, widths, steps = _in_slots(old, SLOTS), (), ()
    for slot in tl.static_range(SLOTS):
        usual = _move_widths(level, _exponents_of(olds[slot], BITS, MANTISSA), BITS)
        widths += (tl.where(are_changes[slot], tl.where(zeros[slot] == ESCAPE, BITS, usual), 0),)
    first_bit, next_bit = _sums_before(_total(widths), next_bit)
    # An escape's zeros land above the element's bits, where they do no harm.
    moves = _read_fields(code, words, first_bit, zeros, widths, BITS)
    for slot in tl.static_range(SLOTS):
        zigzag = tl.where(are_changes[slot], moves[slot] + 1, 0)
        steps += ((zigzag.to(tl.uint32) >> 1).to(tl.int32) ^ -(zigzag & 1),)
    new = old + _interleaved(steps)
    tl.store(at, new.to(base.dtype.element_ty), new != old)
    return next_bit


@triton.jit(
    do_not_specialize=["messages", "bases", "message_pitch", "base_pitch", "message_words", "numel"]
)
def apply_blocks(
    messages, bases, message_pitch, base_pitch, message_words, numel,
    MANTISSA: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Applies a block of a message. See [Note: decoding a block on a warp]."""
    BITS: tl.constexpr = bases.dtype.element_ty.primitive_bitwidth
    blocks = tl.cdiv(numel, BLOCK)
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    first, length = _block_span(block, numel)
    message, base = messages + row * message_pitch, bases + row * base_pitch + first
    start, end = tl.load(message + block - 1, block > 0, other=0), tl.load(message + block)
    code, words, whole_words = message + blocks + start, end - start, _words_for(length * BITS)
    if (start < 0) | (end <= start) | (end > message_words - blocks) | (words > whole_words):
        return
    if words == whole_words:
        for tile_at in range(0, length, 8 * LANES):
            at = _one_for_each_lane(tile_at, 8 * LANES)
            tl.store(base + at, tl.load(code.to(bases.dtype) + at, at < length), at < length)
        return

    header = tl.load(code)
    changes, level = (header & 4095) + 1, (header >> 12) & 255
    moves_at, gap_width = tl.minimum((header >> 20) & 4095, words), _gap_width_of(changes, length)
    unary_at = 32 + changes * gap_width
    # The gaps' low bits in the first word are read as zeros, which the first place makes up for.
    all_ones, last_place, all_lows, next_bit = 0, -1 - (unary_at & 31), 0, 32 * moves_at
    for tile_at in range(unary_at >> 5, moves_at, LANES):
        index = tile_at + tl.arange(0, LANES)
        ones = tl.load(code + index, index < moves_at, other=0)
        ones &= tl.where(index == unary_at >> 5, -1 << (unary_at & 31), -1)
        previous = tl.load(code + index - 1, index < moves_at, other=0)
        ones_before, all_ones = _sums_before(_count_ones(ones), all_ones)
        in_move = ones << 1 | ones_before & 1  # the bits that follow an odd number of ones
        for doubling in tl.static_range(5):
            in_move ^= in_move << (1 << doubling)
        place, last_place = _sums_before(_count_ones(~in_move), last_place)
        are_changes, places, zeros = _parse(ones, in_move, previous, place)
        if gap_width > 0:
            places, all_lows = _with_low_gaps(
                code, words, gap_width, ones_before >> 1, all_lows, are_changes, places
            )
        next_bit = _apply_moves(
            code, words, next_bit, level, base, length, are_changes, places, zeros, MANTISSA
        )


@triton.jit
def _checksum_terms(found, first):
    places = (first.to(tl.uint32) + tl.arange(0, BLOCK).to(tl.uint32)) * CHECKSUM_STRIDE
    return scrambled(found.to(tl.uint32) + places).to(tl.int32)


@triton.jit(do_not_specialize=["count"])
def add_checksum(words, total, count):
    first, length = _block_span(tl.program_id(0), count)
    at = tl.arange(0, BLOCK)
    if length == BLOCK:  # a mask would make the loads narrow
        terms = _checksum_terms(tl.load(words + first + at), first)
    else:
        terms = _checksum_terms(tl.load(words + first + at, at < length), first)
        terms = tl.where(at < length, terms, 0)
    # In Triton 3.6's interpreter, a sum that wraps around cannot be a scalar.
    tl.atomic_add(total + tl.arange(0, 1), tl.sum(terms, 0, keep_dims=True), sem="relaxed")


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
    return tl.where(halves != 0, (_log2(halves) + exponents) * 8192 + 1, 0)


@triton.jit
def _level_of(terms):
    far, total = tl.sum(terms & 8191), tl.sum(terms >> 13)
    return tl.minimum((total + 3 * far // 2) // tl.maximum(far, 1), 255)


@triton.jit
def _rice_codes(moves, exponents, level, is_change, BITS: tl.constexpr):
    """Returns each change's two unary ones and their span, and its low bits and their width."""
    usual = _move_widths(level, exponents, BITS).to(tl.uint32)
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
    first, length = _block_span(block, numel)
    new, old = _load_block(values + first, length), _load_block(base + first, length)
    is_change = new != old
    changed = tl.sum(is_change.reshape(BLOCK // 8, 8).to(tl.int32) << tl.arange(0, 8)[None, :], 1)
    changes = tl.sum(_count_ones(changed))
    if 3 * changes <= length:  # so the gaps have low bits, or there are none
        own_notes = (notes + block.to(tl.int64) * NOTES).to(tl.pointer_type(tl.uint8))
        if changes > 0:
            tl.store(own_notes + byte, changed.to(tl.uint8))
        tl.store(sizes + block, -changes)
        return

    moves, exponents = _moves_of(new, old), _exponents_of(old, BITS, MANTISSA)
    level = _level_of(tl.sum(_level_terms(moves, exponents).reshape(BLOCK // 8, 8), 1))
    ones, spans, lows, widths = _rice_codes(moves, exponents, level, is_change, BITS)
    ones, spans = _merged(ones, tl.where(is_change, spans, 1), ESCAPE + 2)
    lows, widths = _merged(lows, widths, BITS)
    unary_end, move_bits = 32 + tl.sum(spans), tl.sum(widths)
    unchanged_at_end = BLOCK - 1 - tl.max(tl.where(changed != 0, 8 * byte + _log2(changed), 0))
    moves_at = _words_for(unary_end - unchanged_at_end)
    words, whole_words = moves_at + _words_for(move_bits), _words_for(length * BITS)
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
        counts = _count_ones(unlisted)
        to, listed = _sums_before(counts, listed)
        for done in range(tl.max(counts)):
            lowest = unlisted & -unlisted
            place = 32 * index + _log2(lowest.to(tl.uint32))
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
        _exponents_of(old, old.dtype.primitive_bitwidth, MANTISSA),
    )


@triton.jit(do_not_specialize=["numel"])
def encode_sparse(
    values, base, slots, notes, sizes, numel, MANTISSA: tl.constexpr, LANES: tl.constexpr
):
    """Lists a block's changes, and reads them three times: for the level, the size and the code."""
    BITS: tl.constexpr = base.dtype.element_ty.primitive_bitwidth
    block, lanes = tl.program_id(0), _one_for_each_lane(0, LANES)
    changes = -tl.load(sizes + block)
    if changes <= 0:
        return
    first, length = _block_span(block, numel)
    values, base, notes = values + first, base + first, notes + block.to(tl.int64) * NOTES
    places, gap_width = notes + PLACES_AT, _gap_width_of(changes, length)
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
    moves_at = _words_for(next_one + tl.sum(unary_bits))
    words, whole_words = moves_at + _words_for(tl.sum(move_bits)), _words_for(length * BITS)
    tl.store(sizes + block, tl.minimum(words, whole_words))
    if words >= whole_words:
        return

    _start_code(slots + first, changes, level, moves_at, words, LANES)
    next_low = 32 * moves_at
    for start in range(0, changes, LANES):
        exists = start + lanes < changes
        gaps, moves, exponents = _listed(values, base, places, start + lanes, changes, MANTISSA)
        ones, spans, lows, widths = _rice_codes(moves, exponents, level, exists, BITS)
        gaps_at, next_one = _sums_before((gaps >> gap_width) + spans, next_one)
        lows_at, next_low = _sums_before(widths, next_low)
        _put(slots + first, 32 + (start + lanes) * gap_width, gaps & (1 << gap_width) - 1)
        _put(slots + first, gaps_at + (gaps >> gap_width), ones)
        _put(slots + first, lows_at, lows)


@triton.jit(do_not_specialize=["numel"])
def join_codes(values, slots, message, numel, LANES: tl.constexpr):
    """Copies a block's code to its place in the message, or its elements if they are no longer."""
    BITS: tl.constexpr = values.dtype.element_ty.primitive_bitwidth
    block = tl.program_id(0)
    first, length = _block_span(block, numel)
    start = tl.load(message + block - 1, block > 0, other=0)
    words, code = tl.load(message + block) - start, message + tl.num_programs(0) + start
    room, is_whole = words * (32 // BITS), words == _words_for(length * BITS)
    source, count = tl.where(is_whole, values, slots) + first, tl.minimum(room, length)
    for tile_at in range(0, room, 8 * LANES):
        at = _one_for_each_lane(tile_at, 8 * LANES)
        tl.store(code.to(values.dtype) + at, tl.load(source + at, at < count, other=0), at < room)
