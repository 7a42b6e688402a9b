"""The exact delta code in PyTorch operators. It defines the bytes that the other kernels must give.

[Note: the delta code]
A message turns one array of floating-point bits, the base, into another. It is made of
little-endian 32-bit words, and bits fill each word from its lowest. The array is cut into blocks of
``BLOCK`` elements. The message starts with a word for each block, which says how many words the
codes of the blocks up to and including that one take. The codes follow.

An unchanged block has no words. A block whose code would be as long as its elements holds the new
elements themselves. Any other lists its changes, each as two numbers:

- The gap is how many unchanged elements come before it, since the last change in the block.
- The move is the new bits less the old, as a signed integer that wraps around. 0, 1, 2, 3 and so on
  stand for -1, +1, -2, +2.

Both are Rice codes: some low bits as they are, and the rest in unary. The number of changes sets
the gaps' width. A step moves small weights by many representable values and large ones by few, so a
move's width is the block's ``level`` less the old element's exponent. A move whose unary part would
reach ``ESCAPE`` has that many zeros there, and all of its bits among the low ones.

The block's parts lie apart, so that a GPU can find every change at once with running sums:

1. A word with the changes less one (12 bits), the level (8), and the word at which part 4 starts.
2. The gaps' low bits.
3. For each change, the gap's high part and then the move's: so many zeros, and a one.
4. From the next whole word, the moves' low bits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from float8comm.codec.rounding import scrambled
from float8comm.codec.segment import ceil_div

BLOCK = 4096
ESCAPE = 8
MANTISSA_BITS = {
    torch.float32: 23,
    torch.bfloat16: 7,
    torch.float16: 10,
    torch.float8_e4m3fn: 3,
    torch.float8_e5m2: 2,
    torch.float8_e4m3fnuz: 3,
    torch.float8_e5m2fnuz: 2,
}
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
CHECKSUM_STRIDE = 0x9E3779B9
MALFORMED = "this message is not a delta for an array of this size and dtype"

_LOW_32 = (1 << 32) - 1


def encode_delta(values: Tensor, base: Tensor, out: Tensor) -> None:
    bits, new, old = 8 * base.itemsize, _unsigned(values), _unsigned(base)
    lengths, whole_words = _block_sizes(base)
    at = (new != old).nonzero()[:, 0]
    block, exponent = at // BLOCK, _exponents(old[at], base.dtype)
    changes = _per_block(torch.ones_like(at), block, lengths)

    step = (new[at] - old[at]) << (64 - bits) >> (64 - bits)
    move = (step << 1 ^ step >> 63) - 1
    # A move of one value says only that the change was smaller than that, so it does not count.
    is_far = (move > 1).long()
    far, total = (_per_block(x * is_far, block, lengths) for x in (1, _log2(move >> 1) + exponent))
    level = ((total + 3 * far // 2) // far.clamp(min=1)).clamp(max=255)
    width = (level[block] - exponent).clamp(1, bits - 1)
    move_zeros = (move >> width).clamp(max=ESCAPE)
    width = torch.where(move_zeros == ESCAPE, bits, width)

    gap = at - torch.maximum(F.pad(at + 1, (1, 0))[:-1], block * BLOCK)
    gap_width = _gap_width(changes, lengths)[block]
    unary = (gap >> gap_width) + move_zeros + 2

    moves_at = 1 + (_per_block(gap_width + unary, block, lengths) + 31) // 32
    sizes = (moves_at + (_per_block(width, block, lengths) + 31) // 32) * (changes > 0)
    is_whole = sizes >= whole_words
    sizes = torch.minimum(sizes, whole_words)
    starts = len(sizes) + sizes.cumsum(0) - sizes

    words = at.new_zeros(len(sizes) + int(sizes.sum()) + 1)
    words[: len(sizes)] = sizes.cumsum(0)
    is_listed, first = ~is_whole[block], 32 * starts[block]
    headers = changes - 1 | level << 12 | moves_at << 20
    words[starts[block[is_listed]]] = headers[block[is_listed]]
    unary_end = first + 32 + changes[block] * gap_width + _before(unary, block) + unary
    for position, value in (
        (first + 32 + _before(gap_width, block), gap & (1 << gap_width) - 1),
        (unary_end - move_zeros - 2, 1 | 2 << move_zeros),
        (first + 32 * moves_at[block] + _before(width, block), move & (1 << width) - 1),
    ):
        _put(words, position[is_listed], value[is_listed])
    whole = is_whole.repeat_interleave(lengths).nonzero()[:, 0]
    _put(words, 32 * starts[whole // BLOCK] + whole % BLOCK * bits, new[whole])
    out.view(torch.int32)[: len(words) - 1] = words[:-1]


def apply_deltas(messages: Tensor, bases: Tensor) -> None:
    for message, base in zip(messages, bases, strict=True):
        _apply(_unsigned(message), base)


def _apply(words: Tensor, base: Tensor) -> None:
    bits, elements = 8 * base.itemsize, base.view(INTEGERS[base.itemsize])
    lengths, whole_words = _block_sizes(base)
    ends = len(lengths) + words[: len(lengths)]
    starts = F.pad(ends, (1, 0), value=len(lengths))[:-1]
    _require((starts <= ends) & (ends - starts <= whole_words) & (ends <= len(words)))
    words = F.pad(words, (0, 2))
    is_whole = ends - starts == whole_words
    whole = is_whole.repeat_interleave(lengths).nonzero()[:, 0]
    found = _get(words, 32 * starts[whole // BLOCK] + whole % BLOCK * bits, bits)
    elements[whole] = found.to(elements.dtype)

    listed = ((starts < ends) & ~is_whole).nonzero()[:, 0]
    starts, ends, lengths = starts[listed], ends[listed], lengths[listed]
    header = words[starts]
    changes, level, moves_at = (header & 4095) + 1, header >> 12 & 255, starts + (header >> 20)
    gap_width = _gap_width(changes, lengths)
    unary_at = 32 * (starts + 1) + changes * gap_width
    _require((changes <= lengths) & (unary_at < 32 * moves_at) & (moves_at <= ends))

    ones = (words[:, None] >> torch.arange(32, device=words.device) & 1).flatten().nonzero()[:, 0]
    first_one = torch.searchsorted(ones, unary_at)
    _require(torch.searchsorted(ones, 32 * moves_at) - first_one == 2 * changes)
    block = torch.repeat_interleave(changes)
    index = _before(torch.ones_like(block), block)
    gap_end, move_end = (ones[first_one[block] + 2 * index + which] for which in (0, 1))
    gap_start = torch.where(index > 0, move_end.roll(1) + 1, unary_at[block])
    move_zeros, gap_width = move_end - gap_end - 1, gap_width[block]
    low_gap = _get(words, 32 * (starts[block] + 1) + index * gap_width, gap_width)
    gap = (gap_end - gap_start) << gap_width | low_gap
    at = _before(gap + 1, block) + gap
    _require((at < lengths[block]) & (move_zeros <= ESCAPE))

    at += listed[block] * BLOCK
    old, is_escaped = _unsigned(elements[at]), move_zeros == ESCAPE
    width = (level[block] - _exponents(old, base.dtype)).clamp(1, bits - 1)
    width = torch.where(is_escaped, bits, width)
    position = 32 * moves_at[block] + _before(width, block)
    _require(position + width <= 32 * ends[block])
    zigzag = ((move_zeros * ~is_escaped) << width | _get(words, position, width)) + 1
    elements[at] = (old + (zigzag >> 1 ^ -(zigzag & 1))).to(elements.dtype)


def checksum(words: Tensor) -> Tensor:
    places = torch.arange(len(words), device=words.device) * CHECKSUM_STRIDE
    return scrambled(words + places).sum(0, keepdim=True).int()


def _unsigned(values: Tensor) -> Tensor:
    return values.view(INTEGERS[values.itemsize]).long() & (1 << 8 * values.itemsize) - 1


def _exponents(elements: Tensor, dtype: torch.dtype) -> Tensor:
    return (elements & (1 << 8 * dtype.itemsize - 1) - 1) >> MANTISSA_BITS[dtype]


def _log2(x: Tensor) -> Tensor:
    """Returns the exponent of the nearest fp32 number, which every processor finds quickly."""
    return (x.clamp(min=1).float().view(torch.int32) >> 23).long() - 127


def _gap_width(changes: Tensor, lengths: Tensor) -> Tensor:
    return _log2((lengths - changes) // changes.clamp(min=1))


def _block_sizes(base: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each block's elements, and the words that they fill."""
    starts = torch.arange(ceil_div(len(base), BLOCK), device=base.device) * BLOCK
    lengths = (len(base) - starts).clamp(max=BLOCK)
    return lengths, (lengths * base.itemsize + 3) // 4


def _per_block(x: Tensor, block: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like).index_add_(0, block, x)


def _before(x: Tensor, block: Tensor) -> Tensor:
    """Returns, for each change, the sum of ``x`` over the earlier changes in its block."""
    sums = x.cumsum(0) - x
    return sums - sums[torch.searchsorted(block, block)]


def _put(words: Tensor, position: Tensor, value: Tensor) -> None:
    shifted = value << position % 32
    words.index_add_(0, position // 32, shifted & _LOW_32)
    words.index_add_(0, position // 32 + 1, shifted >> 32)


def _get(words: Tensor, position: Tensor, width: Tensor | int) -> Tensor:
    pair = words[position // 32] | words[position // 32 + 1] << 32
    return pair >> position % 32 & (1 << width) - 1


def _require(conditions: Tensor) -> None:
    if not conditions.all():
        raise ValueError(MALFORMED)
