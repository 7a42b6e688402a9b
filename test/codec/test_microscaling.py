"""MXFP8 and NVFP4 beside torchao's, and MXFP8 in a ``Float8CommTensor``."""

import copy
import io
import json

import pytest
import torch
from parameterized import parameterized
from support import FLOATS, assert_between, assert_equal, each, error, randn, through_codec
from torchao.core.config import config_from_dict, config_to_dict
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from float8comm import (
    MXFP8,
    NVFP4,
    DelayedScaling,
    Float8CommConfig,
    Float8CommTensor,
    PerGroup,
    WireFormat,
)
from float8comm.codec.segment import Segment
from float8comm.format import format_named, name_of

pytestmark = pytest.mark.one_process

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def to_mx(x, **options):
    return MXTensor.to_mx(x, E4M3, 32, ScaleCalculationMode.RCEIL, **options)


def mx(x):
    return Float8CommTensor.from_hp(x, MXFP8)


def assert_same_bytes(ours, theirs):
    assert ours.scale.dtype == theirs.scale.dtype == E8M0
    for name in "qdata", "scale":
        assert torch.equal(*(getattr(t, name).view(torch.uint8) for t in (ours, theirs))), name


def test_mxfp8_has_torchaos_codes_and_scales():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    every = every[every.isfinite()]
    as_maxima = every[:, None] * torch.linspace(-1, 1, 32).bfloat16()
    sizes = 2.0 ** torch.arange(-135, 121)[:, None]
    for x in every.view(-1, 32), as_maxima, randn(256, 256, seed=0) * sizes:
        assert_same_bytes(ours := mx(x), theirs := to_mx(x))
        expected = theirs.dequantize()
        assert_equal(ours.dequantize(), expected.nan_to_num())
        assert_equal(through_codec(x, MXFP8), ours.dequantize())
    assert to_mx(as_maxima).dequantize().isinf().any()  # which is where the two differ


def test_nvfp4_has_torchaos_error():
    x = randn(256, 1024, seed=0, dtype=torch.bfloat16)
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    assert_between(error(through_codec(x, NVFP4), x) / error(theirs.dequantize(), x), 0.98, 1.02)


def test_sizes():
    for format, low, high in (MXFP8, 0.515, 0.52), (NVFP4, 0.281, 0.287):
        for shape in (2048, 2048), (100, 333):
            segment = Segment.of(shape, format, torch.bfloat16, torch.device("cpu"))
            assert_between(segment.nbytes / (2 * segment.numel), low, high)


@parameterized.expand([(format, dtype) for format in (MXFP8, NVFP4) for dtype in FLOATS])
def test_finite_stays_finite_zero_stays_zero_and_overflow_shows(format, dtype):
    x = randn(4, 2048, seed=0, dtype=dtype)
    x[0, :2] = torch.tensor([1, -1], dtype=dtype) * torch.finfo(dtype).max
    x[1, ::3], x[2, 5], x[3, 5] = 0, torch.inf, torch.nan
    found = through_codec(x, format)
    assert found[:2].isfinite().all() and not found[2:, 5].isfinite().any()
    assert error(found[0, :2], x[0, :2]) < 1e-6 and not found[1, ::3].any()


def test_a_value_that_fp16_cannot_hold_does_not_saturate():
    assert mx(torch.full((32,), 1e5)).dequantize(torch.float16).isinf().all()


def test_to_and_from_torchao():
    theirs = to_mx(x := randn(128, 128, seed=0, dtype=torch.bfloat16))
    ours = Float8CommTensor.from_torchao(theirs)
    assert ours.qdata.data_ptr() == theirs.qdata.data_ptr() and ours.dtype == x.dtype
    assert_same_bytes(ours, theirs), assert_same_bytes(mx(x).to_torchao(), theirs)
    assert_same_bytes(Float8CommTensor.from_torchao(to_mx(x, is_swizzled_scales=True)), theirs)
    assert_equal(Float8CommTensor.from_torchao(theirs.t()).dequantize(), theirs.dequantize().T)
    assert_equal(ours.T.to_torchao().dequantize(), theirs.dequantize().T)
    assert_equal(ours[3:9, 32:96].to_torchao().dequantize(), theirs.dequantize()[3:9, 32:96])
    column = mx(x[0])[:, None]
    assert_same_bytes(Float8CommTensor.from_torchao(column.to_torchao()), column)
    for cut in ours[:, 8:72], mx(x[:, :40]):
        with pytest.raises(ValueError, match="whole blocks of 32"):
            cut.to_torchao()
    with pytest.raises(ValueError, match="only MXFP8 fits"):
        Float8CommTensor.from_torchao(MXTensor.to_mx(x, torch.float8_e5m2, 32))


def saved_and_loaded(t):
    torch.save(t, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


OPERATIONS = {
    "transpose": lambda t: t.transpose(0, 2).contiguous(),
    "slice": lambda t: t[1:, ::2, 5:60],
    "select": lambda t: t[..., 33],
    "reshape": lambda t: t.reshape(6, -1),
    "cat": lambda t: torch.cat([t, t[..., :7], t], 2),
    "stack": lambda t: torch.stack([t, t]),
    "pad": lambda t: torch.nn.functional.pad(t, (0, 40, 0, 1)),
    "index_select": lambda t: t.index_select(1, torch.tensor([3, 0])),
    "expand": lambda t: t[:1].expand(3, -1, -1),
    "empty": lambda t: t[:0].clone(),
    "copy": lambda t: t.clone().zero_().copy_(t),
    "copy of values": lambda t: t.clone().zero_().copy_(t + 0),
    "zero": lambda t: t.clone().zero_(),
    "deepcopy": copy.deepcopy,
    "save": saved_and_loaded,
}


@parameterized.expand(each(*OPERATIONS))
def test_it_stays_mxfp8_with_the_same_values(name):
    for width in 96, 75:
        t = mx(randn(3, 4, width, seed=0) * 10.0 ** torch.arange(4)[:, None])
        found = OPERATIONS[name](t)
        assert found.scale.dtype == E8M0
        assert_equal(found.dequantize(), OPERATIONS[name](t.dequantize()))


def test_mxfp8_beside_other_fp8():
    ours, other = mx(x := randn(4, 64, seed=0)), Float8CommTensor.from_hp(x)
    assert_equal(torch.cat([ours, other]), torch.cat([ours.dequantize(), other.dequantize()]))
    assert_same_bytes(ours.clone().copy_(other), mx(other.dequantize()))
    assert_equal(ours / 4, ours.dequantize() / 4)


@pytest.mark.slow
def test_it_compiles():
    def halves(x):
        return torch.cat([mx(x)[2:], mx(x)[:2]])

    x = randn(4, 64, seed=0)
    assert_same_bytes(torch.compile(halves, fullgraph=True)(x), halves(x))


def test_formats_are_named_and_saved():
    config = Float8CommConfig(weight_format=MXFP8, grad_format=NVFP4)
    assert config_from_dict(json.loads(json.dumps(config_to_dict(config)))) == config
    assert [format_named(name_of(format)) for format in (MXFP8, NVFP4)] == [MXFP8, NVFP4]
    assert WireFormat(E4M3, PerGroup(32)) != MXFP8


def test_other_combinations_are_refused():
    for format, change in (
        (MXFP8, {"granularity": PerGroup(64)}),
        (MXFP8, {"dtype": torch.float8_e5m2}),
        (MXFP8, {"rotate": True}),
        (NVFP4, {"scale_dtype": torch.float32}),
        (NVFP4, {"rounding": "stochastic"}),
    ):
        with pytest.raises(ValueError, match=r"only as float8comm\.MXFP8 and float8comm\.NVFP4"):
            WireFormat(**vars(format) | change)
    with pytest.raises(ValueError, match="one scale"):
        Float8CommConfig(grad_format=MXFP8, grad_scaling=DelayedScaling())
    with pytest.raises(ValueError, match="holds unrotated FP8"):
        Float8CommTensor.from_hp(torch.ones(16), NVFP4)
