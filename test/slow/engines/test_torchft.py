"""torchft's groups, manager and lighthouse, on loopback and with no default process group."""

import gc
import os
import re
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from unittest import mock

import harness
import pytest
import ranks
import torch
import torch.distributed as dist
import trainer
from commands import output_of
from engines import WIDTH, Blocks, needs
from ranks import DEVICE
from support import assert_between, assert_equal, assert_near, assert_same_bits, error, randn

import float8comm
import float8comm.distributed as dist8
from float8comm import NVFP4, PerRow, WireFormat
from float8comm.distributed import compress_collectives
from float8comm.distributed.transport.state import states

pytestmark = needs("torchft")

HOST, PATIENCE = "127.0.0.1", timedelta(seconds=120)
SHAPE = 96, 1024


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("TORCHFT_USE_OTEL", "false")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def start(body, *args):
    process = ranks.context.Process(target=_in_replica, args=(dict(os.environ), body, args))
    process.start()
    return process


def _in_replica(environment, body, args):
    os.environ.update(environment)
    torch.set_num_threads(1)
    body(*args)
    assert not dist.is_initialized()


@contextmanager
def ending(processes):
    """Waits for those in the list, which must succeed."""
    try:
        yield processes
        for process in processes:
            process.join(ranks.TIMEOUT)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()


def on_replicas(count, body, *args, survivors=None):
    store = ranks.new_store()
    processes = [start(_with_members, body, rank, count, store.port, args) for rank in range(count)]
    try:
        with ending(processes[:survivors]):
            pass
    finally:
        for process in processes:
            process.kill()


def _with_members(body, rank, count, port, args):
    import torchft

    if DEVICE == "cuda":
        harness.choose_gpu(rank, count)
    torch.set_default_device(DEVICE)
    group = (torchft.ProcessGroupNCCL if DEVICE == "cuda" else torchft.ProcessGroupGloo)(PATIENCE)
    body(group, Members(rank, count, port), *args)


class Members:
    """Does the lighthouse's part."""

    def __init__(self, rank, count, port):
        self.rank, self.count, self.port, self.quorum = rank, count, port, 0
        self.store = dist.TCPStore(HOST, port, timeout=PATIENCE)

    def meet(self, name):
        self.store.set(f"{name}/{self.rank}", "")
        self.store.wait([f"{name}/{rank}" for rank in range(self.count)])

    def configure(self, group, members):
        """Returns whether this replica is among them."""
        self.quorum += 1
        if self.rank in members:
            if DEVICE == "cuda":  # on 2.16, torchft needs a rank's GPU to have its number
                torch.cuda.set_device(members.index(self.rank) % torch.cuda.device_count())
            address = f"{HOST}:{self.port}/{self.quorum}"
            group.configure(address, str(self.rank), members.index(self.rank), len(members))
        return self.rank in members


@contextmanager
def sends(low, high, nbytes):
    """Checks ``track()``'s share of these bytes, and on gloo the kernel's count too."""
    before = ranks._bytes_written()
    with float8comm.track() as traffic:
        yield
    assert_between(traffic.bytes_sent / nbytes, low, high)
    if DEVICE == "cpu":  # of which a little goes to the store
        assert_between((ranks._bytes_written() - before) / nbytes, low, high + 0.02)


def term(rank):
    return randn(*SHAPE, seed=rank)


def through_changes_of_members(group, members, way):
    from torchft.process_group import ErrorSwallowingProcessGroupWrapper

    used = ErrorSwallowingProcessGroupWrapper(group) if way == "swallowing" else group
    call, earlier = dist8.all_reduce if way == "drop-in" else dist.all_reduce, []
    with compress_collectives(used, format=None if way == "drop-in" else WireFormat(), min_bytes=0):
        for quorum in [0, 1], [2, 0, 1], [1], [1, 2]:
            members.meet(str(quorum))  # as at the lighthouse, since `configure` aborts NCCL
            if not members.configure(used, quorum):
                continue
            size, expected = len(quorum), sum(map(term, quorum))
            for async_op in False, True:
                x = term(members.rank)
                if size == 1:
                    work = call(x, group=used, async_op=async_op)
                    work and work.wait()
                else:
                    with sends(0.25, 0.27, 2 * x.nbytes * (size - 1) / size):
                        work = call(x, group=used, async_op=async_op)
                        work and work.wait()
                assert work is None or work.get_future().done()
                assert_near(x, expected)
            del work
            gc.collect()
            assert not any(inner() for inner in earlier) and list(states) == [group.parent]
            earlier.append(weakref.ref(group.parent))
    members.meet("end")


@pytest.mark.parametrize("way", ["drop-in", "context", "swallowing"])
def test_a_change_of_members(way):
    on_replicas(3, through_changes_of_members, way)


def every_drop_in_call(group, members):
    rank, peer = members.rank, 1 - members.rank
    members.configure(group, [0, 1])
    own, both, nbytes = term(rank), torch.stack([term(0), term(1)]), term(0).nbytes
    for format, share in (WireFormat(), 0.25), (None, 1):
        options = {"group": group, "format": format}
        with sends(share, share + 0.02, nbytes):
            dist8.all_gather_into_tensor(out := both.new_empty(192, 1024), own, **options)
        assert_near(out, both.flatten(0, 1))
        dist8.reduce_scatter_tensor(out := own.new_empty(48, 1024), own, **options)
        assert_near(out, both.sum(0).chunk(2)[rank])
        with sends(share, share + 0.02, nbytes / 2):
            dist8.all_to_all_single(out := torch.empty_like(own), own, **options)
        assert_near(out, both.chunk(2, 1)[rank].flatten(0, 1))
        dist8.broadcast(out := own.clone(), group_src=1, **options)
        assert_near(out, both[1])
        if rank:
            assert dist8.recv(out, group_src=peer, **options) == peer
            assert_near(out, both[peer])
        else:
            with sends(share, share + 0.02, nbytes):
                dist8.send(own, group_dst=peer, **options)
    members.meet("end")


@pytest.mark.parametrize("debug", "01")
def test_every_drop_in_call(debug, monkeypatch):
    monkeypatch.setenv("FLOAT8COMM_DEBUG", debug)
    on_replicas(2, every_drop_in_call)


def with_other_formats(group, members):
    members.configure(group, [0, 1])
    with (
        compress_collectives(group, format=[NVFP4, WireFormat()][members.rank], min_bytes=0),
        pytest.raises(ValueError, match="ranks disagree on how to compress"),
    ):
        group.allreduce([term(0)], dist.AllreduceOptions()).wait()
    members.meet("end")


def test_replicas_that_disagree_on_the_format():
    on_replicas(2, with_other_formats)


def losing_a_peer(group, members, fate, call_first):
    members.meet("start")
    group.set_timeout(timedelta(seconds=10))
    members.configure(group, [0, 1, 2])
    with compress_collectives(group, min_bytes=0):
        if call_first:
            dist.all_reduce(term(members.rank), group=group)
            term(0).sum().item()
        members.meet("configured")
        if members.rank == 2:
            os.kill(os.getpid(), fate)
        started = time.monotonic()
        works = [dist.all_reduce(term(0), group=group, async_op=True) for _ in range(10)]
        works.append(dist8.all_reduce(term(0), group=group, async_op=True))
        for work in works:
            with pytest.raises(RuntimeError):
                work.wait()
        assert time.monotonic() - started < 45  # not a time-out for each call

        group.set_timeout(PATIENCE)
        members.configure(group, [1, 0])
        dist.all_reduce(x := term(members.rank), group=group)
    assert_near(x, term(0) + term(1))


@pytest.mark.skipif(DEVICE == "cuda", reason="on NCCL the error comes from errored()")
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("call_first", [True, False])
def test_a_lost_peer_gives_an_error(fate, call_first):
    on_replicas(3, losing_a_peer, fate, call_first, survivors=2)


def aborting_for_a_lost_peer(group, members):
    members.configure(group, [0, 1])
    dist8.all_reduce(x := term(members.rank), group=group)
    assert group.errored() is None
    members.meet("configured")
    if members.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    group.set_timeout(timedelta(seconds=5))
    dist8.all_reduce(x, group=group)
    assert "aborted" in str(group.errored())


@pytest.mark.skipif(DEVICE == "cpu", reason="needs NCCL")
def test_a_drop_in_call_is_under_torchfts_timer():
    on_replicas(2, aborting_for_a_lost_peer, survivors=1)


def test_what_cannot_be_compressed_is_refused():
    from torchft import process_group as ft

    x, gloo = torch.ones(64), ft.ProcessGroupGloo()
    baby, swallowing = ft.ProcessGroupBabyGloo(), ft.ErrorSwallowingProcessGroupWrapper
    for group in baby, swallowing(baby), ft.ProcessGroupDummy(0, 1):
        for use in compress_collectives, partial(dist8.all_reduce, x, dist.ReduceOp.SUM):
            with pytest.raises(ValueError, match="use its ProcessGroupGloo or ProcessGroupNCCL"):
                use(group)
    for group in swallowing(gloo), ft.ManagedProcessGroup(mock.Mock(_pg=gloo)):
        with pytest.raises(ValueError, match="pass the ProcessGroupGloo inside it"):
            dist8.all_reduce(x, group=group)
    with pytest.raises(RuntimeError, match="wait for a quorum"):
        dist8.all_reduce(x, group=gloo)
    with pytest.raises(ValueError, match="group_src"):
        dist8.recv(x, 0, gloo)
    with pytest.raises(ValueError, match="cannot be divided into nodes"):
        dist8.set_topology(gloo, nodes=[0])


@contextmanager
def lighthouse(min_replicas):
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(f"{HOST}:0", min_replicas, join_timeout_ms=60_000)
    try:
        yield f"http://{HOST}:{server.address().rpartition(':')[2]}"
    finally:
        server.shutdown()


def under_a_manager(replica, address):
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.local_sgd import LocalSGD
    from torchft.process_group import ManagedProcessGroup

    group, store, model = torchft.ProcessGroupGloo(PATIENCE), ranks.new_store(), Blocks()
    manager = torchft.Manager(
        group,
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        quorum_timeout=PATIENCE,
        rank=0,
        world_size=1,
        store_addr=HOST,
        store_port=store.port,
        hostname=HOST,
        lighthouse_addr=address,
        replica_id=str(replica),
        checkpoint_transport=PGTransport(group, PATIENCE, torch.device("cpu")),
        init_sync=False,
    )
    managed, mean = ManagedProcessGroup(manager), (term(0) + term(1)) / 2
    with compress_collectives(managed, min_bytes=0):
        manager.start_quorum()
        manager.wait_quorum()
        with sends(0.25, 0.27, 2 * mean.nbytes):
            manager.allreduce(x := term(replica)).wait()
            dist.all_reduce(y := term(replica), dist.ReduceOp.AVG, managed)
        assert manager.should_commit()
        assert_near(x, mean)
        assert_equal(x, y)

        batches = randn(2, 8, WIDTH, seed=0)
        expected = torch.autograd.grad(model(batches).sum() / 2, list(model.parameters()))
        ddp = torchft.DistributedDataParallel(manager, model)
        manager.start_quorum()
        with sends(0.25, 0.27, sum(grad.nbytes for grad in expected)):
            ddp(batches[replica]).sum().backward()
        assert manager.should_commit()
        for param, grad in zip(model.parameters(), expected, strict=True):
            assert_near(param.grad, grad)

        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with LocalSGD(manager, model, optimizer, sync_every=1):
            with pytest.raises(ValueError, match="use its DiLoCo"):
                optimizer.step()
            with compress_collectives(group, format=None):
                optimizer.step()
        assert manager.current_step() == 3
    manager.shutdown()


def test_the_manager_its_group_ddp_and_local_sgd():
    with lighthouse(2) as address, ending([]) as replicas:
        replicas += [start(under_a_manager, replica, address) for replica in range(2)]
        for replica in replicas:
            replica.join(ranks.TIMEOUT)


def test_the_example_with_4_bits_is_as_good_as_with_fp32():
    def result_of(*options):
        with lighthouse(2) as address, ThreadPoolExecutor() as pool:
            command = partial(output_of, "examples/diloco.py", "--lighthouse", address, *options)
            outs = list(pool.map(partial(command, "--replica"), range(2)))
        assert all(out.count("replicas 2") == 30 for out in outs)
        (loss,) = {float(re.search(r"held-out loss (\S+)", out)[1]) for out in outs}
        return loss, float(re.search(r"^total .* (\S+)$", outs[0], re.MULTILINE)[1])

    (exact, whole), (loss, share) = result_of("--exact"), result_of()
    print(f"held-out loss {loss} against {exact}, with {share} of the bytes")
    assert whole == 1 and share <= 0.15
    assert exact < 2 and abs(loss / exact - 1) < 0.01


STEPS, FATAL_STEP = 7, 2


def diloco_replica(replica, address, port, folder, is_doomed):
    """Replica 1 dies between two of a step's all-reduces, and 0 then goes on alone."""
    import diloco
    from torchft import Manager

    store, members, wire = dist.TCPStore(HOST, port, timeout=PATIENCE), [], []
    start_quorum, allreduce, should_commit = (
        Manager.start_quorum,
        Manager.allreduce,
        Manager.should_commit,
    )

    def start_in_turn(manager):
        store.set(f"started {replica} {is_doomed}", "")
        if not members and (is_doomed or replica == 0):
            store.wait(["started 0 False", "started 1 True"])
        if members[-1:] == [1]:
            store.set("alone", "")
            store.wait(["started 1 False"])
            time.sleep(1)  # for its request to reach the lighthouse
        start_quorum(manager)
        wire.append([ranks._bytes_written(), 0])

    def allreduce_or_die(manager, tensor, **options):
        if is_doomed and manager.current_step() == FATAL_STEP and wire[-1][1]:
            os.kill(os.getpid(), signal.SIGKILL)
        wire[-1][1] += tensor.nbytes
        return allreduce(manager, tensor, **options)

    def commit(manager):
        if (is_committed := should_commit(manager)) and members[-1:] == [2]:
            assert (ranks._bytes_written() - wire[-1][0]) / wire[-1][1] <= 0.15
        members.append(manager.num_participants() if is_committed else 0)
        return is_committed

    hooks = {"start_quorum": start_in_turn, "allreduce": allreduce_or_die, "should_commit": commit}
    with mock.patch.multiple(Manager, **hooks):
        model, *_ = diloco.train(replica, address, HOST, trainer.read_text(None), STEPS, NVFP4)
    torch.save((model.state_dict(), members), folder / str(replica))


def test_a_killed_replica_rejoins(tmp_path):
    store = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False, timeout=2 * PATIENCE)
    with lighthouse(1) as address, ending([]) as replicas:
        place = address, store.port, tmp_path
        replicas += [start(diloco_replica, replica, *place, replica == 1) for replica in range(2)]
        store.wait(["alone"])
        assert replicas[1].exitcode == -signal.SIGKILL
        replicas[1] = start(diloco_replica, 1, *place, False)
        for replica in replicas:
            replica.join(ranks.TIMEOUT)
    (kept, members), (rejoined, later) = (torch.load(tmp_path / name) for name in "01")
    assert re.fullmatch("2201+22+", "".join(map(str, members))) and set(later) == {2}
    assert_same_bits(rejoined, kept)


def beside_torchfts_own(group, members):
    from torchft import collectives, quantization

    members.configure(group, [0, 1])
    own, expected, found = term(members.rank), term(0) + term(1), {}
    theirs = partial(collectives.allreduce_quantized, opts=dist.ReduceOp.SUM, process_group=group)
    if DEVICE == "cpu":  # Triton's interpreter runs its kernels, and there are no streams
        mock.patch("torch.accelerator.current_stream").start()
    # It sends INT8 before Hopper. The interpreter rounds wrongly to FP8, which would be unfair.
    kinds = (
        ["FP8", "INT8"] if DEVICE == "cuda" and quantization._supports_native_fp8() else ["INT8"]
    )
    if DEVICE == "cuda":  # with more warps, one may overwrite a scale that another has yet to read
        kernel = quantization._fused_kernel_reduce_fp8
        kernel.run = partial(kernel.run, num_warps=1)
    for kind in kinds:
        with (
            mock.patch.object(quantization, "_supports_native_fp8", return_value=kind == "FP8"),
            compress_collectives(group, format=None),  # so that track() counts its bytes
            float8comm.track() as traffic,
        ):
            stream = torch.accelerator.current_stream()  # as its manager passes
            theirs([x := own.clone()], sync_stream=stream).get_future().wait()
        found[f"torchft, {kind}"] = traffic.bytes_sent / own.nbytes, error(x, expected)
    int8 = WireFormat(torch.int8, PerRow())
    for name, format in ("FP8", WireFormat()), ("INT8", int8), ("NVFP4", NVFP4):
        with float8comm.track() as traffic:
            dist8.all_reduce(x := own.clone(), group=group, format=format)
        found[name] = traffic.bytes_sent / own.nbytes, error(x, expected)
    if members.rank == 0:
        for name, (share, relative_error) in found.items():
            print(f"{name:<14} {share:.3f} of the bytes, error {relative_error:.2%}", flush=True)
    for ours, other in ((found[kind], found[f"torchft, {kind}"]) for kind in kinds):
        assert_between(ours[0] / other[0], 0.98, 1.03)
        assert ours[1] < other[1] < 0.05
    assert found["NVFP4"][0] < 0.15 and found["NVFP4"][1] < 0.1
    members.meet("end")


def test_beside_torchfts_own_all_reduce(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(ranks, "context", ranks.multiprocessing.get_context("spawn"))
    on_replicas(2, beside_torchfts_own)
