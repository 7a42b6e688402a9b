"""Wide accesses to values whose address is not a multiple of 8.

FSDP2 packs shards with no padding, so one bias of 25 elements misaligns all that follow it. These
read the aligned 16 bytes on each side of a vector, and shift the two together in registers.
"""

import triton
import triton.language as tl

from float8comm.codec.triton.conversions import float_of


@triton.jit
def _four_words(words, mask):
    loaded = tl.load(words[:, :, None] + tl.arange(0, 4)[None, None, :], mask[:, :, None], other=0)
    even, odd = loaded.reshape(mask.shape[0], mask.shape[1], 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def _joined(first, second, third, fourth):
    whole = tl.join(tl.join(first, third), tl.join(second, fourth))
    return whole.reshape(first.shape[0], 4 * first.shape[1])


@triton.jit
def _funnel(low, high, bits):
    return ((high.to(tl.uint64) << 32 | low.to(tl.uint64)) >> bits).to(tl.uint32)


@triton.jit
def _shifted_words(aligned, offsets, shift, mask, next_mask):
    """Loads the 16 bytes that start ``shift`` after each of ``offsets``, as four uint32."""
    words = tl.multiple_of(aligned.to(tl.pointer_type(tl.uint32)), 16) + offsets // 16 * 4
    a, b, c, d = _four_words(words, mask)
    e, f, g, h = _four_words(words + 4, next_mask)
    by_two, by_one, bits = (shift & 8) != 0, (shift & 4) != 0, ((shift & 3) * 8).to(tl.uint64)
    a, b, c = tl.where(by_two, c, a), tl.where(by_two, d, b), tl.where(by_two, e, c)
    d, e, f = tl.where(by_two, f, d), tl.where(by_two, g, e), tl.where(by_two, h, f)
    a, b, c = tl.where(by_one, b, a), tl.where(by_one, c, b), tl.where(by_one, d, c)
    d, e = tl.where(by_one, e, d), tl.where(by_one, f, e)
    return _joined(
        _funnel(a, b, bits), _funnel(b, c, bits), _funnel(c, d, bits), _funnel(d, e, bits)
    )


@triton.jit
def _as_values(words, TYPE: tl.constexpr):
    if TYPE == "float32":
        values = float_of(words)
    elif TYPE == "bfloat16" or TYPE == "bits16":
        values = float_of(tl.join(words << 16, words >> 16 << 16))
    else:
        halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
        values = halves.to(tl.float16, bitcast=True).to(tl.float32)
    return values.reshape(words.shape[0], values.numel // words.shape[0])


@triton.jit
def misalignment(pointer):
    return (pointer.to(tl.int64) & 15).to(tl.int32)


@triton.jit
def load_shifted(start, shift, at, count, skip, WIDTH: tl.constexpr, TYPE: tl.constexpr):
    """Rows of ``count`` elements, each ``at`` from ``start``, which is ``shift`` past alignment.

    The first ``skip`` bytes of each row are passed over. A ``TYPE`` of "" gives uint8.
    """
    SIZE: tl.constexpr = 1 if TYPE == "" else 4 if TYPE == "float32" else 2
    offsets, nbytes = tl.arange(0, WIDTH * SIZE // 16)[None, :] * 16, count * SIZE
    mask = offsets < nbytes
    # Only vectors that hold some of the row are read, so none is outside the allocation.
    next_mask = offsets + 16 < nbytes + shift
    aligned = start.to(tl.pointer_type(tl.uint8)) - shift
    words = _shifted_words(aligned, at * SIZE + offsets, shift + skip, mask, mask & next_mask)
    if TYPE == "":
        first, second = words.to(tl.uint8), (words >> 8).to(tl.uint8)
        return _joined(first, second, (words >> 16).to(tl.uint8), (words >> 24).to(tl.uint8))
    else:
        return _as_values(words, TYPE)
