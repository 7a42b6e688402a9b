"""The test backend fails on each of the things that it is there to catch."""

import os

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from ranks import on_own_ranks, signal_through_store, wait_in_store
from strict_backend import RuleBroken

import float8comm.distributed as dist8


def tagged(rank, x):
    dist.isend(x, 1 - rank, tag=1)


def empty(rank, x):
    dist.all_to_all_single(x.clone(), x, [8 * (1 - rank), 8 * rank], [8 * (1 - rank), 8 * rank])


def unequal(rank, x):
    dist.all_reduce(x[rank:])


def unequal_splits(rank, x):
    dist.all_to_all_single(x.clone(), x, [4, 4], [3 + rank, 5 - rank])


def unequal_transfer(rank, x):
    work = dist.isend(x, 1 - rank)  # noqa: F841  (gloo drops a send that nothing holds)
    signal_through_store(f"sent {rank}")
    wait_in_store(f"sent {1 - rank}")
    dist.irecv(x[1:], 1 - rank)


def another_call(rank, x):
    dist.broadcast(x, 0) if rank else dist.all_reduce(x)


def another_order(rank, x):
    """Stock gloo would finish these."""
    for group in [dist.new_group(), dist.new_group()][:: -1 if rank else 1]:
        dist8.all_reduce(x, group=group, async_op=True)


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
        (unequal, "sizes and roots differ", 2),
        (unequal_splits, "but expects", 2),
        (unequal_transfer, "meets one of", 2),
        (another_call, "wrong order", 2),
        (another_order, "wrong order across communicators", 2),
        (levels_in_another_order, "wrong order across communicators", 4),
    ]
)
def test_it_fails_on(call, message, size):
    assert (
        on_own_ranks(breaks, call, message, size=size, timeout=20, backend="strict") == [0] * size
    )
