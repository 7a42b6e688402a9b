"""Checks the NCCL route's use of streams for races, on a CPU.

The real algorithms run with streams that only keep vector clocks. An access to memory must be
ordered after every conflicting one.
"""

import gc
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from typing import ClassVar

import pytest
import torch
import torch.distributed as dist
import wiretap
from host import fake_cluster
from llama import Llama, next_token_loss
from parameterized import parameterized
from ranks import SMALL_CHUNKS, in_new_process
from tensor_parallel import parallelize
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import float8comm.distributed as dist8
from float8comm import codec, quantize_, track
from float8comm.distributed.algorithms.gather import NodeCopy
from float8comm.distributed.data_parallel import weight_deltas
from float8comm.distributed.data_parallel.weight_deltas import DeltaAllGather
from float8comm.distributed.transport import launch, nccl

pytestmark = pytest.mark.one_process


class Race(AssertionError):
    pass


class Stream:
    device = torch.device("cpu")
    entered: ClassVar = []
    used: ClassVar = set()

    def __init__(self, *_, **__):
        self.clock = Counter()

    def wait_stream(self, other):
        self.clock |= other.clock

    def record_event(self):
        return self.clock.copy()

    def wait_event(self, event):
        self.clock |= event

    def __enter__(self):
        Stream.entered.append(self)

    def __exit__(self, *_):
        Stream.entered.pop()


accesses = []  # with the tensors themselves, so that no address is used twice


def touch(tensor, writes):
    stream = Stream.entered[-1]
    stream.clock[stream] += 1
    Stream.used.add(stream)
    rows = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]
    spans = [(row.data_ptr(), row.data_ptr() + row.nbytes) for row in rows]
    for _, earlier, wrote, other, time in accesses:
        overlaps = any(a < d and c < b for a, b in spans for c, d in earlier)
        if (writes or wrote) and stream.clock[other] < time and overlaps:
            raise Race("two streams use one tensor in no order")
    accesses.append((tensor, spans, writes, stream, stream.clock[stream]))


@contextmanager
def simulated_streams():
    recorded = []

    def watched(kernel):
        def call(*args):
            *read, written = (arg for arg in args if isinstance(arg, torch.Tensor))
            for tensor in read:
                touch(tensor, tensor is written)
            touch(written, True)
            kernel(*args)

        return call

    with pytest.MonkeyPatch.context() as patch, Stream():
        for name in "encode", "decode", "decode_sum", "decode_sum_encode":
            patch.setattr(
                codec.select(torch.ones(1)),
                name,
                watched(getattr(codec.select(torch.ones(1)), name)),
            )
        patch.setattr(torch, "Stream", Stream)
        patch.setattr(torch.accelerator, "current_stream", lambda _: Stream.entered[-1])
        patch.setattr(
            torch.Tensor, "record_stream", lambda t, _: recorded.append(t.data_ptr()), raising=False
        )
        patch.setattr(launch, "has_streams", lambda _: True)
        patch.setattr(nccl.NcclTransport, "_second_stream", Stream())
        patch.setattr(
            nccl.NcclTransport, "tuning", nccl.NcclTransport.tuning._replace(**SMALL_CHUNKS)
        )
        yield recorded


def run_collectives(ending, dropped_wait):
    with fake_cluster(4, 2), simulated_streams() as recorded:
        if dropped_wait is not None:
            waits, wait = iter(range(100)), Stream.wait_stream
            Stream.wait_stream = lambda *pair: next(waits) == dropped_wait or wait(*pair)
        whole, part = torch.zeros(4, 1 << 16), torch.zeros(1 << 16)
        for call, tensors in [
            (lambda **options: dist8.all_reduce(whole, **options), [whole]),
            (lambda **options: dist8.reduce_scatter_tensor(part, whole, **options), [whole, part]),
            (lambda **options: dist8.all_gather_into_tensor(whole, part, **options), [whole, part]),
        ]:
            touch(whole, True), touch(part, True)
            work = call(async_op=ending != "blocking")
            if work is not None:
                assert not recorded
                work.wait() if ending == "wait" else dist.barrier() if ending == "barrier" else None
            del work
            is_dropped = ending in ("barrier", "nothing")
            assert set(recorded) == {tensor.data_ptr() for tensor in tensors if is_dropped}
            recorded.clear()
        touch(whole, True), touch(part, True)
    return len(Stream.used)


@parameterized.expand([("blocking", 2), ("wait", 3), ("barrier", 3)])
def test_chunks_overlap_on_two_streams_without_a_race(ending, streams):
    assert in_new_process(run_collectives, ending, None) == streams


def lifetime_of_an_input(ending):
    """Whether it is alive, and whether it has been recorded: in flight, and after the ending."""
    with fake_cluster(4, 2), simulated_streams() as recorded, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.futures, "Future", lambda devices: torch._C.Future([]))
        part = torch.zeros(1 << 16)
        address, is_alive = part.data_ptr(), weakref.ref(part)
        work = dist8.all_gather_into_tensor(torch.zeros(4, 1 << 16), part, async_op=True)
        del part
        accesses.clear()
        states = [(is_alive() is not None, address in recorded)]
        with Stream() if ending == "wait on another stream" else nullcontext():
            work.get_future() if ending == "future" else work.wait()
        return [*states, (is_alive() is not None, address in recorded)]


@parameterized.expand([("wait", False), ("future", True), ("wait on another stream", True)])
def test_a_work_holds_its_tensors_until_it_is_waited_for(ending, is_recorded):
    assert in_new_process(lifetime_of_an_input, ending) == [(True, False), (False, is_recorded)]


def tensor_parallel_step(kind):
    with fake_cluster(4, 4), simulated_streams() as recorded, track() as traffic:
        mesh, batch = init_device_mesh("cpu", (4,)), torch.zeros(2, 64, dtype=torch.int64)
        model = parallelize(Llama(128, 1), mesh, kind == "styles", sequence=True)
        with dist8.compress_collectives(mesh, min_bytes=0) if kind == "context" else nullcontext():
            next_token_loss(model(batch), batch).backward()
        on_side_stream = bool(Stream.used - {Stream.entered[0]})
        del model
        gc.collect()
    assert {"all_gather", "reduce_scatter"} <= set(traffic.operations)
    return len(recorded), on_side_stream


@parameterized.expand([("styles", False), ("context", True)])
def test_a_tensor_parallel_step_records_nothing(kind, on_side_stream):
    assert in_new_process(tensor_parallel_step, kind) == (0, on_side_stream)


def gathers_of_deltas(waits):
    """FSDP2 has no streams on a CPU, so this gives its all-gather one."""
    gathering, seen = Stream(), []
    start, gather = DeltaAllGather.__call__, NodeCopy.gather

    def on_its_stream(*args, **options):
        with gathering:
            return start(*args, **options)

    def watched(copy, call, parts):
        gather(copy, call, parts)
        touch(parts, True)
        seen.append((Stream.entered[-1] is gathering, parts))

    with fake_cluster(4, 2), simulated_streams(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(DeltaAllGather, "__call__", on_its_stream)
        patch.setattr(NodeCopy, "gather", watched)
        patch.setattr(weight_deltas, "has_streams", lambda _: True)
        patch.setattr("float8comm.distributed.algorithms.gather.has_streams", lambda _: True)
        patch.setattr(Counter, "synchronize", lambda _: seen.append("host"), raising=False)
        if not waits:
            patch.setattr(Stream, "wait_stream", lambda *_: None)
        quantize_(model := torch.nn.Linear(64, 64), "lossless")
        fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
        model(torch.ones(64))
        first, (is_on_its_stream, output) = seen
        touch(output, False)
    return first, is_on_its_stream


def test_deltas_finish_on_the_gathers_stream_and_the_forward_waits_for_it():
    assert in_new_process(gathers_of_deltas, True) == ("host", True)
    with pytest.raises(Race):
        in_new_process(gathers_of_deltas, False)


def blocking_call_after_one_in_flight():
    with fake_cluster(4, 2), simulated_streams():
        whole, part = torch.zeros(4, 1 << 16), torch.zeros(1 << 16)
        dist8.reduce_scatter_tensor(part, whole, async_op=True)
        dist8.all_gather_into_tensor(whole, part)
        touch(whole, True), touch(part, True)
    return len(Stream.used)


def test_a_blocking_call_follows_the_groups_earlier_ones():
    assert in_new_process(blocking_call_after_one_in_flight) == 3


def groups_called_by_an_all_reduce():
    with fake_cluster(8, 2), simulated_streams(), wiretap.recording() as calls:
        dist8.all_reduce(torch.zeros(1 << 20))
    return [call.group.group_desc.removeprefix("float8comm_") for call in calls]


def test_a_chunk_is_summed_in_the_node_while_the_one_before_crosses_the_network():
    levels = in_new_process(groups_called_by_an_all_reduce)
    assert levels[:9] == ["node", *["node", "rail", "rail", "node"] * 2]


@parameterized.expand([("nothing", None), ("wait", 0), ("wait", 1), ("wait", 2)])
def test_a_missing_wait_is_found(ending, dropped_wait):
    with pytest.raises(Race):
        in_new_process(run_collectives, ending, dropped_wait)
