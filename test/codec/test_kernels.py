import os
import sys
import warnings
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from kernel_cases import (
    CODE_TYPES,
    MICRO_TYPES,
    block_cases,
    cases,
    check,
    check_blocks,
    check_every_value_and_code,
    check_narrowing,
    check_other_types_bytes,
    micro_cases,
    on_each_instruction_set,
)
from parameterized import parameterized
from support import FLOATS, FP8, assert_between, assert_equal, each, error, randn

from float8comm import PerGroup, PerRow, WireFormat, codec
from float8comm.codec import native, reference
from float8comm.codec.layout import Layout
from float8comm.codec.rounding import Rounding
from float8comm.codec.segment import Segment

pytestmark = [pytest.mark.same_on_any_torch, pytest.mark.one_process]

EXAMPLES = int(os.environ.get("KERNEL_EXAMPLES", 400))


def round_trip(x, format, seed=0):
    layout = Layout.packed(
        [Segment.of(x.shape, format, x.dtype, x.device, groups_cross_rows=False)]
    )
    message = codec.encode(layout, x.reshape(1, -1), rounding=Rounding(seed))
    codec.decode(layout, message, out := x.new_empty(1, x.numel()))
    return out.view(x.shape)


@settings(deadline=None, derandomize=True, max_examples=EXAMPLES, database=None)
@given(cases())
def test_c_matches_the_reference(case):
    on_each_instruction_set(lambda: check(native, *case))


@settings(deadline=None, derandomize=True, max_examples=EXAMPLES // 2, database=None)
@given(block_cases())
def test_blocks_in_c(case):
    on_each_instruction_set(lambda: check_blocks(native, *case))


@settings(deadline=None, derandomize=True, max_examples=EXAMPLES // 4, database=None)
@given(micro_cases())
def test_mxfp8_and_nvfp4_in_c(case):
    on_each_instruction_set(lambda: check(native, *case))


def test_uncompressed_segments_keep_their_bits():
    check_other_types_bytes(native), check_other_types_bytes(reference)


def test_narrowing_to_bf16_keeps_finite_values_finite():
    on_each_instruction_set(lambda: check_narrowing(native))


def test_a_block_has_the_scale_of_its_largest_value():
    x = randn(200, 300, seed=0)
    codes, scales = codec.quantize(Segment.blocked(x.numel(), 300, (128, 128), FP8[0]), x)
    blocks = [block for band in x.split(128) for block in band.split(128, 1)]
    assert_equal(scales, torch.stack([block.abs().max() / 448 for block in blocks]))
    assert_equal(codes[128:, 256:].float(), (blocks[5] * (1 / scales[5])).to(FP8[0]).float())


@parameterized.expand(each(*CODE_TYPES, *MICRO_TYPES))
def test_every_value_and_code(code_type):
    on_each_instruction_set(lambda: check_every_value_and_code(native, code_type))


@parameterized.expand(each(torch.float8_e4m3fn, torch.int4))
def test_threads_change_nothing(code_type):
    numel, before = 3 * 70_001, torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        for row, group, rotate in (
            (numel, numel, False),
            (70_001, 127, False),
            (70_001, 128, True),
            (numel, 128, False),
        ):
            layout = Layout.packed([Segment.compressed(numel, row, group, code_type, rotate)])
            for limit in None, [2.0, 0, 0]:
                check(native, layout, randn(3, numel, seed=0), limit=limit)
        for block in (128, 128), (1, 128):
            layout = Layout.packed([Segment.blocked(700 * 300, 300, block, FP8[0])])
            check_blocks(native, layout, *randn(2, 2, layout.numel, seed=0))
    finally:
        torch.set_num_threads(before)


@parameterized.expand(each(*FLOATS))
def test_the_default_format_at_every_magnitude(dtype):
    """It has loops of its own, which leave a short last group to the general ones."""
    numel = 128 * 300 + 70
    values = randn(3, numel, seed=0) * torch.logspace(-44, 38, numel)
    values[:, 5000:6000] *= torch.logspace(0, -7, 100).repeat(10)  # down to the subnormal codes
    values[0, 700], values[2, 7000], values[2, 9000], values[1, 256:384] = (
        torch.inf,
        torch.nan,
        -0.0,
        0,
    )
    values.view(torch.int32)[2, 20_000] = 0x7FFFFFFF
    for group in 64, 128, 1280:
        layout = Layout.packed([Segment.compressed(numel, numel, group, torch.float8_e4m3fn)])
        for own_at in range(3):
            on_each_instruction_set(partial(check, native, layout, values.to(dtype), own_at))


def test_bytes_of_each_type():
    x = torch.empty(1024, 1024)
    for dtype, bytes_each in (None, 1), (torch.int8, 1), (torch.int4, 0.5):
        assert Segment.of(x.shape, WireFormat(dtype), x.dtype, x.device).nbytes == x.numel() * (
            bytes_each + 4 / 128
        )


def test_integers_of_any_length_are_exact():
    for dtype, largest in (torch.int8, 127), (torch.int4, 7):
        for length in 1, 2, 7, 35, 301:
            x = torch.randint(-largest, largest + 1, (3, length)).float()
            x[:, 0] = -largest
            assert_equal(round_trip(x, WireFormat(dtype, PerRow())), x)


@parameterized.expand(each(*CODE_TYPES))
def test_finite_stays_finite_and_zero_stays_zero(code_type):
    for options in {}, {"rotate": True}, {"rounding": "stochastic"}:
        format = WireFormat(code_type, PerGroup(32), **options)
        for dtype in FLOATS:
            x = (randn(4, 50, seed=0).sign() * torch.finfo(dtype).max).to(dtype)
            x[1], x[2, 40] = 0, torch.inf
            y = round_trip(x, format)
            assert not y[1].any() and not y[2, 32:].isfinite().any()
            assert y.isfinite().sum() == x.numel() - 18


def test_rotation_spreads_outliers_and_spares_constants():
    rotated, plain = WireFormat(torch.int8, rotate=True), WireFormat(torch.int8)
    spiky, level = randn(64, 128, seed=0) ** 5, 1 + randn(64, 128, seed=0) / 50
    assert error(round_trip(spiky, rotated), spiky) < error(round_trip(spiky, plain), spiky) / 2
    assert error(round_trip(level, rotated), level) < 0.006


@parameterized.expand(each(*CODE_TYPES))
def test_stochastic_rounding_is_unbiased(code_type):
    x, format = randn(256, seed=0) ** 3, WireFormat(code_type, rounding="stochastic")
    draws = torch.stack([round_trip(x, format, seed) for seed in range(1600)])
    # Without bias, the mean of n draws has 1 / sqrt(n) of one draw's error.
    assert_between(error(draws.double().mean(0), x) / error(draws, x.expand_as(draws)), 0.01, 0.04)
    assert_equal(round_trip(x, format, 7), draws[7])


def test_sizes_are_checked_before_any_pointer_is_passed():
    layout = Layout.packed([Segment.compressed(256, 256, 128, torch.float8_e4m3fn)])
    values = torch.ones(2, 256)
    messages = codec.encode(layout, values)
    for call in (
        lambda: codec.encode(layout, values[:, :255]),
        lambda: codec.encode(layout, torch.ones(2, 512)[:, ::2]),
        lambda: codec.encode(layout, values, messages[:1]),
        lambda: codec.decode(layout, messages[:, :-1], values),
        lambda: codec.decode(layout, messages, values.long()),
        lambda: codec.decode_sum(layout, messages[:, None], values[:1], 3, 1.0, values[:1]),
    ):
        with pytest.raises(ValueError, match=r"expected|cannot"):
            call()


def test_choice_of_kernels(monkeypatch):
    x = torch.ones(1)
    monkeypatch.delenv("FLOAT8COMM_KERNELS", raising=False)
    assert codec.select(x) is native
    monkeypatch.setenv("FLOAT8COMM_KERNELS", "reference")
    assert codec.select(x) is reference
    monkeypatch.setenv("FLOAT8COMM_KERNELS", "fast")
    with pytest.raises(ValueError, match="fast"):
        codec.select(x)


@parameterized.expand([("native", "cpu"), ("triton", "cuda")])
def test_missing_kernels_warn_once(name, device_type):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setitem(sys.modules, f"float8comm.codec.{name}", None)
        codec._load.cache_clear()
        assert [codec._load("", device_type) for _ in range(2)] == [reference] * 2
    codec._load.cache_clear()
    assert len(caught) == 1 and "slower" in str(caught[0].message)


def test_triton_without_a_c_compiler_gives_way_to_the_reference(monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from triton.backends.nvidia.driver import CudaDriver

    monkeypatch.setattr(sys.modules["triton.runtime.driver"], "_create_driver", CudaDriver)
    for name in "PATH", "TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH":
        monkeypatch.setenv(name, str(tmp_path))
    for name in "_default", "_active":
        monkeypatch.setattr(triton.runtime.driver, name, None)
    monkeypatch.delenv("CC", raising=False)
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler.*reference"):
        assert codec._load.__wrapped__("", "cuda") is reference
