"""The first level of a reduction that spans nodes."""

import pytest
import torch
import torch.distributed as dist
import wiretap
from parameterized import parameterized
from ranks import ON_GLOO, assert_same_on_all_ranks, on_ranks, topology
from support import FLOATS, assert_equal, assert_near, each, randn

import float8comm.distributed as dist8
from float8comm.distributed.algorithms import plans

pytestmark = [pytest.mark.route(part="collectives"), pytest.mark.route_on_every_torch]

AVG = dist.ReduceOp.AVG
REGULAR, INTERLEAVED, UNEQUAL = [0, 0, 0, 0, 1, 1, 1, 1], [0, 1] * 4, [0, 0, 0, 0, 0, 1, 1, 2]


def calls_in_node(calls, nodes):
    """The name of each, and how many tensors it has."""
    inside = [c for c in calls if len({nodes[r] for r in wiretap.global_ranks(c.group)}) == 1]
    return {(call.name, call.form and call.form.tensors) for call in inside}


@parameterized.expand(
    [
        (REGULAR, False, ("reduce_scatter", 1)),
        (INTERLEAVED, False, ("reduce_scatter", 1)),
        (REGULAR, True, ("all_to_all", None)),
        ([0] * 8, False, ("all_to_all", None)),
    ]
)
@on_ranks(8)
def test_the_backend_sums_unless_the_terms_are_compressed(nodes, compresses, expected):
    every = [randn(8, 4096, seed=rank, dtype=torch.bfloat16) for rank in range(8)]
    own, part = every[dist.get_rank()], torch.empty(4096, dtype=torch.bfloat16)
    with topology(nodes, compress_intra_node=compresses), wiretap.recording() as calls:
        dist8.reduce_scatter_tensor(part, own)
    assert_near(part, sum(x.float() for x in every)[dist.get_rank()], 0.04)
    if nodes != [0] * 8:
        assert 0.25 <= wiretap.bytes_leaving_node(calls, nodes) / own.nbytes <= 0.265
    if not ON_GLOO:
        assert calls_in_node(calls, nodes) == {expected}
        assert (calls[0].group.group_desc == "float8comm_exchange") == (expected[1] is None)


@parameterized.expand(each(REGULAR, INTERLEAVED, UNEQUAL))
@on_ranks(8)
def test_an_average_weighs_every_rank_alike_and_fits_in_fp16(nodes):
    """A constant survives rounding, so these are exact but for the dtype's own error."""
    for dtype in FLOATS:
        for value, mean in (1.0 + dist.get_rank(), 4.5), (60_000.0, 60_000.0):
            own = torch.full((8, 1001), value, dtype=dtype)
            with topology(nodes):
                dist8.reduce_scatter_tensor(part := torch.empty(1001, dtype=dtype), own, AVG)
                dist8.all_reduce(own, AVG)
            for result in part, own:
                assert_near(result, torch.full(result.shape, mean), 2 * torch.finfo(dtype).eps)
            assert_same_on_all_ranks(own)


@on_ranks(4)
def test_packing_changes_no_bit():
    results = []
    for packs in False, True:
        own = randn(4, 1 << 16, seed=dist.get_rank(), dtype=torch.bfloat16)
        with pytest.MonkeyPatch.context() as patch, topology([0, 0, 1, 1]):
            patch.setattr(plans, "packing_pays", lambda *_, packs=packs: packs)
            with wiretap.recording() as calls:
                dist8.reduce_scatter_tensor(part := torch.empty_like(own[0]), own)
                dist8.all_reduce(own)
        results.append((part, own))
        sums = {call.form.tensors for call in calls if call.name == "reduce_scatter"}
        assert ON_GLOO or sums == {1 if packs else 2}
    assert_equal(*results)
