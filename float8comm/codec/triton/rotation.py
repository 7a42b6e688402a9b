"""The Hadamard rotation of each group, as in ``codec/reference.py``."""

import triton
import triton.language as tl

from float8comm.codec.triton.conversions import (
    bits_of,
    clamped,
    float_of,
    from_codes,
    product,
    quotient,
)
from float8comm.codec.triton.memory import even_and_odd, interleaved


@triton.jit
def rotated(x, tile, V: tl.constexpr):
    return _hadamard(
        product(x, _signed(quotient(1.0, tile.spacing.group), tile.column), V),
        tile.spacing.group,
        V,
    )


@triton.jit
def unrotated(words, scale, tile, V: tl.constexpr):
    if V.top == 127 and V.rotation <= 8:  # so that the sums fit in 16 bits
        x = _hadamard_of_int8(words, tile.spacing.group, V)
    else:
        x = _hadamard(from_codes(words, V), tile.spacing.group, V)
    x = product(x, _signed(scale, tile.column), V)
    return clamped(x, V.largest_value)


@triton.jit
def _signed(factor, column):
    """Returns ``factor`` with each element's sign.

    That is its run's sign times a constant, but for one pair of bits that lies across the two.
    """
    in_run = tl.arange(0, 16)[None, :]
    first_half = float_of(bits_of(factor) ^ (_sign_bit(column) << 31))
    second_half = float_of(bits_of(first_half) ^ (column >> 4 << 31))
    halves = tl.where(in_run < 8, first_half, second_half)
    return float_of(bits_of(halves) ^ (_sign_bit(in_run) << 31))


@triton.jit
def _sign_bit(index):
    pairs = index & (index >> 1)
    for level in tl.static_range(4):
        pairs = pairs ^ (pairs >> (8 >> level))
    return pairs & 1


@triton.jit
def _hadamard(x, group, V: tl.constexpr):
    for level in tl.static_range(tl.constexpr(V.rotation)):
        if (1 << level) < group:  # the group of a short tensor is narrower than its format's
            x = _butterflies(x, 1 << level)
    return x


@triton.jit
def _hadamard_of_int8(words, group, V: tl.constexpr):
    """Works on two codes in each int32. Their sums are exact, so the levels can go in any order."""
    counts = words ^ -0x7F7F7F80
    pairs = interleaved(counts & 0x00FF00FF, (counts >> 8) & 0x00FF00FF) - 0x00800080
    for level in tl.static_range(tl.constexpr(V.rotation)):
        if level != 1 and (1 << level) < group:
            pairs = _butterflies(pairs, max(1 << level >> 1, 1))
    low, high = (pairs << 16 >> 16).to(tl.float32), ((pairs + 0x8000) >> 16).to(tl.float32)
    if group > 2:
        low, high = low + high, low - high
    low_even, low_odd = even_and_odd(low)
    high_even, high_odd = even_and_odd(high)
    return interleaved(interleaved(low_even, high_even), interleaved(low_odd, high_odd))


@triton.jit
def _butterflies(x, DISTANCE: tl.constexpr):
    """Replaces each pair of elements so far apart by its sum and its difference, and moves none."""
    pairs = x.reshape(x.numel // (2 * DISTANCE), 2, DISTANCE)
    # A pair's xor, xored with one member, is the other: a shuffle with no change of layout.
    other = bits_of(pairs) ^ tl.xor_sum(bits_of(pairs), 1, keep_dims=True)
    sign = 1 - 2 * tl.arange(0, 2)[None, :, None]
    if x.dtype == tl.int32:
        return (pairs * sign + other).reshape(x.shape)
    else:
        return tl.fma(pairs, sign.to(tl.float32), float_of(other)).reshape(x.shape)
