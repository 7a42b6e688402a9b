"""The one Triton kernel. It reads a tile from values, messages or both, and writes either.

A tile is ``GROUPS`` scale groups of up to ``WIDTH`` elements. A ``WIDE`` group spans several tiles,
so encoding it takes an earlier launch that writes only its maximum.
"""

import triton
import triton.language as tl

from float8comm.codec.reference import LARGEST_AMAX
from float8comm.codec.triton.conversions import (
    bits_of,
    float_of,
    hadamard,
    load_values,
    nearest_codes,
    random_neighbour,
    rotation_signs,
    scrambled,
    store_values,
    values_of,
)

COLUMNS = tl.constexpr(11)  # of the table: see Entry in plan.py
_LARGEST_AMAX = tl.constexpr(LARGEST_AMAX)
_INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def _entry_of(table, entries, tile):
    """The last entry whose first tile is not after this one."""
    low, high = entries * 0, entries
    while high - low > 1:
        middle = (low + high) // 2
        is_after = tl.load(table + middle * COLUMNS) > tile
        low, high = tl.where(is_after, low, middle), tl.where(is_after, middle, high)
    return table + low * COLUMNS


@triton.jit
def _scale_of(amax, TOP: tl.constexpr):
    top = tl.full(amax.shape, TOP, tl.float32)
    quotient = tl.div_rn(tl.minimum(float_of(amax), _LARGEST_AMAX), top)
    scale = tl.where(amax == 0, 0x3F800000, tl.maximum(bits_of(quotient), 0x00800000))
    return float_of(tl.where(amax >= _INFINITY, 0x7FC00000, scale))


@triton.jit
def _as_pointer(pointer, TYPE: tl.constexpr):
    if TYPE == "float32":
        return pointer.to(tl.pointer_type(tl.float32))
    elif TYPE == "float16":
        return pointer.to(tl.pointer_type(tl.float16))
    else:
        return pointer.to(tl.pointer_type(tl.int16))


@triton.jit(do_not_specialize=["entries", "skip", "terms", "own_at", "seed", "maxima_pitch"])
def transcode(
    table, entries,
    values, values_pitch, skip,
    codes, scales, codes_pitch, terms, term_pitch, own_at, factor,
    out, out_scales, out_pitch,
    seed, limits, amaxes, saturated, maxima, maxima_pitch,
    VALUES: tl.constexpr,  # the type of the values, whether they are read or written
    READS_VALUES: tl.constexpr,
    READS_CODES: tl.constexpr,
    WRITES: tl.constexpr,  # a type of values, "codes" or "maxima"
    LARGEST_VALUE: tl.constexpr,
    PLAIN: tl.constexpr,  # the type of an uncompressed segment, or ""
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    TOP: tl.constexpr,
    PER_BYTE: tl.constexpr,
    ROTATION: tl.constexpr,  # log2 of the rotated group, or -1
    STOCHASTIC: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    RAGGED: tl.constexpr,  # whether there are several rows, each with a short last group
    UNIT: tl.constexpr,  # divides every size and offset, which lets loads be wide
    HARDWARE: tl.constexpr,
    NATIVE: tl.constexpr,  # the FP8 type, if the hardware converts it
):  # fmt: skip
    part = tl.program_id(1).to(tl.int64)
    entry = _entry_of(table, entries, tl.program_id(0))
    tile = tl.program_id(0) - tl.load(entry)
    numel, key = tl.load(entry + 1), tl.load(entry + 2)
    row, group = tl.load(entry + 3) * UNIT, tl.load(entry + 4) * UNIT
    start, codes_at = tl.load(entry + 5) * UNIT, tl.load(entry + 6) * UNIT
    scales_at = tl.load(entry + 7)

    # Which groups, and which of their columns.
    if WIDE:
        tiles_per_group = tl.cdiv(group, WIDTH).to(tl.int32)
        first_group = tile.to(tl.int32) // tiles_per_group
        first_column = (tile - first_group * tiles_per_group) * WIDTH
    else:
        first_group, first_column = tile * GROUPS, 0
    indices = (first_group + tl.arange(0, GROUPS)).to(tl.int64)
    index = indices[:, None]
    group_bytes = group if PER_BYTE == 1 else _halved(group, UNIT)
    if RAGGED:
        per_row = tl.cdiv(row, group)
        which_row, in_row = index // per_row, index % per_row
        row_bytes = tl.load(entry + 8) * ((UNIT + PER_BYTE - 1) // PER_BYTE)
        at = which_row * row + in_row * group
        code_at = which_row * row_bytes + in_row * group_bytes
    else:
        in_row, at, code_at = index, index * group, index * group_bytes
    exists = at < numel
    count = tl.where(exists, tl.minimum(group, row - in_row * group) - first_column, 0)
    count = tl.minimum(count, WIDTH).to(tl.int32) // UNIT * UNIT
    columns = tl.arange(0, WIDTH)[None, :]
    mask = columns < count
    at += first_column
    code_count = count if ROTATION < 0 else exists.to(tl.int32) * 2**ROTATION
    code_columns = tl.arange(0, WIDTH // PER_BYTE)[None, :]
    code_mask = code_columns < (code_count if PER_BYTE == 1 else _halved(code_count, UNIT))
    code_at += codes_at + first_column // PER_BYTE

    if READS_VALUES:
        source = part + (part >= skip).to(tl.int64)
        x = load_values(values + source * values_pitch + start + at + columns, mask, VALUES)
    if READS_CODES:
        if READS_VALUES:
            own = x * factor
        x = float_of(tl.full((GROUPS, WIDTH), -(2**31), tl.int32))  # -0 leaves any first term as is
        for term in range(terms):
            if READS_VALUES:  # noqa: SIM102
                if term == own_at:
                    x += own
            message = part * codes_pitch + term * term_pitch.to(tl.int64)
            if PLAIN != "":
                plain = _as_pointer(codes + message + codes_at, PLAIN)
                x += load_values(plain + at + columns, mask, PLAIN) * factor
            else:
                loaded = tl.load(codes + message + code_at + code_columns, code_mask, other=0)
                # One load for each group, not one for each of its elements.
                scale_at = _as_pointer(scales + message + scales_at, "float32") + indices
                scale = tl.load(scale_at, exists.reshape(GROUPS))[:, None]
                if PER_BYTE == 2:
                    pairs = tl.join(loaded << 4, loaded).to(tl.int8, bitcast=True) >> 4
                    decoded = pairs.reshape(GROUPS, WIDTH).to(tl.float32)
                else:
                    decoded = values_of(loaded, MANTISSA, BIAS, NATIVE)
                if ROTATION < 0:
                    x += decoded * (scale * factor)
                else:
                    decoded = hadamard(decoded, ROTATION) * rotation_signs(WIDTH) * scale
                    decoded = tl.where(decoded > LARGEST_VALUE, LARGEST_VALUE, decoded)
                    x += tl.where(decoded < -LARGEST_VALUE, -LARGEST_VALUE, decoded) * factor
        if READS_VALUES:  # noqa: SIM102
            if terms == own_at:
                x += own

    if WRITES != "codes" and WRITES != "maxima":
        store_values(out + part * out_pitch + start + at + columns, x, mask, WRITES, HARDWARE)
    elif PLAIN != "":
        plain = _as_pointer(out + part * out_pitch + codes_at, PLAIN)
        store_values(plain + at + columns, x, mask, PLAIN, HARDWARE)
    else:
        if READS_CODES:
            x = tl.where(mask, x, 0.0)
        if ROTATION >= 0:
            x = hadamard(x * (rotation_signs(WIDTH) * (1.0 / (1 << ROTATION))), ROTATION)
        magnitudes = bits_of(x) & 0x7FFFFFFF  # as integers, NaN is above Inf is above all else
        if WIDE:
            maximum = maxima + part * maxima_pitch + tl.load(entry + 9) + index
        if WRITES == "maxima":
            tl.atomic_max(maximum, tl.max(magnitudes, 1, keep_dims=True), sem="relaxed")
        else:
            amax = tl.load(maximum) if WIDE else tl.max(magnitudes, 1, keep_dims=True)
            if limits is not None:
                amax = _limited(magnitudes, amax, limits + key, amaxes + key, saturated + key)
            scale = _scale_of(amax, TOP)
            inverse = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
            x = tl.where(amax < _INFINITY, x * inverse, 0.0)
            if limits is not None or STOCHASTIC:
                x = tl.minimum(tl.maximum(x, -TOP), TOP)
            if STOCHASTIC:
                stream = scrambled(scrambled((seed + key).to(tl.uint32)) + part.to(tl.uint32))
                counters = stream + (tl.load(entry + 10) + at).to(tl.uint32) + columns.to(tl.uint32)
                x = random_neighbour(x, counters, MANTISSA, BIAS, TOP)
            packed = nearest_codes(x, MANTISSA, BIAS, NATIVE)
            if PER_BYTE == 2:
                low, high = packed.reshape(GROUPS, WIDTH // 2, 2).split()
                packed = (low & 15) | (high << 4)
            tl.store(out + part * out_pitch + code_at + code_columns, packed, code_mask)
            to = _as_pointer(out_scales + part * out_pitch + scales_at, "float32")
            tl.store(to + index, scale, exists & (tl.zeros_like(index) == first_column))


@triton.jit
def _halved(count, UNIT: tl.constexpr):
    """The bytes of ``count`` nibbles, in a form whose alignment the compiler can see."""
    if UNIT == 1:
        return (count + 1) // 2
    else:
        return count // UNIT * (UNIT // 2)


@triton.jit
def _limited(magnitudes, amax, limit_at, amax_at, saturated_at):
    limit, finite = bits_of(tl.load(limit_at)), amax < _INFINITY
    applies = finite & (limit > 0)
    largest = tl.max(tl.where(finite, amax, 0))
    tl.atomic_max(amax_at, largest, sem="relaxed")
    if largest > limit:
        beyond = tl.sum((applies & (magnitudes > limit)).to(tl.int32))
        tl.atomic_add(saturated_at, beyond.to(tl.int64), sem="relaxed")
    return tl.where(applies, limit, amax)
