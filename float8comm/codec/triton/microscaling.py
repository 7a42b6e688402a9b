"""MXFP8 and NVFP4 in Triton, as in ``codec/microscaling.py``."""

import triton
import triton.language as tl

from float8comm.codec.triton.conversions import (
    bits_of,
    float_of,
    from_codes,
    from_fp8,
    packed_counts,
    product,
    quotient,
    to_codes,
    to_fp8,
    unpacked,
)
from float8comm.codec.triton.memory import pointer_to
from float8comm.codec.triton.tiles import group_maxima, has_group, run_maxima


@triton.jit
def _exponent_pointers(scales, tile):
    return pointer_to(scales + tile.first_group, tl.uint8) + tile.index


@triton.jit
def load_mxfp8_scales(scales, mask, tile):
    return tl.load(_exponent_pointers(scales, tile), mask, other=0).to(tl.int32)


@triton.jit
def mxfp8_decoded(words, exponent, factor, V: tl.constexpr):
    scale = float_of(tl.where(exponent == 255, 0x7FC00000, tl.maximum(exponent << 23, 1 << 22)))
    codes = from_codes(words, V)
    is_top = exponent == (135 if V.largest_value < 65536 else 247)
    scale = tl.where(tl.abs(codes) == 256, tl.where(is_top, V.largest_value / 256, scale), scale)
    x = product(codes, scale, V)
    return x if factor is None else product(x, factor, V)


@triton.jit
def mxfp8_encoded(x, scales, tile, V: tl.constexpr):
    """Stores the scales of a tile whose missing elements are zero, and returns its codes."""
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
def load_nvfp4_scales(scales, mask, is_wanted, tile, V: tl.constexpr):
    outer_at, inner_at = _nvfp4_pointers(scales, tile, V)
    outer = tl.load(outer_at, mask if V.has_rows else is_wanted, other=0)
    return outer, tl.load(inner_at, mask, other=0).to(tl.int32)


@triton.jit
def nvfp4_decoded(words, scales, factor, V: tl.constexpr):
    outer, inner = scales
    scale = from_fp8(inner, V) * outer
    # As the sign and the bits around the exponent's lowest, a code is 2**-126 of its value.
    codes = float_of((unpacked(words, 4) >> 6) & -0x7E400000)
    return product(product(codes, 2.0**126, V), scale if factor is None else scale * factor, V)


@triton.jit
def nvfp4_encoded(x, scales, tile, V: tl.constexpr):
    """Stores the scales of a tile whose missing elements are zero, and returns its codes."""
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
