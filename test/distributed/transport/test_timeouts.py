"""Every kind of ``Work`` treats a time-out as the backend's own does."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from ranks import on_own_ranks, on_ranks, signal_through_store, wait_in_store
from support import assert_near

import float8comm.distributed as dist8
from float8comm import Float8CommTensor

pytestmark = pytest.mark.off_route

LONG = timedelta(seconds=100)


def in_the_context(x, group):
    with dist8.compress_collectives(group, min_bytes=0):
        return dist.all_reduce(x, group=group, async_op=True)


def barrier(x, group):
    dist8.all_reduce(x, group=group, async_op=True)
    return dist.barrier(group, async_op=True)


def transfer(x, group):
    return (dist8.irecv, dist8.isend)[group.rank()](x, 1 - group.rank(), group)


def batch(x, group):
    op = dist.P2POp((dist.irecv, dist.isend)[group.rank()], x, 1 - group.rank(), group)
    return dist8.batch_isend_irecv([op])[0]


CALLS = {
    "stock": lambda x, group: dist.all_reduce(x, group=group, async_op=True),
    "drop-in": lambda x, group: dist8.all_reduce(x, group=group, async_op=True),
    "in the context": in_the_context,
    "subclass": lambda x, group: dist.all_reduce(x, group=group, async_op=True),
    "barrier": barrier,
    "transfer": transfer,
    "batch": batch,
}


def operand(kind, device):
    x = torch.full((16, 256), 1.0 + dist.get_rank(), device=device)
    return Float8CommTensor.from_hp(x) if kind == "subclass" else x


def finish_in_time(device):
    for kind, call in CALLS.items():
        x = operand(kind, device)
        if dist.get_rank() == 1:
            time.sleep(0.02)
        work = call(x, dist.group.WORLD)
        assert work.wait(LONG), kind
        if device == "cpu" or call not in (transfer, batch):  # whose decoding joins the stream
            assert work.is_completed(), kind
        if call not in (transfer, batch):
            work.get_future().wait()
        assert_near(x + 0, torch.full_like(x + 0, 2 if call in (transfer, batch) else 3), 1e-6)


@on_ranks(2)
def test_a_call_that_finishes_in_time():
    finish_in_time("cpu")


@pytest.mark.gpu
@on_ranks(2, backend="nccl")
def test_a_call_that_finishes_in_time_on_nccl():
    finish_in_time("cuda")


@on_ranks(2)
def test_a_peer_that_is_late():
    for kind in "drop-in", "in the context", "barrier", "transfer", "batch":
        if dist.get_rank() == 1:
            wait_in_store(f"{kind} has timed out")
        work = CALLS[kind](operand(kind, "cpu"), dist.group.WORLD)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=r"timed out"):
                work.wait(timedelta(milliseconds=10))
            signal_through_store(f"{kind} has timed out")
        work.wait()


@on_ranks(2)
def test_a_receive_may_wait_longer_than_its_group():
    dist.barrier()
    group, x = dist.new_group(), operand("transfer", "cpu")
    dist.distributed_c10d._set_pg_timeout(timedelta(milliseconds=50), group)
    time.sleep(0.3 * dist.get_rank())
    transfer(x, group).wait(LONG)
    assert_near(x, torch.full_like(x, 2), 1e-6)


def lose_a_peer(kinds, is_blocking):
    # Without the first, PyTorch's watchdog ends a process whose call has timed out.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = str(int(is_blocking))
    limit = timedelta(seconds=1)
    for kind in kinds:
        group = dist.new_group()
        CALLS[kind](x := operand(kind, "cuda"), group).wait()  # NCCL connects at the first call
        torch.cuda.synchronize()
        if dist.get_rank() == 1:
            wait_in_store(f"{kind} has timed out")
            continue
        if is_blocking:
            dist.distributed_c10d._set_pg_timeout(limit, group)
        started = time.monotonic()
        with pytest.raises(dist.DistBackendError):
            CALLS[kind](x, group).wait(*[] if is_blocking else [limit])
        assert 0.9 < time.monotonic() - started < 30, kind
        torch.cuda.synchronize()  # no kernel is left waiting
        signal_through_store(f"{kind} has timed out")
    os._exit(0)  # the groups are broken


@parameterized.expand([(list(CALLS), False), (["drop-in", "transfer"], True)])
@pytest.mark.gpu
def test_a_peer_that_is_gone_on_nccl(kinds, is_blocking):
    assert on_own_ranks(lose_a_peer, kinds, is_blocking, survivors=1, backend="nccl") == [0]
