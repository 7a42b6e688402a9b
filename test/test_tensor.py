import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from parameterized import parameterized
from support import (
    FLOATS,
    FP8,
    GRANULARITIES,
    assert_equal,
    assert_near,
    each,
    expand,
    for_examples,
    randn,
    rounded,
)
from torchao.quantization import Float8Tensor

from float8comm import MXFP8, Float8CommTensor, PerBlock, PerGroup, PerRow, PerTensor, WireFormat

pytestmark = pytest.mark.one_process

from_hp, from_qdata = Float8CommTensor.from_hp, Float8CommTensor.from_qdata
GRANULARITIES = [*GRANULARITIES, PerBlock([4, 16])]


@parameterized.expand([(d, g) for d in FP8 for g in GRANULARITIES])
def test_round_trip_of_any_shape_and_stride(wire_dtype, granularity):
    format = WireFormat(wire_dtype, granularity)
    limit = 0.04 if "e4m3" in str(wire_dtype) else 0.08
    for dtype in FLOATS:
        base = randn(6, 5, 40, seed=1, dtype=dtype)
        for x in (
            base,
            base[0, 0, 0],
            base[0, 0],
            base[:0],
            base[..., :0],
            base.mT,
            base[::2, :, ::3],
        ):
            t = from_hp(x, format)
            assert (t.shape, t.dtype, t.qdata.shape) == (x.shape, dtype, x.shape)
            assert (t.qdata.dtype, t.scale.dtype, t.scale.ndim) == (
                wire_dtype,
                torch.float32,
                x.ndim,
            )
            assert_near(t.dequantize(), x, limit)
            assert_equal(t.dequantize(), rounded(x.contiguous(), format))


@parameterized.expand(
    [(PerTensor(), (1, 1)), (PerRow(), (3, 1)), (PerGroup(16), (3, 3)), (PerBlock([2, 16]), (2, 3))]
)
def test_one_scale_for_each_block(granularity, grid):
    assert from_hp(torch.ones(3, 40), WireFormat(None, granularity)).scale.shape == grid


@parameterized.expand(each(*FP8))
def test_special_values(dtype):
    format = WireFormat(dtype, PerRow())
    assert_near(rounded(x := torch.tensor([0.0, -0.0, 1.0, 240.0]), format), x, 0.01)
    x = randn(6, 32, seed=2)
    x[1], x[2, 3], x[3, 4], x[4] = 0, torch.inf, torch.nan, x[4] * 1e-36
    x[5, 0] = torch.finfo(torch.float32).max
    y = rounded(x, format)
    assert not y[1].any() and not y[2:4].isfinite().any()
    for row in 0, 4, 5:
        assert_near(y[row], x[row], 0.08)


@parameterized.expand(each(*FLOATS))
def test_largest_value_stays_finite(dtype):
    x = torch.tensor([torch.finfo(dtype).max, -torch.finfo(dtype).max], dtype=dtype)
    for wire_dtype in FP8:
        assert rounded(x, WireFormat(wire_dtype)).isfinite().all()


def test_gradient_passes_straight_through():
    x = randn(4, 32, seed=3).requires_grad_()
    weight = randn(8, 32, seed=4)
    F.linear(from_hp(x), weight).sum().backward()
    assert_equal(x.grad, torch.ones(4, 8) @ weight)


def test_math_acts_on_the_dequantized_values():
    t = from_hp(randn(4, 32, seed=5))
    for op in (lambda x: x + 1, lambda x: x @ x.T, torch.sum, torch.relu, lambda x: x.double()):
        assert type(op(t)) is torch.Tensor
        assert_equal(op(t), op(t.dequantize()))
    with pytest.raises(NotImplementedError, match="in place"):
        t.add_(1)


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., 3:-2],
    lambda x: x[..., ::2],
    lambda x: x.reshape(-1),
    lambda x: x.flatten(0, 1) if x.ndim > 1 else x,
    lambda x: x.unflatten(-1, (2, -1)) if x.size(-1) and x.size(-1) % 2 == 0 else x,
    lambda x: x.unsqueeze(1),
    lambda x: x[-1] if x.ndim > 1 and len(x) else x,
    lambda x: x.chunk(3, -1)[-1],
    lambda x: torch.cat([x, x[..., :5]], -1),
    lambda x: torch.cat([x[:1], x]),
    lambda x: torch.stack([x, x]),
    lambda x: F.pad(x, (0, 3)),
    lambda x: x.contiguous(),
    lambda x: x.clone().detach(),
]


@expand(each(80), slow=each(400))
def test_views_do_not_round_again(examples):
    steps = st.lists(st.sampled_from(range(len(VIEWS))), max_size=5)
    for_examples(examples, check_views, st.sampled_from(GRANULARITIES), steps)


def check_views(granularity, steps):
    t = from_hp(randn(4, 6, 40, seed=6), WireFormat(None, granularity))
    plain = t.dequantize()
    for step in steps:
        t, plain = VIEWS[step](t), VIEWS[step](plain)
        assert isinstance(t, Float8CommTensor)
        assert_equal(t.dequantize(), plain)


def test_writing_to_rows_reaches_the_base():
    t, new = from_hp(randn(4, 32, seed=7)), randn(2, 32, seed=8) * 100
    t[1:3].copy_(new)
    assert_equal(t.dequantize()[1:3], rounded(new))
    with pytest.raises(RuntimeError, match="whole rows"):
        t[:, :4].copy_(torch.ones(4, 4))


def test_to_deepcopy_and_repr():
    t = from_hp(randn(4, 32, seed=9, dtype=torch.bfloat16))
    wide = t.to(torch.float32)
    assert isinstance(wide, Float8CommTensor) and wide.dtype == torch.float32
    assert_equal(wide.dequantize(), t.dequantize(torch.float32))
    assert t.to("meta").qdata.is_meta
    twin = copy.deepcopy(t)
    assert_equal(twin.dequantize(), t.dequantize())
    assert twin.qdata.data_ptr() != t.qdata.data_ptr()
    assert "float8_e4m3fn" in repr(t) and "(4, 32)" in repr(t)


@parameterized.expand(each(*GRANULARITIES))
def test_save_and_load(granularity):
    t = from_hp(randn(4, 40, seed=10), WireFormat(torch.float8_e5m2, granularity))
    for saved in t, t.T[3:], torch.nn.Parameter(t, requires_grad=False):
        torch.save(saved, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert isinstance(loaded, torch.nn.Parameter) == isinstance(saved, torch.nn.Parameter)
        assert_equal(loaded.dequantize(), saved.dequantize())


@parameterized.expand(each(MXFP8, *(WireFormat(dtype, PerGroup(16)) for dtype in FP8)))
def test_pickling(format):
    t = from_hp(randn(4, 40, seed=10), format)
    for saved in t, t.T[3:], t[0, 0], t[:0], torch.nn.Parameter(t):
        loaded = pickle.loads(pickle.dumps(saved))
        assert isinstance(loaded, torch.nn.Parameter) == isinstance(saved, torch.nn.Parameter)
        assert (loaded.qdata.dtype, loaded.scale.dtype) == (saved.qdata.dtype, saved.scale.dtype)
        assert_equal(loaded.dequantize(), saved.dequantize())


def test_inference_mode():
    t = from_hp(x := randn(4, 32, seed=11))
    with torch.inference_mode():
        for tensor in t, from_hp(x):
            assert isinstance(tensor.reshape(2, 2, 32), Float8CommTensor)
            assert_equal(F.linear(x, tensor), F.linear(x, rounded(x)))


@parameterized.expand(
    [
        (lambda: from_hp(torch.ones(3, dtype=torch.int64)), TypeError, "torch.int64.*cast"),
        (lambda: from_hp([1.0]), TypeError, "list"),
        (lambda: from_hp(torch.ones(3), PerRow()), TypeError, "not a WireFormat"),
        (lambda: WireFormat(None, "row"), TypeError, "'row'.*PerRow"),
        (lambda: WireFormat(None, PerGroup(0)), ValueError, "0.*PerGroup"),
        (lambda: WireFormat(None, PerRow(0)), ValueError, "last dimension"),
        (lambda: WireFormat(torch.float16), ValueError, "torch.float16"),
        (lambda: WireFormat(rounding="up"), ValueError, "'up'"),
    ]
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def codes(*shape):
    return randn(*shape, seed=12).to(torch.float8_e4m3fn)


@parameterized.expand(
    [
        ((), None, (256, 200)),
        ((256, 1), None, (1, 200)),
        ((1, 200), None, (256, 1)),
        ((2, 1), None, (128, 200)),
        ((256, 5), None, (1, 40)),
        ((2, 2), [128, 128], (128, 128)),
        ((2, 2), (128, 100), (128, 100)),
        ((256, 2), [128], (1, 128)),
    ]
)
def test_from_qdata(grid, block_size, block):
    qdata, scale = codes(256, 200), randn(*grid, seed=13).abs()
    t = from_qdata(qdata, scale, dtype=torch.bfloat16, block_size=block_size)
    assert (t.qdata.data_ptr(), t.scale.data_ptr()) == (qdata.data_ptr(), scale.data_ptr())
    spread = torch.atleast_2d(scale).repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    assert_equal(t.dequantize(), (qdata.float() * spread[:, :200]).bfloat16())


@parameterized.expand(
    [
        (codes(4, 200), torch.ones(4, 2), {}, ValueError, "100 to 199; pass block_size"),
        (codes(4, 8), torch.ones(5, 1), {}, ValueError, r"\(4, 8\).*\(5, 1\).*do not fit"),
        (codes(4, 8), torch.ones(0, 1), {}, ValueError, "do not fit"),
        (codes(4, 8), torch.ones(4), {}, ValueError, r"\(4, 8\).*\(4,\).*do not fit"),
        (codes(4, 8), torch.ones(4, 1), {"block_size": [1, 4]}, ValueError, r"\(4, 1\).*\(1, 4\)"),
        (codes(4, 8), torch.ones(4, 1), {"block_size": [1, 0]}, ValueError, "positive"),
        (codes(4, 8), torch.ones(4, 1), {"dtype": torch.int8}, TypeError, "torch.int8"),
        (codes(4, 8), torch.ones(4, 1).half(), {}, TypeError, "scale.*float16"),
        (codes(4, 8), torch.ones(4, 1, device="meta"), {}, ValueError, "meta"),
        (codes(4, 8), 1.0, {}, TypeError, "scale.*float"),
        (torch.ones(4, 8), torch.ones(4, 1), {}, TypeError, "qdata.*float32"),
    ]
)
def test_codes_and_scales_that_do_not_fit(qdata, scale, options, kind, message):
    with pytest.raises(kind, match=message):
        from_qdata(qdata, scale, **{"dtype": torch.float32} | options)


@parameterized.expand(
    each(PerTensor(), PerRow(), PerRow(0), PerBlock([1, 128]), PerBlock([128, 128]))
)
def test_torchao_both_ways(granularity):
    made = Float8Tensor.from_hp(randn(256, 384, seed=14).bfloat16(), granularity=granularity)
    for theirs in made, made.t():
        ours = Float8CommTensor.from_torchao(theirs)
        back = ours.to_torchao()
        assert_equal((ours.dequantize(), back.dequantize()), (theirs.dequantize(),) * 2)
        assert back.qdata.data_ptr() == theirs.qdata.data_ptr()
        assert back.scale.data_ptr() == theirs.scale.data_ptr()
    assert Float8CommTensor.from_torchao(made).to_torchao().block_size == made.block_size


def test_what_torchao_cannot_hold():
    with pytest.raises(ValueError, match=r"\(1, 128\).*\(4, 200\)"):
        from_hp(torch.ones(4, 200), WireFormat()).to_torchao()
    with pytest.raises(TypeError, match="Float8Tensor or MXTensor, got Tensor"):
        Float8CommTensor.from_torchao(torch.ones(4))
