"""Ranks that disagree, stall or die get an error. Nothing hangs, and nothing is left behind."""

import gc
import os
import signal
import tempfile
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from llama import Llama
from parameterized import parameterized
from ranks import context, join_world, measured, on_ranks
from support import assert_equal, each
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from training import shard, step, twins

import float8comm.distributed as dist8
from float8comm import DelayedScaling, Float8CommConfig, PerTensor, WireFormat
from float8comm.distributed.transport import base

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
    assert run_to_the_end(differ, wrap, options, message) == [0, 0]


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


def run_to_the_end(body, *args, survivors=2, timeout=60):
    """On two ranks of their own. Returns the exit codes of the first ``survivors``."""
    with tempfile.TemporaryDirectory() as directory:
        ranks = [
            context.Process(target=_joined, args=(rank, directory, timeout, body, args))
            for rank in range(2)
        ]
        for process in ranks:
            process.start()
        for process in ranks[:survivors]:
            process.join(120)
        codes = [process.exitcode for process in ranks[:survivors]]
        for process in ranks:
            process.kill()
        return codes


def _joined(rank, directory, timeout, body, args):
    join_world(rank, 2, directory, timeout)
    body(*args)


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
    run = calls.get(call, lambda: step(model))
    if call != "receive":
        run()
    dist.barrier()
    if dist.get_rank() == 1:
        post = base.GlooLink.post

        def fail(*args):
            post(*args)
            os.kill(os.getpid(), fate)

        base.GlooLink.post = fail  # in the middle of the collective
        os.kill(os.getpid(), fate) if call == "receive" else run()
        return
    started = time.monotonic()
    with pytest.raises(RuntimeError):
        run()
    assert time.monotonic() - started < 2 * GROUP_TIMEOUT  # one timeout, not one for each chunk


@parameterized.expand(
    [
        (call, fate)
        for call in ("blocking", "asynchronous", "future", "receive", "fsdp", "ddp")
        for fate in (signal.SIGKILL, signal.SIGSTOP)
    ]
)
def test_a_rank_that_dies_or_stalls(call, fate):
    assert run_to_the_end(lose_a_rank, call, fate, survivors=1, timeout=GROUP_TIMEOUT) == [0]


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
    gc.collect()
    assert [thread.name for thread in threading.enumerate()] == ["MainThread"]
    assert [found() is None for found in watched] == [True] * 3


@parameterized.expand(each(shard, DDP))
def test_nothing_outlives_the_process_group(wrap):
    assert run_to_the_end(leave_nothing, wrap) == [0, 0]


@on_ranks(2)
def test_what_cannot_be_compressed_is_refused_at_set_up():
    mesh = init_device_mesh("cpu", (2,))
    for set_up in (
        lambda layer: dist8.compress_gradients(fully_shard(layer)),
        lambda layer: dist8.compress_gradients(DDP(layer)),
        lambda layer: parallelize_module(layer, mesh, dist8.Float8CommColwiseParallel()),
        lambda layer: dist8.Float8CommPipelineStage(layer, dist.get_rank(), 2, "cpu"),
    ):
        with pytest.raises(TypeError, match=r"weight has dtype torch\.float64"):
            set_up(torch.nn.Linear(4, 4).double())
    with pytest.raises(ValueError, match="sparse=False"):
        dist8.compress_gradients(DDP(torch.nn.Embedding(4, 4, sparse=True)))


def test_the_first_fsdp_is_refused():
    _, layer = twins(torch.nn.Linear(4, 4))
    layer._is_fsdp_managed_module = True  # all that it leaves on a module; it needs a GPU itself
    with pytest.raises(ValueError, match="use fully_shard"):
        layer(torch.ones(4))
