"""The delta code in Triton, with a program for each block. See [Note: the delta code]."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from float8comm.codec import delta_reference
from float8comm.codec.delta_reference import INTEGERS, MANTISSA_BITS
from float8comm.codec.segment import ceil_div
from float8comm.codec.triton.conversions import scrambled

BLOCK = tl.constexpr(delta_reference.BLOCK)
ESCAPE = tl.constexpr(delta_reference.ESCAPE)
CHECKSUM_STRIDE = tl.constexpr(delta_reference.CHECKSUM_STRIDE)
UNARY_TILE = tl.constexpr(512)  # bits of a block's unary part that are decoded at once
_OPTIONS = {"enable_fp_fusion": False}  # there is nothing to fuse, but Triton warns if not told


def _on_its_device(launch: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(launch)
    def call(*tensors: Tensor) -> Any:
        with torch.cuda.device_of(tensors[0]):
            return launch(*tensors)

    return call


@_on_its_device
def encode_delta(values: Tensor, base: Tensor, out: Tensor) -> None:
    """Writes the delta's message.

    A first pass measures the blocks, so that the second knows where each one's code starts.
    """
    integers, blocks = INTEGERS[base.itemsize], ceil_div(len(base), delta_reference.BLOCK)
    words = out.view(torch.int32).zero_()
    arguments = values.view(integers), base.view(integers), words, len(base)
    options = {"MANTISSA": MANTISSA_BITS[base.dtype], "num_warps": 16, **_OPTIONS}
    encode_blocks[(blocks,)](*arguments, WRITES_CODE=False, **options)
    words[:blocks].cumsum_(0)
    encode_blocks[(blocks,)](*arguments, WRITES_CODE=True, **options)


@_on_its_device
def apply_deltas(messages: Tensor, bases: Tensor) -> None:
    (rows, numel), elements = bases.shape, bases.view(INTEGERS[bases.itemsize])
    apply_blocks[(rows * ceil_div(numel, delta_reference.BLOCK),)](
        messages,
        elements,
        messages.stride(0),
        elements.stride(0),
        messages.size(1),
        numel,
        MANTISSA=MANTISSA_BITS[bases.dtype],
        **_OPTIONS,
    )


@_on_its_device
def checksum(words: Tensor) -> Tensor:
    total = words.new_zeros(1)
    if count := len(words):
        add_checksum[(ceil_div(count, delta_reference.BLOCK),)](words, total, count, **_OPTIONS)
    return total


@triton.jit
def _log2(x):
    return (tl.maximum(x, 1).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _exponents(elements, BITS: tl.constexpr, MANTISSA: tl.constexpr):
    return (elements & (2 ** (BITS - 1) - 1)) >> MANTISSA


@triton.jit
def _low_bits(x, width):
    """Returns the low bits of an int32, for a width from 0 to 32."""
    return tl.where(width < 32, x & ~(tl.full(x.shape, -1, tl.int32) << (width & 31)), x)


@triton.jit
def _shifted_down(x, count):
    return (x.to(tl.uint32, bitcast=True) >> count.to(tl.uint32)).to(tl.int32, bitcast=True)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _put(code, position, value, mask):
    """Fields share words, so each is added to zeros."""
    shift = position & 31
    low, high = value << shift, (_shifted_down(value, 31 - shift) >> 1) & 0x7FFFFFFF
    tl.atomic_or(code + (position >> 5), low, mask & (low != 0), sem="relaxed")
    tl.atomic_or(code + (position >> 5) + 1, high, mask & (high != 0), sem="relaxed")


@triton.jit
def _get(code, words, position, width, mask):
    """Reads bits from a block's code. Whatever lies beyond the code's words reads as zeros."""
    index, shift = position >> 5, position & 31
    low = tl.load(code + index, mask & (index < words), other=0)
    high = tl.load(code + index + 1, mask & (index + 1 < words) & (shift + width > 32), other=0)
    return _low_bits(_shifted_down(low, shift) | high << (31 - shift) << 1, width)


@triton.jit(do_not_specialize=["numel"])
def encode_blocks(values, base, out, numel, MANTISSA: tl.constexpr, WRITES_CODE: tl.constexpr):
    BITS: tl.constexpr = base.dtype.element_ty.primitive_bitwidth
    block, at = tl.program_id(0), tl.arange(0, BLOCK)
    first = block.to(tl.int64) * BLOCK
    length = tl.minimum(numel - first, BLOCK).to(tl.int32)
    start = 0
    if WRITES_CODE:
        start = tl.load(out + block - 1, block > 0, other=0)
        if tl.load(out + block) == start:
            return
    new = tl.load(values + first + at, at < length, other=0)
    old = tl.load(base + first + at, at < length, other=0)
    step, exponent = (new - old).to(tl.int32), _exponents(old.to(tl.int32), BITS, MANTISSA)
    is_changed = step != 0
    changes = tl.sum(is_changed.to(tl.int32))
    if changes == 0:
        return

    move = ((step << 1) ^ (step >> 31)) - 1
    half = tl.where(is_changed, (move >> 1) & 0x7FFFFFFF, 0)
    far = tl.sum((half > 0).to(tl.int32))
    total = tl.sum(tl.where(half > 0, _log2(half) + exponent, 0))
    level = tl.minimum((total + 3 * far // 2) // tl.maximum(far, 1), 255)
    width = tl.minimum(tl.maximum(level - exponent, 1), BITS - 1)
    zeros = tl.minimum(half >> (width - 1), ESCAPE)
    width = tl.where(is_changed, tl.where(zeros == ESCAPE, BITS, width), 0)

    # A scan cannot leave out its own element, so each element looks at the one before it.
    has_earlier = (at > 0) & (at < length)
    follows_change = tl.load(values + first + at - 1, has_earlier, other=0) != tl.load(
        base + first + at - 1, has_earlier, other=0
    )
    gap = at - tl.associative_scan(tl.where(follows_change, at, 0), 0, _larger)
    gap_width = _log2((length - changes) // changes)
    unary = tl.where(is_changed, (gap >> gap_width) + zeros + 2, 0)

    moves_at = 1 + (changes * gap_width + tl.sum(unary) + 31) // 32
    words, whole_words = moves_at + (tl.sum(width) + 31) // 32, (length * BITS + 31) // 32
    code = out + tl.num_programs(0) + start
    if not WRITES_CODE:
        tl.store(out + block, tl.minimum(words, whole_words))
    elif words >= whole_words:
        tl.store(code.to(base.dtype) + at, new, at < length)
    else:
        tl.store(code, (changes - 1) | (level << 12) | (moves_at << 20))
        if gap_width > 0:
            index = tl.cumsum(is_changed.to(tl.int32), 0) - 1
            _put(code, 32 + index * gap_width, _low_bits(gap, gap_width), is_changed)
        unary_end = 32 + changes * gap_width + tl.cumsum(unary, 0)
        _put(code, unary_end - zeros - 2, 1 | (2 << zeros), is_changed)
        _put(code, 32 * moves_at + tl.cumsum(width, 0) - width, _low_bits(move, width), is_changed)


@triton.jit(do_not_specialize=["message_pitch", "base_pitch", "message_words", "numel"])
def apply_blocks(
    messages, bases, message_pitch, base_pitch, message_words, numel, MANTISSA: tl.constexpr
):
    """Applies a message's blocks.

    Each lane takes a bit of the unary part, and the one that ends a change applies it.
    """
    BITS: tl.constexpr = bases.dtype.element_ty.primitive_bitwidth
    blocks = tl.cdiv(numel, BLOCK)
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    message, first = messages + row * message_pitch, block.to(tl.int64) * BLOCK
    base, length = bases + row * base_pitch + first, tl.minimum(numel - first, BLOCK).to(tl.int32)
    start, end = tl.load(message + block - 1, block > 0, other=0), tl.load(message + block)
    code, words, whole_words = message + blocks + start, end - start, (length * BITS + 31) // 32
    if (start < 0) | (end <= start) | (end > message_words - blocks) | (words > whole_words):
        return
    lanes = tl.arange(0, UNARY_TILE)
    if words == whole_words:
        for tile_at in range(0, length, UNARY_TILE):
            exists = tile_at + lanes < length
            elements = tl.load(code.to(bases.dtype) + tile_at + lanes, exists)
            tl.store(base + tile_at + lanes, elements, exists)
        return

    header = tl.load(code)
    changes, level = (header & 4095) + 1, (header >> 12) & 255
    moves_at = tl.minimum((header >> 20) & 4095, words)
    gap_width = _log2((length - changes) // changes)
    ones_before, elements_before, moves_before = 0, 0, 32 * moves_at
    for tile_at in range(32 + changes * gap_width, 32 * moves_at, UNARY_TILE):
        position = tile_at + lanes
        exists = position < 32 * moves_at
        # The lane's own bit, and below it as many as can lie between a change's two ones.
        window = _get(code, words, position - ESCAPE - 1, ESCAPE + 2, exists)
        bit = window >> (ESCAPE + 1)
        ones = ones_before + tl.cumsum(bit, 0)
        is_in_gap = exists & (bit == 0) & (ones % 2 == 0)
        is_change = (bit == 1) & (ones % 2 == 0)

        low_gap = _get(code, words, 32 + ((ones >> 1) - 1) * gap_width, gap_width, is_change)
        advance = tl.where(is_in_gap, 1 << gap_width, tl.where(is_change, low_gap + 1, 0))
        at = elements_before + tl.cumsum(advance, 0) - 1
        is_change &= at < length
        old = tl.load(base + at, is_change, other=0).to(tl.int32)

        zeros = ESCAPE - _log2(window & ~(bit << (ESCAPE + 1)))
        usual = tl.minimum(tl.maximum(level - _exponents(old, BITS, MANTISSA), 1), BITS - 1)
        width = tl.where(is_change, tl.where(zeros == ESCAPE, BITS, usual), 0)
        low = _get(code, words, moves_before + tl.cumsum(width, 0) - width, width, is_change)
        zigzag = tl.where(zeros == ESCAPE, 0, zeros << usual) + low + 1
        step = ((zigzag >> 1) & 0x7FFFFFFF) ^ -(zigzag & 1)
        tl.store(base + at, (old + step).to(bases.dtype.element_ty), is_change)

        ones_before += tl.sum(bit)
        elements_before += tl.sum(advance)
        moves_before += tl.sum(width)


@triton.jit
def add_checksum(words, total, count):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    found = tl.load(words + at, at < count, other=0).to(tl.uint32, bitcast=True)
    terms = scrambled(found + at.to(tl.uint32) * CHECKSUM_STRIDE).to(tl.int64)
    tl.atomic_add(total, tl.sum(tl.where(at < count, terms, 0)).to(tl.int32), sem="relaxed")
