"""The manual's bounds on one value's error."""

import pytest
import torch
from support import randn, through_codec

from float8comm import MXFP8, NVFP4, WireFormat

pytestmark = pytest.mark.same_on_any_torch

BOUNDS = {
    "e4m3": (WireFormat(), lambda x, m, _: torch.maximum(x / 16, m / 450_000)),
    "e5m2": (WireFormat(torch.float8_e5m2), lambda x, m, _: torch.maximum(x / 8, m / 7e9)),
    "MXFP8": (MXFP8, lambda x, m, _: torch.maximum(x / 16, m / 225_000)),
    "int8": (WireFormat(torch.int8), lambda x, m, _: m / 254),
    "int4": (WireFormat(torch.int4), lambda x, m, _: m / 14),
    "NVFP4": (NVFP4, lambda x, m, top: m / 5 + top / 400_000),
}


def values():
    spread = torch.tensor([0, 1, 3, 8]).repeat(32)[:, None]
    groups = (
        (randn(128, 128, seed=2) * spread.roll(1, 0).clamp(max=5)).exp().repeat_interleave(16, 1)
    )
    return randn(128, 2048, seed=0) * (randn(128, 2048, seed=1) * spread).exp() * groups


@pytest.mark.parametrize("name", BOUNDS)
def test_no_value_passes_its_bound(name):
    (format, bound), x = BOUNDS[name], values()
    sizes = x.abs().view(128, -1, format.granularity.group_size)
    errors = (through_codec(x, format) - x).abs().view(sizes.shape)
    limits = bound(sizes, sizes.amax(2, keepdim=True), sizes.amax((1, 2), keepdim=True))
    assert 0.75 < (errors / limits).max() <= 1.0001


def test_no_rotated_group_passes_its_bound():
    x = values().view(-1, 128)
    errors = through_codec(x, WireFormat(torch.int8, rotate=True)) - x
    assert (errors.double().norm(dim=1) <= 0.045 * x.double().norm(dim=1)).all()
