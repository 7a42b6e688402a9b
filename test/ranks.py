"""Runs a test's body on real ranks, which start once for each world size.

RANKS_BACKEND chooses gloo, strict (see strict_backend.py) or nccl. The last two take the NCCL
route, here with chunks so small that most calls have several.
"""

import atexit
import faulthandler
import fcntl
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import harness
import pytest
import strict_backend
import torch
import torch.distributed as dist
import wiretap

import float8comm
from float8comm.distributed.transport.nccl import NcclTransport

TIMEOUT = int(os.environ.get("RANKS_TIMEOUT", 300))  # seconds; compiling can take a minute
BACKEND = os.environ.get("RANKS_BACKEND", "gloo")
ON_GLOO = BACKEND == "gloo"
DEVICE = "cuda" if BACKEND == "nccl" else "cpu"  # on NCCL it is also the ranks' default device
SMALL_CHUNKS = {
    "smallest_chunk": 1 << 15,
    "largest_chunk": 1 << 17,
    "chunk_per_hop": 0,
    "part_multiple": 1 << 10,
    "one_step_numel": 1 << 15,
}

# Forking from a server that has imported PyTorch is quick, but CUDA does not survive a fork.
context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
context.set_forkserver_preload(["float8comm.distributed", "torch._inductor.compile_fx", "pytest"])

# For a long test that shorter ones stand in for on the NCCL route. On gloo it stays in `make test`.
slow_on_strict = pytest.mark.slow if BACKEND == "strict" else lambda test: test

# Each gloo group has a thread that wakes 100 times a second, and PyTorch's caches keep a test's
# groups alive. So ranks that together hold more groups than this are replaced.
MOST_GROUPS = 100

SKIPPED = "skipped: "
_bodies = {}
_pools = {}


def on_ranks(*sizes, backend=BACKEND, gloo_only=None):
    """The decorated test runs on every rank of a world of each size.

    ``gloo_only`` gives the reason why it cannot take the NCCL route.
    """

    def decorate(body):
        _bodies[body.__module__, body.__name__] = body

        def test(*args):
            if gloo_only and not ON_GLOO:
                pytest.skip(gloo_only)
            for size in sizes:
                if (size, backend) not in _pools:
                    _pools[size, backend] = Pool(size, backend)
                _pools[size, backend].run(body.__module__, body.__name__, args)

        test.__name__, test.__module__ = body.__name__, body.__module__
        return test

    return decorate


class Pool:
    def __init__(self, size, backend):
        self.key, self.store = (size, backend), new_store()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            place = rank, size, self.store.port, TIMEOUT, backend
            process = context.Process(target=_serve, args=(theirs, *place))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.close)

    def run(self, *call):
        for pipe in self.pipes:
            pipe.send((os.environ.get("PYTEST_CURRENT_TEST", ""), *call))
        groups = 0
        waiting, failures, deadline = list(self.pipes), [], time.monotonic() + TIMEOUT
        while waiting and (
            ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        ):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure, groups = pipe.recv()
                except EOFError:
                    failure = "the process died"
                if failure:
                    failures.append(f"rank {self.pipes.index(pipe)}: {failure}")
                    deadline = time.monotonic() + 1  # the others may be waiting for this one
        has_failed = waiting or not all(SKIPPED in failure for failure in failures)
        if has_failed or groups * len(self.pipes) > MOST_GROUPS:
            del _pools[self.key]
            self.close()
        if has_failed:
            reason = failures[0] if failures else f"ranks still running after {TIMEOUT} s"
            pytest.fail(f"world of {len(self.pipes)}, {reason}", pytrace=False)
        if failures:
            pytest.skip(failures[0].partition(SKIPPED)[2])

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def new_store():
    """As under torchrun: a TCP store that is no rank's own."""
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def join_world(rank, size, port, timeout, backend="gloo"):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if Path("/proc").exists() else "lo0")
    _be_frugal()
    prepare_backend(backend, rank, size)
    limit = timedelta(seconds=timeout)
    store = dist.TCPStore("127.0.0.1", port, timeout=limit)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)


def _be_frugal():
    """Many ranks share few cores."""
    torch.set_num_threads(1)
    gc.freeze()  # or each full collection would walk, and so copy, all that the server imported
    if sys.platform == "linux":  # gloo's threads then wait their turn instead of interrupting
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def prepare_backend(backend, rank, size):
    if backend == strict_backend.NAME:
        strict_backend.register()
    elif backend == "nccl":
        harness.choose_gpu(rank, size)
        _compile_in_turns()


def _compile_in_turns():
    """Ranks need a kernel at the same moment. One compiles it, and the rest find it on disk."""
    from triton import knobs

    lock = os.open(__file__, os.O_RDONLY)
    knobs.runtime.jit_cache_hook = lambda **_: fcntl.flock(lock, fcntl.LOCK_EX)
    knobs.runtime.jit_post_compile_hook = lambda **_: fcntl.flock(lock, fcntl.LOCK_UN)


def on_own_ranks(body, *args, size=2, survivors=None, timeout=60, backend="gloo"):
    """For a test that breaks its world. Returns the exit codes of the first ``survivors``."""
    store, started = new_store(), context.Barrier(size + 1)
    ranks = [
        context.Process(
            target=_joined, args=(started, (rank, size, store.port, timeout, backend), body, args)
        )
        for rank in range(size)
    ]
    for process in ranks:
        process.start()
    try:
        started.wait(TIMEOUT)  # a spawned rank's imports must not use up the test's time-outs
        deadline = time.monotonic() + min(TIMEOUT, 120)
        for process in ranks[:survivors]:
            process.join(max(deadline - time.monotonic(), 0))
        return [process.exitcode for process in ranks[:survivors]]
    finally:
        for process in ranks:
            process.kill()


def _joined(started, place, body, args):
    started.wait(TIMEOUT)
    faulthandler.dump_traceback_later(min(TIMEOUT, 120) - 2, file=sys.__stderr__)
    join_world(*place)
    body(*args)


def signal_through_store(name):
    dist.group.WORLD.get_group_store().set(name, "")


def wait_in_store(name):
    dist.group.WORLD.get_group_store().wait([name])


def in_new_process(function, *args):
    with context.Pool(1, _be_frugal) as pool:
        return pool.apply_async(function, args).get(TIMEOUT)


def _serve(pipe, *place):
    join_world(*place)
    NcclTransport.tuning = NcclTransport.tuning._replace(**SMALL_CHUNKS)
    torch.set_default_device("cuda" if place[-1] == "nccl" else None)
    for category in DeprecationWarning, FutureWarning:
        warnings.filterwarnings("error", category=category, module="float8comm")
    while True:
        # Whatever watches this process can then name the test, and not the one that started it.
        os.environ["PYTEST_CURRENT_TEST"], module, name, args = pipe.recv()
        faulthandler.dump_traceback_later(TIMEOUT - 1, file=sys.__stderr__)  # shows where it hangs
        try:
            importlib.import_module(module)
            torch.manual_seed(0)
            _bodies[module, name](*args)
            if place[-1] == "nccl":  # or the next test could reuse memory that a prefetch reads
                torch.cuda.synchronize()
            failure = None
        except pytest.skip.Exception as skip:
            failure = SKIPPED + skip.msg
        except BaseException:
            failure = traceback.format_exc()
        faulthandler.cancel_dump_traceback_later()
        pipe.send((failure, len(dist.distributed_c10d._world.pg_map)))


def _bytes_written():
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


@contextmanager
def measured():
    """Gives ``track()``'s result, and ``wire``: the bytes that this rank really sent.

    On gloo that is the kernel's count. On the NCCL route it is what NCCL would send for the calls.
    """
    dist.barrier()
    has_counter = ON_GLOO and Path("/proc/self/io").exists()
    before = _bytes_written() if has_counter else 0
    with (
        mock.patch.object(sys, "dont_write_bytecode", True),  # the kernel would count that too
        float8comm.track() as traffic,
        nullcontext() if has_counter else wiretap.recording() as calls,
    ):
        result = SimpleNamespace(traffic=traffic)
        yield result
    dist.barrier()
    result.wire = (
        _bytes_written() - before if has_counter else wiretap.bytes_by_destination(calls).total()
    )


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
    if not tensor.numel():
        return
    bits = tensor.detach().contiguous().view(-1).view(torch.uint8)
    gathered = [torch.empty_like(bits) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, bits, group=group)
    assert all(torch.equal(bits, other) for other in gathered), "ranks hold different bits"
