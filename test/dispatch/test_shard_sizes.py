"""One program gives one layout, whether a shard has many rows, one or none."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from parameterized import parameterized
from support import GRANULARITIES, assert_equal, each, expand, randn

from float8comm import MXFP8, Float8CommTensor, PerBlock, PerGroup, PerRow, WireFormat

pytestmark = pytest.mark.one_process

FORMATS = [*(WireFormat(None, g) for g in (*GRANULARITIES, PerBlock([2, 16]))), MXFP8]
SHARD_SIZES = 0, 1, 2, 5


def is_writable(t):
    try:
        t.copy_(t.clone())
    except RuntimeError:
        return False
    return True


def layout(t):
    """What ranks must have in common. Where block sizes may differ, ranks compare them."""
    blocks = t._blocks
    return "compared" if blocks.block_size_may_differ else blocks.block, is_writable(t)


def random_step(rng, shape, sharded):
    """Returns what DTensor might run on every shard, and where the sharded dimension then is."""
    dim = rng.choice([dim for dim in range(len(shape)) if dim != sharded] or [None])
    new = rng.randrange(len(shape) + 1)
    steps = [
        (lambda t: t.clone(), sharded),
        (lambda t: t.contiguous(), sharded),
        (lambda t: t.view_as(t), sharded),
        (lambda t: t.expand(2, *t.shape), sharded + 1),
        (lambda t: torch.stack([t, t], new), sharded + (new <= sharded)),
        (lambda t: F.pad(t, [0, 0] * (t.ndim - 1 - sharded) + [0, 1]), sharded),
    ]
    if dim is not None:
        size, start = shape[dim], rng.choice([0, 1, shape[dim] // 2])
        steps += [
            (lambda t: t.transpose(dim, sharded), dim),
            (lambda t: t.narrow(dim, start, max(size // 2, 1)) if size > 1 else t, sharded),
            (lambda t: t.select(dim, size - 1), sharded - (dim < sharded)),
            (lambda t: t.chunk(2, dim)[-1], sharded),
            (lambda t: torch.cat([t, t], dim), sharded),
            (lambda t: t.index_select(dim, torch.tensor([0, size - 1])), sharded),
        ]
        if size % 2 == 0 and size > 2:
            steps += [(lambda t: t.unflatten(dim, (2, size // 2)), sharded + (dim < sharded))] * 2
    return rng.choice(steps)


@expand([(format, 30) for format in FORMATS], slow=[(format, 1000) for format in FORMATS])
def test_random_programs_on_shards_of_every_size(format, programs):
    for seed in range(programs):
        rng = random.Random(seed)
        sharded, shape = rng.randrange(3), [4, 6, 64]
        shapes = [(*shape[:sharded], size, *shape[sharded + 1 :]) for size in SHARD_SIZES]
        shards = [Float8CommTensor.from_hp(randn(*s, seed=seed), format) for s in shapes]
        for _ in range(4):
            step, sharded = random_step(rng, shards[-1].shape, sharded)
            expected = [step(shard.dequantize()) for shard in shards]
            # PyTorch itself decides by the sizes whether to copy.
            before, shards = shards, [step(shard) for shard in shards]
            if len({new is old for new, old in zip(shards, before, strict=True)}) > 1:
                shards = [shard.clone() for shard in shards]
            assert_equal([shard.dequantize() for shard in shards], expected)
            assert len(set(map(layout, shards))) == 1, seed


@parameterized.expand([(f, tail) for f in FORMATS for tail in ((64,), (200,), (3, 32))])
def test_flattening_any_number_of_rows(format, tail):
    found = set()
    for rows in SHARD_SIZES:
        t = Float8CommTensor.from_hp(randn(rows, *tail, seed=0), format)
        flat, halves = t.view(-1), t.view(2 * rows, math.prod(tail) // 2)
        back = flat.view(t.shape)
        for view in flat, halves, back:
            assert_equal(view.dequantize(), t.dequantize().view(view.shape))
        found.add(tuple((view._blocks[2:], is_writable(view)) for view in (flat, halves, back)))
    assert len(found) == 1


def test_rows_stay_rows_however_they_are_grouped():
    for batch in SHARD_SIZES:
        t = Float8CommTensor.from_hp(randn(batch, 3, 64, seed=0), WireFormat(None, PerRow()))
        assert layout(t.view(3 * batch, 64)) == ((1, 0), True)
        assert layout(t.view(batch, 3, 2, 32)) == ((1, 1, 0, 0), True)


def test_a_shard_of_one_column_keeps_its_blocks_beside_a_new_dimension():
    for columns in SHARD_SIZES:
        t = Float8CommTensor.from_hp(randn(8, columns, seed=0), WireFormat(None, PerRow()))
        assert layout(t.view(8, columns, 1)) == ((1, 0, 0), True)
        assert F.pad(t.view(8, 1, columns), (0, 5 - columns)).scale.shape == (8, 1, 1)


def test_one_foreign_scale_is_for_the_whole_tensor():
    for rows in SHARD_SIZES:
        qdata = randn(rows, 8, seed=0).to(torch.float8_e4m3fn)
        t = Float8CommTensor.from_qdata(qdata, torch.tensor(2.0), dtype=torch.float32)
        assert F.pad(t, (0, 0, 0, 5 - rows)).scale.shape == (1, 1)


@parameterized.expand(each(*FORMATS))
def test_any_reshape_keeps_the_values(format):
    shapes = (1536,), (4, 384), (24, 64), (2, 2, 6, 64), (3, 1, 512), (96, 16, 1), (1, 8, 3, 8, 8)
    empty = (0,), (4, 0), (0, 4), (2, 8, 0), (3, 0, 5), (0, 0)
    for family in shapes, empty, ((), (1,), (1, 1)):
        for old in family:
            t = Float8CommTensor.from_hp(randn(*old, seed=0), format)
            for source in t, t.permute([*reversed(range(t.ndim))]).contiguous():
                for new in family:
                    assert_equal(source.view(new).dequantize(), source.dequantize().view(new))


@parameterized.expand(
    each(
        lambda t: t.view(-1)[1:4096],
        lambda t: t.view(-1)[::4099],
        lambda t: t[3:5, 1:],
        lambda t: t.diagonal(),
        lambda t: t.as_strided((8, 8), (1000, 3), 5),
        lambda t: t.index_select(1, torch.tensor([5, 700])),
    )
)
def test_memory_follows_the_slice(view):
    t = Float8CommTensor.from_hp(randn(1024, 1024, seed=0), WireFormat(None, PerGroup(128)))
    with torch.profiler.profile(profile_memory=True) as profile:
        piece = view(t)
        scale = piece.scale
    assert_equal(piece.dequantize(), view(t.dequantize()))
    assert scale.untyped_storage().nbytes() <= 4 * piece.numel()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) <= 8 * piece.numel()
