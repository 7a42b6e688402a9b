"""Inputs and comparisons that many tests share."""

import pytest
import torch
import torch.distributed._functional_collectives as funcol
from hypothesis import given, settings
from hypothesis import strategies as st

from float8comm import Float8CommTensor, PerGroup, PerRow, PerTensor, WireFormat, codec
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
GRANULARITIES = [PerTensor(), PerRow(), PerGroup(16)]
PER_ROW = WireFormat(granularity=PerRow())


def each(*values):
    return [(value,) for value in values]


def expand(quick, *, slow):
    """As ``parameterized.expand``, with further cases that only ``make test-slow`` runs."""
    marked = [pytest.param(case, marks=pytest.mark.slow) for case in slow]

    def decorate(body):
        @pytest.mark.parametrize("case", [*map(pytest.param, quick), *marked])
        def test(case):
            body(*case)

        test.pytestmark += getattr(body, "pytestmark", [])
        return test

    return decorate


def for_examples(count, check, *strategies):
    """Calls ``check`` on so many of hypothesis's examples, which are the same in every run."""
    options = settings(deadline=None, derandomize=True, max_examples=count, database=None)
    options(given(st.tuples(*strategies))(lambda drawn: check(*drawn)))()


def randn(*shape, seed, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(torch.get_default_device(), dtype)


def rounded(x, format=PER_ROW):
    return Float8CommTensor.from_hp(x.detach(), format).dequantize()


def rounded_flat(x):
    """As the drop-in calls round one rank's part by default."""
    return rounded(x.reshape(-1), WireFormat()).view(x.shape)


def through_codec(x, format):
    """Rounds a tensor as one segment of a message."""
    layout, flat = Layout.packed([Segment.of(x.shape, format, x.dtype, x.device)]), x.reshape(1, -1)
    codec.decode(layout, codec.encode(layout, flat), out := torch.empty_like(flat))
    return out.view(x.shape)


def gather(x, dim, group):
    return getattr(funcol, "all_gather_single", funcol.all_gather_tensor)(x, dim, group)


def error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def assert_near(actual, expected, limit=0.045):
    assert actual.shape == expected.shape, f"{actual.shape} is not {expected.shape}"
    assert error(actual, expected) <= limit, f"relative error {error(actual, expected)} > {limit}"


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_between(value, low, high):
    assert low <= value <= high, f"{value} is not between {low} and {high}"


def assert_same_bits(found, expected):
    """Compares two dicts of tensors."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        bits = (t.detach().cpu().reshape(-1).view(torch.uint8) for t in (found[name], tensor))
        assert torch.equal(*bits), name
