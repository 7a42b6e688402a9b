"""The test backend fails on each of the things that it is there to catch."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from ranks import on_own_ranks, on_ranks, signal_through_store, wait_in_store
from strict_backend import RuleBroken

import float8comm.distributed as dist8

pytestmark = [pytest.mark.off_route, pytest.mark.same_on_any_torch]


def tagged(rank, x):
    dist.isend(x, 1 - rank, tag=1)


def empty(rank, x):
    dist.all_reduce(x[:0])


def empty_transfer(rank, x):
    dist.irecv(x[:0], 0) if rank else dist.isend(x[:0], 1)


def unequal(rank, x):
    dist.all_reduce(x[rank:])


def unequal_splits(rank, x):
    dist.all_to_all_single(x.clone(), x, [4, 4], [3 + rank, 5 - rank])


def unequal_transfer(rank, x):
    dist.irecv(x[1:], 0) if rank else dist.isend(x, 1)


def another_call(rank, x):
    dist.broadcast(x, 0) if rank else dist.all_reduce(x)


def another_order(rank, x):
    """Stock gloo would finish these."""
    for group in [dist.new_group(), dist.new_group()][:: -1 if rank else 1]:
        dist8.all_reduce(x, group=group, async_op=True)


def in_another_order(rank, *calls):
    for call in calls[:: -1 if rank else 1]:
        call()


def gathers_on_two_groups(rank, x):
    into = None if rank else [x.clone(), x.clone()]
    groups = dist.new_group(), dist.new_group()
    in_another_order(rank, *(partial(dist.gather, x, into, 0, g, async_op=True) for g in groups))


def barriers_on_two_groups(rank, x):
    groups = dist.new_group(), dist.new_group()
    dist8.all_reduce(x, async_op=True).wait()  # which gives barriers a hook of float8comm's
    in_another_order(rank, *(partial(dist.barrier, group, async_op=True) for group in groups))


def sum_and_max(rank, x):
    ops = dist.ReduceOp.SUM, dist.ReduceOp.MAX
    in_another_order(rank, *(partial(dist.all_reduce, x, op) for op in ops))


def a_send_and_an_all_reduce(rank, x):
    transfer = partial(dist.irecv if rank else dist.isend, x.clone(), 1 - rank)
    in_another_order(rank, transfer, partial(dist.all_reduce, x))


def both_receive_first(rank, x):
    dist.irecv(x.clone(), 1 - rank), dist.isend(x, 1 - rank)


def levels_in_another_order(rank, x):
    """An all-gather crosses the network first, and a reduce-scatter last."""
    dist8.set_topology(nodes=[0, 0, 1, 1])
    dist8.all_gather_into_tensor(x, x[:2].clone())
    dist8.all_gather_into_tensor(x, x[:2].clone()) if rank in (
        0,
        3,
    ) else dist8.reduce_scatter_tensor(x[:2], x)


def breaks(call, message):
    with pytest.raises(RuleBroken, match=message):
        call(dist.get_rank(), torch.ones(8))
    signal_through_store(f"caught {dist.get_rank()}")
    for rank in range(dist.get_world_size()):
        wait_in_store(f"caught {rank}")
    os._exit(0)  # gloo would wait for the calls that never match


@parameterized.expand(
    [
        (tagged, "no tags", 2),
        (empty, "empty message", 2),
        (empty_transfer, "empty message", 2),
        (unequal, "sizes, roots or ops differ", 2),
        (sum_and_max, "sizes, roots or ops differ", 2),
        (unequal_splits, "but expects", 2),
        (unequal_transfer, "meets one of", 2),
        (another_call, "wrong order", 2),
        (another_order, "wrong order across communicators", 2),
        (gathers_on_two_groups, "wrong order across communicators", 2),
        (barriers_on_two_groups, "wrong order across communicators", 2),
        (a_send_and_an_all_reduce, "wrong order across communicators", 2),
        (both_receive_first, "wrong order across communicators", 2),
        (levels_in_another_order, "wrong order across communicators", 4),
    ]
)
def test_it_fails_on(call, message, size):
    assert (
        on_own_ranks(breaks, call, message, size=size, timeout=20, backend="strict") == [0] * size
    )


@on_ranks(2, backend="strict")
def test_a_batch_may_receive_first():
    rank, x = dist.get_rank(), torch.zeros(8)
    ops = [dist.P2POp(dist.irecv, x, 1 - rank), dist.P2POp(dist.isend, x + rank + 1, 1 - rank)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert (x == 2 - rank).all()
