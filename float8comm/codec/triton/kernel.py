"""The one Triton kernel. It reads a tile from values, messages or both, and writes either.

What it is compiled for is all in ``V``, a ``Variant`` from ``plan.py``.
"""

import triton
import triton.language as tl

from float8comm.codec.triton import formats
from float8comm.codec.triton.conversions import float_of, narrowed, product, widened
from float8comm.codec.triton.tiles import (
    address_of,
    at_most,
    cut_short,
    field,
    is_aligned,
    load_tile,
    run_counts,
    store_tile,
    tile_of,
)


# Triton would compile anew for an integer that is 1, a multiple of 16 or over 32 bits, for another
# alignment, and on AMD for a tensor over 2 GiB. All of those come with the batch.
@triton.jit(do_not_specialize=range(23))
def transcode(
    values, codes, scales, out, out_scales, limits, amaxes, saturated, maxima, factor,
    seed: tl.int64, values_pitch: tl.int64, codes_pitch: tl.int64, out_pitch: tl.int64,
    term_pitch: tl.int64, terms: tl.int32, own_at: tl.int32,
    table, entries: tl.int32, tiles: tl.int32, rows, has_rows: tl.int32, maxima_pitch: tl.int64,
    V: tl.constexpr,
):  # fmt: skip
    # The grid has one axis, since CUDA's others end at 65,535 and an all-to-all has more rows.
    part = (tl.program_id(0) // tiles).to(tl.int64)
    row = part
    if has_rows != 0:
        row = tl.load(rows + part)
    if row < 0:
        return
    tile = tile_of(table, entries, tl.program_id(0) % tiles, V)
    scales_at = field(tile.entry, "scales_at")
    own, own_spacing = _own_values(values, row, values_pitch, tile, V)

    if V.reads == "values":
        x = _load_values(own, True, own_spacing, tile, V)
    else:
        codes = address_of(codes) + part * codes_pitch + tile.codes_at
        scales = address_of(scales) + part * codes_pitch + scales_at
        if V.reads == "message":
            term = formats.load_term(codes, scales, True, tile, None, V)
            x = formats.decoded(term, None, tile, V)
        else:
            exact = _load_values(own, own_at >= 0, own_spacing, tile, V)
            x = _sum(codes, scales, term_pitch, terms, exact, own_at, factor, tile, V)

    if V.writes == "values":
        _store_values(own, own_spacing, x, tl.constexpr(V.value_type), V)
    elif V.writes == "sums":
        first = part * out_pitch + field(tile.entry, "start") + tile.start
        _store_values(address_of(out + first), tile.spacing, x, tl.constexpr(V.sum_type), V)
    elif V.writes == "maxima":
        formats.record_maximum(x, maxima + part * maxima_pitch, tile)
    else:
        out_scales = address_of(out_scales) + part * out_pitch + scales_at
        own_maxima = maxima + part * maxima_pitch if V.wide else None
        words = formats.encoded(
            x, out_scales, own_maxima, limits, amaxes, saturated, seed, part, tile, V
        )
        to = address_of(out) + part * out_pitch + tile.codes_at
        store_tile(to, words, tile.spacing, V.code_bits, True, V)


@triton.constexpr_function
def _bits_of(type_name):
    return 32 if type_name == "float32" else 16


@triton.jit
def _own_values(values, row, pitch, tile, V: tl.constexpr):
    """Returns the address of the tile's values, and their spacing."""
    first, left = row * pitch + field(tile.entry, "start"), tile.spacing.left
    extent = field(tile.entry, "extent")
    if extent != 0:  # the row is a share of a piece of one flat tensor, which may run out
        before = row * field(tile.entry, "numel")
        first = field(tile.entry, "source") + before
        left = tl.minimum(left, at_most(extent - before - tile.start, V.span))
    return address_of(values + first + tile.start), cut_short(tile.spacing, left)


@triton.jit
def _load_values(address, is_wanted, spacing, tile, V: tl.constexpr):
    words = load_tile(address, is_wanted, tile, spacing, _bits_of(V.value_type), False, None, V)
    return widened(words, tl.constexpr(V.value_type))


@triton.jit
def _store_values(address, spacing, x, TYPE: tl.constexpr, V: tl.constexpr):
    store_tile(address, narrowed(x, TYPE, V), spacing, _bits_of(TYPE), False, V)


@triton.jit
def _sum(codes, scales, pitch, terms, own, own_at, factor, tile, V: tl.constexpr):
    arguments = codes, scales, pitch, terms, own, own_at, factor, tile
    if is_aligned(codes | tl.where(terms > 1, pitch, 0), tile.spacing, V.code_bits):
        x = _add_terms(*arguments, True, V)
    else:
        x = _add_terms(*arguments, False, V)
    if V.writes != "sums":
        x = tl.where(tl.arange(0, 16)[None, :] < run_counts(tile, V), x, 0.0)
    return x


@triton.jit
def _add_terms(
    codes, scales, pitch, terms, own, own_at, factor, tile, ALIGNED: tl.constexpr, V: tl.constexpr
):
    """Adds the terms in order. It loads several at once, to wait for memory once for them all."""
    AT_ONCE: tl.constexpr = V.terms_at_once if ALIGNED else 1
    x = float_of(tl.full(own.shape, -(2**31), tl.int32))  # -0 leaves any first term as it is
    for first in range(0, terms, AT_ONCE):
        loaded = ()
        for step in tl.static_range(AT_ONCE):
            is_wanted = (first + step < terms) & (first + step != own_at)
            term = formats.load_term(codes, scales, is_wanted, tile, ALIGNED, V)
            loaded += (term,)  # type: ignore[assignment]
            codes, scales = codes + pitch, scales + pitch
        for step in tl.static_range(AT_ONCE):
            if first + step == own_at:
                x += product(own, factor, V)
            elif first + step < terms:
                x += formats.decoded(loaded[step], factor, tile, V)
    return x
