"""Applies deltas in Triton, with a warp for each block. See [Note: the delta code].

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
from float8comm.codec.segment import ceil_div
from float8comm.codec.triton.conversions import bits_of, scrambled
from float8comm.codec.triton.memory import even_and_odd
from float8comm.codec.triton.plan import compiler_options

BLOCK = tl.constexpr(delta_reference.BLOCK)
ESCAPE = tl.constexpr(delta_reference.ESCAPE)
CHECKSUM_STRIDE = tl.constexpr(delta_reference.CHECKSUM_STRIDE)
SLOTS = tl.constexpr(16)


def warp_width() -> int:
    """The kernels give the same bytes for any, and are fastest with the GPU's own."""
    return 64 if torch.version.hip else 32


def one_warp() -> dict[str, Any]:
    return {"LANES": warp_width(), **compiler_options(1)}


def apply_deltas(messages: Tensor, bases: Tensor) -> None:
    (rows, numel), elements = bases.shape, bases.view(INTEGERS[bases.itemsize])
    sizes = messages.stride(0), elements.stride(0), messages.size(1), numel
    with torch.cuda.device_of(bases):
        apply_blocks[(rows * ceil_div(numel, delta_reference.BLOCK),)](
            messages, elements, *sizes, MANTISSA_BITS[bases.dtype], **one_warp()
        )


def checksum(words: Tensor) -> Tensor:
    total = words.new_zeros(1)
    if count := len(words):
        with torch.cuda.device_of(words):
            grid = (ceil_div(count, delta_reference.BLOCK),)
            add_checksum[grid](words, total, count, **compiler_options(4))
    return total


@triton.jit
def block_span(block, numel):
    """Returns a block's first element, and its length."""
    first = block.to(tl.int64) * BLOCK
    return first, tl.minimum(numel - first, BLOCK).to(tl.int32)


@triton.jit
def words_for(bits):
    return (bits + 31) >> 5


@triton.jit
def log2(x):
    return (bits_of(x.to(tl.float32)) >> 23) - 127


@triton.jit
def gap_width_of(changes, length):
    return log2(tl.maximum((length - changes) // changes, 1))


@triton.jit
def exponents_of(elements, BITS: tl.constexpr, MANTISSA: tl.constexpr):
    return (elements.to(tl.int32) >> MANTISSA) & (2 ** (BITS - 1 - MANTISSA) - 1)


@triton.jit
def move_widths(level, exponents, BITS: tl.constexpr):
    return tl.minimum(tl.maximum(level - exponents, 1), BITS - 1)


@triton.jit
def one_for_each_lane(first, COUNT: tl.constexpr):
    """Counts from ``first``. Triton would give a lane neighbours, and then load them singly."""
    return tl.max_contiguous(first + tl.arange(0, COUNT), 1)


@triton.jit
def sums_before(x, total):
    """Returns the sum of all that comes before each lane, from ``total``, and the new total."""
    return total + tl.cumsum(x, 0) - x, total + tl.sum(x)


@triton.jit
def _ones_in_pairs(x):
    return x - ((x >> 1) & 0x55555555)


@triton.jit
def count_ones(x):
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
    run = tl.where((in_move & 1) != 0, 15 - log2((previous >> 16) & 0xFFFF), 0)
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
    offset, all_lows = sums_before(_total(lows), all_lows)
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
        usual = move_widths(level, exponents_of(olds[slot], BITS, MANTISSA), BITS)
        widths += (tl.where(are_changes[slot], tl.where(zeros[slot] == ESCAPE, BITS, usual), 0),)
    first_bit, next_bit = sums_before(_total(widths), next_bit)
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
    first, length = block_span(block, numel)
    message, base = messages + row * message_pitch, bases + row * base_pitch + first
    start, end = tl.load(message + block - 1, block > 0, other=0), tl.load(message + block)
    code, words, whole_words = message + blocks + start, end - start, words_for(length * BITS)
    if (start < 0) | (end <= start) | (end > message_words - blocks) | (words > whole_words):
        return
    if words == whole_words:
        for tile_at in range(0, length, 8 * LANES):
            at = one_for_each_lane(tile_at, 8 * LANES)
            tl.store(base + at, tl.load(code.to(bases.dtype) + at, at < length), at < length)
        return

    header = tl.load(code)
    changes, level = (header & 4095) + 1, (header >> 12) & 255
    moves_at, gap_width = tl.minimum((header >> 20) & 4095, words), gap_width_of(changes, length)
    unary_at = 32 + changes * gap_width
    # The gaps' low bits in the first word are read as zeros, which the first place makes up for.
    all_ones, last_place, all_lows, next_bit = 0, -1 - (unary_at & 31), 0, 32 * moves_at
    for tile_at in range(unary_at >> 5, moves_at, LANES):
        index = tile_at + tl.arange(0, LANES)
        ones = tl.load(code + index, index < moves_at, other=0)
        ones &= tl.where(index == unary_at >> 5, -1 << (unary_at & 31), -1)
        previous = tl.load(code + index - 1, index < moves_at, other=0)
        ones_before, all_ones = sums_before(count_ones(ones), all_ones)
        in_move = ones << 1 | ones_before & 1  # the bits that follow an odd number of ones
        for doubling in tl.static_range(5):
            in_move ^= in_move << (1 << doubling)
        place, last_place = sums_before(count_ones(~in_move), last_place)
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
    first, length = block_span(tl.program_id(0), count)
    at = tl.arange(0, BLOCK)
    if length == BLOCK:  # a mask would make the loads narrow
        terms = _checksum_terms(tl.load(words + first + at), first)
    else:
        terms = _checksum_terms(tl.load(words + first + at, at < length), first)
        terms = tl.where(at < length, terms, 0)
    # In Triton 3.6's interpreter, a sum that wraps around cannot be a scalar.
    tl.atomic_add(total + tl.arange(0, 1), tl.sum(terms, 0, keep_dims=True), sem="relaxed")
