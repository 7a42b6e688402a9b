"""Each family of formats in Triton, as in ``codec/reference.py`` and ``codec/microscaling.py``.

A "scaled" format has an fp32 scale for each group, and may rotate the group first.
"""

import triton
import triton.language as tl

from float8comm.codec.triton.conversions import (
    bits_of,
    clamped,
    float_of,
    from_codes,
    from_fp8,
    narrowed,
    packed_counts,
    product,
    quotient,
    random_neighbour,
    scrambled,
    to_codes,
    to_fp8,
    unpacked,
    widened,
)
from float8comm.codec.triton.tiles import (
    even_and_odd,
    field,
    group_maxima,
    group_spans,
    has_group,
    interleaved,
    load_tile,
    pointer_to,
    run_maxima,
)


@triton.jit
def encoded(x, scales, maxima, limits, amaxes, saturated, seed, part, tile, V: tl.constexpr):
    """Stores the scales of a tile whose missing elements are zero, and returns its codes."""
    if V.family == "exact":
        if V.saturates:  # what would round up from bf16's largest number is cut to it
            bits = bits_of(x)
            x = float_of(tl.where(bits & 0x7FFF0000 == 0x7F7F0000, bits & -0x10000, bits))
        return narrowed(x, tl.constexpr(V.exact), V)
    elif V.family == "MXFP8":
        return _mxfp8_encoded(x, scales, tile, V)
    elif V.family == "NVFP4":
        return _nvfp4_encoded(x, scales, tile, V)
    else:
        return _scaled_encoded(x, scales, maxima, limits, amaxes, saturated, seed, part, tile, V)


@triton.jit
def load_term(codes, scales, is_wanted, tile, ALIGNED: tl.constexpr, V: tl.constexpr):
    """Returns the words of the tile's codes, and its runs' scales."""
    mask = has_group(tile, is_wanted, V)
    if V.family == "exact":
        scale = 0.0
    elif V.family == "MXFP8":
        scale = tl.load(_exponent_pointers(scales, tile), mask, other=0).to(tl.int32)
    elif V.family == "NVFP4":
        scale = _load_nvfp4_scales(scales, mask, is_wanted, tile, V)
    else:
        scale = tl.load(_scale_pointers(scales, tile, V), mask, other=0)
    return load_tile(codes, is_wanted, tile, tile.spacing, V.code_bits, True, ALIGNED, V), scale


@triton.jit
def decoded(term, factor, tile, V: tl.constexpr):
    """Returns the values of a term, times ``factor`` unless that is ``None``."""
    words, scale = term
    if V.family == "exact":
        x = widened(words, tl.constexpr(V.exact))
        return x if factor is None else product(x, factor, V)
    elif V.family == "MXFP8":
        return _mxfp8_decoded(words, scale, factor, V)
    elif V.family == "NVFP4":
        return _nvfp4_decoded(words, scale, factor, V)
    else:
        return _scaled_decoded(words, scale, factor, tile, V)


@triton.jit
def _scale_pointers(scales, tile, V: tl.constexpr):
    first = pointer_to(scales + 4 * tile.first_group, tl.float32)
    return first + (tl.zeros_like(tile.index) if V.height else tile.index)


@triton.jit
def _scaled_decoded(words, scale, factor, tile, V: tl.constexpr):
    if V.rotation < 0:
        return product(from_codes(words, V), scale if factor is None else scale * factor, V)
    else:
        x = _unrotated(words, scale, tile, V)
        return x if factor is None else product(x, factor, V)


@triton.jit
def record_maximum(x, maxima, tile):
    """The first pass over a wide group."""
    maximum = maxima + field(tile.entry, "first_maximum") + tile.first_group
    tl.atomic_max(maximum, tl.max(bits_of(x) & 0x7FFFFFFF), sem="relaxed")


@triton.jit
def _scaled_encoded(
    x, scales, maxima, limits, amaxes, saturated, seed, part, tile, V: tl.constexpr
):
    if V.rotation >= 0:
        x = _rotated(x, tile, V)
    if V.wide:
        amax = tl.load(maxima + field(tile.entry, "first_maximum") + tile.first_group)
        amax += tl.zeros_like(tile.index)
    else:
        amax = group_maxima(x, V)
    if limits is not None and not V.height:
        key = field(tile.entry, "key")
        amax = _limited(x, amax, limits + key, amaxes + key, saturated + key)
    is_finite = amax < 0x7F800000
    scale = bits_of(quotient(tl.minimum(float_of(amax), V.largest_amax), V.top))
    scale = tl.where(amax == 0, 0x3F800000, tl.maximum(scale, 0x00800000))
    scale = float_of(tl.where(is_finite, scale, 0x7FC00000))
    tl.store(_scale_pointers(scales, tile, V), scale, tile.has_scale)
    x = product(x, quotient(1.0, scale), V)
    if limits is not None or V.stochastic:
        x = clamped(x, V.top)
    if V.stochastic:
        stream = scrambled((seed + field(tile.entry, "key")).to(tl.uint32)) + part.to(tl.uint32)
        first = scrambled(stream) + (field(tile.entry, "offset") + tile.start).to(tl.uint32)
        at, _ = group_spans(tile.index, tile.spacing, False, V)
        position = at + tile.column + tl.arange(0, 16)[None, :]
        x = random_neighbour(x, first + position.to(tl.uint32), V)
    return tl.where(is_finite, to_codes(x, V), 0)


@triton.jit
def _limited(x, amax, limit_at, amax_at, saturated_at):
    limit, finite = bits_of(tl.load(limit_at)), amax < 0x7F800000
    applies = finite & (limit > 0)
    largest = tl.max(tl.where(finite, amax, 0))
    tl.atomic_max(amax_at.to(tl.pointer_type(tl.int32)), largest, sem="relaxed")
    if largest > limit:
        beyond = tl.sum((applies & (bits_of(x) & 0x7FFFFFFF > limit)).to(tl.int32))
        tl.atomic_add(saturated_at, beyond.to(tl.int64), sem="relaxed")
    return tl.where(applies, limit, amax)


@triton.jit
def _rotated(x, tile, V: tl.constexpr):
    group = tile.spacing.group
    return _hadamard(product(x, _signed(quotient(1.0, group), tile.column), V), group, V)


@triton.jit
def _unrotated(words, scale, tile, V: tl.constexpr):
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


@triton.jit
def _exponent_pointers(scales, tile):
    return pointer_to(scales + tile.first_group, tl.uint8) + tile.index


@triton.jit
def _mxfp8_decoded(words, exponent, factor, V: tl.constexpr):
    scale = float_of(tl.where(exponent == 255, 0x7FC00000, tl.maximum(exponent << 23, 1 << 22)))
    codes = from_codes(words, V)
    is_top = exponent == (135 if V.largest_value < 65536 else 247)
    scale = tl.where(tl.abs(codes) == 256, tl.where(is_top, V.largest_value / 256, scale), scale)
    x = product(codes, scale, V)
    return x if factor is None else product(x, factor, V)


@triton.jit
def _mxfp8_encoded(x, scales, tile, V: tl.constexpr):
    amax = group_maxima(x, V)
    is_finite = amax < 0x7F800000
    exponent = tl.maximum(((tl.minimum(amax, 0x7F800000) + 0x1FFFFF) >> 23) - 8, 0)
    stored = tl.where(is_finite, exponent, 255).to(tl.uint8)
    tl.store(_exponent_pointers(scales, tile), stored, tile.has_scale)
    inverse = float_of(tl.where(exponent > 0, 254 - exponent, 127) << 23)
    return tl.where(is_finite, to_codes(product(x, inverse, V), V), 0)


@triton.jit
def _nvfp4_pointers(scales, tile, V: tl.constexpr):
    """Returns where the outer scale is, and where the inner ones are."""
    if V.has_rows:  # the tile's groups are outer ones, and each run is an inner one
        PITCH: tl.constexpr = 4 + V.width // 16
        first = scales + tile.first_group * PITCH
        outer_at = pointer_to(first, tl.float32) + tile.index * (PITCH // 4)
        return outer_at, pointer_to(first + 4, tl.uint8) + (tile.index * PITCH + tile.column // 16)
    else:
        first = scales + tile.first_group // V.scales_in_tile * (4 + V.scales_in_tile)
        return pointer_to(first, tl.float32), pointer_to(first + 4, tl.uint8) + tile.index


@triton.jit
def _load_nvfp4_scales(scales, mask, is_wanted, tile, V: tl.constexpr):
    outer_at, inner_at = _nvfp4_pointers(scales, tile, V)
    outer = tl.load(outer_at, mask if V.has_rows else is_wanted, other=0)
    return outer, tl.load(inner_at, mask, other=0).to(tl.int32)


@triton.jit
def _nvfp4_decoded(words, scales, factor, V: tl.constexpr):
    outer, inner = scales
    scale = from_fp8(inner, V) * outer
    # As the sign and the bits around the exponent's lowest, a code is 2**-126 of its value.
    codes = float_of((unpacked(words, 4) >> 6) & -0x7E400000)
    return product(product(codes, 2.0**126, V), scale if factor is None else scale * factor, V)


@triton.jit
def _nvfp4_encoded(x, scales, tile, V: tl.constexpr):
    amax = run_maxima(x)
    largest = group_maxima(x, V) if V.has_rows else tl.max(amax)
    is_finite = largest < 0x7F800000
    outer = quotient(tl.minimum(float_of(largest), V.largest_amax), 6 * 448)
    outer = float_of(tl.where(is_finite, bits_of(tl.maximum(outer, V.smallest_outer)), 0x7FC00000))
    inner = float_of(amax) * quotient(1.0, outer) * (1 / 6)
    inner = to_fp8(tl.where(is_finite, tl.clamp(inner, 2.0**-9, 448.0), 0.0), V)
    outer_at, inner_at = _nvfp4_pointers(scales, tile, V)
    tl.store(outer_at, outer, tile.has_scale if V.has_rows else None)
    tl.store(inner_at, inner.to(tl.uint8), has_group(tile, True, V))
    inverse = quotient(1.0, from_fp8(inner, V) * outer)
    sizes = _e2m1_codes(product(float_of(bits_of(x) & 0x7FFFFFFF), inverse, V), V)
    nibbles = sizes | ((bits_of(x) >> 28) & 8)
    return tl.where(is_finite, packed_counts(nibbles, 4), 0)


@triton.jit
def _e2m1_codes(size, V: tl.constexpr):
    """Returns the bits of 2**23 plus each code, in which sum the FPU has rounded to even.

    The code is the least of three lines, since the steps widen from 0.5 to 1 and then to 2.
    """
    ZERO: tl.constexpr = 2.0**23
    code = tl.minimum(tl.fma(size, 2.0, ZERO), size + (ZERO + 2))
    code = tl.minimum(code, tl.minimum(tl.fma(size, 0.5, ZERO + 4), ZERO + 7))
    return bits_of(tl.maximum(code, tl.where(size > V.largest_zero, ZERO + 1, ZERO)))
