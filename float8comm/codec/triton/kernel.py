"""The one Triton kernel. It reads a tile from values, messages or both, and writes either.

A tile is ``GROUPS`` scale groups of up to ``WIDTH`` elements. A ``WIDE`` group spans several tiles,
so encoding it takes an earlier launch that writes only its maximum.
"""

import triton
import triton.language as tl

from float8comm.codec.microscaling import LARGEST_AMAX
from float8comm.codec.triton.conversions import (
    bits_of,
    float_of,
    hadamard,
    load_values,
    nearest_codes,
    product,
    random_neighbour,
    rotation_signs,
    scrambled,
    store_values,
    values_of,
)
from float8comm.codec.triton.microscaling import micro_codes, micro_scale_bytes, micro_values
from float8comm.codec.triton.realign import load_shifted, misalignment

COLUMNS = tl.constexpr(13)  # of the table, which `_launch` in plan.py makes
_LARGEST_AMAX = tl.constexpr(LARGEST_AMAX)
_INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def _entry_of(table, entries, tile):
    """Returns the last entry whose first tile is not after this one."""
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


@triton.jit
def _aligned(pointer, TYPE: tl.constexpr, offset, BYTES: tl.constexpr):
    """Tells the compiler an alignment.

    Triton itself knows only whether an address is a multiple of 16.
    """
    return tl.multiple_of(_as_pointer(pointer, TYPE) + offset, BYTES)


@triton.jit(do_not_specialize=["seed", "entries", "tiles", "terms", "own_at", "maxima_pitch"])
def transcode(
    # What changes from call to call.
    values, codes, scales, out, out_scales, factor, seed, limits, amaxes, saturated, maxima,
    # What a plan fixes.
    table, entries, tiles, rows, values_pitch, codes_pitch, terms, term_pitch, own_at, out_pitch,
    maxima_pitch,
    VALUES: tl.constexpr,  # the type of the values, whether they are read or written
    READS_VALUES: tl.constexpr,
    READS_CODES: tl.constexpr,
    WRITES: tl.constexpr,  # "values", "codes", "maxima", or the type of a sum
    LARGEST_VALUE: tl.constexpr,
    EXACT_TYPE: tl.constexpr,  # the type of an uncompressed segment, or ""
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    TOP: tl.constexpr,
    PER_BYTE: tl.constexpr,
    MICRO: tl.constexpr,  # "MXFP8", "NVFP4" or ""
    ROTATION: tl.constexpr,  # log2 of the rotated group, or -1
    STOCHASTIC: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    RAGGED: tl.constexpr,  # whether there are several rows, each with a short last group
    UNIT: tl.constexpr,  # divides every size, so that neighbouring elements share a mask
    HEIGHT: tl.constexpr,  # if not 0, a tile is one block of this many rows
    PARTITIONED: tl.constexpr,
    VALUES_ALIGNMENT: tl.constexpr,  # in bytes, of every segment's first element
    SUM_ALIGNMENT: tl.constexpr,
    REALIGNS: tl.constexpr,  # the values, in registers
    HARDWARE: tl.constexpr,
    AMD: tl.constexpr,
    NATIVE: tl.constexpr,  # the FP8 type, if the hardware converts it
):  # fmt: skip
    PTX: tl.constexpr = HARDWARE and not AMD
    # The grid has one axis, since CUDA's others end at 65,535 and an all-to-all has more rows.
    part, tile_in_part = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    values_row = part
    if rows is not None:
        values_row = tl.load(rows + part)
        if values_row < 0:
            return
    entry = _entry_of(table, entries, tile_in_part)
    tile = tile_in_part - tl.load(entry)
    numel, key = tl.load(entry + 1), tl.load(entry + 2)
    row, group = tl.load(entry + 3) * UNIT, tl.load(entry + 4) * UNIT
    extent, codes_at = tl.load(entry + 5) * UNIT, tl.load(entry + 6) * UNIT
    scales_at, start = tl.load(entry + 7), tl.load(entry + 11)

    # Where the tile starts takes 64 bits. Its groups lie within 32 bits of that, which is cheaper.
    if WIDE:
        tiles_per_group = tl.cdiv(group, WIDTH).to(tl.int32)
        first_group = (tile.to(tl.int32) // tiles_per_group).to(tl.int64)
        first_column = (tile - first_group * tiles_per_group) * WIDTH
    else:
        first_group, first_column = tile * (1 if HEIGHT else GROUPS), tile * 0
    indices = tl.arange(0, GROUPS)
    index = indices[:, None]
    group_bytes = group if PER_BYTE == 1 else _halved(group, UNIT)
    own_scales = indices
    if HEIGHT:
        per_row = tl.cdiv(row, group).to(tl.int32)
        band, in_row = tile.to(tl.int32) // per_row, tile.to(tl.int32) % per_row
        tile_at = band * HEIGHT * row + in_row * group
        at = index * row.to(tl.int32)
        tile_code_at, code_at, own_scales = tile_at, at, indices * 0
        count = tl.where(index < HEIGHT, _narrowed(tl.minimum(group, row - in_row * group)), 0)
    elif RAGGED:
        per_row = tl.cdiv(row, group).to(tl.int32)
        row_bytes = tl.load(entry + 8) * ((UNIT + PER_BYTE - 1) // PER_BYTE)
        first_row, first_in_row = first_group // per_row, first_group % per_row
        tile_at = first_row * row + first_in_row * group
        tile_code_at = first_row * row_bytes + first_in_row * group_bytes
        in_row = first_in_row.to(tl.int32) + index
        later_rows, in_row = in_row // per_row, in_row % per_row
        later_groups = in_row - first_in_row.to(tl.int32)
        at = later_rows * row.to(tl.int32) + later_groups * group.to(tl.int32)
        code_at = later_rows * row_bytes.to(tl.int32) + later_groups * group_bytes.to(tl.int32)
        last = _narrowed(row - (per_row - 1) * group - first_column)
        count = tl.where(in_row == per_row - 1, last, _narrowed(group - first_column))
    else:
        tile_at, tile_code_at = first_group * group, first_group * group_bytes
        at, code_at = index * group.to(tl.int32), index * group_bytes.to(tl.int32)
        count = _narrowed(group - first_column)
    tile_at += first_column
    tile_code_at += codes_at + first_column // PER_BYTE
    left = _narrowed(numel - tile_at)
    exists = at < left
    count = tl.maximum(tl.minimum(tl.minimum(count, WIDTH), left - at), 0) // UNIT * UNIT
    columns = tl.arange(0, WIDTH)[None, :]
    mask = columns < count
    code_count = count if ROTATION < 0 else exists.to(tl.int32) * 2**ROTATION
    code_columns = tl.arange(0, WIDTH // PER_BYTE)[None, :]
    code_mask = code_columns < (code_count if PER_BYTE == 1 else _halved(code_count, UNIT))
    scales_at += 4 * first_group if MICRO == "" else micro_scale_bytes(first_group, MICRO)

    if values is not None:
        if PARTITIONED:
            before = values_row * (numel // UNIT) * UNIT + tile_at
            first = tl.load(entry + 12) + before
            present = (
                tl.minimum(tl.maximum(_narrowed(extent - before) - at, 0), count) // UNIT * UNIT
            )
        else:
            first, present = values_row * values_pitch + start + tile_at, count
        tile_values = _aligned(values, VALUES, first, VALUES_ALIGNMENT)
    if REALIGNS and WRITES == "values":
        scale_at = _as_pointer(scales + part * codes_pitch + scales_at, "float32") + own_scales
        scale = 1.0 if EXACT_TYPE != "" else tl.load(scale_at, exists.reshape(GROUPS))[:, None]
        segment = codes + part * codes_pitch + codes_at
        first_code = tile_at if EXACT_TYPE != "" else tile_code_at - codes_at
        _decode_realigned(
            segment, first_code, code_at, scale, tile_values, at, present,
            VALUES, EXACT_TYPE, MANTISSA, BIAS, WIDTH, HARDWARE, NATIVE,
        )  # fmt: skip
        return
    if READS_VALUES and REALIGNS:
        x = load_shifted(tile_values, misalignment(tile_values), at, present, 0, WIDTH, VALUES)
    elif READS_VALUES:
        x = load_values(tile_values + at + columns, columns < present, VALUES)
    if WRITES == "values" and EXACT_TYPE != "":
        exact = _as_pointer(codes + part * codes_pitch + codes_at, EXACT_TYPE)
        x = load_values(exact + tile_at + at + columns, mask, EXACT_TYPE)
    elif READS_CODES:
        if READS_VALUES:
            own = product(x, factor, PTX)
        x = float_of(tl.full((GROUPS, WIDTH), -(2**31), tl.int32))  # -0 leaves any first term as is
        # The loop passes over the message that `own` replaces, so that no load is conditional.
        for step in range(terms - 1 if READS_VALUES else terms):
            term = step
            if READS_VALUES:
                if step == own_at:
                    x += own
                term = step + (step >= own_at).to(tl.int32)
            message = part * codes_pitch + term * term_pitch.to(tl.int64)
            if EXACT_TYPE != "":
                exact = _as_pointer(codes + message + codes_at, EXACT_TYPE)
                x += product(
                    load_values(exact + tile_at + at + columns, mask, EXACT_TYPE), factor, PTX
                )
            elif MICRO != "":
                loaded = tl.load(
                    codes + message + tile_code_at + code_at + code_columns, code_mask, other=0
                )
                x += micro_values(
                    loaded, scales + message + scales_at, exists, factor,
                    MICRO, LARGEST_VALUE, NATIVE, PTX,
                )  # fmt: skip
            else:
                loaded = tl.load(
                    codes + message + tile_code_at + code_at + code_columns, code_mask, other=0
                )
                # One load for each group, not one for each of its elements.
                scale_at = _as_pointer(scales + message + scales_at, "float32") + own_scales
                scale = tl.load(scale_at, exists.reshape(GROUPS))[:, None]
                if PER_BYTE == 2:
                    pairs = tl.join(loaded << 4, loaded).to(tl.int8, bitcast=True) >> 4
                    decoded = pairs.reshape(GROUPS, WIDTH).to(tl.float32)
                else:
                    decoded = values_of(loaded, MANTISSA, BIAS, NATIVE)
                if ROTATION < 0:
                    x += product(decoded, scale * factor, PTX)
                else:
                    decoded = hadamard(decoded, ROTATION) * rotation_signs(WIDTH) * scale
                    x += product(_saturated(decoded, LARGEST_VALUE), factor, PTX)
        if READS_VALUES:  # noqa: SIM102
            if own_at == terms - 1:
                x += own

    if WRITES == "values":
        store_values(tile_values + at + columns, x, columns < present, VALUES, HARDWARE)
    elif WRITES != "codes" and WRITES != "maxima":
        sums_at = _aligned(out, WRITES, part * out_pitch + start + tile_at, SUM_ALIGNMENT)
        store_values(sums_at + at + columns, x, mask, WRITES, HARDWARE)
    elif EXACT_TYPE != "":
        exact = _as_pointer(out + part * out_pitch + codes_at, EXACT_TYPE)
        store_values(exact + tile_at + at + columns, x, mask, EXACT_TYPE, HARDWARE)
    elif MICRO != "":
        to, x = out + part * out_pitch + tile_code_at + code_at, tl.where(mask, x, 0.0)
        packed = micro_codes(x, out_scales + part * out_pitch + scales_at, exists, MICRO, NATIVE)
        tl.store(to + code_columns, packed, code_mask)
    else:
        if READS_CODES:
            x = tl.where(mask, x, 0.0)
        if ROTATION >= 0:
            x = hadamard(product(x, rotation_signs(WIDTH) * (1.0 / (1 << ROTATION)), PTX), ROTATION)
        magnitudes = bits_of(x) & 0x7FFFFFFF  # as integers, NaN is above Inf is above all else
        if WIDE:
            maximum = maxima + part * maxima_pitch + tl.load(entry + 9) + first_group + index
        if WRITES == "maxima":
            tl.atomic_max(maximum, tl.max(magnitudes, 1, keep_dims=True), sem="relaxed")
        else:
            amax = tl.load(maximum) if WIDE else tl.max(magnitudes, 1, keep_dims=True)
            if HEIGHT:
                amax = tl.max(amax, 0, keep_dims=True)
            elif limits is not None:
                amax = _limited(magnitudes, amax, limits + key, amaxes + key, saturated + key)
            scale = _scale_of(amax, TOP)
            inverse = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
            x = tl.where(amax < _INFINITY, x * inverse, 0.0)
            if limits is not None or STOCHASTIC:
                x = tl.minimum(tl.maximum(x, -TOP), TOP)
            if STOCHASTIC:
                stream = scrambled(scrambled((seed + key).to(tl.uint32)) + part.to(tl.uint32))
                counters = (
                    stream
                    + (tl.load(entry + 10) + tile_at).to(tl.uint32)
                    + (at + columns).to(tl.uint32)
                )
                x = random_neighbour(x, counters, MANTISSA, BIAS, TOP)
            packed = nearest_codes(x, MANTISSA, BIAS, NATIVE)
            if PER_BYTE == 2:
                low, high = packed.reshape(GROUPS, WIDTH // 2, 2).split()
                packed = (low & 15) | (high << 4)
            tl.store(
                out + part * out_pitch + tile_code_at + code_at + code_columns, packed, code_mask
            )
            to = _as_pointer(out_scales + part * out_pitch + scales_at, "float32")
            if HEIGHT:
                tl.store(to + tl.zeros((1, 1), tl.int32), scale)
            else:
                tl.store(to + index, scale, exists & (tl.zeros_like(index) == first_column))


@triton.jit
def _decode_realigned(
    codes, first_code, code_at, scale, values, at, count,
    VALUES: tl.constexpr, EXACT_TYPE: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr,
    WIDTH: tl.constexpr, HARDWARE: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    """Stores each group's aligned vectors whole, and the one vector's worth at its ends singly."""
    SIZE: tl.constexpr = 4 if VALUES == "float32" else 2
    VECTOR: tl.constexpr = 16 // SIZE
    head = (-misalignment(values) & 15) // SIZE
    columns, ends = tl.arange(0, WIDTH)[None, :], tl.arange(0, VECTOR)[None, :]
    ends, has_ends = tl.where(ends < head, ends, count - VECTOR + ends), count > 0
    if EXACT_TYPE != "":
        exact = _as_pointer(codes, EXACT_TYPE) + first_code
        body = load_shifted(exact, head * 0, at, count, head * SIZE, WIDTH, EXACT_TYPE)
        edges = load_values(exact + at + ends, has_ends, EXACT_TYPE)
    else:
        body = load_shifted(codes + first_code, head * 0, code_at, count, head, WIDTH, "")
        edges = tl.load(codes + first_code + code_at + ends, has_ends, other=0)
        body = values_of(body, MANTISSA, BIAS, NATIVE) * scale
        edges = values_of(edges, MANTISSA, BIAS, NATIVE) * scale
    aligned = tl.multiple_of(values + head, 16)
    store_values(aligned + at + columns, body, columns < count - VECTOR, VALUES, HARDWARE)
    store_values(values + at + ends, edges, has_ends, VALUES, HARDWARE)


@triton.jit
def _saturated(x, LARGEST: tl.constexpr):
    """Clamps to the type's range. Unlike a minimum and a maximum, this keeps NaN."""
    x = tl.where(x > LARGEST, LARGEST, x)
    return tl.where(x < -LARGEST, -LARGEST, x)


@triton.jit
def _narrowed(count):
    return tl.minimum(tl.maximum(count, 0), 1 << 30).to(tl.int32)


@triton.jit
def _halved(count, UNIT: tl.constexpr):
    """Returns the bytes of ``count`` nibbles, in a form whose alignment the compiler can see."""
    if UNIT == 1:
        return (count + 1) // 2
    else:
        return count // UNIT * (UNIT // 2)


@triton.jit
def _limited(magnitudes, amax, limit_at, amax_at, saturated_at):
    limit, finite = bits_of(tl.load(limit_at)), amax < _INFINITY
    applies = finite & (limit > 0)
    largest = tl.max(tl.where(finite, amax, 0))
    tl.atomic_max(amax_at.to(tl.pointer_type(tl.int32)), largest, sem="relaxed")
    if largest > limit:
        beyond = tl.sum((applies & (magnitudes > limit)).to(tl.int32))
        tl.atomic_add(saturated_at, beyond.to(tl.int64), sem="relaxed")
    return tl.where(applies, limit, amax)
