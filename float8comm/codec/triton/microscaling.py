"""MXFP8 and NVFP4 in Triton, as in ``codec/microscaling.py``. Each row of a tile is one group."""

import triton
import triton.language as tl

from float8comm.codec.microscaling import LARGEST_AMAX, LARGEST_ZERO, SMALLEST_OUTER
from float8comm.codec.segment import SCALES_IN_TILE
from float8comm.codec.triton.conversions import bits_of, float_of, nearest_codes, product, values_of

_LARGEST_AMAX = tl.constexpr(LARGEST_AMAX)
_LARGEST_ZERO = tl.constexpr(LARGEST_ZERO)
_SMALLEST_OUTER = tl.constexpr(SMALLEST_OUTER)
_SCALES_IN_TILE = tl.constexpr(SCALES_IN_TILE)
_INFINITY = tl.constexpr(0x7F800000)
_NAN = tl.constexpr(0x7FC00000)


@triton.jit
def micro_scale_bytes(groups, MICRO: tl.constexpr):
    """Returns the bytes that the scales of so many groups take, in whole tiles."""
    if MICRO == "MXFP8":
        return groups
    else:
        return groups // _SCALES_IN_TILE * (4 + _SCALES_IN_TILE)


@triton.jit
def micro_values(
    codes, scales, exists, factor,
    MICRO: tl.constexpr, LARGEST: tl.constexpr, NATIVE: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Returns ``factor`` times the values of these codes, given where the tile's scales are."""
    GROUPS: tl.constexpr = codes.shape[0]
    index, exists = tl.arange(0, GROUPS), exists.reshape(GROUPS)
    if MICRO == "MXFP8":
        exponent = tl.load(scales + index, exists, other=0).to(tl.int32)[:, None]
        scale = float_of(tl.where(exponent == 255, _NAN, tl.maximum(exponent << 23, 1 << 22)))
        wide = values_of(codes, 3, 7, NATIVE)
        is_rounded_up = (exponent == (135 if LARGEST < 65536 else 247)) & (tl.abs(wide) == 256)
        values = tl.where(is_rounded_up, wide * (LARGEST / 256), wide * scale)
        return product(values, factor, PTX)
    else:
        inner = values_of(tl.load(scales + 4 + index, exists, other=0), 3, 7, None)[:, None]
        scale = inner * tl.load(scales.to(tl.pointer_type(tl.float32))) * factor
        pairs = codes.to(tl.int32)
        nibbles = tl.join(pairs, pairs >> 4).reshape(GROUPS, 16)
        magnitude = nibbles & 7
        bits = tl.where(magnitude < 2, -magnitude & 0x3F000000, (magnitude << 22) + 0x3F000000)
        return product(float_of(bits | ((nibbles >> 3) << 31)), scale, PTX)


@triton.jit
def micro_codes(x, scales, exists, MICRO: tl.constexpr, NATIVE: tl.constexpr):
    """Stores the scales of a tile whose missing elements are zero, and returns its codes."""
    GROUPS: tl.constexpr = x.shape[0]
    index = tl.arange(0, GROUPS)[:, None]
    amax = tl.max(bits_of(x) & 0x7FFFFFFF, 1, keep_dims=True)
    if MICRO == "MXFP8":
        exponent = tl.maximum(((tl.minimum(amax, _INFINITY) + 0x1FFFFF) >> 23) - 8, 0)
        tl.store(scales + index, tl.where(amax < _INFINITY, exponent, 255).to(tl.uint8), exists)
        inverse = float_of(tl.where(exponent > 0, 254 - exponent, 127) << 23)
        return nearest_codes(tl.where(amax < _INFINITY, x * inverse, 0.0), 3, 7, NATIVE)
    else:
        largest, one = tl.max(amax), tl.full((), 1.0, tl.float32)
        is_finite = largest < _INFINITY
        outer = tl.div_rn(tl.minimum(float_of(largest), _LARGEST_AMAX), one * (6 * 448))
        outer = float_of(tl.where(is_finite, bits_of(tl.maximum(outer, _SMALLEST_OUTER)), _NAN))
        inner = float_of(amax) * tl.div_rn(one, outer) * (1 / 6)
        inner = tl.where(is_finite, tl.minimum(tl.maximum(inner, 2.0**-9), 448.0), 0.0)
        inner = nearest_codes(inner, 3, 7, None)
        tl.store(scales.to(tl.pointer_type(tl.float32)), outer)
        tl.store(scales + 4 + index, inner, exists)
        scale = values_of(inner, 3, 7, None) * outer
        x = tl.where(is_finite, x * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale), 0.0)
        size = tl.minimum(tl.abs(x), 6.0)
        codes = nearest_codes(
            tl.where(size > _LARGEST_ZERO, tl.maximum(size, 0.5), size), 1, 1, None
        )
        signs = ((bits_of(x) >> 28) & 8).to(tl.uint8)
        low, high = (codes | signs).reshape(GROUPS, 8, 2).split()
        return low | (high << 4)
