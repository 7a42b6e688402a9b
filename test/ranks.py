"""Runs a test's body on real gloo ranks, which start once for each world size."""

import atexit
import faulthandler
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import float8comm

TIMEOUT = int(os.environ.get("RANKS_TIMEOUT", 300))  # seconds; compiling can take a minute

# Forking from a server that has imported PyTorch is quick, but CUDA does not survive a fork.
context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
context.set_forkserver_preload(["float8comm.distributed", "torch._inductor.compile_fx", "pytest"])

_bodies = {}
_pools = {}


def on_ranks(*sizes, backend="gloo"):
    """The decorated test runs on every rank of a world of each size."""

    def decorate(body):
        _bodies[body.__module__, body.__name__] = body

        def test(*args):
            for size in sizes:
                if (size, backend) not in _pools:
                    _pools[size, backend] = Pool(size, backend)
                _pools[size, backend].run(body.__module__, body.__name__, args)

        test.__name__, test.__module__ = body.__name__, body.__module__
        return test

    return decorate


class Pool:
    def __init__(self, size, backend):
        self.key, self.directory = (size, backend), tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            place = rank, size, self.directory.name, TIMEOUT, backend
            process = context.Process(target=_serve, args=(theirs, *place))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.close)

    def run(self, *call):
        for pipe in self.pipes:
            pipe.send(call)
        waiting, failures, deadline = list(self.pipes), [], time.monotonic() + TIMEOUT
        while waiting and (
            ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        ):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = "the process died"
                if failure:
                    failures.append(f"rank {self.pipes.index(pipe)}: {failure}")
                    deadline = time.monotonic() + 1  # the others may be waiting for this one
        if failures or waiting:
            del _pools[self.key]
            self.close()
            reason = failures[0] if failures else f"ranks still running after {TIMEOUT} s"
            pytest.fail(f"world of {len(self.pipes)}, {reason}", pytrace=False)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.directory.cleanup()


def join_world(rank, size, directory, timeout, backend="gloo"):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if Path("/proc").exists() else "lo0")
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    store = dist.FileStore(f"{directory}/store", size)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(function, *args).result(TIMEOUT)


def _serve(pipe, *place):
    join_world(*place)
    for category in DeprecationWarning, FutureWarning:
        warnings.filterwarnings("error", category=category, module="float8comm")
    while True:
        module, name, args = pipe.recv()
        faulthandler.dump_traceback_later(TIMEOUT - 1, file=sys.__stderr__)  # shows where it hangs
        try:
            importlib.import_module(module)
            torch.manual_seed(0)
            _bodies[module, name](*args)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()


def _bytes_written():
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


@contextmanager
def measured():
    """Gives ``wire``, the bytes that the kernel saw this rank write, and ``track()``'s result."""
    dist.barrier()
    has_counter = Path("/proc/self/io").exists()
    before = _bytes_written() if has_counter else 0
    with float8comm.track() as traffic:
        result = SimpleNamespace(traffic=traffic)
        yield result
    dist.barrier()
    result.wire = _bytes_written() - before if has_counter else traffic.bytes_sent


@contextmanager
def shared_directory():
    with tempfile.TemporaryDirectory() as own:
        paths = [own]
        dist.broadcast_object_list(paths)
        yield Path(paths[0])
        dist.barrier()


@contextmanager
def topology(nodes, **options):
    float8comm.distributed.set_topology(nodes=nodes, **options)
    try:
        yield
    finally:
        float8comm.distributed.set_topology()


def assert_same_on_all_ranks(tensor, group=None):
    bits = tensor.detach().contiguous().view(-1).view(torch.uint8)
    gathered = [torch.empty_like(bits) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, bits, group=group)
    assert all(torch.equal(bits, other) for other in gathered), "ranks hold different bits"
