"""Ranks that disagree, stall or die get an error. Nothing hangs, and nothing is left behind."""

import gc
import os
import signal
import threading
import time
import weakref
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from llama import Llama
from parameterized import parameterized
from ranks import measured, on_own_ranks, on_ranks
from support import assert_equal, assert_near, each, expand, gather
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from training import shard, step, twins

import float8comm.distributed as dist8
from float8comm import (
    DelayedScaling,
    Float8CommConfig,
    Float8CommTensor,
    PerTensor,
    WireFormat,
    codec,
    quantize_,
)
from float8comm.distributed.interception import rules
from float8comm.distributed.transport.gloo import GlooTransport, Signatures

pytestmark = pytest.mark.off_route

E5M2 = WireFormat(torch.float8_e5m2)
GROUP_TIMEOUT = 4


@parameterized.expand(
    [
        (shard, {"granularity": PerTensor()}, "weight_format.*PerRow.*PerTensor"),
        (shard, {"weight_format": None}, "weight_format.*rank 1 has None"),
        (shard, {"grad_format": E5M2}, "grad_format.*e5m2"),
        (shard, {"error_feedback": True}, "error_feedback.*False.*True"),
        (DDP, {"grad_format": None}, "grad_format.*rank 1 has None"),
        (DDP, {"seed": 7}, "seed.*0.*7"),
    ]
)
def test_configs_that_differ(wrap, options, message):
    assert on_own_ranks(differ, wrap, options, message) == [0, 0]


def differ(wrap, options, message):
    config = Float8CommConfig(**(options if dist.get_rank() else {}))
    model = wrap(twins(Llama(32, 1), config)[1])
    with pytest.raises((ValueError, RuntimeError), match=f"ranks disagree on {message}"):
        step(model)
    dist.barrier()


@on_ranks(2)
def test_the_debug_setting_checks_each_call():
    rank, x = dist.get_rank(), torch.ones(8)
    format = [WireFormat(), E5M2][rank]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOAT8COMM_DEBUG", "1")
        for call, message in [
            (lambda: dist8.all_reduce(x, format=format), "format.*e5m2"),
            (lambda: dist8.all_reduce(x[rank:]), r"shape.*\(8,\).*\(7,\)"),
            (lambda: dist8.all_reduce(x, [dist.ReduceOp.SUM, dist.ReduceOp.AVG][rank]), "op.*avg"),
            (lambda: dist8.broadcast(x, rank), "src"),
            (lambda: dist8.broadcast(x, 0) if rank else dist8.all_reduce(x), "the call"),
            (
                lambda: dist8.all_to_all_single(x, x.clone(), [4, 4], [4 - rank, 4 + rank]),
                "the splits",
            ),
            (
                lambda: dist8.all_to_all_single(*torch.ones(2, 2 << rank, 4 >> rank)),
                "the shape after dimension 0",
            ),
        ]:
            with measured() as sent, pytest.raises(ValueError, match=f"disagree on {message}"):
                call()
            assert sent.traffic.bytes_sent == 0
        dist8.all_reduce(x)
        assert_equal(x, torch.full((8,), 2.0))
        if rank == 0:
            dist8.send(x, 1), dist8.send(x, 1)
        else:
            dist8.recv(x, 0)
            with pytest.raises(ValueError, match=r"disagree on a transfer.*e5m2"):
                dist8.irecv(x, 0, format=format).wait()


def step_in_the_context(model):
    with dist8.compress_collectives(None, min_bytes=0):
        step(model)


def lose_a_rank(call, fate):
    x = torch.ones(1 << 23)
    models = {"fsdp": shard, "ddp": DDP}
    model = models[call](twins(Llama(64, 1))[1]) if call in models else None
    calls = {
        "blocking": lambda: dist8.all_reduce(x),
        "asynchronous": lambda: [dist8.all_reduce(x, async_op=True) for _ in range(3)][-1].wait(),
        "future": lambda: dist8.all_reduce(x, async_op=True).get_future().wait(),
        "receive": lambda: dist8.irecv(x, 1).wait(),
    }
    if call == "ddp in the context":  # its reducer reads in C++ the work that we pass on
        model = DDP(Llama(64, 1))
        calls[call] = partial(step_in_the_context, model)
    run = calls.get(call, lambda: step(model))
    if call == "ddp in the context":
        run()  # DDP's second step agrees on its buckets
    if call != "receive":
        run()
    dist.barrier()
    if dist.get_rank() == 1:
        # In the middle of a collective. A small model's would be over with its first message.
        step_in_it = (Signatures, "send") if model else (GlooTransport, "post")
        setattr(*step_in_it, lambda *_: os.kill(os.getpid(), fate))
        os.kill(os.getpid(), fate) if call in ("receive", "ddp in the context") else run()
        return
    started = time.monotonic()
    with pytest.raises(RuntimeError):
        run()
    assert time.monotonic() - started < 2 * GROUP_TIMEOUT  # one timeout, not one for each chunk


CALLS = ["blocking", "asynchronous", "future", "receive", "fsdp", "ddp", "ddp in the context"]


@pytest.mark.parametrize("call", CALLS)
def test_a_rank_that_dies(call):
    codes = on_own_ranks(lose_a_rank, call, signal.SIGKILL, survivors=1, timeout=GROUP_TIMEOUT)
    assert codes == [0]


@expand(each("ddp in the context"), slow=each(*(c for c in CALLS if c != "ddp in the context")))
def test_a_rank_that_stalls(call):
    codes = on_own_ranks(lose_a_rank, call, signal.SIGSTOP, survivors=1, timeout=GROUP_TIMEOUT)
    assert codes == [0]


def stall_after_a_new_timeout(call):
    x = torch.ones(1 << 16)
    dist8.set_topology(nodes=[0, 0, 1, 1] if call == "two levels" else None)
    calls = {"receive": lambda: dist8.recv(x, 3), "send": lambda: dist8.send(x, 3)}
    if call in ("repeated", "two levels"):
        dist8.all_reduce(x)
    dist.barrier()
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timedelta(seconds=2))
    if dist.get_rank() == 3:
        time.sleep(30)
    started = time.monotonic()
    with pytest.raises(RuntimeError):
        calls.get(call, lambda: dist8.all_reduce(x))()
    assert 1.5 < time.monotonic() - started < 10
    time.sleep(1)  # so that the others time out too, and do not see this one leave


@parameterized.expand(each("two levels", "first", "repeated", "receive", "send"))
@pytest.mark.slow
def test_a_timeout_that_is_set_later(call):
    backend = "strict" if call == "two levels" else "gloo"
    codes = on_own_ranks(stall_after_a_new_timeout, call, size=4, survivors=1, backend=backend)
    assert codes == [0]


def start_in_different_orders(kind):
    groups, order = (
        [dist.new_group(), dist.new_group()],
        [0, 1][:: -1 if dist.get_rank() % 2 else 1],
    )
    if kind == "ddp":
        first, second = (DDP(twins(torch.nn.Linear(256, 256))[1], process_group=g) for g in groups)
        second(first(torch.ones(256))).sum().backward()
        assert_near(second.module.bias.grad, torch.ones(256), 1e-6)
        return
    tensors, results = torch.ones(2, 1 << 16), {}
    for i in order:
        if kind == "plain":
            results[i] = dist8.all_reduce(tensors[i], group=groups[i], async_op=True)
        else:
            results[i] = gather(Float8CommTensor.from_hp(tensors[i], WireFormat()), 0, groups[i])
        time.sleep(0.2)  # so that its worker is waiting in the store
    for result in results.values():
        result.wait()
    if kind == "plain":
        assert (tensors == 4).all()
    else:
        assert all(result.dequantize().sum() == 4 << 16 for result in results.values())


@parameterized.expand(each("plain", "subclass", "ddp"))
def test_first_calls_on_two_groups_in_different_orders(kind):
    assert on_own_ranks(start_in_different_orders, kind, size=4, timeout=20) == [0] * 4


@on_ranks(2)
def test_a_barrier_covers_earlier_calls():
    for async_op in False, True:
        dist8.all_reduce(x := torch.ones(1 << 22), async_op=True)
        if work := dist.barrier(async_op=async_op):
            work.wait()
        assert x[-1] == 2 and (x == 2).all()


@on_ranks(2)
def test_a_group_works_after_its_ranks_fail_to_encode():
    def fail(*_):
        raise MemoryError

    x = torch.ones(1000)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(codec.select(x), "encode", fail)
        dist8.all_reduce(x)
    dist8.all_reduce(x)
    assert (x == 2).all()


@on_ranks(4, gloo_only="NCCL cannot tell")
def test_sizes_that_differ():
    rank, ones = dist.get_rank(), torch.ones
    for short, numel in (990, 1000), (999, 1000), (0, 1000), (100_000, 3_000_000):
        n = short if rank == 3 else numel
        for call in (
            lambda n: dist8.all_reduce(ones(n)),
            lambda n: dist8.all_reduce(ones(n), async_op=True).wait(),
            lambda n: dist8.all_gather_into_tensor(ones(4 * n), ones(n)),
            lambda n: dist8.reduce_scatter_tensor(ones(n), ones(4 * n)),
            lambda n: dist8.all_to_all_single(ones(4 * n), ones(4 * n)),
            lambda n: dist8.broadcast(ones(n), 0),
        ):
            other = short + numel - n
            with pytest.raises(ValueError, match=f"has {n} elements where rank . has {other}"):
                call(n)
    with pytest.raises(ValueError, match="another format"):
        dist8.all_reduce(ones(1000), format=E5M2 if rank == 3 else WireFormat())
    dist8.all_reduce(x := ones(1000))  # and the group still works
    assert_near(x, 4 * ones(1000), 1e-6)


def send_another_size(numel):
    if dist.get_rank():
        work = dist8.isend(torch.ones(numel), 0)  # noqa: F841  (gloo drops a send that nothing holds)
    else:
        with pytest.raises(ValueError, match=f"sends {numel} elements, and rank 0 expects 1000"):
            dist8.recv(torch.ones(1000), 1)
    dist.barrier()


@parameterized.expand(each(990, 999, 5000))
def test_a_transfer_of_another_size(numel):
    assert on_own_ranks(send_another_size, numel) == [0, 0]


def leave_nothing(wrap):
    group, x = dist.new_group(), torch.ones(1 << 20)
    dist8.all_reduce(x, group=group, async_op=True).wait()
    config = Float8CommConfig(grad_scaling=DelayedScaling(), error_feedback=True)
    model = wrap(twins(Llama(32, 1), config)[1])
    step(model, torch.optim.SGD(model.parameters(), 0.1))
    dist8.all_reduce(x, group=group, async_op=True)  # nobody waits for this one
    watched = [weakref.ref(found) for found in (group, x, next(model.parameters()))]
    dist.destroy_process_group()
    del group, x, model
    for thread in threading.enumerate():
        if thread.name == "float8comm":
            thread.join(10)
    gc.collect(), gc.collect()  # DDP's reducer, which goes in the first, hides its hook's state
    assert [thread.name for thread in threading.enumerate()] == ["MainThread"]
    assert [found() is None for found in watched] == [True] * 3


@parameterized.expand(each(shard, DDP))
def test_nothing_outlives_the_process_group(wrap):
    assert on_own_ranks(leave_nothing, wrap) == [0, 0]


@on_ranks(2)
def test_what_cannot_be_compressed_is_refused_at_set_up():
    mesh = init_device_mesh("cpu", (2,))
    for set_up in (
        lambda layer: parallelize_module(layer, mesh, dist8.Float8CommColwiseParallel()),
        lambda layer: dist8.Float8CommPipelineStage(layer, dist.get_rank(), 2, "cpu"),
    ):
        with pytest.raises(TypeError, match=r"weight has dtype torch\.float64"):
            set_up(torch.nn.Linear(4, 4).double())


@on_ranks(2)
def test_the_first_fsdp_is_refused():
    _, layer = twins(torch.nn.Linear(4, 4))
    with pytest.raises(ValueError, match="use fully_shard"):
        FullyShardedDataParallel(layer, device_id=torch.device("cpu"))
    model = FullyShardedDataParallel(torch.nn.Linear(4, 256), device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="use fully_shard"):
        quantize_(model, "fp8")
    with pytest.raises(ValueError, match=r"fully_shard.*fsdp\..*\.FullyShardedDataParallel has no"):
        dist8.compress_gradients(model)
    rules._warn_of_data_parallelism.cache_clear()
    with (
        pytest.warns(UserWarning, match="under the first FSDP, change to fully_shard"),
        dist8.compress_collectives(dist.group.WORLD, min_bytes=0),
    ):
        model(torch.ones(4)).sum().backward()
