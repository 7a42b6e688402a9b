"""Loads and stores a tile's values or codes as 32-bit words, with a row for each run.

Sizes and addresses come with the batch, so no kernel is compiled for them. Each access checks them
as it runs, and all of a tile takes the same branch.
"""

import triton
import triton.language as tl

from float8comm.codec.triton.tiles import group_places, has_whole_runs


@triton.jit
def address_of(pointer):
    return pointer.to(tl.int64)


@triton.jit
def pointer_to(address, TYPE: tl.constexpr):
    return address.to(tl.pointer_type(TYPE))


@triton.jit
def interleaved(even, odd):
    return tl.join(even, odd).reshape(even.shape[0], 2 * even.shape[1])


@triton.jit
def even_and_odd(x):
    return x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2).split()


@triton.jit
def load_tile(
    address, is_wanted, tile, spacing,
    BITS: tl.constexpr, OF_CODES: tl.constexpr, ALIGNED: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    """Loads codes or values of so many ``BITS``, with zeros where a run has none.

    ``ALIGNED`` is what ``is_aligned`` gives, or ``None`` if the caller does not know.
    """
    at, length = group_places(tile.index, spacing, OF_CODES, V)
    length = tl.where(is_wanted, length, 0)
    at = at * (1 if OF_CODES else BITS // 8) + tile.column // 16 * (2 * BITS)
    if is_aligned(address, spacing, BITS) if ALIGNED is None else ALIGNED:
        words = _load_aligned(address, at, tile.column < length, BITS // 2)
    else:
        nbytes = (tl.maximum(length - tile.column, 0) * BITS + 7) >> 3
        words = _load_shifted(address, at, nbytes, BITS // 2)
    return words


@triton.jit
def store_tile(
    address, words, spacing, BITS: tl.constexpr, OF_CODES: tl.constexpr, V: tl.constexpr
):
    words = words.reshape(V.groups, V.width * BITS // 32)
    _store_groups(address, words, 0, spacing, BITS, OF_CODES, V)


@triton.jit
def _store_groups(
    address, words, FIRST: tl.constexpr, spacing,
    BITS: tl.constexpr, OF_CODES: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    # Triton deals the words out anew, so that neighbouring threads store next to each other. That
    # goes through shared memory, of which MI300 has 64 KiB, so a large block goes in halves.
    GROUPS: tl.constexpr = words.shape[0]
    index, SIZE = FIRST + tl.arange(0, GROUPS)[:, None], 1 if OF_CODES else BITS // 8
    if words.numel > 8192 and GROUPS > 1:
        upper, lower = words.reshape(2, GROUPS // 2, words.shape[1]).permute(1, 2, 0).split()
        _store_groups(address, upper, FIRST, spacing, BITS, OF_CODES, V)
        _store_groups(address, lower, FIRST + GROUPS // 2, spacing, BITS, OF_CODES, V)
    elif is_aligned(address, spacing, BITS):
        # Each branch finds its own offsets, or every tile would pay for those of both.
        at, length = group_places(index, spacing, OF_CODES, V)
        columns = tl.arange(0, words.shape[1])[None, :]
        first = _aligned_words(address, at * SIZE, min(BITS // 2, 4))
        tl.store(first + columns, words, columns < (length >> 4) * (BITS // 2))
    else:
        at, length = group_places(index, spacing, OF_CODES, V)
        _store_singly(address, at * SIZE, length, words, BITS)


@triton.jit
def is_aligned(address, spacing, BITS: tl.constexpr):
    return (address.to(tl.int32) & min(2 * BITS - 1, 15) == 0) & has_whole_runs(spacing)


@triton.jit
def _aligned_words(address, at, WORDS: tl.constexpr):
    """Rounds both down to a vector of so many words, in a way that the compiler can see."""
    first = tl.multiple_of((address & -4 * WORDS).to(tl.pointer_type(tl.int32)), 4 * WORDS)
    return first + (at >> (WORDS // 2 + 2)) * WORDS


@triton.jit
def _store_singly(address, at, length, words, BITS: tl.constexpr):
    if BITS == 32:
        pieces = words
    elif BITS == 16:
        pieces = interleaved(words, words >> 16).to(tl.int16)
    else:
        halves = interleaved(words, words >> 16)
        pieces = interleaved(halves, halves >> 8).to(tl.int8)
    columns = tl.arange(0, pieces.shape[1])[None, :]
    first = pointer_to(address, pieces.dtype) + (at >> (BITS // 16))
    tl.store(first + columns, pieces, columns < ((length + 1) >> 1 if BITS == 4 else length))


@triton.jit
def _concatenated(first, second):
    return tl.join(first, second).permute(0, 2, 1).reshape(first.shape[0], 2 * first.shape[1])


@triton.jit
def _load_aligned(address, at, mask, WORDS: tl.constexpr):
    # Triton would spread one load of more than 16 bytes over several threads.
    if WORDS > 4:
        return _concatenated(
            _load_aligned(address, at, mask, WORDS // 2),
            _load_aligned(address + 2 * WORDS, at, mask, WORDS // 2),
        )
    else:
        pointers = _aligned_words(address, at, WORDS) + tl.arange(0, WORDS)[None, :]
        return tl.load(pointers, mask, other=0)


@triton.jit
def _load_shifted(address, at, nbytes, WORDS: tl.constexpr):
    """Reads the aligned 16 bytes on each side of a vector, and shifts them together in registers.

    FSDP2 packs shards with no padding, so one bias of 25 elements misaligns all that follow it.
    """
    if WORDS > 4:
        return _concatenated(
            _load_shifted(address, at, nbytes, WORDS // 2),
            _load_shifted(address, at + 2 * WORDS, nbytes - 2 * WORDS, WORDS // 2),
        )
    else:
        at += address.to(tl.int32) & 15
        shift = at & 15
        # Only vectors that hold some of the run are read, so none is outside the allocation.
        a, b, c, d = _columns(_load_aligned(address, at, nbytes > 0, 4))
        has_more = (nbytes > 0) & (shift > 0) & (tl.minimum(nbytes, 16) + shift > 16)
        e, f, g, h = _columns(_load_aligned(address + 16, at, has_more, 4))
        by_two, by_one, bits = (shift & 8) != 0, (shift & 4) != 0, (shift & 3) * 8
        a, b, c = tl.where(by_two, c, a), tl.where(by_two, d, b), tl.where(by_two, e, c)
        d, e, f = tl.where(by_two, f, d), tl.where(by_two, g, e), tl.where(by_two, h, f)
        a, b, c = tl.where(by_one, b, a), tl.where(by_one, c, b), tl.where(by_one, d, c)
        d, e = tl.where(by_one, e, d), tl.where(by_one, f, e)
        words = interleaved(_funnel(a, b, bits), _funnel(b, c, bits))
        if WORDS == 4:
            words = _concatenated(words, interleaved(_funnel(c, d, bits), _funnel(d, e, bits)))
        kept = tl.maximum(nbytes - 4 * tl.arange(0, WORDS)[None, :], 0)
        return tl.where(kept < 4, words & ~(-1 << (8 * (kept & 3))), words)


@triton.jit
def _columns(vectors):
    even, odd = even_and_odd(vectors)
    first, third = even_and_odd(even)
    second, fourth = even_and_odd(odd)
    return first, second, third, fourth


@triton.jit
def _funnel(low, high, bits):
    both = high.to(tl.uint32).to(tl.uint64) << 32 | low.to(tl.uint32).to(tl.uint64)
    return (both >> bits.to(tl.uint64)).to(tl.int32)
