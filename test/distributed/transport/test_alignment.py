"""NCCL moves bytes one at a time unless each rank's part starts on a multiple of 16."""

from contextlib import contextmanager
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import wiretap
from ranks import ON_GLOO, on_ranks, topology
from support import assert_equal, assert_near, randn, rounded
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import float8comm.distributed as dist8
from float8comm import Float8CommConfig, Float8CommTensor, quantize_

pytestmark = [
    pytest.mark.route(part="transport"),
    pytest.mark.skipif(ON_GLOO, reason="gloo copies any bytes equally fast"),
]


@contextmanager
def only_aligned_parts():
    with wiretap.recording() as calls:
        yield
    assert calls
    for call in calls:
        if call.name in ("all_gather", "reduce_scatter"):
            starts = [call.form.nbytes / call.form.tensors / call.group.size()]
        else:
            sides = call.sent, call.received
            starts = [n for side in sides for n in accumulate(list(side.values())[:-1])]
        assert not any(start % 16 for start in starts), call


@on_ranks(4)
def test_odd_sizes():
    every = [randn(4, 1001, seed=rank, dtype=torch.bfloat16) for rank in range(4)]
    x, total = every[dist.get_rank()], sum(x.float() for x in every)
    for nodes in [0] * 4, [0, 0, 1, 1]:
        with topology(nodes), only_aligned_parts():
            dist8.all_gather_into_tensor(x.new_empty(16, 1001), x)
            dist8.all_to_all_single(torch.empty_like(x), x)
            dist8.reduce_scatter_tensor(part := torch.empty_like(x[0]), x)
            dist8.all_reduce(summed := x.clone())
        assert_near(part, total[dist.get_rank()]), assert_near(summed, total)


@on_ranks(4)
def test_a_bucket_of_odd_parameters():
    model = nn.Sequential(nn.Linear(33, 35), nn.Linear(35, 7))
    quantize_(model, Float8CommConfig())
    with topology([0, 0, 1, 1]):
        wrapped = DDP(model)
        loss = wrapped(torch.ones(33)).sum()
        with only_aligned_parts():
            loss.backward()
    assert_near(model[1].bias.grad, torch.ones(7))


@on_ranks(4)
def test_the_subclass():
    every, group = [randn(4, 35, seed=rank) for rank in range(4)], dist.group.WORLD
    own = Float8CommTensor.from_hp(every[rank := dist.get_rank()])
    with only_aligned_parts():
        gathered = funcol.all_gather_tensor(own, 0, group).dequantize()
        exchanged = funcol.all_to_all_single(own, None, None, group).dequantize()
        funcol.all_reduce(own, "sum", group).dequantize()
    assert_equal(gathered, rounded(torch.cat(every)))
    assert_equal(exchanged, rounded(torch.stack([x[rank] for x in every])))


@on_ranks(4)
def test_stored_weights():
    layer = nn.Linear(16, 8, bias=False).requires_grad_(False)  # a shard has 8 bytes of scales
    expected = rounded(layer.weight).T
    quantize_(layer, Float8CommConfig(store_frozen=True, emulate=True, grad_format=None))
    fully_shard(layer)
    with only_aligned_parts():
        assert_near(layer(torch.eye(16)), expected, 1e-6)
