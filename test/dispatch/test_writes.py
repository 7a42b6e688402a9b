"""A write to a Float8CommTensor, by any route, takes effect or raises. So does a read after it."""

import copy
import io
import random
import weakref

import pytest
import torch
from parameterized import parameterized
from ranks import in_new_process
from support import FLOATS, FP8, GRANULARITIES, assert_equal, each, expand, randn, rounded
from torch import nn

from float8comm import Float8CommTensor, PerBlock, PerGroup, WireFormat
from float8comm.blocks import Blocks, grids

pytestmark = pytest.mark.one_process

from_hp = Float8CommTensor.from_hp
GRIDS = [*GRANULARITIES, PerBlock([2, 16])]
GROUPS = WireFormat(None, PerGroup(16))


def random_view(rng, x):
    """A function that takes the same view of either kind of tensor."""
    dim, other = rng.randrange(x.ndim), rng.randrange(x.ndim)
    size = x.size(dim)
    start, stop = sorted(rng.choice([rng.randrange(size + 1), 0, 2, 16, size]) for _ in range(2))
    step, index, pieces = rng.choice([1, 1, 1, 2]), rng.randrange(size), rng.randint(1, 3)
    return rng.choice(
        [
            lambda t: t[(slice(None),) * dim + (slice(start, stop, step),)],
            lambda t: t[(slice(None),) * dim + (slice(start, None),)],
            lambda t: t.select(dim, index),
            lambda t: t.unbind(dim)[index],
            lambda t: t.chunk(pieces, dim)[-1],
            lambda t: t.unsafe_chunk(pieces, dim)[0],
            lambda t: t.tensor_split([start, stop], dim)[1],
            lambda t: t.transpose(dim, other),
            lambda t: t.view(-1),
            lambda t: t.unflatten(dim, (2, -1)),
            lambda t: t.unsqueeze(dim),
            lambda t: t.squeeze(),
            lambda t: t.expand(2, *t.shape),
            lambda t: t.diagonal(0, dim, other),
            lambda t: t.unfold(dim, index + 1, step),
            lambda t: t.as_strided((2, 2), (t.numel() // 3, 1)),
            lambda t: t.detach(),
            lambda t: t.data,
            copy.copy,
        ]
    )


def random_write(rng, x):
    """Of values that any block holds exactly, so that the plain tensor needs no rounding."""
    signs = randn(*x.shape, seed=rng.randrange(1000)).sign()
    new = signs * 448 * 2.0 ** rng.randint(-12, 0)
    return rng.choice(
        [
            lambda t: t.copy_(new),
            lambda t: t.copy_(new.flatten()[0]),
            lambda t: t.copy_(from_hp(new, GROUPS)),
            lambda t: t.__setitem__(..., new),
            lambda t: t.data.copy_(new),
            lambda t: t.zero_(),
            lambda t: setattr(t, "data", new.clone()),
            lambda t: t.fill_(448),
            lambda t: t.mul_(2),
            lambda t: t.fill_diagonal_(448),
            lambda t: t.masked_fill_(signs > 0, 0),
            lambda t: torch.neg(new, out=t),
        ]
    )


@parameterized.expand(each(*GRIDS))
def test_random_views_and_writes_beside_a_plain_tensor(granularity):
    rng, written = random.Random(0), 0
    for chain in range(60):
        base = from_hp(randn(4, 6, 40, seed=chain), WireFormat(None, granularity))
        pairs = [(base, base.dequantize())]
        for _ in range(12):
            ours, plain = rng.choice([pairs[0], pairs[-1], rng.choice(pairs)])
            is_view = rng.random() < 0.6
            action = (random_view if is_view else random_write)(rng, plain)
            try:
                view = action(plain) if is_view else None
                result = action(ours)
            except (RuntimeError, ValueError):  # NotImplementedError is one
                pass
            else:
                if not is_view:
                    action(plain)
                    written += 1
                elif view.ndim and view.numel():
                    assert isinstance(result, Float8CommTensor)
                    pairs.append((result, view))
            for ours, plain in pairs:
                assert_equal(ours.dequantize(), plain)
    assert written > 80


def writing_operators():
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        namespace, _, name = name.partition("::")
        if namespace == "aten":
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if op._schema.is_mutable and not op._can_decompose():
                yield op


def test_every_other_operator_that_writes_raises():
    x, count = from_hp(torch.ones(4, 4)), 0
    for op in writing_operators():
        if (
            op.name() in ("aten::copy_", "aten::zero_", "aten::record_stream")
            or "::fill_." in op.name()
        ):
            continue
        args, kwargs = [], {}
        for argument in op._schema.arguments:
            value = x if argument.alias_info and argument.alias_info.is_write else None
            kwargs.update({argument.name: value}) if argument.kwarg_only else args.append(value)
        with pytest.raises(NotImplementedError, match="copy_"):
            Float8CommTensor.__torch_dispatch__(op, (Float8CommTensor,), args, kwargs)
        count += 1
    assert count > 500


@parameterized.expand(
    each(
        lambda x: x.fill_diagonal_(1),
        lambda x: x.diagonal().copy_(torch.ones(4)),
        lambda x: x.as_strided((2,), (3,)).zero_(),
        lambda x: x.expand(2, 4, 32)[0].zero_(),
        lambda x: x.view(torch.int32).zero_(),
        lambda x: torch.view_as_complex(x.view(4, 16, 2)).zero_(),
        lambda x: x.set_(torch.ones(4, 32)),
        lambda x: torch.ones(4, 32).set_(x),
        lambda x: setattr(torch.ones(4, 32), "data", x),
        lambda x: setattr(nn.Parameter(torch.ones(4, 32)), "data", x),
        lambda x: x.resize_(2, 2),
        lambda x: x.t_(),
        lambda x: x.apply_(abs),
        lambda x: x.map_(torch.ones(4, 32), max),
        lambda x: x.numpy(),
        lambda x: x.storage(),
        lambda x: x.untyped_storage().fill_(0),
        torch.from_dlpack,
        lambda x: nn.functional.batch_norm(torch.randn(3, 32), x[0], x[1], training=True),
        lambda x: nn.functional.embedding(torch.tensor([0]), x, max_norm=0.1),
        lambda x: setattr(x, "data", torch.ones(4, 32).double()),
        lambda x: x[:, 3:].share_memory_(),
    )
)
def test_what_cannot_take_effect_raises_and_changes_nothing(write):
    x = from_hp(values := randn(4, 32, seed=0), GROUPS)
    with pytest.raises((RuntimeError, TypeError)):
        write(x)
    assert_equal(x.dequantize(), rounded(values, GROUPS))


def test_assigning_data():
    weight = nn.Parameter(from_hp(old := randn(4, 32, seed=1), GROUPS), requires_grad=False)
    earlier = weight[:, 3:]
    for new in randn(4, 32, seed=2), randn(3, 2, 50, seed=3).bfloat16(), torch.empty(0):
        weight.data = new
        assert isinstance(weight, nn.Parameter)
        assert (weight.shape, weight.dtype) == (new.shape, new.dtype)
        assert_equal(weight.dequantize(), rounded(new, GROUPS))
    weight.data = other = from_hp(old)
    other.zero_()
    assert weight.shape == (4, 32) and not weight.dequantize().any()
    assert_equal(earlier.dequantize(), rounded(old, GROUPS)[:, 3:])


def test_dequantize_compiles_under_a_default_device():
    x = randn(4, 48, seed=4).requires_grad_()
    compiled = torch.compile(
        lambda t: t.dequantize(torch.half), backend="aot_eager", fullgraph=True
    )
    with torch.device(x.device):
        (found := compiled(from_hp(x))).sum().backward()
    assert_equal(found, from_hp(x).dequantize(torch.half))
    assert_equal(x.grad, torch.ones_like(x))


def test_a_slice_through_a_group_follows_its_base_and_costs_no_codes():
    base = from_hp(randn(4, 48, seed=4), GROUPS)
    piece = base[:, 5:30]
    compiled = torch.compile(lambda x: x.dequantize() * 2, backend="aot_eager", fullgraph=True)
    for seed in 5, 6:
        base.copy_(new := randn(4, 48, seed=seed) * 10**seed)
        assert_equal(piece.dequantize(), rounded(new, GROUPS)[:, 5:30])
        assert_equal(compiled(piece), 2 * piece.dequantize())
    assert piece._blocks.qdata.data_ptr() == base.qdata[:, 5:].data_ptr()
    lent = weakref.ref(piece.qdata), weakref.ref(piece.scale)
    assert all(weak() is not None for weak in lent)  # or a guard may see one id twice


def test_compiled_code_sees_its_own_writes():
    def overwrite(x, new):
        piece, diagonal = x[:, 5:30], x.diagonal()
        x.copy_(new)
        return piece * 1, diagonal * 1

    base, new = from_hp(randn(4, 48, seed=7), GROUPS), randn(4, 48, seed=8)
    piece, diagonal = torch.compile(overwrite, backend="aot_eager", fullgraph=True)(base, new)
    assert_equal(base.dequantize(), expected := rounded(new, GROUPS))
    assert_equal((piece, diagonal), (expected[:, 5:30], expected.diagonal()))


@expand([("aot_eager", False)], slow=[("aot_eager", True), ("inductor", False)])
def test_compiled_code_returns_views_through_groups(backend, dynamic):
    def views(x):
        inner = x.clone()
        return x[:, 8:24], *x.chunk(4, 1), x.diagonal(), x[:, ::2], inner, inner.unfold(1, 4, 2)

    base = from_hp(randn(4, 48, seed=7), GROUPS)
    found = torch.compile(views, backend=backend, dynamic=dynamic, fullgraph=True)(base)
    assert_equal([view.dequantize() for view in found], views(base.dequantize()))
    with pytest.raises(RuntimeError, match="cannot be written to"):
        found[0].zero_()


def test_assigning_a_number():
    t = from_hp(randn(6, 32, seed=0))
    plain = t.dequantize()
    for x in t, plain:
        x[2:4], x[0], x[5:] = 0, -3.5, torch.tensor(7)
    assert_equal(t.dequantize(), plain)


def test_whole_blocks_can_be_written():
    format = WireFormat(None, PerBlock([4, 16]))
    base, new = from_hp(randn(10, 40, seed=9), format), randn(10, 40, seed=10)
    base[:4, :16], base[:4, 16:], base[4:] = new[:4, :16], new[:4, 16:], new[4:]
    assert_equal(base.dequantize(), rounded(new, format))
    with pytest.raises(RuntimeError, match="whole rows or blocks"):
        base[:3] = new[:3]


def test_a_view_saved_beside_its_base_loads_as_a_copy():
    base = from_hp(randn(4, 32, seed=11))
    torch.save((base, base[:, :4]), file := io.BytesIO())
    loaded, piece = torch.load(io.BytesIO(file.getvalue()))
    piece.copy_(torch.full((4, 4), 1000.0))
    assert_equal(loaded.dequantize(), base.dequantize())


def test_swapping_leaves_views_with_their_values():
    ours, plain = from_hp(values := randn(4, 32, seed=12), GROUPS), torch.zeros(2)
    piece = ours.detach()[:, 3:]
    torch.utils.swap_tensors(ours, plain)
    assert type(ours) is torch.Tensor and not ours.any()
    assert_equal(plain.zero_().dequantize(), torch.zeros_like(values))
    assert not piece.dequantize().any()


def overwrite_with_ones(x):
    x.copy_(torch.ones(x.shape))


@pytest.mark.slow
def test_another_process_writes_to_shared_memory():
    x = from_hp(randn(4, 32, seed=13))
    assert not x.is_shared() and x.share_memory_().is_shared()
    in_new_process(overwrite_with_ones, x)
    assert_equal(x.dequantize(), torch.ones(4, 32))


@pytest.mark.gpu
def test_pinning():
    for x in (base := from_hp(randn(4, 32, seed=14), GROUPS)), base[:, 3:], base.expand(2, 4, 32):
        pinned = x.pin_memory()
        assert pinned.is_pinned()
        assert_equal(pinned.dequantize(), x.dequantize())


@parameterized.expand([(code, dtype) for code in FP8 for dtype in FLOATS])
def test_pieces_of_blocks_are_recovered_from_their_values(code, dtype):
    x = from_hp(randn(64, 64, seed=15), WireFormat(code, PerBlock([32, 32]))).to(dtype)
    values = x.dequantize()
    assert_equal(Blocks.quantize(values, (1, 8), code, grids.recover).dequantize(dtype), values)
    other = randn(8, 64, seed=16, dtype=dtype)
    assert_equal(
        Blocks.quantize(other, (1, 16), code, grids.recover).dequantize(dtype),
        rounded(other, WireFormat(code, PerGroup(16))),
    )


@parameterized.expand(each(*GRIDS))
def test_a_copy_shares_no_memory_with_its_source(granularity):
    index = torch.tensor([0, 1])
    for copied in (
        torch.clone,
        copy.deepcopy,
        lambda t: t.bfloat16(),
        lambda t: t.index_select(0, index),
        lambda t: t.index_select(1, index),
        lambda t: torch.cat([t]),
        lambda t: torch.stack([t]),
        lambda t: nn.functional.pad(t, (0, 0)),
        lambda t: nn.functional.pad(t, (0, 1)),
    ):
        source = from_hp(randn(4, 32, seed=0), WireFormat(None, granularity))
        expected = source.dequantize()
        copied(source).zero_()
        assert_equal(source.dequantize(), expected)
