"""The formats with an fp32 scale for each group, as in ``codec/reference.py``."""

import triton
import triton.language as tl

from float8comm.codec.triton.conversions import (
    bits_of,
    clamped,
    float_of,
    from_codes,
    product,
    quotient,
    random_neighbour,
    scrambled,
    to_codes,
)
from float8comm.codec.triton.memory import pointer_to
from float8comm.codec.triton.rotation import rotated, unrotated
from float8comm.codec.triton.tiles import field, group_maxima, group_places


@triton.jit
def _scale_pointers(scales, tile, V: tl.constexpr):
    first = pointer_to(scales + 4 * tile.first_group, tl.float32)
    return first + (tl.zeros_like(tile.index) if V.height else tile.index)


@triton.jit
def load_scales(scales, mask, tile, V: tl.constexpr):
    return tl.load(_scale_pointers(scales, tile, V), mask, other=0)


@triton.jit
def decoded(words, scale, factor, tile, V: tl.constexpr):
    if V.rotation < 0:
        return product(from_codes(words, V), scale if factor is None else scale * factor, V)
    else:
        x = unrotated(words, scale, tile, V)
        return x if factor is None else product(x, factor, V)


@triton.jit
def record_maximum(x, maxima, tile):
    """The first pass over a wide group."""
    maximum = maxima + field(tile.entry, "first_maximum") + tile.first_group
    tl.atomic_max(maximum, tl.max(bits_of(x) & 0x7FFFFFFF), sem="relaxed")


@triton.jit
def encoded(x, scales, maxima, limits, amaxes, saturated, seed, part, tile, V: tl.constexpr):
    """Stores the scales of a tile whose missing elements are zero, and returns its codes."""
    if V.rotation >= 0:
        x = rotated(x, tile, V)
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
        at, _ = group_places(tile.index, tile.spacing, False, V)
        place = at + tile.column + tl.arange(0, 16)[None, :]
        x = random_neighbour(x, first + place.to(tl.uint32), V)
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
