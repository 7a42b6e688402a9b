"""Arrays and messages for the delta code, and checks of kernels against the reference."""

from unittest import mock

import torch
from hypothesis import strategies as st

from float8comm import codec
from float8comm.codec import deltas, reference
from float8comm.codec.delta_reference import BLOCK, INTEGERS

GUARD = 64  # elements on each side of a row, which no kernel may touch


def bits(x):
    return x.view(INTEGERS[x.itemsize])


def stepped(numel, size, dtype=torch.bfloat16, seed=0):
    """Weights of deviation 0.02, after and before a change of this deviation."""
    weights, noise = torch.randn(2, numel, generator=torch.Generator().manual_seed(seed))
    scale = 2000 if dtype.itemsize == 1 else 1
    return [(scale * x).to(dtype) for x in (0.02 * weights + size * noise, 0.02 * weights)]


def of_every_density(dtype):
    """A block for each count of changes, on both sides of where gaps start to have low bits.

    The changes are small, but for some of any size. The last block is short, and wholly new.
    """
    counts, generator = [1, 0, 40, 700, 1365, 1366, 3000], torch.Generator().manual_seed(0)
    _, base = stepped(len(counts) * BLOCK + 1001, 0, dtype)
    steps = torch.randint(1, 4, base.shape, generator=generator) * (bits(base) & 2).sub(1)
    wild = torch.randint(-(2**31), 2**31, base.shape, generator=generator) | 1
    steps[::29], steps[-1001:] = wild[::29], wild[-1001:]
    for block, count in zip(steps.split(BLOCK), counts, strict=False):
        block[torch.randperm(BLOCK, generator=generator)[count:]] = 0
    return (bits(base) + steps).to(bits(base).dtype).view(dtype), base


@st.composite
def pairs(draw):
    """New values and their base. Runs of each are unchanged, nudged, zero, or any bits at all."""
    dtype = draw(st.sampled_from(deltas.DTYPES))
    numel = draw(st.integers(0, 70) | st.integers(BLOCK - 20, 2 * BLOCK + 20) | st.just(BLOCK))
    size, seed = draw(st.sampled_from([0, 2e-7, 4e-6, 6e-5, 1e-3])), draw(st.integers(0, 1000))
    values, base = stepped(numel, size, dtype, seed)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(draw(st.integers(0, 4))):
        start, step = draw(st.integers(0, numel)), draw(st.sampled_from([1, 1, 3, 200]))
        run = slice(start, start + draw(st.sampled_from([1, 50, BLOCK, 3 * BLOCK])), step)
        noise = torch.randint(-(2**31), 2**31, (numel,), generator=generator)
        sign = torch.iinfo(bits(base).dtype).min
        others = [bits(base), bits(base) + 1, bits(base) ^ sign, 0 * noise, noise]
        chosen = draw(st.sampled_from([values, values, base]))
        bits(chosen)[run] = others[draw(st.integers(0, 4))][run].to(bits(base).dtype)
    return values, base


def using(kernels):
    return mock.patch.object(codec, "_load", lambda *_: kernels)


def message_of(kernels, values, base):
    with using(kernels):
        buffer, words = deltas.encode(values, base)
    return buffer[: deltas.message_bytes(len(base), int(words))].clone()


def applied(kernels, message, base):
    """Applies it beside a message of zeros, to rows that have guards around them."""
    rows = bits(base).new_full((2, len(base) + 2 * GUARD + 1), 85)
    rows[:, GUARD + 1 : -GUARD] = bits(base)
    before = rows.clone()
    try:
        with using(kernels):
            messages = torch.stack([torch.zeros_like(message), message])
            deltas.apply_(messages, rows[:, GUARD + 1 : -GUARD].view(base.dtype))
    finally:
        found = rows[1, GUARD + 1 : -GUARD].clone()
        rows[1, GUARD + 1 : -GUARD] = bits(base)
        assert torch.equal(rows, before), "it wrote outside its row"
    return found


def check_round_trip(kernels, values, base, device="cpu"):
    expected = message_of(reference, values, base)
    values, base = values.to(device), base.to(device)
    message = message_of(kernels, values, base)
    assert torch.equal(message.cpu(), expected)
    assert torch.equal(applied(kernels, message, base), bits(values))
    with using(reference):
        checksum = deltas.checksum(expected)
    with using(kernels):
        assert torch.equal(deltas.checksum(message).cpu(), checksum)


@st.composite
def damaged(draw):
    """A message with flipped bits, words set or cleared, or its end cut off; and its base."""
    values, base = draw(pairs().filter(lambda pair: not torch.equal(*map(bits, pair))))
    words = message_of(reference, values, base).view(torch.int32)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, min(len(words) - 1, 4)) | st.integers(0, len(words) - 1))
        flipped = int(words[at]) ^ draw(st.sampled_from([-(2**31), *(2**n for n in range(31))]))
        words[at] = draw(st.sampled_from([flipped, flipped, flipped, 0, -1]))
    return words[: len(words) - draw(st.sampled_from([0, 0, 0, 1]))].view(torch.uint8), base
