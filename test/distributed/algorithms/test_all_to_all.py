"""Rows that carry their own scales, and the flat runs that other shapes keep."""

import math

import pytest
import torch
import torch.distributed as dist
import wiretap
from parameterized import parameterized
from ranks import ON_GLOO, on_ranks
from support import PER_ROW, assert_equal, assert_near, randn, rounded

import float8comm.distributed as dist8
from float8comm import PerGroup, WireFormat, track

pytestmark = [pytest.mark.route(part="collectives"), pytest.mark.route_on_every_torch]

# The rows from each rank to each. In the first, one rank sends nothing and one gets nothing.
SPLITS = [[[3, 0, 40], [0, 0, 0], [1, 0, 7]], [[0, 1, 0], [0, 0, 0], [0, 0, 0]], [[0] * 3] * 3]


def exchange(splits, row, format):
    """Returns the result, the exact one, and the bytes for each row that left this rank."""
    rank = dist.get_rank()
    sent, received = splits[rank], [each[rank] for each in splits]
    every = [randn(sum(each), *row, seed=r).split(each) for r, each in enumerate(splits)]
    expected = torch.cat([runs[rank] for runs in every])
    out = torch.full_like(expected, math.nan)
    with wiretap.recording() as calls, track() as traffic:
        dist8.all_to_all_single(out, torch.cat(every[rank]), received, sent, format=format)
    assert ON_GLOO or wiretap.bytes_by_destination(calls).total() == traffic.bytes_sent
    leaving = sum(sent) - sent[rank]
    assert leaving or not traffic.bytes_sent
    return out, expected, leaving and traffic.bytes_sent / leaving


@parameterized.expand(
    [
        ((256,), WireFormat(), 264),
        ((2, 128), WireFormat(), 264),
        ((4096,), PER_ROW, 4112),
        ((131,), PER_ROW, 136),
        ((3, 50), PER_ROW, 164),
    ]
)
@on_ranks(3)
def test_each_row_is_rounded_on_its_own(row, format, nbytes):
    for splits in SPLITS:
        out, expected, each = exchange(splits, row, format)
        assert_equal(out, rounded(expected, format) if len(expected) else expected)
        assert not each or (each <= nbytes + 32 if ON_GLOO else each == nbytes)


@parameterized.expand(
    [
        (WireFormat(torch.int4, PerGroup(32)), 0.13),
        (WireFormat(torch.int8, rotate=True), 0.01),
        (WireFormat(rounding="stochastic"), 0.05),
    ]
)
@on_ranks(3)
def test_rows_in_other_formats(format, limit):
    for splits in SPLITS:
        assert_near(*exchange(splits, (384,), format)[:2], limit)


@parameterized.expand([((),), ((8,),), ((200,),)])
@on_ranks(3)
def test_a_narrow_or_ragged_row_costs_nothing_extra(row):
    out, expected, each = exchange([[1024, 2048, 0]] * 3, row, WireFormat())
    assert_near(out, expected)
    assert each == math.prod(row) * (1 + 4 / 128)


@on_ranks(3)
def test_ranks_agree_when_one_passes_a_flat_tensor_to_pytorch():
    rank, splits = dist.get_rank(), SPLITS[0]
    sent, received = splits[rank], [each[rank] for each in splits]
    x, expected = randn(sum(sent), 256, seed=rank), torch.empty(sum(received), 256)
    dist.all_to_all_single(expected, x, received, sent)
    out = torch.empty_like(expected)
    with dist8.compress_collectives(None), track() as traffic:
        if rank == 0:
            dist.all_to_all_single(out.view(-1), x, [256 * n for n in received], sent)
        else:
            dist.all_to_all_single(out, x.view(-1) if rank == 1 else x, received, sent)
    assert_equal(out, rounded(expected, WireFormat()) if len(expected) else expected)
    assert list(traffic.operations) == ["all_to_all"]
